//! Filling memory and faulting it in, on several threads.

use std::ptr::NonNull;

use super::thread_pool::{self, Workload};

/// What one thread fills or faults in at a time: a huge page, so that no two fault the same one.
const STRIDE: usize = 2 << 20;
/// No system has smaller pages.
const SMALLEST_PAGE: usize = 4096;

/// An address that threads share, each using its own part.
#[derive(Clone, Copy)]
struct Base(NonNull<u8>);

// SAFETY: the threads that share it write disjoint ranges.
unsafe impl Sync for Base {}

impl Base {
    fn at(&self, offset: usize) -> *mut u8 {
        self.0.as_ptr().wrapping_add(offset)
    }
}

/// Repeats `pattern` over `size` bytes, a multiple of its length.
///
/// # Safety
///
/// The bytes are writable, and nothing else uses them.
pub(crate) unsafe fn fill(dst: NonNull<u8>, size: usize, pattern: &[u8]) {
    /// Copying from no further back than this keeps the source in the cache.
    const LONGEST_STEP: usize = 16 << 10;
    let base = Base(dst);
    let stride = STRIDE.next_multiple_of(pattern.len());
    thread_pool::for_each(Workload::new(size.div_ceil(stride), size), |index| {
        let start = base.at(index * stride);
        let size = stride.min(size - index * stride);
        // SAFETY: these `size` bytes are this thread's alone, and hold a whole number of patterns.
        unsafe {
            if let [byte] = *pattern {
                return start.write_bytes(byte, size);
            }
            start.copy_from_nonoverlapping(pattern.as_ptr(), pattern.len());
            let mut filled = pattern.len();
            let mut step = filled;
            while filled < size {
                start.add(filled).copy_from_nonoverlapping(start, step.min(size - filled));
                filled += step;
                if filled <= LONGEST_STEP {
                    step = filled;
                }
            }
        }
    });
}

/// Gets the pages behind a large new allocation, as huge pages and on several threads. An allocator often
/// reuses memory, which has them already.
///
/// # Safety
///
/// The bytes are writable and nothing else uses them. Some are set to zero.
pub(crate) unsafe fn fault_in(address: NonNull<u8>, size: usize) {
    if size < 2 * STRIDE || hal_pages::is_resident(address, size) {
        return;
    }
    hal_pages::advise_huge(address, size);
    let base = Base(address);
    let misalignment = address.addr().get() % STRIDE;
    thread_pool::for_each(Workload::new((misalignment + size).div_ceil(STRIDE), size), |index| {
        let start = (index * STRIDE).saturating_sub(misalignment);
        let end = size.min((index + 1) * STRIDE - misalignment);
        // SAFETY: the range is within the bytes, and this thread's alone.
        (start..end).step_by(SMALLEST_PAGE).for_each(|at| unsafe { base.at(at).write_volatile(0) });
    });
}

#[cfg(all(test, not(loom), target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_memory_that_lacks_pages_is_touched() {
        let size = 3 * STRIDE;
        let pages = hal_pages::Pages::with_size(size + 1).unwrap();
        // SAFETY: the bytes are within the pages, which are ours.
        unsafe {
            let start = pages.address().add(1);
            assert!(!hal_pages::is_resident(start, size));
            fault_in(start, size);
            assert!(hal_pages::is_resident(start, size));
            start.write_bytes(1, size);
            fault_in(start, size);
            assert!(!std::slice::from_raw_parts(start.as_ptr(), size).contains(&0));
        }
    }
}
