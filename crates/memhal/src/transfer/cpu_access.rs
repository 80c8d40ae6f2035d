//! Handing memory to the CPU, and taking it back for a device.

use std::ptr::NonNull;

use hal::{Access, Error, Result};

use super::{Target, acquire};
use crate::storage::{Allocation, Region, Sharing, Span};

/// Borrows `span` for the CPU, after waiting for conflicting work.
#[inline]
pub(crate) fn borrow<T>(span: Span<'_>, access: Access) -> Result<NonNull<[T]>> {
    if span.kind().is_cpu_visible()
        && span.allocation().is_some_and(|it| it.sharing == Sharing::WithProcess)
    {
        return Err(Error::invalid(
            "another process could write this slot; copy from it and to it, or vouch for that process with Slot::read",
        ));
    }
    borrow_trusting(span, access)
}

/// As [`borrow`], also for memory that another process could write.
#[inline]
pub(crate) fn borrow_trusting<T>(span: Span<'_>, access: Access) -> Result<NonNull<[T]>> {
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
    if let Some(region) = span.region().filter(|region| region.allocation().has_attachments()) {
        end_device_access(region, access)?;
    }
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
    match span.allocation() {
        Some(allocation) if allocation.may_change_hands() => hand_to_devices(allocation, access),
        _ => Ok(()),
    }
}

fn hand_to_devices(allocation: &Allocation, access: Access) -> Result<()> {
    allocation.buffers().try_for_each(|buffer| {
        // SAFETY: a buffer that needs mapping is never split, so the span's borrow excludes conflicting ones.
        unsafe { buffer.end_cpu_access(access) }?;
        buffer.begin_device_access(access)
    })
}

/// Takes `region` back from the devices whose hold on it conflicts with `access`. A device gives it up as
/// a whole, so this waits for its readers too.
pub(crate) fn end_device_access(region: &Region, access: Access) -> Result<()> {
    for buffer in region.allocation().buffers() {
        if buffer.device_access_conflicts_with(access) {
            region.tracker.hazards(Access::Write).fences().try_for_each(|fence| fence.wait())?;
            // SAFETY: its work has ended, and a reader starts none while the device holds what it wrote.
            unsafe { buffer.end_device_access(access) }?;
        }
    }
    Ok(())
}
