//! A shape as one stream of bytes, its runs end to end, so that it can be cut anywhere.

use std::borrow::Cow;
use std::ops::Range;

use hal::{Piece, Result, Rows};

use super::{Shape, try_with_capacity};

/// One side of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Source,
    Destination,
}

pub(crate) struct Packed<'a> {
    shape: &'a Shape<'a>,
    size: usize,
    /// Where each piece starts in the stream. Empty for the other shapes, whose runs are equal.
    starts: Vec<usize>,
}

impl<'a> Packed<'a> {
    pub(crate) fn new(shape: &'a Shape<'a>) -> Result<Self> {
        let mut starts = Vec::new();
        if let Shape::Pieces(pieces) = shape {
            starts = try_with_capacity(pieces.len())?;
            starts.extend(
                pieces.iter().scan(0, |at, piece| Some(std::mem::replace(at, *at + piece.len))),
            );
        }
        Ok(Self { shape, size: shape.size(), starts })
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// The runs in `range` of the stream, cut to it, each with its offset in the range.
    #[inline]
    pub(crate) fn runs(&self, range: Range<usize>) -> impl Iterator<Item = (usize, Piece)> {
        let (mut index, start) = match self.shape {
            Shape::Flat(_) => (0, 0),
            Shape::Rows(rows) => (range.start / rows.width, range.start / rows.width * rows.width),
            Shape::Pieces(_) => {
                let index = self.starts.partition_point(|&start| start <= range.start) - 1;
                (index, self.starts[index])
            }
        };
        let mut skip = range.start - start;
        let mut done = 0;
        std::iter::from_fn(move || {
            (done < range.len()).then(|| {
                let run = self.shape.run(index);
                let len = (run.len - skip).min(range.len() - done);
                let cut = (done, Piece { dst: run.dst + skip, src: run.src + skip, len });
                index += 1;
                skip = 0;
                done += len;
                cut
            })
        })
    }

    /// Describes the copy of `range` between one `side` of the shape and a flat buffer, in as few
    /// calls as the shape allows. Each call gets the offsets to start at, and a shape from there.
    pub(crate) fn parts(
        &self,
        side: Side,
        range: Range<usize>,
        mut call: impl FnMut(Piece, Shape<'_>) -> Result<()>,
    ) -> Result<()> {
        let orient = |offset: usize, run: Piece| match side {
            Side::Source => Piece { dst: offset, ..run },
            Side::Destination => Piece { src: offset, ..run },
        };
        let mut runs = self.runs(range.clone()).map(|(offset, run)| orient(offset, run));
        let rows = match (self.shape, side) {
            (Shape::Flat(_), _) => return runs.try_for_each(|run| call(run, Shape::Flat(run.len))),
            (Shape::Pieces(_), _) => {
                let origin = Piece { dst: 0, src: 0, len: range.len() };
                return call(origin, Shape::Pieces(Cow::Owned(merged(runs))));
            }
            (Shape::Rows(rows), Side::Source) => Rows { dst_pitch: rows.width, ..*rows },
            (Shape::Rows(rows), Side::Destination) => Rows { src_pitch: rows.width, ..*rows },
        };
        // The end of one row, then whole rows, then the start of another.
        let mut at = range.start;
        while let Some((_, run)) = self.runs(at..range.end).next() {
            let (start, left) = (orient(at - range.start, run), range.end - at);
            let shape = match left / rows.width {
                _ if rows.dst_pitch == rows.src_pitch => Shape::Flat(left),
                height @ 2.. if run.len == rows.width => Shape::Rows(Rows { height, ..rows }),
                _ => Shape::Flat(run.len),
            };
            at += shape.size();
            call(start, shape)?;
        }
        Ok(())
    }
}

/// Joins the runs that follow each other on both sides.
fn merged(runs: impl Iterator<Item = Piece>) -> Vec<Piece> {
    let mut pieces: Vec<Piece> = Vec::new();
    for run in runs {
        match pieces.last_mut() {
            Some(last) if (last.dst + last.len, last.src + last.len) == (run.dst, run.src) => {
                last.len += run.len;
            }
            _ => pieces.push(run),
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shapes() -> impl Strategy<Value = Shape<'static>> {
        let rows =
            (1..6usize, 2..9usize, 0..3usize, 0..3usize).prop_map(|(width, height, a, b)| {
                Shape::Rows(Rows { width, height, dst_pitch: width + a, src_pitch: width + b })
            });
        let piece =
            (0..9usize, 0..9usize, 1..4usize).prop_map(|(dst, src, len)| Piece { dst, src, len });
        let pieces = prop::collection::vec(piece, 1..9).prop_map(|all| Shape::Pieces(all.into()));
        prop_oneof![(1..40usize).prop_map(Shape::Flat), rows, pieces]
    }

    /// The destination and the source of every byte, in order.
    fn moves(from: Piece, shape: &Shape<'_>) -> Vec<(usize, usize)> {
        let bytes = shape.runs().flat_map(|run| run.dst_range().zip(run.src_range()));
        bytes.map(|(dst, src)| (from.dst + dst, from.src + src)).collect()
    }

    proptest! {
        #[test]
        fn any_cut_moves_the_bytes_of_its_range(shape in shapes(), a in 0..99usize, b in 0..99usize) {
            let packed = Packed::new(&shape).unwrap();
            let (a, b) = (a % packed.size(), b % packed.size());
            let range = a.min(b)..a.max(b) + 1;
            let whole = moves(Piece { dst: 0, src: 0, len: 0 }, &shape);
            for side in [Side::Source, Side::Destination] {
                let mut seen = Vec::new();
                let collect = |from, part: Shape<'_>| {
                    seen.extend(moves(from, &part));
                    Ok(())
                };
                packed.parts(side, range.clone(), collect).unwrap();
                let expected = whole[range.clone()].iter().enumerate().map(|(at, &(dst, src))| {
                    if side == Side::Source { (at, src) } else { (dst, at) }
                });
                prop_assert_eq!(seen, expected.collect::<Vec<_>>());
            }
        }
    }
}
