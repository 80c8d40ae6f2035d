//! A device.

use std::any::Any;
use std::ffi::{c_int, c_void};
#[cfg(unix)]
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use crate::{Access, Buffer, DeviceInfo, Error, Kind, Memcpy, Native, Place, QueueOptions, Result};

/// What to allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// Bytes: from 1 to the device's [`max_allocation`](DeviceInfo::max_allocation).
    pub size: usize,
    /// A kind that the device supports. Only the host device is asked for [`Kind::Host`].
    pub kind: Kind,
    /// Whether pinned or mapped memory is to be write-combined.
    pub write_combined: bool,
    /// Whether device or host memory is to be [shareable](crate::BufferFlags::SHAREABLE). Only a device
    /// with [`EXPORT_MEMORY`](crate::Capabilities::EXPORT_MEMORY) is asked for that.
    pub shareable: bool,
}

impl Request {
    /// `size` bytes of `kind`, cached as usual.
    pub fn new(size: usize, kind: Kind) -> Self {
        Self { size, kind, write_combined: false, shareable: false }
    }
}

/// Host memory to attach to a device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HostMemory {
    /// Its first byte. It dangles for a [`hardware_buffer`](Self::hardware_buffer), and for a dma-buf that the CPU
    /// cannot map, which only a device with [`ATTACH_UNMAPPED_DMA_BUF`](crate::Capabilities::ATTACH_UNMAPPED_DMA_BUF) is given.
    pub address: NonNull<u8>,
    /// Its length, with any padding up to a page boundary that its owner holds too.
    pub size: usize,
    /// The descriptor of the dma-buf that is mapped there, if one is. It stays its owner's.
    pub dma_buf: Option<c_int>,
    /// The most that its pages allow. Apart from a dma-buf or a hardware buffer, memory that can only be read is given only
    /// to a device with [`ATTACH_READ_ONLY`](crate::Capabilities::ATTACH_READ_ONLY).
    pub access: Access,
    /// The `AHardwareBuffer` that it is, if it is one. It stays its owner's, and is given only to a device with
    /// [`ATTACH_HARDWARE_BUFFER`](crate::Capabilities::ATTACH_HARDWARE_BUFFER).
    pub hardware_buffer: Option<NonNull<c_void>>,
}

impl HostMemory {
    /// `size` bytes of ordinary memory at `address`.
    pub fn new(address: NonNull<u8>, size: usize) -> Self {
        Self { address, size, dma_buf: None, access: Access::Write, hardware_buffer: None }
    }
}

/// Memory that a buffer has [exported](Buffer::export), perhaps in another process.
#[cfg(unix)]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExportedMemory<'a> {
    /// It stays its owner's. It came from outside, so it may be any sort of file.
    pub descriptor: BorrowedFd<'a>,
    /// The size that the exporting buffer is said to have.
    pub size: usize,
    /// [`Kind::Device`], or for the host device [`Kind::Host`] too.
    pub kind: Kind,
    /// What it was exported for.
    pub access: Access,
}

#[cfg(unix)]
impl<'a> ExportedMemory<'a> {
    /// The `size` bytes of `kind` behind `descriptor`.
    pub fn new(descriptor: BorrowedFd<'a>, size: usize, kind: Kind, access: Access) -> Self {
        Self { descriptor, size, kind, access }
    }
}

/// Whether a device's queues can copy between two places, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Support {
    /// They cannot, and must not be asked to.
    No,
    /// They can, in order, but the call may block until the queue has got that far.
    Blocking,
    /// They can, and the call returns at once.
    Queued,
}

/// A device: it makes buffers and queues.
///
/// # Safety
///
/// [`info`](Self::info) is true, and what the methods return keeps the terms of its own trait.
#[doc(alias = "device", alias = "context")]
pub unsafe trait Allocator: Any + Send + Sync {
    /// What the device is, and what it can do.
    fn info(&self) -> &DeviceInfo;

    /// Allocates memory, of any contents. It waits for no queue if the driver lets it choose.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if freeing memory may help,
    /// [`TooLarge`](crate::ErrorKind::TooLarge) if the size can never fit, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for a kind that the device lacks.
    fn allocate(&self, request: Request) -> Result<Box<dyn Buffer>>;

    /// Makes a queue that is ordered against no other.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the driver has no queue left to give.
    fn create_queue(&self) -> Result<Box<dyn Memcpy>>;

    /// Makes a queue as [`create_queue`](Self::create_queue) does, with `options`.
    ///
    /// [`copy_support`](Self::copy_support) holds for this queue too, whatever the options. A backend
    /// that has copy kernels must implement this, so that a caller can turn them off.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if no option makes a difference on this device. The
    /// caller then uses `create_queue`, whose errors this shares.
    fn create_queue_with(&self, _options: QueueOptions) -> Result<Box<dyn Memcpy>> {
        Err(Error::unsupported("this device's queues have no options"))
    }

