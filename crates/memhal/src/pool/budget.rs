//! Counting what is held from the driver, against a limit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::stats::MemoryStats;

const NO_LIMIT: usize = usize::MAX;

/// The bytes of one kind that a device holds from its driver.
pub(super) struct Budget {
    reserved: AtomicUsize,
    peak: AtomicUsize,
    limit: AtomicUsize,
    allocations: AtomicU64,
    frees: AtomicU64,
}

impl Budget {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self {
            reserved: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
            limit: AtomicUsize::new(NO_LIMIT),
            allocations: AtomicU64::new(0),
            frees: AtomicU64::new(0),
        })
    }

    pub(super) fn reserved(&self) -> usize {
        self.reserved.load(Relaxed)
    }

    pub(super) fn limit(&self) -> Option<usize> {
        Some(self.limit.load(Relaxed)).filter(|&limit| limit != NO_LIMIT)
    }

    pub(super) fn set_limit(&self, bytes: Option<usize>) {
        self.limit.store(bytes.unwrap_or(NO_LIMIT), Relaxed);
    }

    pub(super) fn reset_peak(&self) {
        self.peak.store(self.reserved(), Relaxed);
    }

    /// By how much `bytes` more would exceed the limit.
    pub(super) fn shortfall(&self, bytes: usize) -> usize {
        self.reserved().saturating_add(bytes).saturating_sub(self.limit.load(Relaxed))
    }

    /// Counts `bytes` before the driver is asked for them, if the limit allows.
    pub(super) fn reserve(self: &Arc<Self>, bytes: usize) -> Option<Reservation> {
        let limit = self.limit.load(Relaxed);
        let raise = |now: usize| now.checked_add(bytes).filter(|&sum| sum <= limit);
        self.reserved.fetch_update(Relaxed, Relaxed, raise).ok()?;
        Some(Reservation { budget: Arc::clone(self), bytes, is_allocated: false })
    }

    pub(super) fn fill_in(&self, stats: &mut MemoryStats) {
        stats.reserved_bytes = self.reserved();
        stats.peak_reserved_bytes = self.peak.load(Relaxed);
        stats.budget_bytes = self.limit();
        stats.driver_allocations = self.allocations.load(Relaxed);
        stats.driver_frees = self.frees.load(Relaxed);
    }
}

/// Bytes that count as reserved until this is dropped, which is after the driver has them back.
pub(super) struct Reservation {
    budget: Arc<Budget>,
    bytes: usize,
    is_allocated: bool,
}

impl Reservation {
    /// Splits off `bytes` that the driver has allocated in one call.
    pub(super) fn split_allocated(&mut self, bytes: usize) -> Reservation {
        self.bytes -= bytes;
        self.budget.allocations.fetch_add(1, Relaxed);
        self.budget.peak.fetch_max(self.budget.reserved() - self.bytes, Relaxed);
        Reservation { budget: Arc::clone(&self.budget), bytes, is_allocated: true }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.reserved.fetch_sub(self.bytes, Relaxed);
        self.budget.frees.fetch_add(self.is_allocated.into(), Relaxed);
    }
}
