//! Memory is reused without a wait on the host, and without a race.

use memhal::{Capabilities, ErrorKind, Kind, Mem, MemoryStats, Stream};

use crate::context::{Context, KIB, MIB};
use crate::verdict::{Verdict, checking, ensure, for_each, on_threads, refused, same, skip};

cases!(OneDevice:
    blocks_are_aligned_and_apart,
    a_steady_loop_stops_calling_the_driver,
    a_stream_reuses_its_own_block_at_once,
    idle_memory_is_preferred_to_waiting,
    a_reused_block_waits_for_its_last_owner,
    merged_and_split_blocks_keep_their_work,
    the_cpu_waits_before_it_writes_a_reused_block,
    the_cpu_gets_a_ready_block_while_there_is_room,
    a_tight_loop_waits_for_another_streams_work,
    racing_threads_never_see_each_others_bytes,
    a_budget_reclaims_before_it_refuses,
    trimming_frees_idle_pages_between_live_blocks,
    idle_pinned_memory_is_bounded,
);

const SMALL: usize = 16 * KIB;
/// With any driver's padding, a block of this size fills 8 MiB and no more.
const HALF: usize = 8 * MIB - KIB;
const WHOLE: usize = 2 * HALF;

impl Context {
    fn stats(&self, kind: Kind) -> Verdict<MemoryStats> {
        Ok(self.device.stats(kind)?)
    }

    fn pooled_kinds(&self) -> impl Iterator<Item = Kind> {
        self.own_kinds().into_iter().filter(|&kind| kind != Kind::Managed)
    }

    /// The device with an empty pool of its own. Skips the case if pooling has been turned off.
    fn empty_pool(&self) -> Verdict<Self> {
        let own = self.private()?;
        drop((own.device.alloc::<u8>(1, Kind::Device)?, own.device.alloc::<u8>(1, Kind::Device)?));
        if own.stats(Kind::Device)?.driver_allocations > 1 && std::env::var("MEMHAL_POOL").is_ok() {
            return skip("MEMHAL_POOL turns the pool off");
        }
        own.device.trim()?;
        Ok(own)
    }

    /// Runs `body`, and fails if that took memory of `kind` from the driver.
    fn without_growth<T>(&self, kind: Kind, body: impl FnOnce() -> Verdict<T>) -> Verdict<T> {
        let before = self.stats(kind)?.driver_allocations;
        let value = body()?;
        let calls = self.stats(kind)?.driver_allocations - before;
        ensure!(calls == 0, "the pool asked the driver for more {kind} memory {calls} times");
        Ok(value)
    }
}

fn blocks_are_aligned_and_apart(cx: &Context) -> Verdict {
    let (mut rng, info, stream) = (cx.rng(), cx.info(), cx.device.stream()?);
    // A handle and an offset in it. With pointers, there is one space for all.
    let place = |mem: &Mem<u8>| {
        if info.has(Capabilities::POINTERS) {
            return Ok((0, mem.device_ptr()?.address()));
        }
        let granted = stream.launch(|launch| launch.read(mem)?.handle());
        granted.map(|handle| (handle.raw.addr(), handle.byte_offset))
    };
    let mut blocks = Vec::new();
    for size in
        [1, 255, 256, 257, MIB, MIB + 1].into_iter().chain([0; 40].map(|_| rng.usize(1..SMALL)))
    {
        let mem = cx.device.alloc::<u8>(size, Kind::Device)?;
        blocks.push((place(&mem)?, mem));
        if rng.u8(..4) == 0 {
            blocks.swap_remove(rng.usize(..blocks.len()));
        }
    }
    blocks.sort_by_key(|&(place, _)| place);
    let mut free_from = (0, 0);
    for &((handle, address), ref mem) in &blocks {
        ensure!(address % info.alignment as u64 == 0, "{address:#x} is not aligned");
        let is_apart = (handle, address) >= free_from;
        ensure!(is_apart, "{address:#x} is in the block or the padding before it");
        free_from = (handle, address + (mem.len().next_multiple_of(32) + info.padding) as u64);
    }
    Ok(())
}

