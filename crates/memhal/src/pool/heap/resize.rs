//! Blocks with an address range of their own, which grow and shrink in it.

use hal::{Capabilities, Error, ErrorKind, Result};

use super::{Heap, Reclaim};
use crate::driver::RawBuffer;
use crate::pool::block::{Block, Origin};
use crate::pool::commits::Commits;
use crate::pool::stats::Entry;
use crate::sys::sync::Mutex;

impl Heap {
    /// An empty block that can grow to `largest` bytes.
    pub(in crate::pool) fn allocate_growable(
        &self,
        entry: Entry,
        largest: usize,
    ) -> Result<Box<Block>> {
        if !self.device.info().has(Capabilities::VIRTUAL_MEMORY) {
            return Err(Error::unsupported(
                "it has no virtual memory; allocate the largest length instead",
            ));
        }
        let size = self.policy.own_range_len(largest).ok_or_else(|| {
            Error::new(ErrorKind::TooLarge, "one buffer cannot have so many addresses")
        })?;
        self.device.frees().throttle();
        let range = RawBuffer::reserve(&self.device, size)?;
        self.arena().admit(entry);
        Ok(Block::whole(range, entry, Origin::Growable(Box::new(Mutex::new(Commits::new())))))
    }

    /// Gives a growable block memory for `size` bytes, which is within its range.
    pub(in crate::pool) fn grow(
        &self,
        block: &mut Block,
        size: usize,
        reclaim: &dyn Reclaim,
    ) -> Result<()> {
        self.gate.pass();
        self.retry_on_oom(size - block.entry.size, reclaim, |_| self.commit_own(block, size))?;
        self.set_size(block, size);
        Ok(())
    }

    /// Takes the memory behind all but the first `size` bytes of a growable block. If the driver fails,
    /// the block has shrunk all the same, and the memory goes later.
    ///
    /// # Safety
    ///
    /// No work uses the bytes beyond `size`.
    pub(in crate::pool) unsafe fn shrink(&self, block: &mut Block, size: usize) -> Result<()> {
        self.set_size(block, size);
        // SAFETY: the caller's terms.
        unsafe { self.decommit_own(block, size) }
    }

    pub(super) fn commit_own(&self, block: &Block, size: usize) -> Result<()> {
        let Origin::Growable(commits) = &block.origin else { return Ok(()) };
        let mut commits = commits.lock();
        let gaps = commits.gaps(0..self.policy.committed_len(size));
        // SAFETY: gaps are whole granules of the block's own range, and the lock keeps others out.
        unsafe {
            self.commit_gaps(&block.buffer, &gaps, |commit, share| commits.insert(commit, share))
        }
        .map(drop)
    }

    /// # Safety
    ///
    /// No work uses the bytes beyond `size`.
    pub(super) unsafe fn decommit_own(&self, block: &Block, size: usize) -> Result<()> {
        let Origin::Growable(commits) = &block.origin else { return Ok(()) };
        let mut commits = commits.lock();
        let unused: Vec<_> = commits.inside(self.policy.committed_len(size)..usize::MAX).collect();
        unused.into_iter().try_for_each(|commit| {
            // SAFETY: it is one whole commit, and the caller vouches for the rest.
            unsafe { block.buffer.decommit(commit.clone()) }.map(|()| drop(commits.remove(&commit)))
        })
    }

    fn set_size(&self, block: &mut Block, size: usize) {
        let mut arena = self.arena();
        arena.live.remove(block.entry);
        block.entry.size = size;
        arena.admit(block.entry);
    }
}
