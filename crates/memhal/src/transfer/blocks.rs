//! The CPU's part of a copy, in blocks that any thread can take.

use std::ptr::NonNull;

use hal::Result;

use super::tuning::Tuning;
use crate::pool::RingMap;
use crate::shape::{Packed, Shape};
use crate::sys::thread_pool::{self, Workload};

/// Where the CPU finds one side of a copy.
#[derive(Clone, Copy)]
pub(super) enum Memory<'a> {
    /// Laid out as the shape says.
    Shaped(NonNull<u8>),
    /// Packed into a ring.
    Ring(RingMap<'a>),
}

impl Memory<'_> {
    /// The address of a byte that is at `shaped` in the shape and at `packed` in the stream.
    #[inline]
    fn at(self, shaped: usize, packed: usize) -> *mut u8 {
        match self {
            Memory::Shaped(base) => base.as_ptr().wrapping_add(shaped),
            Memory::Ring(ring) => ring.address(packed),
        }
    }
}

pub(super) struct Blocks<'a> {
    pub(super) dst: Memory<'a>,
    pub(super) src: Memory<'a>,
    pub(super) packed: &'a Packed<'a>,
    pub(super) tuning: Tuning,
}

// SAFETY: the addresses are used only by `copy`, whose callers keep the threads apart.
unsafe impl Sync for Blocks<'_> {}

impl Blocks<'_> {
    pub(super) fn count(&self) -> usize {
        self.packed.size().div_ceil(self.tuning.block)
    }

    pub(super) fn workload(&self) -> Workload {
        Workload { helpers: self.tuning.helpers, ..Workload::new(self.count(), self.packed.size()) }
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
            // SAFETY: the run is part of the block, and a block lies in one slab of a ring.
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
    if tuning.helpers == 0 || thread_pool::allowed_helpers(shape.size()) == 0 {
        for run in shape.runs() {
            // SAFETY: the run is part of the shape, which reads no byte that it writes.
            unsafe { dst.add(run.dst).copy_from_nonoverlapping(src.add(run.src), run.len) };
        }
        return Ok(());
    }
    let packed = &Packed::new(shape)?;
    let blocks = Blocks { dst: Memory::Shaped(dst), src: Memory::Shaped(src), packed, tuning };
    // SAFETY: each block goes to one thread, and no two write the same byte.
    thread_pool::for_each(blocks.workload(), |index| unsafe { blocks.copy(index) });
    Ok(())
}
