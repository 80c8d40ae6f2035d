//! Ranked locks that ignore poison. In the concurrency models, they and the atomics and threads
//! here are loom's.

use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::time::Duration;
#[cfg(not(loom))]
pub(crate) use std::{hint, sync::atomic, thread};

#[cfg(loom)]
use loom::sync as base;
#[cfg(loom)]
pub(crate) use loom::{hint, sync::atomic, thread};
#[cfg(not(loom))]
use std::sync as base;

use super::rank::Held;

#[cfg(loom)]
pub(crate) use loom::cell::UnsafeCell;

/// The standard cell, behind the interface of loom's.
#[cfg(not(loom))]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(loom))]
impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Runs `body` in every order of its threads that has at most so many preemptions.
#[cfg(all(test, loom))]
pub(crate) fn model(preemptions: usize, body: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.check(body);
}

/// Declares a thread-local `Cell`, which is loom's in the models.
macro_rules! thread_cell {
    ($(#[$doc:meta])* static $name:ident: $value:ty = $initial:expr;) => {
        #[cfg(not(loom))]
        thread_local! {
            $(#[$doc])*
            static $name: std::cell::Cell<$value> = const { std::cell::Cell::new($initial) };
        }
        #[cfg(loom)]
        loom::thread_local!(static $name: std::cell::Cell<$value> = std::cell::Cell::new($initial));
    };
}
pub(crate) use thread_cell;

/// A number that no other thread has. Unlike a `ThreadId`, it can be had in an exit handler.
#[inline]
pub(crate) fn thread_number() -> u64 {
    use std::cell::Cell;
    use std::sync::atomic::{AtomicU64, Ordering};

    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    NUMBER.get()
}

/// A mutex with a place in the [lock order](super::rank).
///
/// Poison is ignored, since no holder leaves its state half-changed across a call that can unwind.
pub(crate) struct Mutex<T, const RANK: u8>(base::Mutex<T>);

pub(crate) struct MutexGuard<'a, T, const RANK: u8> {
    guard: base::MutexGuard<'a, T>,
    held: Held<RANK>,
}

impl<T, const RANK: u8> Mutex<T, RANK> {
    #[inline]
    pub(crate) fn new(value: T) -> Self {
        Self(base::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T, RANK> {
        let held = Held::new();
        MutexGuard { guard: self.0.lock().unwrap_or_else(PoisonError::into_inner), held }
    }

    /// Returns `None` if another thread holds the lock.
    #[cfg(feature = "cudarc-019")]
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T, RANK>> {
        let guard = match self.0.try_lock() {
            Ok(guard) => guard,
            Err(std::sync::TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(std::sync::TryLockError::WouldBlock) => return None,
        };
        Some(MutexGuard { guard, held: Held::new() })
    }

    #[inline]
    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Default, const RANK: u8> Default for Mutex<T, RANK> {
    #[inline]
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T, const RANK: u8> Deref for MutexGuard<'_, T, RANK> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T, const RANK: u8> DerefMut for MutexGuard<'_, T, RANK> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// Why a timed wait returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wakeup {
    Notified,
    TimedOut,
}

#[derive(Default)]
pub(crate) struct Condvar(base::Condvar);

impl Condvar {
    pub(crate) fn wait<'a, T, const RANK: u8>(
        &self,
        MutexGuard { guard, held }: MutexGuard<'a, T, RANK>,
    ) -> MutexGuard<'a, T, RANK> {
        MutexGuard { guard: self.0.wait(guard).unwrap_or_else(PoisonError::into_inner), held }
    }

    #[cfg(not(loom))]
    pub(crate) fn wait_timeout<'a, T, const RANK: u8>(
        &self,
        _mutex: &'a Mutex<T, RANK>,
        MutexGuard { guard, held }: MutexGuard<'a, T, RANK>,
        timeout: Duration,
    ) -> (MutexGuard<'a, T, RANK>, Wakeup) {
        let (guard, result) =
            self.0.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner);
        let wakeup = if result.timed_out() { Wakeup::TimedOut } else { Wakeup::Notified };
        (MutexGuard { guard, held }, wakeup)
    }

    /// Loom has no clock, so here every timed wait unlocks `mutex` and times out.
    #[cfg(loom)]
    pub(crate) fn wait_timeout<'a, T, const RANK: u8>(
        &self,
        mutex: &'a Mutex<T, RANK>,
        guard: MutexGuard<'a, T, RANK>,
        _timeout: Duration,
    ) -> (MutexGuard<'a, T, RANK>, Wakeup) {
        drop(guard);
        thread::yield_now();
        (mutex.lock(), Wakeup::TimedOut)
    }

    pub(crate) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}
