//! Fences that a host thread signals.

use std::sync::Arc;
use std::time::Duration;

use hal::Result;

use super::Fence;
use crate::sys::sync::atomic::{AtomicBool, Ordering};
use crate::sys::sync::{Condvar, Mutex};
use crate::sys::{fork, host_function, rank};

/// Work that a host thread is doing. Dropping this signals its fences.
///
/// Whoever holds one must not wait for anything that waits for those fences.
#[derive(Default)]
pub(crate) struct Signal(Arc<Flag>);

#[derive(Default)]
pub(crate) struct Flag {
    is_set: AtomicBool,
    has_waiters: Mutex<bool, { rank::LEAF }>,
    set: Condvar,
}

impl Signal {
    pub(crate) fn fence(&self) -> Fence {
        Fence::Host(self.waiter())
    }

    pub(crate) fn waiter(&self) -> Arc<Flag> {
        Arc::clone(&self.0)
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        // Pairs with `is_set`, so that what the work wrote is visible.
        self.0.is_set.store(true, Ordering::Release);
        if !fork::is_child() && *self.0.has_waiters.lock() {
            self.0.set.notify_all();
        }
    }
}

impl Flag {
    pub(super) fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Acquire)
    }

    pub(super) fn wait(&self) -> Result<()> {
        host_function::check()?;
        let mut has_waiters = self.has_waiters.lock();
        while !self.is_set() {
            *has_waiters = true;
            has_waiters = self.set.wait(has_waiters);
        }
        Ok(())
    }

    pub(crate) fn wait_at_most(&self, timeout: Duration) {
        let mut has_waiters = self.has_waiters.lock();
        if !self.is_set() {
            *has_waiters = true;
            drop(self.set.wait_timeout(&self.has_waiters, has_waiters, timeout));
        }
    }
}
