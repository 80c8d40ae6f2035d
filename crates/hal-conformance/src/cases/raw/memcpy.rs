//! `Memcpy`: copies and fills.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;

use hal::{Buffer, Kind, Memcpy, Native, Piece, Place, Support};

use super::{Rig, host};
use crate::context::{Context, KIB};
use crate::model::{GUARD, OFFSETS};
use crate::shape::{Shape, widest};
use crate::verdict::{Verdict, checking, ensure, for_each, is_supported, on_threads};

cases!(OneDevice:
    device_memory_copies_to_and_from_device_pinned_and_ordinary_memory,
    a_buffer_that_it_cannot_reach_is_refused,
    every_accepted_copy_moves_just_its_bytes,
    fills_write_just_their_range,
    a_queue_runs_its_work_in_order,
    threads_share_a_queue,
    the_context_is_entered_once_and_survives_unwinding,
);

fn device_memory_copies_to_and_from_device_pinned_and_ordinary_memory(cx: &Context) -> Verdict {
    let rig = Rig::new(cx)?;
    let [device, other] = [rig.block(Kind::Device, KIB)?, rig.block(Kind::Device, KIB)?];
    let (pinned, ordinary) = (rig.block(Kind::Pinned, KIB)?, [0; KIB]);
    let ends = [("device", other.at(0)), ("pinned", pinned.at(0)), ("ordinary", host(&ordinary))];
    for (name, end) in ends {
        for offset in [0, 1] {
            let (here, there) = (device.at(offset), end.advance(offset));
            let support = |dst, src| rig.allocator.copy_support(dst, src);
            ensure!(support(here, there) != Support::No, "it does not copy from {name} memory");
            ensure!(support(there, here) != Support::No, "it does not copy to {name} memory");
        }
    }
    Ok(())
}

/// Device memory of a backend that no other knows.
struct Stranger;

// SAFETY: it gives no address, so nothing can reach its bytes.
unsafe impl Buffer for Stranger {
    fn size(&self) -> usize {
        KIB
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        None
    }

    fn native(&self) -> Option<Native> {
        None
    }
}

fn a_buffer_that_it_cannot_reach_is_refused(cx: &Context) -> Verdict {
    let rig = Rig::new(cx)?;
    let (own, other) = (rig.block(Kind::Device, KIB)?, Place::Buffer(&Stranger, 0));
    for (dst, src) in [(own.at(0), other), (other, own.at(0))] {
        ensure!(rig.allocator.copy_support(dst, src) == Support::No, "it accepts the copy");
    }
    // SAFETY: the range is within the buffer, which lives for ever.
    let has_filled =
        rig.run(|queue| is_supported(unsafe { queue.fill(&Stranger, 0..KIB, &[1]) }))?;
    ensure!(!has_filled, "it accepts the fill");
    Ok(())
}

/// Whether the queue took the copy. A list of pieces is overwritten as soon as the call returns.
///
/// # Safety
///
/// The terms of use of [`Memcpy`].
unsafe fn copy(queue: &dyn Memcpy, dst: Place<'_>, src: Place<'_>, shape: &Shape) -> Verdict<bool> {
    // SAFETY: the caller's terms.
    unsafe {
        match shape {
            Shape::Flat(len) => Ok(queue.copy(dst, src, *len).map(|()| true)?),
            Shape::Rows(rows) => is_supported(queue.copy_rows(dst, src, *rows)),
            Shape::Pieces(pieces) => {
                let mut list = pieces.clone();
                let answer = queue.copy_pieces(dst, src, &list);
                std::hint::black_box(&mut list).fill(Piece { dst: 0, src: 0, len: 1 });
                std::hint::black_box(&list);
                is_supported(answer)
            }
        }
    }
}

