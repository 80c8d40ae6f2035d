//! Owned memory, and borrows of it.
//!
//! A [`Mem`] is a typed [`Region`]: bytes of an [`Allocation`] that are tracked as one. The
//! allocation's [`Backing`] holds the backends' buffers. A view is a typed [`Span`].

mod allocation;
mod attach;
mod backing;
mod external;
mod pointer;
mod ready;
mod refused;
mod region;
mod span;
mod untracked;
mod view;
mod view_mut;

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr::NonNull;

use bytemuck::Pod;

pub(crate) use self::allocation::{Allocation, Bar, Storage};
pub use self::attach::Attached;
pub(crate) use self::backing::Backing;
pub use self::pointer::{DevicePtr, DevicePtrMut};
pub use self::refused::Refused;
pub(crate) use self::region::Region;
pub(crate) use self::span::Span;
pub use self::untracked::Untracked;
pub use self::view::View;
pub use self::view_mut::ViewMut;
use crate::{Access, Advice, Device, Kind, Piece, Result, Route, Rows};

/// Elements of `T` in any [`Kind`] of memory, on any device.
///
/// It remembers the work queued on it. Whatever conflicts with that work waits for it, and nothing
/// else does. Dropping it never waits: the memory is released when its work has ended.
///
/// The copies here block, and [`Stream`](crate::Stream) has the queued ones. A call that is refused
/// writes nothing. If a driver fails in the middle of a copy, the range written holds old and new
/// bytes.
pub struct Mem<T> {
    pub(crate) region: Region,
    elements: PhantomData<T>,
}

impl<T: Pod> Mem<T> {
    /// The region holds whole, aligned elements.
    #[inline]
    pub(crate) fn new(region: Region) -> Self {
        Self { region, elements: PhantomData }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        View::from(self).len()
    }

    /// Whether it has no element.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The kind of memory.
    pub fn kind(&self) -> Kind {
        self.region.allocation().kind
    }

    /// The device that it was allocated on.
    pub fn device(&self) -> &Device {
        &self.region.allocation().device
    }

