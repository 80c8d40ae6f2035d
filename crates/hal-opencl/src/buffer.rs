//! The buffers that commands and kernels take as a `cl_mem`: all but pinned ones.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hal::{Access, Buffer, BufferFlags, Error, ErrorKind, HostMemory, Native, Result};
use opencl3::memory as cl;
use opencl3::types::cl_mem;

use crate::context::Context;
use crate::external::HandleType;
use crate::import::Import;
use crate::memory::MemObject;

/// What the driver forbids on a buffer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Restrictions {
    /// It refuses every command but kernels, as on an Arm import before version 1.1.0.
    pub(crate) kernels_only: bool,
    /// It refuses commands that read it into host memory, or write it from there.
    pub(crate) no_host_transfers: bool,
    /// A kernel's read of it is undefined.
    pub(crate) no_kernel_reads: bool,
}

/// What must outlive a buffer's `cl_mem`.
enum Storage {
    /// Nothing: the memory is the driver's or the application's.
    Driver,
    Host {
        _block: HostBlock,
    },
    Import(Import),
    /// Memory that the driver took by its descriptor.
    #[cfg_attr(not(unix), allow(dead_code))]
    External {
        handle_type: HandleType,
        is_acquired: AtomicBool,
    },
}

pub(crate) struct DeviceBuffer {
    // Declared first, so that it is released before the storage.
    memory: MemObject,
    storage: Storage,
    flags: BufferFlags,
    pub(crate) restrictions: Restrictions,
}

/// Where a copy starts in a `cl_mem`.
#[derive(Clone, Copy)]
pub(crate) struct BufferOffset<'a> {
    pub(crate) buffer: &'a DeviceBuffer,
    pub(crate) offset: usize,
}

impl DeviceBuffer {
    /// Wraps memory that is the driver's or the application's.
    pub(crate) fn new(memory: MemObject, flags: BufferFlags, restrictions: Restrictions) -> Self {
        Self { memory, storage: Storage::Driver, flags, restrictions }
    }

    /// Allocates [`Kind::Device`](hal::Kind::Device) memory.
    pub(crate) fn plain(context: &Arc<Context>, size: usize) -> Result<Self> {
        let memory = MemObject::create(context, 0, size)?;
        memory.force_allocation()?;
        Ok(Self::new(memory, BufferFlags::empty(), Restrictions::default()))
    }

    /// Allocates [`Kind::Mapped`](hal::Kind::Mapped) memory.
    pub(crate) fn mapped(context: &Arc<Context>, size: usize) -> Result<Self> {
        let (flags, restrictions) = (BufferFlags::BRACKETED, Restrictions::default());
        let alignment = context.adapter.info.alignment;
        let memory = MemObject::create_shared(context, size)?;
        let address = memory.map(cl::CL_MAP_READ)?;
        memory.unmap()?;
        if address.addr().get().is_multiple_of(alignment) {
            return Ok(Self::new(memory, flags, restrictions));
        }
        // This driver's mappings are only as aligned as `malloc`. But a driver must map a
        // `CL_MEM_USE_HOST_PTR` buffer at the address that it was given.
        drop(memory);
        let block = HostBlock::new(size, alignment)?;
        let host = block.address.as_ptr().cast();
        // SAFETY: the block has `size` bytes, and is dropped after the buffer.
        let memory =
            unsafe { MemObject::create_over(context, cl::CL_MEM_USE_HOST_PTR, size, host) }?;
        Ok(Self { memory, storage: Storage::Host { _block: block }, flags, restrictions })
    }

    /// Imports host memory or a dma-buf.
    ///
    /// # Safety
    ///
    /// The terms of [`hal::Allocator::attach`].
    pub(crate) unsafe fn import(context: &Arc<Context>, host: HostMemory) -> Result<Self> {
        let importer = context.adapter.importer.as_ref().map_err(Error::clone)?;
        importer.check(host)?;
        let kernels_only = importer.allows_only_kernels;
        if kernels_only {
            // Built now, so that no queued copy waits for the compiler.
            context.program()?;
        }
        // SAFETY: the importer is this context's device's, and the rest is the caller's promise.
        let (handle, import) = unsafe { importer.import(&context.handle, host) }?;
        Ok(Self {
            memory: MemObject::new(context, handle, host.size),
            flags: import.flags,
            storage: Storage::Import(import),
            restrictions: Restrictions { kernels_only, ..Restrictions::default() },
        })
    }

