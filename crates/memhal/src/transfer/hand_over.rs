//! Making memory fit for something outside memhal to use.

use hal::{Access, BufferFlags, Result};

use super::cpu_access::end_device_access;
use super::{Target, acquire, acquire_whole};
use crate::order::{self, Fence, Queued, Signal};
use crate::storage::{Alias, Allocation, Region, Span};
use crate::sys::jobs;

/// Waits for all work on `region`, and makes what was written visible outside memhal.
pub(crate) fn hand_over(region: &mut Region) -> Result<&mut Allocation> {
    acquire_whole(region)?;
    flush(region, Access::Write)?;
    region.allocation_mut()
}

/// As [`hand_over`], for outside `access`, and with no wait. The fence says when it is done.
pub(crate) fn queue_hand_over(region: &mut Region, access: Access) -> Result<Fence> {
    region.allocation_mut()?;
    for fence in region.dropped_work().iter() {
        region.tracker.record(Access::Read, fence, Queued::All);
    }
    // Zeroing, and taking a buffer back from its device, are done with no reader about.
    let needs_a_thread = region.tracker.needs_zeroing()
        || region.allocation().buffers().any(|buffer| buffer.has(BufferFlags::DEVICE_BRACKETED));
    let excludes = if needs_a_thread { Access::Write } else { access };
    region.tracker.poll(excludes)?;
    let hazards = region.tracker.hazards(excludes);

    let pending: Vec<_> = hazards.fences().filter(|fence| !fence.has_ended()).collect();
    if let (false, [] | [Fence::Stream { .. }]) = (needs_a_thread, &pending[..]) {
        // A stream's work uses no mapping for the CPU, so there is nothing to do after it.
        flush(region, access)?;
        return Ok(pending.first().map_or(Fence::Signaled, |&fence| fence.clone()));
    }

    let (alias, signal) = (Alias::new(region, hazards), Signal::default());
    let fence = signal.fence();
    region.tracker.record(excludes, &fence, Queued::All);
    jobs::spawn_future(async move {
        let result = finish(alias.region(), excludes, access).await;
        let has_ended = alias.tracker().hazards(Access::Write).fences().all(Fence::has_ended);
        drop(alias);
        match result {
            Ok(()) => drop(signal),
            Err(error) if has_ended => signal.fail(error),
            Err(error) => signal.abandon(error),
        }
    });
    Ok(fence)
}

async fn finish(region: &Region, excludes: Access, access: Access) -> Result<()> {
    for fence in region.tracker.hazards(excludes).fences() {
        order::ended(fence, region.allocation().device()).await?;
    }
    acquire(Target::Caller, Span::of(region), excludes.into())?;
    flush(region, access)
}

/// Ends what the CPU and the attached devices have begun, as far as it conflicts with `access`. No borrow
/// and no job does.
fn flush(region: &Region, access: Access) -> Result<()> {
    if let Some(buffer) = region.allocation().buffer() {
        // SAFETY: the region is its allocation's only one, and nothing that conflicts uses the mapping.
        unsafe { buffer.end_cpu_access(access) }?;
    }
    end_device_access(region, access)
}
