//! Which bytes a copy moves. Pure: it checks shapes given in elements, and yields them in bytes.

mod packed;

use std::borrow::Cow;
use std::ops::Range;

use hal::{Error, ErrorKind, Piece, Result, Rows};

pub(crate) use self::packed::{Packed, Side};

/// The lengths, in elements, that a shape must fit.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub(crate) dst: usize,
    pub(crate) src: usize,
    /// The bytes in one element.
    pub(crate) element: usize,
}

/// A checked shape in bytes. It writes no byte twice, and only a flat one can be empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Shape<'a> {
    Flat(usize),
    Rows(Rows),
    Pieces(Cow<'a, [Piece]>),
}

impl<'a> Shape<'a> {
    #[inline]
    pub(crate) fn flat(Bounds { dst, src, element }: Bounds) -> Result<Self> {
        if dst != src {
            return Err(Error::invalid(format!(
                "cannot copy {src} elements into {dst}: the lengths differ; take a view of the longer one"
            )));
        }
        Ok(Shape::Flat(dst * element))
    }

    pub(crate) fn rows(rows: Rows, bounds: Bounds) -> Result<Self> {
        let Rows { width, height, dst_pitch, src_pitch } = rows;
        check_rows("destination", rows, dst_pitch, bounds.dst)?;
        check_rows("source", rows, src_pitch, bounds.src)?;
        let bytes = |elements| elements * bounds.element;
        Ok(if width == 0 || height <= 1 || (dst_pitch, src_pitch) == (width, width) {
            Shape::Flat(bytes(width * height))
        } else {
            let (dst_pitch, src_pitch) = (bytes(dst_pitch), bytes(src_pitch));
            Shape::Rows(Rows { width: bytes(width), height, dst_pitch, src_pitch })
        })
    }

    pub(crate) fn pieces(pieces: &'a [Piece], bounds: Bounds) -> Result<Self> {
        let mut is_rising = true;
        let mut has_empty = false;
        let mut end = 0;
        for (index, piece) in pieces.iter().enumerate() {
            for (side, range, len) in [
                ("destination", piece.dst_range(), bounds.dst),
                ("source", piece.src_range(), bounds.src),
            ] {
                if range.end > len {
                    return Err(Error::invalid(format!(
                        "piece {index}, {piece:?}, is out of bounds for a {side} of {len} elements"
                    )));
                }
            }
            is_rising &= piece.dst >= end;
            has_empty |= piece.len == 0;
            end = piece.dst + piece.len;
        }
        if !is_rising && !bitmap_shows_no_overlap(pieces) {
            let written = sorted(pieces.iter().map(Piece::dst_range))?;
            if let Some(pair) = written.windows(2).find(|pair| pair[0].end > pair[1].start) {
                let (first, second) = (&pair[0], &pair[1]);
                let reason =
                    format!("two pieces overlap in the destination: {first:?} and {second:?}");
                return Err(Error::invalid(reason));
            }
        }
        let pieces = if bounds.element == 1 && !has_empty {
            Cow::Borrowed(pieces)
        } else {
            let bytes = |elements| elements * bounds.element;
            let mut scaled = try_with_capacity(pieces.len())?;
            scaled.extend(pieces.iter().filter(|piece| piece.len > 0).map(|piece| Piece {
                dst: bytes(piece.dst),
                src: bytes(piece.src),
                len: bytes(piece.len),
            }));
            Cow::Owned(scaled)
        };
        Ok(if pieces.is_empty() { Shape::Flat(0) } else { Shape::Pieces(pieces) })
    }

