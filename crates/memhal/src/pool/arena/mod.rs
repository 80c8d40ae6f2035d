//! The state of one kind of memory: what is free, what is live, and what work is left on it.
//!
//! All of it is behind one lock, so nothing here calls a driver or waits.

mod idle;
mod sleep;

use std::collections::BTreeMap;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use hal::{BufferFlags, Kind};

pub(super) use self::idle::{Evicted, Retired};
use super::block::{Block, Origin};
use super::budget::Reservation;
use super::busy::{Busy, is_ready_for};
use super::cache::Cache;
use super::commits::Commits;
use super::free_list::{Extent, FreeList, Id};
use super::policy::{Class, Policy};
use super::sleep::Sleep;
use super::stats::{Entry, LiveStats};
use crate::driver::RawBuffer;
use crate::order::{Fences, Timeline};
use crate::sys;

/// The most blocks that are kept out of the free lists because a stream would have had to wait. The CPU
/// would block, so for the memory that it fills there is no such bound.
const MOST_SKIPPED: usize = 32;

/// What a segment has from the driver.
pub(super) enum Memory {
    Slab { _reservation: Reservation },
    Range(Commits<Reservation>),
}

/// A buffer that blocks are cut from. The fields drop in order.
pub(super) struct Segment {
    pub(super) buffer: Arc<RawBuffer>,
    memory: Memory,
    class: Class,
    first: Id,
    /// From here on it holds zeros.
    zeros_from: usize,
    /// When it last became vacant, by the arena's clock.
    vacated: u64,
}

/// Whose work a new block may still be under.
#[derive(Clone, Copy)]
pub(super) enum Accept<'a> {
    /// Only work that this stream need not wait for. With no stream, only work that has ended.
    ReadyFor(Option<&'a Timeline>),
    Any,
}

pub(super) struct Arena {
    policy: Policy,
    lists: [FreeList; 3],
    segments: Vec<Option<Segment>>,
    spare_segments: Vec<u32>,
    /// Whether slabs for small and for large blocks are known to be divisible.
    shares: [bool; 2],
    busy: Busy,
    /// Free blocks that an allocation passed over, because it would have had to wait for them.
    #[allow(clippy::vec_box, reason = "blocks come and go in boxes")]
    skipped: Vec<Box<Block>>,
    skipped_bytes: usize,
    caches: Vec<Arc<CachePadded<Cache>>>,
    /// Where the blocks that are asleep lie, by their class and id.
    asleep: BTreeMap<(usize, Id), Extent>,
    pub(super) live: LiveStats,
    /// The bytes of all slabs, and of all blocks.
    slab_bytes: usize,
    block_bytes: usize,
    pub(super) idle_limit: usize,
    /// False only if no slab is vacant.
    may_have_vacant: bool,
    clock: u64,
}

impl Arena {
    pub(super) fn new(policy: Policy) -> Self {
        Self {
            policy,
            lists: Default::default(),
            segments: Vec::new(),
            spare_segments: Vec::new(),
            shares: [policy.kind == Kind::Device; 2],
            busy: Busy::default(),
            skipped: Vec::new(),
            skipped_bytes: 0,
            caches: Vec::new(),
            asleep: BTreeMap::new(),
            live: LiveStats::default(),
            slab_bytes: 0,
            block_bytes: 0,
            idle_limit: usize::MAX,
            may_have_vacant: false,
            clock: 0,
        }
    }

    #[inline]
    pub(super) fn class_of(&self, len: usize) -> Class {
        let class = Class::of(len);
        if self.shares[class as usize] { class } else { Class::Whole }
    }

