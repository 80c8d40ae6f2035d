//! Ranges of memory, borrowed for writing.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr::NonNull;

use bytemuck::Pod;
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Access, Kind, Piece, Result, Rows};

use super::{Device, DevicePtr, Mem, View};
use crate::storage::Span;
use crate::transfer::{self, Op, Target};

/// Elements borrowed for writing: the destination of any copy.
///
/// Calls that take one also take a `&mut Mem`, an [`&Untracked`](crate::Untracked), or a mutable
/// slice or vector. The copies here block; [`Stream`](crate::Stream) has the queued ones.
///
/// ```
/// let mut mem = memhal::Device::best()?.upload(&[0u8; 5])?;
/// mem.view_mut(1..3)?.copy_from(&[7, 8])?;
/// mem.view_mut(4..)?.fill(9)?;
/// assert_eq!(mem.to_vec()?, [0, 7, 8, 0, 9]);
/// # Ok::<(), memhal::Error>(())
/// ```
pub struct ViewMut<'a, T> {
    pub(crate) span: Span<'a>,
    elements: PhantomData<&'a mut [T]>,
}

impl<'a, T: Pod> ViewMut<'a, T> {
    #[inline]
    pub(crate) fn new(span: Span<'a>) -> Self {
        Self { span, elements: PhantomData }
    }

    /// Returns the number of elements.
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
        View::<T>::new(self.span).device()
    }

    /// Returns the address at which its device's kernels find the first element.
    ///
    /// # Errors
    ///
    /// As for [`Mem::device_ptr`].
    pub fn device_ptr(&self) -> Result<DevicePtr<T>> {
        View::from(self).device_ptr()
    }

    /// Copies the elements into a new vector.
    ///
    /// # Errors
    ///
    /// As for [`Mem::to_vec`].
    pub fn to_vec(&self) -> Result<Vec<T>> {
        View::from(self).to_vec()
    }

    /// Borrows a range of the elements for reading.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the range is out of bounds.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.span.narrow::<T>(range).map(View::new)
    }

    /// Borrows a range of the elements for writing.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the range is out of bounds.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.span.narrow::<T>(range).map(ViewMut::new)
    }

    /// Views the same bytes as elements of `U`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] unless their length and alignment allow it.
    pub fn cast<U: Pod>(self) -> Result<ViewMut<'a, U>> {
        self.span.check_cast::<U>().map(|()| ViewMut::new(self.span))
    }

    /// Borrows the elements as a mutable slice, after waiting for all work on them.
    ///
    /// # Errors
    ///
    /// As for [`Mem::write`].
    #[inline]
    pub fn write(self) -> Result<&'a mut [T]> {
        // SAFETY: all work has ended, and the borrow that the view held bars all else for `'a`.
        Ok(unsafe { transfer::borrow::<T>(self.span, Access::Write)?.as_mut() })
    }

    /// Copies a source of the same length.
    ///
    /// # Errors
    ///
    /// As for [`Mem::copy_from`].
    #[inline]
    pub fn copy_from<'s>(&mut self, src: impl Into<View<'s, T>>) -> Result<()> {
        transfer::copy_flat::<T>(self.span, src.into().span)
    }

    /// Copies a slice of the same length.
    ///
    /// # Errors
    ///
    /// As for [`Mem::copy_from_slice`].
    #[inline]
    pub fn copy_from_slice(&mut self, src: &[T]) -> Result<()> {
        self.copy_from(src)
    }

    /// Copies rows: a 2D copy.
    ///
    /// # Errors
    ///
    /// As for [`Mem::copy_rows_from`].
    pub fn copy_rows_from<'s>(&mut self, src: impl Into<View<'s, T>>, rows: Rows) -> Result<()> {
        transfer::execute(&Op::rows::<T>(self.span, src.into().span, rows)?, Target::Caller)
    }

    /// Copies many ranges at once.
    ///
    /// # Errors
    ///
    /// As for [`Mem::copy_pieces_from`].
    pub fn copy_pieces_from<'s>(
        &mut self,
        src: impl Into<View<'s, T>>,
        pieces: &[Piece],
    ) -> Result<()> {
        transfer::execute(&Op::pieces::<T>(self.span, src.into().span, pieces)?, Target::Caller)
    }

    /// Copies ranges to other places in the same memory.
    ///
    /// # Errors
    ///
    /// As for [`Mem::copy_pieces_within`].
    pub fn copy_pieces_within(&mut self, pieces: &[Piece]) -> Result<()> {
        transfer::execute(&Op::within::<T>(self.span, pieces)?, Target::Caller)
    }

    /// Sets every element to `value`.
    ///
    /// # Errors
    ///
    /// As for [`Mem::fill`].
    pub fn fill(&mut self, value: T) -> Result<()> {
        transfer::execute(&Op::fill(self.span, bytemuck::bytes_of(&value))?, Target::Caller)
    }
}

impl<T: Pod> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        super::view::describe::<T>("ViewMut", self.span, f)
    }
}

impl<'a, T: Pod> From<&'a mut Mem<T>> for ViewMut<'a, T> {
    #[inline]
    fn from(mem: &'a mut Mem<T>) -> Self {
        Self::new(Span::of(&mem.region))
    }
}

impl<'a, T: Pod> From<&'a mut ViewMut<'_, T>> for ViewMut<'a, T> {
    fn from(view: &'a mut ViewMut<'_, T>) -> Self {
        Self::new(view.span)
    }
}

impl<'a, T: Pod> From<&'a mut [T]> for ViewMut<'a, T> {
    #[inline]
    fn from(slice: &'a mut [T]) -> Self {
        let size = size_of_val(slice);
        // SAFETY: the view holds the exclusive borrow.
        Self::new(unsafe { Span::of_slice(NonNull::from(slice).cast(), size) })
    }
}

impl<'a, T: Pod, const N: usize> From<&'a mut [T; N]> for ViewMut<'a, T> {
    fn from(array: &'a mut [T; N]) -> Self {
        array.as_mut_slice().into()
    }
}

impl<'a, T: Pod> From<&'a mut Vec<T>> for ViewMut<'a, T> {
    fn from(vector: &'a mut Vec<T>) -> Self {
        vector.as_mut_slice().into()
    }
}
