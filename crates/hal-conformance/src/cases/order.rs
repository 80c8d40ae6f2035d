//! Conflicting work waits. One stream is stalled, so a missing wait lets the other overtake it.

use memhal::{Access, Kind, Mem, Route, Stream};

use crate::context::{Context, KIB, plus};
use crate::hold::stays_pending;
use crate::verdict::{Verdict, ensure, for_each, same, skip};

cases!(OneDevice:
    a_read_waits_for_a_write,
    a_write_waits_for_a_write,
    a_write_waits_for_every_read,
    a_wait_carries_through_a_third_stream,
    blocking_reads_wait_for_a_write,
    blocking_writes_wait_for_a_read,
    kernels_wait_and_are_waited_for,
    parts_inherit_work_and_pass_it_on,
    a_slice_is_copied_in_stream_order_and_then_left_alone,
    tracking_again_waits_for_untracked_work,
);

pub(super) const LEN: usize = 16 * KIB;

/// Memory that holds `old`, with device memory to write it from and to read it into.
pub(super) struct Scene {
    /// The one to stall.
    pub(super) first: Stream,
    pub(super) second: Stream,
    pub(super) mem: Mem<u8>,
    pub(super) old: Vec<u8>,
    /// It holds `new`.
    pub(super) source: Mem<u8>,
    pub(super) new: Vec<u8>,
    pub(super) sink: Mem<u8>,
}

/// Plays a scene with each kind whose copies the device queues.
pub(super) fn each_scene(cx: &Context, play: impl Fn(Scene) -> Verdict) -> Verdict {
    let mut has_played = false;
    for_each(cx.own_kinds(), |kind| {
        let (old, new) = (cx.random(LEN), cx.random(LEN));
        let (mem, source) = (cx.holding(kind, &old)?, cx.device.upload(&new)?);
        let (first, second) = (cx.device.stream()?, cx.device.stream()?);
        if [first.route(&mem, &source)?, first.route(&source, &mem)?] != [Route::Direct; 2] {
            return Ok(());
        }
        has_played = true;
        play(Scene { first, second, mem, old, source, new, sink: cx.device.upload(&[0; LEN])? })
    })?;
    if has_played { Ok(()) } else { skip("the device queues no copy") }
}

fn a_read_waits_for_a_write(cx: &Context) -> Verdict {
    each_scene(cx, |mut it| {
        let hold = cx.stall(&it.first)?;
        it.first.copy(&mut it.mem, &it.source)?;
        it.second.copy(&mut it.sink, &it.mem)?;
        stays_pending(|| it.sink.is_ready(Access::Read))?;
        hold.release()?;
        same(&it.sink.to_vec()?, &it.new)
    })
}

fn a_write_waits_for_a_write(cx: &Context) -> Verdict {
    each_scene(cx, |mut it| {
        let hold = cx.stall(&it.first)?;
        it.first.copy(&mut it.mem, &it.sink)?;
        it.second.copy(&mut it.mem, &it.source)?;
        stays_pending(|| it.mem.is_ready(Access::Read))?;
        hold.release()?;
        it.first.synchronize()?;
        same(&it.mem.to_vec()?, &it.new)
    })
}

fn a_write_waits_for_every_read(cx: &Context) -> Verdict {
    each_scene(cx, |mut it| {
        let (third, mut other_sink) = (cx.device.stream()?, cx.device.upload(&[0; LEN])?);
        let hold = cx.stall(&it.first)?;
        it.first.copy(&mut it.sink, &it.mem)?;
        // The last read is not the one that is held back.
        third.copy(&mut other_sink, &it.mem)?;
        it.second.copy(&mut it.mem, &it.source)?;
        stays_pending(|| it.mem.is_ready(Access::Read))?;
        hold.release()?;
        same(&it.sink.to_vec()?, &it.old)?;
        same(&other_sink.to_vec()?, &it.old)?;
        same(&it.mem.to_vec()?, &it.new)
    })
}

fn a_wait_carries_through_a_third_stream(cx: &Context) -> Verdict {
    each_scene(cx, |mut it| {
        let (third, mut last) = (cx.device.stream()?, cx.device.upload(&[0; LEN])?);
        let hold = cx.stall(&it.first)?;
        it.first.copy(&mut it.mem, &it.source)?;
        it.second.copy(&mut it.sink, &it.mem)?;
        third.copy(&mut last, &it.sink)?;
        stays_pending(|| last.is_ready(Access::Read))?;
        hold.release()?;
        same(&last.to_vec()?, &it.new)
    })
}

