//! Images: a checked [`ImageLayout`] over bytes of any kind.

mod format;
mod fourcc;
mod geometry;
mod layout;
mod names;
mod pixels;
mod view;

use std::alloc::Layout;

use bytemuck::Pod;
use hal::Result;

pub use self::format::{ColorModel, ImageFormat, SampleType};
pub use self::geometry::{PixelBlock, Plane, PlaneLayout, Rect};
pub use self::layout::ImageLayout;
pub use self::view::{ImageView, ImageViewMut};
use crate::api::{AllocOptions, Device, Mem, Refused, View, ViewMut};
use crate::storage::{Contents, Span};

/// An image that owns its memory, of any kind and on any device.
///
/// Work on it is ordered like work on its [`Mem`]. [`ImageView`] and [`ImageViewMut`] are the
/// borrowed forms, which also lie over views and plain slices.
///
/// ```
/// use memhal::{Device, ImageFormat, ImageLayout, Kind, Rect};
///
/// let device = Device::best()?;
/// let packed = ImageLayout::packed(ImageFormat::Rgb8, 640, 480)?;
/// let mut frame = device.alloc_image(packed, Kind::Pinned)?;
/// frame.row_mut::<[u8; 3]>(0, 10)?[20] = [255, 0, 0];
///
/// let mut crop = device.alloc_image(ImageLayout::of::<[u8; 3]>(32, 32)?.pitched(256)?, Kind::Device)?;
/// crop.copy_from(frame.region(Rect { x: 20, y: 10, width: 32, height: 32 })?)?;
/// assert_eq!(crop.mem().to_vec()?[..3], [255, 0, 0]);
/// # Ok::<(), memhal::Error>(())
/// ```
#[derive(Debug)]
pub struct Image {
    /// As many as the layout has, which is at least one.
    buffers: Vec<Mem<u8>>,
    layout: ImageLayout,
}

impl Device {
    /// Allocates a zeroed image, with the padding of its last row. The rows of a
    /// [pitched](ImageLayout::pitched) one start on multiples of its alignment.
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc). [`Unsupported`](crate::ErrorKind::Unsupported) unless the layout is
    /// [linear](ImageLayout::with_modifier).
    pub fn alloc_image(
        &self,
        layout: ImageLayout,
        options: impl Into<AllocOptions>,
    ) -> Result<Image> {
        layout.check_linear()?;
        let options = options.into();
        let buffers = (0..layout.buffer_count()).map(|buffer| {
            let bytes = Layout::from_size_align(layout.padded_size(buffer), layout.alignment());
            self.alloc_layout(bytes.map_err(|_| layout.overflow())?, options, Contents::Zeros)
        });
        Ok(Image { buffers: buffers.collect::<Result<_>>()?, layout })
    }
}

impl Image {
    /// Lays `layout` over the bytes of `mem`, if they are enough.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the layout needs more bytes than there
    /// are. The memory is given back.
    pub fn new<T: Pod>(mem: Mem<T>, layout: ImageLayout) -> Result<Self, Refused<Mem<T>>> {
        match layout.check_fits([mem.region.size()].into_iter()) {
            Ok(()) => Ok(Self::over(Mem::new(mem.region), layout)),
            Err(error) => Err(Refused::new(error, mem)),
        }
    }

    /// Lays `layout` over a buffer for each of its [separate planes](ImageLayout::with_separate_planes).
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for the wrong number of buffers, or one that is too short.
    /// They are given back.
    pub fn from_buffers(
        buffers: Vec<Mem<u8>>,
        layout: ImageLayout,
    ) -> Result<Self, Refused<Vec<Mem<u8>>>> {
        match layout.check_fits(buffers.iter().map(Mem::len)) {
            Ok(()) => Ok(Self { buffers, layout }),
            Err(error) => Err(Refused::new(error, buffers)),
        }
    }

    /// Its geometry.
    pub fn layout(&self) -> &ImageLayout {
        &self.layout
    }

    /// Its memory, which the layout's offsets count from. Of several [buffers](Self::buffers), it is the first.
    pub fn mem(&self) -> &Mem<u8> {
        &self.buffers[0]
    }

    /// Its memory, to write, attach, release or acquire. If it is made too short for the layout,
    /// using the image is an error.
    pub fn mem_mut(&mut self) -> &mut Mem<u8> {
        &mut self.buffers[0]
    }

