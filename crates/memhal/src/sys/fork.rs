//! Detecting a forked child.
//!
//! A child has neither its parent's threads nor its driver state, and any lock may be held for good.
//! So every call fails before it takes a lock, and every drop skips the driver.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};

use hal::{Error, ErrorKind, Result};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// Returns true if this process was forked from one that used memhal.
#[inline]
pub(crate) fn is_child() -> bool {
    IS_CHILD.load(Ordering::Relaxed)
}

/// Fails in a forked child.
#[inline]
pub(crate) fn check() -> Result<()> {
    if is_child() { Err(refusal()) } else { Ok(()) }
}

#[cold]
fn refusal() -> Error {
    let reason = "this process was forked from one that uses memhal, and drivers do not survive a fork; exec first";
    Error::new(ErrorKind::DeviceLost, reason)
}

/// Starts watching for forks.
pub(crate) fn watch() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            IS_CHILD.store(true, Ordering::Relaxed);
        }
        static WATCHING: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only stores to an atomic, which a forked child may do.
        WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
}

/// A driver's object, which a forked child forgets instead of dropping.
pub(crate) struct ParentOnly<T>(ManuallyDrop<T>);

impl<T> ParentOnly<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T> Deref for ParentOnly<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for ParentOnly<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T> Drop for ParentOnly<T> {
    fn drop(&mut self) {
        if !is_child() {
            // SAFETY: the value is not used after its wrapper's drop.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}
