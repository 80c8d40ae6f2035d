//! The threads that help with copies: started on first need, asleep between jobs, gone when unused.
//!
//! A caller claims a [`JobSlot`], posts a borrowed task there, and *opens* the slot for some number of
//! helpers. A helper *joins* by moving one from the slot's vacancies to its running count, calls the
//! task again and again, and *leaves* by undoing that. The caller *closes* the slot and waits until the
//! running count is zero.
//!
//! The invariant: a task is called only by a helper that counts as running, so the borrow outlives
//! every call. Helpers never wait for a caller or for each other while they count as running, except
//! by polling a task that answers [`Progress::Blocked`], and closing ends that.

use std::cell::UnsafeCell;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use super::sync::atomic::{AtomicU32, AtomicUsize, Ordering, fence};
use super::sync::{Condvar, Mutex, Wakeup, thread};
use super::{Backoff, cores, rank};

/// How long a helper looks for the next job before it sleeps: about the cost of waking it.
const SPIN_FOR: Duration = if cfg!(loom) { Duration::ZERO } else { Duration::from_micros(200) };
/// How long a helper sleeps before it ends.
const LINGER: Duration = Duration::from_secs(3);
/// How many jobs can have helpers at once.
const SLOTS: usize = if cfg!(loom) { 2 } else { u32::BITS as usize };

static POOL: LazyLock<Arc<ThreadPool>> = LazyLock::new(Arc::default);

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

/// A slot's counts, in one word so that they change together.
#[derive(Clone, Copy)]
struct Counts(u32);

impl Counts {
    const VACANCY: u32 = 1;
    const RUNNING: u32 = 1 << 15;
    const OPEN: u32 = 1 << 30;

    fn is_open(self) -> bool {
        self.0 & Self::OPEN != 0
    }

    fn running(self) -> u32 {
        self.0 % Self::OPEN / Self::RUNNING
    }

    fn vacancies(self) -> u32 {
        if self.is_open() { self.0 % Self::RUNNING } else { 0 }
    }
}

#[derive(Default)]
struct JobSlot {
    counts: AtomicU32,
    task: UnsafeCell<Option<Task<'static>>>,
}

// SAFETY: the slot's one owner writes the task while the slot is closed and no helper runs, and only
// running helpers read it.
unsafe impl Sync for JobSlot {}

impl JobSlot {
    fn counts(&self) -> Counts {
        Counts(self.counts.load(Ordering::Relaxed))
    }
}

#[derive(Default)]
struct ThreadPool {
    slots: [CachePadded<JobSlot>; SLOTS],
    /// A bit for each slot that a caller owns.
    claimed: CachePadded<AtomicU32>,
    /// The threads that exist, and those of them that are asleep.
    threads: AtomicUsize,
    sleepers: AtomicUsize,
    sleep_lock: Mutex<(), { rank::LEAF }>,
    wake: Condvar,
}

/// A posted task. Dropping it waits for its helpers to leave.
pub(crate) struct Job<'pool> {
    pool: &'pool ThreadPool,
    /// `None` if the job gets no help.
    index: Option<usize>,
}

impl Job<'_> {
    /// How many helpers are running the task now.
    pub(crate) fn helpers(&self) -> usize {
        self.index.map_or(0, |index| self.pool.slots[index].counts().running() as usize)
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        let Some(index) = self.index else { return };
        let counts = &self.pool.slots[index].counts;
        counts.fetch_and(!Counts::OPEN, Ordering::Relaxed);
        let mut backoff = Backoff::default();
        // Pairs with each helper's leaving, so that what the helpers wrote is visible here.
        while Counts(counts.load(Ordering::Acquire)).running() > 0 {
            backoff.pause();
        }
        // Pairs with the next owner's claim, which overwrites the task.
        self.pool.claimed.fetch_and(!(1 << index), Ordering::Release);
    }
}

/// Runs `drive` on this thread, while up to `helpers` others call `task` again and again.
///
/// No helper may come, so `drive` must be able to finish the work alone.
pub(crate) fn share<R>(helpers: usize, task: Task<'_>, drive: impl FnOnce(&Job<'_>) -> R) -> R {
    POOL.share(helpers, cores::helper_limit(), task, drive)
}

