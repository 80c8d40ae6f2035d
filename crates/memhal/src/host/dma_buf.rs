//! Host memory that cameras, codecs and displays share by descriptor.

#[cfg(unix)]
use std::ops::RangeBounds;
#[cfg(unix)]
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use bytemuck::Pod;
use hal::{Buffer, BufferFlags, Result};
use hal_pages::DmaBuf;

use super::{host, raw_buffer, wrap};
#[cfg(unix)]
use crate::api::Refused;
use crate::api::{Device, Mem};
use crate::driver::RawBuffer;
#[cfg(unix)]
use crate::driver::SystemHandle;
use crate::storage::layout_of;

/// Allocates `len` zeroed elements as a dma-buf, from a heap in `/dev/dma_heap` such as `system`.
///
/// ```no_run
/// # #[cfg(unix)] {
/// # fn capture_into(_: std::os::fd::BorrowedFd<'_>) {}
/// let mut frame = memhal::host::dma_heap::<u8>("system", 3_110_400)?;
/// frame.release_external()?; // waits for all work on it
/// // SAFETY: the camera writes only until `capture_into` returns.
/// capture_into(unsafe { frame.dma_buf_fd()? });
/// frame.acquire_external()?;
/// let brightest = frame.read()?.iter().max();
/// # }
/// # Ok::<(), memhal::Error>(())
/// ```
///
/// # Errors
///
/// [`Unsupported`](crate::ErrorKind::Unsupported) if the system has no such heap, or denies it.
/// [`TooLarge`](crate::ErrorKind::TooLarge) or [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the heap
/// has no room.
pub fn dma_heap<T: Pod>(heap: &str, len: usize) -> Result<Mem<T>> {
    allocate(len, |size| DmaBuf::from_heap(heap, size))
}

/// Allocates `len` zeroed elements as a dma-buf of ordinary pages, through `/dev/udmabuf`.
///
/// # Errors
///
/// [`Unsupported`](crate::ErrorKind::Unsupported) if the system has no `/dev/udmabuf`, or denies it. It
/// also fails above the kernel's limit on the size, which is 64 MiB by default.
pub fn udmabuf<T: Pod>(len: usize) -> Result<Mem<T>> {
    allocate(len, DmaBuf::udmabuf)
}

/// Takes over all the bytes of a dma-buf, with no copy. The descriptor is closed after the last work
/// on them, and is given back on failure.
///
/// A descriptor that is open only for reading gives read-only memory. That can be read, attached,
/// released and acquired, and every write to it is an error. A dma-buf that the CPU cannot map can still be
/// attached to a device, and used on its streams.
///
/// # Errors
///
/// If the descriptor is not a dma-buf.
///
/// # Safety
///
/// Whatever else has the dma-buf uses it only while it is [released](Mem::release_external), or after the
/// work on it has ended and the `Mem` has gone.
#[cfg(unix)]
pub unsafe fn adopt_dma_buf(descriptor: OwnedFd) -> Result<Mem<u8>, Refused<OwnedFd>> {
    // SAFETY: the terms are the caller's.
    match unsafe { adopt(descriptor, ..) } {
        Ok((host, buffer, range)) => Ok(wrap(&host, buffer, range.len())),
        Err((error, descriptor)) => Err(Refused::new(error, descriptor)),
    }
}

/// As [`adopt_dma_buf`], for a `range` of the bytes, and with an `owner` that is dropped after the last work on them.
///
/// The owner is what keeps the producer from reusing the buffer, such as a `GstBuffer` or an `AVFrame`. It is dropped
/// on a thread of memhal's, and [`Device::trim`] of the host waits for that.
///
/// # Errors
///
/// As for [`adopt_dma_buf`], and [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the range is out of bounds. The
/// descriptor and the owner are given back.
///
/// # Safety
///
/// As for [`adopt_dma_buf`].
#[cfg(unix)]
pub unsafe fn adopt_dma_buf_range<O: Send + 'static>(
    descriptor: OwnedFd,
    range: impl RangeBounds<usize>,
    owner: O,
) -> Result<Mem<u8>, Refused<(OwnedFd, O)>> {
    // SAFETY: the terms are the caller's.
    match unsafe { adopt(descriptor, range) } {
        Ok((host, buffer, range)) => {
            let mut mem = wrap(&host, buffer.with_owner(owner), range.end);
            mem.region.narrow(range);
            Ok(mem)
        }
        Err((error, descriptor)) => Err(Refused::new(error, (descriptor, owner))),
    }
}

/// # Safety
///
/// As for [`adopt_dma_buf`].
#[cfg(unix)]
unsafe fn adopt(
    descriptor: OwnedFd,
    range: impl RangeBounds<usize>,
) -> Result<(Device, RawBuffer, std::ops::Range<usize>), (hal::Error, OwnedFd)> {
    let number = descriptor.as_raw_fd();
    let checked = host().and_then(|host| {
        Ok((host, crate::storage::checked_range(range, DmaBuf::size_of(&descriptor)?)?))
    });
    let adopted = match checked {
        // SAFETY: the caller keeps others away whenever memhal may use it.
        Ok((host, range)) => unsafe { DmaBuf::adopt(descriptor) }.map(|buffer| {
            let buffer = raw_dma_buf(&host, buffer);
            (host, buffer, range)
        }),
        Err(error) => Err((error, descriptor)),
    };
    adopted.map_err(|(error, descriptor)| {
        (error.context(format_args!("cannot adopt descriptor {number}")), descriptor)
    })
}

fn allocate<T: Pod>(len: usize, source: impl FnOnce(usize) -> Result<DmaBuf>) -> Result<Mem<T>> {
    let (host, size) = (host()?, layout_of::<T>(len)?.size());
    let buffer = source(size).map_err(|error| {
        error.context(format_args!("cannot allocate a dma-buf of {size} bytes"))
    })?;
    let is_zeroed = buffer.flags().contains(BufferFlags::ZEROED);
    let mut bytes = wrap::<u8>(&host, raw_dma_buf(&host, buffer), size);
    if !is_zeroed {
        bytes.fill(0)?;
    }
    Ok(bytes.cast()?)
}

fn raw_dma_buf(host: &Device, buffer: DmaBuf) -> RawBuffer {
    #[cfg(unix)]
    let handle = SystemHandle::DmaBuf(buffer.descriptor().as_raw_fd());
    let buffer = raw_buffer(host, buffer);
    #[cfg(unix)]
    let buffer = buffer.with_system_handle(handle);
    buffer
}

#[cfg(unix)]
impl<T: Pod> Mem<T> {
    /// The descriptor of memory from [`dma_heap`], [`udmabuf`] or [`adopt_dma_buf`], to hand to an
    /// outside device or another process.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the memory is not a dma-buf.
    ///
    /// # Safety
    ///
    /// Whatever gets the descriptor, or a duplicate, uses the memory only while it is
    /// [released](Self::release_external), or after the work on it has ended and the `Mem` has gone.
    pub unsafe fn dma_buf_fd(&self) -> Result<BorrowedFd<'_>> {
        self.device().raw().check()?;
        self.buffer_as().map(DmaBuf::descriptor).ok_or_else(|| {
            let reason =
                "cannot share memory that is not a dma-buf; allocate it with host::dma_heap";
            hal::Error::invalid(reason)
        })
    }
}
