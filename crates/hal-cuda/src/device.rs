//! A device.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use hal::{
    Allocator, Buffer, Capabilities, DeviceInfo, Error, ErrorKind, HostMemory, Kind, Memcpy,
    Native, Place, QueueOptions, Request, Result, Support,
};

use crate::buffer::CudaBuffer;
use crate::driver::Driver;
use crate::gpu::Gpu;
use crate::memcpy::CudaQueue;
use crate::meminfo;
use crate::route::Route;
use crate::stream::Stream;

pub(crate) struct CudaDevice(Arc<Gpu>);

impl CudaDevice {
    pub(crate) fn open(driver: &'static Driver, ordinal: c_int) -> Result<Self> {
        Ok(Self(Arc::new(Gpu::open(driver, ordinal)?)))
    }

    fn require(&self, capability: Capabilities, reason: &str) -> Result<()> {
        if self.info().has(capability) {
            return Ok(());
        }
        Err(Error::unsupported(format!("{} {reason}", self.info().id)))
    }

    /// The driver hands out managed addresses that nothing could back, and fails only when they are
    /// touched, by which time the process is killed or the GPU hangs.
    fn check_managed_size(&self, size: usize) -> Result<()> {
        let card = self.info().total_memory.unwrap_or(0);
        if size <= card {
            return Ok(());
        }
        // An integrated GPU's memory is the host's, and must not count twice.
        let shared = c_int::from(self.info().has(Capabilities::SHARES_HOST_MEMORY));
        let cards = card.saturating_mul((self.0.context.driver.device_count()? - shared) as usize);
        let limit = meminfo::total().map_or(usize::MAX, |host| host.saturating_add(cards));
        if size <= limit {
            return Ok(());
        }
        let reason = format!("the host and its GPUs together have only {limit} bytes");
        Err(Error::new(ErrorKind::TooLarge, reason).with_requested(size).with_limit(limit))
    }

    fn require_kind(&self, kind: Kind) -> Result<()> {
        match kind {
            Kind::Device | Kind::Pinned => Ok(()),
            Kind::Mapped => self.require(Capabilities::MAPPED, "cannot map host memory"),
            Kind::Managed => self.require(
                Capabilities::MANAGED,
                "cannot share managed memory with the CPU while kernels run; use Kind::Mapped",
            ),
            _ => Err(Error::unsupported(format!("CUDA has no {kind} memory"))),
        }
    }
}

// SAFETY: the capabilities are the driver's own answers, and buffers and queues keep their terms.
unsafe impl Allocator for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.0.properties.info
    }

    fn allocate(&self, request: Request) -> Result<Box<dyn Buffer>> {
        self.require_kind(request.kind)?;
        if request.shareable {
            self.require(Capabilities::EXPORT_MEMORY, "cannot export memory")?;
            return Ok(Box::new(CudaBuffer::shareable(&self.0, request.size)?));
        }
        if request.kind == Kind::Managed {
            self.check_managed_size(request.size)?;
        }
        Ok(Box::new(CudaBuffer::allocate(&self.0, request)?))
    }

    fn create_queue(&self) -> Result<Box<dyn Memcpy>> {
        self.create_queue_with(QueueOptions::default())
    }

    fn create_queue_with(&self, options: QueueOptions) -> Result<Box<dyn Memcpy>> {
        let stream = Stream::create(&self.0.context, options.priority)?;
        Ok(Box::new(CudaQueue::new(&self.0, stream, options)))
    }

    fn copy_support(&self, dst: Place<'_>, src: Place<'_>) -> Support {
        Route::new(&self.0, dst, src).map_or(Support::No, |route| route.support())
    }

    fn accepts_borrowed_memory(&self) -> bool {
        // In practice the driver is done with pageable memory when the copy returns, but it promises
        // only that the call "might be synchronous", and another library may have pinned the slice.
        // So this rests on the wait that follows: it either succeeds, or reports a sticky error, and
        // a sticky error has stopped all work in the context.
        true
    }

    fn available_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        unsafe { self.0.context.enter()?.cuMemGetInfo(&mut free, &mut total) }.check()?;
        // On a Tegra the driver counts the page cache as used, though an allocation evicts it.
        if self.info().has(Capabilities::SHARES_HOST_MEMORY)
            && let Some(available) = meminfo::available()
        {
            return Ok(available.min(total));
        }
        Ok(free)
    }

    fn native(&self) -> *mut c_void {
        self.0.context.handle().cast()
    }

    unsafe fn attach(&self, memory: HostMemory) -> Result<Box<dyn Buffer>> {
        self.require(
            Capabilities::ATTACH_HOST,
            "cannot register host memory; allocate with Kind::Mapped instead",
        )?;
        if memory.dma_buf.is_some() {
            return Err(Error::unsupported(
                "memhal does not import dma-bufs into CUDA; copy from the dma-buf instead",
            ));
        }
        // SAFETY: the caller keeps the memory mapped until the buffer is dropped.
        Ok(Box::new(unsafe { CudaBuffer::attach(&self.0, memory) }?))
    }

    unsafe fn adopt(&self, memory: Native, size: usize, kind: Kind) -> Result<Box<dyn Buffer>> {
        self.require_kind(kind)?;
        match memory {
            Native::Address(address @ 1..) => {
                Ok(Box::new(CudaBuffer::adopt(&self.0, address, size, kind)?))
            }
            _ => Err(Error::invalid("CUDA memory is adopted by its address, which is never null")),
        }
    }

    #[cfg(unix)]
    fn import(&self, memory: hal::ExportedMemory<'_>) -> Result<Box<dyn Buffer>> {
        self.require(Capabilities::IMPORT_MEMORY, "cannot import memory")?;
        Ok(Box::new(CudaBuffer::import(&self.0, memory)?))
    }

    unsafe fn adopt_queue(&self, queue: *mut c_void) -> Result<Box<dyn Memcpy>> {
        let stream = Stream::wrap(&self.0.context, queue.cast());
        Ok(Box::new(CudaQueue::new(&self.0, stream, QueueOptions::default())))
    }

    fn reserve(&self, size: usize) -> Result<Box<dyn Buffer>> {
        self.require(Capabilities::VIRTUAL_MEMORY, "has no virtual memory")?;
        Ok(Box::new(CudaBuffer::reserve(&self.0, size)?))
    }

    fn enable_peer(&self, peer: &dyn Allocator) -> Result<()> {
        if let Some(Self(gpu)) = peer.downcast_ref()
            && self.0.enable_peer(&gpu.context)?
        {
            return Ok(());
        }
        let (id, peer) = (&self.info().id, &peer.info().id);
        Err(Error::unsupported(format!("{id} cannot reach the memory of {peer}")))
    }
}
