//! Borrowed images, and copies between them.

use bytemuck::Pod;
use hal::{Error, Result, Rows};
use smallvec::{SmallVec, smallvec};

use super::{ImageLayout, Rect};
use crate::api::{Stream, View, ViewMut};
use crate::storage::Span;
use crate::transfer::{self, Op, Target};

/// An image borrowed for reading: the source of an image copy.
///
/// Calls that take one also take an [`&Image`](super::Image).
///
/// ```
/// use memhal::{ImageFormat, ImageLayout, ImageView};
///
/// let bytes = [1u8, 2, 0, 0, 3, 4];
/// let layout = ImageLayout::packed(ImageFormat::Gray8, 2, 2)?.pitched(4)?;
/// assert_eq!(ImageView::new(&bytes, layout)?.row::<u8>(0, 1)?, [3, 4]);
/// # Ok::<(), memhal::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ImageView<'a> {
    pub(super) bytes: View<'a, u8>,
    pub(super) layout: ImageLayout,
}

impl<'a> ImageView<'a> {
    /// Lays `layout` over the bytes of any memory, view or slice, if they are enough.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the layout needs more bytes than there
    /// are.
    pub fn new<T: Pod>(mem: impl Into<View<'a, T>>, layout: ImageLayout) -> Result<Self> {
        let span = mem.into().span;
        layout.check_fits(span.size()).map(|()| Self { bytes: View::new(span), layout })
    }

    /// Its geometry.
    pub fn layout(&self) -> &ImageLayout {
        &self.layout
    }

    /// The bytes of a plane. See [`Image::plane`](super::Image::plane).
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if there is no such plane.
    pub fn plane(&self, index: usize) -> Result<View<'a, u8>> {
        self.bytes.view(self.layout.plane(index)?.span())
    }

    /// Borrows a row for the CPU. See [`Image::row`](super::Image::row).
    ///
    /// # Errors
    ///
    /// As for [`Image::row`](super::Image::row).
    pub fn row<P: Pod>(&self, plane: usize, y: usize) -> Result<&'a [P]> {
        self.bytes.view(self.layout.row(plane, y)?)?.cast()?.read()
    }

    /// A [rectangle](ImageLayout::region) of it.
    ///
    /// # Errors
    ///
    /// As for [`ImageLayout::region`](ImageLayout::region).
    pub fn region(&self, rect: Rect) -> Result<Self> {
        Self::new(self.bytes, self.layout.region(rect)?)
    }
}

/// An image borrowed for writing: the destination of an image copy.
///
/// Calls that take one also take an [`&mut Image`](super::Image). To read it, make an [`ImageView`]
/// from a reference to it.
#[derive(Debug)]
pub struct ImageViewMut<'a> {
    pub(super) bytes: ViewMut<'a, u8>,
    pub(super) layout: ImageLayout,
}

impl<'a> ImageViewMut<'a> {
    /// Lays `layout` over the bytes of any memory, view or slice, if they are enough.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the layout needs more bytes than there
    /// are.
    pub fn new<T: Pod>(mem: impl Into<ViewMut<'a, T>>, layout: ImageLayout) -> Result<Self> {
        let span = mem.into().span;
        layout.check_fits(span.size()).map(|()| Self { bytes: ViewMut::new(span), layout })
    }

    /// Its geometry.
    pub fn layout(&self) -> &ImageLayout {
        &self.layout
    }

