//! Fences that a host thread signals.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hal::{Error, Result};

use super::Fence;
use crate::sys::sync::atomic::{AtomicBool, Ordering};
use crate::sys::sync::{Condvar, Mutex};
use crate::sys::{fork, host_function, rank};

/// Work that a host thread is doing. Dropping this signals its fences.
///
/// Whoever holds one must not wait for anything that waits for those fences.
#[derive(Default)]
pub(crate) struct Signal(Arc<Flag>);

enum Failure {
    Ended(Error),
    /// A device may go on with the work.
    Unproven(Error),
}

#[derive(Default)]
pub(crate) struct Flag {
    is_set: AtomicBool,
    /// Stored before the flag is set.
    failure: OnceLock<Failure>,
    /// It is stored under the lock.
    has_waiters: AtomicBool,
    lock: Mutex<(), { rank::LEAF }>,
    set: Condvar,
}

impl Signal {
    pub(crate) fn fence(&self) -> Fence {
        Fence::Host(self.waiter())
    }

    pub(crate) fn waiter(&self) -> Arc<Flag> {
        Arc::clone(&self.0)
    }

    /// Signals that the work has ended badly.
    pub(crate) fn fail(self, error: Error) {
        _ = self.0.failure.set(Failure::Ended(error));
    }

    /// Signals that the work has failed, and that its end can never be proved.
    pub(crate) fn abandon(self, error: Error) {
        _ = self.0.failure.set(Failure::Unproven(error));
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        // Pairs with `is_set`, so that what the work wrote is visible.
        self.0.is_set.store(true, Ordering::Release);
        if fork::is_child() {
            return;
        }
        let _guard = self.0.lock.lock();
        if self.0.has_waiters() {
            self.0.set.notify_all();
        }
    }
}

impl Flag {
    fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Acquire)
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.has_waiters.load(Ordering::Relaxed)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.is_set() && !matches!(self.failure.get(), Some(Failure::Unproven(_)))
    }

    pub(super) fn outcome(&self) -> Result<()> {
        match self.failure.get() {
            Some(Failure::Ended(error) | Failure::Unproven(error)) => Err(error.clone()),
            None => Ok(()),
        }
    }

    pub(super) fn poll(&self) -> Result<bool> {
        let is_set = self.is_set();
        match self.failure.get() {
            Some(Failure::Unproven(error)) => Err(error.clone()),
            _ => Ok(is_set),
        }
    }

    pub(super) fn wait(&self) -> Result<()> {
        host_function::check()?;
        let mut guard = self.lock.lock();
        while !self.is_set() {
            self.has_waiters.store(true, Ordering::Relaxed);
            guard = self.set.wait(guard);
        }
        self.poll().map(drop)
    }

    pub(crate) fn wait_at_most(&self, timeout: Duration) {
        let guard = self.lock.lock();
        if !self.is_set() {
            self.has_waiters.store(true, Ordering::Relaxed);
            drop(self.set.wait_timeout(&self.lock, guard, timeout));
        }
    }
}
