//! Borrowed images, and copies between them.

use std::marker::PhantomData;

use bytemuck::Pod;
use hal::{Error, Result, Rows};
use smallvec::{SmallVec, smallvec};

use super::pixels::MAX_PLANES;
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
    /// For each plane, the buffer that its offset counts from.
    buffers: [View<'a, u8>; MAX_PLANES],
    layout: ImageLayout,
}

impl<'a> ImageView<'a> {
    /// Lays `layout` over the bytes of any memory, view or slice, if they are enough.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the layout needs more bytes than there
    /// are.
    pub fn new<T: Pod>(mem: impl Into<View<'a, T>>, layout: ImageLayout) -> Result<Self> {
        Self::from_buffers([mem], layout)
    }

    /// Lays `layout` over a buffer for each of its [separate planes](ImageLayout::with_separate_planes).
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for the wrong number of buffers, or one that is too short.
    pub fn from_buffers<T: Pod>(
        buffers: impl IntoIterator<Item = impl Into<View<'a, T>>>,
        layout: ImageLayout,
    ) -> Result<Self> {
        Self::checked(buffers.into_iter().map(|buffer| buffer.into().span), layout)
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
        self.plane_span(index).map(View::new)
    }

    /// Borrows a row for the CPU. See [`Image::row`](super::Image::row).
    ///
    /// # Errors
    ///
    /// As for [`Image::row`](super::Image::row).
    pub fn row<P: Pod>(&self, plane: usize, y: usize) -> Result<&'a [P]> {
        View::<u8>::new(self.row_span(plane, y)?).cast()?.read()
    }

    /// A [rectangle](ImageLayout::region) of it.
    ///
    /// # Errors
    ///
    /// As for [`ImageLayout::region`](ImageLayout::region).
    pub fn region(&self, rect: Rect) -> Result<Self> {
        let spans = self.buffers[..self.layout.buffer_count()].iter().map(|buffer| buffer.span);
        Self::checked(spans, self.layout.region(rect)?)
    }

    /// `buffer` gives each of the layout's buffers, by its index.
    pub(super) fn over(buffer: impl Fn(usize) -> Span<'a>, layout: ImageLayout) -> Self {
        let last = layout.buffer_count() - 1;
        Self { buffers: std::array::from_fn(|plane| View::new(buffer(plane.min(last)))), layout }
    }

    fn checked(spans: impl Iterator<Item = Span<'a>>, layout: ImageLayout) -> Result<Self> {
        let spans: SmallVec<[_; MAX_PLANES]> = spans.collect();
        layout.check_fits(spans.iter().map(|span| span.size()))?;
        Ok(Self::over(|index| spans[index], layout))
    }

    fn plane_span(&self, index: usize) -> Result<Span<'a>> {
        let bytes = self.layout.plane(index)?.span();
        self.buffers[index].span.narrow::<u8>(bytes)
    }

    fn row_span(&self, plane: usize, y: usize) -> Result<Span<'a>> {
        let bytes = self.layout.row(plane, y)?;
        self.buffers[plane].span.narrow::<u8>(bytes)
    }
}

/// An image borrowed for writing: the destination of an image copy.
///
/// Calls that take one also take an [`&mut Image`](super::Image). To read it, make an [`ImageView`]
/// from a reference to it.
#[derive(Debug)]
pub struct ImageViewMut<'a> {
    /// Its buffers were borrowed exclusively.
    image: ImageView<'a>,
    borrow: PhantomData<ViewMut<'a, u8>>,
}

impl<'a> ImageViewMut<'a> {
    /// Lays `layout` over the bytes of any memory, view or slice, if they are enough.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the layout needs more bytes than there
    /// are.
    pub fn new<T: Pod>(mem: impl Into<ViewMut<'a, T>>, layout: ImageLayout) -> Result<Self> {
        Self::from_buffers([mem], layout)
    }

    /// Lays `layout` over a buffer for each of its [separate planes](ImageLayout::with_separate_planes).
    ///
    /// # Errors
    ///
    /// As for [`ImageView::from_buffers`].
    pub fn from_buffers<T: Pod>(
        buffers: impl IntoIterator<Item = impl Into<ViewMut<'a, T>>>,
        layout: ImageLayout,
    ) -> Result<Self> {
        ImageView::checked(buffers.into_iter().map(|buffer| buffer.into().span), layout)
            .map(Self::exclusive)
    }

    /// Its geometry.
    pub fn layout(&self) -> &ImageLayout {
        &self.image.layout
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
        self.image.region(rect).map(Self::exclusive)
    }

    /// Copies another image. See [`Image::copy_from`](super::Image::copy_from).
    ///
    /// # Errors
    ///
    /// As for [`Image::copy_from`](super::Image::copy_from).
    pub fn copy_from<'s>(&mut self, src: impl Into<ImageView<'s>>) -> Result<()> {
        plan(&self.image, &src.into())?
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
        let (to, from) = (self.image.region(dst)?, self.image.region(src)?);
        if to.layout.is_same_picture(&from.layout)
            && dst.x.abs_diff(src.x) < src.width
            && dst.y.abs_diff(src.y) < src.height
        {
            return Err(Error::invalid(format!(
                "cannot copy {src} to {dst}: they overlap; copy through another image"
            )));
        }
        plan(&to, &from)?.iter().try_for_each(|op| transfer::execute(op, Target::Caller))
    }

    /// For a view whose buffers the caller has borrowed exclusively.
    pub(super) fn exclusive(image: ImageView<'a>) -> Self {
        Self { image, borrow: PhantomData }
    }

    pub(super) fn into_plane(self, index: usize) -> Result<ViewMut<'a, u8>> {
        self.image.plane_span(index).map(ViewMut::new)
    }

    pub(super) fn into_row<P: Pod>(self, plane: usize, y: usize) -> Result<&'a mut [P]> {
        ViewMut::<u8>::new(self.image.row_span(plane, y)?).cast()?.write()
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
        plan(&dst.into().image, &src.into())?.iter().try_for_each(|op| self.execute(op))
    }
}

/// A copy for each plane, all checked before any is made.
fn plan<'a>(dst: &ImageView<'a>, src: &ImageView<'a>) -> Result<SmallVec<[Op<'a>; 3]>> {
    let (to, from) = (&dst.layout, &src.layout);
    to.check_linear().and(from.check_linear())?;
    if !to.is_same_picture(from) {
        return Err(Error::invalid(format!(
            "cannot copy {from} into {to}: a copy neither converts nor scales"
        )));
    }
    if let Some((to, from)) = to.as_one_run().zip(from.as_one_run()) {
        let (dst, src) = (dst.buffers[0].span, src.buffers[0].span);
        return Ok(smallvec![Op::flat::<u8>(dst.narrow::<u8>(to)?, src.narrow::<u8>(from)?)?]);
    }
    let planes = to.planes().iter().zip(from.planes()).enumerate();
    planes
        .map(|(index, (to, from))| {
            let (width, height) = (to.row_size(), to.rows());
            let rows = Rows { width, height, dst_pitch: to.pitch(), src_pitch: from.pitch() };
            Op::rows::<u8>(dst.plane_span(index)?, src.plane_span(index)?, rows)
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
        view.image
    }
}

impl<'a> From<&'a mut ImageViewMut<'_>> for ImageViewMut<'a> {
    fn from(view: &'a mut ImageViewMut<'_>) -> Self {
        Self::exclusive(view.image)
    }
}
