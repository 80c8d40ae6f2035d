//! Allocations, attachments, adopted memory and reserved ranges.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use cudarc::driver::sys::CUmem_advise_enum::*;
use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTALLOC_WRITECOMBINED, CUdevice,
    CUdeviceptr, CUmemAttach_flags,
};
use hal::{
    Advice, Buffer, BufferFlags, Capabilities, Error, HostMemory, Kind, Location, Native, Priority,
    Request, Result,
};

use crate::abi::host_pointer;
use crate::context::Context;
use crate::gpu::Gpu;
use crate::registration::Registration;
use crate::stream::Stream;

/// The driver's name for the CPU, where it takes a device.
const CPU: CUdevice = -1;

/// Where a buffer's bytes are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MemoryType {
    Device,
    Managed,
    /// Page-locked for every device. Kernels may see it at another address than the CPU, or not.
    Pinned {
        on_device: Option<CUdeviceptr>,
    },
}

/// How a buffer was made, which decides how it is freed.
enum Origin {
    Allocated,
    /// Allocated too, on a device that can free it in a stream's order.
    AllocatedForStreamFree,
    Reserved,
    Attached {
        _registration: Registration,
    },
    Adopted,
}

pub(crate) struct CudaBuffer {
    pub(crate) context: Arc<Context>,
    pub(crate) memory: MemoryType,
    /// Its address in the unified address space, which the driver's copies take.
    pub(crate) address: CUdeviceptr,
    size: usize,
    origin: Origin,
}

impl CudaBuffer {
    pub(crate) fn allocate(gpu: &Gpu, request: Request) -> Result<Self> {
        let Request { size, kind, .. } = request;
        let driver = gpu.context.enter()?;
        let mut address = 0;
        // SAFETY: each call writes one address.
        let status = unsafe {
            match kind {
                Kind::Device => driver.cuMemAlloc(&mut address, size),
                Kind::Managed => {
                    let global = CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
                    driver.cuMemAllocManaged(&mut address, size, global)
                }
                _ => {
                    let mut host = ptr::null_mut();
                    let status = driver.cuMemHostAlloc(&mut host, size, host_flags(gpu, request));
                    address = host.expose_provenance() as CUdeviceptr;
                    status
                }
            }
        };
        status.check().map_err(|error| error.with_requested(size))?;
        let origin = if kind == Kind::Device && gpu.properties.frees_in_stream_order {
            Origin::AllocatedForStreamFree
        } else {
            Origin::Allocated
        };
        Self::new(gpu, address, size, kind, origin)
    }

    /// # Safety
    ///
    /// The memory stays mapped until the buffer has been dropped.
    pub(crate) unsafe fn attach(gpu: &Gpu, memory: HostMemory) -> Result<Self> {
        let address = memory.address.as_ptr().expose_provenance() as CUdeviceptr;
        // SAFETY: the buffer owns the registration, so the memory outlives that too.
        let _registration = unsafe { Registration::acquire(&gpu.context, address, memory.size) }?;
        Self::new(gpu, address, memory.size, Kind::Mapped, Origin::Attached { _registration })
    }

    pub(crate) fn adopt(gpu: &Gpu, address: CUdeviceptr, size: usize, kind: Kind) -> Result<Self> {
        Self::new(gpu, address, size, kind, Origin::Adopted)
    }

    pub(crate) fn reserve(gpu: &Gpu, size: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: it writes one address.
        unsafe { gpu.context.enter()?.cuMemAddressReserve(&mut address, size, 0, 0, 0) }
            .check()
            .map_err(|error| error.context(format_args!("cannot reserve {size} addresses")))?;
        Self::new(gpu, address, size, Kind::Device, Origin::Reserved)
    }

    /// Takes ownership of the memory, so that it is freed if this call fails.
    fn new(gpu: &Gpu, address: u64, size: usize, kind: Kind, origin: Origin) -> Result<Self> {
        let memory = match kind {
            Kind::Device => MemoryType::Device,
            Kind::Managed => MemoryType::Managed,
            _ => MemoryType::Pinned { on_device: None },
        };
        let mut buffer = Self { context: Arc::clone(&gpu.context), memory, address, size, origin };
        if let MemoryType::Pinned { on_device } = &mut buffer.memory
            && gpu.properties.info.has(Capabilities::MAPPED)
        {
            let (driver, host) = (gpu.context.enter()?, host_pointer(address));
            // SAFETY: it looks the host address up, and writes one address.
            unsafe { driver.cuMemHostGetDevicePointer(on_device.insert(0), host, 0) }.check()?;
        }
        Ok(buffer)
    }

    /// The address at which the kernels of its own device see the buffer.
    pub(crate) fn device_address(&self) -> Option<CUdeviceptr> {
        match self.memory {
            MemoryType::Device | MemoryType::Managed => Some(self.address),
            MemoryType::Pinned { on_device } => on_device,
        }
    }

    /// Whether another library allocated it.
    pub(crate) fn is_adopted(&self) -> bool {
        matches!(self.origin, Origin::Adopted)
    }

    /// # Safety
    ///
    /// The buffer allocated its memory, which is idle and not used again.
    unsafe fn free(&self) {
        let Self { ref context, address, memory, .. } = *self;
        // SAFETY: the caller's terms, and only one of the calls frees it.
        unsafe {
            if matches!(self.origin, Origin::Allocated) || free_on_stream(context, address).is_err()
            {
                context.clean_up(|driver| match memory {
                    MemoryType::Pinned { .. } => driver.cuMemFreeHost(host_pointer(address)),
                    MemoryType::Device | MemoryType::Managed => driver.cuMemFree(address),
                });
            }
        }
    }

