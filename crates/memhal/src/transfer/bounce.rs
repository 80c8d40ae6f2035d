//! The copy of last resort: step by step through a bounded ordinary buffer.

use std::ops::Range;
use std::ptr::NonNull;

use hal::{Place, Result};

use super::end::{End, queue_packed};
use crate::shape::{Packed, Shape, Side, try_with_capacity};
use crate::sys;

/// The most that goes through the buffer at once.
const STEP: usize = 4 << 20;

/// # Safety
///
/// The shape is not empty and fits both ends, which nothing else uses in a conflicting way.
pub(super) unsafe fn copy(dst: End<'_>, src: End<'_>, shape: &Shape<'_>) -> Result<()> {
    let packed = Packed::new(shape)?;
    let mut buffer = try_with_capacity::<u8>(packed.size().min(STEP))?;
    let address = NonNull::from(buffer.spare_capacity_mut()).cast();
    let result = (0..packed.size()).step_by(STEP).try_for_each(|start| {
        let range = start..packed.size().min(start + STEP);
        // SAFETY: the range fits the buffer, and each step has ended before the next begins.
        unsafe {
            step(&packed, Side::Source, src, address, range.clone())?;
            step(&packed, Side::Destination, dst, address, range)
        }
    });
    let mut pools = [dst, src].into_iter().filter_map(End::pool);
    if result.is_err() && pools.any(|pool| pool.device().unproven_work().is_some()) {
        tracing::warn!("leaking a staging buffer that a lost device may still use");
        sys::leak(buffer);
    }
    result
}

/// Moves `range` between one side of the copy and the buffer.
///
/// # Safety
///
/// As for [`copy`], and the buffer has room for the range.
unsafe fn step(
    packed: &Packed<'_>,
    side: Side,
    end: End<'_>,
    buffer: NonNull<u8>,
    range: Range<usize>,
) -> Result<()> {
    // SAFETY: the runs of the range lie within the end and within the buffer, and `run` ends its work.
    unsafe {
        match end {
            End::Device(pool, place) => pool
                .device()
                .run(|queue| queue_packed(queue, packed, side, place, Place::Host(buffer), range)),
            End::Cpu(base) => {
                for (offset, run) in packed.runs(range) {
                    let (to, from) = match side {
                        Side::Source => (buffer.add(offset), base.add(run.src)),
                        Side::Destination => (base.add(run.dst), buffer.add(offset)),
                    };
                    to.copy_from_nonoverlapping(from, run.len);
                }
                Ok(())
            }
        }
    }
}
