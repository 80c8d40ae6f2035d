//! The plain slices of queued uploads, on their way into staging.

use std::ptr::NonNull;
use std::sync::Arc;

use smallvec::SmallVec;

use super::tuning::Tuning;
use crate::order::Fence;
use crate::pool::{Lease, Slab, Staging};
use crate::sys;
use crate::sys::thread_pool::{self, Workload};

/// After the first slice, staging is leased at least this much at a time.
const SHORTEST_LATER_LEASE: usize = 256 << 10;
/// About what one thread copies at a time.
const UNIT: usize = 64 << 10;
/// From this many bytes in all, helpers share the copying.
const PARALLEL_FROM: usize = 512 << 10;

/// A lone slice of up to this many bytes is written through the cache.
const LONGEST_CACHED: usize = 4 << 10;

struct Run {
    dst: NonNull<u8>,
    src: NonNull<u8>,
    size: usize,
}

// SAFETY: each run is copied by one thread, and no two write the same byte.
unsafe impl Sync for Run {}

#[derive(Default)]
pub(super) struct StagedSlices<'a> {
    leases: SmallVec<[Lease<'a>; 1]>,
    runs: SmallVec<[Run; 1]>,
    size: usize,
}

impl<'a> StagedSlices<'a> {
    /// Sets `size` bytes of staging aside, if there is room, and returns their slab and offset.
    pub(super) fn reserve(
        &mut self,
        staging: &'a Staging,
        size: usize,
    ) -> Option<(&Arc<Slab>, usize)> {
        let offset = match self.leases.last_mut().and_then(|lease| lease.take(size)) {
            Some(offset) => offset,
            None => {
                let least = if self.leases.is_empty() { 0 } else { SHORTEST_LATER_LEASE };
                self.leases.push(staging.lease(size.max(least))?);
                self.leases.last_mut()?.take(size)?
            }
        };
        Some((self.leases.last()?.slab(), offset))
    }

    /// # Safety
    ///
    /// `dst` is `size` bytes that have been reserved for this, and `src` stays borrowed until they are
    /// [written](Self::write).
    pub(super) unsafe fn add(&mut self, dst: NonNull<u8>, src: NonNull<u8>, size: usize) {
        self.size += size;
        for at in (0..size).step_by(UNIT) {
            // SAFETY: the offset is within both.
            self.runs.push(unsafe {
                Run { dst: dst.add(at), src: src.add(at), size: UNIT.min(size - at) }
            });
        }
    }

    /// Copies all the slices, so that a device may read them.
    pub(super) fn write(&self) {
        let Tuning { stores, helpers, .. } = Tuning::staged(self.size);
        let copy = |runs: &[Run]| {
            // SAFETY: the terms of `add`.
            runs.iter().for_each(|run| unsafe {
                stores.copy(run.dst.as_ptr(), run.src.as_ptr(), run.size)
            });
            stores.flush();
        };
        let runs = &self.runs[..];
        if let [Run { dst, src, size: size @ ..=LONGEST_CACHED }] = *runs {
            // Streaming would wait for memory. The next upload will probably follow this one in the slab,
            // so its lines are fetched while the driver is called.
            // SAFETY: the terms of `add`.
            unsafe { dst.copy_from_nonoverlapping(src, size) };
            return sys::prefetch(dst.as_ptr().wrapping_add(size), size + 64);
        }
        if self.size < PARALLEL_FROM {
            return copy(runs);
        }
        let runs_per_unit = runs.len().div_ceil(self.size / UNIT);
        let workload =
            Workload { helpers, ..Workload::new(runs.len().div_ceil(runs_per_unit), self.size) };
        thread_pool::for_each(workload, |unit| {
            runs.chunks(runs_per_unit).nth(unit).into_iter().for_each(copy)
        });
    }

    /// Gives the staging back once the work of `fence` has ended.
    pub(super) fn release_after(&mut self, fence: &Fence) {
        self.leases.drain(..).for_each(|lease| lease.release_after(fence));
    }
}
