//! Copying one run of bytes on the CPU.

/// How the destination is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    /// Through the cache, for bytes that this processor will soon read.
    Cached,
    /// Past the cache where the processor can, which saves reading each line before it is written.
    Streaming,
}

impl Stores {
    /// Copies `size` bytes. Another thread may rely on them only after [`flush`](Self::flush).
    ///
    /// # Safety
    ///
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub(crate) unsafe fn copy(self, dst: *mut u8, src: *const u8, size: usize) {
        #[cfg(target_arch = "x86_64")]
        if self == Stores::Streaming && size >= 1024 && is_x86_feature_detected!("avx") {
            // SAFETY: the caller's terms, and the processor has AVX.
            return unsafe { stream(dst, src, size) };
        }
        // SAFETY: the caller's terms.
        unsafe { dst.copy_from_nonoverlapping(src, size) }
    }

    /// Orders this thread's copies before its later stores.
    #[inline]
    pub(crate) fn flush(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Stores::Streaming {
            // SAFETY: every x86-64 processor has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}

/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`], and `size` is at least a cache line.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(dst: *mut u8, src: *const u8, size: usize) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch, _mm256_loadu_si256, _mm256_stream_si256};

    const LINE: usize = 64;
    const PAGE: usize = 4096;
    // SAFETY: it is given only whole lines within the size, which are aligned in the destination.
    let copy_line = |at: usize| unsafe {
        let low = _mm256_loadu_si256(src.add(at).cast());
        let high = _mm256_loadu_si256(src.add(at + LINE / 2).cast());
        _mm256_stream_si256(dst.add(at).cast(), low);
        _mm256_stream_si256(dst.add(at + LINE / 2).cast(), high);
    };
    let head = dst.addr().wrapping_neg() % LINE;
    let pairs = head + (size - head) / (2 * PAGE) * (2 * PAGE);
    let tail = head + (size - head) / LINE * LINE;
    // The processor's prefetcher stops at each page's end. Reading two pages at once, and asking for
    // the next two, keeps more of the source on its way.
    for pair in (head..pairs).step_by(2 * PAGE) {
        for row in (pair..pair + PAGE).step_by(2 * LINE) {
            for at in [row, row + LINE, row + PAGE, row + PAGE + LINE] {
                #[allow(unused_unsafe, reason = "Rust 1.88 needs it")]
                // SAFETY: a prefetch reads nothing, and never faults.
                unsafe {
                    _mm_prefetch::<_MM_HINT_T1>(src.wrapping_add(at + 2 * PAGE).cast());
                }
                copy_line(at);
            }
        }
    }
    for at in (pairs..tail).step_by(LINE) {
        copy_line(at);
    }
    // SAFETY: both ends are within the size.
    unsafe {
        dst.copy_from_nonoverlapping(src, head);
        dst.add(tail).copy_from_nonoverlapping(src.add(tail), size - tail);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::Stores;

    #[test]
    fn streaming_copies_exactly_its_bytes_at_every_alignment() {
        let src: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(1..)).take(1 << 15).collect();
        for (start, size) in (0..64).zip((1024..).step_by(401)) {
            let mut dst = vec![0u8; 1 << 15];
            // SAFETY: both ranges are within their vectors.
            unsafe {
                Stores::Streaming.copy(dst.as_mut_ptr().add(start), src.as_ptr().add(3), size)
            };
            Stores::Streaming.flush();
            assert_eq!(dst[start..start + size], src[3..3 + size]);
            assert!(dst[..start].iter().chain(&dst[start + size..]).all(|&byte| byte == 0));
        }
    }
}
