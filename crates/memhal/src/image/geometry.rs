//! The parts of an image: rectangles of pixels, and planes of bytes.

use std::fmt;
use std::ops::Range;

/// A rectangle of pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rect {
    /// Its first column.
    pub x: usize,
    /// Its first row.
    pub y: usize,
    /// The number of its columns.
    pub width: usize,
    /// The number of its rows.
    pub height: usize,
}

/// Reads like `32x16 pixels at (20, 10)`.
impl fmt::Display for Rect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{} pixels at ({}, {})", self.width, self.height, self.x, self.y)
    }
}

/// The unit of a plane, for [`ImageLayout::custom`](super::ImageLayout::custom): so many bytes for each block of pixels.
///
/// NV12's chroma, for example, is 2 bytes for each block of 2 by 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PixelBlock {
    /// The bytes of a block.
    pub bytes: usize,
    /// The columns of pixels in a block.
    pub width: usize,
    /// The rows of pixels in a block, which are one row of the plane.
    pub height: usize,
}

/// Where a producer keeps one plane, in bytes, for
/// [`ImageLayout::with_planes`](super::ImageLayout::with_planes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlaneLayout {
    /// Where its first row starts.
    pub offset: usize,
    /// From the start of one row to the next.
    pub pitch: usize,
}

/// One plane of an [`ImageLayout`](super::ImageLayout), in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plane {
    pub(super) offset: usize,
    pub(super) pitch: usize,
    pub(super) row_size: usize,
    pub(super) rows: usize,
}

impl Plane {
    pub(super) const UNUSED: Self = Self { offset: 0, pitch: 0, row_size: 0, rows: 0 };

    /// Where its first row starts.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// From the start of one row to the next.
    pub fn pitch(&self) -> usize {
        self.pitch
    }

    /// The bytes of a row that hold pixels.
    pub fn row_size(&self) -> usize {
        self.row_size
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// From its first pixel to its last.
    pub(super) fn span(&self) -> Range<usize> {
        if self.rows == 0 || self.row_size == 0 {
            return 0..0;
        }
        self.offset..self.offset + (self.rows - 1) * self.pitch + self.row_size
    }

    /// The end of its last row's padding, if a slice could be so long.
    pub(super) fn padded_end(&self) -> Option<usize> {
        let end = self.rows.checked_mul(self.pitch)?.checked_add(self.offset)?;
        isize::try_from(end).is_ok().then_some(end)
    }

    /// Whether one ends before the other starts, or their rows lie side by side.
    pub(super) fn is_apart_from(&self, other: &Self) -> bool {
        let (a, b) = if self.offset <= other.offset { (self, other) } else { (other, self) };
        if b.span().is_empty() || a.span().end <= b.offset {
            return true;
        }
        let column = (b.offset - a.offset) % a.pitch;
        a.pitch == b.pitch && column >= a.row_size && column + b.row_size <= a.pitch
    }
}