fn every_accepted_copy_moves_just_its_bytes(cx: &Context) -> Verdict {
    let rig = Rig::new(cx)?;
    let shapes = [
        Shape::Flat(1),
        Shape::Flat(20 * KIB + 3),
        Shape::rows(37, 41, 3, 10),
        Shape::rows(128, 9, 64, 0),
        Shape::pieces(&mut cx.rng(), 40, 300, 1),
    ];
    let len = widest(&shapes) + 3 * GUARD;
    for_each(cx.own_kinds(), |src_kind| {
        let src = rig.block(src_kind, len)?;
        for dst_kind in cx.own_kinds() {
            let mut dst = rig.block(dst_kind, len)?;
            if rig.allocator.copy_support(dst.at(0), src.at(0)) == Support::No {
                continue;
            }
            for (shape, (to, from)) in shapes.iter().flat_map(|it| OFFSETS.map(|at| (it, at))) {
                checking(format!("to {dst_kind}: {shape} from {from} to {to}"), || {
                    rig.scramble(&mut dst)?;
                    // SAFETY: the shape fits, the backend accepts the pair, and `run` ends it.
                    if rig.run(|queue| unsafe { copy(queue, dst.at(to), src.at(from), shape) })? {
                        shape.apply(&mut dst.expected[to..], &src.expected[from..]);
                    }
                    rig.verify(&dst)
                })?;
            }
        }
        rig.verify(&src)
    })
}

fn fills_write_just_their_range(cx: &Context) -> Verdict {
    let rig = Rig::new(cx)?;
    for_each(cx.own_kinds(), |kind| {
        let mut block = rig.block(kind, 8 * KIB)?;
        for size in [1, 2, 3, 4, 8, 16, 24] {
            for (start, count) in [(GUARD, 256), (GUARD + 1, 1), (GUARD + 3, 101)] {
                let (mut pattern, range) = (cx.random(size), start..start + count * size);
                let filled = pattern.repeat(count);
                let has_filled = rig.run(|queue| {
                    // SAFETY: the range is within the buffer, and `run` ends the work.
                    let answer = unsafe { queue.fill(&*block.buffer, range.clone(), &pattern) };
                    pattern.fill(0);
                    is_supported(answer)
                })?;
                ensure!(has_filled || (kind, size) != (Kind::Device, 1), "it fills no byte");
                if has_filled {
                    block.expected[range].copy_from_slice(&filled);
                }
                checking(format!("{count} times {size} bytes at {start}"), || rig.verify(&block))?;
            }
        }
        Ok(())
    })
}

fn a_queue_runs_its_work_in_order(cx: &Context) -> Verdict {
    const STEP: usize = 4 * KIB;
    let rig = Rig::new(cx)?;
    let mut block = rig.block(Kind::Device, 65 * STEP)?;
    let (buffer, expected) = (&*block.buffer, &mut block.expected);
    // Each step reads what the last wrote, and then overwrites what it read.
    rig.run(|queue| {
        for (from, to) in (0..64).map(|step| (step * STEP, (step + 1) * STEP)) {
            // SAFETY: the ranges are apart and within the buffer, and `run` ends the work.
            unsafe {
                queue.copy(Place::Buffer(buffer, to), Place::Buffer(buffer, from), STEP)?;
                queue.fill(buffer, from..to, &[0x5a])?;
            }
            expected.copy_within(from..to, to);
            expected[from..to].fill(0x5a);
        }
        Ok(())
    })?;
    rig.verify(&block)
}

fn threads_share_a_queue(cx: &Context) -> Verdict {
    let rig = Rig::new(cx)?;
    on_threads(4, |_| {
        let mut block = rig.block(Kind::Device, 4 * KIB)?;
        (0..25).try_for_each(|_| rig.scramble(&mut block).and_then(|()| rig.verify(&block)))
    })
}

fn the_context_is_entered_once_and_survives_unwinding(cx: &Context) -> Verdict {
    let (rig, mut runs) = (Rig::new(cx)?, 0);
    rig.queue.with_context(&mut || runs += 1)?;
    ensure!(runs == 1, "the body ran {runs} times");
    let unwinding = || rig.queue.with_context(&mut || resume_unwind(Box::new(())));
    ensure!(catch_unwind(AssertUnwindSafe(unwinding)).is_err(), "the unwinding was swallowed");
    ensure!(!rig.queue.is_capturing()?, "a new queue is capturing a graph");
    rig.verify(&rig.block(Kind::Device, KIB)?)
}
