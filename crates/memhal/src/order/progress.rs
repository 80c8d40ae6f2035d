//! How far one stream has got, as its events tell.
//!
//! A stream is *running*, *draining* or *unproven*.
//!
//! - While it runs, an event that completes ends all work up to its number.
//! - An event that reports an error fails all pending work, since drivers do not say which failed. The
//!   error proves nothing about the work's end, so the stream is drained. A thread that was going to
//!   block anyway does that itself, and a poll leaves it to a background thread.
//! - While it drains, the driver forgets the failure, so no event is believed. Draining ends the work
//!   and begins a new [`Epoch`], or finds that the work cannot be proved over, for good.
//!
//! The invariant: work counts as ended only on a driver's success, and any failure of it is recorded
//! first. Waiters wait for the one thread that drains. No driver is called under the lock, so a poll
//! waits for nobody.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use hal::{Error, Result};
use smallvec::SmallVec;

use super::Signal;
use super::epoch::Epoch;
use crate::driver::{Drained, OwnedQueue, RawEvent, Running};
use crate::sys::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::sys::sync::{Condvar, Mutex, MutexGuard};
use crate::sys::{self, host_function, rank};

/// With this many events pending, the older half is polled, so that a stream which nobody waits for
/// still gives its events back. As many spent ones are kept.
pub(super) const BACKLOG: usize = 64;

enum Phase {
    Running,
    Draining,
    Unproven(Error),
}

struct State {
    phase: Phase,
    /// All work up to this number has ended. Numbers start at 1.
    ended: u64,
    /// The event of each later number. `None` while it is being recorded, and if that failed.
    events: VecDeque<Option<Arc<RawEvent>>>,
    /// Reusable events whose work has ended. A thread that was asking about one may still hold it.
    spent: Vec<Arc<RawEvent>>,
    /// The highest number that has a fence.
    latest: u64,
    epoch: Arc<Epoch>,
    /// The previous epoch, which has failed, and the last number given out in it.
    failed: Option<(Arc<Epoch>, u64)>,
    /// The first failure that `Stream::synchronize` has not reported.
    unreported: Option<Error>,
}

impl State {
    /// The last number that has been given out.
    fn last(&self) -> u64 {
        self.ended + self.events.len() as u64
    }

    fn slot(&mut self, sequence: u64) -> Option<&mut Option<Arc<RawEvent>>> {
        self.events.get_mut(usize::try_from(sequence.checked_sub(self.ended + 1)?).ok()?)
    }

    fn event(&mut self, sequence: u64) -> Option<Arc<RawEvent>> {
        self.slot(sequence)?.clone()
    }

    fn fail_pending_work(&self, error: Error) {
        self.epoch.fail(self.ended + 1, &error.context("queued work failed"));
    }
}

type Guard<'a> = MutexGuard<'a, State, { rank::TIMELINE }>;

/// A number whose event is about to be recorded.
pub(super) struct Reservation {
    pub(super) epoch: Arc<Epoch>,
    pub(super) sequence: u64,
    /// How many numbers are pending, this one included.
    pub(super) backlog: usize,
    /// An event that may be recorded again, if no other thread holds it.
    pub(super) spent: Option<Arc<RawEvent>>,
}

pub(super) struct Progress {
    state: Mutex<State, { rank::TIMELINE }>,
    drained: Condvar,
    /// Copies of what the state says, for a submission to read without the lock.
    failures: AtomicU64,
    is_draining: AtomicBool,
    pub(super) queue: Arc<OwnedQueue>,
    /// It is the last field, so it signals once the others have been dropped.
    pub(super) dropped: Signal,
}

impl Progress {
    pub(super) fn new(queue: OwnedQueue) -> Arc<Self> {
        Arc::new_cyclic(|stream| Self {
            state: Mutex::new(State {
                phase: Phase::Running,
                ended: 0,
                events: VecDeque::new(),
                spent: Vec::new(),
                latest: 0,
                epoch: Epoch::new(Weak::clone(stream), 0),
                failed: None,
                unreported: None,
            }),
            drained: Condvar::default(),
            failures: AtomicU64::new(0),
            is_draining: AtomicBool::new(false),
            queue: Arc::new(queue),
            dropped: Signal::default(),
        })
    }

