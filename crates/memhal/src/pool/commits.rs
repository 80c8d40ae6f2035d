//! Which parts of a reserved range have memory behind them.

use std::collections::BTreeMap;
use std::ops::Range;

/// The commits of one range, each with a `T`. A commit can be undone only as a whole.
pub(super) struct Commits<T> {
    /// The end of each, by its start.
    ends: BTreeMap<usize, (usize, T)>,
    /// There is no gap before this offset.
    solid: usize,
}

impl<T> Commits<T> {
    pub(super) fn new() -> Self {
        Self { ends: BTreeMap::new(), solid: 0 }
    }

    pub(super) fn insert(&mut self, commit: Range<usize>, value: T) {
        self.ends.insert(commit.start, (commit.end, value));
        while let Some(&(end, _)) = self.ends.get(&self.solid) {
            self.solid = end;
        }
    }

    pub(super) fn remove(&mut self, commit: &Range<usize>) -> Option<T> {
        self.solid = self.solid.min(commit.start);
        self.ends.remove(&commit.start).map(|(_, value)| value)
    }

    #[inline]
    pub(super) fn cover(&self, range: Range<usize>) -> bool {
        range.end <= self.solid || self.gaps(range).is_empty()
    }

    /// The parts of `range` that have no memory, in order.
    pub(super) fn gaps(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let range = range.start.max(self.solid).min(range.end)..range.end;
        let before = self.ends.range(..range.start).next_back();
        let mut covered = before.map_or(range.start, |(_, &(end, _))| end.max(range.start));
        let mut gaps = Vec::new();
        let commits = self.ends.range(range.clone()).map(|(&start, &(end, _))| (start, end));
        for (start, end) in commits.chain([(range.end, range.end)]) {
            if covered < start {
                gaps.push(covered..start);
            }
            covered = end;
        }
        gaps
    }

    /// The commits that lie wholly in `range`, the last first.
    pub(super) fn inside(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let limit = range.end;
        let commits = self.ends.range(range).rev().map(|(&start, &(end, _))| start..end);
        commits.filter(move |commit| commit.end <= limit)
    }
}

#[cfg(test)]
mod tests {
    use super::Commits;

    #[test]
    fn a_gap_opens_where_a_commit_is_undone() {
        let mut commits = Commits::new();
        [4..6, 0..4, 6..10].into_iter().for_each(|commit| commits.insert(commit, ()));
        assert!(commits.cover(1..10) && !commits.cover(9..11));
        commits.remove(&(4..6));
        assert!(commits.cover(7..9) && !commits.cover(3..5));
        assert_eq!(commits.gaps(2..12), [4..6, 10..12]);
    }

    #[test]
    fn a_commit_that_sticks_out_of_a_hole_is_not_inside_it() {
        let mut commits = Commits::new();
        [0..4, 4..6, 6..8, 8..12].into_iter().for_each(|commit| commits.insert(commit, ()));
        assert_eq!(commits.inside(1..11).collect::<Vec<_>>(), [6..8, 4..6]);
    }
}
