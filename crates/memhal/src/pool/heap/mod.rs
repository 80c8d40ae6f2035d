//! One kind of memory on one device: its arena, and the driver calls that grow and shrink it.
//!
//! No driver is called under the arena's lock, so a drop never waits for one.

mod grow;
mod release;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crossbeam_utils::CachePadded;
use hal::{Capabilities, Error, ErrorKind, Kind, Request, Result};

use super::arena::{Accept, Arena};
use super::block::{Block, Origin};
use super::budget::Budget;
use super::cache::Cache;
use super::policy::{Class, Policy, grows_to_avoid_waiting};
use super::stats::{Entry, MemoryStats};
use crate::driver::{Pending, RawDevice};
use crate::order::Timeline;
use crate::sys::rank;
use crate::sys::sync::{Mutex, MutexGuard};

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

/// What a heap that is out of memory asks of its whole device.
pub(super) trait Reclaim {
    /// Gives the driver all idle memory whose work has ended.
    fn release_idle(&self) -> Result<()>;

    /// Waits for the work on all dropped memory, and gives the driver that too.
    fn release_dropped(&self) -> Result<()>;
}

/// How far an allocation has had to go.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pressure {
    None,
    /// The budget or the driver has refused once.
    Refused,
    IdleReleased,
    DroppedReleased,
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
    device: Arc<RawDevice>,
    arena: Mutex<Arena, { rank::ARENA }>,
    /// Held while addresses are reserved or committed, since neighbours can share a commit.
    growing: Mutex<(), { rank::HEAP_GROWTH }>,
    /// Held while idle memory goes back, so that nobody fails for want of what is on its way.
    releasing: Mutex<(), { rank::HEAP_RELEASE }>,
}

impl Heap {
    pub(super) fn new(device: &Arc<RawDevice>, kind: Kind, mode: Mode, idle_limit: usize) -> Self {
        let info = device.info();
        let policy = Policy::new(info, kind);
        // Advice sticks to managed pages, and attachments to host pages, so neither is reused.
        let is_pooled = mode != Mode::Off
            && matches!(kind, Kind::Device | Kind::Pinned | Kind::Mapped)
            && info.supports(kind);
        let has_ranges =
            mode == Mode::On && kind == Kind::Device && info.has(Capabilities::VIRTUAL_MEMORY);
        let idle_limit = if kind == Kind::Device { usize::MAX } else { idle_limit };
        Self {
            largest: if is_pooled { policy.largest() } else { 0 },
            policy,
            has_ranges: AtomicBool::new(has_ranges),
            budget: Budget::new(),
            device: Arc::clone(device),
            arena: Mutex::new(Arena::new(policy, idle_limit)),
            growing: Mutex::new(()),
            releasing: Mutex::new(()),
        }
    }

    #[inline]
    pub(super) fn arena(&self) -> MutexGuard<'_, Arena, { rank::ARENA }> {
        self.arena.lock()
    }

    pub(super) fn stats(&self) -> MemoryStats {
        let mut stats = MemoryStats::default();
        let mut arena = self.arena();
        arena.empty_caches(|_| true);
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
        let mut arena = self.arena();
        if let Some(cache) = cache {
            arena.note_miss(cache, entry.size);
        }
        arena.restore_skipped(Accept::ReadyFor(None));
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
        let retired = self.arena().free(block);
        if !retired.is_empty() {
            self.free_slabs(retired);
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
        arena.empty_caches(Cache::is_this_threads);
        arena.restore_skipped(ready);
        if let Some(block) = arena.take_ready(class, len, entry, ready) {
            return Ok(block);
        }
        let peak_live = arena.live.peak_with(entry.size);
        let prefers_growth = grows_to_avoid_waiting(len, self.budget.reserved(), peak_live);
        drop(arena);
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

    /// Repeats `attempt` while memory is short, and reclaims more before each turn.
    fn retry_on_oom<T>(
        &self,
        size: usize,
        reclaim: &dyn Reclaim,
        attempt: impl Fn(Pressure) -> Result<T>,
    ) -> Result<T> {
        use Pressure::{DroppedReleased, IdleReleased, Refused};
        if self.budget.limit().is_some_and(|limit| size > limit) {
            return Err(self.explain(Error::new(ErrorKind::TooLarge, "it exceeds the budget")));
        }
        let mut answer = attempt(Pressure::None);
        // The last step is repeated, since another thread may take what it frees.
        for pressure in [Refused, IdleReleased, DroppedReleased, DroppedReleased, DroppedReleased] {
            if !answer.as_ref().is_err_and(is_oom) {
                return answer;
            }
            match pressure {
                IdleReleased => reclaim.release_idle()?,
                DroppedReleased => reclaim.release_dropped()?,
                _ => {}
            }
            answer = attempt(pressure);
        }
        answer.map_err(|error| if is_oom(&error) { self.explain(error) } else { error })
    }

    fn explain(&self, error: Error) -> Error {
        let MemoryStats { live_bytes, reserved_bytes, budget_bytes, .. } = self.stats();
        let held = format!("{live_bytes} bytes are live, {reserved_bytes} reserved");
        match budget_bytes {
            Some(budget) => {
                error.context(format_args!("{held} and {budget} allowed")).with_limit(budget)
            }
            None => error.context(format_args!("{held}, and there is no budget")),
        }
    }
}

fn is_oom(error: &Error) -> bool {
    error.kind() == ErrorKind::OutOfMemory
}
