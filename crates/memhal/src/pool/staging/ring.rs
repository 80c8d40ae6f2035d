//! Staging for blocking copies: slabs that the bytes go round and round.

use std::sync::Arc;
use std::time::Duration;

use hal::Place;
use smallvec::SmallVec;

use super::shares::Share;
use super::{Slab, Staging};
use crate::sys;

/// The slabs that one copy has to itself. The copy's queue is finished before the ring is dropped.
///
/// Positions count the bytes of the copy, packed end to end.
pub(crate) struct Ring<'a> {
    staging: &'a Staging,
    slabs: SmallVec<[Arc<Slab>; 16]>,
    share: Share<'a>,
}

impl Staging {
    /// A ring of up to `size` bytes, and of no more than a fair share of the limit.
    ///
    /// If other copies have all the slabs, it waits its turn for as long as `patience`.
    pub(crate) fn take_ring(&self, size: usize, patience: Duration) -> Option<Ring<'_>> {
        let slab_size = self.slab_size()?;
        // An eighth is left for queued uploads, which have no other way not to wait.
        let limit = self.limit() / slab_size;
        let share = self.shares.take(size.div_ceil(slab_size), limit - limit / 8, patience)?;
        let slabs = std::iter::from_fn(|| self.take_slab(slab_size)).take(share.slabs).collect();
        Some(Ring { staging: self, slabs, share }).filter(|ring| !ring.slabs.is_empty())
    }
}

impl Ring<'_> {
    pub(crate) fn size(&self) -> usize {
        self.slabs.len() * self.slab_size()
    }

    /// The copies that had a ring or waited for one when it was taken, this one included.
    pub(crate) fn copies(&self) -> usize {
        self.share.copies
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.copies() == 1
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
        let Self { staging, slabs, .. } = self;
        if staging.device.unproven_work().is_some() {
            tracing::warn!(device = %staging.device, "leaking a ring that a lost device may still use");
            sys::leak(std::mem::take(slabs));
        }
        staging.give_back(slabs.drain(..));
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
