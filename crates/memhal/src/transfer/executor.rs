//! Taking an operation from its plan to its release.

use std::ptr::NonNull;

use bytemuck::Pod;
use hal::{Access, Error, ErrorKind, Result};

use super::end::pool_of;
use super::observe::Observation;
use super::op::{Op, Work};
use super::plan::Route;
use super::tuning::PARALLEL_FROM;
use super::{StreamContext, Target, acquire, facts, run, submit};
use crate::pool::Pool;
use crate::shape::Shape;
use crate::storage::Span;
use crate::sys;

/// Runs `op` in the order of `target`. A stream queues it if it can, and otherwise the caller waits for
/// the stream and then runs it.
pub(crate) fn execute(op: &Op<'_>, target: Target<'_>) -> Result<()> {
    let Target::Stream(stream) = target else { return execute_now(op, None) };
    stream.device().check()?;
    if op.size == 0 {
        return Ok(());
    }
    if let Some(route) = facts::stream_reach(stream, op).queued_route() {
        let observation = observe(op, Some(stream.pool.pool()), route);
        // SAFETY: `submit` orders the stream after the work on the ends, and leaves them a fence.
        match submit(stream, &op.uses(), || unsafe { run::on_stream(stream, op) }) {
            Err(error)
                if error.kind() == ErrorKind::Unsupported && matches!(op.work, Work::Fill(_)) => {}
            queued => {
                return queued.map(|()| observation.into_iter().for_each(Observation::succeed));
            }
        }
    }
    stream.check_may_block(CANNOT_QUEUE)?;
    stream.pool.pool().counters().blocked(|| stream.timeline.wait_until_idle())?;
    execute_now(op, Some(stream))
}

/// Why a stream that never blocks refuses a copy or a fill.
pub(super) const CANNOT_QUEUE: &str = "the device cannot queue work on this memory; use Stream::upload_into for a slice of up to 4 MiB, pinned or attached memory, or an async call such as Mem::copy_from_async";

/// Runs `op` on the calling thread, on behalf of `stream` if that could not queue it.
fn execute_now(op: &Op<'_>, stream: Option<&StreamContext>) -> Result<()> {
    if op.size == 0 {
        return Ok(());
    }
    let (plan, route) = facts::blocking_plan(op);
    let observation = match stream {
        Some(stream) => observe(op, Some(stream.pool.pool()), route.when_not_queued()),
        None => observe(op, None, route),
    };
    op.uses().iter().try_for_each(|&(span, usage)| acquire(Target::Caller, span, usage))?;
    // SAFETY: both ends were just acquired.
    unsafe { run::now(op, plan)? };
    if let Some(region) = op.dst.tracked() {
        region.tracker.clear();
    }
    observation.into_iter().for_each(Observation::succeed);
    Ok(())
}

/// Observes a copy on `pool`, or else on the device that it has most to do with.
#[inline]
fn observe<'a>(op: &Op<'a>, pool: Option<&'a Pool>, route: Route) -> Option<Observation<'a>> {
    let Work::Copy { src, .. } = op.work else { return None };
    let pool = pool.or_else(|| pool_of([op.dst, src]))?;
    Some(Observation::begin(pool, route, op.size, &[op.dst, src]))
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
        && !tracing::span_enabled!(tracing::Level::DEBUG)
    {
        dst.check(Access::Write)?;
        src.check(Access::Read)?;
        if let Some(allocation) = dst.allocation().or_else(|| src.allocation()) {
            allocation.pool().counters().add(Route::Direct.counter(), dst.size() as u64);
        }
        // SAFETY: no work is queued on either side, and the borrows behind the spans keep them apart.
        unsafe { to.copy_from_nonoverlapping(from, dst.size()) };
        return Ok(());
    }
    execute(&Op::flat::<T>(dst, src)?, Target::Caller)
}

/// Copies `span`, which is whole elements, into a new vector.
pub(crate) fn to_vec<T: Pod>(span: Span<'_>) -> Result<Vec<T>> {
    span.check(Access::Read)?;
    let (len, size) = (span.size().checked_div(size_of::<T>()).unwrap_or(0), span.size());
    hal_pages::check_room(size)?;
    let mut values = Vec::<T>::new();
    values.try_reserve_exact(len).map_err(|_| {
        let reason = format!("the host has no room for a vector of {size} bytes");
        Error::new(ErrorKind::OutOfMemory, reason).with_requested(size)
    })?;
    let address = NonNull::from(values.spare_capacity_mut()).cast::<u8>();
    // SAFETY: the vector has room for `size` bytes, which nothing else uses. They are only
    // written, and count as elements once the copy has filled them all.
    unsafe {
        sys::fault_in(address, size);
        copy_flat::<T>(Span::of_slice(address, size), span)?;
        values.set_len(len);
    }
    Ok(values)
}

/// How a flat copy would travel.
pub(crate) fn route(dst: Span<'_>, src: Span<'_>, target: Target<'_>) -> Result<Route> {
    if let Target::Stream(stream) = target {
        stream.device().check()?;
    }
    dst.check(Access::Read).and(src.check(Access::Read))?;
    let shape = Shape::Flat(dst.size());
    let blocking_route = || facts::copy_plan(dst, src, &shape).1;
    let Target::Stream(stream) = target else { return Ok(blocking_route()) };
    Ok(match facts::copy_reach(stream, dst, src, &shape).queued_route() {
        _ if dst.size() == 0 && src.size() == 0 => Route::Direct,
        Some(route) => route,
        None => blocking_route().when_not_queued(),
    })
}
