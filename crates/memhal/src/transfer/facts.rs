//! Finding out what a plan depends on.

use hal::{BufferFlags, Capabilities, Kind, Support};

use super::end::copying_pool;
use super::op::{Op, Work};
use super::plan::{Endpoint, Facts, Plan, Reach, Route};
use super::{Blocking, StreamContext};
use crate::driver::RawDevice;
use crate::shape::{Shape, Side};
use crate::storage::Span;
use crate::sys::thread_pool;

/// The plan of `op` as a blocking call, and what callers are told of it.
pub(super) fn blocking_plan(op: &Op<'_>) -> (Plan, Route) {
    match &op.work {
        Work::Copy { src, shape } => copy_plan(op.dst, *src, shape),
        Work::Fill(_) => (Plan::for_fill(endpoint(op.dst)), Route::Direct),
    }
}

pub(super) fn copy_plan(dst: Span<'_>, src: Span<'_>, shape: &Shape<'_>) -> (Plan, Route) {
    let facts = of_copy(dst, src, shape);
    let plan = Plan::for_copy(&facts, |side| {
        let pool = copying_pool(if side == Side::Source { src } else { dst });
        pool.map_or(Reach::NONE, |pool| reach(pool.device(), dst, src))
    });
    (plan, plan.route(&facts))
}

pub(super) fn of_copy(dst: Span<'_>, src: Span<'_>, shape: &Shape<'_>) -> Facts {
    Facts {
        dst: endpoint(dst),
        src: endpoint(src),
        size: shape.size(),
        runs: shape.count(),
        has_helpers: thread_pool::allowed_helpers(shape.size()) > 0,
    }
}

/// What `stream` can do about `op`.
pub(super) fn stream_reach(stream: &StreamContext, op: &Op<'_>) -> Reach {
    match &op.work {
        Work::Copy { src, shape } => copy_reach(stream, op.dst, *src, shape),
        // Only trying tells whether the backend has such a fill.
        Work::Fill(_) if may_fill(stream.device(), op.dst) && !refuses(stream, op.dst) => {
            Reach { support: Support::Queued, ..Reach::NONE }
        }
        Work::Fill(_) => Reach::NONE,
    }
}

pub(super) fn copy_reach(
    stream: &StreamContext,
    dst: Span<'_>,
    src: Span<'_>,
    shape: &Shape<'_>,
) -> Reach {
    if refuses(stream, dst) || refuses(stream, src) {
        return Reach::NONE;
    }
    let device = stream.device();
    let mut reach = reach(device, dst, src);
    if !shape.is_aligned(device.info().copy_alignment) {
        reach.support = reach.support.min(Support::Blocking);
    }
    reach
}

/// Most devices cannot queue work on ordinary host memory. So that a program behaves alike on all, a
/// stream that never blocks refuses it on the others too.
pub(super) fn refuses(stream: &StreamContext, span: Span<'_>) -> bool {
    stream.blocking == Blocking::Refuse
        && span.kind() == Kind::Host
        && span.allocation().is_none_or(|owner| owner.attachment(stream.device()).is_none())
}

fn endpoint(span: Span<'_>) -> Endpoint {
    match copying_pool(span).map(|pool| pool.device()) {
        Some(device) => Endpoint::Device {
            shares_host_memory: device.info().has(Capabilities::SHARES_HOST_MEMORY),
            accepts_borrowed_memory: device.accepts_borrowed_memory(),
        },
        None if span.region().is_some() => Endpoint::Host,
        None => Endpoint::Borrowed,
    }
}

/// It enables peer access where that is needed. A plain slice is out of every device's reach.
fn reach(device: &RawDevice, dst: Span<'_>, src: Span<'_>) -> Reach {
    let (Some(to), Some(from)) = (dst.place_on(device), src.place_on(device)) else {
        return Reach::NONE;
    };
    let mut reach = Reach::NONE;
    for span in [dst, src].into_iter().filter(|span| !span.is_on(device)) {
        match copying_pool(span) {
            Some(owner) if device.enable_peer(owner.device()) => reach.is_peer = true,
            Some(_) => return Reach::NONE,
            None => reach.has_unknown_end = true,
        }
    }
    Reach { support: device.copy_support(to, from), ..reach }
}

/// Returns false if the device does not know the memory, or only the CPU writes it.
fn may_fill(device: &RawDevice, span: Span<'_>) -> bool {
    span.is_on(device)
        && span.buffer_on(device).is_some_and(|buffer| {
            let start = buffer.place(span.offset());
            !buffer.has(BufferFlags::BRACKETED) || device.copy_support(start, start) != Support::No
        })
}
