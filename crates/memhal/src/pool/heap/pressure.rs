//! What an allocation does when the budget or the driver has refused it.
//!
//! It reclaims more and more, and tries again each time. Other threads may take what it reclaims, so its
//! last try is made with the heap's *gate* closed, which holds their new allocations back. The invariant:
//! an allocation fails only if it does not fit beside what is live. A thread waits at the gate for a
//! limited time, since the work that the holder waits for may in turn be waiting for that thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hal::{DeviceClass, Error, ErrorKind, Kind, Result};

use super::Heap;
use crate::driver::Owners;
use crate::pool::stats::MemoryStats;
use crate::sys::sync::{Condvar, Mutex, MutexGuard};
use crate::sys::{host_function, rank};

const PATIENCE: Duration = Duration::from_secs(2);
/// From this size, it is quicker to ask for the free memory than to run out of it half-way.
const ASK_FROM: usize = 64 << 20;

/// What a heap that is out of memory asks of its whole device.
pub(in crate::pool) trait Reclaim {
    /// Gives the driver all idle memory whose work has ended.
    fn release_idle(&self) -> Result<()>;

    /// Waits for the work on all dropped memory, and gives the driver that too.
    fn release_dropped(&self) -> Result<()>;
}

/// How far an allocation has had to go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pressure {
    None,
    /// The budget or the driver has refused once.
    Refused,
    IdleReleased,
    DroppedReleased,
}

#[derive(Default)]
pub(super) struct Gate {
    /// It changes under the lock.
    is_closed: AtomicBool,
    lock: Mutex<(), { rank::LEAF }>,
    opened: Condvar,
}

impl Gate {
    #[inline]
    pub(super) fn pass(&self) {
        // A host function holds up a stream, which the gate's holder may be waiting for.
        if self.is_closed.load(Ordering::Relaxed) && host_function::check().is_ok() {
            drop(self.wait_until_open());
        }
    }

    #[cold]
    fn wait_until_open(&self) -> MutexGuard<'_, (), { rank::LEAF }> {
        let deadline = Instant::now() + PATIENCE;
        let mut guard = self.lock.lock();
        while self.is_closed.load(Ordering::Relaxed)
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            guard = self.opened.wait_timeout(&self.lock, guard, left).0;
        }
        guard
    }

    /// Returns `None` if another thread keeps it closed for too long.
    fn close(&self) -> Option<Closed<'_>> {
        let _guard = self.wait_until_open();
        (!self.is_closed.swap(true, Ordering::Relaxed)).then(|| Closed(self))
    }
}

struct Closed<'a>(&'a Gate);

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        let _guard = self.0.lock.lock();
        self.0.is_closed.store(false, Ordering::Relaxed);
        self.0.opened.notify_all();
    }
}

impl Heap {
    /// Repeats `attempt`, which needs `size` more live bytes, while memory is short.
    pub(super) fn retry_on_oom<T>(
        &self,
        size: usize,
        reclaim: &dyn Reclaim,
        attempt: impl Fn(Pressure) -> Result<T>,
    ) -> Result<T> {
        use Pressure::{DroppedReleased, IdleReleased, Refused};
        if self.budget.limit().is_some_and(|limit| size > limit) {
            return Err(self.explain(Error::new(ErrorKind::TooLarge, "it exceeds the budget")));
        }
        let mut answer = attempt(Pressure::None);
        let mut _closed = None;
        let steps = [Refused, IdleReleased, DroppedReleased, DroppedReleased];
        for (index, pressure) in steps.into_iter().enumerate() {
            if !answer.as_ref().is_err_and(is_oom) {
                return answer;
            }
            if index == steps.len() - 1 {
                _closed = self.gate.close();
                self.arena().close_caches();
            }
            if pressure == DroppedReleased {
                // What is freed there may count as live, or be another library's.
                self.device.frees().drain(Owners::WaitBriefly);
            }
            match pressure {
                // The pool keeps its memory if giving it up would not help.
                IdleReleased | DroppedReleased if !self.could_fit(size) => continue,
                IdleReleased => reclaim.release_idle()?,
                DroppedReleased => reclaim.release_dropped()?,
                _ => {}
            }
            answer = attempt(pressure);
        }
        answer.map_err(|error| if is_oom(&error) { self.explain(error) } else { error })
    }

    /// Returns false if `size` more bytes would not fit even with nothing idle.
    fn could_fit(&self, size: usize) -> bool {
        let MemoryStats { live_bytes, reserved_bytes, budget_bytes, .. } = self.stats();
        let idle = reserved_bytes.saturating_sub(live_bytes);
        budget_bytes.is_none_or(|budget| live_bytes.saturating_add(size) <= budget)
            && self.free_on_device(size).is_none_or(|free| size <= free.saturating_add(idle))
    }

    /// Fails if the device is known to have no room for `bytes` more.
    pub(super) fn check_room(&self, bytes: usize) -> Result<()> {
        if self.device.info().class == DeviceClass::Host {
            return hal_pages::check_room(bytes);
        }
        match self.free_on_device(bytes) {
            Some(free) if free < bytes => {
                let reason = format!("the device has only {free} bytes free; drop memory");
                Err(Error::new(ErrorKind::OutOfMemory, reason))
            }
            _ => Ok(()),
        }
    }

    /// The device's free bytes, where the figure can be trusted and is worth having for `size`.
    fn free_on_device(&self, size: usize) -> Option<usize> {
        let is_worth_asking = size >= ASK_FROM
            && self.policy.kind == Kind::Device
            && self.device.info().class == DeviceClass::Discrete;
        is_worth_asking.then(|| self.device.available_memory().ok())?
    }

    fn explain(&self, error: Error) -> Error {
        let MemoryStats { live_bytes, reserved_bytes, budget_bytes, .. } = self.stats();
        let held = format!("{live_bytes} bytes are live, {reserved_bytes} reserved");
        match budget_bytes {
            Some(budget) => {
                error.context(format_args!("{held} and {budget} allowed")).with_limit(budget)
            }
            None => error.context(format_args!("{held}, and there is no budget")),
        }
    }
}

pub(super) fn is_oom(error: &Error) -> bool {
    error.kind() == ErrorKind::OutOfMemory
}
