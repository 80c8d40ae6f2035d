//! The threads that help with copies: started on first need, asleep between jobs, gone when unused.
//!
//! A job is a task that does one unit of work for each call. Its caller posts it in a `slot`, works on
//! it too, and returns when the last `helper` has left. Callers share the helpers evenly, and get only as
//! many as their `allowance` says are worth having.

mod allowance;
mod helper;
#[cfg(all(test, loom))]
mod models;
mod pace;
mod slot;

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use self::allowance::{Allowance, Outcome};
use self::pace::Pace;
use self::slot::JobSlot;
use super::sync::atomic::{AtomicU32, AtomicUsize, Ordering, fence};
use super::sync::{Condvar, Mutex, Wakeup, thread};
use super::{cores, rank};

/// How long a helper sleeps before it ends.
const LINGER: Duration = Duration::from_secs(3);
/// How many jobs can have helpers at once.
const SLOTS: usize = if cfg!(loom) { 2 } else { u32::BITS as usize };

static POOL: LazyLock<Arc<ThreadPool>> = LazyLock::new(Arc::default);
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// What one call of a task achieved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// It did one unit of work.
    Worked,
    /// No unit is ready, but some will be.
    Blocked,
    /// Every unit has been taken.
    Finished,
}

type Task<'a> = &'a (dyn Fn() -> Progress + Sync);

/// What the pool is told of a job.
#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub(crate) units: usize,
    /// The most helpers that it can use.
    pub(crate) helpers: usize,
    /// The bytes of memory that it writes. `None` if its units wait for something else, such as a disk,
    /// so that helpers are worth having on a busy machine too.
    pub(crate) bytes: Option<usize>,
    /// The NUMA node that the helpers should be near.
    pub(crate) node: Option<u32>,
}

impl Workload {
    /// So many units, which write `bytes` in all, for as many helpers as there are.
    pub(crate) fn new(units: usize, bytes: usize) -> Self {
        Self { units, helpers: usize::MAX, bytes: Some(bytes), node: None }
    }
}

/// A short job loses to one stalled helper where a long one still gains, so each size has its own.
fn allowance_for(bytes: usize) -> Option<&'static Allowance> {
    static ALLOWANCES: [Allowance; 3] = [const { Allowance::new() }; 3];
    let class = usize::from(bytes >= 4 << 20) + usize::from(bytes >= 64 << 20);
    (!cores::are_assumed()).then(|| &ALLOWANCES[class])
}

/// The most helpers that are worth having now, for a job that writes `bytes`.
pub(crate) fn allowed_helpers(bytes: usize) -> usize {
    let allowed = allowance_for(bytes).map_or(usize::MAX, |it| it.helpers(|| EPOCH.elapsed()));
    allowed.min(cores::helper_limit())
}

/// Runs `drive` on this thread, while helpers call `task` again and again.
///
/// No helper may come, so `drive` must be able to finish the work alone.
pub(crate) fn share<R>(
    workload: Workload,
    task: Task<'_>,
    drive: impl FnOnce(&mut Job<'_>) -> R,
) -> R {
    let limit = cores::helper_limit();
    let helpers = workload.helpers.min(workload.bytes.map_or(limit, allowed_helpers));
    POOL.share(Workload { helpers, ..workload }, limit, task, drive)
}

/// Runs `work` once for each index of a unit, on this thread and on helpers.
pub(crate) fn for_each(workload: Workload, work: impl Fn(usize) + Sync) {
    if workload.units <= 1 {
        return (0..workload.units).for_each(work);
    }
    let next = AtomicUsize::new(0);
    let task = || {
        let index = next.fetch_add(1, Ordering::Relaxed);
        if index >= workload.units {
            return Progress::Finished;
        }
        work(index);
        Progress::Worked
    };
    let helpers = workload.helpers.min(workload.units - 1);
    share(Workload { helpers, ..workload }, &task, |job| while job.work() == Progress::Worked {});
}

/// Runs `task` so many times, on as many threads as may help.
pub(crate) fn repeat(times: usize, task: &(dyn Fn() + Sync)) {
    for_each(Workload { bytes: None, ..Workload::new(times, 0) }, |_| task());
}

/// A posted task. Dropping it waits for its helpers to leave.
pub(crate) struct Job<'a> {
    pool: &'a ThreadPool,
    task: Task<'a>,
    workload: Workload,
    /// Its slot, unless it gets no help.
    index: Option<usize>,
    is_typical: bool,
    start: Instant,
    pace: Pace,
}

