//! Threads that run blocking jobs for async tasks, in the order in which they came.
//!
//! A worker is *available* or *busy*, and changes between them under the queue's lock. The invariant: if
//! a job is queued, a worker has been woken for it or all are busy, and a busy one looks at the queue
//! again before it becomes available. Jobs do not wait for each other.

use std::collections::VecDeque;
use std::sync::LazyLock;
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
    let schedule = |runnable: async_task::Runnable| spawn(move || _ = runnable.run());
    let (runnable, task) = async_task::spawn(future, schedule);
    task.detach();
    runnable.schedule();
}
