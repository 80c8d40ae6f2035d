//! Running totals of one device's transfers.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crossbeam_utils::CachePadded;

use crate::sys::sync::thread_number;

/// Threads add to different cache lines, as far as there are this many.
const SHARDS: usize = 8;
const COUNTERS: usize = Counter::BlockedNanoseconds as usize + 1;

#[derive(Clone, Copy)]
pub(crate) enum Counter {
    DirectBytes,
    PeerBytes,
    BlockingBytes,
    StagedBytes,
    DriverFallbacks,
    BlockedNanoseconds,
}

/// A thread's own counts need no atomic addition, which would wait for the stores of its last copy.
#[derive(Default)]
struct Shard {
    /// The number of the first thread that came, or zero.
    owner: AtomicU64,
    owners_counts: [AtomicU64; COUNTERS],
    others_counts: [AtomicU64; COUNTERS],
}

#[derive(Default)]
pub(crate) struct Counters([CachePadded<Shard>; SHARDS]);

impl Counters {
    #[inline]
    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        let thread = thread_number();
        let shard = &self.0[thread as usize % SHARDS];
        let owner = shard.owner.load(Relaxed);
        if owner == thread {
            let count = &shard.owners_counts[counter as usize];
            return count.store(count.load(Relaxed).wrapping_add(amount), Relaxed);
        }
        if owner == 0 {
            _ = shard.owner.compare_exchange(0, thread, Relaxed, Relaxed);
        }
        shard.others_counts[counter as usize].fetch_add(amount, Relaxed);
    }

    pub(crate) fn get(&self, counter: Counter) -> u64 {
        let all = self.0.iter().flat_map(|shard| [&shard.owners_counts, &shard.others_counts]);
        all.map(|counts| counts[counter as usize].load(Relaxed)).fold(0, u64::wrapping_add)
    }

    /// Runs `wait`, and counts its time as blocked.
    pub(crate) fn blocked<R>(&self, wait: impl FnOnce() -> R) -> R {
        let start = Instant::now();
        let result = wait();
        self.add(Counter::BlockedNanoseconds, start.elapsed().as_nanos() as u64);
        result
    }
}
