//! Memory that Linux drivers share by descriptor.

#[cfg(unix)]
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Mutex;

use hal::{Access, Buffer, BufferFlags, Error, ErrorKind, Native, Result};

use crate::os::{self, Descriptor, Mapping, page_size};
use crate::sync::lock;
use crate::system::{available_memory, out_of_memory, round_up};

/// A dma-buf, mapped for the CPU at a fixed address if its exporter allows that.
///
/// The CPU uses it between [`begin_cpu_access`](Buffer::begin_cpu_access) and
/// [`end_cpu_access`](Buffer::end_cpu_access), which issue `DMA_BUF_IOCTL_SYNC` to keep its caches in
/// step with the devices that share the buffer. Dropping it ends an access that is still open.
#[derive(Debug)]
pub struct DmaBuf {
    /// Or why the CPU cannot map it.
    mapping: Result<Mapping>,
    size: usize,
    descriptor: Descriptor,
    flags: BufferFlags,
    open_access: Mutex<Option<Access>>,
}

impl DmaBuf {
    /// Allocates at least `size` bytes from one of the heaps in `/dev/dma_heap`, such as `system`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](hal::ErrorKind::InvalidArgument) if `heap` is not a file name.
    /// [`Unsupported`](hal::ErrorKind::Unsupported) if there is no such heap, or the process may not open it.
    /// [`TooLarge`](hal::ErrorKind::TooLarge) or [`OutOfMemory`](hal::ErrorKind::OutOfMemory) if it has no room.
    pub fn from_heap(heap: &str, size: usize) -> Result<Self> {
        if matches!(heap, "" | "." | "..") || heap.contains(['/', '\0']) {
            return Err(Error::invalid(format!(
                "{heap:?} is not the name of a dma-heap; give a file name in /dev/dma_heap, such as \
                 \"system\""
            )));
        }
        // Vendors add heaps of ordinary RAM, such as `system-uncached` and `system-dma32`. Other
        // heaps draw on memory that was set aside.
        let is_ram = heap.starts_with("system");
        let size = if is_ram { size_in_ram(size)? } else { round_up(size, page_size())? };
        // Only the mainline heap is known to clear its pages.
        let flags = if heap == "system" { BufferFlags::ZEROED } else { BufferFlags::empty() };
        Self::new(os::dma_heap(heap, size)?, flags).map_err(|(error, _)| error)
    }

    /// Allocates at least `size` bytes of ordinary pages, made into a dma-buf by `/dev/udmabuf`.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](hal::ErrorKind::Unsupported) if that device is missing, or the process may not open it.
    /// [`TooLarge`](hal::ErrorKind::TooLarge) beyond the module's size limit.
    /// [`OutOfMemory`](hal::ErrorKind::OutOfMemory) if the host has no room.
    pub fn udmabuf(size: usize) -> Result<Self> {
        Self::new(os::udmabuf(size_in_ram(size)?)?, BufferFlags::ZEROED).map_err(|(error, _)| error)
    }

    /// Takes over a dma-buf. It is [read-only](BufferFlags::READ_ONLY) if the descriptor is.
    ///
    /// # Errors
    ///
    /// The descriptor comes back with the error:
    /// [`InvalidArgument`](hal::ErrorKind::InvalidArgument) if it is no dma-buf or is write-only.
    ///
    /// # Safety
    ///
    /// Nothing else writes it while this buffer is in use, or reads it while this one is written.
    #[cfg(unix)]
    pub unsafe fn adopt(descriptor: OwnedFd) -> Result<Self, (Error, OwnedFd)> {
        Self::new(descriptor, BufferFlags::empty())
    }

    /// Returns the bytes of the dma-buf behind `descriptor`.
    ///
    /// # Errors
    ///
    /// As for [`adopt`](Self::adopt).
    #[cfg(unix)]
    pub fn size_of(descriptor: &OwnedFd) -> Result<usize> {
        Ok(os::describe_dma_buf(descriptor)?.0)
    }

    /// Returns the dma-buf's descriptor, through which others can alias the memory.
    #[cfg(unix)]
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    fn new(descriptor: Descriptor, mut flags: BufferFlags) -> Result<Self, (Error, Descriptor)> {
        let (size, access) = match os::describe_dma_buf(&descriptor) {
            Ok(facts) => facts,
            Err(error) => return Err((error, descriptor)),
        };
        let mapping = match os::map_dma_buf(&descriptor, size, access) {
            Err(error) if error.kind() != ErrorKind::Unsupported => {
                return Err((error, descriptor));
            }
            mapping => mapping,
        };
        flags |= BufferFlags::BRACKETED | BufferFlags::INDIVISIBLE | BufferFlags::QUICK_FREE;
        flags.set(BufferFlags::READ_ONLY, access == Access::Read);
        Ok(Self { mapping, size, descriptor, flags, open_access: Mutex::new(None) })
    }
}

impl Drop for DmaBuf {
    /// Without this, the CPU's writes could stay in its cache when the next device reads the buffer.
    fn drop(&mut self) {
        if let Some(access) = lock(&self.open_access).take()
            && let Err(error) = os::end_access(&self.descriptor, access)
        {
            tracing::warn!(%error, "cannot end the CPU's access to a dropped dma-buf");
        }
    }
}

/// Rounds `size` up to pages, and checks that they are free. A dma-buf gets all its pages at once,
/// and the kernel would kill a process to find them.
fn size_in_ram(size: usize) -> Result<usize> {
    let size = round_up(size, page_size())?;
    match available_memory() {
        Some(available) if size > available => Err(out_of_memory(size)),
        _ => Ok(size),
    }
}

// SAFETY: any mapping covers the whole dma-buf, whose size is fixed, and lives as long as this
// value. Whoever adopts or shares the descriptor answers for its other users.
unsafe impl Buffer for DmaBuf {
    fn size(&self) -> usize {
        self.size
    }

    fn flags(&self) -> BufferFlags {
        self.flags
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        self.mapping.as_ref().ok().map(Mapping::address)
    }

    fn native(&self) -> Option<Native> {
        None
    }

    unsafe fn begin_cpu_access(&self, access: Access) -> Result<NonNull<u8>> {
        if access == Access::Write && self.flags.contains(BufferFlags::READ_ONLY) {
            return Err(Error::invalid("the dma-buf is read-only; export it with O_RDWR"));
        }
        let mapping = self.mapping.as_ref().map_err(Error::clone)?;
        os::begin_access(&self.descriptor, access)?;
        *lock(&self.open_access) = Some(access);
        Ok(mapping.address())
    }

    unsafe fn end_cpu_access(&self, access: Access) -> Result<()> {
        os::end_access(&self.descriptor, access)?;
        *lock(&self.open_access) = None;
        Ok(())
    }

    fn poll_implicit_fences(&self, access: Access) -> Result<bool> {
        os::poll_fences(&self.descriptor, access)
    }

    fn wait_implicit_fences(&self, access: Access) -> Result<()> {
        os::wait_fences(&self.descriptor, access)
    }
}