    /// Gives up the layout. For separate planes use [`into_buffers`](Self::into_buffers): this keeps only the first.
    pub fn into_mem(mut self) -> Mem<u8> {
        self.buffers.swap_remove(0)
    }

    /// All its memory: one buffer, or one for each [separate plane](ImageLayout::with_separate_planes).
    pub fn buffers(&self) -> &[Mem<u8>] {
        &self.buffers
    }

    /// The same, to write, attach, release or acquire.
    pub fn buffers_mut(&mut self) -> &mut [Mem<u8>] {
        &mut self.buffers
    }

    /// Gives up the layout, and keeps every buffer.
    pub fn into_buffers(self) -> Vec<Mem<u8>> {
        self.buffers
    }

    /// The bytes from the first pixel of a plane to its last. Their
    /// [`device_ptr`](View::device_ptr) and [`host_ptr`](View::host_ptr) are the plane's addresses.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if there is no such plane.
    pub fn plane(&self, index: usize) -> Result<View<'_, u8>> {
        ImageView::from(self).plane(index)
    }

    /// The same for writing, as [`Launch::write`](crate::Launch::write) takes it.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if there is no such plane.
    pub fn plane_mut(&mut self, index: usize) -> Result<ViewMut<'_, u8>> {
        ImageViewMut::from(self).into_plane(index)
    }

    /// Borrows row `y` of a plane for the CPU, without its padding, as [`Mem::read`] does. `P` is
    /// any type that the row is a whole number of: a pixel, a sample or a byte.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if there is no such plane or row, or the row
    /// is not a whole number of aligned `P`. Otherwise as for [`Mem::read`].
    pub fn row<P: Pod>(&self, plane: usize, y: usize) -> Result<&[P]> {
        ImageView::from(self).row(plane, y)
    }

    /// The same for writing, as [`Mem::write`] does.
    ///
    /// # Errors
    ///
    /// As for [`row`](Self::row) and [`Mem::write`].
    pub fn row_mut<P: Pod>(&mut self, plane: usize, y: usize) -> Result<&mut [P]> {
        ImageViewMut::from(self).into_row(plane, y)
    }

    /// A [rectangle](ImageLayout::region) of it, for reading.
    ///
    /// # Errors
    ///
    /// As for [`ImageLayout::region`](ImageLayout::region).
    pub fn region(&self, rect: Rect) -> Result<ImageView<'_>> {
        ImageView::from(self).region(rect)
    }

    /// A [rectangle](ImageLayout::region) of it, for writing.
    ///
    /// # Errors
    ///
    /// As for [`ImageLayout::region`](ImageLayout::region).
    pub fn region_mut(&mut self, rect: Rect) -> Result<ImageViewMut<'_>> {
        self.region(rect).map(ImageViewMut::exclusive)
    }

    /// Copies an image of the same format and dimensions, with any pitches, of any kind and on any
    /// device. Padding is left as it is. [`Stream::copy_image`](crate::Stream::copy_image) queues it.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the formats or dimensions differ.
    /// Otherwise as for [`Mem::copy_from`].
    pub fn copy_from<'s>(&mut self, src: impl Into<ImageView<'s>>) -> Result<()> {
        ImageViewMut::from(self).copy_from(src)
    }

    /// Copies one rectangle of it to another of the same size. They must not overlap.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the rectangles differ in size or overlap,
    /// and as for [`ImageLayout::region`].
    pub fn copy_region_within(&mut self, dst: Rect, src: Rect) -> Result<()> {
        ImageViewMut::from(self).copy_region_within(dst, src)
    }

    /// For a `layout` of one buffer.
    pub(crate) fn over(mem: Mem<u8>, layout: ImageLayout) -> Self {
        Self { buffers: vec![mem], layout }
    }
}

impl<'a> From<&'a Image> for ImageView<'a> {
    fn from(image: &'a Image) -> Self {
        Self::over(|index| Span::of(&image.buffers[index].region), image.layout)
    }
}

impl<'a> From<&'a mut Image> for ImageViewMut<'a> {
    fn from(image: &'a mut Image) -> Self {
        Self::exclusive(ImageView::from(&*image))
    }
}
