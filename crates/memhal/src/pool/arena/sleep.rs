//! Finding the commits that only sleeping blocks and holes lie in.

use std::ops::Range;
use std::sync::Arc;

use super::{Arena, Memory};
use crate::driver::RawBuffer;
use crate::pool::block::Block;
use crate::pool::budget::Reservation;
use crate::pool::free_list::Extent;

/// A commit that its range no longer lists.
pub(in crate::pool) struct TakenCommit {
    pub(in crate::pool) buffer: Arc<RawBuffer>,
    pub(in crate::pool) range: Range<usize>,
    segment: u32,
    reservation: Reservation,
}

impl Arena {
    pub(in crate::pool) fn add_asleep(&mut self, block: &Block) {
        if block.is_pooled() {
            self.asleep.insert((block.class as usize, block.id), self.extent(block));
        }
    }

    pub(in crate::pool) fn remove_asleep(&mut self, block: &Block) {
        if block.is_pooled() {
            self.asleep.remove(&(block.class as usize, block.id));
        }
    }

    /// Takes the commits that hold no work and no block that is awake, if any block is asleep.
    pub(in crate::pool) fn take_commits_asleep(&mut self) -> Vec<TakenCommit> {
        if self.asleep.is_empty() {
            return Vec::new();
        }
        self.collect_free_blocks();
        let holes = self.lists.iter().flat_map(|list| list.holes()).map(|(_, hole)| hole);
        let mut taken = Vec::new();
        for run in merged(holes.chain(self.asleep.values().copied()).collect()) {
            let Some(segment) = &mut self.segments[run.segment as usize] else { continue };
            let Memory::Range(commits) = &mut segment.memory else { continue };
            for range in commits.inside(run.range()).collect::<Vec<_>>() {
                let extent = Extent { offset: range.start, len: range.len(), ..run };
                if self.busy.busy_until(extent, None).is_none()
                    && let Some(reservation) = commits.remove(&range)
                {
                    let buffer = Arc::clone(&segment.buffer);
                    taken.push(TakenCommit { buffer, range, segment: run.segment, reservation });
                }
            }
        }
        taken
    }

    /// Lists again a commit that the driver would not take back.
    pub(in crate::pool) fn restore_commit(&mut self, commit: TakenCommit) {
        if let Some(segment) = &mut self.segments[commit.segment as usize]
            && let Memory::Range(commits) = &mut segment.memory
        {
            commits.insert(commit.range, commit.reservation);
        }
    }
}

/// Joins the extents that touch.
fn merged(mut extents: Vec<Extent>) -> Vec<Extent> {
    extents.sort_by_key(|extent| (extent.segment, extent.offset));
    extents.dedup_by(|next, run| {
        let touches = next.segment == run.segment && next.offset == run.end();
        if touches {
            run.len += next.len;
        }
        touches
    });
    extents
}
