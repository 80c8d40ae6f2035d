//! Leaking on purpose.

use std::sync::{Mutex, PoisonError};

/// Keeps `value` for the life of the process, because a device may still use its memory.
///
/// It stays reachable, so that a leak checker reports only the leaks that are mistakes.
pub(crate) fn leak(value: impl Send + 'static) {
    static LEAKED: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());
    if super::fork::is_child() || cfg!(loom) {
        return std::mem::forget(value);
    }
    LEAKED.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(value));
}
