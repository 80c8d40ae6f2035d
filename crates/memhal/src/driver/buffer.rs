//! A backend's buffer, and its mapping for the CPU.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use hal::{
    Access, Advice, Buffer, BufferFlags, Capabilities, Error, HostMemory, Kind, Native, Place,
    Request, Result, Support,
};

use super::{Owner, RawDevice, When, pinned};
use crate::sys::fork::ParentOnly;
use crate::sys::rank;
use crate::sys::sync::Mutex;

/// Who moves a buffer's bytes in a copy or a fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Copier {
    Cpu,
    /// The queues of the buffer's own device.
    Device,
}

/// What keeps the memory behind a buffer alive, if the backend does not.
enum KeepAlive {
    Nothing,
    /// memhal's own pages, which the buffer has pinned.
    Pages {
        _pages: Box<dyn Buffer>,
    },
    Adopted {
        _owner: Owner,
    },
}

/// What other drivers know a buffer by. Each of them keeps the memory alive for itself.
#[derive(Clone, Copy)]
pub(crate) enum SystemHandle {
    #[cfg_attr(not(unix), allow(dead_code))]
    DmaBuf(c_int),
    #[cfg_attr(not(all(feature = "android", unix)), allow(dead_code))]
    HardwareBuffer(NonNull<c_void>),
}

/// The CPU's access to a buffer that must be mapped first.
#[derive(Clone, Copy)]
struct Mapping {
    access: Access,
    address: NonNull<u8>,
}

/// A backend's buffer. Dropping it frees it, which may block. The fields drop in order.
pub(crate) struct RawBuffer {
    backend: ParentOnly<Box<dyn Buffer>>,
    keep_alive: KeepAlive,
    device: Arc<RawDevice>,
    flags: BufferFlags,
    copier: Copier,
    /// The CPU address, unless the buffer must be mapped first.
    direct_address: Option<NonNull<u8>>,
    /// It stays after a borrow ends, until a device needs the buffer, so that nothing depends on a
    /// guard's destructor.
    mapping: Mutex<Option<Mapping>, { rank::CPU_MAPPING }>,
    /// What the device has done with a buffer that must be handed to it, since it last was.
    device_access: Mutex<Option<Access>, { rank::CPU_MAPPING }>,
    /// The backend's buffer owns it.
    system_handle: Option<SystemHandle>,
}

fn conflicts(so_far: Option<Access>, access: Access) -> bool {
    so_far.is_some_and(|so_far| so_far == Access::Write || access == Access::Write)
}

// SAFETY: the addresses point into the buffer, which is `Send + Sync`.
unsafe impl Send for RawBuffer {}
// SAFETY: as above.
unsafe impl Sync for RawBuffer {}

impl RawBuffer {
    /// Takes over a buffer of `kind` that belongs to `device`.
    pub(crate) fn new(device: &Arc<RawDevice>, kind: Kind, backend: Box<dyn Buffer>) -> Self {
        let flags = backend.flags();
        let needs_mapping = flags.contains(BufferFlags::BRACKETED);
        let direct_address = if needs_mapping { None } else { backend.host_address() };
        // The CPU's touch would migrate managed pages away from a discrete device.
        let migrates =
            kind == Kind::Managed && !device.info().has(Capabilities::SHARES_HOST_MEMORY);
        let device_can_copy = || {
            let any_host_memory = Place::Host(NonNull::dangling());
            device.copy_support(any_host_memory, Place::Buffer(&*backend, 0)) != Support::No
        };
        let copier = match direct_address {
            Some(_) if !migrates => Copier::Cpu,
            None if !needs_mapping => Copier::Device,
            _ if device_can_copy() => Copier::Device,
            _ => Copier::Cpu,
        };
        Self {
            backend: ParentOnly::new(backend),
            keep_alive: KeepAlive::Nothing,
            device: Arc::clone(device),
            flags,
            copier,
            direct_address,
            mapping: Mutex::new(None),
            device_access: Mutex::new(None),
            system_handle: None,
        }
    }

