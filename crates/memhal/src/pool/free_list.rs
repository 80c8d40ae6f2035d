//! Best fit over segments of addresses. It knows no device, no stream and no memory.

use std::ops::Range;

use super::bins::Bins;

/// Names a block or a hole. The one at the start of a segment keeps its name for good.
pub(super) type Id = u32;
pub(super) const NONE: Id = Id::MAX;

/// Some bytes of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) segment: u32,
    pub(super) offset: usize,
    pub(super) len: usize,
}

impl Extent {
    #[inline]
    pub(super) fn end(self) -> usize {
        self.offset + self.len
    }

    #[inline]
    pub(super) fn range(self) -> Range<usize> {
        self.offset..self.end()
    }
}

/// A block or a hole. No two holes are neighbours.
#[derive(Clone, Copy)]
pub(super) struct Node {
    pub(super) extent: Extent,
    /// Its neighbours in its bin's list.
    pub(super) in_bin: (Id, Id),
    before: Id,
    after: Id,
    is_hole: bool,
}

/// Cuts blocks out of holes, and merges them back. Lengths are multiples of the bins' quantum.
#[derive(Default)]
pub(super) struct FreeList {
    nodes: Vec<Node>,
    spare: Vec<Id>,
    bins: Bins,
}

impl FreeList {
    /// Adds a segment, as one hole.
    pub(super) fn add(&mut self, segment: u32, len: usize) -> Id {
        self.new_hole(Extent { segment, offset: 0, len }, NONE, NONE)
    }

    /// Removes a segment that is [vacant](Self::is_vacant).
    pub(super) fn remove(&mut self, hole: Id) {
        self.discard(hole);
    }

    /// The shortest hole of at least `len`.
    #[inline]
    pub(super) fn best_fit(&self, len: usize) -> Option<Id> {
        self.bins.best_fit(len)
    }

    #[inline]
    pub(super) fn extent(&self, id: Id) -> Extent {
        self.nodes[id as usize].extent
    }

    /// Whether it is a hole that spans its segment.
    #[inline]
    pub(super) fn is_vacant(&self, id: Id) -> bool {
        let node = &self.nodes[id as usize];
        node.is_hole && node.before == NONE && node.after == NONE
    }

    /// Makes a block, of the same name, of the first `len` bytes of `hole`.
    #[inline]
    pub(super) fn take(&mut self, hole: Id, len: usize) {
        self.bins.remove(&mut self.nodes, hole);
        let node = &mut self.nodes[hole as usize];
        let (whole, after) = (node.extent, node.after);
        node.is_hole = false;
        node.extent.len = len;
        if len < whole.len {
            let rest = Extent { offset: whole.offset + len, len: whole.len - len, ..whole };
            let rest = self.new_hole(rest, hole, after);
            self.link(hole, rest);
            self.link(rest, after);
        }
    }

    /// Frees a block, and names the hole that it has become part of.
    #[inline]
    pub(super) fn give(&mut self, block: Id) -> Id {
        let Node { extent: Extent { mut len, .. }, before, mut after, .. } =
            self.nodes[block as usize];
        let mut hole = block;
        if let Some(&next) = self.nodes.get(after as usize).filter(|next| next.is_hole) {
            self.discard(after);
            len += next.extent.len;
            after = next.after;
        }
        if let Some(previous) = self.nodes.get(before as usize).filter(|node| node.is_hole) {
            len += previous.extent.len;
            hole = before;
            self.bins.remove(&mut self.nodes, before);
            self.spare.push(block);
        }
        let node = &mut self.nodes[hole as usize];
        node.is_hole = true;
        node.extent.len = len;
        self.link(hole, after);
        self.bins.insert(&mut self.nodes, hole);
        hole
    }

    /// Every hole, in no order.
    pub(super) fn holes(&self) -> impl Iterator<Item = (Id, Extent)> {
        (0..).zip(&self.nodes).filter(|(_, node)| node.is_hole).map(|(id, node)| (id, node.extent))
    }

    #[inline]
    fn link(&mut self, first: Id, second: Id) {
        self.nodes[first as usize].after = second;
        if let Some(second) = self.nodes.get_mut(second as usize) {
            second.before = first;
        }
    }

    #[inline]
    fn new_hole(&mut self, extent: Extent, before: Id, after: Id) -> Id {
        let node = Node { extent, in_bin: (NONE, NONE), before, after, is_hole: true };
        let id = self.spare.pop().unwrap_or(self.nodes.len() as Id);
        match self.nodes.get_mut(id as usize) {
            Some(spare) => *spare = node,
            None => self.nodes.push(node),
        }
        self.bins.insert(&mut self.nodes, id);
        id
    }

