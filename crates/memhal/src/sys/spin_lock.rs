//! A lock that costs one atomic exchange, where a mutex costs two.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Backoff;
use super::rank::Held;

/// For a value that one thread uses nearly always, and for a few instructions at a time.
#[derive(Default)]
pub(crate) struct SpinLock<T, const RANK: u8> {
    is_locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: only the thread that set `is_locked` reaches the value.
unsafe impl<T: Send, const RANK: u8> Sync for SpinLock<T, RANK> {}

struct Unlock<'a>(&'a AtomicBool);

impl Drop for Unlock<'_> {
    #[inline]
    fn drop(&mut self) {
        // Pairs with the next holder's swap.
        self.0.store(false, Ordering::Release);
    }
}

impl<T, const RANK: u8> SpinLock<T, RANK> {
    #[inline]
    pub(crate) fn with<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        let _held = Held::<RANK>::new();
        if self.is_locked.swap(true, Ordering::Acquire) {
            self.lock_contended();
        }
        let _unlock = Unlock(&self.is_locked);
        // SAFETY: this thread set the flag, and holds it until `body` has returned.
        body(unsafe { &mut *self.value.get() })
    }

    #[cold]
    fn lock_contended(&self) {
        let mut backoff = Backoff::default();
        while self.is_locked.load(Ordering::Relaxed) || self.is_locked.swap(true, Ordering::Acquire)
        {
            backoff.pause();
        }
    }
}
