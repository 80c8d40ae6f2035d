//! Handing memory to the CPU, and taking it back for a device.

use std::ptr::NonNull;

use hal::{Access, Error, Result};

use super::{Target, acquire};
use crate::storage::Span;

/// Borrows `span` for the CPU, after waiting for conflicting work.
#[inline]
pub(crate) fn borrow<T>(span: Span<'_>, access: Access) -> Result<NonNull<[T]>> {
    span.check(access)?;
    if !span.kind().is_cpu_visible() {
        let reason = "the CPU cannot borrow device memory; copy it with to_vec, or allocate with Kind::Mapped";
        return Err(Error::invalid(reason));
    }
    if span.size() == 0 {
        return Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));
    }
    acquire(Target::Caller, span, access.into())?;
    if let (Access::Write, Some(region)) = (access, span.tracked()) {
        region.tracker.clear();
    }
    // SAFETY: it was just acquired.
    let address = unsafe { begin_cpu_access(span, access)? }.cast::<T>();
    if !address.is_aligned() {
        let align = align_of::<T>();
        return Err(Error::unsupported(format!(
            "the driver did not map it at a multiple of {align}"
        )));
    }
    Ok(NonNull::slice_from_raw_parts(address, span.len::<T>()))
}

/// The address of `span`, for the CPU to use.
///
/// # Safety
///
/// It has been acquired for `access`, or the caller orders the work on it.
#[inline]
pub(super) unsafe fn begin_cpu_access(span: Span<'_>, access: Access) -> Result<NonNull<u8>> {
    match span.buffer() {
        // SAFETY: the work has ended, the span's borrow excludes conflicting ones, and its offset is
        // within the buffer.
        Some(buffer) => unsafe { Ok(buffer.begin_cpu_access(access)?.add(span.offset())) },
        None => Ok(span.slice_address().unwrap_or(NonNull::dangling())),
    }
}

/// Takes `span` back from the CPU, for a device to use.
#[inline]
pub(crate) fn end_cpu_access(span: Span<'_>, access: Access) -> Result<()> {
    // SAFETY: a buffer that needs mapping is never split, so the span's borrow excludes conflicting ones.
    span.buffer().map_or(Ok(()), |buffer| unsafe { buffer.end_cpu_access(access) })
}
