//! Finding the memory that nothing uses.

use std::ops::Range;

use super::{Accept, Arena, Memory, Segment};
use crate::order::Fences;
use crate::pool::block::Block;
use crate::pool::free_list::Extent;
use crate::pool::policy::Class;
use crate::pool::stats::Entry;

/// A slab that has left the pool, and the work that must end before it is freed.
pub(in crate::pool) type Retired = (Segment, Fences);

/// Idle commits, inside a block that keeps them from being allocated while they are undone.
pub(in crate::pool) struct Evicted {
    pub(in crate::pool) block: Box<Block>,
    pub(in crate::pool) commits: Vec<Range<usize>>,
}

impl Arena {
    /// Puts all that no caller holds in the free lists.
    pub(in crate::pool) fn collect_free_blocks(&mut self) {
        self.empty_caches();
        self.restore_skipped(Accept::Any);
    }

    pub(in crate::pool) fn skipped_work(&self) -> Vec<Fences> {
        self.skipped.iter().map(|block| block.work.clone()).collect()
    }

    /// All the work on free memory that is not known to have ended.
    pub(in crate::pool) fn work_left(&mut self) -> Vec<Fences> {
        self.collect_free_blocks();
        self.busy.prune();
        self.busy.work().cloned().collect()
    }

    /// Gives up vacant slabs, the longest unused first, until the idle bytes are within the limit.
    pub(in crate::pool) fn retire_excess(&mut self) -> Vec<Retired> {
        let idle = (self.slab_bytes + self.skipped_bytes).saturating_sub(self.block_bytes);
        if idle <= self.idle_limit || !self.may_have_vacant {
            return Vec::new();
        }
        let retired = self.retire(idle - self.idle_limit, |_, _, _| true);
        self.may_have_vacant = !retired.is_empty();
        retired
    }

    /// Gives up vacant slabs until they make `bytes`. `which` is given each one's class and length,
    /// and whether its work has ended.
    pub(in crate::pool) fn retire(
        &mut self,
        mut bytes: usize,
        which: impl Fn(Class, usize, bool) -> bool,
    ) -> Vec<Retired> {
        let mut vacant = Vec::new();
        for segment in self.segments.iter().flatten() {
            let list = &self.lists[segment.class as usize];
            let extent = list.extent(segment.first);
            if matches!(segment.memory, Memory::Slab { .. })
                && list.is_vacant(segment.first)
                && which(segment.class, extent.len, self.busy.busy_until(extent, None).is_none())
            {
                vacant.push((segment.vacated, extent));
            }
        }
        vacant.sort_by_key(|&(vacated, _)| vacated);
        let mut retired = Vec::new();
        for (_, extent) in vacant {
            if bytes == 0 {
                break;
            }
            let Some(segment) = self.segments[extent.segment as usize].take() else { continue };
            self.lists[segment.class as usize].remove(segment.first);
            self.spare_segments.push(extent.segment);
            self.slab_bytes -= extent.len;
            bytes = bytes.saturating_sub(extent.len);
            let mut work = Fences::new();
            self.busy.claim(extent, &mut work);
            retired.push((segment, work));
        }
        retired
    }

    /// Picks commits that hold no block and no work until they make `bytes`, from the longest holes,
    /// which best fit uses last.
    pub(in crate::pool) fn evict(&mut self, mut bytes: usize) -> Vec<Evicted> {
        let mut holes = Vec::new();
        for class in [Class::Small, Class::Large] {
            let long = self.lists[class as usize].holes();
            let long = long.filter(|(_, hole)| hole.len >= self.policy.granule);
            holes.extend(long.map(|(id, hole)| (class, id, hole)));
        }
        holes.sort_by_key(|(.., hole)| std::cmp::Reverse(hole.len));
        let mut evicted = Vec::new();
        for (class, id, hole) in holes {
            let memory = self.segment(hole.segment).map(|segment| &segment.memory);
            let Some(Memory::Range(all)) = memory else { continue };
            let mut commits = Vec::new();
            for commit in all.inside(hole.range()) {
                let extent = Extent { offset: commit.start, len: commit.len(), ..hole };
                if bytes == 0 {
                    break;
                } else if self.busy.busy_until(extent, None).is_none() {
                    bytes = bytes.saturating_sub(commit.len());
                    commits.push(commit);
                }
            }
            if let Some(last) = commits.first()
                && let Some(block) = self.cut(class, id, last.end - hole.offset, Entry::UNOWNED)
            {
                evicted.push(Evicted { block, commits });
            }
        }
        evicted
    }

    /// Gives up every segment. No caller holds a block.
    pub(in crate::pool) fn dismantle(&mut self) -> (Vec<Option<Segment>>, Fences) {
        let mut all = Fences::new();
        self.work_left().into_iter().for_each(|work| all.merge(work));
        (std::mem::take(&mut self.segments), all)
    }
}
