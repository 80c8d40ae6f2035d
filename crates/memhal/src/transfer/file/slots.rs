//! The two slots that one thread moves a file's bytes through.

use std::ptr::NonNull;

use hal::{Place, Result, Timing};
use hal_pages::Pages;

use crate::driver::{Queue, RawDevice, RawEvent};
use crate::pool::Ring;
use crate::sys;

enum Memory<'a> {
    Staging(Ring<'a>),
    Ordinary(Pages),
}

/// While the device uses one slot, the thread uses the other. They start on a block.
pub(super) struct Slots<'a> {
    memory: Memory<'a>,
    size: usize,
    current: usize,
    /// The end of the work on each.
    events: [Option<RawEvent>; 2],
}

impl<'a> Slots<'a> {
    /// Returns `None` unless the ring holds two slots of `size` in one piece.
    pub(super) fn staged(ring: Ring<'a>, size: usize) -> Option<Self> {
        let map = ring.map();
        let is_suitable =
            map.contiguous(0) >= 2 * size && map.address(0).addr().is_multiple_of(sys::file::BLOCK);
        is_suitable.then(|| Self::new(Memory::Staging(ring), size))
    }

    pub(super) fn ordinary(size: usize) -> Result<Self> {
        Ok(Self::new(Memory::Ordinary(Pages::with_size(2 * size)?), size))
    }

    fn new(memory: Memory<'a>, size: usize) -> Self {
        Self { memory, size, current: 0, events: [None, None] }
    }

    /// The current slot, for the CPU.
    pub(super) fn address(&self) -> *mut u8 {
        let base = match &self.memory {
            Memory::Staging(ring) => ring.map().address(0),
            Memory::Ordinary(pages) => pages.address().as_ptr(),
        };
        base.wrapping_add(self.current * self.size)
    }

    /// The current slot, for the device.
    pub(super) fn place(&self) -> Place<'_> {
        match &self.memory {
            Memory::Staging(ring) => ring.map().place(self.current * self.size),
            Memory::Ordinary(pages) => {
                Place::Host(NonNull::new(self.address()).unwrap_or(pages.address()))
            }
        }
    }

    /// Notes that work has been queued on the current slot.
    pub(super) fn mark(&mut self, queue: Queue<'_>) -> Result<()> {
        match queue.record(Timing::Untimed) {
            Ok(event) => self.events[self.current] = Some(event),
            Err(_) => queue.drain().into_result()?,
        }
        Ok(())
    }

    /// Waits for the work on the current slot.
    pub(super) fn wait(&mut self, device: &RawDevice) -> Result<()> {
        self.events[self.current].take().map_or(Ok(()), |event| device.wait_for_event(&event))
    }

    pub(super) fn swap(&mut self) {
        self.current ^= 1;
    }

    /// Gives the memory back, after the queue has been finished. A ring sees to a lost device itself.
    pub(super) fn release(self, device: &RawDevice) {
        if let (Memory::Ordinary(pages), Some(_)) = (self.memory, device.unproven_work()) {
            sys::leak(pages);
        }
    }
}