fn a_steady_loop_stops_calling_the_driver(cx: &Context) -> Verdict {
    let cx = cx.empty_pool()?;
    let stream = cx.device.stream()?;
    for_each(cx.pooled_kinds(), |kind| {
        let round = |_| -> Verdict {
            let odd = [1, 3 * KIB + 1, MIB - 1, 3 * MIB + 7].map(|size| stream.alloc(size, kind));
            for mem in odd {
                stream.fill(mem?.view_mut(..1)?, 1u8)?;
            }
            Ok(stream.synchronize()?)
        };
        (0..3).try_for_each(round)?;
        cx.without_growth(kind, || (0..6).try_for_each(round))
    })
}

fn a_stream_reuses_its_own_block_at_once(cx: &Context) -> Verdict {
    const ROUNDS: u8 = 8;
    let cx = cx.empty_pool()?;
    cx.require_room(WHOLE)?;
    let stream = cx.device.stream()?;
    let mut sink = cx.holding(Kind::Pinned, &[0; KIB * ROUNDS as usize])?;
    let first = stream.alloc::<u8>(HALF, Kind::Device)?;
    let hold = cx.stall(&stream)?;
    drop(first);
    cx.without_growth(Kind::Device, || {
        for round in 0..ROUNDS {
            let (mut mem, at) = (stream.alloc(HALF, Kind::Device)?, usize::from(round) * KIB);
            stream.fill(&mut mem, round)?;
            stream.copy(sink.view_mut(at..at + KIB)?, mem.view(..KIB)?)?;
        }
        Ok(())
    })?;
    hold.release()?;
    same(&sink.to_vec()?, &(0..ROUNDS).flat_map(|round| [round; KIB]).collect::<Vec<_>>())
}

fn idle_memory_is_preferred_to_waiting(cx: &Context) -> Verdict {
    let cx = cx.empty_pool()?;
    let (stalled, other) = (cx.device.stream()?, cx.device.stream()?);
    let (old, new) = (cx.random(SMALL), cx.random(SMALL));
    let (busy, mut sink) = (cx.holding(Kind::Device, &old)?, cx.holding(Kind::Device, &new)?);
    let hold = cx.stall(&stalled)?;
    stalled.copy(&mut sink, &busy)?;
    drop(busy);
    same(&cx.device.upload(&new)?.to_vec()?, &new)?;
    let mut mem = other.alloc(SMALL, Kind::Device)?;
    other.fill(&mut mem, 1u8)?;
    other.synchronize()?;
    hold.release()?;
    same(&sink.to_vec()?, &old)
}

/// Drops blocks of the sizes `old` while stalled copies have yet to read them, leaves no room for
/// blocks of the sizes `new` but in their place, and lets `write` loose on those.
fn reuse(
    cx: &Context,
    (old, new): (&[usize], &[usize]),
    write: impl Fn(&Stream, &mut Mem<u8>) -> Verdict,
) -> Verdict {
    let cx = cx.empty_pool()?;
    cx.require_room(WHOLE)?;
    let (stalled, next) = (cx.device.stream()?, cx.device.stream()?);
    drop(cx.device.alloc::<u8>(WHOLE, Kind::Device)?);
    let mut copies = Vec::new();
    for &size in old {
        let data = cx.random(size);
        let (src, sink) = (cx.holding(Kind::Device, &data)?, cx.device.alloc(size, Kind::Pinned)?);
        copies.push((cx.device.stream()?, data, src, sink));
    }
    let hold = cx.stall(&stalled)?;
    cx.device.set_budget(Some(cx.stats(Kind::Device)?.reserved_bytes))?;
    let (released, mut sinks) = (stalled.record()?, Vec::new());
    for (index, (stream, data, src, mut sink)) in copies.into_iter().enumerate() {
        // Only the first is held up, so that a merge which keeps the latest work loses it.
        if index == 0 {
            stream.wait(&released)?;
        }
        stream.copy(&mut sink, &src)?;
        sinks.push((data, sink));
    }
    let mut blocks = cx.without_growth(Kind::Device, || {
        // SAFETY: `write` reads none of it.
        let alloc = |&size| unsafe { next.alloc_uninit(size, Kind::Device) };
        Ok(new.iter().map(alloc).collect::<Result<Vec<_>, _>>()?)
    })?;
    hold.release_during(|| blocks.iter_mut().rev().try_for_each(|mem| write(&next, mem)))?;
    sinks.iter().try_for_each(|(data, sink)| same(sink.read()?, data))
}

