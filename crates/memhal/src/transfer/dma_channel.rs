//! The DMA between one device and its ring.
//!
//! A lone copy keeps the link busy with short chunks and frequent polls. Beside other copies the link is
//! busy anyway, and the driver's locks are the limit, so a copy makes few calls.

use std::collections::VecDeque;

use hal::{Place, Result, Timing};

use super::end::queue_packed;
use super::tuning::SHORTEST_CHUNK;
use crate::driver::{InternalQueue, RawDevice, RawEvent};
use crate::pool::Ring;
use crate::shape::{Packed, Side};

/// A copy engine serves one queue until that is empty. So that other threads' copies get their turn, the
/// queue is left to run empty after this many bytes, which is under a millisecond of a fast link.
const LONGEST_TURN: usize = 40 << 20;

/// Moves one side of a packed copy through a ring, in order and in chunks. Positions count bytes of
/// the packed stream.
pub(super) struct DmaChannel<'a> {
    device: &'a RawDevice,
    queue: InternalQueue<'a>,
    side: Side,
    place: Place<'a>,
    ring: &'a Ring<'a>,
    /// The end of each chunk that is on its way, and its event.
    in_flight: VecDeque<(usize, RawEvent)>,
    submitted: usize,
    completed: usize,
    /// Where the queue last had nothing to do.
    turn_start: usize,
}

impl<'a> DmaChannel<'a> {
    pub(super) fn new(
        device: &'a RawDevice,
        side: Side,
        place: Place<'a>,
        ring: &'a Ring<'a>,
    ) -> Result<Self> {
        let queue = InternalQueue::take(device)?;
        Ok(Self {
            device,
            queue,
            side,
            place,
            ring,
            in_flight: VecDeque::new(),
            submitted: 0,
            completed: 0,
            turn_start: 0,
        })
    }

    /// How far it has been queued.
    pub(super) fn submitted(&self) -> usize {
        self.submitted
    }

    /// How far it is known to have arrived.
    pub(super) fn completed(&self) -> usize {
        self.completed
    }

    pub(super) fn ring_size(&self) -> usize {
        self.ring.size()
    }

    /// Queues the next chunk, if the bytes up to `ready` make one that is worth a call. `lone_chunk` is its
    /// size if the copy is alone.
    ///
    /// # Safety
    ///
    /// The device may move the bytes up to `ready`, and `finish` follows.
    pub(super) unsafe fn submit(
        &mut self,
        packed: &Packed<'_>,
        ready: usize,
        lone_chunk: usize,
    ) -> Result<bool> {
        let ring = self.ring.map();
        // Quarters keep the DMA further ahead of the CPU, and halves cost fewer calls.
        let chunk = match self.ring.copies() {
            1 => lone_chunk.min(self.ring.size() / 4),
            2..=8 => self.ring.size() / 4,
            _ => self.ring.size() / 2,
        };
        let full = chunk.min(ring.contiguous(self.submitted)).min(packed.size() - self.submitted);
        let size = full.min(ready - self.submitted);
        // A short chunk is better than a link that is about to fall idle.
        let may_be_short =
            self.ring.is_alone() && size >= SHORTEST_CHUNK && self.in_flight.len() <= 1;
        if size == 0 || (size < full && !may_be_short) {
            return Ok(false);
        }
        if self.in_flight.is_empty() {
            self.turn_start = self.submitted;
        } else if self.submitted - self.turn_start >= LONGEST_TURN {
            return Ok(false);
        }
        let range = self.submitted..self.submitted + size;
        self.submitted += size;
        let queue = self.queue.get();
        // SAFETY: the range is contiguous in the ring, and the caller allows it.
        unsafe {
            queue_packed(queue, packed, self.side, self.place, ring.place(range.start), range)?
        };
        // `finish` waits for the last chunk of an upload, which nothing else does.
        if self.side == Side::Source || self.submitted < packed.size() {
            match queue.record(Timing::Untimed) {
                Ok(event) => self.in_flight.push_back((self.submitted, event)),
                Err(_) => {
                    queue.drain().into_result()?;
                    self.in_flight.clear();
                    self.completed = self.submitted;
                }
            }
        }
        Ok(true)
    }

    /// Notes the oldest chunk if it has arrived. `work_in_hand` is the bytes that the CPU can copy without it.
    pub(super) fn poll(&mut self, work_in_hand: usize) -> Result<bool> {
        if !self.ring.is_alone() && work_in_hand > SHORTEST_CHUNK {
            return Ok(false);
        }
        let Some((end, event)) = self.in_flight.front() else { return Ok(false) };
        let is_complete = self.device.query_event(event)?;
        if is_complete {
            self.completed = *end;
            self.in_flight.pop_front();
        }
        Ok(is_complete)
    }

    /// Waits until the device has left the ring and the memory.
    pub(super) fn finish(self) -> Result<()> {
        self.queue.finish()
    }
}
