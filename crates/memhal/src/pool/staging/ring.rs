//! Staging for blocking copies: slabs that the bytes go round and round.

use std::sync::Arc;

use hal::Place;
use smallvec::SmallVec;

use super::{Slab, Staging};
use crate::sys;

/// The slabs that one copy has to itself. The copy's queue is finished before the ring is dropped.
///
/// Positions count the bytes of the copy, packed end to end.
pub(crate) struct Ring<'a> {
    staging: &'a Staging,
    slabs: SmallVec<[Arc<Slab>; 16]>,
    allowed: usize,
}

impl Staging {
    /// A ring of up to `size` bytes, and of no more than a fair share of the limit.
    pub(crate) fn take_ring(&self, size: usize) -> Option<Ring<'_>> {
        let slab_size = self.slab_size()?;
        // An eighth is left for queued uploads, which have no other way not to wait.
        let limit = self.limit() / slab_size;
        let limit = limit - limit / 8;
        let mut state = self.state.lock();
        let free = Some(limit.saturating_sub(state.ring_slabs)).filter(|&free| free > 0)?;
        state.rings += 1;
        let share = if state.rings == 1 { free } else { (limit / state.rings).min(free / 2) };
        let allowed = size.div_ceil(slab_size).min(share).max(1);
        state.ring_slabs += allowed;
        drop(state);
        let slabs = std::iter::from_fn(|| self.take_slab(slab_size)).take(allowed).collect();
        Some(Ring { staging: self, slabs, allowed }).filter(|ring| !ring.slabs.is_empty())
    }
}

impl Ring<'_> {
    pub(crate) fn size(&self) -> usize {
        self.slabs.len() * self.slab_size()
    }

    pub(crate) fn map(&self) -> RingMap<'_> {
        RingMap { slabs: &self.slabs, shift: self.slab_size().ilog2() }
    }

    fn slab_size(&self) -> usize {
        self.slabs.first().map_or(1, |slab| slab.size)
    }
}

impl Drop for Ring<'_> {
    fn drop(&mut self) {
        let Self { staging, slabs, allowed } = self;
        if staging.device.unproven_work().is_some() {
            tracing::warn!(device = %staging.device, "leaking a ring that a lost device may still use");
            sys::leak(std::mem::take(slabs));
        }
        staging.give_back(slabs.drain(..));
        let mut state = staging.state.lock();
        state.rings -= 1;
        state.ring_slabs -= *allowed;
    }
}

/// Finds positions in a ring.
#[derive(Clone, Copy)]
pub(crate) struct RingMap<'a> {
    slabs: &'a [Arc<Slab>],
    shift: u32,
}

impl<'a> RingMap<'a> {
    /// Where the CPU finds the byte at `position`.
    #[inline]
    pub(crate) fn address(self, position: usize) -> *mut u8 {
        let (slab, offset) = self.locate(position);
        slab.address.as_ptr().wrapping_add(offset)
    }

    /// Where the device finds the byte at `position`.
    pub(crate) fn place(self, position: usize) -> Place<'a> {
        let (slab, offset) = self.locate(position);
        slab.buffer.place(offset)
    }

    /// How many bytes from `position` on are contiguous.
    pub(crate) fn contiguous(self, position: usize) -> usize {
        let (slab, offset) = self.locate(position);
        slab.size - offset
    }

    #[inline]
    fn locate(self, position: usize) -> (&'a Slab, usize) {
        (&self.slabs[(position >> self.shift) % self.slabs.len()], position % (1 << self.shift))
    }
}
