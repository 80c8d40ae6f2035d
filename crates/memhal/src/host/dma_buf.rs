//! Host memory that cameras, codecs and displays share by descriptor.

#[cfg(unix)]
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use bytemuck::Pod;
use hal::{Buffer, BufferFlags, Result};
use hal_pages::DmaBuf;

use super::{host, raw_buffer, wrap};
#[cfg(unix)]
use crate::api::Refused;
use crate::api::{Device, Mem};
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
/// released and acquired, and every write to it is an error.
///
/// # Errors
///
/// If the descriptor is not a dma-buf, or cannot be mapped.
///
/// # Safety
///
/// Whatever else has the dma-buf uses it only while it is [released](Mem::release_external), or after the
/// work on it has ended and the `Mem` has gone.
#[cfg(unix)]
pub unsafe fn adopt_dma_buf(descriptor: OwnedFd) -> Result<Mem<u8>, Refused<OwnedFd>> {
    let adopted = match host() {
        // SAFETY: the caller keeps others away whenever memhal may use it.
        Ok(host) => unsafe { DmaBuf::adopt(descriptor) }.map(|buffer| (host, buffer)),
        Err(error) => Err((error, descriptor)),
    };
    let (host, buffer) = adopted.map_err(|(error, descriptor)| {
        let attempt = format!("cannot adopt descriptor {}", descriptor.as_raw_fd());
        Refused::new(error.context(attempt), descriptor)
    })?;
    let size = buffer.size();
    Ok(wrap_dma_buf(&host, buffer, size))
}

fn allocate<T: Pod>(len: usize, source: impl FnOnce(usize) -> Result<DmaBuf>) -> Result<Mem<T>> {
    let (host, size) = (host()?, layout_of::<T>(len)?.size());
    let buffer = source(size).map_err(|error| {
        error.context(format_args!("cannot allocate a dma-buf of {size} bytes"))
    })?;
    let is_zeroed = buffer.flags().contains(BufferFlags::ZEROED);
    let mut bytes = wrap_dma_buf(&host, buffer, size);
    if !is_zeroed {
        bytes.fill(0)?;
    }
    Ok(bytes.cast()?)
}

fn wrap_dma_buf(host: &Device, buffer: DmaBuf, size: usize) -> Mem<u8> {
    #[cfg(unix)]
    let descriptor = buffer.descriptor().as_raw_fd();
    let buffer = raw_buffer(host, buffer);
    #[cfg(unix)]
    let buffer = buffer.with_dma_buf(descriptor);
    wrap(host, buffer, size)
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
