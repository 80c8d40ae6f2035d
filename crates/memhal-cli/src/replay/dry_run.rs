//! A device that has the host's rules and no memory, so that this machine's RAM decides nothing.

use std::ops::Range;
use std::ptr::NonNull;

use memhal::hal::{Allocator, Buffer, BufferFlags, Memcpy, Place, Request, Support};
use memhal::{Capabilities, Device, DeviceClass, DeviceInfo, Error, Native, Result};

/// Opens it like `host`, with virtual memory or with slabs only.
pub(super) fn open(host: &DeviceInfo, has_virtual_memory: bool) -> Result<Device> {
    let mut info = DeviceInfo::new(&host.id, "no memory", DeviceClass::Discrete);
    info.capabilities.set(Capabilities::VIRTUAL_MEMORY, has_virtual_memory);
    info.total_memory = Some(usize::MAX / 4);
    info.alignment = host.alignment;
    info.granularity = host.granularity;
    Device::from_backend(Box::new(DryRun(info)))
}

struct DryRun(DeviceInfo);

// SAFETY: it makes no queue, and its buffers have no address, so nothing can reach their bytes.
unsafe impl Allocator for DryRun {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn allocate(&self, request: Request) -> Result<Box<dyn Buffer>> {
        self.reserve(request.size)
    }

    fn reserve(&self, size: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(Unbacked { size }))
    }

    fn create_queue(&self) -> Result<Box<dyn Memcpy>> {
        Err(Error::unsupported("a dry run moves no bytes"))
    }

    fn copy_support(&self, _: Place<'_>, _: Place<'_>) -> Support {
        Support::No
    }
}

struct Unbacked {
    size: usize,
}

// SAFETY: as above.
unsafe impl Buffer for Unbacked {
    fn size(&self) -> usize {
        self.size
    }

    fn flags(&self) -> BufferFlags {
        BufferFlags::QUICK_FREE
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        None
    }

    fn native(&self) -> Option<Native> {
        None
    }

    unsafe fn commit(&self, _: Range<usize>) -> Result<()> {
        Ok(())
    }

    unsafe fn decommit(&self, _: Range<usize>) -> Result<()> {
        Ok(())
    }
}
