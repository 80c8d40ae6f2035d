//! Blocks that keep their addresses and give up their memory.
//!
//! A block is *awake* or *asleep*, and only a caller that has all of it to itself changes that. The
//! invariant: a block that is awake has memory behind every byte, and one that is asleep has no work and is
//! refused to every user.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use hal::{Kind, Result};

use super::log::Action;
use super::{Block, PoolHandle};
use crate::sys::rank;
use crate::sys::sync::Mutex;

/// What part of a buffer is to hold when it wakes.
pub(crate) struct Backup {
    pub(crate) range: Range<usize>,
    /// `None` stands for zeros.
    pub(crate) bytes: Option<Vec<u8>>,
}

#[derive(Default)]
pub(super) struct Sleep {
    /// The caller's exclusive borrow orders it.
    is_asleep: AtomicBool,
    backups: Mutex<Vec<Backup>, { rank::LEAF }>,
}

impl Block {
    #[inline]
    pub(crate) fn is_asleep(&self) -> bool {
        self.sleep.is_asleep.load(Ordering::Relaxed)
    }

    pub(super) fn set_asleep(&self, is_asleep: bool) {
        self.sleep.is_asleep.store(is_asleep, Ordering::Relaxed);
    }

    /// Keeps `backups`, and returns those that it had.
    pub(crate) fn replace_backups(&self, backups: Vec<Backup>) -> Vec<Backup> {
        std::mem::replace(&mut self.sleep.backups.lock(), backups)
    }
}

impl PoolHandle {
    /// Returns true if `block`, of device memory, lies in an address range.
    pub(crate) fn can_sleep(&self, block: &Block) -> bool {
        self.pool().heap(Kind::Device).can_sleep(block)
    }

    /// Puts a block that is awake to sleep. [`release_asleep`](Self::release_asleep) frees its memory.
    ///
    /// # Safety
    ///
    /// It [can sleep](Self::can_sleep), no work uses it, and nobody else does meanwhile.
    pub(crate) unsafe fn put_to_sleep(&self, block: &Block) {
        self.log(Kind::Device, block.entry, || Action::Free(block.log_pointer()));
        self.pool().heap(Kind::Device).put_to_sleep(block);
    }

    /// Gives the driver the memory of `blocks`, which are asleep, and all idle device memory beside them.
    pub(crate) fn release_asleep<'a>(&self, blocks: impl Iterator<Item = &'a Block>) -> Result<()> {
        let heap = self.pool().heap(Kind::Device);
        let own = blocks.map(|block| heap.release_own_range(block)).fold(Ok(()), Result::and);
        let pooled = heap.release(usize::MAX).and(heap.release_asleep());
        heap.room.notify();
        own.and(pooled)
    }

    /// Gives a block that is asleep memory of any contents. After an error it is still asleep.
    pub(crate) fn wake(&self, block: &Block) -> Result<()> {
        let pool = self.pool();
        pool.heap(Kind::Device).wake(block, &**pool)?;
        self.log(Kind::Device, block.entry, || Action::Allocate(block.log_pointer()));
        Ok(())
    }
}
