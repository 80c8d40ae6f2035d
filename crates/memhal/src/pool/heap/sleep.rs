//! Taking the memory from behind blocks that are asleep, and putting it back.

use hal::Result;

use super::{Heap, Reclaim};
use crate::pool::block::{Block, Origin};

impl Heap {
    pub(in crate::pool) fn can_sleep(&self, block: &Block) -> bool {
        match block.origin {
            Origin::Heap => self.arena().commits(block).is_some(),
            Origin::Growable(_) => true,
            Origin::Dedicated { .. } | Origin::Foreign => false,
        }
    }

    pub(in crate::pool) fn put_to_sleep(&self, block: &Block) {
        block.set_asleep(true);
        let mut arena = self.arena();
        arena.live.remove(block.entry);
        arena.add_asleep(block);
    }

    pub(in crate::pool) fn release_own_range(&self, block: &Block) -> Result<()> {
        if !block.is_asleep() {
            return Ok(());
        }
        // SAFETY: no work uses a block that is asleep.
        unsafe { self.decommit_own(block, 0) }
    }

    /// Gives the driver the commits in which all is asleep or idle.
    pub(in crate::pool) fn release_asleep(&self) -> Result<()> {
        // The commits leave the arena first, so whoever wants their addresses waits for this lock.
        let _growing = self.growing.lock();
        let _releasing = self.releasing.lock();
        let commits = self.arena().take_commits_asleep();
        let mut result = Ok(());
        for commit in commits {
            // SAFETY: it is one whole commit, on which no work is left and none can begin.
            if let Err(error) = unsafe { commit.buffer.decommit(commit.range.clone()) } {
                self.arena().restore_commit(commit);
                result = result.and(Err(error));
            }
        }
        result
    }

    pub(in crate::pool) fn wake(&self, block: &Block, reclaim: &dyn Reclaim) -> Result<()> {
        self.gate.pass();
        self.arena().remove_asleep(block);
        let committed = self.retry_on_oom(block.entry.size, reclaim, |_| match block.origin {
            Origin::Heap => self.commit(block).map(drop),
            _ => self.commit_own(block, block.entry.size),
        });
        let mut arena = self.arena();
        if committed.is_ok() {
            arena.admit(block.entry);
            block.set_asleep(false);
        } else {
            arena.add_asleep(block);
        }
        committed
    }

    /// Frees a pooled block that is asleep, and so does not count as live.
    #[cold]
    pub(in crate::pool) fn free_asleep(&self, block: Box<Block>) {
        drop(block.replace_backups(Vec::new()));
        let mut arena = self.arena();
        arena.remove_asleep(&block);
        arena.give(block);
    }
}
