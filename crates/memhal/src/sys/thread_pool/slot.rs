//! Where a caller posts its task, and helpers join it.
//!
//! A caller that owns a slot *opens* it for some number of helpers. A helper *joins* by moving one from
//! the slot's vacancies to its running count, calls the task again and again, and *leaves* by undoing
//! that. The caller *closes* the slot and waits until the running count is zero.
//!
//! The invariant: a task is called only by a helper that counts as running, so its borrow outlives
//! every call. A running helper waits for nobody.

use super::Task;
use crate::sys::Backoff;
use crate::sys::sync::UnsafeCell;
use crate::sys::sync::atomic::{AtomicU32, Ordering};

const NO_NODE: u32 = u32::MAX;

/// A slot's counts, in one word so that they change together.
#[derive(Clone, Copy)]
pub(super) struct Counts(u32);

impl Counts {
    const VACANCY: u32 = 1;
    const RUNNING: u32 = 1 << 15;
    const OPEN: u32 = 1 << 30;

    pub(super) fn is_open(self) -> bool {
        self.0 & Self::OPEN != 0
    }

    pub(super) fn running(self) -> usize {
        (self.0 % Self::OPEN / Self::RUNNING) as usize
    }

    pub(super) fn vacancies(self) -> usize {
        if self.is_open() { (self.0 % Self::RUNNING) as usize } else { 0 }
    }
}

pub(super) struct JobSlot {
    counts: AtomicU32,
    /// The NUMA node of the job's memory. It is a hint, which a helper reads before it joins.
    node: AtomicU32,
    task: UnsafeCell<Option<Task<'static>>>,
}

// SAFETY: the slot's one owner writes the task while the slot is closed and no helper runs, and only
// running helpers read it.
unsafe impl Sync for JobSlot {}

impl Default for JobSlot {
    fn default() -> Self {
        Self {
            counts: AtomicU32::new(0),
            node: AtomicU32::new(NO_NODE),
            task: UnsafeCell::new(None),
        }
    }
}

impl JobSlot {
    pub(super) fn counts(&self) -> Counts {
        Counts(self.counts.load(Ordering::Relaxed))
    }

    pub(super) fn node(&self) -> Option<u32> {
        Some(self.node.load(Ordering::Relaxed)).filter(|&node| node != NO_NODE)
    }

    /// # Safety
    ///
    /// This thread owns the slot, which is closed and empty. It calls
    /// [`close_and_wait`](Self::close_and_wait) before the task's borrow ends.
    pub(super) unsafe fn open(&self, task: Task<'_>, helpers: usize, node: Option<u32>) {
        // SAFETY: no helper runs, and none will call the task after its borrow.
        self.task.with_mut(|cell| unsafe {
            *cell = Some(std::mem::transmute::<Task<'_>, Task<'static>>(task));
        });
        self.node.store(node.unwrap_or(NO_NODE), Ordering::Relaxed);
        // Pairs with a helper's joining, which then reads the task.
        self.counts.store(Counts::OPEN | helpers as u32, Ordering::Release);
    }

    /// Lets no more helpers join.
    pub(super) fn close(&self) {
        self.counts.fetch_and(!Counts::OPEN, Ordering::Relaxed);
    }

    pub(super) fn close_and_wait(&self) {
        self.close();
        let mut backoff = Backoff::default();
        // Pairs with each helper's leaving, so that what the helpers wrote is visible here.
        while Counts(self.counts.load(Ordering::Acquire)).running() > 0 {
            backoff.pause();
        }
    }

    /// Runs `work` on the task as one of its helpers. Returns `None` if there is no vacancy.
    pub(super) fn join<R>(&self, work: impl FnOnce(Task<'_>) -> R) -> Option<R> {
        let join = |counts| {
            (Counts(counts).vacancies() > 0).then(|| counts - Counts::VACANCY + Counts::RUNNING)
        };
        self.counts.fetch_update(Ordering::Acquire, Ordering::Relaxed, join).ok()?;
        // SAFETY: the task was written before the slot opened, and stays while a helper runs.
        let result = self.task.with(|cell| unsafe { *cell }).map(work);
        self.counts.fetch_sub(Counts::RUNNING - Counts::VACANCY, Ordering::Release);
        result
    }
}