    /// How many epochs have ended.
    ///
    /// A drain that has no more work to wait for is allowed to finish first. Otherwise a caller that
    /// has just polled a failure would see its next work fail too.
    #[inline]
    pub(super) fn failures(&self) -> u64 {
        if self.is_draining.load(Ordering::Relaxed) {
            self.finish_idle_drain();
        }
        self.failures_now()
    }

    /// How many epochs have ended. It never waits.
    #[inline]
    pub(super) fn failures_now(&self) -> u64 {
        // Pairs with `end_work`, so that work queued from now on is queued after that drain.
        self.failures.load(Ordering::Acquire)
    }

    #[cold]
    fn finish_idle_drain(&self) {
        let mut state = self.state.lock();
        let latest = state.latest;
        let event = state.event(latest);
        drop(state);
        let is_running =
            |event: &RawEvent| matches!(self.queue.device().query_event(event), Ok(false));
        if event.is_some_and(|event| !is_running(&event)) {
            drop(self.lock_when_drained(latest));
        }
    }

    /// Gives a number to the work that was queued after [`failures`](Self::failures) gave this count.
    ///
    /// If an epoch has ended since, the driver has forgotten whether that work or its inputs failed,
    /// so it counts as failed.
    pub(super) fn reserve(&self, failures: u64) -> Reservation {
        let mut state = self.state.lock();
        state.events.push_back(None);
        let epoch = match &state.failed {
            Some((failed, _)) if failures != self.failures.load(Ordering::Relaxed) => {
                let failed = Arc::clone(failed);
                state.unreported = state.unreported.take().or_else(|| failed.error());
                failed
            }
            _ => Arc::clone(&state.epoch),
        };
        Reservation {
            epoch,
            sequence: state.last(),
            backlog: state.events.len(),
            spent: state.spent.pop(),
        }
    }

    /// Files the event of a reserved number, which may now have a fence.
    ///
    /// Events can be recorded in another order than their numbers. Each is still recorded after the
    /// work of its own and of all lower numbers was queued, which is all that ending them needs.
    pub(super) fn publish(&self, sequence: u64, event: Option<Arc<RawEvent>>) {
        let mut state = self.state.lock();
        state.latest = state.latest.max(sequence);
        if let Some(slot) = state.slot(sequence) {
            *slot = event;
        }
    }

    /// The current epoch, and the highest number that has a fence.
    pub(super) fn latest(&self) -> (Arc<Epoch>, u64) {
        let state = self.state.lock();
        (Arc::clone(&state.epoch), state.latest)
    }

    /// The current epoch, and the number that the next work will have at the least.
    pub(super) fn next(&self) -> (Arc<Epoch>, u64) {
        let state = self.state.lock();
        (Arc::clone(&state.epoch), state.last() + 1)
    }

    /// The event of a number that has not ended.
    pub(super) fn event(&self, sequence: u64) -> Option<Arc<RawEvent>> {
        self.state.lock().event(sequence)
    }

    /// The first pending number that has an event, after skipping so many.
    pub(super) fn oldest_event(&self, skip: usize) -> Option<u64> {
        let state = self.state.lock();
        let mut numbered = (state.ended + 1..).zip(&state.events).skip(skip);
        numbered.find(|(_, event)| event.is_some()).map(|(sequence, _)| sequence)
    }

    pub(super) fn unreported_failure(&self) -> Option<Error> {
        self.state.lock().unreported.clone()
    }

    pub(super) fn take_unreported_failure(&self) -> Option<Error> {
        self.state.lock().unreported.take()
    }

    /// Returns true if the work up to `sequence` has ended, well or not. It never blocks, and fails
    /// if that can never be proved.
    pub(super) fn poll(self: &Arc<Self>, sequence: u64) -> Result<bool> {
        let mut state = self.state.lock();
        if matches!(state.phase, Phase::Running)
            && host_function::check().is_ok()
            && let Some(event) = state.event(sequence)
        {
            drop(state);
            let answer = match self.queue.device().query_event(&event) {
                Ok(false) => return Ok(false),
                answer => answer.map(drop),
            };
            if let Some(last) = self.observe(sequence, answer) {
                self.drain_in_background(last);
            }
            state = self.state.lock();
        }
        match &state.phase {
            Phase::Unproven(error) if sequence > state.ended => Err(error.clone()),
            _ => Ok(sequence <= state.ended),
        }
    }

