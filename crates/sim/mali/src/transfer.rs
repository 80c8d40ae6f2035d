//! Reads, writes, copies and fills, held to rules that CPU drivers partly skip.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use opencl_sys::*;

use crate::buffer::Buffer;
use crate::command::{Command, IS_LOST, Use, enqueue};
use crate::config::Fault;
use crate::layer::{Result, require, status};
use crate::pages::overlap;

pub(crate) static NON_BLOCKING: AtomicU64 = AtomicU64::new(0);

/// Defines an enqueue function whose `$check` gives the buffers that it uses, and then passes it on.
macro_rules! transfer {
    ($name:ident = $function:ident($($argument:ident: $type:ty),*) $check:block) => {
        pub(crate) unsafe extern "C" fn $name(
            queue: cl_command_queue,
            $($argument: $type,)*
            count: cl_uint,
            after: *const cl_event,
            event: *mut cl_event,
        ) -> cl_int {
            // SAFETY: the arguments are the application's.
            status(|| unsafe {
                let uses = $check;
                let uses = uses.each_ref().map(|(buffer, how)| (buffer, *how));
                Command { queue, count, after, event }.submit(&uses, |command| {
                    match injected_failure(stringify!($function)) {
                        Some(status) => command.fail(status),
                        None => enqueue!(command, $function($($argument),*)),
                    }
                })
            })
        }
    };
}

fn injected_failure(function: &str) -> Option<cl_int> {
    static SPENT: AtomicBool = AtomicBool::new(false);
    if function != "clEnqueueCopyBuffer" || SPENT.swap(true, SeqCst) {
        return None;
    }
    if Fault::LostDevice.is_on() || Fault::Unresponsive.is_on() {
        IS_LOST.store(true, SeqCst);
        return Some(CL_DEVICE_NOT_AVAILABLE);
    }
    Fault::FailedCopy.is_on().then_some(CL_OUT_OF_RESOURCES)
}

fn count_unless(blocking: cl_bool) {
    if blocking == CL_FALSE {
        NON_BLOCKING.fetch_add(1, SeqCst);
    }
}

/// The buffer, if it has some bytes at `offset`.
fn flat(handle: cl_mem, offset: usize, size: usize) -> Result<Buffer> {
    let buffer = Buffer::find(handle)?;
    buffer.locate(offset, size)?;
    Ok(buffer)
}

/// Checks the shape of one side of a rectangular copy, and gives its real pitches.
///
/// # Safety
///
/// `extent` is null or three numbers.
unsafe fn pitches(extent: *const usize, row: usize, slice: usize) -> Result<(usize, usize)> {
    // SAFETY: the terms are the caller's.
    let extent = unsafe { extent.cast::<[usize; 3]>().as_ref() }.ok_or(CL_INVALID_VALUE)?;
    require(!extent.contains(&0), CL_INVALID_VALUE)?;
    let row = if row == 0 { extent[0] } else { row };
    let rows = row.checked_mul(extent[1]).ok_or(CL_INVALID_VALUE)?;
    let slice = if slice == 0 { rows } else { slice };
    require(row >= extent[0] && slice >= rows && slice.is_multiple_of(row), CL_INVALID_VALUE)?;
    Ok((row, slice))
}

transfer!(read = clEnqueueReadBuffer(
    buffer: cl_mem, blocking: cl_bool, offset: usize, size: usize, host: *mut c_void
) {
    count_unless(blocking);
    [(flat(buffer, offset, size)?, Use::Read)]
});

transfer!(write = clEnqueueWriteBuffer(
    buffer: cl_mem, blocking: cl_bool, offset: usize, size: usize, host: *const c_void
) {
    count_unless(blocking);
    [(flat(buffer, offset, size)?, Use::Write)]
});

transfer!(copy = clEnqueueCopyBuffer(
    src: cl_mem, dst: cl_mem, src_offset: usize, dst_offset: usize, size: usize
) {
    let (src, dst) = (Buffer::find(src)?, Buffer::find(dst)?);
    let overlaps = overlap(&src.locate(src_offset, size)?, &dst.locate(dst_offset, size)?);
    require(!(overlaps && Arc::ptr_eq(&src.storage, &dst.storage)), CL_MEM_COPY_OVERLAP)?;
    [(src, Use::Read), (dst, Use::Write)]
});

transfer!(fill = clEnqueueFillBuffer(
    buffer: cl_mem, pattern: *const c_void, unit: usize, offset: usize, size: usize
) {
    let aligned = unit.is_power_of_two() && unit <= 128 && (offset | size).is_multiple_of(unit);
    require(aligned, CL_INVALID_VALUE)?;
    [(flat(buffer, offset, size)?, Use::Write)]
});

transfer!(read_rect = clEnqueueReadBufferRect(
    buffer: cl_mem, blocking: cl_bool, origin: *const usize, host_origin: *const usize,
    extent: *const usize, row: usize, slice: usize, host_row: usize, host_slice: usize,
    host: *mut c_void
) {
    count_unless(blocking);
    pitches(extent, row, slice).and(pitches(extent, host_row, host_slice))?;
    [(Buffer::find(buffer)?, Use::Read)]
});

transfer!(write_rect = clEnqueueWriteBufferRect(
    buffer: cl_mem, blocking: cl_bool, origin: *const usize, host_origin: *const usize,
    extent: *const usize, row: usize, slice: usize, host_row: usize, host_slice: usize,
    host: *const c_void
) {
    count_unless(blocking);
    pitches(extent, row, slice).and(pitches(extent, host_row, host_slice))?;
    [(Buffer::find(buffer)?, Use::Write)]
});

transfer!(copy_rect = clEnqueueCopyBufferRect(
    src: cl_mem, dst: cl_mem, src_origin: *const usize, dst_origin: *const usize,
    extent: *const usize, src_row: usize, src_slice: usize, dst_row: usize, dst_slice: usize
) {
    let equal = pitches(extent, src_row, src_slice)? == pitches(extent, dst_row, dst_slice)?;
    require(src != dst || equal, CL_INVALID_VALUE)?;
    [(Buffer::find(src)?, Use::Read), (Buffer::find(dst)?, Use::Write)]
});
