//! Wakes the tasks that await fences, from a thread that polls for all of them.
//!
//! A driver's callback would be simpler, but not every driver has one, and it would hold up the
//! stream. A thread that frees memory cannot do it, since a free may wait for the whole device.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::Duration;

use super::Fence;
use crate::driver::{RawDevice, Readiness};
use crate::sys::sync::Mutex;
use crate::sys::{self, AtExit, Position, Role, Step, WaitList, Worker, exit, fork, rank};

static ROLE: Role = Role {
    thread_name: "memhal-wake",
    pauses: (Duration::from_micros(10), Duration::from_millis(1)),
    at_exit: AtExit::Abandon,
};
static WORKER: LazyLock<Worker> = LazyLock::new(|| Worker::new(&ROLE));
static TASKS: LazyLock<Mutex<WaitList<Task>, { rank::LEAF }>> = LazyLock::new(Mutex::default);

struct Task {
    fence: Fence,
    device: Arc<RawDevice>,
    waker: Waker,
}

/// One task's place among the waiters. Dropping it ends the wait.
#[derive(Default)]
pub(crate) struct Waiter(Option<(Position, u64)>);

impl Waiter {
    /// Has `waker`, and no earlier one, woken once `fence` has ended or failed, or `device` is lost.
    pub(crate) fn register(&mut self, fence: &Fence, device: &Arc<RawDevice>, waker: &Waker) {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let Readiness::WaitingFor(position) = fence.readiness() else { return waker.wake_by_ref() };
        let key =
            *self.0.get_or_insert_with(|| (position, NEXT_NUMBER.fetch_add(1, Ordering::Relaxed)));
        let task = Task { fence: fence.clone(), device: Arc::clone(device), waker: waker.clone() };
        let replaced = TASKS.lock().insert(key, task);
        let poller = Poller;
        if replaced.is_none() && !WORKER.wake(move || poller.step()) {
            // With no thread to poll for it, the task polls for itself.
            *self = Self::default();
            waker.wake_by_ref();
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(key) = self.0
            && !fork::is_child()
        {
            // A waker's destructor is the application's, so it runs with the lock released.
            let _task = TASKS.lock().remove(key);
        }
    }
}

struct Poller;

impl Poller {
    fn step(&self) -> Step {
        wake_where(|fence, device| {
            !matches!(fence.poll(), Ok(false))
                || fence.outcome().is_err()
                || device.check().is_err()
        });
        if TASKS.lock().is_empty() { Step::Idle } else { Step::Poll }
    }
}

/// Any task that is left as the process exits goes on by polling for itself.
impl Drop for Poller {
    fn drop(&mut self) {
        if exit::is_exiting() {
            wake_where(|_, _| true);
        }
    }
}

/// Wakes each stream's tasks in order, up to the first whose fence is not due.
fn wake_where(is_due: impl Fn(&Fence, &RawDevice) -> bool) {
    let mut queue = 0;
    loop {
        let tasks = TASKS.lock();
        let Some(((position, _), task)) = tasks.first_from(queue) else { return };
        let (fence, device) = (task.fence.clone(), Arc::clone(&task.device));
        drop(tasks);
        queue = position.queue;
        if is_due(&fence, &device) {
            let due = TASKS.lock().remove_up_to(position);
            for task in due {
                sys::run_user_code(|| task.waker.wake());
            }
        } else {
            queue += 1;
        }
    }
}
