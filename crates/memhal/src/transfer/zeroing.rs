//! Writing the zeros of new memory, on its first use.

use hal::{Access, ErrorKind, Kind, Result};

use super::cpu_access::end_cpu_access;
use super::op::Op;
use super::{StreamContext, Target, facts, run};
use crate::order::{Fences, Hazards, Queued};
use crate::shape::Shape;
use crate::storage::{Region, Span};

/// The most zeros that one copy from a scratch block writes.
const SCRATCH_SIZE: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    /// The zeros are written or queued, by this thread or another.
    Handled,
    /// The stream cannot write them, so the caller must wait for the hazards and write them itself.
    NeedsHostWait,
}

/// Zeroes `region`, whose `hazards` the target has been ordered after.
pub(super) fn zero(target: Target<'_>, region: &Region, hazards: &Hazards) -> Result<Outcome> {
    let Some(claim) = region.tracker.begin_zeroing() else { return Ok(Outcome::Handled) };
    let op = Op::zero(Span::of(region));
    let work = match target {
        _ if op.size == 0 => Fences::new(),
        Target::Caller => {
            // SAFETY: the hazards have ended, and the claim keeps every other user out.
            unsafe { run::now(&op, facts::blocking_plan(&op).0)? };
            Fences::new()
        }
        Target::Stream(stream) => {
            let ticket = stream.timeline.ticket();
            // SAFETY: the stream follows the hazards, the claim keeps other users out, and whatever
            // is queued gets a fence.
            match unsafe { queue_zeros(stream, &op, hazards) } {
                Ok(Outcome::Handled) => stream.timeline.fence_after(ticket).into(),
                Ok(Outcome::NeedsHostWait) => return Ok(Outcome::NeedsHostWait),
                Err(error) => {
                    region.tracker.record(Access::Read, &stream.timeline.fence(), Queued::Part);
                    return Err(error);
                }
            }
        }
    };
    claim.finish(work);
    Ok(Outcome::Handled)
}

/// # Safety
///
/// The stream is ordered after the hazards, and the caller leaves the memory a fence.
unsafe fn queue_zeros(stream: &StreamContext, op: &Op<'_>, hazards: &Hazards) -> Result<Outcome> {
    if facts::stream_reach(stream, op).queued_route().is_some() {
        // SAFETY: the caller's terms.
        match unsafe { run::on_stream(stream, op) } {
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            queued => return queued.map(|()| Outcome::Handled),
        }
    }
    if hazards.fences().all(|fence| matches!(fence.poll(), Ok(true))) {
        return Ok(Outcome::NeedsHostWait);
    }
    // SAFETY: the caller's terms.
    unsafe { copy_zeros(stream, op.dst) }
}

/// Some drivers fill pinned memory only on the CPU, which would have to wait for its earlier owner.
/// They all queue copies into it, so the zeros come from a block of device memory.
///
/// # Safety
///
/// As for [`queue_zeros`].
unsafe fn copy_zeros(stream: &StreamContext, dst: Span<'_>) -> Result<Outcome> {
    let (device, queue) = (stream.device(), stream.timeline.queue());
    let Ok(scratch) = stream.scratch(Kind::Device, dst.size().min(SCRATCH_SIZE)) else {
        return Ok(Outcome::NeedsHostWait);
    };
    let zeros = Span::of(&scratch);
    let reach = facts::copy_reach(stream, dst, zeros, &Shape::Flat(zeros.size()));
    let (Some(_), Some(to), Some(buffer)) =
        (reach.queued_route(), dst.place_on(device), zeros.buffer())
    else {
        return Ok(Outcome::NeedsHostWait);
    };
    let inherited = scratch.tracker.hazards(Access::Write);
    inherited.fences().try_for_each(|fence| stream.wait_for(fence))?;
    end_cpu_access(dst, Access::Write)?;
    // SAFETY: the stream follows all work on both ends, and each copy stays within them.
    let queued = unsafe {
        queue.fill(buffer, zeros.range(), &[0]).and_then(|()| {
            (0..dst.size()).step_by(zeros.size()).try_for_each(|at| {
                let shape = Shape::Flat(zeros.size().min(dst.size() - at));
                queue.copy(to.advance(at), buffer.place(zeros.offset()), &shape)
            })
        })
    };
    scratch.tracker.record(Access::Write, &stream.timeline.fence(), Queued::Part);
    queued.map(|()| Outcome::Handled)
}