    /// A range of it, for reading.
    #[inline]
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        View::from(self).view(range)
    }

    /// A range of it, for writing.
    #[inline]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        Span::of(&self.region).narrow::<T>(range).map(ViewMut::new)
    }

    /// Borrows the elements for the CPU, after waiting for queued writes to them. It never copies,
    /// so it is refused for [`Kind::Device`].
    #[inline]
    pub fn read(&self) -> Result<&[T]> {
        View::from(self).read()
    }

    /// Borrows the elements for the CPU to change, after waiting for all work queued on them. It
    /// never copies, so it is refused for [`Kind::Device`].
    #[inline]
    pub fn write(&mut self) -> Result<&mut [T]> {
        ViewMut::from(self).write()
    }

    /// Whether all work that conflicts with `access` has ended: the polling form of
    /// [`read`](Self::read) and [`write`](Self::write). For a dma-buf, that includes the work of
    /// other drivers that have put a fence on it.
    ///
    /// It waits for no queued work, unless it finds that some has failed: that stream is drained first.
    pub fn is_ready(&self, access: Access) -> Result<bool> {
        self.region.poll(access)
    }

    /// Copies a source of the same length, of any kind and on any device.
    #[inline]
    pub fn copy_from<'s>(&mut self, src: impl Into<View<'s, T>>) -> Result<()> {
        ViewMut::from(self).copy_from(src)
    }

    /// Copies a slice of the same length.
    #[inline]
    pub fn copy_from_slice(&mut self, src: &[T]) -> Result<()> {
        self.copy_from(src)
    }

    /// Copies the elements into a slice of the same length.
    #[inline]
    pub fn copy_to_slice(&self, dst: &mut [T]) -> Result<()> {
        View::from(self).copy_to_slice(dst)
    }

    /// Copies the elements into a new vector.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        View::from(self).to_vec()
    }

    /// Copies rows: a 2D copy. The first row starts at the first element on each side, so pass
    /// views to start elsewhere.
    ///
    /// ```
    /// use memhal::{Device, Kind, Rows};
    ///
    /// let mut padded = Device::best()?.alloc::<u8>(6, Kind::Device)?;
    /// let rows = Rows { width: 2, height: 2, dst_pitch: 3, src_pitch: 2 };
    /// padded.copy_rows_from(&[1, 2, 3, 4], rows)?;
    /// assert_eq!(padded.to_vec()?, [1, 2, 0, 3, 4, 0]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    pub fn copy_rows_from<'s>(&mut self, src: impl Into<View<'s, T>>, rows: Rows) -> Result<()> {
        ViewMut::from(self).copy_rows_from(src, rows)
    }

    /// Copies many ranges at once: a batched copy. All are checked first, and no two may write the
    /// same element.
    ///
    /// ```
    /// use memhal::{Device, Kind, Piece};
    ///
    /// let mut cache = Device::best()?.alloc::<u8>(4, Kind::Device)?;
    /// let pieces = [Piece { dst: 3, src: 0, len: 1 }, Piece { dst: 0, src: 1, len: 2 }];
    /// cache.copy_pieces_from(&[1, 2, 3], &pieces)?;
    /// assert_eq!(cache.to_vec()?, [2, 3, 0, 1]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    pub fn copy_pieces_from<'s>(
        &mut self,
        src: impl Into<View<'s, T>>,
        pieces: &[Piece],
    ) -> Result<()> {
        ViewMut::from(self).copy_pieces_from(src, pieces)
    }

    /// Copies ranges to other places in the same memory. No element may be written twice, or both
    /// read and written.
    pub fn copy_pieces_within(&mut self, pieces: &[Piece]) -> Result<()> {
        ViewMut::from(self).copy_pieces_within(pieces)
    }

    /// Sets every element to `value`.
    pub fn fill(&mut self, value: T) -> Result<()> {
        ViewMut::from(self).fill(value)
    }

    /// How [`copy_from`](Self::copy_from) would travel.
    pub fn route_from<'s>(&self, src: impl Into<View<'s, T>>) -> Result<Route> {
        View::from(self).route_from(src)
    }

    /// Tells the driver how this [`Kind::Managed`] memory will be used.
    pub fn advise(&self, advice: Advice) -> Result<()> {
        View::from(self).advise(advice)
    }

    /// Where its device's kernels find it, for life. Null if it is empty.
    ///
    /// memhal does not see work that uses the address, so declare that work with
    /// [`Stream::launch`](crate::Stream::launch). On memory that has never been used, this call
    /// waits for any work of its earlier owner, and writes the zeros.
    pub fn device_ptr(&self) -> Result<DevicePtr<T>> {
        View::from(self).device_ptr()
    }

    /// Where the CPU finds it, for life. Refused for [`Kind::Device`], and where that may change.
    ///
    /// It waits for no queued work, except as [`device_ptr`](Self::device_ptr) does on unused memory.
    pub fn host_ptr(&self) -> Result<NonNull<T>> {
        View::from(self).host_ptr()
    }

    /// The same bytes as elements of `U`, if their length and alignment allow it.
    pub fn cast<U: Pod>(self) -> Result<Mem<U>, Refused<Self>> {
        match Span::of(&self.region).check_cast::<U>() {
            Ok(()) => Ok(Mem::new(self.region)),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// Takes the elements from `at` into a `Mem` of their own, with no copy.
    ///
    /// The parts are tracked apart, so work on one never waits for the other. The memory is released
    /// when every part has gone. Refused where a driver orders the buffer as one unit.
    ///
    /// ```
    /// let mut head = memhal::Device::best()?.upload(&[1u8, 2, 3])?;
    /// let mut tail = head.split_off(1)?;
    /// std::thread::scope(|scope| scope.spawn(|| tail.fill(9)).join().unwrap())?;
    /// head.join(tail)?;
    /// assert_eq!(head.to_vec()?, [1, 9, 9]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let head = self.view(..at).map(|head| head.span.size());
        let tail = head.and_then(|at| self.region.split_off(at));
        tail.map(Self::new).map_err(|error| error.context(format_args!("cannot split at {at}")))
    }

    /// Takes the elements before `at` into a `Mem` of their own, and keeps the rest: the mirror image
    /// of [`split_off`](Self::split_off), for cutting chunks off in order.
    ///
    /// ```
    /// let mut rest = memhal::Device::best()?.upload(&[1u8, 2, 3])?;
    /// assert_eq!(rest.split_to(1)?.to_vec()?, [1]);
    /// assert_eq!(rest.to_vec()?, [2, 3]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    pub fn split_to(&mut self, at: usize) -> Result<Self> {
        let rest = self.split_off(at)?;
        Ok(std::mem::replace(self, rest))
    }

    /// Takes back the part that starts where this one ends, with no copy.
    pub fn join(&mut self, mut next: Self) -> Result<(), Refused<Self>> {
        let joined = self.region.join(&mut next.region);
        joined.map_err(|error| Refused::new(error.context("cannot join two parts"), next))
    }
}

impl<T: Pod> fmt::Debug for Mem<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        view::describe::<T>("Mem", Span::of(&self.region), f)
    }
}