    /// Whether this device's queues can copy from `src` to `dst`. It calls no driver.
    ///
    /// The places may be of any device and any backend. It must not be [`Support::No`] between one
    /// of this device's [`Kind::Device`] buffers and another, a pinned one, or [`Place::Host`].
    /// Only the choice between blocking and queued may depend on the offsets.
    fn copy_support(&self, dst: Place<'_>, src: Place<'_>) -> Support;

    /// Whether its queues may be given a [`Place::Host`] that the caller has only borrowed.
    ///
    /// Answer true only if such a copy never touches that memory after the next
    /// [`Memcpy::synchronize`] has returned, even when both calls fail. A copy that the driver makes
    /// synchronously is such a one. Otherwise memhal stages slices through memory of its own, which it
    /// can leak if the driver never confirms that the copy has ended.
    fn accepts_borrowed_memory(&self) -> bool {
        false
    }

    /// The driver's estimate of the free bytes of device memory.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the driver gives no such figure.
    fn available_memory(&self) -> Result<usize> {
        Err(Error::unsupported("this driver does not report free memory"))
    }

    /// The driver's context, such as a `CUcontext` or a `cl_context`. Null if there is none.
    fn native(&self) -> *mut c_void {
        std::ptr::null_mut()
    }

    /// Makes host memory usable by this device in place: pins, registers or imports it. It never
    /// copies. The same memory may be attached to several devices.
    ///
    /// Required by [`ATTACH_HOST`](crate::Capabilities::ATTACH_HOST) and
    /// [`ATTACH_DMA_BUF`](crate::Capabilities::ATTACH_DMA_BUF), for memory in whole pages.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device cannot use this memory in place,
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if it overlaps memory that is pinned already,
    /// and [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if no more can be pinned.
    ///
    /// # Safety
    ///
    /// The memory stays mapped, and its descriptor or hardware buffer alive, until the buffer has been dropped. It is
    /// readable, and writable unless its [`access`](HostMemory::access) says otherwise.
    unsafe fn attach(&self, _memory: HostMemory) -> Result<Box<dyn Buffer>> {
        Err(Error::unsupported("this device cannot use host memory in place"))
    }

    /// Wraps `size` bytes of `kind` that another library allocated. Dropping it frees nothing.
    ///
    /// Required by [`FOREIGN_MEMORY`](crate::Capabilities::FOREIGN_MEMORY), for [`Kind::Device`].
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device adopts no memory of this kind, and
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `memory` is not what this driver names a
    /// buffer by.
    ///
    /// # Safety
    ///
    /// They are memory of that kind in this device's context, and outlive the buffer.
    unsafe fn adopt(&self, _memory: Native, _size: usize, _kind: Kind) -> Result<Box<dyn Buffer>> {
        Err(Error::unsupported("this device cannot adopt foreign memory"))
    }

    /// Maps memory that was exported on a device with the same [UUID](DeviceInfo::uuid). The buffer keeps
    /// it alive without the descriptor, and is [read-only](crate::BufferFlags::READ_ONLY) for [`Access::Read`].
    ///
    /// Required by [`IMPORT_MEMORY`](crate::Capabilities::IMPORT_MEMORY).
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the descriptor is not such memory, or has
    /// another size. Memory that the CPU reaches is also refused if others could shrink it, or could write
    /// it though it is only to be read.
    #[cfg(unix)]
    fn import(&self, _memory: ExportedMemory<'_>) -> Result<Box<dyn Buffer>> {
        Err(Error::unsupported("this device cannot import memory"))
    }

    /// Wraps an in-order queue that another library made. Dropping it destroys nothing.
    ///
    /// Required by [`FOREIGN_STREAMS`](crate::Capabilities::FOREIGN_STREAMS).
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device wraps no foreign queues. A backend may
    /// also refuse a queue that it finds to be out of order or of another context.
    ///
    /// # Safety
    ///
    /// `queue` belongs to this device's context, and outlives the wrapper.
    unsafe fn adopt_queue(&self, _queue: *mut c_void) -> Result<Box<dyn Memcpy>> {
        Err(Error::unsupported("this device cannot wrap foreign streams"))
    }

    /// Reserves addresses for [`Kind::Device`] memory, with nothing [committed](Buffer::commit).
    /// `size` is a multiple of the granularity. Dropping the range decommits all of it.
    ///
    /// Required by [`VIRTUAL_MEMORY`](crate::Capabilities::VIRTUAL_MEMORY).
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no virtual memory, and
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if it has too few addresses left.
    fn reserve(&self, _size: usize) -> Result<Box<dyn Buffer>> {
        Err(Error::unsupported("this device has no virtual memory"))
    }

    /// Lets this device's queues copy to and from `peer`'s device memory, from now on. Asking again,
    /// or after another library did, succeeds. `peer` may be of any backend.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if this device cannot reach that memory. The caller
    /// then stages its copies through the host.
    fn enable_peer(&self, _peer: &dyn Allocator) -> Result<()> {
        Err(Error::unsupported("this device has no peers"))
    }
}

impl dyn Allocator {
    /// The backend's own type, or `None` for a device of another backend.
    pub fn downcast_ref<T: Allocator>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}