    /// Imports a descriptor by Khronos's extension, which the device has.
    #[cfg(unix)]
    pub(crate) fn external(
        context: &Arc<Context>,
        (handle_type, descriptor): (HandleType, std::os::fd::BorrowedFd<'_>),
        size: usize,
        access: Access,
    ) -> Result<Self> {
        let mut flags = BufferFlags::INDIVISIBLE | BufferFlags::DEVICE_BRACKETED;
        flags.set(BufferFlags::READ_ONLY, access == Access::Read);
        // Only a dma-buf's descriptor can itself forbid writing.
        let cl_flags = match (handle_type, access) {
            (HandleType::DmaBuf, Access::Read) => cl::CL_MEM_READ_ONLY,
            _ => cl::CL_MEM_READ_WRITE,
        };
        let handle = crate::external::ExternalMemory::import(
            &context.handle,
            (handle_type, descriptor),
            size,
            cl_flags,
        )?;
        Ok(Self {
            memory: MemObject::new(context, handle, size),
            storage: Storage::External { handle_type, is_acquired: AtomicBool::new(false) },
            flags,
            restrictions: Restrictions::default(),
        })
    }

    /// Returns `buffer` as this type, if it is such a buffer of `context`.
    pub(crate) fn of<'a>(context: &Context, buffer: &'a dyn Buffer) -> Option<&'a Self> {
        buffer.downcast_ref::<Self>().filter(|buffer| buffer.memory.belongs_to(context))
    }

    pub(crate) fn raw(&self) -> cl_mem {
        self.memory.raw()
    }

    pub(crate) fn at(&self, offset: usize) -> BufferOffset<'_> {
        BufferOffset { buffer: self, offset }
    }

    /// Returns true if this crate imported it, so that the CPU reaches it too.
    pub(crate) fn is_attachment(&self) -> bool {
        matches!(
            self.storage,
            Storage::Import(_) | Storage::External { handle_type: HandleType::DmaBuf, .. }
        )
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: the work on a buffer has ended when it is dropped.
        if let Err(error) = unsafe { self.end_device_access() } {
            tracing::debug!(%error, "external memory was not released");
        }
    }
}

// SAFETY: it holds a reference to a buffer of at least `size` bytes, and nothing here changes.
unsafe impl Buffer for DeviceBuffer {
    fn size(&self) -> usize {
        self.memory.size()
    }

    fn flags(&self) -> BufferFlags {
        self.flags
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        match &self.storage {
            Storage::Import(import) => import.host_address(),
            Storage::Driver | Storage::Host { .. } | Storage::External { .. } => None,
        }
    }

    fn native(&self) -> Option<Native> {
        Some(Native::Handle(self.raw().expose_provenance()))
    }

    unsafe fn begin_cpu_access(&self, access: Access) -> Result<NonNull<u8>> {
        if !self.flags.contains(BufferFlags::BRACKETED) {
            return Err(Error::unsupported("only Kind::Mapped is mapped for the CPU"));
        }
        self.memory.map(match access {
            Access::Read => cl::CL_MAP_READ,
            Access::Write => cl::CL_MAP_READ | cl::CL_MAP_WRITE,
        })
    }

    unsafe fn end_cpu_access(&self, _access: Access) -> Result<()> {
        self.memory.unmap()
    }

    unsafe fn begin_device_access(&self) -> Result<()> {
        let Storage::External { is_acquired, .. } = &self.storage else { return Ok(()) };
        let Context { adapter, internal_queue, .. } = self.memory.context();
        // SAFETY: it is an import of this context, and the caller says that it is not acquired.
        unsafe { adapter.external_memory.acquire(internal_queue, self.raw()) }?;
        is_acquired.store(true, Ordering::Relaxed);
        Ok(())
    }

    unsafe fn end_device_access(&self) -> Result<()> {
        let Storage::External { is_acquired, .. } = &self.storage else { return Ok(()) };
        let Context { adapter, internal_queue, .. } = self.memory.context();
        if is_acquired.load(Ordering::Relaxed) {
            // SAFETY: it is an acquired import of this context, and the caller says that it is idle.
            unsafe { adapter.external_memory.release(internal_queue, self.raw()) }?;
            is_acquired.store(false, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// Aligned host memory to put under a buffer.
struct HostBlock {
    address: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its memory, and never reads or writes it.
unsafe impl Send for HostBlock {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostBlock {}

impl HostBlock {
    fn new(size: usize, alignment: usize) -> Result<Self> {
        let layout = Layout::from_size_align(size.max(1), alignment)
            .map_err(|_| Error::new(ErrorKind::TooLarge, "the size overflows"))?;
        // SAFETY: the size is not zero.
        let address = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })
            .ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "the host is out of memory"))?;
        Ok(Self { address, layout })
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.address.as_ptr(), self.layout) };
    }
}
