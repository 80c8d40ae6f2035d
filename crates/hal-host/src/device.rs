//! The host as a device.

use hal::{
    Access, Allocator, Buffer, Capabilities, DeviceClass, DeviceInfo, Error, HostMemory, Kind,
    Memcpy, Native, Place, Request, Result, Support,
};
use hal_pages::{Pages, ReservedRange};

use crate::buffer::{ALIGNMENT, HostBuffer};
use crate::memcpy::{Queue, cpu_address};
#[cfg(any(target_os = "linux", target_os = "android"))]
use crate::shared::SharedBuffer;

/// Describes the host device and its capabilities, without opening it.
pub fn info() -> DeviceInfo {
    let name = format!("{} host memory", std::env::consts::ARCH);
    let mut info = DeviceInfo::new("host", name, DeviceClass::Host);
    info.driver = std::env::consts::OS.to_owned();
    info.capabilities = Capabilities::MAPPED
        | Capabilities::MANAGED
        | Capabilities::WRITE_COMBINING
        | Capabilities::ATTACH_HOST
        | Capabilities::ATTACH_READ_ONLY
        | Capabilities::POINTERS
        | Capabilities::FOREIGN_MEMORY
        | Capabilities::SHARES_HOST_MEMORY
        | Capabilities::TIMED_EVENTS
        | Capabilities::HOST_FUNCTIONS;
    info.capabilities.set(Capabilities::VIRTUAL_MEMORY, ReservedRange::IS_SUPPORTED);
    let can_share = cfg!(any(target_os = "linux", target_os = "android"));
    info.capabilities.set(Capabilities::EXPORT_MEMORY | Capabilities::IMPORT_MEMORY, can_share);
    info.total_memory = hal_pages::total_memory();
    info.max_allocation = hal_pages::max_allocation();
    info.alignment = ALIGNMENT;
    info.granularity = ReservedRange::GRANULARITY;
    info
}

/// Opens the host as a device. It starts no thread until a queue is given work.
///
/// ```
/// use hal::{Kind, Request};
///
/// let buffer = hal_host::open().allocate(Request::new(100, Kind::Pinned))?;
/// assert!(buffer.size() >= 100);
/// # Ok::<(), hal::Error>(())
/// ```
pub fn open() -> Box<dyn Allocator> {
    Box::new(Host { info: info() })
}

struct Host {
    info: DeviceInfo,
}

// SAFETY: each capability in `info` has its method below, or in `Queue`.
unsafe impl Allocator for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, request: Request) -> Result<Box<dyn Buffer>> {
        Ok(match request.kind {
            #[cfg(any(target_os = "linux", target_os = "android"))]
            kind if request.shareable => Box::new(SharedBuffer::allocate(request.size, kind)?),
            // Attaching, locking and protecting act on whole pages, so this memory shares no page.
            Kind::Host => Box::new(Pages::with_size(request.size)?),
            kind => Box::new(HostBuffer::allocate(request.size, kind)?),
        })
    }

    fn create_queue(&self) -> Result<Box<dyn Memcpy>> {
        Ok(Box::new(Queue::default()))
    }

    fn copy_support(&self, dst: Place<'_>, src: Place<'_>) -> Support {
        if cpu_address(dst).is_some() && cpu_address(src).is_some() {
            Support::Queued
        } else {
            Support::No
        }
    }

    /// `synchronize` cannot fail, and returns only when every job has run.
    fn accepts_borrowed_memory(&self) -> bool {
        true
    }

    fn available_memory(&self) -> Result<usize> {
        hal_pages::available_memory()
            .ok_or_else(|| Error::unsupported("this system does not report free memory"))
    }

    unsafe fn attach(&self, memory: HostMemory) -> Result<Box<dyn Buffer>> {
        if memory.dma_buf.is_some() {
            return Err(Error::unsupported(
                "the host device attaches no dma-buf; borrow it with read or write instead",
            ));
        }
        let address = memory.address.as_ptr().expose_provenance();
        // SAFETY: the caller keeps the memory mapped until the buffer is dropped.
        Ok(Box::new(unsafe {
            HostBuffer::borrow(address, memory.size, Kind::Mapped, memory.access)
        }))
    }

    unsafe fn adopt(&self, memory: Native, size: usize, kind: Kind) -> Result<Box<dyn Buffer>> {
        let address = match memory {
            Native::Address(address) => usize::try_from(address).unwrap_or(0),
            _ => 0,
        };
        if address == 0 {
            return Err(Error::invalid(format!("{memory:?} is not an address in host memory")));
        }
        // SAFETY: the caller promises that the memory outlives the buffer.
        Ok(Box::new(unsafe { HostBuffer::borrow(address, size, kind, Access::Write) }))
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    fn import(&self, memory: hal::ExportedMemory<'_>) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(SharedBuffer::import(memory)?))
    }

    fn reserve(&self, size: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(ReservedRange::new(size)?))
    }
}
