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
//! | `sleep` | Blocks that keep their addresses and give up their memory |
//! | `settings`, `log` | What outlasts the pool: its limits, and the allocation log |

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
mod settings;
mod sleep;
mod staging;
mod stats;

use std::cmp::Reverse;
use std::path::Path;
use std::sync::Arc;

use hal::{Kind, Result};

pub(crate) use self::block::Block;
pub(crate) use self::counters::{Counter, Counters};
pub(crate) use self::handle::PoolHandle;
use self::heap::{Heap, Mode, Reclaim};
pub(crate) use self::settings::{Limits, Settings};
pub(crate) use self::sleep::Backup;
pub(crate) use self::staging::{Lease, Ring, RingMap, SMALLEST_SLAB, Slab, Staging};
pub(crate) use self::stats::Entry;
pub use self::stats::{LiveAllocations, MemoryStats};
use crate::driver::{IdleMemory, Owners, RawDevice};
use crate::sys::{TaskQueue, fork, host_function};

/// One device, and all the memory that it has allocated.
pub(crate) struct Pool {
    heaps: [Heap; 5],
    staging: Staging,
    counters: Counters,
    settings: Arc<Settings>,
    device: Arc<RawDevice>,
}

impl Pool {
    pub(crate) fn new(device: Arc<RawDevice>, settings: Arc<Settings>) -> Result<Arc<Self>> {
        let (mode, limits) = (Mode::from_environment()?, *settings.limits.lock());
        let pool = Arc::new(Self {
            heaps: [Kind::Device, Kind::Pinned, Kind::Mapped, Kind::Managed, Kind::Host]
                .map(|kind| Heap::new(&device, kind, mode, limits)),
            staging: Staging::new(&device, limits.staging),
            counters: Counters::default(),
            settings,
            device,
        });
        pool.device.set_idle_memory(Arc::<Self>::downgrade(&pool));
        Ok(pool)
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

    pub(crate) fn limits(&self) -> Limits {
        // A forked child may have the lock held for good, so it reads what the heaps go by.
        Limits {
            budget: self.heap(Kind::Device).budget.limit(),
            pinned_budget: self.heap(Kind::Pinned).budget.limit(),
            idle_pinned: self.heap(Kind::Pinned).idle_limit(),
            staging: self.staging.limit(),
        }
    }

    /// Changes the limits, and gives back the idle memory that exceeds them.
    pub(crate) fn set_limits(&self, change: impl FnOnce(&mut Limits)) -> Result<()> {
        self.device.check()?;
        let mut limits = self.settings.limits.lock();
        change(&mut limits);
        self.heaps.iter().for_each(|heap| heap.set_limits(*limits));
        let has_staging_changed = self.staging.replace_limit(limits.staging) != limits.staging;
        drop(limits);
        if has_staging_changed {
            self.staging.free_idle();
        }
        self.heaps.iter().try_for_each(Heap::release_excess)
    }

    /// The tasks that wait for room for memory of `kind`.
    pub(crate) fn room(&self, kind: Kind) -> &TaskQueue {
        &self.heap(kind).room
    }

    pub(crate) fn reset_peaks(&self) -> Result<()> {
        fork::check()?;
        self.heaps.iter().for_each(Heap::reset_peaks);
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
            arena.empty_caches();
            report.extend(arena.live.report(kind));
        }
        report.sort_by_key(|group| Reverse(group.bytes));
        Ok(report)
    }

    pub(crate) fn log_to(&self, path: &Path) -> Result<()> {
        fork::check()?;
        self.settings.log.start(path)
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
        self.heaps.iter().try_for_each(|heap| heap.release(usize::MAX))?;
        self.heap(Kind::Device).release_asleep()
    }

    fn release_dropped(&self) -> Result<()> {
        self.trim(Owners::WaitBriefly)
    }
}

impl IdleMemory for Pool {
    fn release_at_once(&self) {
        if let Err(error) = self.heap(Kind::Device).release_ended(usize::MAX) {
            tracing::debug!(device = %self.device, %error, "cannot give back idle memory");
        }
    }
}
