//! Threads that run blocking jobs for async tasks, in the order in which they came.
//!
//! A worker is *available* or *busy*, and changes between them under the queue's lock. The invariant: if
//! a job is queued, a worker has been woken for it or all are busy, and a busy one looks at the queue
//! again before it becomes available. Jobs do not wait for each other.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use super::sync::Mutex;
use super::{AtExit, Role, Step, Worker, rank, run_user_code};

/// Enough to fill a link with jobs that get no helpers, while leaving cores for the application.
const WORKERS: usize = 8;

static ROLE: Role = Role {
    thread_name: "memhal-async",
    pauses: (Duration::ZERO, Duration::ZERO),
    at_exit: AtExit::Abandon,
};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    is_busy: [bool; WORKERS],
}

struct Jobs {
    state: Mutex<State, { rank::LEAF }>,
    workers: [Worker; WORKERS],
}

static JOBS: LazyLock<Jobs> = LazyLock::new(|| Jobs {
    state: Mutex::default(),
    workers: std::array::from_fn(|_| Worker::new(&ROLE)),
});

/// Runs `job` on another thread, or on this one if no thread can be started.
pub(crate) fn spawn(job: impl FnOnce() + Send + 'static) {
    let mut state = JOBS.state.lock();
    state.queue.push_back(Box::new(job));
    let Some(index) = state.is_busy.iter().position(|is_busy| !is_busy) else { return };
    state.is_busy[index] = true;
    drop(state);
    if !JOBS.workers[index].wake(move || step(index)) {
        while step(index) == Step::Continue {}
    }
}

fn step(index: usize) -> Step {
    let mut state = JOBS.state.lock();
    let job = state.queue.pop_front();
    state.is_busy[index] = job.is_some();
    drop(state);
    match job {
        Some(job) => {
            run_user_code(job);
            Step::Continue
        }
        None => Step::Idle,
    }
}

/// Runs `future` to its end on these threads, and holds none of them while it is pending.
pub(crate) fn spawn_future(future: impl Future<Output = ()> + Send + 'static) {
    let state = TaskState { idle: Some(Box::pin(future)), is_woken: false };
    Arc::new(Task(Mutex::new(state))).wake();
}

struct Task(Mutex<TaskState, { rank::LEAF }>);

struct TaskState {
    /// `None` while a job has the future, and after its end.
    idle: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// It was woken while a job had it, so that job polls it again.
    is_woken: bool,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let mut state = self.0.lock();
        state.is_woken = state.idle.is_none();
        let Some(mut future) = state.idle.take() else { return };
        drop(state);
        spawn(move || {
            let waker = Waker::from(Arc::clone(&self));
            while future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
                let mut state = self.0.lock();
                if !std::mem::take(&mut state.is_woken) {
                    state.idle = Some(future);
                    return;
                }
            }
        });
    }
}