    pub(crate) fn into_owned(self) -> Shape<'static> {
        match self {
            Shape::Flat(size) => Shape::Flat(size),
            Shape::Rows(rows) => Shape::Rows(rows),
            Shape::Pieces(pieces) => Shape::Pieces(Cow::Owned(pieces.into_owned())),
        }
    }

    /// The bytes that it moves.
    pub(crate) fn size(&self) -> usize {
        match self {
            Shape::Flat(size) => *size,
            Shape::Rows(rows) => rows.width * rows.height,
            Shape::Pieces(pieces) => pieces.iter().map(|piece| piece.len).sum(),
        }
    }

    /// The number of its contiguous runs.
    pub(crate) fn count(&self) -> usize {
        match self {
            Shape::Flat(_) => 1,
            Shape::Rows(rows) => rows.height,
            Shape::Pieces(pieces) => pieces.len(),
        }
    }

    /// The run with this index, which is below the count.
    #[inline]
    pub(crate) fn run(&self, index: usize) -> Piece {
        match self {
            Shape::Flat(size) => Piece { dst: 0, src: 0, len: *size },
            Shape::Rows(rows) => {
                Piece { dst: index * rows.dst_pitch, src: index * rows.src_pitch, len: rows.width }
            }
            Shape::Pieces(pieces) => pieces[index],
        }
    }

    pub(crate) fn runs(&self) -> impl ExactSizeIterator<Item = Piece> {
        (0..self.count()).map(|index| self.run(index))
    }

    /// Whether every run starts a multiple of `align` from the start, on both sides.
    pub(crate) fn is_aligned(&self, align: usize) -> bool {
        match self {
            _ if align <= 1 => true,
            Shape::Rows(rows) => (rows.dst_pitch | rows.src_pitch) % align == 0,
            _ => self.runs().all(|run| (run.dst | run.src) % align == 0),
        }
    }

    /// Fails if it reads a byte that it writes, when its sides start at these offsets in one buffer.
    pub(crate) fn check_disjoint(&self, dst: usize, src: usize) -> Result<()> {
        let written = sorted(self.runs().map(|run| dst + run.dst..dst + run.dst + run.len))?;
        let overlaps = |run: Piece| {
            let start = src + run.src;
            let next = written.get(written.partition_point(|range| range.end <= start));
            next.is_some_and(|range| range.start < start + run.len)
        };
        if self.runs().any(overlaps) {
            let reason = "the source and the destination overlap; copy through another buffer";
            return Err(Error::invalid(reason));
        }
        Ok(())
    }
}

fn check_rows(
    side: &str,
    Rows { width, height, .. }: Rows,
    pitch: usize,
    len: usize,
) -> Result<()> {
    if width == 0 || height == 0 {
        return Ok(());
    }
    let needed = (height - 1).checked_mul(pitch).and_then(|last| last.checked_add(width));
    let (kind, reason) = match needed {
        _ if pitch < width => (ErrorKind::InvalidArgument, "is less than the width".to_owned()),
        None => (ErrorKind::TooLarge, "makes their size overflow".to_owned()),
        Some(needed) if needed > len => (
            ErrorKind::InvalidArgument,
            format!("takes them out of bounds: they need {needed} elements, and it has {len}"),
        ),
        Some(_) => return Ok(()),
    };
    let attempt = format!("cannot copy {height} rows of {width} elements");
    Err(Error::new(kind, format!("{attempt}: the {side}'s pitch of {pitch} {reason}")))
}

/// Returns true if a bitmap shows that no two pieces write the same element. It costs far less than sorting,
/// and is small when the pieces are blocks of a cache. False proves nothing.
fn bitmap_shows_no_overlap(pieces: &[Piece]) -> bool {
    const BITS: usize = u64::BITS as usize;
    let (grain, end) = pieces.iter().fold((0, 0), |(grain, end), piece| {
        (grain | piece.dst | piece.len, piece.dst_range().end.max(end))
    });
    let shift = grain.trailing_zeros().min(usize::BITS - 1);
    let words = (end >> shift).div_ceil(BITS);
    if words / 16 > pieces.len() {
        return false;
    }
    let Ok(mut written) = try_with_capacity(words) else { return false };
    written.resize(words, 0u64);
    pieces.iter().all(|piece| {
        let (mut at, end) = (piece.dst >> shift, (piece.dst + piece.len) >> shift);
        while at < end {
            let count = (end - at).min(BITS - at % BITS);
            let (word, mask) = (&mut written[at / BITS], u64::MAX >> (BITS - count) << (at % BITS));
            if *word & mask != 0 {
                return false;
            }
            *word |= mask;
            at += count;
        }
        true
    })
}

