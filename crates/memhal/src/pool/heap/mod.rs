//! One kind of memory on one device: its arena, and the driver calls that grow and shrink it.
//!
//! No driver is called under the arena's lock, so a drop never waits for one.

mod grow;
mod pressure;
mod release;
mod resize;
mod sleep;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;
use hal::{Capabilities, DeviceClass, Error, Kind, Request, Result};

pub(super) use self::pressure::Reclaim;
use self::pressure::{Gate, Pressure, is_oom};
use super::arena::{Accept, Arena};
use super::block::{Block, Origin};
use super::budget::Budget;
use super::cache::Cache;
use super::policy::{Class, Policy, grows_to_avoid_waiting};
use super::settings::Limits;
use super::stats::{Entry, MemoryStats};
use crate::driver::{Pending, RawDevice};
use crate::order::Timeline;
use crate::sys::sync::{Mutex, MutexGuard};
use crate::sys::{TaskQueue, rank};

/// What `MEMHAL_POOL` allows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    On,
    Slabs,
    Off,
}

impl Mode {
    pub(super) fn from_environment() -> Result<Self> {
        const VARIABLE: &str = "MEMHAL_POOL";
        let value = std::env::var_os(VARIABLE).unwrap_or_default();
        match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" | "on" | "1" | "true" => Ok(Self::On),
            "slabs" => Ok(Self::Slabs),
            "off" | "0" | "false" => Ok(Self::Off),
            _ => Err(Error::invalid(format!("{VARIABLE} is {value:?}; use on, slabs or off"))),
        }
    }
}

/// An allocation that the arena could not serve at once.
#[derive(Clone, Copy)]
struct BlockRequest {
    entry: Entry,
    class: Class,
    len: usize,
}

pub(super) struct Heap {
    /// The largest size that is pooled.
    pub(super) largest: usize,
    policy: Policy,
    has_ranges: AtomicBool,
    pub(super) budget: Arc<Budget>,
    /// The most idle bytes that it keeps.
    idle_limit: AtomicUsize,
    gate: Gate,
    pub(super) room: TaskQueue,
    device: Arc<RawDevice>,
    arena: Mutex<Arena, { rank::ARENA }>,
    /// Held while addresses are reserved or committed, since neighbours can share a commit.
    growing: Mutex<(), { rank::HEAP_GROWTH }>,
    /// Held while idle memory goes back, so that nobody fails for want of what is on its way.
    releasing: Mutex<(), { rank::HEAP_RELEASE }>,
}

impl Heap {
    pub(super) fn new(device: &Arc<RawDevice>, kind: Kind, mode: Mode, limits: Limits) -> Self {
        let info = device.info();
        let policy = Policy::new(info, kind);
        // Advice sticks to managed pages, and attachments to host pages, so neither is reused.
        let is_pooled = mode != Mode::Off
            && matches!(kind, Kind::Device | Kind::Pinned | Kind::Mapped)
            && info.supports(kind);
        let has_ranges =
            mode == Mode::On && kind == Kind::Device && info.has(Capabilities::VIRTUAL_MEMORY);
        // The host's idle device memory counts against a container's limit, as the application's does.
        let cgroup_limit = hal_pages::cgroup_limit().filter(|_| info.class == DeviceClass::Host);
        let heap = Self {
            largest: if is_pooled { policy.largest() } else { 0 },
            policy,
            has_ranges: AtomicBool::new(has_ranges),
            budget: Budget::new(),
            idle_limit: AtomicUsize::new(cgroup_limit.map_or(usize::MAX, |limit| limit / 4)),
            gate: Gate::default(),
            room: TaskQueue::default(),
            device: Arc::clone(device),
            arena: Mutex::new(Arena::new(policy)),
            growing: Mutex::new(()),
            releasing: Mutex::new(()),
        };
        heap.set_limits(limits);
        heap
    }

    pub(super) fn set_limits(&self, limits: Limits) {
        if self.policy.is_filled_by_cpu() {
            self.budget.set_limit(limits.pinned_budget);
            self.idle_limit.store(limits.idle_pinned, Ordering::Relaxed);
            self.arena().idle_limit = limits.idle_pinned;
        } else if self.policy.kind == Kind::Device {
            self.budget.set_limit(limits.budget);
        }
    }

    #[inline]
    pub(super) fn idle_limit(&self) -> usize {
        self.idle_limit.load(Ordering::Relaxed)
    }

