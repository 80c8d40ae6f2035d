//! Items that each wait for a position in some queue.

use std::collections::BTreeMap;

/// A point in one of many in-order queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    /// Tells the queue from every other that is waited for.
    pub(crate) queue: usize,
    pub(crate) sequence: u64,
}

/// A position, and a number that tells the items there apart.
type Key = (Position, u64);

/// Items sorted by position. A queue reaches its positions in order, so a poll needs to look only at
/// the first item of each queue, however many wait behind it.
pub(crate) struct WaitList<T>(BTreeMap<Key, T>);

impl<T> Default for WaitList<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> WaitList<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn has_any_at(&self, position: Position) -> bool {
        self.0.range((position, 0)..=(position, u64::MAX)).next().is_some()
    }

    /// Adds an item, and returns the one that had the same key.
    pub(crate) fn insert(&mut self, key: Key, item: T) -> Option<T> {
        self.0.insert(key, item)
    }

    pub(crate) fn remove(&mut self, key: Key) -> Option<T> {
        self.0.remove(&key)
    }

    /// The first item of `queue`, or else of the next queue that has one.
    pub(crate) fn first_from(&self, queue: usize) -> Option<(Key, &T)> {
        let start = (Position { queue, sequence: 0 }, 0);
        self.0.range(start..).next().map(|(&key, item)| (key, item))
    }

    /// Removes the first `most` items of one queue, up to and including those at `position`.
    pub(crate) fn remove_up_to(&mut self, position: Position, most: usize) -> Vec<T> {
        let range = (Position { sequence: 0, ..position }, 0)..=(position, u64::MAX);
        let keys: Vec<Key> = self.0.range(range).take(most).map(|(&key, _)| key).collect();
        keys.into_iter().filter_map(|key| self.remove(key)).collect()
    }

    pub(crate) fn items(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn only_the_reached_items_of_one_queue_are_removed() {
        let mut list = WaitList::default();
        for (number, (queue, sequence)) in (0..).zip([(7, 3), (7, 1), (5, 1), (7, 2), (7, 2)]) {
            list.insert((Position { queue, sequence }, number), number);
        }
        assert_eq!(list.first_from(6).map(|(_, &item)| item), Some(1));
        assert_eq!(list.remove_up_to(Position { queue: 7, sequence: 2 }, 9), [1, 3, 4]);
        assert_eq!(list.items().copied().collect::<Vec<_>>(), [2, 0]);
        assert!(list.first_from(8).is_none());
    }
}