fn a_reused_block_waits_for_its_last_owner(cx: &Context) -> Verdict {
    let sizes: (&[_], &[_]) = (&[WHOLE], &[WHOLE]);
    checking("queued", || reuse(cx, sizes, |stream, mem| Ok(stream.fill(mem, 0)?)))?;
    checking("blocking", || reuse(cx, sizes, |_, mem| Ok(mem.view_mut(..KIB)?.fill(0)?)))?;
    if !cx.info().has(Capabilities::POINTERS) {
        return Ok(());
    }
    checking("by its address", || {
        reuse(cx, sizes, |_, mem| {
            mem.device_ptr()?;
            ensure!(mem.is_ready(memhal::Access::Write)?, "it was given out while still in use");
            Ok(())
        })
    })
}

fn merged_and_split_blocks_keep_their_work(cx: &Context) -> Verdict {
    let fill = |stream: &Stream, mem: &mut Mem<u8>| Ok(stream.fill(mem, 0)?);
    checking("merged", || reuse(cx, (&[HALF, HALF], &[WHOLE]), fill))?;
    checking("split", || reuse(cx, (&[WHOLE], &[HALF, HALF]), fill))
}

fn the_cpu_waits_before_it_writes_a_reused_block(cx: &Context) -> Verdict {
    const ROUNDS: usize = 8;
    let cx = cx.empty_pool()?;
    // There is no room for a block that is ready.
    cx.device.set_pinned_budget(Some(4 * KIB))?;
    let stream = cx.device.stream()?;
    for_each(cx.pooled_kinds().filter(|kind| kind.is_cpu_visible()), |kind| {
        let data = cx.random(ROUNDS * KIB);
        let mut sink = cx.holding(Kind::Device, &[0; ROUNDS * KIB])?;
        cx.stall(&stream)?.release_during(|| {
            for at in (0..data.len()).step_by(KIB) {
                let mut mem = cx.device.alloc::<u8>(KIB, kind)?;
                same(mem.read()?, &[0; KIB])?;
                mem.write()?.copy_from_slice(&data[at..at + KIB]);
                stream.copy(sink.view_mut(at..at + KIB)?, &mem)?;
            }
            Ok(())
        })?;
        same(&sink.to_vec()?, &data)
    })
}

fn the_cpu_gets_a_ready_block_while_there_is_room(cx: &Context) -> Verdict {
    let cx = cx.empty_pool()?;
    let (stream, mut sink) = (cx.device.stream()?, cx.holding(Kind::Device, &[0; KIB])?);
    // A driver may wait for every stream when it pins memory.
    drop(cx.holding(Kind::Pinned, &[0; KIB])?);
    let hold = cx.stall(&stream)?;
    for round in 0..100u8 {
        let mut mem = stream.alloc::<u8>(KIB, Kind::Pinned)?;
        ensure!(mem.is_ready(memhal::Access::Write)?, "block {round} is still in use");
        mem.write()?.fill(round);
        stream.copy(&mut sink, &mem)?;
    }
    hold.release()?;
    same(&sink.to_vec()?, &[99; KIB])
}

fn a_tight_loop_waits_for_another_streams_work(cx: &Context) -> Verdict {
    let cx = cx.private()?;
    let (looping, stalled) = (cx.device.stream()?, cx.device.stream()?);
    let mut sink = cx.holding(Kind::Device, &[0; SMALL])?;
    (0..1000).try_for_each(|_| looping.alloc::<u8>(SMALL, Kind::Device).map(drop))?;
    let mut mem = looping.alloc(SMALL, Kind::Device)?;
    mem.fill(1)?;
    cx.stall(&stalled)?.release_during(|| {
        stalled.copy(&mut sink, &mem)?;
        drop(mem);
        same(&looping.alloc(SMALL, Kind::Device)?.to_vec()?, &[0; SMALL])
    })?;
    same(&sink.to_vec()?, &[1; SMALL])
}

