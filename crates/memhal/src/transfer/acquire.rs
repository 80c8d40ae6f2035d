//! Getting memory ready for use: waiting for its hazards, and writing its first zeros.

use hal::{Access, Result};

use super::cpu_access::end_device_access;
use super::{Target, zeroing};
use crate::driver::Pending;
use crate::order::{Use, Zeroing};
use crate::storage::{Allocation, Region, Span};

/// Orders `target` after all that stands in the way of using `span`.
#[inline]
pub(crate) fn acquire(target: Target<'_>, span: Span<'_>, usage: Use) -> Result<()> {
    let Some(region) = span.tracked() else { return Ok(()) };
    if usage.access() == Access::Read && region.allocation().has_attachments() {
        take_back_written(target, region)?;
    }
    match target {
        _ if region.tracker.is_clear(usage.access()) => Ok(()),
        Target::Stream(stream) if region.tracker.is_ordered_on(&stream.timeline, usage) => Ok(()),
        _ => clear_hazards(target, region, usage),
    }
}

/// Takes `region` back from a device that holds what it wrote. Every reader starts with this, so that
/// none on the CPU has to take it from a kernel that is reading it.
fn take_back_written(target: Target<'_>, region: &Region) -> Result<()> {
    if !region.allocation().buffers().any(|it| it.device_access_conflicts_with(Access::Read)) {
        return Ok(());
    }
    if region.tracker.poll(Access::Read)? {
        return end_device_access(region, Access::Read);
    }
    if let Target::Stream(stream) = target {
        stream.check_may_block(
            "this import can be read only once the work that writes it has ended; await Mem::ready first",
        )?;
    }
    region.allocation().pool().counters().blocked(|| end_device_access(region, Access::Read))
}

fn clear_hazards(mut target: Target<'_>, region: &Region, usage: Use) -> Result<()> {
    loop {
        let hazards = region.tracker.hazards(usage.access());
        hazards.fences().try_for_each(|fence| match target {
            Target::Caller if fence.has_ended() => Ok(()),
            Target::Caller => region.allocation().pool().counters().blocked(|| fence.wait()),
            // Another reader is queueing the zeros, which takes no longer than a call of our own.
            Target::Stream(stream) if hazards.zeroing == Zeroing::Running => {
                stream.timeline.wait_for(fence)
            }
            Target::Stream(stream) => stream.wait_for(fence),
        })?;
        hazards.check_contents(usage)?;
        match hazards.zeroing {
            Zeroing::Done => return Ok(()),
            Zeroing::Needed if usage == Use::Replace => return Ok(()),
            Zeroing::Needed => {
                if zeroing::zero(target, region, &hazards)? == zeroing::Outcome::NeedsHostWait {
                    if let Target::Stream(stream) = target
                        && !region.tracker.poll(Access::Write)?
                    {
                        stream.check_may_block("only the CPU can zero this new memory, which its earlier owner's work still uses; await Mem::ready first")?;
                    }
                    target = Target::Caller;
                }
            }
            // Another reader has been at it, and has left a fence or failed.
            Zeroing::Running => {}
        }
    }
}

/// The allocation, with all work on it ended and its zeros written, so that it can be changed as a
/// whole. Refused while another part of it exists.
pub(crate) fn acquire_whole(region: &mut Region) -> Result<&mut Allocation> {
    region.allocation().device().check()?;
    region.allocation_mut()?;
    region.dropped_work().wait()?;
    acquire(Target::Caller, Span::of(region), Use::Update)?;
    region.tracker.clear();
    region.allocation_mut()
}
