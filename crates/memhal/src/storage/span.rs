//! The untyped heart of a view: borrowed bytes, wherever they are.

use std::ops::{Bound, Range, RangeBounds};
use std::ptr::NonNull;

use hal::{Access, Error, Kind, Native, Place, Result};

use super::{Allocation, Region};
use crate::driver::{Copier, RawBuffer, RawDevice};
use crate::order::Use;
use crate::sys::{self, fork};

#[derive(Clone, Copy)]
enum Origin<'a> {
    Tracked(&'a Region),
    /// The caller orders the work; the tracker only keeps the memory alive.
    Untracked(&'a Region),
    /// A plain slice, at this address.
    Slice(NonNull<u8>),
}

/// `size` bytes, `start` bytes into a region or a slice.
///
/// A span says nothing of access: whoever makes one holds a borrow that allows what is done with it.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    origin: Origin<'a>,
    start: usize,
    size: usize,
}

// SAFETY: a span is a borrow of plain bytes, or of a region, which is `Sync`.
unsafe impl Send for Span<'_> {}
// SAFETY: as above.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    #[inline]
    pub(crate) fn of(region: &'a Region) -> Self {
        Self { origin: Origin::Tracked(region), start: 0, size: region.size() }
    }

    pub(crate) fn untracked(region: &'a Region) -> Self {
        Self { origin: Origin::Untracked(region), start: 0, size: region.size() }
    }

    /// # Safety
    ///
    /// The bytes are borrowed for `'a`, in a way that allows what is done with the span.
    #[inline]
    pub(crate) unsafe fn of_slice(address: NonNull<u8>, size: usize) -> Self {
        Self { origin: Origin::Slice(address), start: 0, size }
    }

    #[inline]
    pub(crate) fn size(self) -> usize {
        self.size
    }

    /// Its length in elements.
    #[inline]
    pub(crate) fn len<T>(self) -> usize {
        self.size.checked_div(size_of::<T>()).unwrap_or(0)
    }

    /// The elements in `range`.
    #[inline]
    pub(crate) fn narrow<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = checked_range(range, self.len::<T>())?;
        let element = size_of::<T>();
        Ok(Self { start: self.start + start * element, size: (end - start) * element, ..self })
    }

    /// Fails unless the bytes are whole, aligned elements of `U`.
    pub(crate) fn check_cast<U>(self) -> Result<()> {
        let (size, align) = (size_of::<U>(), align_of::<U>());
        let padding = match (self.origin, self.buffer()) {
            (Origin::Slice(address), _) => (address.addr().get() + self.start) % align,
            (_, Some(buffer)) => buffer.padding_to(self.offset(), align),
            (_, None) => 0,
        };
        let reason = if self.size.checked_rem(size) != Some(0) {
            format!("they are not a whole number of its {size} bytes")
        } else if padding != 0 && self.size != 0 {
            format!("they do not start on a multiple of {align}")
        } else {
            return Ok(());
        };
        let name = std::any::type_name::<U>();
        Err(Error::invalid(format!("cannot cast {} bytes to {name}: {reason}", self.size)))
    }

    #[inline]
    pub(crate) fn region(self) -> Option<&'a Region> {
        match self.origin {
            Origin::Tracked(region) | Origin::Untracked(region) => Some(region),
            Origin::Slice(_) => None,
        }
    }

    /// The region, if memhal orders the work on it.
    #[inline]
    pub(crate) fn tracked(self) -> Option<&'a Region> {
        match self.origin {
            Origin::Tracked(region) => Some(region),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn allocation(self) -> Option<&'a Allocation> {
        self.region().map(Region::allocation)
    }

    #[inline]
    pub(crate) fn buffer(self) -> Option<&'a RawBuffer> {
        self.allocation()?.buffer()
    }

    #[inline]
    pub(crate) fn kind(self) -> Kind {
        self.allocation().map_or(Kind::Host, |allocation| allocation.kind)
    }

    /// Where it starts in its buffer or slice.
    #[inline]
    pub(crate) fn offset(self) -> usize {
        self.region().map_or(0, Region::offset) + self.start
    }

    /// Its bytes, counted from the start of its region or slice.
    pub(crate) fn range_in_origin(self) -> Range<usize> {
        self.start..self.start + self.size
    }

    pub(crate) fn range(self) -> Range<usize> {
        self.offset()..self.offset() + self.size
    }

    /// Returns true if both lie in one region, and so may overlap.
    #[inline]
    pub(crate) fn shares_region(self, other: Span<'_>) -> bool {
        self.region().zip(other.region()).is_some_and(|(a, b)| std::ptr::eq(a, b))
    }

    /// How a write of `written` distinct bytes of it uses its region.
    #[inline]
    pub(crate) fn usage_writing(self, written: usize) -> Use {
        let is_whole = self.region().is_some_and(|region| region.size() == written);
        if is_whole { Use::Replace } else { Use::Update }
    }

    /// Fails if it cannot be used for `access` at all.
    #[inline]
    pub(crate) fn check(self, access: Access) -> Result<()> {
        self.allocation().map_or_else(fork::check, |allocation| allocation.check(access))
    }

    /// Starts bringing its region's state into the cache.
    #[inline]
    pub(crate) fn prefetch(self) {
        self.region().inspect(|&region| {
            sys::prefetch(std::ptr::from_ref(region).cast(), size_of::<Region>())
        });
    }

    /// Its first byte in a plain slice, if it lies in one.
    #[inline]
    pub(crate) fn slice_address(self) -> Option<NonNull<u8>> {
        match self.origin {
            // SAFETY: the start is within the slice.
            Origin::Slice(address) => Some(unsafe { address.add(self.start) }),
            _ => None,
        }
    }

    /// Its CPU address, if using that needs no driver and migrates no page.
    #[inline]
    pub(crate) fn direct_address(self) -> Option<NonNull<u8>> {
        let Some(buffer) = self.buffer() else { return self.slice_address() };
        if buffer.copier() == Copier::Device {
            return None;
        }
        // SAFETY: the offset is within the buffer.
        Some(unsafe { buffer.direct_address()?.add(self.offset()) })
    }

    /// Returns true if it was allocated on `device` or is attached to it.
    #[inline]
    pub(crate) fn is_on(self, device: &RawDevice) -> bool {
        self.allocation().is_some_and(|allocation| {
            std::ptr::eq(&**allocation.device(), device) || allocation.attachment(device).is_some()
        })
    }

    /// The buffer by which `device` knows it best: its attachment there, or else its own.
    #[inline]
    pub(crate) fn buffer_on(self, device: &RawDevice) -> Option<&'a RawBuffer> {
        self.allocation()?.attachment(device).or_else(|| self.buffer())
    }

    #[inline]
    pub(crate) fn place_on(self, device: &RawDevice) -> Option<Place<'a>> {
        self.buffer_on(device).map(|buffer| buffer.place(self.offset()))
    }

    /// What the kernels of `device` call the buffer that it lies in.
    #[inline]
    pub(crate) fn native_on(self, device: &RawDevice) -> Result<Native> {
        let buffer = if self.is_on(device) { self.buffer_on(device) } else { None };
        buffer.and_then(RawBuffer::native).ok_or_else(|| self.out_of_reach_of(device))
    }

    #[cold]
    fn out_of_reach_of(self, device: &RawDevice) -> Error {
        let advice = match (self.allocation(), self.kind()) {
            (None, _) => "a plain slice; upload it first".to_owned(),
            (_, Kind::Host) => "host memory until it is attached; see Mem::attach".to_owned(),
            (Some(allocation), _) if !self.is_on(device) => {
                format!("memory of {}; copy it over first", allocation.device())
            }
            (_, kind) => format!("{kind} memory; allocate with Kind::Mapped instead"),
        };
        Error::invalid(format!("the kernels of {device} cannot reach {advice}"))
    }
}

#[inline]
pub(crate) fn checked_range(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&start) => start as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => len as u128,
    };
    if start > end || end > len as u128 {
        return Err(Error::invalid(format!(
            "range {start}..{end} is out of bounds for {len} elements"
        )));
    }
    Ok(start as usize..end as usize)
}
