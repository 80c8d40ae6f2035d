//! Getting memory from a device.

use std::alloc::Layout;

use bytemuck::Pod;
use hal::{BufferFlags, Request};

use super::Device;
use crate::mem::{Allocation, Backing, Region, Storage};
use crate::order::{Fences, Timeline, Tracker};
use crate::pool::{Block, Entry};
use crate::reaper::Owner;
use crate::{Capabilities, Error, ErrorKind, Kind, Mem, Native, Refused, Result};

/// A [`Kind`], with the rarer choices. Every call that takes options also takes a plain kind.
///
/// ```
/// use memhal::{AllocOptions, Device, Kind};
///
/// let options = AllocOptions::new(Kind::Pinned).write_combined();
/// let outbox = Device::open("host")?.alloc::<u8>(4096, options)?;
/// # Ok::<(), memhal::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllocOptions {
    kind: Kind,
    write_combined: bool,
    dedicated: bool,
    label: Option<&'static str>,
}

impl AllocOptions {
    /// Memory of `kind`, with nothing special about it.
    #[inline]
    pub const fn new(kind: Kind) -> Self {
        Self { kind, write_combined: false, dedicated: false, label: None }
    }

    /// Pinned or mapped memory that the CPU does not cache. The device may read it faster; the CPU
    /// reads it very slowly.
    #[must_use]
    pub const fn write_combined(mut self) -> Self {
        self.write_combined = true;
        self
    }

    /// A buffer of its own from the driver, which goes back when it is dropped. It still counts in
    /// the budget and the statistics.
    #[must_use]
    pub const fn dedicated(mut self) -> Self {
        self.dedicated = true;
        self
    }

    /// Names it in errors and in [`Device::live_allocations`].
    #[must_use]
    pub const fn label(mut self, label: &'static str) -> Self {
        self.label = if label.is_empty() { None } else { Some(label) };
        self
    }

    #[inline]
    fn entry(self, size: usize) -> Entry {
        Entry { size, label: self.label }
    }
}

impl From<Kind> for AllocOptions {
    #[inline]
    fn from(kind: Kind) -> Self {
        Self::new(kind)
    }
}

/// What new memory must hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contents {
    Zeros,
    Anything,
}

/// The size and alignment of `len` elements.
#[inline]
pub(crate) fn byte_size<T>(len: usize) -> Result<Layout> {
    let size = size_of::<T>();
    if size == 0 {
        return Err(Error::invalid("elements must not be zero-sized"));
    }
    Layout::array::<T>(len).map_err(|_| {
        Error::new(ErrorKind::TooLarge, format!("{len} elements of {size} bytes overflow a size"))
    })
}

