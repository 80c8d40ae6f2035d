//! One end of a copy in which the CPU takes part.

use std::ops::Range;
use std::ptr::NonNull;

use hal::{Access, Place, Result};

use super::cpu_access::{begin_cpu_access, end_cpu_access};
use crate::driver::{Copier, Queue};
use crate::pool::Pool;
use crate::shape::{Packed, Side};
use crate::storage::Span;

/// The pool of the device that moves the bytes of `span`, or `None` if the CPU does.
#[inline]
pub(super) fn copying_pool(span: Span<'_>) -> Option<&Pool> {
    match span.buffer()?.copier() {
        Copier::Device => Some(span.allocation()?.pool()),
        Copier::Cpu => None,
    }
}

/// The device that moves the bytes, or else the first that owns an end.
#[inline]
pub(super) fn pool_of<'a>(ends: [Span<'a>; 2]) -> Option<&'a Pool> {
    let owner = || ends.into_iter().find_map(|end| Some(&**end.allocation()?.pool()));
    ends.into_iter().find_map(copying_pool).or_else(owner)
}

/// Where one end of a copy starts, and who moves the bytes there.
#[derive(Clone, Copy)]
pub(super) enum End<'a> {
    Cpu(NonNull<u8>),
    Device(&'a Pool, Place<'a>),
}

impl<'a> End<'a> {
    /// # Safety
    ///
    /// The span has been acquired for `access`.
    pub(super) unsafe fn of(span: Span<'a>, access: Access) -> Result<Self> {
        match copying_pool(span).zip(span.buffer()) {
            Some((pool, buffer)) => {
                end_cpu_access(span, access)?;
                Ok(End::Device(pool, buffer.place(span.offset())))
            }
            // SAFETY: the caller has acquired it.
            None => unsafe { begin_cpu_access(span, access) }.map(End::Cpu),
        }
    }

    pub(super) fn place(self) -> Place<'a> {
        match self {
            End::Cpu(address) => Place::Host(address),
            End::Device(_, place) => place,
        }
    }

    pub(super) fn pool(self) -> Option<&'a Pool> {
        match self {
            End::Cpu(_) => None,
            End::Device(pool, _) => Some(pool),
        }
    }
}

/// Queues the copy of `range` between one `side` of a packed shape, at `place`, and a flat `buffer`.
///
/// # Safety
///
/// The terms of use of [`hal::Memcpy`] hold, and the range is not empty.
pub(super) unsafe fn queue_packed(
    queue: Queue<'_>,
    packed: &Packed<'_>,
    side: Side,
    place: Place<'_>,
    buffer: Place<'_>,
    range: Range<usize>,
) -> Result<()> {
    let (dst, src) = if side == Side::Source { (buffer, place) } else { (place, buffer) };
    // SAFETY: the parts name only bytes of the range, on the side and in the buffer.
    packed.parts(side, range, |at, shape| unsafe {
        queue.copy(dst.advance(at.dst), src.advance(at.src), &shape)
    })
}