    /// Marks it as the memory behind `handle`, which the backend's buffer owns.
    #[cfg(unix)]
    pub(crate) fn with_system_handle(mut self, handle: SystemHandle) -> Self {
        self.system_handle = Some(handle);
        self
    }

    /// Keeps `owner` until the buffer has been freed.
    pub(crate) fn with_owner(mut self, owner: impl Send + 'static) -> Self {
        self.keep_alive = KeepAlive::Adopted { _owner: Owner::new(self.device.frees(), owner) };
        self
    }

    /// Allocates from the driver, by the quickest way that it offers.
    pub(crate) fn allocate(device: &Arc<RawDevice>, request: Request) -> Result<Self> {
        tracing::debug!(%device, kind = %request.kind, bytes = request.size, "allocating");
        if matches!(request.kind, Kind::Pinned | Kind::Mapped) {
            hal_pages::check_room(request.size)?;
        }
        if let Some(pinned) = pinned::pin_huge_pages(device, request)? {
            let mut buffer = Self::new(device, request.kind, pinned.buffer);
            buffer.keep_alive = KeepAlive::Pages { _pages: pinned.pages };
            buffer.direct_address = Some(pinned.address);
            buffer.copier = Copier::Cpu;
            buffer.flags |= BufferFlags::ZEROED;
            return Ok(buffer);
        }
        Ok(Self::new(device, request.kind, device.call(|device| device.allocate(request))?))
    }

    /// Reserves addresses for device memory, with nothing committed.
    pub(crate) fn reserve(device: &Arc<RawDevice>, size: usize) -> Result<Self> {
        Ok(Self::new(device, Kind::Device, device.call(|device| device.reserve(size))?))
    }

    /// Maps memory that was exported.
    #[cfg(any(target_os = "linux", target_os = "android"))]
    pub(crate) fn import(device: &Arc<RawDevice>, memory: hal::ExportedMemory<'_>) -> Result<Self> {
        Ok(Self::new(device, memory.kind, device.call(|device| device.import(memory))?))
    }

    /// # Safety
    ///
    /// As for [`Buffer::export`].
    #[cfg(any(target_os = "linux", target_os = "android"))]
    pub(crate) unsafe fn export(&self, access: Access) -> Result<std::os::fd::OwnedFd> {
        // SAFETY: the caller's terms.
        self.device.call(|_| unsafe { self.backend.export(access) })
    }

