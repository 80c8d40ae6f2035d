//! Where each row of an image lies.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use hal::{Error, ErrorKind, Result};

use super::pixels::{MAX_PLANES, Pixels};
use super::{ColorModel, ImageFormat, PixelBlock, Plane, PlaneLayout, Rect};

/// `DRM_FORMAT_MOD_LINEAR`.
const LINEAR: u64 = 0;

/// The geometry of an image: its format, its dimensions, and an offset and a pitch for each plane.
///
/// Every layout has been checked: no size overflows, no pitch is below its row, and no two planes
/// share a byte.
///
/// ```
/// use memhal::{ImageFormat, ImageLayout, PlaneLayout};
///
/// // A camera that pads rows to 2,048 bytes, and keeps its chroma at row 1,088.
/// let planes = [0, 1088].map(|row| PlaneLayout { offset: row * 2048, pitch: 2048 });
/// let layout = ImageLayout::packed(ImageFormat::Nv12, 1920, 1080)?.with_planes(&planes)?;
/// assert_eq!(layout.planes()[1].rows(), 540);
/// # Ok::<(), memhal::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ImageLayout {
    pixels: Pixels,
    width: usize,
    height: usize,
    planes: [Plane; MAX_PLANES],
    /// What `pitched` was given, which new memory for it starts on.
    row_alignment: usize,
    /// Each plane's offset counts from a buffer of its own.
    has_separate_planes: bool,
    modifier: u64,
}

impl ImageLayout {
    /// Rows and planes that follow each other with no gap.
    ///
    /// # Errors
    ///
    /// If its size overflows.
    pub fn packed(format: ImageFormat, width: usize, height: usize) -> Result<Self> {
        Self::unplaced(Pixels::Format(format), width, height).pitched(1)
    }

    /// One packed plane of any pixel type.
    ///
    /// `u8` and `f32` get the gray formats, and arrays of three or four of them the RGB and RGBA
    /// ones. Other types have no [`format`](Self::format).
    ///
    /// # Errors
    ///
    /// If its size overflows.
    pub fn of<P: Pod>(width: usize, height: usize) -> Result<Self> {
        Self::unplaced(Pixels::of::<P>(), width, height).pitched(1)
    }

    /// Packed planes of a format that has no [`ImageFormat`], from the unit of each.
    ///
    /// ```
    /// use memhal::{ImageLayout, PixelBlock};
    ///
    /// // NV15: four samples of 10 bits in five bytes, and chroma for every second row.
    /// let blocks = [1, 2].map(|height| PixelBlock { bytes: 5, width: 4, height });
    /// assert_eq!(ImageLayout::custom(&blocks, 1920, 1080)?.size(), 3_888_000);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless there are from 1 to 4 blocks, with fields from 1
    /// to 65,535. It also fails if the size overflows.
    pub fn custom(blocks: &[PixelBlock], width: usize, height: usize) -> Result<Self> {
        Self::unplaced(Pixels::custom(blocks)?, width, height).pitched(1)
    }

    /// The same image with one plane after another, and each pitch rounded up to a multiple of
    /// `alignment` bytes, a power of two.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `alignment` is not a power of two. It also
    /// fails if the size overflows.
    pub fn pitched(mut self, alignment: usize) -> Result<Self> {
        if !alignment.is_power_of_two() {
            return Err(self.invalid(format!("an alignment of {alignment} is not a power of two")));
        }
        self.check_linear()?;
        self.row_alignment = alignment;
        self.has_separate_planes = false;
        let mut offset = 0;
        for (index, block) in self.pixels.blocks().enumerate() {
            let plane =
                self.width.div_ceil(block.width).checked_mul(block.bytes).and_then(|size| {
                    let pitch = size.checked_next_multiple_of(alignment)?;
                    Some(Plane {
                        offset,
                        pitch,
                        row_size: size,
                        rows: self.height.div_ceil(block.height),
                    })
                });
            self.planes[index] = plane.ok_or_else(|| self.overflow())?;
            offset = self.planes[index].padded_end().ok_or_else(|| self.overflow())?;
        }
        Ok(self)
    }

