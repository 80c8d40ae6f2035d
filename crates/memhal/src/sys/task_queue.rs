//! Async tasks that take turns at something scarce, in the order in which they came.
//!
//! Only the first task tries. If it finds no room, it waits until the count of notifications differs from
//! the one that it read *before* it tried. The invariant: whoever makes room notifies afterwards, so the
//! first task either sees that room or is woken. A task that leaves wakes the next.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};

use super::sync::Mutex;
use super::{fork, rank, run_user_code};

#[derive(Default)]
struct State {
    tasks: BTreeMap<u64, Option<Waker>>,
    next_number: u64,
    notifications: u64,
}

#[derive(Default)]
pub(crate) struct TaskQueue {
    /// A task sets it before it tries, and its try takes the lock under which room is made.
    has_tasks: AtomicBool,
    state: Mutex<State, { rank::LEAF }>,
}

impl TaskQueue {
    /// Resolves when all the tasks that came earlier have left.
    pub(crate) async fn first_place(&self) -> Place<'_> {
        let place = {
            let mut state = self.state.lock();
            let number = state.next_number;
            state.next_number += 1;
            state.tasks.insert(number, None);
            self.has_tasks.store(true, Ordering::Relaxed);
            Place { queue: self, number }
        };
        place.until(|state| state.tasks.keys().next() == Some(&place.number)).await;
        place
    }

    /// Tells the first task that there may be room.
    #[inline]
    pub(crate) fn notify(&self) {
        if self.has_tasks.load(Ordering::Relaxed) {
            self.wake_first();
        }
    }

    #[cold]
    fn wake_first(&self) {
        let mut state = self.state.lock();
        state.notifications += 1;
        let waker = state.tasks.values_mut().next().and_then(Option::take);
        drop(state);
        if let Some(waker) = waker {
            run_user_code(|| waker.wake());
        }
    }
}

/// A task's place in the queue. Dropping it lets the next task try.
pub(crate) struct Place<'a> {
    queue: &'a TaskQueue,
    number: u64,
}

impl Place<'_> {
    /// A future that resolves at the first notification after this call.
    pub(crate) fn next_notification(&self) -> impl Future<Output = ()> {
        let seen = self.queue.state.lock().notifications;
        self.until(move |state| state.notifications != seen)
    }

    fn until(&self, is_reached: impl Fn(&State) -> bool) -> impl Future<Output = ()> {
        poll_fn(move |task| {
            let waker = task.waker().clone();
            let mut state = self.queue.state.lock();
            if is_reached(&state) {
                return Poll::Ready(());
            }
            // It holds a waker, which is dropped with the lock released.
            let _replaced = state.tasks.insert(self.number, Some(waker));
            drop(state);
            Poll::Pending
        })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if fork::is_child() {
            return;
        }
        let mut state = self.queue.state.lock();
        let was_first = state.tasks.keys().next() == Some(&self.number);
        let _waker = state.tasks.remove(&self.number);
        self.queue.has_tasks.store(!state.tasks.is_empty(), Ordering::Relaxed);
        drop(state);
        if was_first {
            self.queue.notify();
        }
    }
}
