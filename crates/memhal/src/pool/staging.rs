//! A device's rings of pinned memory, which staged copies pass through.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hal::{Kind, Place, Request};

use crate::driver::{RawBuffer, RawDevice};
use crate::sys::sync::Mutex;
use crate::sys::{self, rank};

const DEFAULT_LIMIT: usize = 64 << 20;
/// The limit holds several rings, one for each copy under way.
const LARGEST_RING: usize = 32 << 20;
/// A copy starts on a multiple of this in its ring, so no block up to this size wraps round the end.
pub(crate) const RING_ALIGNMENT: usize = 256 << 10;
const SMALLEST_RING: usize = 4 * RING_ALIGNMENT;

/// Where the bytes of a packed copy lie in a ring.
#[derive(Clone, Copy)]
pub(crate) struct RingLayout {
    /// A power of two.
    pub(crate) size: usize,
    start: usize,
}

impl RingLayout {
    /// The offset of the byte that is `packed` bytes into the copy.
    #[inline]
    pub(crate) fn offset(self, packed: usize) -> usize {
        self.start.wrapping_add(packed) & (self.size - 1)
    }
}

struct RingMemory {
    buffer: RawBuffer,
    layout: RingLayout,
}

#[derive(Default)]
struct State {
    /// The bytes of all rings, idle or in use.
    held: usize,
    idle: Vec<RingMemory>,
}

/// The rings that a device keeps, within a limit.
pub(crate) struct Staging {
    limit: AtomicUsize,
    state: Mutex<State, { rank::LEAF }>,
    device: Arc<RawDevice>,
}

impl Staging {
    pub(super) fn new(device: &Arc<RawDevice>) -> Self {
        Self {
            limit: AtomicUsize::new(DEFAULT_LIMIT),
            state: Mutex::default(),
            device: Arc::clone(device),
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit.load(Ordering::Relaxed)
    }

    pub(crate) fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Ordering::Relaxed);
        self.trim();
    }

    /// Frees the idle rings.
    pub(super) fn trim(&self) {
        let mut state = self.state.lock();
        let idle = std::mem::take(&mut state.idle);
        state.held -= idle.iter().map(|ring| ring.layout.size).sum::<usize>();
        drop(state);
    }

    /// An idle ring or a new one for a copy of `bytes`, unless the limit or the driver forbids it. It
    /// waits for no other copy.
    pub(crate) fn take_ring(&self, bytes: usize) -> Option<Ring<'_>> {
        let mut state = self.state.lock();
        let memory = match state.idle.pop() {
            Some(memory) => memory,
            None => {
                let room = self.limit().saturating_sub(state.held);
                let most = room.min(LARGEST_RING).min(self.device.info().max_allocation);
                let size =
                    Some(1 << most.checked_ilog2()?).filter(|&size| size >= SMALLEST_RING)?;
                state.held += size;
                drop(state);
                self.allocate(size)?
            }
        };
        let (address, layout) = (memory.buffer.direct_address()?, memory.layout);
        Some(Ring { staging: self, buffer: Some(memory.buffer), address, layout, bytes })
    }

    /// `size` is already counted as held.
    fn allocate(&self, size: usize) -> Option<RingMemory> {
        match RawBuffer::allocate(&self.device, Request::new(size, Kind::Pinned)) {
            Ok(buffer) if buffer.direct_address().is_some() => {
                Some(RingMemory { buffer, layout: RingLayout { size, start: 0 } })
            }
            refused => {
                self.state.lock().held -= size;
                tracing::debug!(device = %self.device, error = ?refused.err(), "no staging");
                None
            }
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let State { held, idle } = std::mem::take(self.state.get_mut());
        if !idle.is_empty() {
            self.device.frees().push(Box::new(idle), held, None);
        }
    }
}

/// A ring that one copy has to itself. The copy's queue is finished before the ring is dropped.
pub(crate) struct Ring<'a> {
    staging: &'a Staging,
    /// `None` only while the ring is being dropped.
    buffer: Option<RawBuffer>,
    address: NonNull<u8>,
    layout: RingLayout,
    /// The size of the copy.
    bytes: usize,
}

impl Ring<'_> {
    /// Its first byte, for the device.
    pub(crate) fn place(&self) -> Place<'_> {
        self.buffer.as_ref().map_or(Place::Host(self.address), |buffer| buffer.place(0))
    }

    /// Its first byte, for the CPU.
    pub(crate) fn address(&self) -> NonNull<u8> {
        self.address
    }

    pub(crate) fn layout(&self) -> RingLayout {
        self.layout
    }
}

impl Drop for Ring<'_> {
    fn drop(&mut self) {
        let Some(buffer) = self.buffer.take() else { return };
        if self.staging.device.unproven_work().is_some() {
            tracing::warn!(device = %self.staging.device, "leaking a ring that a lost device may still use");
            return sys::leak(buffer);
        }
        // The next copy starts where this one ended. DMA into lines that a core still holds in its
        // cache runs at less than half the speed, so each part is left alone as long as possible.
        let start = self.layout.offset(self.bytes.next_multiple_of(RING_ALIGNMENT));
        let mut state = self.staging.state.lock();
        if state.held <= self.staging.limit() {
            state.idle.push(RingMemory { buffer, layout: RingLayout { start, ..self.layout } });
        } else {
            state.held -= self.layout.size;
        }
    }
}
