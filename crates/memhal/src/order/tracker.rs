//! The outstanding work of one buffer.
//!
//! A writer holds `&mut Mem`, so only readers ever meet in a tracker. They add fences under its lock,
//! and wait for copies of them with the lock released.
//!
//! New memory is zeroed by its first user, who may be one of several readers. Zeroing is *needed*,
//! *running* or *done*. One reader moves it from needed to running, and leaves a host fence as the last
//! write. The others wait for that fence and look again. The invariant: nobody gets past a tracker to
//! read before the zeros have been written or queued, and nobody writes them twice.

use hal::{Access, Error, Result};

use super::{Fence, Fences, Signal, Timeline};
use crate::driver::Readiness;
use crate::sys::rank;
use crate::sys::sync::atomic::{AtomicU8, Ordering};
use crate::sys::sync::{Mutex, MutexGuard};

/// How an operation uses memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    /// It writes some bytes, so the others must be valid.
    Update,
    /// It writes every byte, so what was there does not matter.
    Replace,
}

impl Use {
    #[inline]
    pub(crate) fn access(self) -> Access {
        if self == Use::Read { Access::Read } else { Access::Write }
    }
}

impl From<Access> for Use {
    #[inline]
    fn from(access: Access) -> Self {
        if access == Access::Read { Use::Read } else { Use::Update }
    }
}

/// How much of an operation reached its queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Queued {
    All,
    /// A call failed, so it cannot be relied on to replace anything.
    Part,
}

impl Queued {
    pub(crate) fn of(result: &Result<()>) -> Self {
        if result.is_ok() { Queued::All } else { Queued::Part }
    }
}

/// Whether memory that counts as zeros holds them yet.
///
/// Zeroing waits for the first use. It then runs on that use's stream, or not at all if that use
/// replaces every byte.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Zeroing {
    #[default]
    Done,
    Needed,
    Running,
}

/// What stands between an operation and the memory.
#[derive(Clone, Default)]
pub(crate) struct Hazards {
    /// The last write; several after parts were joined.
    writes: Fences,
    /// Work that only a writer waits for: reads, and whatever an earlier owner left running.
    reads: Fences,
    pub(crate) zeroing: Zeroing,
    /// There is work that the owner did not queue, and it has not written since.
    has_inherited_work: bool,
}

impl Hazards {
    pub(crate) fn fences(&self) -> impl Iterator<Item = &Fence> {
        self.writes.iter().chain(self.reads.iter())
    }

    /// Why some of the work can never be proved over, if that is so.
    pub(crate) fn unproven_work(&self) -> Option<Error> {
        self.fences().find(|fence| fence.readiness() == Readiness::Never)?.outcome().err()
    }

    /// An error if the use would see bytes that a failed write left.
    pub(crate) fn check_contents(&self, usage: Use) -> Result<()> {
        if usage == Use::Replace || self.zeroing == Zeroing::Needed {
            return Ok(());
        }
        self.writes.outcome().map_err(|error| {
            error.context("a queued write to this buffer failed; overwrite the whole buffer before reading it")
        })
    }

    /// Records work by moving on the fence of the last work just like it, as a loop on one stream can.
    /// That changes no summary. Returns false if there is no such fence.
    #[inline]
    fn advance_to(&mut self, access: Access, fence: &Fence) -> bool {
        match access {
            Access::Read => self.reads.advance_to(fence),
            Access::Write => {
                self.reads.is_empty()
                    && self.zeroing == Zeroing::Done
                    && self.writes.advance_to(fence)
            }
        }
    }

    /// Records any work, and returns the hazards that it replaces.
    fn add(&mut self, access: Access, fence: Fence, queued: Queued) -> Option<Self> {
        match (access, queued) {
            (Access::Read, _) => self.reads.insert(fence),
            (Access::Write, Queued::Part) => self.writes.insert(fence),
            (Access::Write, Queued::All) => {
                let written = Self { writes: fence.into(), ..Self::default() };
                return Some(std::mem::replace(self, written));
            }
        }
        None
    }

    #[inline]
    fn summary(&self) -> u8 {
        let blocks_reads = self.zeroing != Zeroing::Done || !self.writes.is_empty();
        let blocks_writes = blocks_reads || !self.reads.is_empty();
        u8::from(blocks_reads) * BLOCKS_READS + u8::from(blocks_writes) * BLOCKS_WRITES
    }
}

