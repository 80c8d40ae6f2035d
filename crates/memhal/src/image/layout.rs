//! Where each row of an image lies.

use std::any::TypeId;
use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use hal::{Error, ErrorKind, Result};

use super::format::Block;
use super::{ColorModel, ImageFormat, Plane, PlaneLayout, Rect};

const MAX_PLANES: usize = 3;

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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Pixels {
    Format(ImageFormat),
    Plain { size: usize, alignment: usize },
}

impl Pixels {
    fn blocks(self) -> impl Iterator<Item = Block> {
        let (format, plain) = match self {
            Pixels::Format(format) => (Some(format), None),
            Pixels::Plain { size, .. } => (None, Some(Block::pixel(size))),
        };
        format.into_iter().flat_map(ImageFormat::blocks).chain(plain)
    }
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
        let known = [
            (TypeId::of::<u8>(), ImageFormat::Gray8),
            (TypeId::of::<f32>(), ImageFormat::Gray32f),
            (TypeId::of::<[u8; 3]>(), ImageFormat::Rgb8),
            (TypeId::of::<[u8; 4]>(), ImageFormat::Rgba8),
            (TypeId::of::<[f32; 3]>(), ImageFormat::Rgb32f),
            (TypeId::of::<[f32; 4]>(), ImageFormat::Rgba32f),
        ];
        let pixels = match known.into_iter().find(|&(id, _)| id == TypeId::of::<P>()) {
            Some((_, format)) => Pixels::Format(format),
            None => Pixels::Plain { size: size_of::<P>(), alignment: align_of::<P>() },
        };
        Self::unplaced(pixels, width, height).pitched(1)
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
        self.row_alignment = alignment;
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

    /// The same image with the caller's offset and pitch for each plane.
    ///
    /// Planes may lie in any order, or side by side within one pitch.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for the wrong number of planes, a pitch
    /// shorter than its row, planes that overlap, or an offset or pitch that is not aligned for the
    /// samples.
    pub fn with_planes(mut self, planes: &[PlaneLayout]) -> Result<Self> {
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

    /// A rectangle of it, within the same bytes.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the rectangle reaches outside the image,
    /// cuts through pixels that share their chroma, or would shift a Bayer mosaic.
    pub fn region(&self, rect: Rect) -> Result<Self> {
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
                return refuse("pairs of pixels share their chroma, so its edges must be even");
            }
            plane.row_size = width.div_ceil(block.width) * block.bytes;
            plane.rows = height.div_ceil(block.height);
            if !plane.span().is_empty() {
                plane.offset += y / block.height * plane.pitch + x / block.width * block.bytes;
            }
        }
        Ok(region)
    }

    /// Its format, or `None` for a [pixel type](Self::of) that has none.
    pub fn format(&self) -> Option<ImageFormat> {
        match self.pixels {
            Pixels::Format(format) => Some(format),
            Pixels::Plain { .. } => None,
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

    /// The bytes that memory must have to hold it: up to the last pixel of the furthest plane.
    pub fn size(&self) -> usize {
        self.planes().iter().map(|plane| plane.span().end).max().unwrap_or(0)
    }

    /// [`size`](Self::size) with the padding of the last row, which other libraries count on.
    pub(super) fn padded_size(&self) -> usize {
        self.planes().iter().filter_map(Plane::padded_end).fold(self.size(), usize::max)
    }

    /// What new memory for it starts on.
    pub(super) fn alignment(&self) -> usize {
        self.row_alignment.max(match self.pixels {
            Pixels::Format(format) => format.sample_size(),
            Pixels::Plain { alignment, .. } => alignment,
        })
    }

    /// Fails unless memory of `size` bytes holds it.
    pub(super) fn check_fits(&self, size: usize) -> Result<()> {
        match self.size() {
            needed if needed <= size => Ok(()),
            needed => {
                Err(self.invalid(format!("it needs {needed} bytes, and the memory has {size}")))
            }
        }
    }

    pub(super) fn plane(&self, index: usize) -> Result<&Plane> {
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
        Self { pixels, width, height, planes: [Plane::UNUSED; MAX_PLANES], row_alignment: 1 }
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
            if let Some(other) =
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
        write!(f, "{}x{} ", self.width, self.height)?;
        match self.pixels {
            Pixels::Format(format) => write!(f, "{format}"),
            Pixels::Plain { size, .. } => write!(f, "pixels of {size} bytes"),
        }
    }
}

impl fmt::Debug for ImageLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} in {:?}", self.planes())
    }
}