    /// The same image with one plane after another, given the pitch of the first.
    ///
    /// The other pitches are in proportion to it, as they are to V4L2's `bytesperline`: the same for NV12's
    /// chroma, and half for I420's.
    ///
    /// # Errors
    ///
    /// As for [`with_planes`](Self::with_planes).
    pub fn with_pitch(self, pitch: usize) -> Result<Self> {
        let (mut planes, mut offset) = (Vec::<PlaneLayout>::new(), 0usize);
        let blocks: Vec<_> = self.pixels.blocks().collect();
        for (index, (block, plane)) in blocks.iter().zip(self.planes()).enumerate() {
            let pitch = if index == 0 {
                pitch
            } else {
                let scaled = pitch
                    .checked_mul(blocks[0].width * block.bytes)
                    .ok_or_else(|| self.overflow())?;
                scaled.div_ceil(blocks[0].bytes * block.width).max(plane.row_size)
            };
            planes.push(PlaneLayout { offset, pitch });
            offset =
                Plane { offset, pitch, ..*plane }.padded_end().ok_or_else(|| self.overflow())?;
        }
        self.with_planes(&planes)
    }

    /// The same image with the caller's offset and pitch for each plane.
    ///
    /// Planes may lie in any order, or side by side within one pitch.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for the wrong number of planes, a pitch
    /// shorter than its row, planes that overlap, or an offset or pitch that is not aligned for the
    /// samples.
    pub fn with_planes(self, planes: &[PlaneLayout]) -> Result<Self> {
        Self { has_separate_planes: false, ..self }.placed(planes)
    }

    /// The same image with a buffer for each plane, as in V4L2's NV12M. Each offset counts from its own buffer.
    ///
    /// [`Image::from_buffers`](super::Image::from_buffers) lays it over them.
    ///
    /// # Errors
    ///
    /// As for [`with_planes`](Self::with_planes), except that the planes cannot overlap.
    pub fn with_separate_planes(self, planes: &[PlaneLayout]) -> Result<Self> {
        Self { has_separate_planes: true, ..self }.placed(planes)
    }

    /// The same image with a DRM format modifier, which says how its bytes are tiled or compressed.
    ///
    /// With any but 0, which is linear, only the producer's hardware knows where a pixel lies. So rows, planes,
    /// regions, image copies and allocation are refused. The memory can still be attached, shared and copied as
    /// bytes. That goes for `DRM_FORMAT_MOD_INVALID` too, which means that the modifier is unknown.
    #[must_use]
    pub fn with_modifier(self, modifier: u64) -> Self {
        Self { modifier, ..self }
    }

    /// A rectangle of it, within the same bytes.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the rectangle reaches outside the image,
    /// cuts through pixels that share their chroma, or would shift a Bayer mosaic.
    /// [`Unsupported`](crate::ErrorKind::Unsupported) unless the image is [linear](Self::with_modifier).
    pub fn region(&self, rect: Rect) -> Result<Self> {
        self.check_linear()?;
        let Rect { x, y, width, height } = rect;
        let refuse = |why| Err(Error::invalid(format!("cannot take {rect} of {self}: {why}")));
        let (right, bottom) = (x.saturating_add(width), y.saturating_add(height));
        if right > self.width || bottom > self.height {
            return refuse("they reach outside it");
        }
        let is_bayer =
            self.format().is_some_and(|format| format.color_model() == ColorModel::Bayer);
        if is_bayer && !(x | y).is_multiple_of(2) {
            return refuse("an odd corner would change the order of its colours");
        }
        let mut region = Self { width, height, ..*self };
        for (plane, block) in region.planes.iter_mut().zip(self.pixels.blocks()) {
            let cuts = |edge, step, limit| edge % step != 0 && edge != limit;
            if [x, right].iter().any(|&edge| cuts(edge, block.width, self.width))
                || [y, bottom].iter().any(|&edge| cuts(edge, block.height, self.height))
            {
                return refuse(match self.format() {
                    Some(_) => "pairs of pixels share their chroma, so its edges must be even",
                    None => "its edges cut through the blocks of a plane",
                });
            }
            plane.row_size = width.div_ceil(block.width) * block.bytes;
            plane.rows = height.div_ceil(block.height);
            if !plane.span().is_empty() {
                plane.offset += y / block.height * plane.pitch + x / block.width * block.bytes;
            }
        }
        Ok(region)
    }