    #[inline]
    fn discard(&mut self, hole: Id) {
        self.bins.remove(&mut self.nodes, hole);
        self.nodes[hole as usize].is_hole = false;
        self.spare.push(hole);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::bins::QUANTUM;
    use super::{Extent, FreeList, Id};

    #[derive(Clone, Debug)]
    enum Step {
        Add(usize),
        Take(usize),
        Give(prop::sample::Index),
        RemoveVacant,
    }

    /// Knows only the segments and the blocks, and works the holes out each time.
    #[derive(Default)]
    struct Model {
        /// The first node and the length of each segment that is left.
        segments: Vec<Option<(Id, usize)>>,
        blocks: Vec<(Id, Extent)>,
    }

    impl Model {
        fn holes(&self) -> Vec<Extent> {
            let mut holes = Vec::new();
            for (segment, known) in (0..).zip(&self.segments) {
                let Some((_, len)) = *known else { continue };
                let inside = self.blocks.iter().filter(|(_, block)| block.segment == segment);
                let mut edges: Vec<_> = inside.map(|(_, it)| (it.offset, it.end())).collect();
                edges.sort_unstable();
                let mut offset = 0;
                for (start, end) in edges.into_iter().chain([(len, len)]) {
                    assert!(start >= offset, "blocks overlap, or leave their segment");
                    if start > offset {
                        holes.push(Extent { segment, offset, len: start - offset });
                    }
                    offset = end;
                }
            }
            holes
        }
    }

    /// Lengths that repeat, that straddle the two sorts of bin, and that share a sorted bin.
    fn length() -> impl Strategy<Value = usize> {
        prop_oneof![1..8usize, 4090..4100usize, 8192..8800usize, 1..1usize << 22]
            .prop_map(|quanta| quanta * QUANTUM)
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            2 => length().prop_map(Step::Add),
            10 => length().prop_map(Step::Take),
            7 => any::<prop::sample::Index>().prop_map(Step::Give),
            1 => Just(Step::RemoveVacant),
        ]
    }

    fn apply(step: Step, list: &mut FreeList, model: &mut Model) {
        match step {
            Step::Add(len) => {
                let first = list.add(model.segments.len() as u32, len);
                model.segments.push(Some((first, len)));
            }
            Step::Take(len) => {
                let fitting = model.holes().into_iter().filter(|hole| hole.len >= len);
                let best = fitting.min_by_key(|hole| hole.len);
                let found = list.best_fit(len);
                assert_eq!(found.map(|id| list.extent(id).len), best.map(|hole| hole.len));
                let (Some(id), Some(best)) = (found, best) else { return };
                if best.len > 1 << 20 {
                    assert_eq!(list.extent(id), best, "the first of equal long holes");
                }
                list.take(id, len);
                assert_eq!(list.extent(id).len, len);
                model.blocks.push((id, list.extent(id)));
            }
            Step::Give(_) if model.blocks.is_empty() => {}
            Step::Give(which) => {
                let (id, block) = model.blocks.swap_remove(which.index(model.blocks.len()));
                assert_eq!(list.extent(id), block);
                let hole = list.give(id);
                assert!(list.extent(hole).range().contains(&block.offset));
            }
            Step::RemoveVacant => {
                for (segment, known) in (0..).zip(&mut model.segments) {
                    let Some((first, _)) = *known else { continue };
                    let is_vacant = model.blocks.iter().all(|(_, it)| it.segment != segment);
                    assert_eq!(list.is_vacant(first), is_vacant);
                    if is_vacant {
                        list.remove(first);
                        *known = None;
                    }
                }
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 128,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_fits_and_merges_as_the_model_does(steps in prop::collection::vec(step(), 1..200)) {
            let (mut list, mut model) = (FreeList::default(), Model::default());
            for step in steps {
                apply(step, &mut list, &mut model);
                let mut holes: Vec<_> = list.holes().map(|(_, hole)| hole).collect();
                holes.sort_by_key(|hole| (hole.segment, hole.offset));
                prop_assert_eq!(holes, model.holes());
            }
        }
    }

    #[test]
    fn the_longest_length_has_a_bin() {
        let (mut list, longest) = (FreeList::default(), usize::MAX / QUANTUM * QUANTUM);
        let hole = list.add(0, longest - QUANTUM);
        assert_eq!(list.best_fit(QUANTUM), Some(hole));
        assert_eq!(list.best_fit(longest), None);
    }
}
