//! The stream-ordered pool.
//!
//! A device has a [`Heap`] for each kind of memory. A heap cuts blocks by best fit from reserved
//! address ranges, or from slabs where there is no virtual memory. A freed block leaves its fences
//! with its addresses, and their next owner inherits them, so neither side waits.
//!
//! | Module | Its job |
//! |---|---|
//! | `free_list`, `bins`, `commits`, `policy` | Arithmetic, with no device in sight |
//! | `busy`, `stats`, `arena` | The state of one heap, behind one lock |
//! | `heap`, `budget` | Driver calls, the budget, and what to do under pressure |
//! | `cache`, `handle` | A way round that lock for a stream in a tight loop |
//! | `staging`, `counters` | The pinned memory of staged copies; totals of transfers |
//! | `log` | The allocation log |

mod arena;
mod bins;
mod block;
mod budget;
mod busy;
mod cache;
mod commits;
mod counters;
mod free_list;
mod handle;
mod heap;
mod log;
mod policy;
mod staging;
mod stats;

use std::cmp::Reverse;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hal::{Kind, Result};

pub(crate) use self::block::Block;
pub(crate) use self::counters::{Counter, Counters};
pub(crate) use self::handle::PoolHandle;
use self::heap::{Heap, Mode, Reclaim};
use self::log::Log;
pub(crate) use self::staging::{Lease, Ring, RingMap, SMALLEST_SLAB, Slab, Staging};
pub(crate) use self::stats::Entry;
pub use self::stats::{LiveAllocations, MemoryStats};
use crate::driver::{Owners, RawDevice};
use crate::sys::{fork, host_function};

const MOST_IDLE_PINNED: usize = 1 << 30;

/// One device, and all the memory that it has allocated.
pub(crate) struct Pool {
    heaps: [Heap; 5],
    idle_pinned_limit: AtomicUsize,
    staging: Staging,
    counters: Counters,
    log: Log,
    device: Arc<RawDevice>,
}

impl Pool {
    pub(crate) fn new(device: Arc<RawDevice>) -> Result<Arc<Self>> {
        let mode = Mode::from_environment()?;
        let host_share = hal_pages::total_memory().map_or(usize::MAX, |total| total / 16);
        let idle_pinned_limit = host_share.min(MOST_IDLE_PINNED);
        Ok(Arc::new(Self {
            heaps: [Kind::Device, Kind::Pinned, Kind::Mapped, Kind::Managed, Kind::Host]
                .map(|kind| Heap::new(&device, kind, mode, idle_pinned_limit)),
            idle_pinned_limit: AtomicUsize::new(idle_pinned_limit),
            staging: Staging::new(&device),
            counters: Counters::default(),
            log: Log::from_environment()?,
            device,
        }))
    }

    #[inline]
    pub(crate) fn device(&self) -> &Arc<RawDevice> {
        &self.device
    }

    pub(crate) fn staging(&self) -> &Staging {
        &self.staging
    }

    #[inline]
    pub(crate) fn counters(&self) -> &Counters {
        &self.counters
    }

    #[inline]
    fn heap(&self, kind: Kind) -> &Heap {
        let [device, pinned, mapped, managed, host] = &self.heaps;
        match kind {
            Kind::Device => device,
            Kind::Pinned => pinned,
            Kind::Mapped => mapped,
            Kind::Managed => managed,
            _ => host,
        }
    }

    /// Returns true if it has blocks of this kind and size.
    #[inline]
    pub(crate) fn serves(&self, kind: Kind, size: usize) -> bool {
        (1..=self.heap(kind).largest).contains(&size)
    }

    pub(crate) fn budget(&self) -> Option<usize> {
        self.heap(Kind::Device).budget.limit()
    }

    pub(crate) fn set_budget(&self, bytes: Option<usize>) -> Result<()> {
        self.device.check()?;
        let heap = self.heap(Kind::Device);
        heap.budget.set_limit(bytes);
        heap.release(heap.budget.shortfall(0))
    }

    pub(crate) fn idle_pinned_limit(&self) -> usize {
        self.idle_pinned_limit.load(Ordering::Relaxed)
    }

    pub(crate) fn set_idle_pinned_limit(&self, bytes: usize) -> Result<()> {
        self.device.check()?;
        self.idle_pinned_limit.store(bytes, Ordering::Relaxed);
        self.heap(Kind::Pinned).set_idle_limit(bytes);
        self.heap(Kind::Mapped).set_idle_limit(bytes);
        Ok(())
    }

    pub(crate) fn stats(&self, kind: Kind) -> Result<MemoryStats> {
        fork::check()?;
        Ok(self.heap(kind).stats())
    }

    /// What is still allocated, the largest group first.
    pub(crate) fn live_allocations(&self) -> Result<Vec<LiveAllocations>> {
        fork::check()?;
        let mut report = Vec::new();
        for &kind in Kind::ALL {
            let mut arena = self.heap(kind).arena();
            arena.empty_caches(|_| true);
            report.extend(arena.live.report(kind));
        }
        report.sort_by_key(|group| Reverse(group.bytes));
        Ok(report)
    }

    pub(crate) fn log_to(&self, path: &Path) -> Result<()> {
        fork::check()?;
        self.log.start(path)
    }

    /// Waits for the work on all that has been dropped, and gives the driver all idle memory.
    pub(crate) fn trim(&self, owners: Owners) -> Result<()> {
        fork::check()?;
        host_function::check()?;
        self.staging.trim();
        // The free queue may hold pooled blocks, and the heaps may then give it slabs.
        self.device.frees().drain(owners);
        self.heaps.iter().for_each(Heap::wait_for_freed_blocks);
        let released = self.release_idle();
        self.device.frees().drain(owners);
        self.device.check().and(released)
    }
}

impl Reclaim for Pool {
    fn release_idle(&self) -> Result<()> {
        self.heaps.iter().try_for_each(|heap| heap.release(usize::MAX))
    }

    fn release_dropped(&self) -> Result<()> {
        self.trim(Owners::WaitBriefly)
    }
}
