//! Getting memory from a device.

use std::alloc::Layout;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{DeviceClass, Error, Kind, Native, Result};

use super::{Device, Mem, Refused};
use crate::driver::RawBuffer;
use crate::pool::PoolHandle;
use crate::storage::{Contents, Options, Region, layout_of};

/// A [`Kind`] of memory, with the rarer choices. Every call that takes options also takes a plain kind.
///
/// ```
/// use memhal::{AllocOptions, Device, Kind};
///
/// let options = AllocOptions::new(Kind::Pinned).write_combined();
/// let outbox = Device::open("host")?.alloc::<u8>(4096, options)?;
/// # Ok::<(), memhal::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AllocOptions {
    pub(super) raw: Options,
}

impl AllocOptions {
    /// Asks for memory of `kind`, with nothing special about it.
    #[inline]
    pub const fn new(kind: Kind) -> Self {
        Self { raw: Options::new(kind) }
    }

    /// Asks for pinned or mapped memory that the CPU does not cache.
    ///
    /// The device may read it faster; the CPU reads it very slowly.
    #[doc(alias = "cudaHostAllocWriteCombined")]
    #[must_use]
    pub const fn write_combined(mut self) -> Self {
        self.raw.write_combined = true;
        self
    }

    /// Asks for a buffer of its own from the driver, which goes back when it is dropped.
    ///
    /// It still counts in the budget and the statistics.
    #[must_use]
    pub const fn dedicated(mut self) -> Self {
        self.raw.dedicated = true;
        self
    }

    /// Asks for device or host memory that can be frozen and shared with other processes: see the `share`
    /// module.
    ///
    /// It is [dedicated](Self::dedicated), and the call waits until the memory has been zeroed.
    #[must_use]
    pub const fn shareable(mut self) -> Self {
        self.raw.shareable = true;
        self.dedicated()
    }

    /// Names the allocation in errors and in [`Device::live_allocations`].
    #[must_use]
    pub const fn label(mut self, label: &'static str) -> Self {
        self.raw.label = if label.is_empty() { None } else { Some(label) };
        self
    }
}

impl From<Kind> for AllocOptions {
    #[inline]
    fn from(kind: Kind) -> Self {
        Self::new(kind)
    }
}

impl fmt::Debug for AllocOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AllocOptions")
            .field("kind", &self.raw.kind)
            .field("write_combined", &self.raw.write_combined)
            .field("dedicated", &self.raw.dedicated)
            .field("shareable", &self.raw.shareable)
            .field("label", &self.raw.label)
            .finish()
    }
}

