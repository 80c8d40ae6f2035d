//! The CPU's part of a copy, in blocks that any thread can take.

use std::ptr::NonNull;

use hal::Result;

use super::tuning::Tuning;
use crate::pool::RingLayout;
use crate::shape::{Packed, Shape};
use crate::sys::thread_pool;

/// Where the CPU finds one side of a copy.
#[derive(Clone, Copy)]
pub(super) enum Memory {
    /// Laid out as the shape says.
    Shaped(NonNull<u8>),
    /// Packed into a ring.
    Ring(NonNull<u8>, RingLayout),
}

impl Memory {
    /// The address of a byte that is at `shaped` in the shape and at `packed` in the stream.
    #[inline]
    fn at(self, shaped: usize, packed: usize) -> *mut u8 {
        match self {
            Memory::Shaped(base) => base.as_ptr().wrapping_add(shaped),
            Memory::Ring(base, ring) => base.as_ptr().wrapping_add(ring.offset(packed)),
        }
    }
}

pub(super) struct Blocks<'a> {
    pub(super) dst: Memory,
    pub(super) src: Memory,
    pub(super) packed: &'a Packed<'a>,
    pub(super) tuning: Tuning,
}

// SAFETY: the addresses are used only by `copy`, whose callers keep the threads apart.
unsafe impl Sync for Blocks<'_> {}

impl Blocks<'_> {
    pub(super) fn count(&self) -> usize {
        self.packed.size().div_ceil(self.tuning.block)
    }

    /// Copies the block with this index, which is below the count.
    ///
    /// # Safety
    ///
    /// Both sides are valid for that block's bytes, and nothing else uses them in a conflicting way.
    pub(super) unsafe fn copy(&self, index: usize) {
        let Tuning { block, stores, .. } = self.tuning;
        let start = index * block;
        for (offset, run) in self.packed.runs(start..self.packed.size().min(start + block)) {
            let (dst, src) =
                (self.dst.at(run.dst, start + offset), self.src.at(run.src, start + offset));
            // SAFETY: the run is part of the block, and a block never wraps round a ring.
            unsafe { stores.copy(dst, src, run.len) };
        }
        stores.flush();
    }
}

/// Copies between two CPU addresses, on several threads if it is large.
///
/// # Safety
///
/// The shape fits both sides, which nothing else uses in a conflicting way.
pub(super) unsafe fn copy(dst: NonNull<u8>, src: NonNull<u8>, shape: &Shape<'_>) -> Result<()> {
    let tuning = Tuning::host(shape.size());
    if tuning.helpers == 0 {
        for run in shape.runs() {
            // SAFETY: the run is part of the shape, which reads no byte that it writes.
            unsafe { dst.add(run.dst).copy_from_nonoverlapping(src.add(run.src), run.len) };
        }
        return Ok(());
    }
    let packed = &Packed::new(shape)?;
    let blocks = Blocks { dst: Memory::Shaped(dst), src: Memory::Shaped(src), packed, tuning };
    // SAFETY: each block goes to one thread, and no two write the same byte.
    thread_pool::for_each(tuning.helpers, blocks.count(), |index| unsafe { blocks.copy(index) });
    Ok(())
}
