//! The work that earlier owners left running on free memory.
//!
//! It is kept by address, apart from the free list. So holes merge whatever their streams, and a new
//! block inherits only the work on its own bytes.

use std::collections::BTreeMap;

use super::free_list::Extent;
use crate::order::{Fences, Timeline};

/// Returns true if `stream` is known not to have to wait for `work`. With no stream, if the CPU is.
#[inline]
pub(super) fn is_ready_for(work: &Fences, stream: Option<&Timeline>) -> bool {
    work.iter().all(|fence| stream.is_some_and(|own| fence.is_on(own)) || fence.has_ended())
}

/// Disjoint ranges: from a segment and an end, to the start and the work.
#[derive(Default)]
pub(super) struct Busy(BTreeMap<(u32, usize), (usize, Fences)>);

impl Busy {
    /// Takes `work` as that on bytes that have none noted.
    #[inline]
    pub(super) fn insert(&mut self, extent: Extent, work: &mut Fences) {
        if !work.have_ended() {
            self.0.insert((extent.segment, extent.end()), (extent.offset, std::mem::take(work)));
        }
    }

    /// The end of the last range in `extent` whose work `stream` would have to wait for.
    #[inline]
    pub(super) fn busy_until(&self, extent: Extent, stream: Option<&Timeline>) -> Option<usize> {
        if self.0.is_empty() {
            return None;
        }
        self.within(extent)
            .filter(|(_, work)| !is_ready_for(work, stream))
            .last()
            .map(|(end, _)| end)
    }

    /// Moves the work on `extent` to `claimed`. Bytes outside it keep theirs.
    #[inline]
    pub(super) fn claim(&mut self, extent: Extent, claimed: &mut Fences) {
        if !self.0.is_empty() {
            self.cut_out(extent, claimed);
        }
    }

    /// The work on every range.
    pub(super) fn work(&self) -> impl Iterator<Item = &Fences> {
        self.0.values().map(|(_, work)| work)
    }

    /// Forgets the work that is known to have ended.
    pub(super) fn prune(&mut self) {
        self.0.retain(|_, (_, work)| !work.have_ended());
    }

    fn cut_out(&mut self, extent: Extent, claimed: &mut Fences) {
        loop {
            let first = self.within(extent).next().map(|(end, _)| (extent.segment, end));
            let Some(((segment, end), (start, work))) =
                first.and_then(|key| self.0.remove_entry(&key))
            else {
                return;
            };
            if work.have_ended() {
                continue;
            }
            if start < extent.offset {
                self.0.insert((segment, extent.offset), (start, work.clone()));
            }
            if end > extent.end() {
                self.0.insert((segment, end), (extent.end(), work.clone()));
            }
            claimed.merge(work);
        }
    }

    /// The end and the work of each range that overlaps `extent`, in order.
    fn within(&self, extent: Extent) -> impl Iterator<Item = (usize, &Fences)> {
        self.0
            .range((extent.segment, extent.offset + 1)..=(extent.segment, usize::MAX))
            .take_while(move |(_, (start, _))| *start < extent.end())
            .map(|(&(_, end), (_, work))| (end, work))
    }
}
