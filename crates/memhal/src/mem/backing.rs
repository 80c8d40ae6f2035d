//! The buffers behind an allocation: one at home, and any number attached.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Mutex;

use hal::{Buffer, BufferFlags, HostMemory, Request};

use crate::sync::lock;
use crate::{Access, Capabilities, Device, Error, ErrorKind, Kind, Native, Result, engine};

/// From this size, pinning huge pages of our own beats the driver's allocator.
const ATTACH_FROM: usize = 2 << 20;
/// From this size, pages are touched only if the host has them to spare.
const ASK_HOST_FROM: usize = 64 << 20;

/// Host memory as one more device knows it.
pub(crate) struct Attachment {
    pub(crate) buffer: Box<dyn Buffer>,
    pub(crate) device: Device,
    has_warned_of_stale_reads: bool,
}

/// A backend's buffer, and all that must be released with it. The fields drop in order.
pub(crate) struct Backing {
    attachments: Vec<Attachment>,
    buffer: Box<dyn Buffer>,
    owner: Option<Mutex<Box<dyn Send>>>,
    flags: BufferFlags,
    /// The CPU address, unless it needs a bracket.
    plain_address: Option<NonNull<u8>>,
    /// The open CPU bracket. It stays open after a borrow ends, until a device needs the buffer, so
    /// nothing depends on a guard's destructor.
    bracket: Mutex<Option<(Access, NonNull<u8>)>>,
    /// The descriptor that `buffer` maps and owns, if it is a dma-buf.
    pub(crate) dma_buf: Option<c_int>,
}

// SAFETY: the addresses point into the buffer, which is `Send + Sync`.
unsafe impl Send for Backing {}
// SAFETY: as above.
unsafe impl Sync for Backing {}

impl Backing {
    pub(crate) fn new(buffer: Box<dyn Buffer>) -> Self {
        let flags = buffer.flags();
        Self {
            attachments: Vec::new(),
            plain_address: buffer
                .host_address()
                .filter(|_| !flags.contains(BufferFlags::BRACKETED)),
            buffer,
            owner: None,
            flags,
            bracket: Mutex::new(None),
            dma_buf: None,
        }
    }

    /// Keeps `owner` until the buffer has gone.
    pub(crate) fn owned_by(mut self, owner: Box<dyn Send>) -> Self {
        self.owner = Some(Mutex::new(owner));
        self
    }

    /// Allocates from the driver, by the quickest way that it offers.
    pub(crate) fn allocate(device: &Device, request: Request) -> Result<Self> {
        tracing::debug!(%device, kind = %request.kind, bytes = request.size, "allocating");
        if device.info().has(Capabilities::PIN_BY_ATTACHING)
            && matches!(request.kind, Kind::Pinned | Kind::Mapped)
            && !request.write_combined
            && request.size >= ATTACH_FROM
        {
            check_host_has(request.size)?;
            match Self::pin_huge_pages(device, request.size) {
                Ok(backing) => return Ok(backing),
                Err(error) => tracing::debug!(%error, "leaving pinned memory to the driver"),
            }
            device.health().check()?;
        }
        device.health().note(device.allocator().allocate(request)).map(Self::new)
    }

    fn pin_huge_pages(device: &Device, size: usize) -> Result<Self> {
        let pages = hal_host::internal::Pages::huge(size)?;
        let address = pages.host_address().ok_or_else(no_cpu_address)?;
        // SAFETY: the pages are ours alone, and hold zeros.
        unsafe { engine::fault_in(address, pages.size()) };
        // SAFETY: the pages become the owner, which outlives the buffer.
        let buffer = unsafe { device.allocator().attach(HostMemory::new(address, pages.size())) };
        let mut backing = Self::new(device.health().note(buffer)?).owned_by(Box::new(pages));
        backing.plain_address = Some(address);
        backing.flags |= BufferFlags::ZEROED;
        Ok(backing)
    }

    /// The buffer of the device that it was allocated on.
    #[inline]
    pub(crate) fn buffer(&self) -> &dyn Buffer {
        &*self.buffer
    }

    pub(crate) fn attachment(&self, device: &Device) -> Option<&dyn Buffer> {
        self.attachments.iter().find(|known| known.device == *device).map(|known| &*known.buffer)
    }

    pub(crate) fn has_attachments(&self) -> bool {
        !self.attachments.is_empty()
    }

    /// Makes the memory usable by `device` in place.
    pub(crate) fn attach(&mut self, device: &Device) -> Result<()> {
        let address = self.buffer.host_address().ok_or_else(no_cpu_address)?;
        let mut memory = HostMemory::new(address, self.buffer.size());
        memory.dma_buf = self.dma_buf;
        // SAFETY: attachments are dropped before the buffer that maps the memory.
        let buffer = device.health().note(unsafe { device.allocator().attach(memory) })?;
        if self.has(BufferFlags::READ_ONLY) && !buffer.flags().contains(BufferFlags::READ_ONLY) {
            return Err(Error::unsupported("this device attaches only memory that it may write"));
        }
        let device = device.clone();
        self.attachments.push(Attachment { buffer, device, has_warned_of_stale_reads: false });
        Ok(())
    }

