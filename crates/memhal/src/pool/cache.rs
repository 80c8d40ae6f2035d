//! The blocks that a stream caches while it runs a tight loop.
//!
//! Such a loop then writes nothing that another thread reads. Other work passes the cache by, since
//! handing back the last block of a size packs worse than best fit.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::block::Block;
use super::busy::is_ready_for;
use super::stats::Entry;
use crate::order::Timeline;
use crate::sys::{SpinLock, rank};

/// A loop is tight once this many allocations in a row have had at most `MOST_SIZES` sizes.
const STREAK: u32 = 256;
const MOST_SIZES: u32 = 8;
const MOST_BLOCKS: usize = 16;
const MOST_BYTES: usize = 64 << 20;

/// Freed blocks of device memory, which their arena still counts as live.
///
/// An open cache is on its arena's list, and is opened, closed and emptied under the arena's lock.
#[derive(Default)]
pub(crate) struct Cache {
    /// It changes only under both locks.
    is_open: AtomicBool,
    cached: SpinLock<CachedBlocks, { rank::BLOCK_CACHE }>,
    /// A bit for each recent size, by its hash.
    sizes: AtomicU64,
    streak: AtomicU32,
}

/// It is inline, since a heap block could share a cache line with another thread's.
#[derive(Default)]
struct CachedBlocks {
    blocks: [Option<Box<Block>>; MOST_BLOCKS],
    len: usize,
    bytes: usize,
}

impl Cache {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    /// A block that was allocated just like this, and that `stream` need not wait for.
    #[inline]
    pub(super) fn take(&self, entry: Entry, stream: Option<&Timeline>) -> Option<Box<Block>> {
        if !self.is_open() {
            return None;
        }
        let fits = |block: &Block| block.entry == entry && is_ready_for(&block.work, stream);
        self.cached.with(|cached| {
            let blocks = &mut cached.blocks[..cached.len];
            let index = blocks.iter().rposition(|block| block.as_deref().is_some_and(fits))?;
            cached.len -= 1;
            cached.bytes -= entry.size;
            blocks.swap(index, cached.len);
            blocks[cached.len].take()
        })
    }

    /// Keeps a freed block, or hands it back.
    #[inline]
    pub(super) fn keep(&self, block: Box<Block>) -> Option<Box<Block>> {
        if !self.is_open() {
            return Some(block);
        }
        self.cached.with(|cached| {
            let bytes = cached.bytes + block.entry.size;
            if !self.is_open() || cached.len == MOST_BLOCKS || bytes > MOST_BYTES {
                return Some(block);
            }
            let index = cached.len;
            cached.len += 1;
            cached.bytes = bytes;
            cached.blocks[index].replace(block)
        })
    }

    /// Notes an allocation that it did not serve, and says whether it should be open.
    #[inline]
    pub(super) fn note_miss(&self, size: usize) -> bool {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let bit = 1 << ((size as u64).wrapping_mul(GOLDEN_RATIO) >> 58);
        let known = self.sizes.load(Relaxed);
        let (sizes, streak) = if known & bit == 0 && known.count_ones() == MOST_SIZES {
            (bit, 0)
        } else {
            (known | bit, STREAK.min(self.streak.load(Relaxed) + 1))
        };
        self.sizes.store(sizes, Relaxed);
        self.streak.store(streak, Relaxed);
        streak == STREAK && size <= MOST_BYTES
    }

    pub(super) fn open(&self) {
        self.cached.with(|_| self.is_open.store(true, Relaxed));
    }

    pub(super) fn close(&self) {
        self.cached.with(|_| self.is_open.store(false, Relaxed));
    }

    pub(super) fn take_all(&self) -> impl Iterator<Item = Box<Block>> + use<> {
        self.cached.with(std::mem::take).blocks.into_iter().flatten()
    }
}