impl Device {
    /// Allocates `len` zeroed elements.
    ///
    /// Device, pinned and mapped memory come from a pool, so a warm call asks no driver and waits for
    /// nothing. The zeros cost nothing if the first use is a copy or a fill of the whole buffer.
    /// [`Kind::Host`] memory belongs to the host device, whichever device is asked.
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize, options: impl Into<AllocOptions>) -> Result<Mem<T>> {
        self.alloc_for(None, byte_size::<T>(len)?, options.into(), Contents::Zeros)
    }

    /// Allocates `len` elements without zeroing them.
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
        self.alloc_for(None, byte_size::<T>(len)?, options.into(), Contents::Anything)
    }

    /// Copies `values` into new [`Kind::Device`] memory.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Mem<T>> {
        let mut mem = self.alloc(values.len(), Kind::Device)?;
        mem.copy_from_slice(values)?;
        Ok(mem)
    }

    /// Takes over `len` elements that another library allocated, with no copy.
    ///
    /// `owner` is whatever keeps them alive. It is dropped after the last work on them, perhaps on
    /// another thread, and is given back on failure. A buffer that its driver knows to be read-only,
    /// such as a `cl_mem` with `CL_MEM_READ_ONLY`, gives memory on which every write is an error.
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
        let wrap = || {
            self.health().check()?;
            let size = byte_size::<T>(len)?.size();
            match memory {
                _ if size == 0 => return Ok(None),
                Native::Address(0) | Native::Handle(0) => return Err(Error::invalid("it is null")),
                Native::Address(address) if address % align_of::<T>() as u64 != 0 => {
                    let align = align_of::<T>();
                    return Err(Error::invalid(format!("it is not a multiple of {align}")));
                }
                _ => {}
            }
            // SAFETY: the caller vouches for the memory, and `owner` goes into its backing.
            let buffer = unsafe { self.allocator().adopt(memory, size, kind) };
            Ok(Some((self.health().note(buffer)?, size)))
        };
        match wrap() {
            Ok(None) => Ok(Mem::new(Region::empty(self.clone(), kind))),
            Ok(Some((buffer, size))) => {
                let owner = Box::new(Owner::new(self.health(), owner));
                let backing = Backing::new(buffer).owned_by(owner);
                Ok(Mem::new(Region::over(self.clone(), kind, backing, size)))
            }
            Err(error) => {
                let attempt = format!("cannot adopt {memory:x?} into {self}");
                Err(Refused::new(error.context(attempt), owner))
            }
        }
    }

    /// Whole elements that `stream` will use first, if that is known.
    ///
    /// It is inlined so that the `Mem` is built where the caller wants it. Moving one costs as much
    /// as all the rest.
    #[inline(always)]
    pub(crate) fn alloc_for<T: Pod>(
        &self,
        stream: Option<&Timeline>,
        layout: Layout,
        options: AllocOptions,
        contents: Contents,
    ) -> Result<Mem<T>> {
        let Some(mut block) = self.pooled_block(stream, layout, &options)? else {
            return self.alloc_apart(layout, options, contents).map(Mem::new);
        };
        let (offset, (work, is_zeroed)) = (block.offset, block.hand_over());
        let allocation = Allocation::new(self.clone(), options.kind, Storage::Pooled(block));
        let tracker = Tracker::new(work, contents == Contents::Zeros && !is_zeroed);
        Ok(Mem::new(Region::new(allocation, offset, layout.size(), tracker)))
    }

    /// A block of the pool, unless such memory is not pooled.
    fn pooled_block(
        &self,
        stream: Option<&Timeline>,
        layout: Layout,
        options: &AllocOptions,
    ) -> Result<Option<Box<Block>>> {
        self.health().check()?;
        let (size, kind) = (layout.size(), options.kind);
        let is_plain = !options.dedicated && !options.write_combined;
        let is_aligned = layout.align() <= self.info().alignment;
        if !(is_plain && is_aligned && self.pool().serves(kind, size)) {
            return Ok(None);
        }
        let block = self.pool().allocate(self, kind, options.entry(size), stream);
        block.map(Some).map_err(|error| self.refusal(error, size, *options))
    }

    /// Memory outside the pool.
    fn alloc_apart(
        &self,
        layout: Layout,
        options: AllocOptions,
        contents: Contents,
    ) -> Result<Region> {
        let (size, kind) = (layout.size(), options.kind);
        if kind == Kind::Host && self.info().class != crate::DeviceClass::Host {
            return Device::host()?.alloc_apart(layout, options, contents);
        }
        let refusal = |error| self.refusal(error, size, options);
        let slack = if layout.align() > self.info().alignment { layout.align() } else { 0 };
        let request = self.request(size.saturating_add(slack), options).map_err(refusal)?;
        if size == 0 {
            return Ok(Region::empty(self.clone(), kind));
        }
        let (mut backing, receipt) =
            self.pool().allocate_apart(self, options.entry(size), request).map_err(refusal)?;
        let offset = if slack == 0 { 0 } else { backing.first_multiple_of(layout.align()) };
        let owes_zeros = contents == Contents::Zeros && !backing.has(BufferFlags::ZEROED);
        let mut allocation = Allocation::new(self.clone(), kind, Storage::Own(Box::new(backing)));
        allocation.receipt = Some(Box::new(receipt));
        Ok(Region::new(allocation, offset, size, Tracker::new(Fences::new(), owes_zeros)))
    }

    #[cold]
    fn refusal(&self, error: Error, size: usize, options: AllocOptions) -> Error {
        let kind = options.kind;
        if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::TooLarge) {
            self.pool().note_failure(self, kind, options.entry(size));
        }
        let label = options.label.map(|label| format!(" for {label:?}")).unwrap_or_default();
        let attempt = format!("cannot allocate {size} bytes of {kind} memory{label} on {self}");
        error.context(attempt).with_requested(size)
    }

    /// What to ask the backend for, if it could ever say yes.
    fn request(&self, size: usize, options: AllocOptions) -> Result<Request> {
        let (info, kind) = (self.info(), options.kind);
        if !info.supports(kind) {
            let instead = if info.supports(Kind::Mapped) { "Mapped" } else { "Pinned" };
            return Err(Error::unsupported(format!("it has none; use Kind::{instead} instead")));
        }
        if options.write_combined && !matches!(kind, Kind::Pinned | Kind::Mapped) {
            return Err(Error::invalid("only pinned and mapped memory can be write-combined"));
        }
        if options.write_combined && !info.has(Capabilities::WRITE_COMBINING) {
            return Err(Error::unsupported("it has no write-combined memory"));
        }
        let total = info.total_memory.filter(|_| kind == Kind::Device);
        let limit = total.map_or(info.max_allocation, |total| total.min(info.max_allocation));
        if size > limit {
            let reason = format!("one allocation there has at most {limit} bytes");
            return Err(Error::new(ErrorKind::TooLarge, reason).with_limit(limit));
        }
        let mut request = Request::new(size, kind);
        request.write_combined = options.write_combined;
        Ok(request)
    }
}
