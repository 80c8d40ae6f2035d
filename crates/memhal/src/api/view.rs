//! Ranges of memory, borrowed for reading.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr::NonNull;

use bytemuck::Pod;
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Access, Advice, Error, Kind, Native, Result};

use super::{Device, DevicePtr, Mem, ViewMut};
use crate::order::Use;
use crate::storage::Span;
use crate::transfer::{self, Route, Target};

/// Elements borrowed for reading: the source of any copy.
///
/// A view is to a [`Mem`] what `&[T]` is to a `Vec<T>`, except that the elements may be on a device.
/// Making one is free, and waits for nothing. Calls that take one also take a `&Mem`, an
/// [`&Untracked`](crate::Untracked), a slice or a vector.
///
/// ```
/// use memhal::{Device, Kind};
///
/// let device = Device::best()?;
/// let table = device.upload(&[10u32, 20, 30, 40])?;
/// let middle = table.view(1..3)?;
/// assert_eq!(middle.to_vec()?, [20, 30]);
///
/// let mut pair = device.alloc::<u32>(2, Kind::Pinned)?;
/// device.stream()?.copy(&mut pair, middle)?;
/// assert_eq!(pair.read()?, [20, 30]);
/// # Ok::<(), memhal::Error>(())
/// ```
///
/// # Ordering
///
/// A view has no state of its own: work on it is [ordered](Mem#ordering) as work on the whole of its
/// `Mem`, and may go on after the borrow has ended. To let work on two ranges overlap,
/// [split](Mem::split_off) the `Mem`. A call that is given a plain slice is done with it on return.
pub struct View<'a, T> {
    pub(crate) span: Span<'a>,
    elements: PhantomData<&'a [T]>,
}

impl<'a, T: Pod> View<'a, T> {
    #[inline]
    pub(crate) fn new(span: Span<'a>) -> Self {
        Self { span, elements: PhantomData }
    }