/// Runs `work` once for each index below `count`, on this thread and on up to `helpers` others.
pub(crate) fn for_each(helpers: usize, count: usize, work: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let task = || {
        let index = next.fetch_add(1, Ordering::Relaxed);
        if index >= count {
            return Progress::Finished;
        }
        work(index);
        Progress::Worked
    };
    share(helpers.min(count.saturating_sub(1)), &task, |_| while task() == Progress::Worked {});
}

/// Runs `task` so many times, on as many threads as may help.
pub(crate) fn repeat(times: usize, task: &(dyn Fn() + Sync)) {
    for_each(cores::helper_limit(), times, |_| task());
}

impl ThreadPool {
    fn share<R>(
        self: &Arc<Self>,
        helpers: usize,
        thread_limit: usize,
        task: Task<'_>,
        drive: impl FnOnce(&Job<'_>) -> R,
    ) -> R {
        let index = if helpers > 0 { self.claim_slot() } else { None };
        let job = Job { pool: self, index };
        if let Some(slot) = index.map(|index| &self.slots[index]) {
            // SAFETY: this thread owns the slot, which is closed. Only running helpers call the task,
            // and dropping the job waits for them before the borrow ends.
            unsafe {
                *slot.task.get() = Some(std::mem::transmute::<Task<'_>, Task<'static>>(task))
            };
            // Pairs with a helper's joining, which then reads the task.
            slot.counts.store(Counts::OPEN | helpers as u32, Ordering::Release);
            // Pairs with the fence in `sleep`: the helper sees the job, or this thread sees the sleeper.
            fence(Ordering::SeqCst);
            self.wake_two();
            self.spawn_helpers(thread_limit);
        }
        drive(&job)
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

    /// Starts threads until every job can have its helpers, or the limit is reached.
    fn spawn_helpers(self: &Arc<Self>, limit: usize) {
        let counts = self.claimed_slots().map(JobSlot::counts);
        let wanted = limit.min(counts.map(|it| (it.running() + it.vacancies()) as usize).sum());
        let one_more = |threads| (threads < wanted).then_some(threads + 1);
        while self.threads.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok() {
            let pool = Arc::clone(self);
            if thread::Builder::new().name("memhal-copy".into()).spawn(move || pool.help()).is_err()
            {
                self.threads.fetch_sub(1, Ordering::Relaxed);
                return;
            }
        }
    }

    /// Waking a thread costs the waker microseconds, so each wakes two and the rest follow as a tree.
    fn wake_two(&self) {
        if self.sleepers.load(Ordering::Relaxed) > 0 {
            drop(self.sleep_lock.lock());
            self.wake.notify_one();
            self.wake.notify_one();
        }
    }

    /// A helper's whole life.
    fn help(&self) {
        cores::use_process_affinity();
        let mut idle_since = Instant::now();
        loop {
            if let Some(slot) = self.neediest_slot() {
                self.work_at(slot);
                idle_since = Instant::now();
            } else if idle_since.elapsed() < SPIN_FOR {
                // The scheduler often wakes a helper on its waker's core, which spinning would take away.
                thread::yield_now();
            } else if self.sleep() == Wakeup::TimedOut {
                self.threads.fetch_sub(1, Ordering::Relaxed);
                return;
            } else if self.neediest_slot().is_some_and(|slot| slot.counts().vacancies() > 1) {
                self.wake_two();
            }
        }
    }

    /// Joins a job, and runs its task until it is over or another job has far fewer helpers.
    fn work_at(&self, slot: &JobSlot) {
        let join = |counts| {
            (Counts(counts).vacancies() > 0).then(|| counts - Counts::VACANCY + Counts::RUNNING)
        };
        if slot.counts.fetch_update(Ordering::Acquire, Ordering::Relaxed, join).is_err() {
            return;
        }
        // SAFETY: the task was written before the slot opened, and stays while a helper runs.
        let task = unsafe { *slot.task.get() };
        let is_needier = |other: &JobSlot| other.counts().running() + 1 < slot.counts().running();
        let mut backoff = Backoff::default();
        while slot.counts().is_open() && !self.neediest_slot().is_some_and(is_needier) {
            match task.map_or(Progress::Finished, |task| task()) {
                Progress::Worked => backoff.reset(),
                Progress::Blocked => backoff.pause(),
                Progress::Finished => _ = slot.counts.fetch_and(!Counts::OPEN, Ordering::Relaxed),
            }
        }
        slot.counts.fetch_sub(Counts::RUNNING - Counts::VACANCY, Ordering::Release);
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
