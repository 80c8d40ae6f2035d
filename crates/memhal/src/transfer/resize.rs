//! Growing and shrinking a region in place.

use hal::{Access, Result};

use super::{Op, StreamContext, run};
use crate::storage::{Region, Span};
use crate::sys::host_function;

/// Grows a growable `region` to `size`, and queues zeros for the new bytes on `stream`. It waits for
/// no work. After an error the region has its old size.
///
/// # Safety
///
/// `size` is more than its size, and at most its largest.
pub(crate) unsafe fn grow(region: &mut Region, size: usize, stream: &StreamContext) -> Result<()> {
    host_function::check()?;
    let old_size = region.size();
    // SAFETY: work that used those bytes ended before the region last shrank, or else the device is lost.
    unsafe { region.resize(size)? };
    let zero = || {
        let op = Op::zero(Span::of(region).narrow::<u8>(old_size..)?);
        let ticket = stream.timeline.ticket();
        // SAFETY: nothing else uses the new bytes, and the region is left a fence.
        let queued = unsafe { run::on_stream(stream, &op) };
        region.tracker.record_growth(stream.timeline.fence_after(ticket));
        queued
    };
    let result = zero();
    if result.is_err() && shrink(region, old_size).is_err() {
        region.truncate(old_size);
    }
    result
}

/// Waits for the work on a growable `region`, and shrinks it to `size` if it is larger.
pub(crate) fn shrink(region: &mut Region, size: usize) -> Result<()> {
    region.tracker.hazards(Access::Write).fences().try_for_each(|fence| fence.wait())?;
    // SAFETY: all its work has ended, and it does not grow.
    unsafe { region.resize(size.min(region.size())) }
}
