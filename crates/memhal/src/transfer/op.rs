//! Checked copies and fills.

use hal::{Access, Piece, Result, Rows};
use smallvec::{SmallVec, smallvec};

use crate::order::Use;
use crate::shape::{Bounds, Shape};
use crate::storage::Span;

/// What is written.
pub(super) enum Work<'a> {
    Copy {
        src: Span<'a>,
        shape: Shape<'a>,
    },
    /// This pattern, over all of the destination.
    Fill(&'a [u8]),
}

/// A copy whose shape fits its ends, or a fill. The borrows behind the spans allow it.
pub(crate) struct Op<'a> {
    pub(super) dst: Span<'a>,
    pub(super) work: Work<'a>,
    /// The bytes that it writes.
    pub(super) size: usize,
}

fn bounds<T>(dst: Span<'_>, src: Span<'_>) -> Bounds {
    Bounds { dst: dst.len::<T>(), src: src.len::<T>(), element: size_of::<T>() }
}

impl<'a> Op<'a> {
    pub(crate) fn flat<T>(dst: Span<'a>, src: Span<'a>) -> Result<Self> {
        Self::copy(dst, src, Shape::flat(bounds::<T>(dst, src))?)
    }

    pub(crate) fn rows<T>(dst: Span<'a>, src: Span<'a>, rows: Rows) -> Result<Self> {
        Self::copy(dst, src, Shape::rows(rows, bounds::<T>(dst, src))?)
    }

    pub(crate) fn pieces<T>(dst: Span<'a>, src: Span<'a>, pieces: &'a [Piece]) -> Result<Self> {
        Self::copy(dst, src, Shape::pieces(pieces, bounds::<T>(dst, src))?)
    }

    pub(crate) fn within<T>(span: Span<'a>, pieces: &'a [Piece]) -> Result<Self> {
        let op = Self::pieces::<T>(span, span, pieces)?;
        // The ends of any other copy can overlap only if they lie in one region.
        if let (None, Work::Copy { shape, .. }) = (span.region(), &op.work) {
            shape.check_disjoint(0, 0)?;
        }
        Ok(op)
    }

    /// Sets every element of `dst` to the bytes of `element`.
    pub(crate) fn fill(dst: Span<'a>, element: &'a [u8]) -> Result<Self> {
        dst.check(Access::Write)?;
        Ok(Self { dst, work: Work::Fill(shortest_period(element)), size: dst.size() })
    }

    /// Writes the zeros of new memory, which need no check.
    pub(super) fn zero(dst: Span<'a>) -> Self {
        Self { dst, work: Work::Fill(&[0]), size: dst.size() }
    }

    fn copy(dst: Span<'a>, src: Span<'a>, shape: Shape<'a>) -> Result<Self> {
        dst.check(Access::Write)?;
        src.check(Access::Read)?;
        if dst.shares_region(src) {
            shape.check_disjoint(dst.offset(), src.offset())?;
        }
        Ok(Self { dst, size: shape.size(), work: Work::Copy { src, shape } })
    }

    /// How it uses its destination.
    pub(crate) fn dst_usage(&self) -> Use {
        self.dst.usage_writing(self.size)
    }

    /// Its ends and how it uses them, the source first.
    pub(super) fn uses(&self) -> SmallVec<[(Span<'a>, Use); 2]> {
        let written = (self.dst, self.dst_usage());
        match self.work {
            Work::Copy { src, .. } => smallvec![(src, Use::Read), written],
            Work::Fill(_) => smallvec![written],
        }
    }

    /// How the CPU maps `src`. A buffer has one mapping, so within one the source is mapped for writing.
    pub(super) fn mapping_of(&self, src: Span<'_>) -> Access {
        if self.dst.shares_region(src) { Access::Write } else { Access::Read }
    }
}

/// The shortest start of `element` that, repeated, gives all of it.
fn shortest_period(element: &[u8]) -> &[u8] {
    let len = element.len();
    let repeats =
        |&step: &usize| len.is_multiple_of(step) && element[step..] == element[..len - step];
    &element[..(1..=len / 2).find(repeats).unwrap_or(len)]
}

#[cfg(test)]
mod tests {
    use super::shortest_period;

    #[test]
    fn a_pattern_shrinks_only_to_a_period_that_divides_it() {
        assert_eq!(shortest_period(&[0; 12]), [0]);
        assert_eq!(shortest_period(&[1, 2, 1, 2]), [1, 2]);
        assert_eq!(shortest_period(&[1, 2, 1, 2, 1]), [1, 2, 1, 2, 1]);
    }
}
