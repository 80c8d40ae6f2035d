//! Taking an operation from its plan to its release.

use hal::{Access, ErrorKind, Result};

use super::op::{Op, Work};
use super::plan::Route;
use super::tuning::PARALLEL_FROM;
use super::{Target, acquire, facts, run, submit};
use crate::shape::Shape;
use crate::storage::Span;

/// Runs `op` in the order of `target`. A stream queues it if it can, and otherwise the caller waits for
/// the stream and then runs it.
pub(crate) fn execute(op: &Op<'_>, target: Target<'_>) -> Result<()> {
    if let Target::Stream(stream) = target {
        stream.device().check()?;
    }
    if op.size == 0 {
        return Ok(());
    }
    let uses = op.uses();
    if let Target::Stream(stream) = target {
        if let Some(route) = facts::stream_reach(stream.device(), op).queued_route() {
            tracing::trace!(bytes = op.size, device = %stream.device(), %route, "queueing");
            // SAFETY: `submit` orders the stream after the work on the ends, and leaves them a fence.
            match submit(stream, &uses, || unsafe { run::on_stream(stream, op) }) {
                Err(error)
                    if error.kind() == ErrorKind::Unsupported
                        && matches!(op.work, Work::Fill(_)) => {}
                queued => return queued,
            }
        }
        stream.timeline.wait_until_idle()?;
    }
    uses.iter().try_for_each(|&(span, usage)| acquire(Target::Caller, span, usage))?;
    // SAFETY: both ends were just acquired.
    unsafe { run::now(op)? };
    if let Some(region) = op.dst.tracked() {
        region.tracker.clear();
    }
    Ok(())
}

/// A flat blocking copy. Between idle buffers that the CPU reaches, it is little more than `memcpy`.
#[inline]
pub(crate) fn copy_flat<T>(dst: Span<'_>, src: Span<'_>) -> Result<()> {
    let is_idle = |span: Span<'_>, access| match span.region() {
        Some(region) => span.tracked().is_some() && region.tracker.is_clear(access),
        None => true,
    };
    if dst.size() == src.size()
        && dst.size() < PARALLEL_FROM
        && is_idle(dst, Access::Write)
        && is_idle(src, Access::Read)
        && let Some((to, from)) = dst.direct_address().zip(src.direct_address())
    {
        dst.check(Access::Write)?;
        src.check(Access::Read)?;
        // SAFETY: no work is queued on either side, and the borrows behind the spans keep them apart.
        unsafe { to.copy_from_nonoverlapping(from, dst.size()) };
        return Ok(());
    }
    execute(&Op::flat::<T>(dst, src)?, Target::Caller)
}

/// How a flat copy would travel.
pub(crate) fn route(dst: Span<'_>, src: Span<'_>, target: Target<'_>) -> Result<Route> {
    if let Target::Stream(stream) = target {
        stream.device().check()?;
    }
    dst.check(Access::Read).and(src.check(Access::Read))?;
    let shape = Shape::Flat(dst.size());
    let blocking_route = || {
        let facts = facts::of_copy(dst, src, &shape);
        facts::copy_plan(dst, src, &facts).route(&facts)
    };
    let Target::Stream(stream) = target else { return Ok(blocking_route()) };
    Ok(match facts::copy_reach(stream.device(), dst, src, &shape).queued_route() {
        _ if dst.size() == 0 && src.size() == 0 => Route::Direct,
        Some(route) => route,
        None if blocking_route() == Route::Staged => Route::Staged,
        None => Route::Blocking,
    })
}