    /// Blocks until the work up to `sequence` has ended, well or not. Fails if that cannot be proved.
    pub(super) fn wait(&self, sequence: u64) -> Result<()> {
        loop {
            let mut state = self.lock_when_drained(sequence);
            if sequence <= state.ended {
                return Ok(());
            }
            if let Phase::Unproven(error) = &state.phase {
                return Err(error.clone());
            }
            let to_drain = match state.event(sequence) {
                Some(event) => {
                    drop(state);
                    self.observe(sequence, self.queue.device().wait_for_event(&event))
                }
                None => Some(self.begin_drain(state)),
            };
            if let Some(last) = to_drain {
                self.drain(last);
            }
        }
    }

    fn lock_when_drained(&self, sequence: u64) -> Guard<'_> {
        let mut state = self.state.lock();
        while matches!(state.phase, Phase::Draining) && sequence > state.ended {
            state = self.drained.wait(state);
        }
        state
    }

    /// Takes an event's answer. Returns the last number to drain, if the caller must now see to that.
    fn observe(&self, sequence: u64, answer: Result<()>) -> Option<u64> {
        let state = self.state.lock();
        // Another thread may have dealt with this answer since it was given.
        if sequence <= state.ended || !matches!(state.phase, Phase::Running) {
            return None;
        }
        match answer {
            Ok(()) => {
                self.end_work(state, sequence);
                None
            }
            Err(error) => {
                // An event of the failed epoch may repeat the old failure. The drain finds a new one.
                if state.failed.as_ref().is_none_or(|(_, last)| sequence > *last) {
                    state.fail_pending_work(error);
                }
                Some(self.begin_drain(state))
            }
        }
    }

    fn begin_drain(&self, mut state: Guard<'_>) -> u64 {
        self.set_phase(&mut state, Phase::Draining);
        state.last()
    }

    fn drain_in_background(self: &Arc<Self>, last: u64) {
        let stream = Arc::clone(self);
        if !sys::run_in_background(move || stream.drain(last)) {
            // The next poll or wait finds the failure again.
            self.set_phase(&mut self.state.lock(), Phase::Running);
        }
    }

    fn drain(&self, last: u64) {
        let drained = self.queue.get().drain();
        let mut state = self.state.lock();
        match drained {
            Drained::Clean => {}
            Drained::AfterFailure(error) => state.fail_pending_work(error),
            Drained::Unproven(error) => {
                state.fail_pending_work(error.clone());
                state.epoch.mark_unproven();
                return self.set_phase(&mut state, Phase::Unproven(error));
            }
        }
        self.set_phase(&mut state, Phase::Running);
        self.end_work(state, last);
    }

    fn set_phase(&self, state: &mut State, phase: Phase) {
        self.is_draining.store(matches!(phase, Phase::Draining), Ordering::Relaxed);
        state.phase = phase;
        self.drained.notify_all();
    }

    /// Ends the work up to `sequence`, and the epoch too if that has reached a failure.
    fn end_work(&self, mut state: Guard<'_>, sequence: u64) {
        let count = (sequence - state.ended) as usize;
        let State { events, spent, .. } = &mut *state;
        let mut dropped = SmallVec::<[_; BACKLOG / 2]>::new();
        for event in events.drain(..count).flatten() {
            if event.is_reusable && spent.len() < BACKLOG {
                spent.push(event);
            } else {
                dropped.push(event);
            }
        }
        state.ended = sequence;
        state.epoch.mark_ended(sequence);
        if let Err(error) = state.epoch.outcome(sequence + 1) {
            let next = Epoch::new(Weak::clone(&state.epoch.stream), sequence);
            state.failed = Some((std::mem::replace(&mut state.epoch, next), state.last()));
            state.unreported.get_or_insert(error);
            self.failures.fetch_add(1, Ordering::Release);
        }
        // Dropping an event calls the driver.
        drop(state);
        drop(dropped);
    }
}

impl Running for Progress {
    fn is_running(self: Arc<Self>) -> bool {
        matches!(self.poll(self.latest().1), Ok(false))
    }
}
