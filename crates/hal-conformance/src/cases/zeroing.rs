//! New memory holds zeros. They are written late, so each first use must see to them.

use memhal::{Capabilities, Kind, Mem, Piece, Rows, Stream};

use crate::context::{Context, KIB, MIB};
use crate::model::Mode;
use crate::shape::Shape;
use crate::verdict::{Verdict, checking, for_each, on_threads, same};

cases!(OneDevice:
    a_first_read_sees_zeros,
    a_first_partial_write_leaves_zeros_around_it,
    a_first_whole_write_is_not_zeroed_afterwards,
    a_first_kernel_sees_zeros,
    taking_the_address_writes_the_zeros,
    parts_and_untracked_handles_hold_zeros,
    racing_first_readers_see_zeros,
    attached_memory_holds_zeros,
    large_memory_holds_zeros,
    unzeroed_memory_holds_what_is_written,
    zeroing_a_reused_block_waits_for_its_last_owner,
);

const LEN: usize = 12 * KIB;
const ZEROS: &[u8] = &[0; LEN];

/// New memory, where an allocator that reuses its blocks has just had other bytes.
fn fresh(cx: &Context, kind: Kind, len: usize) -> Verdict<Mem<u8>> {
    drop(cx.holding(kind, &vec![0xa5; len])?);
    Ok(cx.device.alloc(len, kind)?)
}

