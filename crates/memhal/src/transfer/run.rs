//! Moving the bytes of an operation whose ends have been acquired.

use hal::{Access, Error, ErrorKind, Result};

use super::cpu_access::{begin_cpu_access, end_cpu_access};
use super::end::{End, copying_pool, pool_of};
use super::op::{Op, Work};
use super::plan::Plan;
use super::{StreamContext, blocks, bounce, facts, fill, pipeline};
use crate::driver::{Queue, RawDevice};
use crate::order::{Fence, Queued};
use crate::pool::Counter;
use crate::shape::{Shape, Side};
use crate::storage::Span;
use crate::sys;

/// Queues `op`, which the stream's device [reaches](facts::stream_reach). A fill that the backend
/// turns out not to have answers "unsupported", with nothing queued.
///
/// # Safety
///
/// The stream is ordered after the work on both ends, and the caller leaves them a fence.
pub(super) unsafe fn on_stream(stream: &StreamContext, op: &Op<'_>) -> Result<()> {
    // SAFETY: the caller's terms.
    unsafe { enqueue(op, stream.device(), stream.timeline.queue(), fill::Seed::Queued(stream)) }
}

/// Runs `op` by its [plan](facts::blocking_plan), and returns when the bytes have arrived.
///
/// # Safety
///
/// The work on both ends has ended, and `op` is not empty.
pub(super) unsafe fn now(op: &Op<'_>, mut plan: Plan) -> Result<()> {
    loop {
        tracing::trace!(bytes = op.size, ?plan, "running");
        // SAFETY: the caller's terms. Each attempt ends its work, or is the last.
        match unsafe { attempt(op, plan) } {
            Ok(None) => {
                count_fallback(op, plan);
                return Ok(());
            }
            Ok(Some(fallback)) => plan = fallback,
            Err(error) => {
                hold_if_unproven(op, plan);
                return Err(error);
            }
        }
    }
}

/// Returns another plan if this one turns out not to be possible.
///
/// # Safety
///
/// As for [`now`].
unsafe fn attempt(op: &Op<'_>, plan: Plan) -> Result<Option<Plan>> {
    // SAFETY: the caller's terms cover each way, and each waits for its own work.
    unsafe {
        match (plan, &op.work) {
            (Plan::Dma(Side::Source, _), Work::Copy { src, .. }) => dma(op, *src)?,
            (Plan::Dma(..), _) => dma(op, op.dst)?,
            (_, Work::Fill(pattern)) => {
                sys::fill(begin_cpu_access(op.dst, Access::Write)?, op.size, pattern)
            }
            (_, Work::Copy { src, shape }) => return copy_with_cpu(op, plan, *src, shape),
        }
    }
    Ok(None)
}

/// Runs `op` on an internal queue of the device that moves the bytes of `span`.
///
/// # Safety
///
/// As for [`now`].
unsafe fn dma(op: &Op<'_>, span: Span<'_>) -> Result<()> {
    let device = copying_pool(span).ok_or_else(no_buffer)?.device();
    let mut seed = Vec::new();
    // SAFETY: the caller's terms, and `run` waits for the work while the ends and the seed live.
    let result =
        device.run(|queue| unsafe { enqueue(op, device, queue, fill::Seed::Blocking(&mut seed)) });
    if device.unproven_work().is_some() {
        sys::leak(seed);
    }
    result
}

/// # Safety
///
/// `queue` is of `device`, which reaches both ends. It is ordered after their work, and they stay
/// alive and unused until its own has ended.
unsafe fn enqueue(
    op: &Op<'_>,
    device: &RawDevice,
    queue: Queue<'_>,
    seed: fill::Seed<'_>,
) -> Result<()> {
    end_cpu_access(op.dst, Access::Write)?;
    let dst = op.dst.buffer_on(device).ok_or_else(no_buffer)?;
    match &op.work {
        Work::Copy { src, shape } => {
            end_cpu_access(*src, op.mapping_of(*src))?;
            let from = src.place_on(device).ok_or_else(no_buffer)?;
            // SAFETY: the shape fits both ends, and the caller's terms are the rest.
            unsafe { queue.copy(dst.place(op.dst.offset()), from, shape) }
        }
        // SAFETY: the range is the span's, and the caller's terms are the rest.
        Work::Fill(pattern) => unsafe { fill::enqueue(queue, dst, op.dst.range(), pattern, seed) },
    }
}

/// # Safety
///
/// As for [`now`].
unsafe fn copy_with_cpu(
    op: &Op<'_>,
    plan: Plan,
    src: Span<'_>,
    shape: &Shape<'_>,
) -> Result<Option<Plan>> {
    // SAFETY: both ends have been acquired, and the shape fits them.
    unsafe {
        let to = End::of(op.dst, Access::Write)?;
        let from = End::of(src, op.mapping_of(src))?;
        match (plan, to, from) {
            (_, End::Cpu(to), End::Cpu(from)) => blocks::copy(to, from, shape)?,
            (Plan::Rings, ..) => match pipeline::Rings::take(to, from, op.size) {
                Some(rings) => pipeline::copy(&rings, to, from, shape)?,
                None => return Ok(Some(Plan::without_rings(&facts::of_copy(op.dst, src, shape)))),
            },
            (Plan::Driver, End::Device(pool, _), _) | (Plan::Driver, _, End::Device(pool, _)) => {
                match pool.device().run(|queue| queue.copy(to.place(), from.place(), shape)) {
                    // A driver refuses a host range of which another library has pinned only a part.
                    Err(error)
                        if error.kind() == ErrorKind::InvalidArgument
                            && pool.device().check().is_ok() =>
                    {
                        return Ok(Some(Plan::Bounce));
                    }
                    result => result?,
                }
            }
            _ => bounce::copy(to, from, shape)?,
        }
    }
    Ok(None)
}

fn count_fallback(op: &Op<'_>, plan: Plan) {
    if let (Plan::Driver | Plan::Bounce, Work::Copy { src, shape }) = (plan, &op.work)
        && plan.is_fallback(&facts::of_copy(op.dst, *src, shape))
        && let Some(pool) = pool_of([op.dst, *src])
    {
        pool.counters().add(Counter::DriverFallbacks, 1);
    }
}

/// After a failure, keeps for good the ends that a device may still be using.
#[cold]
fn hold_if_unproven(op: &Op<'_>, plan: Plan) {
    let uses = op.uses();
    let mut devices =
        uses.iter().filter_map(|&(span, _)| copying_pool(span)).map(|pool| pool.device());
    let Some(error) = devices.find_map(|device| device.unproven_work()) else { return };
    for (span, _) in uses {
        let is_exposed = match copying_pool(span) {
            Some(pool) if pool.device().unproven_work().is_some() => true,
            _ => plan.exposes_host_ends(),
        };
        if is_exposed {
            let access = if span.shares_region(op.dst) { Access::Write } else { Access::Read };
            hold_for_good(span, access, &error);
        }
    }
}

/// Leaves `span` a fence that never ends, for work that used it for `access`.
#[cold]
pub(super) fn hold_for_good(span: Span<'_>, access: Access, error: &Error) {
    let Some(region) = span.region() else { return };
    let fence = Fence::Unproven(error.clone());
    // A read outlasts an unfinished zeroing, and a write keeps readers out.
    region.tracker.record(Access::Read, &fence, Queued::Part);
    region.tracker.record(access, &fence, Queued::Part);
}

fn no_buffer() -> Error {
    Error::invalid("the memory is empty")
}
