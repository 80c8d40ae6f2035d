//! The bytes behind one allocation.

use std::sync::Arc;

use hal::{BufferFlags, Native};

use super::budget::Reservation;
use super::commits::Commits;
use super::free_list::{Id, NONE};
use super::policy::Class;
use super::sleep::Sleep;
use super::stats::Entry;
use crate::driver::RawBuffer;
use crate::order::Fences;
use crate::sys::rank;
use crate::sys::sync::Mutex;

/// Where a block came from, and so where it goes back to.
pub(super) enum Origin {
    /// It is part of a heap's slab or range.
    Heap,
    /// It is a whole buffer, which counts in the budget until it has been freed.
    Dedicated { _reservation: Box<Reservation> },
    /// It is the start of a range of its own, whose commits count in the budget until it has been freed.
    Growable(Box<Mutex<Commits<Reservation>, { rank::HEAP_GROWTH }>>),
    /// It is a whole buffer that the pool did not allocate, and does not count.
    Foreign,
}

/// Bytes of a buffer. It travels in a box, which a `Mem` moves as one word. The fields drop in order.
pub(crate) struct Block {
    /// The work on it, while no caller holds it.
    pub(crate) work: Fences,
    pub(crate) buffer: Arc<RawBuffer>,
    pub(crate) offset: usize,
    /// Nobody has written it since the driver zeroed it.
    pub(crate) is_zeroed: bool,
    pub(super) sleep: Sleep,
    pub(super) entry: Entry,
    pub(super) origin: Origin,
    /// Its place in a heap's free lists, if it has one.
    pub(super) id: Id,
    pub(super) class: Class,
}

impl Block {
    /// All of a buffer that the pool did not allocate.
    pub(crate) fn foreign(buffer: RawBuffer) -> Box<Self> {
        Self::whole(buffer, Entry::UNOWNED, Origin::Foreign)
    }

    /// Another hold on the same buffer, which the pool does not count.
    pub(crate) fn alias(&self) -> Box<Self> {
        Box::new(Self {
            work: Fences::new(),
            buffer: Arc::clone(&self.buffer),
            sleep: Sleep::default(),
            origin: Origin::Foreign,
            ..*self
        })
    }

    /// The bytes that were asked for.
    pub(crate) fn size(&self) -> usize {
        self.entry.size
    }

    pub(crate) fn label(&self) -> Option<&'static str> {
        self.entry.label
    }

    pub(super) fn whole(buffer: RawBuffer, entry: Entry, origin: Origin) -> Box<Self> {
        Box::new(Self {
            work: Fences::new(),
            is_zeroed: buffer.has(BufferFlags::ZEROED),
            buffer: Arc::new(buffer),
            offset: 0,
            sleep: Sleep::default(),
            entry,
            origin,
            id: NONE,
            class: Class::Whole,
        })
    }

    /// Returns true if it shares its buffer with other blocks, or will with later ones.
    #[inline]
    pub(crate) fn is_pooled(&self) -> bool {
        matches!(self.origin, Origin::Heap)
    }

    /// What the log calls it: its address, or without one a number that no other live block has.
    pub(super) fn log_pointer(&self) -> u64 {
        match self.buffer.native() {
            Some(Native::Address(base)) => base + self.offset as u64,
            _ if self.is_pooled() => 1 << 63 | (self.class as u64) << 32 | u64::from(self.id),
            Some(Native::Handle(handle)) => handle as u64,
            _ => Arc::as_ptr(&self.buffer).addr() as u64,
        }
    }
}