fn racing_threads_never_see_each_others_bytes(cx: &Context) -> Verdict {
    const THREADS: usize = 4;
    const ROUNDS: usize = 60;
    const EDGE: usize = 64;
    let cx = cx.private()?;
    cx.require_room(WHOLE)?;
    cx.device.set_budget(Some(24 * MIB))?;
    on_threads(THREADS, |thread| {
        let (stream, mut rng) = (cx.device.stream()?, cx.rng());
        let mut sink = cx.holding(Kind::Pinned, &[0xff; ROUNDS * 2 * EDGE])?;
        let mut expected = Vec::new();
        for round in 0..ROUNDS {
            let size = if round % 8 == 0 { MIB } else { EDGE } + rng.usize(..4 * SMALL);
            let mut mem = stream.alloc(size, Kind::Device)?;
            let tag = if rng.bool() { (thread * ROUNDS + round + 1) as u8 } else { 0 };
            if tag != 0 {
                stream.fill(&mut mem, tag)?;
            }
            for from in [0, (size - EDGE) / EDGE * EDGE] {
                let at = expected.len();
                stream.copy(sink.view_mut(at..at + EDGE)?, mem.view(from..from + EDGE)?)?;
                expected.extend([tag; EDGE]);
            }
            if rng.u8(..32) == 0 {
                cx.device.trim()?;
            }
        }
        same(sink.read()?, &expected)
    })?;
    cx.device.trim()?;
    let MemoryStats { live_bytes, reserved_bytes, peak_reserved_bytes, .. } =
        cx.stats(Kind::Device)?;
    ensure!(peak_reserved_bytes <= 24 * MIB, "{peak_reserved_bytes} bytes exceed the budget");
    ensure!(live_bytes + reserved_bytes == 0, "{live_bytes} live and {reserved_bytes} are left");
    Ok(())
}

fn a_budget_reclaims_before_it_refuses(cx: &Context) -> Verdict {
    const BUDGET: usize = 16 * MIB;
    let cx = cx.private()?;
    cx.require_room(WHOLE)?;
    cx.device.set_budget(Some(BUDGET))?;
    let alloc = |size| cx.device.alloc::<u8>(size, Kind::Device);
    drop(alloc(1)?);
    let mut halves = [alloc(HALF)?, alloc(HALF)?];
    let figures = format!("{WHOLE} bytes are live");
    let error = refused(alloc(MIB), ErrorKind::OutOfMemory, &figures)?;
    let sizes = (error.requested(), error.limit());
    ensure!(sizes == (Some(MIB), Some(BUDGET)), "the error carries {sizes:?}");
    refused(alloc(BUDGET + 1), ErrorKind::TooLarge, &format!("{BUDGET} allowed"))?;

    halves.iter_mut().try_for_each(|half| cx.device.stream()?.fill(half, 1))?;
    drop(halves);
    same(&alloc(WHOLE)?.view(HALF - KIB..HALF + KIB)?.to_vec()?, &[0; 2 * KIB])?;
    let peak = cx.stats(Kind::Device)?.peak_reserved_bytes;
    ensure!(peak <= BUDGET, "{peak} bytes exceed the budget");
    Ok(())
}

fn trimming_frees_idle_pages_between_live_blocks(cx: &Context) -> Verdict {
    let cx = cx.private()?;
    cx.require_room(WHOLE)?;
    let data = cx.random(8 * MIB - cx.info().padding.next_multiple_of(32));
    let block = || cx.holding(Kind::Device, &data);
    let (first, mut middle, last) = (block()?, block()?, block()?);
    cx.device.stream()?.fill(&mut middle, 1)?;
    drop(middle);
    cx.device.trim()?;
    let reserved = cx.stats(Kind::Device)?.reserved_bytes;
    ensure!(reserved <= 16 * MIB, "{reserved} bytes are reserved for two blocks of 8 MiB");
    [first, block()?, last].iter().try_for_each(|mem| same(&mem.to_vec()?, &data))
}

fn idle_pinned_memory_is_bounded(cx: &Context) -> Verdict {
    let cx = cx.empty_pool()?;
    cx.require_room(WHOLE)?;
    cx.device.set_idle_pinned_limit(12 * MIB)?;
    let alloc = |size| cx.device.alloc::<u8>(size, Kind::Pinned);
    let blocks = [alloc(8 * MIB + 1)?, alloc(8 * MIB + 1)?];
    let MemoryStats { live_bytes, reserved_bytes, .. } = cx.stats(Kind::Pinned)?;
    ensure!(live_bytes == 2 * (8 * MIB + 1), "{live_bytes} bytes are not what was asked for");
    ensure!(reserved_bytes - live_bytes <= 4 * MIB, "{reserved_bytes} hold {live_bytes} bytes");
    drop(blocks);
    cx.poll_until(|| Ok(cx.device.stats(Kind::Pinned)?.reserved_bytes <= 12 * MIB))?;
    cx.without_growth(Kind::Pinned, || Ok(alloc(8 * MIB).map(drop)?))
}