/// Runs `checks` on each kind, blocking and on a stream.
fn each_way(cx: &Context, checks: impl Fn(Kind, Mode<'_>) -> Verdict) -> Verdict {
    let stream = cx.device.stream()?;
    for_each(cx.kinds(), |kind| for_each(Mode::both(&stream), |mode| checks(kind, mode)))
}

fn a_first_read_sees_zeros(cx: &Context) -> Verdict {
    each_way(cx, |kind, mode| {
        for len in [LEN, 256] {
            let (mem, mut dst) = (fresh(cx, kind, LEN)?, cx.device.upload(&cx.random(len))?);
            mode.copy((&mut dst).into(), mem.view(LEN - len..)?, &Shape::Flat(len))?;
            same(&dst.to_vec()?, &ZEROS[..len])?;
            same(&mem.to_vec()?, ZEROS)?;
        }
        Ok(())
    })?;
    let stream = cx.device.stream()?;
    for_each(cx.kinds(), |kind| {
        same(&fresh(cx, kind, LEN)?.to_vec()?, ZEROS)?;
        same(&stream.alloc(LEN, kind)?.to_vec()?, ZEROS)?;
        if kind.is_cpu_visible() {
            same(fresh(cx, kind, LEN)?.read()?, ZEROS)?;
            same(fresh(cx, kind, LEN)?.write()?, ZEROS)?;
        }
        Ok(())
    })
}

fn a_first_partial_write_leaves_zeros_around_it(cx: &Context) -> Verdict {
    let data = cx.random(LEN);
    let src = cx.device.upload(&data)?;
    let shapes = [
        Shape::Flat(LEN - 1),
        // These span the whole buffer without covering it.
        Shape::Rows(Rows { width: KIB, height: 2, dst_pitch: LEN - KIB, src_pitch: KIB }),
        Shape::Pieces([0, LEN - 64].map(|dst| Piece { dst, src: 64, len: 64 }).into()),
    ];
    each_way(cx, |kind, mode| {
        for_each(&shapes, |shape| {
            let (mut mem, mut expected) = (fresh(cx, kind, LEN)?, ZEROS.to_vec());
            let (dst_len, src_len) = shape.extents();
            mode.copy(mem.view_mut(..dst_len)?, src.view(..src_len)?, shape)?;
            shape.apply(&mut expected, &data);
            same(&mem.to_vec()?, &expected)
        })?;
        let mut mem = fresh(cx, kind, LEN)?;
        mode.fill(mem.view_mut(1..)?, 9)?;
        checking("a fill", || same(&mem.to_vec()?, &[&[0], &[9; LEN - 1][..]].concat()))?;

        let mut mem = fresh(cx, kind, LEN)?;
        mode.copy_pieces_within(
            (&mut mem).into(),
            &[Piece { dst: 0, src: LEN / 2, len: LEN / 2 }],
        )?;
        checking("a copy within", || same(&mem.to_vec()?, ZEROS))
    })
}

fn a_first_whole_write_is_not_zeroed_afterwards(cx: &Context) -> Verdict {
    let data = cx.random(LEN);
    let src = cx.device.upload(&data)?;
    each_way(cx, |kind, mode| {
        let (mut copied, mut filled) = (fresh(cx, kind, LEN)?, fresh(cx, kind, LEN)?);
        mode.copy((&mut copied).into(), (&src).into(), &Shape::Flat(LEN))?;
        mode.fill((&mut filled).into(), 9)?;
        same(&copied.to_vec()?, &data)?;
        same(&filled.to_vec()?, &[9; LEN])
    })
}

fn a_first_kernel_sees_zeros(cx: &Context) -> Verdict {
    cx.require_kernel()?;
    let stream = cx.device.stream()?;
    for_each(cx.own_kinds().into_iter().filter(|&kind| kind != Kind::Pinned), |kind| {
        let (read, mut written) = (fresh(cx, kind, KIB)?, fresh(cx, kind, KIB)?);
        cx.add(&stream, written.view_mut(..100)?, Some(read.view(..100)?), 3)?;
        same(&written.to_vec()?, &[&[3; 100], &ZEROS[100..KIB]].concat())?;

        let mut updated = fresh(cx, kind, KIB)?;
        cx.add(&stream, &mut updated, None, 5)?;
        same(&updated.to_vec()?, &[5; KIB])
    })
}

fn taking_the_address_writes_the_zeros(cx: &Context) -> Verdict {
    for_each([Kind::Pinned, Kind::Host], |kind| {
        let mem = fresh(cx, kind, LEN)?;
        let address = mem.host_ptr()?;
        // SAFETY: it has that many bytes, and no work is queued on them.
        let bytes = unsafe { std::slice::from_raw_parts_mut(address.as_ptr(), LEN) };
        same(bytes, ZEROS)?;
        bytes.fill(4);
        same(&mem.to_vec()?, &[4; LEN])
    })
}

fn parts_and_untracked_handles_hold_zeros(cx: &Context) -> Verdict {
    let half = &ZEROS[LEN / 2..];
    each_way(cx, |kind, mode| {
        if !cx.is_divisible(kind)? {
            return Ok(());
        }
        for fills_the_head in [true, false] {
            let mut head = fresh(cx, kind, LEN)?;
            let mut tail = head.split_off(LEN / 2)?;
            mode.fill(if fills_the_head { &mut head } else { &mut tail }.into(), 9)?;
            head.join(tail)?;
            let mut expected = [&[9; LEN / 2], half];
            expected.rotate_left(usize::from(!fills_the_head));
            same(&head.to_vec()?, &expected.concat())?;
        }
        // SAFETY: the one use of it is a blocking read.
        let handle = unsafe { fresh(cx, kind, LEN)?.into_untracked()? };
        same(&handle.view(..)?.to_vec()?, ZEROS)
    })
}

fn racing_first_readers_see_zeros(cx: &Context) -> Verdict {
    let streams = [cx.device.stream()?, cx.device.stream()?];
    let read = |mem: &Mem<u8>, stream: Option<&Stream>| {
        let mut dst = cx.device.upload(&[1; LEN])?;
        let mode = stream.map_or(Mode::Blocking, Mode::On);
        mode.copy((&mut dst).into(), mem.into(), &Shape::Flat(LEN))?;
        same(&dst.to_vec()?, ZEROS)
    };
    for_each(cx.kinds(), |kind| {
        (0..4).try_for_each(|_| {
            let mem = fresh(cx, kind, LEN)?;
            on_threads(4, |index| read(&mem, streams.get(index)))
        })
    })
}

fn attached_memory_holds_zeros(cx: &Context) -> Verdict {
    cx.require(Capabilities::ATTACH_HOST)?;
    let (mut mem, mut dst) = (fresh(cx, Kind::Host, LEN)?, cx.device.upload(&[1; LEN])?);
    mem.attach(&cx.device)?;
    cx.device.stream()?.copy(&mut dst, &mem)?;
    same(&dst.to_vec()?, ZEROS)
}

fn large_memory_holds_zeros(cx: &Context) -> Verdict {
    let zeros = vec![0; 5 * MIB + 1];
    for_each(cx.kinds(), |kind| same(&fresh(cx, kind, zeros.len())?.to_vec()?, &zeros))
}

fn unzeroed_memory_holds_what_is_written(cx: &Context) -> Verdict {
    let (stream, data) = (cx.device.stream()?, cx.random(LEN));
    for_each(cx.kinds(), |kind| {
        // SAFETY: every element is written before any is read.
        let both = unsafe { [cx.device.alloc_uninit(LEN, kind)?, stream.alloc_uninit(LEN, kind)?] };
        both.into_iter().try_for_each(|mut mem| {
            stream.copy(mem.view_mut(..100)?, &data[..100])?;
            mem.view_mut(100..)?.copy_from(&data[100..])?;
            same(&mem.to_vec()?, &data)
        })
    })
}

/// The stream's next allocation takes the block at once, while an upload from it is still queued.
fn zeroing_a_reused_block_waits_for_its_last_owner(cx: &Context) -> Verdict {
    let cx = cx.private()?;
    if std::env::var_os("MEMHAL_POOL").is_none() {
        // With more room, the pool would sooner grow than reuse pinned memory that is busy.
        cx.device.set_pinned_budget(Some(LEN / 2 * 3))?;
    }
    let stream = cx.device.stream()?;
    for_each(cx.own_kinds(), |kind| {
        let (data, mut old) = (cx.random(LEN), stream.alloc(LEN, kind)?);
        old.copy_from_slice(&data)?;
        let (mut first, mut second) = (cx.device.upload(&[1; LEN])?, cx.device.upload(&[1; LEN])?);
        cx.stall(&stream)?.release_during(|| {
            stream.copy(&mut first, &old)?;
            drop(old);
            Ok(stream.copy(&mut second, &stream.alloc::<u8>(LEN, kind)?)?)
        })?;
        checking("the old block's copy", || same(&first.to_vec()?, &data))?;
        checking("the new block's copy", || same(&second.to_vec()?, ZEROS))
    })
}