impl Job<'_> {
    /// Returns true if its time says something of the machine: it started no thread, and ran alone.
    pub(crate) fn is_typical(&self) -> bool {
        self.is_typical && self.pool.callers.load(Ordering::Relaxed) == 1
    }

    /// Calls the task on this thread.
    pub(crate) fn work(&mut self) -> Progress {
        let start = Instant::now();
        let progress = (self.task)();
        if progress == Progress::Worked {
            self.pace.add_unit(start.elapsed());
        }
        progress
    }

    fn outcome(&mut self) -> Option<Outcome> {
        let units = u32::try_from(self.workload.units).ok()?;
        Some(Outcome {
            helpers: self.workload.helpers,
            was_helped: self.pace.units() < units,
            took: self.start.elapsed(),
            alone: self.pace.time_for(units)?,
        })
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        if let Some(index) = self.index {
            self.pool.slots[index].close_and_wait();
            // Pairs with the next owner's claim, which overwrites the task.
            self.pool.claimed.fetch_and(!(1 << index), Ordering::Release);
            if let Some(allowance) = self.workload.bytes.and_then(allowance_for)
                && self.is_typical()
                && let Some(outcome) = self.outcome()
            {
                tracing::trace!(bytes = self.workload.bytes, ?outcome, "shared a job");
                allowance.learn(outcome, EPOCH.elapsed());
            }
        }
        self.pool.callers.fetch_sub(1, Ordering::Relaxed);
    }
}

#[derive(Default)]
struct ThreadPool {
    slots: [CachePadded<JobSlot>; SLOTS],
    /// A bit for each slot that a caller owns.
    claimed: CachePadded<AtomicU32>,
    /// The jobs under way, with helpers or without.
    callers: CachePadded<AtomicUsize>,
    /// The threads that exist, and those of them that are asleep.
    threads: AtomicUsize,
    sleepers: AtomicUsize,
    sleep_lock: Mutex<(), { rank::LEAF }>,
    wake: Condvar,
}

impl ThreadPool {
    fn share<R>(
        self: &Arc<Self>,
        workload: Workload,
        limit: usize,
        task: Task<'_>,
        drive: impl FnOnce(&mut Job<'_>) -> R,
    ) -> R {
        // Callers copy too, so together with their helpers they stay within the limit.
        let callers = self.callers.fetch_add(1, Ordering::Relaxed) + 1;
        let helpers = workload.helpers.min(((limit + 1) / callers).saturating_sub(1));
        let mut job = Job {
            pool: self,
            task,
            workload: Workload { helpers, ..workload },
            index: if helpers > 0 { self.claim_slot() } else { None },
            is_typical: callers == 1,
            start: Instant::now(),
            pace: Pace::default(),
        };
        if let Some(index) = job.index {
            // SAFETY: this thread has claimed the slot, and dropping the job closes it.
            unsafe { self.slots[index].open(task, helpers, workload.node) };
            // Pairs with the fence in `sleep`: the helper sees the job, or this thread sees the sleeper.
            fence(Ordering::SeqCst);
            self.wake_two();
            job.is_typical &= self.spawn_helpers(limit) == 0;
        }
        drive(&mut job)
    }

    fn claim_slot(&self) -> Option<usize> {
        let first_free =
            |claimed: u32| Some(claimed.trailing_ones() as usize).filter(|&at| at < SLOTS);
        let claim = |claimed| Some(claimed | 1 << first_free(claimed)?);
        first_free(self.claimed.fetch_update(Ordering::Acquire, Ordering::Relaxed, claim).ok()?)
    }

    fn claimed_slots(&self) -> impl Iterator<Item = &JobSlot> {
        let claimed = self.claimed.load(Ordering::Relaxed);
        let used = (u32::BITS - claimed.leading_zeros()) as usize;
        self.slots[..used].iter().map(|slot| &**slot)
    }

    /// The slot with a vacancy that has the fewest helpers.
    fn neediest_slot(&self) -> Option<&JobSlot> {
        let vacant = self.claimed_slots().filter(|slot| slot.counts().vacancies() > 0);
        vacant.min_by_key(|slot| slot.counts().running())
    }

    /// Starts threads until every job can have its helpers, or the limit is reached. Returns how many.
    fn spawn_helpers(self: &Arc<Self>, limit: usize) -> usize {
        let counts = self.claimed_slots().map(JobSlot::counts);
        let wanted = limit.min(counts.map(|it| it.running() + it.vacancies()).sum());
        let one_more = |threads| (threads < wanted).then_some(threads + 1);
        let mut started = 0;
        while self.threads.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok() {
            let pool = Arc::clone(self);
            if thread::Builder::new().name("memhal-copy".into()).spawn(move || pool.help()).is_err()
            {
                self.threads.fetch_sub(1, Ordering::Relaxed);
                break;
            }
            started += 1;
        }
        started
    }

    /// Waking a thread costs the waker microseconds, so each wakes two and the rest follow as a tree.
    fn wake_two(&self) {
        if self.sleepers.load(Ordering::Relaxed) > 0 {
            drop(self.sleep_lock.lock());
            self.wake.notify_one();
            self.wake.notify_one();
        }
    }

    fn sleep(&self) -> Wakeup {
        let guard = self.sleep_lock.lock();
        self.sleepers.fetch_add(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let wakeup = match self.neediest_slot() {
            Some(_) => Wakeup::Notified,
            None => self.wake.wait_timeout(&self.sleep_lock, guard, LINGER).1,
        };
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
        wakeup
    }
}