    /// The bytes of a plane. See [`Image::plane_mut`](super::Image::plane_mut).
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if there is no such plane.
    pub fn plane_mut(&mut self, index: usize) -> Result<ViewMut<'_, u8>> {
        ImageViewMut::from(self).into_plane(index)
    }

    /// Borrows a row for the CPU. See [`Image::row_mut`](super::Image::row_mut).
    ///
    /// # Errors
    ///
    /// As for [`Image::row_mut`](super::Image::row_mut).
    pub fn row_mut<P: Pod>(&mut self, plane: usize, y: usize) -> Result<&mut [P]> {
        ImageViewMut::from(self).into_row(plane, y)
    }

    /// A [rectangle](ImageLayout::region) of it.
    ///
    /// # Errors
    ///
    /// As for [`ImageLayout::region`](ImageLayout::region).
    pub fn region_mut(&mut self, rect: Rect) -> Result<ImageViewMut<'_>> {
        ImageViewMut::new(&mut self.bytes, self.layout.region(rect)?)
    }

    /// Copies another image. See [`Image::copy_from`](super::Image::copy_from).
    ///
    /// # Errors
    ///
    /// As for [`Image::copy_from`](super::Image::copy_from).
    pub fn copy_from<'s>(&mut self, src: impl Into<ImageView<'s>>) -> Result<()> {
        let src = src.into();
        plan((self.bytes.span, &self.layout), (src.bytes.span, &src.layout))?
            .iter()
            .try_for_each(|op| transfer::execute(op, Target::Caller))
    }

    /// Copies a rectangle to another place in it. See
    /// [`Image::copy_region_within`](super::Image::copy_region_within).
    ///
    /// # Errors
    ///
    /// As for [`Image::copy_region_within`](super::Image::copy_region_within).
    pub fn copy_region_within(&mut self, dst: Rect, src: Rect) -> Result<()> {
        let (to, from) = (self.layout.region(dst)?, self.layout.region(src)?);
        if to.is_same_picture(&from)
            && dst.x.abs_diff(src.x) < src.width
            && dst.y.abs_diff(src.y) < src.height
        {
            return Err(Error::invalid(format!(
                "cannot copy {src} to {dst}: they overlap; copy through another image"
            )));
        }
        plan((self.bytes.span, &to), (self.bytes.span, &from))?
            .iter()
            .try_for_each(|op| transfer::execute(op, Target::Caller))
    }

    pub(super) fn into_plane(self, index: usize) -> Result<ViewMut<'a, u8>> {
        self.bytes.span.narrow::<u8>(self.layout.plane(index)?.span()).map(ViewMut::new)
    }

    pub(super) fn into_row<P: Pod>(self, plane: usize, y: usize) -> Result<&'a mut [P]> {
        ViewMut::<u8>::new(self.bytes.span.narrow::<u8>(self.layout.row(plane, y)?)?)
            .cast()?
            .write()
    }
}

impl Stream {
    /// Copies an image, as [`Image::copy_from`](super::Image::copy_from) does, ordered like
    /// [`copy`](Self::copy).
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the formats or dimensions differ.
    /// Otherwise as for [`copy`](Self::copy).
    pub fn copy_image<'d, 's>(
        &self,
        dst: impl Into<ImageViewMut<'d>>,
        src: impl Into<ImageView<'s>>,
    ) -> Result<()> {
        let (dst, src) = (dst.into(), src.into());
        plan((dst.bytes.span, &dst.layout), (src.bytes.span, &src.layout))?
            .iter()
            .try_for_each(|op| self.execute(op))
    }
}

/// A copy for each plane, all checked before any is made.
fn plan<'a>(
    (dst, to): (Span<'a>, &ImageLayout),
    (src, from): (Span<'a>, &ImageLayout),
) -> Result<SmallVec<[Op<'a>; 3]>> {
    if !to.is_same_picture(from) {
        return Err(Error::invalid(format!(
            "cannot copy {from} into {to}: a copy neither converts nor scales"
        )));
    }
    if let Some((to, from)) = to.as_one_run().zip(from.as_one_run()) {
        return Ok(smallvec![Op::flat::<u8>(dst.narrow::<u8>(to)?, src.narrow::<u8>(from)?)?]);
    }
    let planes = to.planes().iter().zip(from.planes());
    planes
        .map(|(to, from)| {
            let (width, height) = (to.row_size(), to.rows());
            let rows = Rows { width, height, dst_pitch: to.pitch(), src_pitch: from.pitch() };
            Op::rows::<u8>(dst.narrow::<u8>(to.span())?, src.narrow::<u8>(from.span())?, rows)
        })
        .collect()
}

impl<'a> From<&ImageView<'a>> for ImageView<'a> {
    fn from(view: &ImageView<'a>) -> Self {
        *view
    }
}

impl<'a> From<&'a ImageViewMut<'_>> for ImageView<'a> {
    fn from(view: &'a ImageViewMut<'_>) -> Self {
        Self { bytes: View::from(&view.bytes), layout: view.layout }
    }
}

impl<'a> From<&'a mut ImageViewMut<'_>> for ImageViewMut<'a> {
    fn from(view: &'a mut ImageViewMut<'_>) -> Self {
        Self { bytes: ViewMut::from(&mut view.bytes), layout: view.layout }
    }
}