const BLOCKS_READS: u8 = 1;
const BLOCKS_WRITES: u8 = 2;

/// [`Hazards`] behind a lock, which memory that has none never takes.
pub(crate) struct Tracker {
    /// Which accesses the hazards block. It is stored under the lock.
    summary: AtomicU8,
    hazards: Mutex<Hazards, { rank::TRACKER }>,
}

impl Tracker {
    /// For new memory, on which an earlier owner may have left work.
    #[inline]
    pub(crate) fn new(inherited: Fences, zeroing: Zeroing) -> Self {
        let has_inherited_work = !inherited.is_empty();
        Self::with(Hazards { writes: Fences::new(), reads: inherited, zeroing, has_inherited_work })
    }

    #[inline]
    pub(crate) fn with(hazards: Hazards) -> Self {
        Self { summary: AtomicU8::new(hazards.summary()), hazards: Mutex::new(hazards) }
    }

    /// Returns true if nothing stands in the way of `access`.
    #[inline]
    pub(crate) fn is_clear(&self, access: Access) -> bool {
        let blocks = if access == Access::Read { BLOCKS_READS } else { BLOCKS_WRITES };
        // Pairs with `unlock`, so that the zeros and the work that another reader saw end are visible.
        self.summary.load(Ordering::Acquire) & blocks == 0
    }

    /// Returns true if the memory has no zeros yet, or may still be in use by an earlier owner.
    pub(crate) fn is_unprepared(&self) -> bool {
        !self.is_clear(Access::Write)
            && self.update(|all| all.zeroing != Zeroing::Done || all.has_inherited_work)
    }

    pub(crate) fn needs_zeroing(&mut self) -> bool {
        self.hazards.get_mut().zeroing == Zeroing::Needed
    }

    /// What stands in the way of `access` now.
    pub(crate) fn hazards(&self, access: Access) -> Hazards {
        self.update(|all| {
            all.writes.prune();
            let mut reads = Fences::new();
            // A reader never looks at the other readers, of which there may be thousands.
            if access == Access::Write || all.zeroing == Zeroing::Needed {
                all.reads.prune();
                reads = all.reads.clone();
            }
            Hazards { writes: all.writes.clone(), reads, ..*all }
        })
    }

    /// Returns true if work on `timeline` needs nothing more for this use: all that conflicts is on the
    /// same stream or has ended, and none of it is known to have failed.
    #[inline]
    pub(crate) fn is_ordered_on(&self, timeline: &Timeline, usage: Use) -> bool {
        let is_behind =
            |fence: &Fence| (fence.is_on(timeline) || fence.has_ended()) && fence.outcome().is_ok();
        let all = self.hazards.lock();
        let has_contents = all.zeroing == Zeroing::Done
            || (all.zeroing == Zeroing::Needed && usage == Use::Replace);
        has_contents
            && all.writes.iter().all(is_behind)
            && (usage == Use::Read || all.reads.iter().all(is_behind))
    }

    /// Returns true if all work that conflicts with `access` has ended. It never blocks.
    pub(crate) fn poll(&self, access: Access) -> Result<bool> {
        if self.is_clear(access) {
            return Ok(true);
        }
        let hazards = self.hazards(access);
        let mut have_ended = true;
        for fence in hazards.fences() {
            have_ended &= fence.poll()?;
        }
        hazards.check_contents(access.into()).map(|()| have_ended)
    }

    /// Records work that was ordered after its hazards.
    #[inline]
    pub(crate) fn record(&self, access: Access, fence: &Fence, queued: Queued) {
        let mut all = self.hazards.lock();
        if !all.advance_to(access, fence) {
            let replaced = all.add(access, fence.clone(), queued);
            self.unlock(all);
            // It may hold another library's objects, whose destructors must not run under the lock.
            drop(replaced);
        }
    }

    /// Records the queued zeroing of bytes that the buffer has just gained.
    pub(crate) fn record_growth(&self, zeroed: Fence) {
        self.update(|all| {
            all.writes.insert(zeroed);
            all.has_inherited_work = true;
        });
    }

    /// Records a write that waited for its hazards, and has itself ended.
    #[inline]
    pub(crate) fn clear(&self) {
        if !self.is_clear(Access::Write) {
            drop(self.update(std::mem::take));
        }
    }

