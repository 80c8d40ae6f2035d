//! An OpenCL device as an `Allocator`.

use std::ffi::c_void;
#[cfg(unix)]
use std::os::fd::BorrowedFd;
use std::sync::Arc;

#[cfg(unix)]
use hal::Capabilities;
use hal::{
    Allocator, Buffer, DeviceInfo, Error, HostMemory, Kind, Memcpy, Native, Place, Request, Result,
    Support,
};

use crate::adopt::adopt;
use crate::buffer::DeviceBuffer;
use crate::context::Context;
use crate::copy::CopyPlan;
#[cfg(unix)]
use crate::external::HandleType;
use crate::memcpy::Queue;
use crate::pinned::PinnedBuffer;

pub(crate) struct Device {
    pub(crate) context: Arc<Context>,
}

impl Device {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self { context }
    }
}

// SAFETY: the description comes from the driver, and buffers and queues keep the context alive.
unsafe impl Allocator for Device {
    fn info(&self) -> &DeviceInfo {
        &self.context.adapter.info
    }

    fn allocate(&self, request: Request) -> Result<Box<dyn Buffer>> {
        let Request { size, kind, write_combined, .. } = request;
        let context = &self.context;
        match kind {
            _ if write_combined => Err(Error::unsupported("OpenCL has no write-combined memory")),
            Kind::Device => DeviceBuffer::plain(context, size).map(boxed),
            Kind::Mapped => DeviceBuffer::mapped(context, size).map(boxed),
            Kind::Pinned => PinnedBuffer::new(context, size).map(boxed),
            _ => Err(Error::unsupported(format!("OpenCL has no {kind} memory; use Kind::Mapped"))),
        }
    }

    fn create_queue(&self) -> Result<Box<dyn Memcpy>> {
        Ok(Box::new(Queue::create(&self.context)?))
    }

    fn copy_support(&self, dst: Place<'_>, src: Place<'_>) -> Support {
        CopyPlan::new(&self.context, dst, src).map_or(Support::No, CopyPlan::support)
    }

    /// The driver gets a [`Place::Host`] only in blocking commands.
    fn accepts_borrowed_memory(&self) -> bool {
        true
    }

    fn native(&self) -> *mut c_void {
        self.context.raw()
    }

    unsafe fn attach(&self, memory: HostMemory) -> Result<Box<dyn Buffer>> {
        // Arm's import comes first, since it needs no hand-over at each use.
        #[cfg(unix)]
        if let Some(descriptor) = memory.dma_buf
            && let adapter = &self.context.adapter
            && adapter.external_memory.capabilities.contains(Capabilities::ATTACH_DMA_BUF)
            && !adapter
                .importer
                .as_ref()
                .is_ok_and(|arm| arm.capabilities.contains(Capabilities::ATTACH_DMA_BUF))
        {
            // SAFETY: the caller keeps the descriptor open.
            let source = (HandleType::DmaBuf, unsafe { BorrowedFd::borrow_raw(descriptor) });
            return DeviceBuffer::external(&self.context, source, memory.size, memory.access)
                .map(boxed);
        }
        // SAFETY: the terms are the caller's.
        unsafe { DeviceBuffer::import(&self.context, memory) }.map(boxed)
    }

    #[cfg(unix)]
    fn import(&self, memory: hal::ExportedMemory<'_>) -> Result<Box<dyn Buffer>> {
        let hal::ExportedMemory { descriptor, size, access, .. } = memory;
        if !self.info().has(Capabilities::IMPORT_MEMORY) {
            return Err(Error::unsupported("its driver lacks cl_khr_external_memory_opaque_fd"));
        }
        let source = (HandleType::Opaque, descriptor);
        DeviceBuffer::external(&self.context, source, size, access).map(boxed).map_err(|error| {
            match error.kind() {
                hal::ErrorKind::DeviceLost | hal::ErrorKind::Io => error,
                _ => Error::invalid(format!(
                    "the descriptor is not {size} bytes of this GPU: {error}"
                )),
            }
        })
    }

    unsafe fn adopt(&self, memory: Native, size: usize, kind: Kind) -> Result<Box<dyn Buffer>> {
        let Native::Handle(handle) = memory else {
            return Err(Error::invalid("OpenCL has no addresses; pass a cl_mem as a handle"));
        };
        if kind != Kind::Device {
            return Err(Error::unsupported("a cl_mem is adopted as Kind::Device only"));
        }
        let raw = std::ptr::with_exposed_provenance_mut(handle);
        // SAFETY: the caller says that it is a live buffer.
        unsafe { adopt(&self.context, raw, size) }.map(boxed)
    }

    unsafe fn adopt_queue(&self, queue: *mut c_void) -> Result<Box<dyn Memcpy>> {
        // SAFETY: the caller says that it is a live queue.
        Ok(Box::new(unsafe { Queue::adopt(&self.context, queue) }?))
    }
}

fn boxed(buffer: impl Buffer) -> Box<dyn Buffer> {
    Box::new(buffer)
}