impl Device {
    /// Allocates `len` zeroed elements.
    ///
    /// Device, pinned and mapped memory come from a pool, so a warm call asks no driver and waits for
    /// nothing. The zeros cost nothing if the first use is a copy or a fill of the whole buffer.
    /// [`Kind::Host`] memory belongs to the host device, whichever device is asked.
    ///
    /// ```
    /// use memhal::{Device, Kind};
    ///
    /// let device = Device::best()?;
    /// let mut inbox = device.alloc::<f32>(1024, Kind::Pinned)?;
    /// inbox.write()?[0] = 1.0;
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// - [`OutOfMemory`] if there is no room, even after idle and dropped memory has been reclaimed.
    /// - [`TooLarge`] if the size overflows, or exceeds the device's limit or its budget.
    /// - [`Unsupported`] if the device has no memory of that kind.
    /// - [`InvalidArgument`] for zero-sized elements, or write-combining of another kind.
    #[doc(alias = "cudaMalloc", alias = "cudaMallocHost", alias = "cudaHostAlloc")]
    #[doc(alias = "cudaMallocManaged", alias = "cuMemAlloc", alias = "cuMemHostAlloc")]
    #[doc(alias = "aclrtMalloc", alias = "aclrtMallocHost", alias = "clCreateBuffer")]
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize, options: impl Into<AllocOptions>) -> Result<Mem<T>> {
        self.alloc_layout(layout_of::<T>(len)?, options.into(), Contents::Zeros)
    }

    /// Allocates `len` elements without zeroing them.
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc).
    ///
    /// # Safety
    ///
    /// No element is read, or borrowed by the CPU, before it has been written.
    #[inline]
    pub unsafe fn alloc_uninit<T: Pod>(
        &self,
        len: usize,
        options: impl Into<AllocOptions>,
    ) -> Result<Mem<T>> {
        self.alloc_layout(layout_of::<T>(len)?, options.into(), Contents::Anything)
    }

    /// Copies `values` into new [`Kind::Device`] memory, and returns when they have arrived.
    ///
    /// ```
    /// let weights = memhal::Device::best()?.upload(&[0.5f32, 1.5])?;
    /// assert_eq!(weights.to_vec()?, [0.5, 1.5]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc).
    #[doc(alias = "cuMemcpyHtoD", alias = "clone_htod")]
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Mem<T>> {
        let mut mem = self.alloc(values.len(), Kind::Device)?;
        mem.copy_from_slice(values)?;
        Ok(mem)
    }

    /// Takes over `len` elements that another library allocated, with no copy.
    ///
    /// `owner` is whatever keeps them alive. It is dropped after the last work on them, perhaps on
    /// another thread. A buffer that its driver knows to be read-only, such as a `cl_mem` with
    /// `CL_MEM_READ_ONLY`, gives memory on which every write is an error.
    ///
    /// ```
    /// use memhal::{Device, Kind, Native};
    ///
    /// let mut theirs = vec![7u32; 4];
    /// let address = Native::Address(theirs.as_mut_ptr().expose_provenance() as u64);
    /// // SAFETY: the vector owns the four elements, and goes with them.
    /// let mem = unsafe { Device::open("host")?.adopt::<u32, _>(address, 4, Kind::Device, theirs) }?;
    /// assert_eq!(mem.to_vec()?, [7; 4]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if `memory` is null, misaligned or not a buffer that memhal can use, and
    /// [`Unsupported`] if the device adopts no memory of that kind. The owner is given back.
    ///
    /// # Safety
    ///
    /// `memory` names `len` initialised elements of `kind` in this device's
    /// [context](Self::raw_context), which live as long as `owner`. Earlier work on them has ended,
    /// and from now on nothing uses them but through the `Mem`.
    pub unsafe fn adopt<T: Pod, O: Send + 'static>(
        &self,
        memory: Native,
        len: usize,
        kind: Kind,
        owner: O,
    ) -> Result<Mem<T>, Refused<O>> {
        let refuse = |(error, owner): (Error, O)| {
            Refused::new(error.context(format_args!("cannot adopt {memory:x?} into {self}")), owner)
        };
        let size = match self.raw().check().and_then(|()| adopted_size::<T>(memory, len)) {
            Ok(0) => return Ok(Mem::new(Region::empty(self.handle(), kind))),
            Ok(size) => size,
            Err(error) => return Err(refuse((error, owner))),
        };
        // SAFETY: the terms are the caller's.
        let buffer =
            unsafe { RawBuffer::adopt(self.raw(), memory, size, kind, owner) }.map_err(refuse)?;
        Ok(Mem::new(Region::foreign(self.pool(), kind, buffer, size)))
    }

    /// The layout is of whole elements.
    #[inline(always)]
    pub(crate) fn alloc_layout<T: Pod>(
        &self,
        layout: Layout,
        options: AllocOptions,
        contents: Contents,
    ) -> Result<Mem<T>> {
        let handle =
            if options.raw.kind == Kind::Host { self.host_handle()? } else { self.handle() };
        Region::allocate(handle, None, layout, options.raw, contents).map(Mem::new)
    }

    #[inline]
    pub(crate) fn handle(&self) -> PoolHandle {
        PoolHandle::Device(Arc::clone(self.pool()))
    }

    /// What this device allocates [`Kind::Host`] memory through.
    pub(super) fn host_handle(&self) -> Result<PoolHandle> {
        self.raw().check()?;
        if self.info().class == DeviceClass::Host {
            Ok(self.handle())
        } else {
            Ok(Self::host()?.handle())
        }
    }
}

/// The size of `len` elements, if they can be at `memory`.
fn adopted_size<T>(memory: Native, len: usize) -> Result<usize> {
    let (size, align) = (layout_of::<T>(len)?.size(), align_of::<T>());
    match memory {
        _ if size == 0 => Ok(0),
        Native::Address(0) | Native::Handle(0) => Err(Error::invalid("it is null")),
        Native::Address(address) if address % align as u64 != 0 => {
            Err(Error::invalid(format!("it is not a multiple of {align}")))
        }
        _ => Ok(size),
    }
}