/// The ranges that are not empty, by start.
fn sorted(ranges: impl ExactSizeIterator<Item = Range<usize>>) -> Result<Vec<Range<usize>>> {
    let mut all = try_with_capacity(ranges.len())?;
    all.extend(ranges.filter(|range| !range.is_empty()));
    all.sort_unstable_by_key(|range| range.start);
    Ok(all)
}

/// An empty vector with room for `len` entries of a caller's list, which may be huge.
pub(crate) fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|_| {
        Error::new(ErrorKind::OutOfMemory, format!("the host has no room to plan {len} pieces"))
    })?;
    Ok(vector)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BOUNDS: Bounds = Bounds { dst: 24, src: 24, element: 4 };

    fn pieces() -> impl Strategy<Value = Vec<Piece>> {
        let piece = (0..24usize, 0..24usize, 0..4usize);
        prop::collection::vec(piece.prop_map(|(dst, src, len)| Piece { dst, src, len }), 0..6)
    }

    proptest! {
        #[test]
        fn pieces_are_accepted_exactly_when_in_bounds_and_apart(pieces in pieces()) {
            let in_bounds = pieces.iter().all(|piece| piece.dst.max(piece.src) + piece.len <= 24);
            let writers = |at| pieces.iter().filter(|piece| piece.dst_range().contains(&at)).count();
            let shape = Shape::pieces(&pieces, BOUNDS);
            prop_assert_eq!(shape.is_ok(), in_bounds && (0..24).all(|at| writers(at) <= 1));
            if let Ok(shape) = shape {
                prop_assert_eq!(shape.size(), pieces.iter().map(|piece| piece.len * 4).sum::<usize>());
                let apart = pieces.iter().flat_map(Piece::src_range).all(|at| writers(at) == 0);
                prop_assert_eq!(shape.check_disjoint(8, 8).is_ok(), apart);
            }
        }
    }

    #[test]
    fn an_overlap_of_one_element_is_found_across_words_and_in_sparse_batches() {
        for far in [300, 1 << 30] {
            let bounds = Bounds { dst: far + 1, src: 200, element: 1 };
            let batch =
                |dst| [(far, 1), (dst, 100), (3, 127)].map(|(dst, len)| Piece { dst, src: 0, len });
            assert!(Shape::pieces(&batch(130), bounds).is_ok());
            assert!(Shape::pieces(&batch(129), bounds).is_err());
        }
    }

    #[test]
    fn the_last_row_needs_no_padding() {
        let rows = Rows { width: 4, height: 3, dst_pitch: 10, src_pitch: 4 };
        assert_eq!(Shape::rows(rows, BOUNDS).unwrap().size(), 48);
        assert!(Shape::rows(Rows { dst_pitch: 11, ..rows }, BOUNDS).is_err());
    }

    #[test]
    fn narrow_and_overflowing_pitches_are_refused() {
        let refusal = |src_pitch| {
            let rows = Rows { width: 4, height: 3, dst_pitch: 4, src_pitch };
            Shape::rows(rows, BOUNDS).unwrap_err().kind()
        };
        assert_eq!(refusal(0), ErrorKind::InvalidArgument);
        assert_eq!(refusal(3), ErrorKind::InvalidArgument);
        assert_eq!(refusal(usize::MAX / 2 + 1), ErrorKind::TooLarge);
    }

    #[test]
    fn a_piece_whose_end_wraps_is_out_of_bounds() {
        assert!(Shape::pieces(&[Piece { dst: usize::MAX, src: 0, len: 2 }], BOUNDS).is_err());
    }
}
