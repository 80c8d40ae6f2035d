//! The progress of a queue, and events as points in it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use hal::{Error, Event, Result};

/// Locks state that no holder ever leaves half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The number of jobs that a queue has finished.
#[derive(Default)]
pub(crate) struct Progress {
    finished: AtomicU64,
    /// The lowest count that a blocked thread waits for, so that no other job costs a wake-up.
    next_wakeup: Mutex<Option<u64>>,
    advanced: Condvar,
}

impl Progress {
    pub(crate) fn has_reached(&self, count: u64) -> bool {
        self.finished.load(Ordering::Acquire) >= count
    }

    pub(crate) fn wait_for(&self, count: u64) {
        let mut next_wakeup = lock(&self.next_wakeup);
        while !self.has_reached(count) {
            *next_wakeup = Some(next_wakeup.map_or(count, |other| other.min(count)));
            next_wakeup = self.advanced.wait(next_wakeup).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub(crate) fn advance(&self) {
        let finished = self.finished.fetch_add(1, Ordering::Release) + 1;
        if lock(&self.next_wakeup).take_if(|next_wakeup| *next_wakeup <= finished).is_some() {
            self.advanced.notify_all();
        }
    }
}

/// The point after a queue's first `count` jobs.
#[derive(Clone)]
pub(crate) struct HostEvent {
    pub(crate) progress: Arc<Progress>,
    pub(crate) count: u64,
    pub(crate) reached_at: Option<Arc<OnceLock<Instant>>>,
}

impl HostEvent {
    fn time(&self) -> Option<Instant> {
        self.reached_at.as_ref()?.get().copied()
    }
}

// SAFETY: the count is released after each job and acquired here, and no job can fail.
unsafe impl Event for HostEvent {
    fn is_complete(&self) -> Result<bool> {
        Ok(self.progress.has_reached(self.count))
    }

    fn synchronize(&self) -> Result<()> {
        self.progress.wait_for(self.count);
        Ok(())
    }

    fn elapsed_since(&self, start: &dyn Event) -> Result<Duration> {
        match (start.downcast_ref().and_then(Self::time), self.time()) {
            (Some(start), Some(end)) => Ok(end.saturating_duration_since(start)),
            _ => Err(Error::invalid("both events must be timed, complete and of the host device")),
        }
    }
}
