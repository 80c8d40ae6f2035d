//! The shapes of copies that are not one flat run.

use std::ops::Range;

/// A 2D copy: `height` rows of `width`, which start a pitch apart on each side.
///
/// `memhal` counts in elements; the contract counts in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    /// The length of each row.
    pub width: usize,
    /// The number of rows.
    pub height: usize,
    /// From the start of one row of the destination to the next. At least `width`.
    pub dst_pitch: usize,
    /// From the start of one row of the source to the next. At least `width`.
    pub src_pitch: usize,
}

/// One range of a batched copy.
///
/// `memhal` counts in elements; the contract counts in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    /// Where it starts in the destination.
    pub dst: usize,
    /// Where it starts in the source.
    pub src: usize,
    /// Its length.
    pub len: usize,
}

impl Piece {
    /// What it writes. The end saturates.
    pub fn dst_range(&self) -> Range<usize> {
        self.dst..self.dst.saturating_add(self.len)
    }

    /// What it reads. The end saturates.
    pub fn src_range(&self) -> Range<usize> {
        self.src..self.src.saturating_add(self.len)
    }
}