    /// The addresses of `range`, which must be part of a reserved range.
    fn reserved_part(&self, range: Range<usize>) -> Result<(CUdeviceptr, usize)> {
        match self.origin {
            Origin::Reserved => Ok((self.address + range.start as u64, range.len())),
            _ => Err(Error::unsupported("this buffer is not a reserved range")),
        }
    }
}

// SAFETY: the driver, or the caller of `attach` or `adopt`, vouches for the size and the addresses.
unsafe impl Buffer for CudaBuffer {
    fn size(&self) -> usize {
        self.size
    }

    fn flags(&self) -> BufferFlags {
        match self.origin {
            Origin::Adopted => BufferFlags::QUICK_FREE,
            Origin::Allocated | Origin::Attached { .. } => BufferFlags::STALLING_FREE,
            Origin::AllocatedForStreamFree | Origin::Reserved => BufferFlags::empty(),
        }
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        match self.memory {
            MemoryType::Device => None,
            _ => NonNull::new(host_pointer(self.address).cast()),
        }
    }

    fn native(&self) -> Option<Native> {
        self.device_address().map(Native::Address)
    }

    unsafe fn advise(&self, range: Range<usize>, advice: Advice) -> Result<()> {
        if self.memory != MemoryType::Managed {
            return Err(Error::unsupported("only managed memory takes advice"));
        }
        let gpu = self.context.device;
        let steps: &[_] = match advice {
            Advice::ReadMostly => &[(CU_MEM_ADVISE_SET_READ_MOSTLY, gpu)],
            Advice::Prefer(at) => &[(CU_MEM_ADVISE_SET_PREFERRED_LOCATION, device_at(at, gpu)?)],
            Advice::AccessedBy(by) => &[(CU_MEM_ADVISE_SET_ACCESSED_BY, device_at(by, gpu)?)],
            Advice::Normal => &[
                (CU_MEM_ADVISE_UNSET_READ_MOSTLY, gpu),
                (CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, gpu),
                (CU_MEM_ADVISE_UNSET_ACCESSED_BY, gpu),
                (CU_MEM_ADVISE_UNSET_ACCESSED_BY, CPU),
            ],
            _ => return Err(Error::unsupported(format!("CUDA does not take {advice:?}"))),
        };
        let (driver, address) = (self.context.enter()?, self.address + range.start as u64);
        steps.iter().try_for_each(|&(advice, device)| {
            // SAFETY: the range is within this managed buffer.
            unsafe { driver.cuMemAdvise(address, range.len(), advice, device) }.check()
        })
    }

    unsafe fn commit(&self, range: Range<usize>) -> Result<()> {
        let (address, size) = self.reserved_part(range)?;
        let Context { mappings, device, .. } = &*self.context;
        // SAFETY: the caller says that the part is aligned, within this range and uncommitted.
        let mapped = self
            .context
            .enter()
            .and_then(|driver| unsafe { mappings.map(&driver, *device, address, size) });
        mapped.map_err(|error| {
            let attempt = format!("cannot commit {size} bytes of device memory");
            error.with_requested(size).context(attempt)
        })
    }

    unsafe fn decommit(&self, range: Range<usize>) -> Result<()> {
        let (address, size) = self.reserved_part(range)?;
        let driver = self.context.enter()?;
        // SAFETY: the caller says that the part is one whole mapping, and idle.
        unsafe { self.context.mappings.unmap(&driver, address, size) }.check()
    }
}

impl Drop for CudaBuffer {
    fn drop(&mut self) {
        let Self { ref context, address, size, .. } = *self;
        match self.origin {
            // SAFETY: this buffer allocated the memory, and its work has ended.
            Origin::Allocated | Origin::AllocatedForStreamFree => unsafe { self.free() },
            // SAFETY: this buffer reserved the range and made every mapping in it; all are idle.
            Origin::Reserved => context.clean_up(|driver| unsafe {
                for (address, size) in context.mappings.take_within(address, size) {
                    context.mappings.unmap(driver, address, size).log();
                }
                driver.cuMemAddressFree(address, size)
            }),
            Origin::Attached { .. } | Origin::Adopted => {}
        }
    }
}

/// Frees on a stream of its own, whose drop waits for that alone. `cuMemFree` would wait for every
/// kernel, and hold up other threads' calls meanwhile.
///
/// # Safety
///
/// `address` is an idle allocation of `context`, which is freed unless this fails.
unsafe fn free_on_stream(context: &Arc<Context>, address: CUdeviceptr) -> Result<()> {
    Stream::create(context, Priority::Normal)?.submit(|stream| {
        // SAFETY: the caller's terms.
        unsafe { stream.driver.cuMemFreeAsync(address, stream.handle) }.check()
    })
}

/// The `CUdevice` that stands for `location` in advice and prefetches on `gpu`.
pub(crate) fn device_at(location: Location, gpu: CUdevice) -> Result<CUdevice> {
    match location {
        Location::Host => Ok(CPU),
        Location::Device => Ok(gpu),
        _ => Err(Error::unsupported(format!("CUDA cannot place pages at {location:?}"))),
    }
}

fn host_flags(gpu: &Gpu, request: Request) -> u32 {
    let mut flags = CU_MEMHOSTALLOC_PORTABLE;
    if gpu.properties.info.has(Capabilities::MAPPED) {
        flags |= CU_MEMHOSTALLOC_DEVICEMAP;
    }
    if request.write_combined {
        flags |= CU_MEMHOSTALLOC_WRITECOMBINED;
    }
    flags
}