    /// The best hole for `len`. Holes under work that it does not `accept` are skipped on the way.
    #[inline]
    pub(super) fn find(&mut self, class: Class, len: usize, accept: Accept<'_>) -> Option<Id> {
        loop {
            let list = &self.lists[class as usize];
            let hole = list.best_fit(len)?;
            let whole = list.extent(hole);
            if list.is_vacant(hole)
                && !self.policy.may_occupy(class, len, whole.len)
                && matches!(self.segment(whole.segment)?.memory, Memory::Slab { .. })
            {
                return None;
            }
            let may_skip = self.skipped.len() < MOST_SKIPPED || self.policy.is_filled_by_cpu();
            let busy_until = match accept {
                Accept::ReadyFor(stream) if may_skip => {
                    self.busy.busy_until(Extent { len, ..whole }, stream)
                }
                _ => None,
            };
            let Some(end) = busy_until else { return Some(hole) };
            let block =
                self.take(class, hole, end.min(whole.end()) - whole.offset, Entry::UNOWNED)?;
            self.skipped_bytes += self.extent(&block).len;
            self.skipped.push(block);
        }
    }

    /// A block that needs no driver, counted as live.
    #[inline]
    pub(super) fn take_ready(
        &mut self,
        class: Class,
        len: usize,
        entry: Entry,
        accept: Accept<'_>,
    ) -> Option<Box<Block>> {
        let hole = self.find(class, len, accept)?;
        let extent = Extent { len, ..self.lists[class as usize].extent(hole) };
        if let Memory::Range(commits) = &self.segment(extent.segment)?.memory
            && !commits.cover(extent.range())
        {
            return None;
        }
        let block = self.take(class, hole, len, entry)?;
        self.admit(entry);
        Some(block)
    }

    /// Cuts a block from the start of `hole`, with the work on it.
    #[inline]
    pub(super) fn take(
        &mut self,
        class: Class,
        hole: Id,
        len: usize,
        entry: Entry,
    ) -> Option<Box<Block>> {
        let mut block = self.cut(class, hole, len, entry)?;
        self.busy.claim(self.extent(&block), &mut block.work);
        Some(block)
    }

    #[inline]
    fn cut(&mut self, class: Class, hole: Id, len: usize, entry: Entry) -> Option<Box<Block>> {
        let list = &mut self.lists[class as usize];
        let whole = list.extent(hole);
        let segment = self.segments[whole.segment as usize].as_mut()?;
        let len = if class == Class::Whole { whole.len } else { len };
        list.take(hole, len);
        self.block_bytes += len;
        let is_zeroed = whole.offset >= segment.zeros_from;
        segment.zeros_from = segment.zeros_from.max(whole.offset + len);
        Some(Box::new(Block {
            work: Fences::new(),
            sleep: Sleep::default(),
            buffer: Arc::clone(&segment.buffer),
            offset: whole.offset,
            is_zeroed,
            entry,
            origin: Origin::Heap,
            id: hole,
            class,
        }))
    }

    /// Passes a new live block on, unless work on it can never be proved over. Then it is leaked.
    #[inline]
    pub(super) fn leak_if_unproven(&mut self, block: Box<Block>) -> Option<Box<Block>> {
        if !block.work.has_unproven() {
            return Some(block);
        }
        self.live.remove(block.entry);
        sys::leak(block);
        None
    }

    /// Frees a block that does not count as live, and names its segment if that is now vacant.
    #[inline]
    pub(super) fn give(&mut self, mut block: Box<Block>) -> Option<u32> {
        let extent = self.extent(&block);
        self.busy.insert(extent, &mut block.work);
        self.block_bytes -= extent.len;
        let list = &mut self.lists[block.class as usize];
        let hole = list.give(block.id);
        let is_vacant = list.is_vacant(hole);
        self.may_have_vacant |= is_vacant;
        is_vacant.then_some(extent.segment)
    }

    /// Frees a live block, and gives up the slabs that the idle limit has no room for.
    #[inline]
    pub(super) fn free(&mut self, block: Box<Block>) -> Vec<Retired> {
        self.live.remove(block.entry);
        let vacant = self.give(block);
        if self.idle_limit == usize::MAX {
            return Vec::new();
        }
        self.clock += 1;
        if let Some(segment) = vacant.and_then(|index| self.segments[index as usize].as_mut()) {
            // One that exceeds the limit by itself goes first, and spares the others.
            let fits = segment.buffer.size() <= self.idle_limit;
            segment.vacated = if fits { self.clock } else { 0 };
        }
        self.retire_excess()
    }

