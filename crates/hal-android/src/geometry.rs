//! Where the pixels of a hardware buffer lie.

use hal::{Error, Result};

use crate::Format;
use crate::abi::{Description, LockedPlanes};

/// The smallest page, on which the mapping of a whole allocation starts.
const PAGE: usize = 4096;
/// Allocators pad a plane to a multiple of at most so many rows.
const MAX_ROW_ALIGNMENT: usize = 128;

/// Where the pixels of a hardware buffer lie.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Geometry {
    /// What it holds.
    pub format: Format,
    /// In pixels.
    pub width: usize,
    /// In pixels.
    pub height: usize,
    /// For YUV, what the planes after the first hold.
    pub chroma: Option<Chroma>,
    /// The first starts the buffer.
    pub planes: Vec<Plane>,
    /// The bytes up to the last pixel.
    pub size: usize,
}

/// How the chroma of a YUV buffer is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chroma {
    /// A plane of Cb, and one of Cr.
    Separate,
    /// One plane of pairs, with Cb first.
    CbCr,
    /// One plane of pairs, with Cr first.
    CrCb,
}

/// One plane of a hardware buffer, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plane {
    /// Where its first row starts.
    pub offset: usize,
    /// From the start of one row to the next.
    pub pitch: usize,
}

impl Plane {
    fn end(self, row_size: usize, rows: usize) -> Option<usize> {
        let last_row = self.pitch.checked_mul(rows.checked_sub(1)?)?.checked_add(self.offset)?;
        last_row
            .checked_add(row_size)
            .filter(|&end| (1..=self.pitch).contains(&row_size) && isize::try_from(end).is_ok())
    }

    /// Returns true if `next` starts within its padding at the latest, and so in the same allocation.
    fn is_followed_by(self, rows: usize, next: Plane) -> bool {
        let padded = rows
            .checked_next_multiple_of(MAX_ROW_ALIGNMENT)
            .and_then(|rows| rows.checked_mul(self.pitch));
        next.offset
            .checked_sub(self.offset)
            .zip(padded)
            .is_some_and(|(step, padded)| step <= padded.saturating_add(PAGE))
    }
}

impl Geometry {
    /// For a format of one plane.
    pub(crate) fn packed(format: Format, description: &Description) -> Result<Self> {
        let (width, height) = (description.width as usize, description.height as usize);
        let stride = if format == Format::Blob { width } else { description.stride as usize };
        let plane = Plane { offset: 0, pitch: stride.saturating_mul(format.unit()) };
        let size = plane.end(width.saturating_mul(format.unit()), height).ok_or_else(|| {
            Error::unsupported(format!(
                "Android describes it as {width}x{height} with a stride of {stride}"
            ))
        })?;
        Ok(Self { format, width, height, chroma: None, planes: vec![plane], size })
    }

    /// For YUV, from the addresses that a lock gave.
    pub(crate) fn yuv(
        format: Format,
        description: &Description,
        locked: &LockedPlanes,
    ) -> Result<Self> {
        Self::try_yuv(format, description, locked).ok_or_else(|| {
            Error::unsupported("its planes are not NV12, NV21 or I420 in one allocation; copy them from the AImage instead")
        })
    }

    fn try_yuv(format: Format, description: &Description, locked: &LockedPlanes) -> Option<Self> {
        let (width, height, unit) =
            (description.width as usize, description.height as usize, format.unit());
        let [y, cb, cr, _] = locked.planes;
        let start = y.address.addr();
        let [luma, blue, red] = [y, cb, cr].map(|it| {
            Some(Plane { offset: it.address.addr().checked_sub(start)?, pitch: it.pitch as usize })
        });
        let (luma, blue, red) = (luma?, blue?, red?);
        let is_plain = locked.count == 3
            && start != 0
            && start.is_multiple_of(PAGE)
            && y.step as usize == unit;
        if !is_plain || (cb.step, cb.pitch) != (cr.step, cr.pitch) {
            return None;
        }
        let (chroma, planes) = match cb.step as usize {
            step if step == unit && format == Format::Yuv420 => {
                (Chroma::Separate, vec![luma, blue, red])
            }
            step if step != 2 * unit || blue.offset.abs_diff(red.offset) != unit => return None,
            _ if blue.offset < red.offset => (Chroma::CbCr, vec![luma, blue]),
            _ if format == Format::Yuv420 => (Chroma::CrCb, vec![luma, red]),
            _ => return None,
        };
        let (first, last) = if blue.offset < red.offset { (blue, red) } else { (red, blue) };
        let (row_size, rows) =
            (width.div_ceil(2).checked_mul(cb.step as usize)?, height.div_ceil(2));
        let last_plane = if chroma == Chroma::Separate { last } else { first };
        let size = luma.end(width.checked_mul(unit)?, height)?.max(last_plane.end(row_size, rows)?);
        let is_one_allocation =
            luma.is_followed_by(height, first) && first.is_followed_by(rows, last);
        is_one_allocation.then_some(Self {
            format,
            width,
            height,
            chroma: Some(chroma),
            planes,
            size,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::LockedPlane;

    const START: usize = 1 << 20;

    /// A 6x4 picture, from the address and the step of each of Y, Cb and Cr.
    fn geometry(format: Format, planes: [(usize, u32); 3]) -> Option<(Chroma, usize)> {
        let [y, cb, cr] = planes.map(|(address, step)| LockedPlane {
            address: std::ptr::without_provenance_mut(address),
            step,
            pitch: 16,
        });
        let locked = LockedPlanes { count: 3, planes: [y, cb, cr, LockedPlane::default()] };
        let found = Geometry::yuv(
            format,
            &Description { width: 6, height: 4, ..Description::default() },
            &locked,
        )
        .ok()?;
        Some((found.chroma?, found.size))
    }

    #[test]
    fn each_order_of_chroma_is_recognised_and_ends_with_its_last_sample() {
        let yuv = |cb, cr, step| {
            geometry(Format::Yuv420, [(START, 1), (START + cb, step), (START + cr, step)])
        };
        assert_eq!(yuv(64, 65, 2), Some((Chroma::CbCr, 86)));
        assert_eq!(yuv(65, 64, 2), Some((Chroma::CrCb, 86)));
        assert_eq!(yuv(96, 64, 1), Some((Chroma::Separate, 115)));
        assert_eq!(
            geometry(Format::P010, [(START, 2), (START + 64, 4), (START + 66, 4)]),
            Some((Chroma::CbCr, 92))
        );
    }

    #[test]
    fn planes_that_may_be_apart_or_of_another_sort_are_refused() {
        for planes in [
            [(START, 1), (START - PAGE, 2), (START - PAGE + 1, 2)],
            [(START, 1), (2 * START, 2), (2 * START + 1, 2)],
            [(START, 1), (START + 64, 1), (2 * START, 1)],
            [(START, 1), (START + 64, 2), (START + 96, 2)],
            [(START, 2), (START + 1, 4), (START + 3, 4)],
            [(START + 64, 1), (START + 128, 2), (START + 129, 2)],
            [(0, 1), (64, 2), (65, 2)],
        ] {
            assert_eq!(geometry(Format::Yuv420, planes), None, "{planes:?}");
        }
    }
}
