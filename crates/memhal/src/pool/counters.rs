//! Running totals of one device's transfers.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crossbeam_utils::CachePadded;

use crate::sys::sync::thread_number;

/// Threads add to different cache lines, as far as there are this many.
const SHARDS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum Counter {
    DirectBytes,
    PeerBytes,
    BlockingBytes,
    StagedBytes,
    DriverFallbacks,
    BlockedNanoseconds,
}

#[derive(Default)]
pub(crate) struct Counters([CachePadded<[AtomicU64; 6]>; SHARDS]);

impl Counters {
    #[inline]
    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        self.0[thread_number() as usize % SHARDS][counter as usize].fetch_add(amount, Relaxed);
    }

    pub(crate) fn get(&self, counter: Counter) -> u64 {
        self.0.iter().map(|shard| shard[counter as usize].load(Relaxed)).fold(0, u64::wrapping_add)
    }

    /// Runs `wait`, and counts its time as blocked.
    pub(crate) fn blocked<R>(&self, wait: impl FnOnce() -> R) -> R {
        let start = Instant::now();
        let result = wait();
        self.add(Counter::BlockedNanoseconds, start.elapsed().as_nanos() as u64);
        result
    }
}
