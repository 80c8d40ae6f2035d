//! Giving memory back to the driver.

use std::time::Duration;

use hal::Result;

use super::Heap;
use crate::driver::{Pending, When};
use crate::order::Signal;
use crate::pool::arena::{Arena, Evicted, Retired};
use crate::pool::policy::Class;
use crate::sys::{fork, host_function};

/// How long the free thread gets for old slabs before a new one is allocated, so that the two are not
/// held at once. A driver that takes longer is waiting for the device, which an allocation must not do.
const GRACE: Duration = Duration::from_millis(5);

impl Heap {
    /// Gives the driver `bytes` of idle memory whose work has ended, or as much as there is.
    pub(in crate::pool) fn release(&self, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        host_function::check()?;
        let work = self.arena().work_left();
        work.iter().for_each(Pending::poll);
        self.release_ended(bytes)
    }

    /// As [`release`](Self::release), without asking the driver what has ended.
    pub(in crate::pool) fn release_ended(&self, bytes: usize) -> Result<()> {
        let _releasing = self.releasing.lock();
        self.arena().collect_free_blocks();
        let slabs = self.arena().retire(bytes, |_, _, has_ended| has_ended);
        let freed = slabs.iter().map(|(slab, _)| slab.buffer.size()).sum();
        drop(slabs);
        let evicted = self.arena().evict(bytes.saturating_sub(freed));
        evicted.into_iter().map(|evicted| self.decommit(evicted)).fold(Ok(()), Result::and)
    }

    fn decommit(&self, Evicted { block, commits }: Evicted) -> Result<()> {
        let result = commits.into_iter().try_for_each(|commit| {
            // SAFETY: it is one whole commit, its work has ended, and the block keeps others out.
            unsafe { block.buffer.decommit(commit.clone())? };
            if let Some(commits) = self.arena().commits(&block) {
                commits.remove(&commit);
            }
            Ok(())
        });
        self.arena().give(block);
        result
    }

    /// Blocks until the work on all freed blocks has ended, as far as that can be proved.
    pub(in crate::pool) fn wait_for_freed_blocks(&self) {
        let work = self.arena().work_left();
        work.iter().for_each(|work| _ = work.wait());
    }

    /// Gives back the idle memory that exceeds the limits, after they have changed.
    pub(in crate::pool) fn release_excess(&self) -> Result<()> {
        let mut arena = self.arena();
        arena.collect_free_blocks();
        let excess = arena.retire_excess();
        drop(arena);
        self.free_slabs(excess);
        self.room.notify();
        self.release(self.budget.shortfall(0))
    }

    /// Keeps the host's idle device memory within its limit. The host's frees wait for nothing.
    #[cold]
    pub(super) fn release_idle_device_memory(&self) {
        let idle = self.budget.reserved().saturating_sub(self.arena().live.bytes());
        if let Some(excess) = idle.checked_sub(self.idle_limit())
            && let Err(error) = self.release_ended(excess)
        {
            tracing::debug!(device = %self.device, %error, "cannot give back idle memory");
        }
    }

    /// Frees `bytes` of vacant slabs, which have proved too short, ahead of allocating a longer one.
    pub(super) fn release_outgrown(&self, bytes: usize) {
        let slabs =
            self.arena().retire(bytes, |class, len, _| class == Class::Large && len < bytes);
        let is_due =
            |(slab, work): &Retired| work.have_ended() && slab.buffer.when_to_free() == When::Soon;
        let (idle, later): (Vec<_>, _) = slabs.into_iter().partition(is_due);
        self.free_slabs(later);
        if idle.iter().any(|(slab, _)| !slab.buffer.frees_quickly()) {
            let signal = Signal::default();
            let freed = signal.waiter();
            self.device.frees().push(Box::new((idle, signal)), bytes, None, When::Soon);
            freed.wait_at_most(GRACE);
        }
    }

    /// Frees slabs without waiting.
    pub(super) fn free_slabs(&self, slabs: Vec<Retired>) {
        for (slab, work) in slabs {
            if !(slab.buffer.frees_quickly() && work.have_ended()) {
                let (bytes, when) = (slab.buffer.size(), slab.buffer.when_to_free());
                work.then_drop(self.device.frees(), slab, bytes, when);
            }
        }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        let arena = self.arena.get_mut();
        if fork::is_child() {
            return std::mem::forget(std::mem::replace(arena, Arena::new(self.policy)));
        }
        let (segments, work) = arena.dismantle();
        if !segments.is_empty() {
            work.then_drop(self.device.frees(), segments, self.budget.reserved(), When::Soon);
        }
    }
}
