//! Whether a device still works.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use hal::{Error, ErrorKind, Result};

use crate::sys::{self, fork};

/// Remembers why a device was lost, so that every later call gives the first cause.
pub(super) struct Health {
    id: String,
    loss: OnceLock<Error>,
    has_unproven_work: AtomicBool,
}

impl Health {
    pub(super) fn new(id: String) -> Self {
        Self { id, loss: OnceLock::new(), has_unproven_work: AtomicBool::new(false) }
    }

    /// Fails if the device is lost, or the process was forked.
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        fork::check()?;
        self.loss.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Passes a backend's answer on. If it says that the device is lost, gives the first cause instead.
    #[inline]
    pub(super) fn observe<T>(&self, answer: Result<T>) -> Result<T> {
        answer.map_err(|error| match error.kind() {
            ErrorKind::DeviceLost => self.mark_lost(error),
            _ => error,
        })
    }

    /// Records that a queue could not be proved idle, which loses the device. Returns why it is lost.
    pub(super) fn mark_unproven(&self, cause: &Error) -> Error {
        let reason = format!("its driver does not confirm that a stream has stopped: {cause}");
        let loss = self.mark_lost(Error::new(ErrorKind::DeviceLost, reason));
        self.has_unproven_work.store(true, Ordering::Release);
        loss
    }

    /// Why the device is lost, if some of its work may still be running.
    pub(super) fn unproven_work(&self) -> Option<Error> {
        if self.has_unproven_work.load(Ordering::Acquire) { self.loss.get().cloned() } else { None }
    }

    #[cold]
    fn mark_lost(&self, cause: Error) -> Error {
        let loss = cause.context(format_args!("{} is lost", self.id));
        if self.loss.set(loss.clone()).is_ok() && !cfg!(loom) {
            // The call that found out may have been made under a lock.
            let (device, cause) = (self.id.clone(), loss.clone());
            sys::run_in_background(move || {
                sys::run_user_code(|| tracing::error!(device, %cause, "device lost"));
            });
        }
        self.loss.get().cloned().unwrap_or(loss)
    }
}
