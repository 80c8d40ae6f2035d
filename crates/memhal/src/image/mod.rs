//! Images: a checked [`ImageLayout`] over bytes of any kind.

mod format;
mod geometry;
mod layout;
mod view;

use std::alloc::Layout;

use bytemuck::Pod;
use hal::Result;

pub use self::format::{ColorModel, ImageFormat, SampleType};
pub use self::geometry::{Plane, PlaneLayout, Rect};
pub use self::layout::ImageLayout;
pub use self::view::{ImageView, ImageViewMut};
use crate::api::{AllocOptions, Device, Mem, Refused, View, ViewMut};
use crate::storage::Contents;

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
    mem: Mem<u8>,
    layout: ImageLayout,
}

impl Device {
    /// Allocates a zeroed image, with the padding of its last row. The rows of a
    /// [pitched](ImageLayout::pitched) one start on multiples of its alignment.
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc).
    pub fn alloc_image(
        &self,
        layout: ImageLayout,
        options: impl Into<AllocOptions>,
    ) -> Result<Image> {
        let bytes = Layout::from_size_align(layout.padded_size(), layout.alignment())
            .map_err(|_| layout.overflow())?;
        let mem = self.alloc_layout(bytes, options.into(), Contents::Zeros)?;
        Ok(Image { mem, layout })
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
        match layout.check_fits(mem.region.size()) {
            Ok(()) => Ok(Self { mem: Mem::new(mem.region), layout }),
            Err(error) => Err(Refused::new(error, mem)),
        }
    }

    /// Its geometry.
    pub fn layout(&self) -> &ImageLayout {
        &self.layout
    }

    /// Its memory, which the layout's offsets count from.
    pub fn mem(&self) -> &Mem<u8> {
        &self.mem
    }

    /// Its memory, to write, attach, release or acquire. If it is made too short for the layout,
    /// using the image is an error.
    pub fn mem_mut(&mut self) -> &mut Mem<u8> {
        &mut self.mem
    }

    /// Gives up the layout.
    pub fn into_mem(self) -> Mem<u8> {
        self.mem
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
        ImageViewMut::new(&mut self.mem, self.layout.region(rect)?)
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
}

impl<'a> From<&'a Image> for ImageView<'a> {
    fn from(image: &'a Image) -> Self {
        Self { bytes: View::from(&image.mem), layout: image.layout }
    }
}

impl<'a> From<&'a mut Image> for ImageViewMut<'a> {
    fn from(image: &'a mut Image) -> Self {
        Self { bytes: ViewMut::from(&mut image.mem), layout: image.layout }
    }
}
