//! How a copy in which the CPU takes part is cut up and shared out.

use crate::pool::RING_ALIGNMENT;
use crate::sys::{Stores, cores};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// From this size, a copy between two CPU addresses is shared out among threads.
pub(super) const PARALLEL_FROM: usize = MIB;
/// A chunk of less than this takes the device less time than the calls that queue it.
pub(super) const SHORTEST_CHUNK: usize = 256 * KIB;
const LARGEST_BLOCK: usize = RING_ALIGNMENT;

#[derive(Clone, Copy, Debug)]
pub(super) struct Tuning {
    /// What a thread copies at a time: a power of two.
    pub(super) block: usize,
    /// What the device is asked to copy at a time, once the pipeline is full.
    pub(super) chunk: usize,
    /// Threads beside the caller.
    pub(super) helpers: usize,
    pub(super) stores: Stores,
}

impl Tuning {
    pub(super) fn host(size: usize) -> Self {
        let helpers = if size < PARALLEL_FROM {
            0
        } else {
            (size / (2 * LARGEST_BLOCK)).min(cores::helper_limit())
        };
        let stores = if size >= 32 * MIB { Stores::Streaming } else { Stores::Cached };
        Self { block: LARGEST_BLOCK, chunk: size, helpers, stores }
    }

    pub(super) fn staged(size: usize) -> Self {
        let block = if size < 32 * MIB { 32 * KIB } else { 128 * KIB };
        Self {
            block,
            chunk: (size / 8).clamp(128 * KIB, 4 * MIB),
            helpers: (size / (128 * KIB)).min(cores::helper_limit()),
            stores: Stores::Streaming,
        }
    }
}
