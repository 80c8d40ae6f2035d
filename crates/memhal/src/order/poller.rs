//! Wakes the tasks that await fences, from a thread that polls for all of them.
//!
//! A driver's callback would be simpler, but not every driver has one, and it would hold up the
//! stream. A thread that frees memory cannot do it, since a free may wait for the whole device.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::{Poll, Waker};
use std::time::Duration;

use hal::Result;

use super::Fence;
use crate::driver::{RawDevice, Readiness};
use crate::sys::sync::Mutex;
use crate::sys::{self, AtExit, Position, Role, Step, WaitList, Worker, exit, fork, rank};

static ROLE: Role = Role {
    thread_name: "memhal-wake",
    pauses: (Duration::from_micros(40), Duration::from_millis(1)),
    at_exit: AtExit::FinishStep,
};
/// The tasks of one fence are woken this many at a time, so that the first does not wait for the last.
const BATCH: usize = 32;
static WORKER: LazyLock<Worker> = LazyLock::new(|| Worker::new(&ROLE));
static TASKS: LazyLock<Mutex<WaitList<Task>, { rank::LEAF }>> = LazyLock::new(Mutex::default);

/// What a task is woken for, besides the loss of its device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Until {
    Ended,
    /// A failure is often known before the work has ended.
    EndedOrFailed,
}

#[derive(Clone)]
struct Goal {
    until: Until,
    fence: Fence,
    device: Arc<RawDevice>,
}

impl Goal {
    fn is_reached(&self) -> bool {
        !matches!(self.fence.poll(), Ok(false))
            || (self.until == Until::EndedOrFailed && self.fence.outcome().is_err())
            || self.device.check().is_err()
    }
}

struct Task {
    goal: Goal,
    waker: Waker,
}

/// One task's place among the waiters. Dropping it ends the wait.
#[derive(Default)]
pub(crate) struct Waiter(Option<(Position, u64)>);

impl Waiter {
    /// Has `waker`, and no earlier one, woken once `fence` is reached or `device` is lost.
    pub(crate) fn register(
        &mut self,
        until: Until,
        fence: &Fence,
        device: &Arc<RawDevice>,
        waker: &Waker,
    ) {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let Readiness::WaitingFor(position) = fence.readiness() else { return waker.wake_by_ref() };
        let key =
            *self.0.get_or_insert_with(|| (position, NEXT_NUMBER.fetch_add(1, Ordering::Relaxed)));
        let goal = Goal { until, fence: fence.clone(), device: Arc::clone(device) };
        let task = Task { goal, waker: waker.clone() };
        let mut tasks = TASKS.lock();
        let is_polled = tasks.has_any_at(position);
        // It holds a waker, which is dropped with the lock released.
        let _replaced = tasks.insert(key, task);
        drop(tasks);
        if !is_polled && !start_polling() {
            // With no thread to poll for them, the tasks poll for themselves.
            wake_where(|_| true);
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

/// Resolves when the work of `fence` has ended, well or not. It fails as [`Fence::poll`] does, and if
/// `device` is lost.
pub(crate) async fn ended(fence: &Fence, device: &Arc<RawDevice>) -> Result<()> {
    let mut waiter = Waiter::default();
    let poll = std::future::poll_fn(|task| {
        device.check()?;
        if fence.poll()? {
            return Poll::Ready(Ok(()));
        }
        waiter.register(Until::Ended, fence, device, task.waker());
        Poll::Pending
    });
    poll.await
}

fn start_polling() -> bool {
    let poller = Poller;
    WORKER.wake(move || poller.step())
}

struct Poller;

impl Poller {
    fn step(&self) -> Step {
        wake_where(Goal::is_reached);
        if TASKS.lock().is_empty() { Step::Idle } else { Step::Poll }
    }
}

/// Any task that is left as the process exits goes on by polling for itself.
impl Drop for Poller {
    fn drop(&mut self) {
        if exit::is_exiting() {
            wake_where(|_| true);
        }
    }
}

/// Wakes each stream's tasks in order, up to the first whose fence is not due.
fn wake_where(is_due: impl Fn(&Goal) -> bool) {
    let mut queue = 0;
    loop {
        let tasks = TASKS.lock();
        let Some(((position, _), task)) = tasks.first_from(queue) else { return };
        let goal = task.goal.clone();
        drop(tasks);
        queue = position.queue;
        if is_due(&goal) {
            let due = TASKS.lock().remove_up_to(position, BATCH);
            for task in due {
                sys::run_user_code(|| task.waker.wake());
            }
        } else {
            queue += 1;
        }
    }
}