    /// Warns, once for each attachment, of a device that may miss what an outside device writes.
    pub(crate) fn warn_of_stale_reads(&mut self) {
        for attachment in &mut self.attachments {
            let may_be_stale =
                attachment.buffer.flags().contains(BufferFlags::COHERENT_WITH_CPU_ONLY);
            if may_be_stale && !attachment.has_warned_of_stale_reads {
                attachment.has_warned_of_stale_reads = true;
                tracing::warn!(
                    device = %attachment.device,
                    "this device may read stale data from attached host memory that an outside \
                     device writes; share a dma-buf instead, such as one from host::dma_heap"
                );
            }
        }
    }

    /// Whether another library allocated it, or keeps it alive.
    pub(crate) fn has_owner(&self) -> bool {
        self.owner.is_some()
    }

    /// Undoes `attach`. No work on the memory is left.
    pub(crate) fn detach(&mut self, device: &Device) {
        self.attachments.retain(|known| known.device != *device);
    }

    pub(crate) fn has(&self, flags: BufferFlags) -> bool {
        self.flags.contains(flags)
    }

    /// Whether its parts may be used at the same time.
    pub(crate) fn is_divisible(&self) -> bool {
        let attached = self.attachments.iter().map(|known| known.buffer.flags());
        let flags = attached.fold(self.flags, BufferFlags::union);
        !flags.intersects(BufferFlags::INDIVISIBLE | BufferFlags::BRACKETED)
    }

    /// Whether dropping it is sure not to wait for a device or run the caller's code.
    pub(crate) fn frees_quickly(&self) -> bool {
        self.has(BufferFlags::QUICK_FREE) && self.attachments.is_empty() && self.owner.is_none()
    }

    #[inline]
    pub(crate) fn plain_address(&self) -> Option<NonNull<u8>> {
        self.plain_address
    }

    /// The bytes from `offset` to the next multiple of `align`, by address where it has one.
    pub(crate) fn padding_to(&self, offset: usize, align: usize) -> usize {
        let base = match (self.buffer.host_address(), self.buffer.native()) {
            (Some(address), _) => address.addr().get(),
            (None, Some(Native::Address(address))) => address as usize,
            (None, _) => 0,
        };
        base.wrapping_add(offset).wrapping_neg() % align
    }

    /// Where elements of `align` can start in a new buffer. One with no fixed CPU address is mapped
    /// to find out, since drivers map a buffer at the same place each time.
    pub(crate) fn first_multiple_of(&mut self, align: usize) -> usize {
        if self.has(BufferFlags::BRACKETED)
            // SAFETY: a new buffer has no work, and `&mut` excludes every borrow.
            && let Ok(address) = unsafe { self.lend_to_cpu(Access::Read) }
        {
            return address.addr().get().wrapping_neg() % align;
        }
        self.padding_to(0, align)
    }

    /// The address of its first byte, for the CPU to use.
    ///
    /// # Safety
    ///
    /// No queued work conflicts with `access`, and no borrow does.
    #[inline]
    pub(crate) unsafe fn lend_to_cpu(&self, access: Access) -> Result<NonNull<u8>> {
        if let Some(address) = self.plain_address {
            return Ok(address);
        }
        let mut bracket = lock(&self.bracket);
        match *bracket {
            Some((open, address)) if open == access => return Ok(address),
            // SAFETY: one of the two accesses writes, so the borrow that opened it has ended.
            Some((open, _)) => unsafe { self.buffer.end_cpu_access(open)? },
            None => {}
        }
        *bracket = None;
        // SAFETY: no bracket is open, and the caller has waited for conflicting work.
        let address = unsafe { self.buffer.begin_cpu_access(access)? };
        *bracket = Some((access, address));
        Ok(address)
    }

    /// Closes a CPU bracket that stands in the way of a device.
    ///
    /// # Safety
    ///
    /// No borrow conflicts with `access`.
    #[inline]
    pub(crate) unsafe fn lend_to_device(&self, access: Access) -> Result<()> {
        if !self.has(BufferFlags::BRACKETED) {
            return Ok(());
        }
        let mut bracket = lock(&self.bracket);
        if let Some((open, _)) = *bracket
            && (open, access) != (Access::Read, Access::Read)
        {
            // SAFETY: one of the two accesses writes, so the borrow that opened it has ended.
            unsafe { self.buffer.end_cpu_access(open)? };
            *bracket = None;
        }
        Ok(())
    }
}

fn no_cpu_address() -> Error {
    Error::unsupported("the memory has no CPU address")
}

/// Touching more pages than the host has would get the process killed instead of an error.
fn check_host_has(size: usize) -> Result<()> {
    if size >= ASK_HOST_FROM
        && let Ok(free) = Device::host()?.available_memory()
        && free < size
    {
        let reason = format!("the host has only {free} bytes available");
        return Err(Error::new(ErrorKind::OutOfMemory, reason).with_limit(free));
    }
    Ok(())
}
