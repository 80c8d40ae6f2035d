//! Random copies and fills, made on a buffer and on its model alike.

use anyhow::Result;
use fastrand::Rng;
use memhal::{Piece, Rows, Stream, View};

use super::slot::Slot;

/// What a copy reads, and the bytes that this should give.
pub(super) type Source<'a> = (View<'a, u8>, &'a [u8]);

/// A flat, 2D or batched copy: on `stream`, or blocking if there is none.
pub(super) fn copy(
    dst: &mut Slot,
    (src, model): Source<'_>,
    stream: Option<&Stream>,
    rng: &mut Rng,
) -> Result<()> {
    let room = dst.model.len().min(model.len());
    let pieces = match rng.u8(..4) {
        0 if room > 0 => {
            let pitches = [rng.usize(1..=room), rng.usize(1..=room)];
            let width = rng.usize(1..=pitches[0].min(pitches[1]));
            let height = rng.usize(..=(1 + (room - width) / pitches[0].max(pitches[1])).min(24));
            let rows = Rows { width, height, dst_pitch: pitches[0], src_pitch: pitches[1] };
            match stream {
                Some(stream) => stream.copy_rows(&mut dst.mem, src, rows)?,
                None => dst.mem.copy_rows_from(src, rows)?,
            }
            (0..height)
                .map(|row| Piece { dst: row * pitches[0], src: row * pitches[1], len: width })
                .collect()
        }
        1 => {
            let mut pieces = disjoint(room, rng);
            pieces.iter_mut().for_each(|piece| piece.src = rng.usize(..=model.len() - piece.len));
            match stream {
                Some(stream) => stream.copy_pieces(&mut dst.mem, src, &pieces)?,
                None => dst.mem.copy_pieces_from(src, &pieces)?,
            }
            pieces
        }
        shape => {
            let len = if shape == 2 { room } else { rng.usize(..=room) };
            let to = dst.range_of(len, rng);
            let piece = Piece { dst: to.start, src: rng.usize(..=model.len() - len) & !63, len };
            let (mut to, from) = (dst.mem.view_mut(to)?, src.view(piece.src_range())?);
            match stream {
                Some(stream) => stream.copy(to, from)?,
                None => to.copy_from(from)?,
            }
            vec![piece]
        }
    };
    pieces
        .iter()
        .for_each(|piece| dst.model[piece.dst_range()].copy_from_slice(&model[piece.src_range()]));
    Ok(())
}

/// A batch whose sources and destinations interleave in one buffer.
pub(super) fn copy_pieces_within(
    slot: &mut Slot,
    stream: Option<&Stream>,
    rng: &mut Rng,
) -> Result<()> {
    let pair = |runs: &[Piece]| Piece {
        dst: runs[0].dst,
        src: runs[1].dst,
        len: runs[0].len.min(runs[1].len),
    };
    let pieces: Vec<_> = disjoint(slot.model.len(), rng).chunks_exact(2).map(pair).collect();
    match stream {
        Some(stream) => stream.copy_pieces_within(&mut slot.mem, &pieces)?,
        None => slot.mem.copy_pieces_within(&pieces)?,
    }
    pieces.iter().for_each(|piece| slot.model.copy_within(piece.src_range(), piece.dst));
    Ok(())
}

/// A fill with elements of `N` bytes.
pub(super) fn fill<const N: usize>(
    slot: &mut Slot,
    stream: Option<&Stream>,
    rng: &mut Rng,
) -> Result<()>
where
    [u8; N]: bytemuck::Pod,
{
    let (mut range, value) = (slot.range(rng), [(); N].map(|()| rng.u8(..)));
    range.end -= range.len() % N;
    let mut view = slot.mem.view_mut(range.clone())?.cast::<[u8; N]>()?;
    match stream {
        Some(stream) => stream.fill(view, value)?,
        None => view.fill(value)?,
    }
    bytemuck::cast_slice_mut(&mut slot.model[range]).fill(value);
    Ok(())
}

/// Destinations below `len` that do not overlap, in random order.
pub(super) fn disjoint(len: usize, rng: &mut Rng) -> Vec<Piece> {
    let mut cuts: Vec<_> = (0..2 * rng.usize(..16)).map(|_| rng.usize(..=len)).collect();
    cuts.sort_unstable();
    let run = |cut: &[usize]| Piece { dst: cut[0], src: 0, len: cut[1] - cut[0] };
    let mut runs: Vec<_> = cuts.chunks_exact(2).map(run).collect();
    rng.shuffle(&mut runs);
    runs
}
