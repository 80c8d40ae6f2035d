//! Getting a region from a pool.

use std::alloc::Layout;

use hal::{
    Access, BufferFlags, Capabilities, DeviceClass, DeviceInfo, Error, ErrorKind, Kind, Request,
    Result,
};

use super::{Allocation, Region};
use crate::driver::RawBuffer;
use crate::order::{Timeline, Tracker, Zeroing};
use crate::pool::{Block, Entry, PoolHandle};

/// What to allocate, apart from its size.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Options {
    pub(crate) kind: Kind,
    pub(crate) write_combined: bool,
    pub(crate) dedicated: bool,
    /// It implies `dedicated`.
    pub(crate) shareable: bool,
    pub(crate) label: Option<&'static str>,
}

impl Options {
    #[inline]
    pub(crate) const fn new(kind: Kind) -> Self {
        Self { kind, write_combined: false, dedicated: false, shareable: false, label: None }
    }

    #[inline]
    fn entry(self, size: usize) -> Entry {
        Entry { size, label: self.label }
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
pub(crate) fn layout_of<T>(len: usize) -> Result<Layout> {
    let size = size_of::<T>();
    if size == 0 {
        return Err(Error::invalid("elements must not be zero-sized"));
    }
    Layout::array::<T>(len).map_err(|_| {
        Error::new(ErrorKind::TooLarge, format!("{len} elements of {size} bytes overflow a size"))
    })
}

impl Region {
    /// New memory that `stream` will use first, if that is known.
    ///
    /// It is inlined so that the region is built where the caller wants it. Moving one costs as much
    /// as all the rest.
    #[inline(always)]
    pub(crate) fn allocate(
        handle: PoolHandle,
        stream: Option<&Timeline>,
        layout: Layout,
        options: Options,
        contents: Contents,
    ) -> Result<Self> {
        let Some(mut block) = allocate_block(&handle, stream, layout, &options)? else {
            return Ok(Self::empty(handle, options.kind));
        };
        let is_zeroed = std::mem::take(&mut block.is_zeroed);
        let zeroing =
            if contents == Contents::Zeros && !is_zeroed { Zeroing::Needed } else { Zeroing::Done };
        let tracker = Tracker::new(std::mem::take(&mut block.work), zeroing);
        let offset = block.offset;
        Ok(Self::new(
            Allocation::new(handle, options.kind, Some(block)),
            offset,
            layout.size(),
            tracker,
        ))
    }
}

/// Returns `None` if the size is zero.
fn allocate_block(
    handle: &PoolHandle,
    stream: Option<&Timeline>,
    layout: Layout,
    options: &Options,
) -> Result<Option<Box<Block>>> {
    let pool = handle.pool();
    pool.device().check()?;
    let is_plain = !options.dedicated && !options.write_combined;
    let is_aligned = layout.align() <= pool.device().info().alignment;
    let block = if is_plain && is_aligned && pool.serves(options.kind, layout.size()) {
        handle.allocate(options.kind, options.entry(layout.size()), stream).map(Some)
    } else {
        allocate_dedicated(handle, layout, *options)
    };
    block.map_err(|error| explain(handle, error, layout.size(), *options))
}

fn allocate_dedicated(
    handle: &PoolHandle,
    layout: Layout,
    options: Options,
) -> Result<Option<Box<Block>>> {
    let info = handle.pool().device().info();
    let slack = if layout.align() > info.alignment { layout.align() } else { 0 };
    let request = request(info, layout.size().saturating_add(slack), options)?;
    if layout.size() == 0 {
        return Ok(None);
    }
    let mut block = handle.allocate_dedicated(options.entry(layout.size()), request)?;
    if slack > 0 {
        block.offset = first_multiple_of(&block.buffer, layout.align());
    }
    Ok(Some(block))
}

/// Where elements of `align` can start in a new buffer. One with no fixed CPU address is mapped to
/// find out, since drivers map a buffer at the same place each time.
fn first_multiple_of(buffer: &RawBuffer, align: usize) -> usize {
    if buffer.has(BufferFlags::BRACKETED)
        // SAFETY: a new buffer has no work and no borrow.
        && let Ok(address) = unsafe { buffer.begin_cpu_access(Access::Read) }
    {
        return address.addr().get().wrapping_neg() % align;
    }
    buffer.padding_to(0, align)
}

/// What to ask the backend for, if it could ever say yes.
fn request(info: &DeviceInfo, size: usize, options: Options) -> Result<Request> {
    let kind = options.kind;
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
    if options.shareable && !matches!(kind, Kind::Device | Kind::Host) {
        return Err(Error::invalid(
            "only device and host memory can be shareable; attach host memory to pin it",
        ));
    }
    if options.shareable && !info.has(Capabilities::EXPORT_MEMORY) {
        return Err(Error::unsupported(
            "it cannot share its memory with other processes; share Kind::Host memory instead",
        ));
    }
    let limit = match info.total_memory {
        Some(total) if kind == Kind::Device => total.min(info.max_allocation),
        _ => info.max_allocation,
    };
    if size > limit {
        let cause = match Some(limit).filter(|_| info.class == DeviceClass::Host) {
            None => "",
            limit if limit == hal_pages::cgroup_limit() => {
                ", which is the limit of this process's cgroup"
            }
            limit if limit == hal_pages::address_limit() => ", which is this process's RLIMIT_AS",
            _ => "",
        };
        let reason = format!("one allocation there has at most {limit} bytes{cause}");
        return Err(Error::new(ErrorKind::TooLarge, reason).with_limit(limit));
    }
    let mut request = Request::new(size, kind);
    request.write_combined = options.write_combined;
    request.shareable = options.shareable;
    Ok(request)
}

#[cold]
fn explain(handle: &PoolHandle, error: Error, size: usize, options: Options) -> Error {
    let (kind, device) = (options.kind, handle.pool().device());
    if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::TooLarge) {
        handle.log_failure(kind, options.entry(size));
    }
    let label = options.label.map(|label| format!(" for {label:?}")).unwrap_or_default();
    let attempt = format!("cannot allocate {size} bytes of {kind} memory{label} on {device}");
    error.context(attempt).with_requested(size)
}