    /// Returns the number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.span.len::<T>()
    }

    /// Returns true if there is no element.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the kind of memory. A plain slice is [`Kind::Host`].
    pub fn kind(&self) -> Kind {
        self.span.kind()
    }

    /// Returns the device that the memory belongs to, or `None` for a plain slice.
    pub fn device(&self) -> Option<&'a Device> {
        self.span.allocation().map(|allocation| Device::of(allocation.pool()))
    }

    /// Narrows the view to a range of its elements.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the range is out of bounds.
    #[inline]
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'a, T>> {
        self.span.narrow::<T>(range).map(View::new)
    }

    /// Views the same bytes as elements of `U`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] unless their length and alignment allow it.
    pub fn cast<U: Pod>(self) -> Result<View<'a, U>> {
        self.span.check_cast::<U>().map(|()| View::new(self.span))
    }

    /// Borrows the elements as a slice, after waiting for queued writes to them.
    ///
    /// # Errors
    ///
    /// As for [`Mem::read`].
    #[inline]
    pub fn read(&self) -> Result<&'a [T]> {
        // SAFETY: writes have ended, and the borrow that the view holds bars new ones for `'a`.
        Ok(unsafe { transfer::borrow::<T>(self.span, Access::Read)?.as_ref() })
    }

    /// Copies the elements into a slice of the same length.
    ///
    /// # Errors
    ///
    /// As for [`Mem::copy_to_slice`].
    #[inline]
    pub fn copy_to_slice(&self, dst: &mut [T]) -> Result<()> {
        ViewMut::from(dst).copy_from(*self)
    }

    /// Copies the elements into a new vector.
    ///
    /// # Errors
    ///
    /// As for [`Mem::to_vec`].
    pub fn to_vec(&self) -> Result<Vec<T>> {
        transfer::to_vec(self.span)
    }

    /// Returns how a blocking copy from `src` into this memory would travel.
    ///
    /// # Errors
    ///
    /// As for [`Mem::route_from`].
    pub fn route_from<'s>(&self, src: impl Into<View<'s, T>>) -> Result<Route> {
        transfer::route(self.span, src.into().span, Target::Caller)
    }

    /// Tells the driver how this [`Kind::Managed`] memory will be used.
    ///
    /// # Errors
    ///
    /// As for [`Mem::advise`].
    pub fn advise(&self, advice: Advice) -> Result<()> {
        self.check_managed()?;
        match self.span.buffer() {
            // SAFETY: a span is within its buffer.
            Some(buffer) if !self.is_empty() => unsafe { buffer.advise(self.span.range(), advice) },
            _ => Ok(()),
        }
    }

    /// Returns the address at which its device's kernels find the first element.
    ///
    /// # Errors
    ///
    /// As for [`Mem::device_ptr`].
    pub fn device_ptr(&self) -> Result<DevicePtr<T>> {
        self.prepare_for_address()?;
        if self.is_empty() {
            return Ok(DevicePtr::default());
        }
        let device =
            self.device().ok_or_else(|| Error::invalid("a plain slice is on no device"))?;
        match self.span.native_on(device.raw())? {
            Native::Address(base) => Ok(DevicePtr::new(base + self.span.offset() as u64)),
            _ => Err(Error::unsupported(format!(
                "{device} has no pointers; take its handle in Stream::launch"
            ))),
        }
    }

    /// Returns the address at which the CPU finds the first element.
    ///
    /// # Errors
    ///
    /// As for [`Mem::host_ptr`].
    pub fn host_ptr(&self) -> Result<NonNull<T>> {
        let buffer = match self.span.buffer() {
            Some(buffer) if !self.is_empty() => buffer,
            _ => return Ok(transfer::borrow::<T>(self.span, Access::Read)?.cast()),
        };
        self.prepare_for_address()?;
        match buffer.fixed_address() {
            Some(base) if self.kind().is_cpu_visible() => {
                // SAFETY: a span is within its buffer.
                Ok(unsafe { base.add(self.span.offset()) }.cast())
            }
            _ => Err(Error::unsupported(format!(
                "this {} memory has no fixed CPU address",
                self.kind()
            ))),
        }
    }

    pub(crate) fn check_managed(&self) -> Result<()> {
        self.span.check(Access::Read)?;
        match self.kind() {
            Kind::Managed => Ok(()),
            kind => Err(Error::invalid(format!(
                "only managed memory takes advice and prefetches, and this is {kind} memory"
            ))),
        }
    }

    /// An address lets the caller past the tracker, so neither the zeros nor the wait for an
    /// earlier owner can be put off any longer.
    fn prepare_for_address(&self) -> Result<()> {
        self.span.check(Access::Read)?;
        match self.span.tracked() {
            Some(region) if region.tracker.is_unprepared() => {
                transfer::acquire(Target::Caller, self.span, Use::Update)
            }
            _ => Ok(()),
        }
    }
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<T: Pod> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe::<T>("View", self.span, f)
    }
}

pub(super) fn describe<T>(name: &str, span: Span<'_>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let mut fields = f.debug_struct(name);
    fields.field("len", &span.len::<T>()).field("kind", &span.kind());
    if let Some(allocation) = span.allocation() {
        fields.field("device", &allocation.device().info().id);
    }
    fields.finish()
}

impl<'a, T: Pod> From<&'a Mem<T>> for View<'a, T> {
    #[inline]
    fn from(mem: &'a Mem<T>) -> Self {
        Self::new(Span::of(&mem.region))
    }
}

impl<'a, T: Pod> From<&View<'a, T>> for View<'a, T> {
    fn from(view: &View<'a, T>) -> Self {
        *view
    }
}

impl<'a, T: Pod> From<&'a ViewMut<'_, T>> for View<'a, T> {
    fn from(view: &'a ViewMut<'_, T>) -> Self {
        Self::new(view.span)
    }
}

impl<'a, T: Pod> From<ViewMut<'a, T>> for View<'a, T> {
    fn from(view: ViewMut<'a, T>) -> Self {
        Self::new(view.span)
    }
}

impl<'a, T: Pod> From<&'a [T]> for View<'a, T> {
    #[inline]
    fn from(slice: &'a [T]) -> Self {
        // SAFETY: the view holds the borrow, and only reads.
        Self::new(unsafe { Span::of_slice(NonNull::from(slice).cast(), size_of_val(slice)) })
    }
}

impl<'a, T: Pod, const N: usize> From<&'a [T; N]> for View<'a, T> {
    fn from(array: &'a [T; N]) -> Self {
        array.as_slice().into()
    }
}

impl<'a, T: Pod> From<&'a Vec<T>> for View<'a, T> {
    fn from(vector: &'a Vec<T>) -> Self {
        vector.as_slice().into()
    }
}