    /// Its format, or `None` for a [pixel type](Self::of) that has none, and for [custom](Self::custom) planes.
    pub fn format(&self) -> Option<ImageFormat> {
        match self.pixels {
            Pixels::Format(format) => Some(format),
            Pixels::Plain { .. } | Pixels::Custom(_) => None,
        }
    }

    /// Its width in pixels.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Its height in pixels.
    pub fn height(&self) -> usize {
        self.height
    }

    /// Its planes, in the format's order.
    pub fn planes(&self) -> &[Plane] {
        &self.planes[..self.pixels.blocks().count()]
    }

    /// Its DRM format [modifier](Self::with_modifier).
    pub fn modifier(&self) -> u64 {
        self.modifier
    }

    /// How many buffers it lies in: one, unless its planes are [separate](Self::with_separate_planes).
    pub fn buffer_count(&self) -> usize {
        if self.has_separate_planes { self.planes().len() } else { 1 }
    }

    /// The bytes that memory must have to hold it: up to the last pixel of the furthest plane.
    ///
    /// Separate buffers are added up. It takes no account of a modifier.
    pub fn size(&self) -> usize {
        let sizes = (0..self.buffer_count()).map(|buffer| self.buffer_size(buffer));
        sizes.fold(0, usize::saturating_add)
    }

    /// What a buffer needs with the padding of the last row, which other libraries count on.
    pub(super) fn padded_size(&self, buffer: usize) -> usize {
        self.planes_in(buffer)
            .iter()
            .filter_map(Plane::padded_end)
            .fold(self.buffer_size(buffer), usize::max)
    }

    /// What new memory for it starts on.
    pub(super) fn alignment(&self) -> usize {
        self.row_alignment.max(self.pixels.alignment())
    }

    /// Fails unless buffers of these sizes hold it.
    pub(crate) fn check_fits(&self, sizes: impl ExactSizeIterator<Item = usize>) -> Result<()> {
        let (given, needed) = (sizes.len(), self.buffer_count());
        if given != needed {
            return Err(self.invalid(format!(
                "it lies in {needed} buffers, but {given} were given; with_separate_planes goes with from_buffers"
            )));
        }
        // What a modifier makes of the size is not known, and no pixel of such an image is ever touched.
        for (buffer, size) in sizes.enumerate().filter(|_| self.modifier == LINEAR) {
            let needed = self.buffer_size(buffer);
            if needed > size {
                let memory =
                    if given == 1 { "the memory".into() } else { format!("buffer {buffer}") };
                return Err(
                    self.invalid(format!("it needs {needed} bytes, and {memory} has {size}"))
                );
            }
        }
        Ok(())
    }

    pub(crate) fn check_linear(&self) -> Result<()> {
        match self.modifier {
            LINEAR => Ok(()),
            modifier => Err(Error::unsupported(format!(
                "{self} has the modifier {modifier:#x}, so it is tiled or compressed and has no rows; ask its \
                 producer for linear frames"
            ))),
        }
    }

    fn planes_in(&self, buffer: usize) -> &[Plane] {
        if self.has_separate_planes { &self.planes[buffer..=buffer] } else { self.planes() }
    }