    pub(super) fn reset_peaks(&self) {
        let mut arena = self.arena();
        arena.empty_caches();
        arena.live.reset_peak();
        self.budget.reset_peak();
    }

    #[inline]
    pub(super) fn arena(&self) -> MutexGuard<'_, Arena, { rank::ARENA }> {
        self.arena.lock()
    }

    pub(super) fn stats(&self) -> MemoryStats {
        let mut stats = MemoryStats::default();
        let mut arena = self.arena();
        arena.empty_caches();
        arena.live.fill_in(&mut stats);
        self.budget.fill_in(&mut stats);
        stats
    }

    /// A block that `stream` will use first, if that is known. `cache` has just failed to give one.
    pub(super) fn allocate(
        &self,
        entry: Entry,
        stream: Option<&Timeline>,
        cache: Option<&Arc<CachePadded<Cache>>>,
        reclaim: &dyn Reclaim,
    ) -> Result<Box<Block>> {
        let len = self.policy.block_len(entry.size);
        // The CPU waits for a stream's work, even for that of the stream which allocates.
        let stream = stream.filter(|_| !self.policy.is_filled_by_cpu());
        self.gate.pass();
        let mut arena = self.arena();
        if let Some(cache) = cache {
            arena.note_miss(cache, entry.size);
        }
        arena.restore_few_skipped();
        let class = arena.class_of(len);
        if let Some(block) = arena.take_ready(class, len, entry, Accept::ReadyFor(stream))
            && let Some(block) = arena.leak_if_unproven(block)
        {
            return Ok(block);
        }
        drop(arena);
        loop {
            let block =
                self.allocate_slowly(BlockRequest { entry, class, len }, stream, reclaim)?;
            if let Some(block) = self.arena().leak_if_unproven(block) {
                return Ok(block);
            }
            tracing::warn!(device = %self.device, bytes = len, "leaking a block that a lost device may still use");
        }
    }

    pub(super) fn free(&self, block: Box<Block>) {
        let is_large = block.class == Class::Large;
        let retired = self.arena().free(block);
        if !retired.is_empty() {
            self.free_slabs(retired);
        }
        if is_large && self.policy.kind == Kind::Device && self.idle_limit() != usize::MAX {
            self.release_idle_device_memory();
        }
    }

    /// A buffer outside the pool, counted like any other.
    pub(super) fn allocate_dedicated(
        &self,
        entry: Entry,
        request: Request,
        reclaim: &dyn Reclaim,
    ) -> Result<Box<Block>> {
        self.device.frees().throttle();
        self.gate.pass();
        let (buffer, reservation) =
            self.retry_on_oom(entry.size, reclaim, |_| self.allocate_buffer(request))?;
        self.arena().admit(entry);
        Ok(Block::whole(buffer, entry, Origin::Dedicated { _reservation: Box::new(reservation) }))
    }

    #[cold]
    fn allocate_slowly(
        &self,
        request: BlockRequest,
        stream: Option<&Timeline>,
        reclaim: &dyn Reclaim,
    ) -> Result<Box<Block>> {
        let BlockRequest { entry, class, len } = request;
        let ready = Accept::ReadyFor(stream);
        let skipped = self.arena().skipped_work();
        skipped.iter().for_each(Pending::poll);
        let mut arena = self.arena();
        arena.empty_caches();
        arena.restore_skipped(ready);
        if let Some(block) = arena.take_ready(class, len, entry, ready) {
            return Ok(block);
        }
        let peak_live = arena.live.peak_with(entry.size);
        drop(arena);
        let reserved = self.budget.reserved();
        let room = self.budget.limit().unwrap_or(peak_live.saturating_add(self.idle_limit()));
        let prefers_growth = grows_to_avoid_waiting(len, reserved, peak_live)
            || (self.policy.is_filled_by_cpu() && reserved.saturating_add(len) <= room);
        self.retry_on_oom(entry.size, reclaim, |pressure| {
            if pressure == Pressure::None && prefers_growth {
                return self.take_or_grow(request, ready);
            }
            self.arena().collect_free_blocks();
            match self.take_or_grow(request, Accept::Any) {
                Err(error) if is_oom(&error) && pressure == Pressure::DroppedReleased => {
                    self.allocate_fallback(request)
                }
                answer => answer,
            }
        })
    }
}
