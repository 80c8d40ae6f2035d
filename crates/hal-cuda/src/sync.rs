//! Locking.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No code panics under this crate's locks, so the data behind a poisoned one is still valid.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
