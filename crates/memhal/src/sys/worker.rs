//! A background thread that starts on first need, and ends when it has been idle for a while.
//!
//! The thread is *absent*, *stepping* or *asleep*. Its invariant: after [`Worker::wake`] has returned
//! true, a step begins. `wake` sets a flag under the lock, and the thread reads that flag under the
//! same lock before it sleeps or ends. Nobody waits for a worker, except the exit handler.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::sync::{Condvar, Mutex, Wakeup, thread, thread_number};
use super::{cores, rank};

/// How long the thread outlives its last work.
const LINGER: Duration = Duration::from_secs(1);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The workers that have had a thread. The concurrency models share it, so its lock is not loom's.
static STARTED: std::sync::Mutex<Vec<Weak<Shared>>> = std::sync::Mutex::new(Vec::new());

/// What a worker is for.
pub(crate) struct Role {
    pub(crate) thread_name: &'static str,
    /// The shortest and the longest pause between polls. Between them, the pause is a hundredth of
    /// the time since anything last happened, so polling adds at most that share to a wait.
    pub(crate) pauses: (Duration, Duration),
    #[cfg_attr(not(unix), allow(dead_code, reason = "only Unix has the exit handler"))]
    pub(crate) at_exit: AtExit,
}

/// What an exiting process does about a worker's unfinished work.
#[derive(PartialEq, Eq)]
pub(crate) enum AtExit {
    Finish,
    /// A step may hold the last reference to a stream or a device.
    FinishStep,
    Abandon,
}

/// What a worker does after a step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// Take another step at once.
    Continue,
    /// Take another step after a pause.
    Poll,
    /// Sleep until woken.
    Idle,
    /// End the thread, unless it has been woken since the step began.
    Done,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Thread {
    Absent,
    Stepping,
    /// After a step that gave this answer.
    Asleep(Step),
}

struct State {
    thread: Thread,
    /// The latest thread's number.
    thread_number: Option<u64>,
    is_woken: bool,
}

struct Shared {
    role: &'static Role,
    state: Mutex<State, { rank::LEAF }>,
    woken: Condvar,
}

pub(crate) struct Worker(Arc<Shared>);

impl Worker {
    pub(crate) fn new(role: &'static Role) -> Self {
        let state =
            Mutex::new(State { thread: Thread::Absent, thread_number: None, is_woken: false });
        Self(Arc::new(Shared { role, state, woken: Condvar::default() }))
    }

    /// Has the thread take a step. If there is none, starts one that steps by calling `step`.
    ///
    /// Returns false if no thread can be started, or the process is exiting.
    pub(crate) fn wake(&self, step: impl FnMut() -> Step + Send + 'static) -> bool {
        let mut state = self.0.state.lock();
        if is_exiting() {
            return false;
        }
        state.is_woken = true;
        match state.thread {
            Thread::Stepping => {}
            Thread::Asleep(_) => self.0.woken.notify_one(),
            Thread::Absent => {
                let shared = Arc::clone(&self.0);
                let builder = thread::Builder::new().name(self.0.role.thread_name.into());
                if builder.spawn(move || shared.run(step)).is_err() {
                    return false;
                }
                if state.thread_number.is_none() && !cfg!(loom) {
                    let mut started = started();
                    started.retain(|worker| worker.strong_count() > 0);
                    started.push(Arc::downgrade(&self.0));
                }
                state.thread = Thread::Stepping;
            }
        }
        true
    }
}

/// Runs `task`, which may block, on a thread of its own. Returns false if none can be started.
pub(crate) fn run_in_background(task: impl FnOnce() + Send + 'static) -> bool {
    static ROLE: Role = Role {
        thread_name: "memhal-wait",
        pauses: (Duration::ZERO, Duration::ZERO),
        at_exit: AtExit::FinishStep,
    };
    // What the task holds is dropped within the step, which an exit waits for.
    let mut task = Some(task);
    Worker::new(&ROLE).wake(move || {
        if let Some(task) = task.take() {
            task();
        }
        Step::Done
    })
}

impl Shared {
    fn run(&self, mut step: impl FnMut() -> Step) {
        cores::Binding::to_process();
        let mut last_activity = Instant::now();
        let mut state = self.state.lock();
        state.thread_number = Some(thread_number());
        while !is_exiting() {
            if std::mem::take(&mut state.is_woken) {
                last_activity = Instant::now();
            }
            state.thread = Thread::Stepping;
            drop(state);
            let next = step();
            state = self.state.lock();
            let (shortest, longest) = self.role.pauses;
            let pause = match next {
                _ if state.is_woken => continue,
                Step::Continue => {
                    last_activity = Instant::now();
                    continue;
                }
                Step::Poll => (last_activity.elapsed() / 100).clamp(shortest, longest),
                Step::Idle => LINGER,
                Step::Done => break,
            };
            state.thread = Thread::Asleep(next);
            let wakeup;
            (state, wakeup) = self.woken.wait_timeout(&self.state, state, pause);
            if next == Step::Idle && wakeup == Wakeup::TimedOut && !state.is_woken {
                break;
            }
        }
        state.thread = Thread::Absent;
    }
}

fn started() -> std::sync::MutexGuard<'static, Vec<Weak<Shared>>> {
    STARTED.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Returns true once the workers have been stopped, as the process exits.
pub(crate) fn is_exiting() -> bool {
    IS_EXITING.load(Ordering::Relaxed)
}

/// Lets the workers finish, within reason, and keeps them out of the drivers from then on.
#[cfg(unix)]
pub(super) fn stop_all() {
    const PATIENCE: Duration = Duration::from_secs(2);

    let wait_while_any = |is_busy: fn(&Role, &State) -> bool| {
        // A destructor that calls `exit` runs on a worker, which must not wait for itself.
        let holds_up_exit = |worker: &Arc<Shared>| {
            let state = worker.state.lock();
            is_busy(worker.role, &state) && state.thread_number != Some(thread_number())
        };
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            let workers: Vec<_> = started().iter().filter_map(Weak::upgrade).collect();
            // Each is asked twice, since one may wake another that has been asked, and then end.
            if !workers.iter().chain(&workers).any(holds_up_exit) {
                break;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    };
    if !is_exiting() {
        wait_while_any(|role, state| match state.thread {
            _ if role.at_exit == AtExit::Abandon => false,
            thread if role.at_exit == AtExit::FinishStep => thread == Thread::Stepping,
            Thread::Absent => false,
            Thread::Asleep(Step::Idle) => state.is_woken,
            _ => true,
        });
        IS_EXITING.store(true, Ordering::Relaxed);
        wait_while_any(|_, state| state.thread == Thread::Stepping);
    }
}
