//! Cutting pieces and rows into launches. The structs mirror those in `copy.cu`.

use hal::{Piece, Result, Rows};

/// The most bytes in a segment, which one block copies.
const MAX_SEGMENT: usize = 1 << 16;
/// The most that a block of [`THREADS`] copies in one round. Wider rows are copied as pieces.
pub(super) const MAX_ROW: usize = 1 << 14;
/// Shorter runs are copied in units of their alignment; others in vectors, whatever it is.
const SHORT_RUN: usize = 128;
const VECTOR: usize = 16;
const SEGMENTS: usize = 340;
const OFFSET_BITS: u32 = 40;
const WARP: usize = 32;
const THREADS: usize = 256;
const MAX_BLOCKS: usize = 1 << 16;

pub(super) struct Launch<'a, P> {
    pub(super) blocks: u32,
    pub(super) threads: u32,
    pub(super) parameter: &'a P,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Segment {
    dst_low: u32,
    src_low: u32,
    dst_high: u8,
    src_high: u8,
    last_byte: u16,
}

#[repr(C)]
pub(super) struct PiecesParameter {
    dst: u64,
    src: u64,
    segments: [Segment; SEGMENTS],
}

const _: () = assert!(size_of::<PiecesParameter>() == 4096);

#[repr(C)]
pub(super) struct RowsParameter {
    dst: u64,
    src: u64,
    dst_pitch: u64,
    src_pitch: u64,
    height: u64,
    width: u32,
    lane_bits: u32,
}

/// Whether the offsets of a segment reach every byte of a buffer of `size`.
pub(crate) fn can_address(size: usize) -> bool {
    size as u64 >> OFFSET_BITS == 0
}

pub(super) fn pieces(
    dst: u64,
    src: u64,
    pieces: impl Iterator<Item = Piece>,
    mut launch: impl FnMut(Launch<'_, PiecesParameter>) -> Result<()>,
) -> Result<()> {
    let mut flush = |parameter: &PiecesParameter, count: usize, longest: usize| {
        let most = if longest > MAX_ROW { 2 * THREADS } else { THREADS };
        let threads = longest.div_ceil(VECTOR).next_power_of_two().clamp(WARP, most);
        launch(Launch { blocks: count as u32, threads: threads as u32, parameter })
    };
    let mut parameter = PiecesParameter { dst, src, segments: [Segment::default(); SEGMENTS] };
    let (mut count, mut longest) = (0, 0);
    for piece in pieces {
        for done in (0..piece.len).step_by(MAX_SEGMENT) {
            let (dst, src) = ((piece.dst + done) as u64, (piece.src + done) as u64);
            let size = MAX_SEGMENT.min(piece.len - done);
            parameter.segments[count] = Segment {
                dst_low: dst as u32,
                src_low: src as u32,
                dst_high: (dst >> 32) as u8,
                src_high: (src >> 32) as u8,
                last_byte: (size - 1) as u16,
            };
            count += 1;
            longest = longest.max(size);
            if count == SEGMENTS {
                flush(&parameter, count, longest)?;
                count = 0;
                longest = 0;
            }
        }
    }
    if count > 0 { flush(&parameter, count, longest) } else { Ok(()) }
}

/// `rows` are no wider than [`MAX_ROW`].
pub(super) fn rows(
    dst: u64,
    src: u64,
    rows: Rows,
    launch: impl FnOnce(Launch<'_, RowsParameter>) -> Result<()>,
) -> Result<()> {
    let grain = (dst | src) as usize | rows.dst_pitch | rows.src_pitch | rows.width | VECTOR;
    let unit = if rows.width < SHORT_RUN { 1 << grain.trailing_zeros() } else { VECTOR };
    let lanes = (rows.width / unit).next_power_of_two().min(THREADS);
    let parameter = &RowsParameter {
        dst,
        src,
        dst_pitch: rows.dst_pitch as u64,
        src_pitch: rows.src_pitch as u64,
        height: rows.height as u64,
        width: rows.width as u32,
        lane_bits: lanes.ilog2(),
    };
    let blocks = rows.height.div_ceil(THREADS / lanes).min(MAX_BLOCKS);
    launch(Launch { blocks: blocks as u32, threads: THREADS as u32, parameter })
}