    /// Replaces all that it knows, for a writer that has done its work through another tracker.
    pub(crate) fn replace(&self, hazards: Hazards) {
        drop(self.update(|all| std::mem::replace(all, hazards)));
    }

    /// Takes on the zeroing, unless another thread has. The caller is ordered after the hazards.
    pub(crate) fn begin_zeroing(&self) -> Option<ZeroingClaim<'_>> {
        let signal = Signal::default();
        let fence = signal.fence();
        let is_claimed = self.update(|all| {
            let is_needed = all.zeroing == Zeroing::Needed;
            if is_needed {
                all.zeroing = Zeroing::Running;
                all.reads.merge(std::mem::replace(&mut all.writes, fence.into()));
            }
            is_needed
        });
        is_claimed.then(|| ZeroingClaim { tracker: self, written_by: None, _signal: signal })
    }

    /// A tracker for a part that is split off, which has the same work.
    pub(crate) fn split(&mut self) -> Self {
        Self::with(self.hazards(Access::Write))
    }

    /// Fails while it is lent to another library's stream that captures a graph.
    pub(crate) fn check_not_captured(&mut self) -> Result<()> {
        self.hazards.get_mut().fences().try_for_each(|fence| match fence {
            Fence::External(external) => external.try_resolve().map(drop),
            _ => Ok(()),
        })
    }

    /// Takes over the work of a part that is joined on. Both need zeroing, or neither does.
    pub(crate) fn join(&mut self, other: &mut Self) {
        let theirs = other.update(std::mem::take);
        self.update(|ours| {
            ours.writes.merge(theirs.writes);
            ours.reads.merge(theirs.reads);
            ours.has_inherited_work |= theirs.has_inherited_work;
        });
    }

    /// Keeps waiting for outside writers, and stops caring how they fare: one is about to replace their bytes.
    pub(crate) fn forgive_foreign_writes(&mut self) {
        self.update(|all| {
            for fence in std::mem::take(&mut all.writes).iter().cloned() {
                let is_foreign = matches!(fence, Fence::Foreign(_));
                if is_foreign { &mut all.reads } else { &mut all.writes }.insert(fence);
            }
        });
    }

    /// Counts all outstanding work as writes, for memory whose work the caller has been ordering.
    pub(crate) fn treat_reads_as_writes(&mut self) {
        let mut work = self.take_work();
        work.close_external();
        self.update(|all| all.writes = work);
    }

    /// A copy of all outstanding work.
    #[cfg(feature = "cudarc-019")]
    pub(crate) fn all_work(&self) -> Fences {
        let Hazards { mut writes, reads, .. } = self.hazards(Access::Write);
        writes.merge(reads);
        writes
    }

    /// Takes all outstanding work.
    #[inline]
    pub(crate) fn take_work(&mut self) -> Fences {
        let hazards = self.hazards.get_mut();
        let mut work = std::mem::take(&mut hazards.reads);
        if !hazards.writes.is_empty() {
            work.merge(std::mem::take(&mut hazards.writes));
        }
        work
    }

    fn update<R>(&self, change: impl FnOnce(&mut Hazards) -> R) -> R {
        let mut hazards = self.hazards.lock();
        let result = change(&mut hazards);
        self.unlock(hazards);
        result
    }

    fn unlock(&self, hazards: MutexGuard<'_, Hazards, { rank::TRACKER }>) {
        self.summary.store(hazards.summary(), Ordering::Release);
    }
}

/// The right to write a buffer's first zeros. Unless it is finished, they are needed again.
pub(crate) struct ZeroingClaim<'a> {
    tracker: &'a Tracker,
    written_by: Option<Fences>,
    _signal: Signal,
}

impl ZeroingClaim<'_> {
    /// Records that `work` writes the zeros, behind all earlier owners.
    pub(crate) fn finish(mut self, work: Fences) {
        self.written_by = Some(work);
    }
}

impl Drop for ZeroingClaim<'_> {
    fn drop(&mut self) {
        self.tracker.update(|all| match self.written_by.take() {
            Some(work) => {
                all.writes = work;
                all.zeroing = Zeroing::Done;
                all.has_inherited_work = false;
            }
            None => {
                all.writes = Fences::new();
                all.zeroing = Zeroing::Needed;
            }
        });
    }
}
