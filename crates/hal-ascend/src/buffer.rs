//! Device, pinned, mapped, registered and reserved memory.

use std::ops::Range;
use std::ptr::NonNull;

use hal::{Error, ErrorKind, Native, Result};

use crate::chip::{ALIGNMENT, PADDING};
use crate::context::Context;
use crate::driver::Handle;
use crate::driver::sys::*;
use crate::registration::{Claim, page_size};
use crate::reserved::ReservedRange;

/// What a buffer is to ACL's copy calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    /// The memory of the buffer's device.
    Device,
    /// Host memory from ACL, which is locked for every device.
    Pinned,
    /// The caller's host memory, locked for the buffer's device.
    Locked,
    /// Host memory that only a blocking copy may touch.
    Pageable,
}

/// What dropping a buffer frees.
enum Allocation {
    Device(Handle),
    Host(Handle),
    Reserved(ReservedRange),
    Borrowed,
}

pub(crate) struct Buffer {
    pub(crate) context: &'static Context,
    pub(crate) space: Space,
    /// The address that copies take. They refuse the one that kernels have for host memory.
    pub(crate) start: Handle,
    size: usize,
    for_kernels: Option<Handle>,
    is_cpu_visible: bool,
    is_registered: bool,
    allocation: Allocation,
    /// It goes after the registration has ended.
    _claim: Option<Claim>,
}

impl Buffer {
    fn new(context: &'static Context, space: Space, start: Handle, size: usize) -> Self {
        let on_device = space == Space::Device;
        Self {
            context,
            space,
            start,
            size,
            for_kernels: on_device.then_some(start),
            is_cpu_visible: !on_device,
            is_registered: false,
            allocation: Allocation::Borrowed,
            _claim: None,
        }
    }

    pub(crate) fn foreign(context: &'static Context, start: Handle, size: usize) -> Self {
        Self::new(context, Space::Device, start, size)
    }

    pub(crate) fn device(context: &'static Context, size: usize) -> Result<Self> {
        let start = context.run(|acl| {
            // SAFETY: it writes one address.
            Handle::new(|out| unsafe { acl.aclrtMalloc(out, size, ACL_MEM_MALLOC_HUGE_FIRST) })
        })?;
        let mut buffer = Self::new(context, Space::Device, start, size);
        buffer.allocation = Allocation::Device(start);
        Ok(buffer)
    }

    pub(crate) fn reserved(context: &'static Context, size: usize) -> Result<Self> {
        let range = ReservedRange::new(context, size)?;
        let mut buffer = Self::new(context, Space::Device, range.start, size);
        buffer.allocation = Allocation::Reserved(range);
        Ok(buffer)
    }

    fn range(&self) -> Result<&ReservedRange> {
        match &self.allocation {
            Allocation::Reserved(range) => Ok(range),
            _ => Err(Error::unsupported("this buffer is not a reserved range")),
        }
    }

    pub(crate) fn pinned(context: &'static Context, size: usize) -> Result<Self> {
        // Only a board's pinned memory comes unaligned.
        Self::host(context, size, size, if context.chip.is_board { ALIGNMENT } else { 1 })
    }

    pub(crate) fn mapped(context: &'static Context, size: usize) -> Result<Self> {
        if context.chip.is_board {
            let mut buffer = Self::device(context, size)?;
            buffer.is_cpu_visible = true;
            return Ok(buffer);
        }
        let page = page_size();
        let span = size.checked_add(2 * PADDING);
        let span = span.and_then(|span| span.checked_next_multiple_of(page));
        let span = span.ok_or_else(|| overflow(size))?;
        let mut buffer = Self::host(context, size, span, page)?;
        // SAFETY: the buffer owns those bytes, and unregisters them before it frees them.
        unsafe { buffer.register(span) }?;
        Ok(buffer)
    }