fn blocking_reads_wait_for_a_write(cx: &Context) -> Verdict {
    type Read = fn(&mut Scene) -> memhal::Result<Vec<u8>>;
    let reads: [Read; 3] = [
        |it| it.mem.to_vec(),
        |it| it.sink.copy_from(&it.mem).and_then(|()| it.sink.to_vec()),
        |it| {
            if it.mem.kind() == Kind::Device {
                it.mem.to_vec()
            } else {
                it.mem.read().map(Vec::from)
            }
        },
    ];
    reads.into_iter().try_for_each(|read| {
        each_scene(cx, |mut it| {
            let hold = cx.stall(&it.first)?;
            it.first.copy(&mut it.mem, &it.source)?;
            ensure!(!it.mem.is_ready(Access::Read)?, "it is ready before it is written");
            hold.must_block(|| same(&read(&mut it)?, &it.new))
        })
    })
}

fn blocking_writes_wait_for_a_read(cx: &Context) -> Verdict {
    type Write = fn(&mut Mem<u8>) -> memhal::Result<()>;
    let writes: [Write; 2] = [
        |mem| mem.copy_from_slice(&[9; LEN]),
        |mem| {
            if mem.kind() == Kind::Device { mem.fill(9) } else { mem.write().map(|it| it.fill(9)) }
        },
    ];
    writes.into_iter().try_for_each(|write| {
        each_scene(cx, |mut it| {
            let hold = cx.stall(&it.first)?;
            it.first.copy(&mut it.sink, &it.mem)?;
            ensure!(!it.mem.is_ready(Access::Write)?, "it is ready before it has been read");
            hold.must_block(|| Ok(write(&mut it.mem)?))?;
            same(&it.sink.to_vec()?, &it.old)?;
            same(&it.mem.to_vec()?, &[9; LEN])
        })
    })
}

fn kernels_wait_and_are_waited_for(cx: &Context) -> Verdict {
    cx.require_kernel()?;
    each_scene(cx, |mut it| {
        if it.mem.kind() == Kind::Pinned {
            return Ok(());
        }
        let (third, part) = (cx.device.stream()?, ..KIB);
        let hold = cx.stall(&it.first)?;
        it.first.copy(&mut it.mem, &it.source)?;
        cx.add(&it.second, it.sink.view_mut(part)?, Some(it.mem.view(part)?), 1)?;
        third.copy(it.mem.view_mut(part)?, it.sink.view(part)?)?;
        stays_pending(|| Ok(it.sink.is_ready(Access::Read)? || it.mem.is_ready(Access::Read)?))?;
        hold.release()?;
        same(&it.mem.to_vec()?, &[&plus(&it.new[part], 1), &it.new[KIB..]].concat())
    })
}

fn parts_inherit_work_and_pass_it_on(cx: &Context) -> Verdict {
    each_scene(cx, |mut it| {
        if !cx.is_divisible(it.mem.kind())? {
            return Ok(());
        }
        let hold = cx.stall(&it.first)?;
        it.first.copy(&mut it.mem, &it.source)?;
        let tail = it.mem.split_off(LEN / 2)?;
        hold.must_block(|| same(&tail.to_vec()?, &it.new[LEN / 2..]))?;

        let (mut tail, hold) = (tail, cx.stall(&it.first)?);
        it.first.copy(&mut tail, it.source.view(..LEN / 2)?)?;
        it.mem.join(tail)?;
        hold.must_block(|| same(&it.mem.to_vec()?, &it.new[..LEN / 2].repeat(2)))
    })
}

fn a_slice_is_copied_in_stream_order_and_then_left_alone(cx: &Context) -> Verdict {
    each_scene(cx, |mut it| {
        let (mut slice, hold) = (it.old.clone(), cx.stall(&it.first)?);
        it.first.copy(&mut it.mem, &it.source)?;
        hold.must_block(|| {
            it.first.copy(&mut slice, &it.mem)?;
            same(&slice, &it.new)
        })?;
        let (hold, earlier) = (cx.stall(&it.first)?, it.first.record()?);
        hold.must_block(|| {
            it.first.copy(&mut it.sink, &slice)?;
            slice.fill(0);
            ensure!(earlier.is_complete()?, "the copy overtook its stream's earlier work");
            Ok(())
        })?;
        same(&it.sink.to_vec()?, &it.new)
    })
}

fn tracking_again_waits_for_untracked_work(cx: &Context) -> Verdict {
    each_scene(cx, |it| {
        if !cx.is_divisible(it.mem.kind())? {
            return Ok(());
        }
        // SAFETY: one copy is all that goes through the handle.
        let handle = unsafe { it.mem.into_untracked()? };
        let hold = cx.stall(&it.first)?;
        it.first.copy(&handle, &it.source)?;
        let mem = handle.into_tracked()?;
        hold.must_block(|| same(&mem.to_vec()?, &it.new))
    })
}
