//! Cutting pieces and rows into launches. The structs mirror those in `copy.cu`.

use hal::{Piece, Result, Rows};

/// The most bytes in a segment, which one block copies.
const MAX_SEGMENT: usize = 1 << 16;
/// The most that a block of [`THREADS`] copies in one round. Wider rows are copied as pieces.
pub(super) const MAX_ROW: usize = 1 << 14;
/// Shorter runs are copied in units of their alignment; others in vectors, whatever it is.
const SHORT_RUN: usize = 128;
const VECTOR: usize = 16;
/// The segments in one launch's parameter.
pub(super) const SEGMENTS: usize = 340;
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
pub(super) struct Segment {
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

#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub(super) struct ListEntry(Segment);

#[repr(C)]
pub(super) struct ListParameter {
    pub(super) dst: u64,
    pub(super) src: u64,
    /// Where the kernel finds the entries.
    pub(super) entries: u64,
}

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

/// Cuts pieces into what one block copies.
pub(super) fn segments(
    pieces: impl Iterator<Item = Piece> + Clone,
) -> impl Iterator<Item = Segment> + Clone {
    pieces.flat_map(|piece| {
        (0..piece.len).step_by(MAX_SEGMENT).map(move |done| {
            let (dst, src) = ((piece.dst + done) as u64, (piece.src + done) as u64);
            Segment {
                dst_low: dst as u32,
                src_low: src as u32,
                dst_high: (dst >> 32) as u8,
                src_high: (src >> 32) as u8,
                last_byte: (MAX_SEGMENT.min(piece.len - done) - 1) as u16,
            }
        })
    })
}

/// Moves as many segments into `slots` as fit. Returns the blocks and threads that copy them.
fn fill<'a>(
    slots: impl Iterator<Item = &'a mut Segment>,
    segments: &mut impl Iterator<Item = Segment>,
) -> (u32, u32) {
    let (mut blocks, mut longest) = (0, 0);
    for (slot, segment) in slots.zip(segments) {
        *slot = segment;
        blocks += 1;
        longest = longest.max(usize::from(segment.last_byte) + 1);
    }
    let most = if longest > MAX_ROW { 2 * THREADS } else { THREADS };
    (blocks, longest.div_ceil(VECTOR).next_power_of_two().clamp(WARP, most) as u32)
}

/// Launches all the segments, with their list in each launch's parameter.
pub(super) fn pieces(
    dst: u64,
    src: u64,
    mut segments: impl Iterator<Item = Segment>,
    mut launch: impl FnMut(Launch<'_, PiecesParameter>) -> Result<()>,
) -> Result<()> {
    let mut parameter = PiecesParameter { dst, src, segments: [Segment::default(); SEGMENTS] };
    loop {
        match fill(parameter.segments.iter_mut(), &mut segments) {
            (0, _) => return Ok(()),
            (blocks, threads) => launch(Launch { blocks, threads, parameter: &parameter })?,
        }
    }
}

/// Launches as many segments as `entries` hold, which the parameter names. There is at least one.
pub(super) fn list(
    parameter: &ListParameter,
    entries: &mut [ListEntry],
    segments: &mut impl Iterator<Item = Segment>,
    launch: impl FnOnce(Launch<'_, ListParameter>) -> Result<()>,
) -> Result<()> {
    let (blocks, threads) = fill(entries.iter_mut().map(|entry| &mut entry.0), segments);
    launch(Launch { blocks, threads, parameter })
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
