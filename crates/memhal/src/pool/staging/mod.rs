//! A device's pinned memory that staged copies pass through.
//!
//! It comes in equal slabs, within a limit. A slab is *idle*, part of one blocking copy's [`Ring`], or
//! *shared* by the [`Lease`]s of queued uploads. The invariant: a slab becomes idle again only when no
//! lease of it is held and the work on it has ended. With no room the answer is `None`: at once for a lease,
//! and after a bounded wait for a ring.

mod lease;
mod ring;
mod shares;

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hal::{Kind, Request, Result};

pub(crate) use self::lease::Lease;
use self::lease::SharedSlab;
pub(crate) use self::ring::{Ring, RingMap};
use self::shares::Shares;
use crate::driver::{Pending, RawBuffer, RawDevice, When};
use crate::order::Fences;
use crate::sys::rank;
use crate::sys::sync::Mutex;

/// Slabs are this large unless the limit is smaller. One serves a copy at nearly the full rate, so the
/// default limit serves many at once.
const LARGEST_SLAB: usize = 4 << 20;
/// Every slab is a power of two, and at least this large.
pub(crate) const SMALLEST_SLAB: usize = 1 << 20;

pub(crate) struct Slab {
    buffer: RawBuffer,
    address: NonNull<u8>,
    size: usize,
}

// SAFETY: the address points into the buffer, which is `Send + Sync`.
unsafe impl Send for Slab {}
// SAFETY: as above.
unsafe impl Sync for Slab {}

#[derive(Default)]
struct State {
    /// The bytes of all slabs, idle or in use.
    held: usize,
    /// The least recently used is first. DMA into lines that a core still holds in its cache runs at
    /// less than half the speed, so each slab is left alone as long as possible.
    idle: VecDeque<Arc<Slab>>,
    /// New leases are cut from the last.
    shared: Vec<SharedSlab>,
}

pub(crate) struct Staging {
    limit: AtomicUsize,
    state: Mutex<State, { rank::LEAF }>,
    shares: Shares,
    device: Arc<RawDevice>,
}

impl Staging {
    pub(super) fn new(device: &Arc<RawDevice>, limit: usize) -> Self {
        Self {
            limit: AtomicUsize::new(limit),
            state: Mutex::default(),
            shares: Shares::default(),
            device: Arc::clone(device),
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit.load(Ordering::Relaxed)
    }

    /// Sets the limit, and returns the old one.
    pub(super) fn replace_limit(&self, bytes: usize) -> usize {
        self.limit.swap(bytes, Ordering::Relaxed)
    }

    /// Waits for the queued uploads, and frees all that no copy holds.
    pub(super) fn trim(&self) {
        self.queued_work().iter().for_each(|work| _ = work.wait());
        self.free_idle();
    }

    pub(super) fn free_idle(&self) {
        self.reclaim();
        let mut state = self.state.lock();
        let idle = std::mem::take(&mut state.idle);
        state.held -= idle.iter().map(|slab| slab.size).sum::<usize>();
        drop(state);
    }

    /// The size of a new slab, unless the limit allows none.
    pub(crate) fn slab_size(&self) -> Option<usize> {
        let most = self.limit().min(LARGEST_SLAB).min(self.device.info().max_allocation);
        Some(1 << most.checked_ilog2()?).filter(|&size| size >= SMALLEST_SLAB)
    }

    /// An idle slab or a new one, unless the limit or the driver forbids it.
    fn take_slab(&self, size: usize) -> Option<Arc<Slab>> {
        let mut state = self.state.lock();
        if state.idle.is_empty() && !state.shared.is_empty() {
            drop(state);
            self.reclaim();
            state = self.state.lock();
        }
        if let Some(index) = state.idle.iter().position(|slab| slab.size == size) {
            return state.idle.remove(index);
        }
        drop(state);
        self.new_slab(size).unwrap_or_else(|error| {
            tracing::debug!(device = %self.device, %error, "no staging");
            None
        })
    }

    /// Returns `None` at the limit, and where the CPU cannot keep an address in pinned memory.
    fn new_slab(&self, size: usize) -> Result<Option<Arc<Slab>>> {
        let mut state = self.state.lock();
        if size > self.limit().saturating_sub(state.held) {
            return Ok(None);
        }
        state.held += size;
        drop(state);
        let buffer = RawBuffer::allocate(&self.device, Request::new(size, Kind::Pinned));
        match buffer.map(|buffer| (buffer.direct_address(), buffer)) {
            Ok((Some(address), buffer)) => Ok(Some(Arc::new(Slab { buffer, address, size }))),
            unusable => {
                self.state.lock().held -= size;
                unusable.map(|_| None)
            }
        }
    }

    /// Allocates slabs up to the limit.
    pub(crate) fn reserve(&self) -> Result<()> {
        while let Some(size) = self.slab_size()
            && let Some(slab) = self.new_slab(size)?
        {
            self.give_back([slab]);
        }
        Ok(())
    }

    /// Takes back slabs that nothing uses. Those that no longer fit the limit are freed.
    fn give_back(&self, slabs: impl IntoIterator<Item = Arc<Slab>>) {
        for slab in slabs {
            let mut state = self.state.lock();
            if state.held <= self.limit() && Some(slab.size) == self.slab_size() {
                state.idle.push_back(slab);
            } else {
                let (size, when) = (slab.size, slab.buffer.when_to_free());
                state.held -= size;
                drop(state);
                self.device.frees().push(Box::new(slab), size, None, when);
            }
        }
    }

    fn queued_work(&self) -> Vec<Fences> {
        self.state.lock().shared.iter().map(|shared| shared.work.clone()).collect()
    }

    /// Makes idle the shared slabs whose uploads have ended.
    fn reclaim(&self) {
        self.queued_work().iter().for_each(Pending::poll);
        let mut state = self.state.lock();
        let ended: Vec<_> = state.shared.extract_if(.., |shared| shared.has_ended()).collect();
        drop(state);
        self.give_back(ended.into_iter().map(|shared| shared.slab));
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let State { held, idle, shared } = std::mem::take(self.state.get_mut());
        let mut work = Fences::new();
        shared.iter().for_each(|shared| work.merge(shared.work.clone()));
        if held > 0 {
            work.then_drop(self.device.frees(), (idle, shared), held, When::Soon);
        }
    }
}
