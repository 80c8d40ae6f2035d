//! One Ascend device.

use std::ffi::c_void;
use std::ptr::NonNull;

use hal::{
    Allocator, Capabilities, DeviceInfo, Error, ErrorKind, HostMemory, Kind, Memcpy, Native, Place,
    Request, Result, Support,
};

use crate::buffer::Buffer;
use crate::context::Context;
use crate::driver::sys::ACL_HBM_MEM;
use crate::driver::{Driver, Handle};
use crate::memcpy::Stream;
use crate::registration::page_size;
use crate::reserved;
use crate::route::Route;

pub(crate) struct Device {
    context: &'static Context,
    info: DeviceInfo,
}

impl Device {
    pub(crate) fn open(driver: &'static Driver, ordinal: i32) -> Result<Self> {
        let cannot_open =
            |error: Error| error.context(format_args!("cannot open ascend:{ordinal}"));
        let context = Context::of(driver, ordinal).map_err(cannot_open)?;
        let mut info = context.chip.describe(ordinal);
        let (_, total) = memory_figures(context).map_err(cannot_open)?;
        info.total_memory = Some(total).filter(|&total| total > 0);
        info.capabilities -= refused_registrations(context, &info).map_err(cannot_open)?;
        if let Some(granularity) = reserved::granularity(context).map_err(cannot_open)? {
            info.capabilities |= Capabilities::VIRTUAL_MEMORY;
            info.granularity = granularity;
        }
        Ok(Self { context, info })
    }

    fn lacks(&self, ability: impl std::fmt::Display, advice: &str) -> Error {
        let DeviceInfo { id, name, .. } = &self.info;
        Error::unsupported(format!("{id} ({name}) has no {ability}; {advice}"))
    }
}

/// Tries each declared way to register host memory, and returns those that the driver refuses. An
/// old driver or a virtual machine may, though the library has the calls.
fn refused_registrations(context: &'static Context, info: &DeviceInfo) -> Result<Capabilities> {
    let is_refused = |attempt: Result<Buffer>| match attempt {
        Ok(_) => Ok(false),
        Err(error) if matches!(error.kind(), ErrorKind::Driver | ErrorKind::Unsupported) => {
            tracing::info!(device = info.id, %error, "the driver does not register host memory");
            Ok(true)
        }
        Err(error) => Err(error),
    };
    context.run_relaxed(|_| {
        let mut refused = Capabilities::empty();
        if info.has(Capabilities::MAPPED) && !context.chip.is_board {
            refused.set(Capabilities::MAPPED, is_refused(Buffer::mapped(context, 1))?);
        }
        if info.has(Capabilities::ATTACH_HOST) {
            let page = page_size();
            let mut bytes = vec![0u8; 2 * page];
            let offset = bytes.as_ptr().addr().wrapping_neg() % page;
            let start = NonNull::from(&mut bytes[offset..]).cast();
            // SAFETY: `bytes` holds that page, and outlives the buffer.
            let attempt = unsafe { Buffer::attach(context, start, page) };
            refused.set(Capabilities::ATTACH_HOST, is_refused(attempt)?);
        }
        Ok(refused)
    })
}

/// Free and total bytes. A chip without HBM answers for its DDR.
fn memory_figures(context: &Context) -> Result<(usize, usize)> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: it writes two sizes.
    context.run(|acl| unsafe { acl.aclrtGetMemInfo(ACL_HBM_MEM, &mut free, &mut total) })?;
    Ok((free, total))
}

// SAFETY: `Chip` declares only what the chip and the library both have, and the buffers, streams
// and events keep their own terms.
unsafe impl Allocator for Device {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, request: Request) -> Result<Box<dyn hal::Buffer>> {
        let Request { size, kind, write_combined, .. } = request;
        if write_combined {
            return Err(self.lacks("write-combined memory", "ask for ordinary pinned memory"));
        }
        let buffer = match kind {
            Kind::Device => Buffer::device(self.context, size),
            Kind::Pinned => Buffer::pinned(self.context, size),
            Kind::Mapped if self.info.supports(kind) => Buffer::mapped(self.context, size),
            _ => Err(self.lacks(format_args!("{kind} memory"), "copy through Kind::Pinned")),
        };
        Ok(Box::new(buffer?))
    }

    fn create_queue(&self) -> Result<Box<dyn Memcpy>> {
        Ok(Box::new(Stream::create(self.context)?))
    }

    fn copy_support(&self, dst: Place<'_>, src: Place<'_>) -> Support {
        match Route::between(self.context, dst, src) {
            Some(route) if route.can_queue() => Support::Queued,
            Some(_) => Support::Blocking,
            None => Support::No,
        }
    }

    // Ordinary memory goes only to ACL's blocking copies. But when the kernel driver's wait for one
    // times out, it returns an error and leaves the DMA queued.
    fn accepts_borrowed_memory(&self) -> bool {
        false
    }

    fn available_memory(&self) -> Result<usize> {
        Ok(memory_figures(self.context)?.0)
    }

    fn native(&self) -> *mut c_void {
        self.context.handle.0
    }

    unsafe fn attach(&self, memory: HostMemory) -> Result<Box<dyn hal::Buffer>> {
        if memory.dma_buf.is_some() {
            return Err(self.lacks("dma-buf import", "copy the data instead"));
        }
        if !self.info.has(Capabilities::ATTACH_HOST) {
            let advice = "that takes an A2 or later, CANN 8.1, a kernel newer than 5.10 and a \
                          driver that allows it";
            return Err(self.lacks("host registration", advice));
        }
        // SAFETY: the caller keeps the memory mapped until the buffer has been dropped.
        Ok(Box::new(unsafe { Buffer::attach(self.context, memory.address, memory.size) }?))
    }

    unsafe fn adopt(
        &self,
        memory: Native,
        size: usize,
        kind: Kind,
    ) -> Result<Box<dyn hal::Buffer>> {
        let address = match memory {
            Native::Address(address) => usize::try_from(address).ok().filter(|&at| at != 0),
            _ => None,
        };
        let address = address.ok_or_else(|| Error::invalid("ACL memory has a non-null address"))?;
        if kind != Kind::Device {
            return Err(self.lacks(format_args!("way to adopt {kind} memory"), "copy it instead"));
        }
        let address = Handle(std::ptr::with_exposed_provenance_mut(address));
        Ok(Box::new(Buffer::foreign(self.context, address, size)))
    }

    unsafe fn adopt_queue(&self, queue: *mut c_void) -> Result<Box<dyn Memcpy>> {
        Ok(Box::new(Stream::foreign(self.context, Handle(queue))))
    }

    fn reserve(&self, size: usize) -> Result<Box<dyn hal::Buffer>> {
        if !self.info.has(Capabilities::VIRTUAL_MEMORY) {
            return Err(self.lacks("virtual memory", "allocate the whole size at once"));
        }
        Ok(Box::new(Buffer::reserved(self.context, size)?))
    }

    fn enable_peer(&self, peer: &dyn Allocator) -> Result<()> {
        let peer = peer.downcast_ref::<Self>();
        let peer = peer.ok_or_else(|| self.lacks("peers in other backends", "stage the copy"))?;
        if self.context.is(peer.context) {
            return Ok(());
        }
        // Each call enables one direction, and the vendor enables both before any copy.
        self.context.enable_access_to(peer.context)?;
        peer.context.enable_access_to(self.context)
    }
}