    /// Wraps another library's memory. On failure, `owner` comes back with the error.
    ///
    /// # Safety
    ///
    /// `memory` is `size` bytes of `kind` in the device's context, which live as long as `owner`.
    pub(crate) unsafe fn adopt<O: Send + 'static>(
        device: &Arc<RawDevice>,
        memory: Native,
        size: usize,
        kind: Kind,
        owner: O,
    ) -> Result<Self, (Error, O)> {
        // SAFETY: the caller vouches for the memory, and its owner is dropped after the buffer.
        match device.call(|device| unsafe { device.adopt(memory, size, kind) }) {
            Ok(backend) => Ok(Self::new(device, kind, backend).with_owner(owner)),
            Err(error) => Err((error, owner)),
        }
    }

    /// This host memory as `device` knows it, once it is pinned, registered or imported there.
    ///
    /// # Safety
    ///
    /// The result is dropped before this buffer is.
    pub(crate) unsafe fn attach_to(&self, device: &Arc<RawDevice>) -> Result<Self> {
        let address = self.backend.host_address();
        let mut memory = HostMemory::new(address.unwrap_or(NonNull::dangling()), self.size());
        if self.has(BufferFlags::READ_ONLY) {
            memory.access = Access::Read;
        }
        let require = |capability, refusal: &'static str| {
            if device.info().has(capability) { Ok(()) } else { Err(Error::unsupported(refusal)) }
        };
        const MUST_WRITE: &str = "this device attaches only memory that it may write";
        match self.system_handle {
            Some(SystemHandle::DmaBuf(descriptor)) => {
                if address.is_none() {
                    require(
                        Capabilities::ATTACH_UNMAPPED_DMA_BUF,
                        "this device attaches no dma-buf that the CPU cannot map",
                    )?;
                }
                memory.dma_buf = Some(descriptor);
            }
            Some(SystemHandle::HardwareBuffer(buffer)) => {
                require(
                    Capabilities::ATTACH_HARDWARE_BUFFER,
                    "this device's driver imports no AHardwareBuffer",
                )?;
                memory.hardware_buffer = Some(buffer);
            }
            None => {
                let address =
                    address.ok_or_else(|| Error::unsupported("the memory has no CPU address"))?;
                if memory.access == Access::Read {
                    require(Capabilities::ATTACH_READ_ONLY, MUST_WRITE)?;
                }
                hal_pages::check_room_to_populate(address, self.size())?;
            }
        }
        device.frees().throttle();
        // SAFETY: this buffer keeps the memory mapped and its descriptor open for long enough.
        let backend = device.call(|device| unsafe { device.attach(memory) })?;
        let attached = Self::new(device, Kind::Host, backend);
        if self.has(BufferFlags::READ_ONLY) && !attached.has(BufferFlags::READ_ONLY) {
            return Err(Error::unsupported(MUST_WRITE));
        }
        Ok(attached)
    }

    #[inline]
    pub(super) fn backend(&self) -> &dyn Buffer {
        &**self.backend
    }

    /// The backend's own type, or `None` if the buffer is not a `B`.
    pub(crate) fn downcast_ref<B: Buffer>(&self) -> Option<&B> {
        self.backend().downcast_ref()
    }

    #[inline]
    pub(crate) fn device(&self) -> &Arc<RawDevice> {
        &self.device
    }

    pub(crate) fn size(&self) -> usize {
        self.backend.size()
    }

    #[inline]
    pub(crate) fn has(&self, flags: BufferFlags) -> bool {
        self.flags.contains(flags)
    }

    #[inline]
    pub(crate) fn copier(&self) -> Copier {
        self.copier
    }

    #[inline]
    pub(crate) fn place(&self, offset: usize) -> Place<'_> {
        Place::Buffer(self.backend(), offset)
    }

    /// What kernels take, or `None` if they cannot reach it.
    #[inline]
    pub(crate) fn native(&self) -> Option<Native> {
        self.backend.native()
    }

    /// The CPU address, if it can be used without mapping the buffer.
    #[inline]
    pub(crate) fn direct_address(&self) -> Option<NonNull<u8>> {
        self.direct_address
    }

    /// The CPU address, if it never changes.
    pub(crate) fn fixed_address(&self) -> Option<NonNull<u8>> {
        self.direct_address.or_else(|| self.backend.host_address())
    }

    pub(crate) fn has_system_handle(&self) -> bool {
        self.system_handle.is_some()
    }

    /// Returns true if another library allocated it.
    pub(crate) fn is_adopted(&self) -> bool {
        matches!(self.keep_alive, KeepAlive::Adopted { .. })
    }

    /// Returns true if its parts may be used at the same time.
    pub(crate) fn is_divisible(&self) -> bool {
        !self.flags.intersects(BufferFlags::INDIVISIBLE | BufferFlags::BRACKETED)
    }

    /// Returns true if dropping it is sure not to wait for a device.
    pub(crate) fn frees_quickly(&self) -> bool {
        self.has(BufferFlags::QUICK_FREE) && matches!(self.keep_alive, KeepAlive::Nothing)
    }

    pub(crate) fn when_to_free(&self) -> When {
        if self.has(BufferFlags::STALLING_FREE) { When::WhenQuiet } else { When::Soon }
    }

    /// The bytes from `offset` to the next multiple of `align`, by address where it has one.
    pub(crate) fn padding_to(&self, offset: usize, align: usize) -> usize {
        let base = match (self.backend.host_address(), self.native()) {
            (Some(address), _) => address.addr().get(),
            (None, Some(Native::Address(address))) => address as usize,
            (None, _) => 0,
        };
        base.wrapping_add(offset).wrapping_neg() % align
    }

    /// Gives the CPU access to the buffer, and returns the address of its first byte.
    ///
    /// # Safety
    ///
    /// No queued work conflicts with `access`, and no borrow does.
    #[inline]
    pub(crate) unsafe fn begin_cpu_access(&self, access: Access) -> Result<NonNull<u8>> {
        if let Some(address) = self.direct_address {
            return Ok(address);
        }
        let mut mapping = self.mapping.lock();
        if let Some(mapped) = *mapping {
            if mapped.access == access {
                return Ok(mapped.address);
            }
            // SAFETY: one of the two accesses writes, so the borrow that mapped it has ended.
            self.device.call(|_| unsafe { self.backend.end_cpu_access(mapped.access) })?;
            *mapping = None;
        }
        // SAFETY: it is not mapped, and the caller has waited for conflicting work.
        let address = self.device.call(|_| unsafe { self.backend.begin_cpu_access(access) })?;
        *mapping = Some(Mapping { access, address });
        Ok(address)
    }

    /// Ends any access of the CPU's that conflicts with a device's `access`.
    ///
    /// # Safety
    ///
    /// No borrow conflicts with `access`.
    #[inline]
    pub(crate) unsafe fn end_cpu_access(&self, access: Access) -> Result<()> {
        if !self.has(BufferFlags::BRACKETED) {
            return Ok(());
        }
        let mut mapping = self.mapping.lock();
        if let Some(mapped) = *mapping
            && (mapped.access == Access::Write || access == Access::Write)
        {
            // SAFETY: one of the two accesses writes, so the borrow that mapped it has ended.
            let unmap = || unsafe { self.backend.end_cpu_access(mapped.access) };
            self.device.call_to_clean_up(unmap)?;
            *mapping = None;
        }
        Ok(())
    }

    /// Hands the buffer to its device, if its driver needs that. It stays so until something else needs it.
    #[inline]
    pub(crate) fn begin_device_access(&self, access: Access) -> Result<()> {
        if !self.has(BufferFlags::DEVICE_BRACKETED) {
            return Ok(());
        }
        let mut so_far = self.device_access.lock();
        if so_far.is_none() {
            // SAFETY: the device does not have it.
            self.device.call(|_| unsafe { self.backend.begin_device_access() })?;
        }
        if *so_far != Some(Access::Write) {
            *so_far = Some(access);
        }
        Ok(())
    }

    /// Returns true if the device must give the buffer up before something else has `access`.
    pub(crate) fn device_access_conflicts_with(&self, access: Access) -> bool {
        self.has(BufferFlags::DEVICE_BRACKETED) && conflicts(*self.device_access.lock(), access)
    }

    /// Takes the buffer back from its device, if that still conflicts with `access`.
    ///
    /// # Safety
    ///
    /// If it does, the device's work on it has ended.
    pub(crate) unsafe fn end_device_access(&self, access: Access) -> Result<()> {
        let mut so_far = self.device_access.lock();
        if conflicts(*so_far, access) {
            // SAFETY: the device has it, and the rest is the caller's promise.
            self.device.call(|_| unsafe { self.backend.end_device_access() })?;
            *so_far = None;
        }
        Ok(())
    }

    /// Returns true if no other driver's fence on the buffer conflicts with `access`.
    pub(crate) fn poll_implicit_fences(&self, access: Access) -> Result<bool> {
        self.device.call_to_clean_up(|| self.backend.poll_implicit_fences(access))
    }

    pub(crate) fn wait_implicit_fences(&self, access: Access) -> Result<()> {
        self.device.call(|_| self.backend.wait_implicit_fences(access))
    }

    /// # Safety
    ///
    /// As for [`Buffer::advise`].
    pub(crate) unsafe fn advise(&self, range: Range<usize>, advice: Advice) -> Result<()> {
        // SAFETY: the caller's terms.
        self.device.call(|_| unsafe { self.backend.advise(range, advice) })
    }

    /// # Safety
    ///
    /// As for [`Buffer::commit`].
    pub(crate) unsafe fn commit(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's terms.
        self.device.call(|_| unsafe { self.backend.commit(range) })
    }

    /// # Safety
    ///
    /// As for [`Buffer::decommit`].
    pub(crate) unsafe fn decommit(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's terms.
        self.device.call_to_clean_up(|| unsafe { self.backend.decommit(range) })
    }
}
