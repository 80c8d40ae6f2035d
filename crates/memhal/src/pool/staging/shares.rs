//! How many slabs each of the blocking copies under way may have.
//!
//! The invariant: the shares add up to no more than the limit that they were taken under, and a copy
//! gets one only when no earlier copy is waiting. Every wait is bounded, so two copies between the same
//! two devices, each with the share that the other wants, cannot deadlock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::sys::rank;
use crate::sys::sync::{Condvar, Mutex, thread_number};

#[derive(Default)]
pub(super) struct Shares {
    state: Mutex<State, { rank::LEAF }>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The copies that have a share, and their slabs in all.
    holders: usize,
    slabs: usize,
    /// The threads that wait, in the order they came.
    waiting: VecDeque<u64>,
}

/// The right to take so many slabs.
pub(super) struct Share<'a> {
    shares: &'a Shares,
    pub(super) slabs: usize,
    /// The copies that were under way or waiting when it was taken, this one included.
    pub(super) copies: usize,
}

impl Shares {
    /// Up to `wanted` of `limit` slabs. If others have them all, it waits for as long as `patience`.
    pub(super) fn take(
        &self,
        wanted: usize,
        limit: usize,
        patience: Duration,
    ) -> Option<Share<'_>> {
        let mut state = self.state.lock();
        if state.slabs >= limit || !state.waiting.is_empty() {
            let (me, start) = (thread_number(), Instant::now());
            let is_served =
                |state: &State| state.slabs < limit && state.waiting.front() == Some(&me);
            state.waiting.push_back(me);
            while !is_served(&state)
                && let Some(left) = patience.checked_sub(start.elapsed()).filter(|it| !it.is_zero())
            {
                state = self.changed.wait_timeout(&self.state, state, left).0;
            }
            let has_given_up = !is_served(&state);
            state.waiting.retain(|&thread| thread != me);
            self.wake(&state);
            if has_given_up {
                return None;
            }
        }
        state.holders += 1;
        let (copies, free) = (state.holders + state.waiting.len(), limit - state.slabs);
        // One slab is left for the next copy to come, so that it need not wait.
        let fair = if copies == 1 { free } else { (limit / copies).min(free - 1) };
        let slabs = wanted.min(fair).max(1);
        state.slabs += slabs;
        Some(Share { shares: self, slabs, copies })
    }

    fn wake(&self, state: &State) {
        if !state.waiting.is_empty() {
            self.changed.notify_all();
        }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let mut state = self.shares.state.lock();
        state.holders -= 1;
        state.slabs -= self.slabs;
        self.shares.wake(&state);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn later_copies_get_less_until_nothing_is_left() {
        let shares = Shares::default();
        let taken: Vec<_> = std::iter::from_fn(|| shares.take(8, 14, Duration::ZERO)).collect();
        assert!(taken.iter().map(|share| share.slabs).eq([8, 5, 1]));
        assert!(shares.take(1, 14, Duration::from_millis(1)).is_none());
        assert!(taken.iter().map(|share| share.copies).eq([1, 2, 3]));
        drop(taken);
        let alone = shares.take(20, 14, Duration::ZERO).unwrap();
        assert_eq!((alone.slabs, alone.copies), (14, 1));
    }

    #[test]
    fn waiting_copies_are_served_in_order_and_before_a_copy_that_comes_back() {
        let (shares, served) = (&Shares::default(), &std::sync::Mutex::new(Vec::new()));
        let copy = move |name| {
            let _share = shares.take(1, 1, Duration::MAX).unwrap();
            served.lock().unwrap().push(name);
        };
        std::thread::scope(|scope| {
            let first = shares.take(1, 1, Duration::ZERO).unwrap();
            for name in 0..3 {
                scope.spawn(move || copy(name));
                while shares.state.lock().waiting.len() <= name {
                    std::thread::yield_now();
                }
            }
            drop(first);
            copy(3);
        });
        assert_eq!(*served.lock().unwrap(), [0, 1, 2, 3]);
    }
}