    /// Registers the caller's memory.
    ///
    /// # Safety
    ///
    /// It stays mapped until the buffer has been dropped.
    pub(crate) unsafe fn attach(
        context: &'static Context,
        start: NonNull<u8>,
        size: usize,
    ) -> Result<Self> {
        let mut buffer = Self::new(context, Space::Pageable, Handle(start.as_ptr().cast()), size);
        buffer._claim = Some(Claim::new(start)?);
        let acl = context.driver;
        // SAFETY: the caller's terms.
        unsafe {
            if acl.aclrtHostRegisterV2.is_some() && acl.aclrtHostGetDevicePointer.is_some() {
                buffer.register_and_lock()?;
            } else {
                buffer.register(size)?;
            }
        }
        Ok(buffer)
    }

    /// Pinned memory of `size`, at the start of `span` bytes that begin on a multiple of `align`.
    fn host(context: &'static Context, size: usize, span: usize, align: usize) -> Result<Self> {
        let whole = span.checked_add(align - 1).ok_or_else(|| overflow(size))?;
        // SAFETY: it writes one address.
        let base =
            context.run(|acl| Handle::new(|out| unsafe { acl.aclrtMallocHost(out, whole) }))?;
        let start = base.0.wrapping_byte_add(base.0.addr().wrapping_neg() % align);
        let mut buffer = Self::new(context, Space::Pinned, Handle(start), size);
        buffer.allocation = Allocation::Host(base);
        Ok(buffer)
    }

    /// Gives kernels an address for the first `span` bytes.
    ///
    /// # Safety
    ///
    /// They are aligned host memory that outlives the buffer's registration.
    unsafe fn register(&mut self, span: usize) -> Result<()> {
        let (start, kind) = (self.start.0, ACL_HOST_REGISTER_MAPPED);
        let mapped = self.context.run(|acl| {
            Handle::new(|out| {
                // SAFETY: the caller's terms; it writes one address.
                unsafe { acl.aclrtHostRegister(start, span as u64, kind, out) }?;
                self.is_registered = true;
                Ok(())
            })
        });
        self.for_kernels = Some(mapped?);
        Ok(())
    }

    /// Registers the whole buffer for queued copies as well as for kernels.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    unsafe fn register_and_lock(&mut self) -> Result<()> {
        let (start, flags) = (self.start.0, ACL_HOST_REG_MAPPED | ACL_HOST_REG_PINNED);
        self.context.run(|acl| {
            // SAFETY: the caller's terms.
            unsafe { acl.aclrtHostRegisterV2(start, self.size as u64, flags) }?;
            self.is_registered = true;
            self.space = Space::Locked;
            // SAFETY: the memory is registered as mapped; it writes one address.
            let mapped = Handle::new(|out| unsafe { acl.aclrtHostGetDevicePointer(start, out, 0) });
            self.for_kernels = Some(mapped?);
            Ok(())
        })
    }
}

fn overflow(size: usize) -> Error {
    Error::new(ErrorKind::TooLarge, format!("{size} bytes overflow when they are aligned"))
        .with_requested(size)
}

// SAFETY: each constructor makes a buffer of `size` bytes of its own, or borrows them on the
// caller's word, and nothing changes once it has returned.
unsafe impl hal::Buffer for Buffer {
    fn size(&self) -> usize {
        self.size
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        if self.is_cpu_visible { NonNull::new(self.start.0.cast()) } else { None }
    }

    fn native(&self) -> Option<Native> {
        self.for_kernels.map(|address| Native::Address(address.0.expose_provenance() as u64))
    }

    unsafe fn commit(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's terms.
        unsafe { self.range()?.commit(range) }
    }

    unsafe fn decommit(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's terms.
        unsafe { self.range()?.decommit(range.start) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: each call undoes, once, what a constructor did. ACL's frees wait for nothing, but
        // the owner has seen the buffer's work end.
        self.context.release(|acl| unsafe {
            if self.is_registered {
                // A registration that outlived its pages would capture the next ones at that
                // address. So this is tried twice, and pages of our own are kept if it still fails.
                let unregister = || acl.aclrtHostUnregister(self.start.0);
                unregister().or_else(|_| unregister())?;
            }
            match self.allocation {
                Allocation::Device(base) => acl.aclrtFree(base.0),
                Allocation::Host(base) => acl.aclrtFreeHost(base.0),
                Allocation::Reserved(_) | Allocation::Borrowed => Ok(()),
            }
        });
    }
}