    /// Counts an allocation as live.
    #[inline]
    pub(super) fn admit(&mut self, entry: Entry) {
        if !self.caches.is_empty() && self.live.would_peak(entry.size) {
            self.empty_caches();
        }
        self.live.add(entry);
    }

    #[inline]
    pub(super) fn extent(&self, block: &Block) -> Extent {
        self.lists[block.class as usize].extent(block.id)
    }

    #[inline]
    fn segment(&self, index: u32) -> Option<&Segment> {
        self.segments[index as usize].as_ref()
    }

    /// The commits of the range that `block` lies in.
    pub(super) fn commits(&mut self, block: &Block) -> Option<&mut Commits<Reservation>> {
        let index = self.extent(block).segment;
        match &mut self.segments[index as usize].as_mut()?.memory {
            Memory::Range(commits) => Some(commits),
            Memory::Slab { .. } => None,
        }
    }

    /// Adds a buffer for blocks such as one of `block_len`, and names its class and its one hole.
    pub(super) fn add(
        &mut self,
        buffer: RawBuffer,
        memory: Memory,
        len: usize,
        block_len: usize,
    ) -> (Class, Id) {
        self.shares[Class::of(block_len) as usize] = buffer.is_divisible();
        let class = self.class_of(block_len);
        let index = self.spare_segments.pop().unwrap_or_else(|| {
            self.segments.push(None);
            self.segments.len() as u32 - 1
        });
        if matches!(memory, Memory::Slab { .. }) {
            self.slab_bytes += len;
        }
        let first = self.lists[class as usize].add(index, len);
        let zeros_from = if buffer.has(BufferFlags::ZEROED) { 0 } else { len };
        let buffer = Arc::new(buffer);
        self.segments[index as usize] =
            Some(Segment { buffer, memory, class, first, zeros_from, vacated: 0 });
        (class, first)
    }

    /// Notes that `cache` did not serve an allocation, and takes its blocks back.
    #[inline]
    pub(super) fn note_miss(&mut self, cache: &Arc<CachePadded<Cache>>, size: usize) {
        if cache.note_miss(size) {
            self.open_cache(cache);
        } else if cache.is_open() {
            self.close_cache(cache);
        }
    }

    fn open_cache(&mut self, cache: &Arc<CachePadded<Cache>>) {
        if !cache.is_open() {
            self.caches.push(Arc::clone(cache));
        }
        cache.open();
        self.empty_cache(cache);
    }

    pub(super) fn close_cache(&mut self, cache: &Arc<CachePadded<Cache>>) {
        self.caches.retain(|other| !Arc::ptr_eq(other, cache));
        cache.close();
        self.empty_cache(cache);
    }

    /// Device memory has no idle limit, so freeing its blocks retires no slab.
    fn empty_cache(&mut self, cache: &Cache) {
        cache.take_all().for_each(|block| drop(self.free(block)));
    }

    pub(super) fn empty_caches(&mut self) {
        let caches = std::mem::take(&mut self.caches);
        caches.iter().for_each(|cache| self.empty_cache(cache));
        self.caches = caches;
    }

    pub(super) fn close_caches(&mut self) {
        for cache in std::mem::take(&mut self.caches) {
            self.close_cache(&cache);
        }
    }

    /// Frees the skipped blocks whose work has ended, unless there are too many to look at each time.
    #[inline]
    pub(super) fn restore_few_skipped(&mut self) {
        if self.skipped.len() <= MOST_SKIPPED {
            self.restore_skipped(Accept::ReadyFor(None));
        }
    }

    /// Frees the blocks that were skipped and whose work it would now `accept`.
    #[inline]
    pub(super) fn restore_skipped(&mut self, accept: Accept<'_>) {
        let mut index = 0;
        while let Some(block) = self.skipped.get(index) {
            if matches!(accept, Accept::ReadyFor(stream) if !is_ready_for(&block.work, stream)) {
                index += 1;
            } else {
                let block = self.skipped.swap_remove(index);
                self.skipped_bytes -= self.extent(&block).len;
                self.give(block);
            }
        }
    }
}
