//! Getting memory ready for use: waiting for its hazards, and writing its first zeros.

use hal::Result;

use super::{Target, zeroing};
use crate::driver::Pending;
use crate::order::{Use, Zeroing};
use crate::storage::{Allocation, Region, Span};

/// Orders `target` after all that stands in the way of using `span`.
#[inline]
pub(crate) fn acquire(target: Target<'_>, span: Span<'_>, usage: Use) -> Result<()> {
    match span.tracked() {
        Some(region) if !region.tracker.is_clear(usage.access()) => {
            clear_hazards(target, region, usage)
        }
        _ => Ok(()),
    }
}

fn clear_hazards(mut target: Target<'_>, region: &Region, usage: Use) -> Result<()> {
    loop {
        let hazards = region.tracker.hazards(usage.access());
        hazards.fences().try_for_each(|fence| target.wait_for(fence))?;
        hazards.check_contents(usage)?;
        match hazards.zeroing {
            Zeroing::Done => return Ok(()),
            Zeroing::Needed if usage == Use::Replace => return Ok(()),
            Zeroing::Needed => {
                if zeroing::zero(target, region, &hazards)? == zeroing::Outcome::NeedsHostWait {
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