    fn buffer_size(&self, buffer: usize) -> usize {
        self.planes_in(buffer).iter().map(|plane| plane.span().end).max().unwrap_or(0)
    }

    pub(super) fn plane(&self, index: usize) -> Result<&Plane> {
        self.check_linear()?;
        let planes = self.planes();
        planes.get(index).ok_or_else(|| {
            Error::invalid(format!("{self} has no plane {index}: it has {}", planes.len()))
        })
    }

    /// The bytes of row `y` of a plane.
    pub(super) fn row(&self, index: usize, y: usize) -> Result<Range<usize>> {
        let plane = self.plane(index)?;
        if y >= plane.rows {
            return Err(Error::invalid(format!(
                "plane {index} of {self} has no row {y}: it has {}",
                plane.rows
            )));
        }
        let start = if plane.row_size == 0 { 0 } else { plane.offset + y * plane.pitch };
        Ok(start..start + plane.row_size)
    }

    /// Its bytes, if its rows and planes follow each other with no gap.
    pub(super) fn as_one_run(&self) -> Option<Range<usize>> {
        if self.buffer_count() > 1 {
            return None;
        }
        let start = self.planes[0].span().start;
        self.planes().iter().try_fold(start..start, |run, plane| {
            let span = plane.span();
            (span.start == run.end && span.len() == plane.rows * plane.row_size)
                .then_some(start..span.end)
        })
    }

    /// Whether the two differ only in offsets and pitches.
    pub(super) fn is_same_picture(&self, other: &Self) -> bool {
        (self.pixels, self.width, self.height) == (other.pixels, other.width, other.height)
    }

    fn unplaced(pixels: Pixels, width: usize, height: usize) -> Self {
        let planes = [Plane::UNUSED; MAX_PLANES];
        Self {
            pixels,
            width,
            height,
            planes,
            row_alignment: 1,
            has_separate_planes: false,
            modifier: LINEAR,
        }
    }

    fn placed(mut self, planes: &[PlaneLayout]) -> Result<Self> {
        let (given, needed) = (planes.len(), self.planes().len());
        if given != needed {
            return Err(self.invalid(format!("it has {needed} planes, but {given} were given")));
        }
        for (plane, &PlaneLayout { offset, pitch }) in self.planes.iter_mut().zip(planes) {
            *plane = Plane { offset, pitch, ..*plane };
        }
        self.row_alignment = 1;
        self.check().map(|()| self)
    }

    fn check(&self) -> Result<()> {
        let (planes, alignment) = (self.planes(), self.alignment());
        for (index, plane) in planes.iter().enumerate() {
            let Plane { offset, pitch, row_size, .. } = *plane;
            if pitch < row_size {
                return Err(self.invalid(format!(
                    "the pitch of plane {index} is {pitch} bytes, but each row has {row_size}"
                )));
            }
            if (offset | pitch) % alignment != 0 {
                return Err(self.invalid(format!(
                    "the offset and pitch of plane {index} must be multiples of {alignment} bytes"
                )));
            }
            plane.padded_end().ok_or_else(|| self.overflow())?;
            if !self.has_separate_planes
                && let Some(other) =
                    planes[..index].iter().position(|other| !other.is_apart_from(plane))
            {
                return Err(self.invalid(format!("planes {other} and {index} overlap")));
            }
        }
        Ok(())
    }

    fn invalid(&self, why: String) -> Error {
        Error::invalid(format!("cannot lay out {self}: {why}"))
    }

    pub(super) fn overflow(&self) -> Error {
        Error::new(ErrorKind::TooLarge, format!("cannot lay out {self}: its size overflows"))
    }
}

/// Reads like `1920x1080 nv12`.
impl fmt::Display for ImageLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{} {}", self.width, self.height, self.pixels)
    }
}

impl fmt::Debug for ImageLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} in {:?}", self.planes())
    }
}
