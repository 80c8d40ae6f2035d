//! Queued uploads, batches over many buffers, and streams with options.

use memhal::{Access, ErrorKind, Kind, Mem, Priority, StreamOptions};

use super::order::{LEN, each_scene};
use crate::context::{Context, KIB, MIB};
use crate::hold::stays_pending;
use crate::verdict::{Verdict, ensure, for_each, refused, same, skip};

cases!(OneDevice:
    uploads_of_any_size_arrive_in_every_kind,
    an_upload_waits_for_no_stream_and_keeps_its_order,
    uploads_beyond_the_staging_limit_still_arrive,
    a_batch_joins_blocks_slices_and_buffers_of_every_kind,
    a_batch_with_a_wrong_length_copies_nothing,
    blocks_are_swapped_while_others_are_in_use,
    copies_arrive_at_any_priority_and_without_copy_kernels,
    a_stream_that_never_blocks_refuses_ordinary_memory,
);

fn uploads_of_any_size_arrive_in_every_kind(cx: &Context) -> Verdict {
    let stream = cx.device.stream()?;
    for_each([0, 1, 3000, 600 * KIB + 1, 4 * MIB, 4 * MIB + 1], |len| {
        let data = cx.random(len);
        same(&stream.upload(&data)?.to_vec()?, &data)
    })?;
    for_each(cx.kinds(), |kind| {
        let (mut mem, data) = (cx.device.alloc::<u8>(5000, kind)?, cx.random(4000));
        stream.upload_into(mem.view_mut(3..4003)?, &data)?;
        same(&mem.to_vec()?, &[&[0; 3], &data[..], &[0; 997]].concat())
    })
}

/// Skips the case unless copies between pinned and device memory are queued.
fn require_queued_copies(cx: &Context) -> Verdict {
    let (stream, pinned) = (cx.device.stream()?, cx.device.alloc::<u8>(64, Kind::Pinned)?);
    let on_device = cx.device.alloc(64, Kind::Device)?;
    let routes = [stream.route(&on_device, &pinned)?, stream.route(&pinned, &on_device)?];
    if routes.iter().all(|route| route.is_queued()) {
        Ok(())
    } else {
        skip("the device queues no copy")
    }
}

fn an_upload_waits_for_no_stream_and_keeps_its_order(cx: &Context) -> Verdict {
    require_queued_copies(cx)?;
    let (stream, reader) = (cx.device.stream()?, cx.device.stream()?);
    let (mut data, mut expected) = (cx.random(4 * MIB), cx.random(4 * MIB));
    let (mut mem, mut before) = (cx.device.upload(&expected)?, cx.device.upload(&[0; LEN])?);
    let head = expected[..LEN].to_vec();
    let hold = cx.stall(&reader)?;
    reader.copy(&mut before, mem.view(..LEN)?)?;
    for len in [4 * MIB, 100 * KIB, 3] {
        stream.upload_into(mem.view_mut(..len)?, &data[..len])?;
        expected[..len].copy_from_slice(&data[..len]);
        data.copy_from_slice(&cx.random(4 * MIB));
    }
    stays_pending(|| mem.is_ready(Access::Read))?;
    hold.release()?;
    same(&before.to_vec()?, &head)?;
    same(&mem.to_vec()?, &expected)
}

fn uploads_beyond_the_staging_limit_still_arrive(cx: &Context) -> Verdict {
    let cx = &cx.private()?;
    for_each([0, MIB], |limit| {
        cx.device.set_staging_limit(limit)?;
        let (stream, data) = (cx.device.stream()?, cx.random(3 * MIB));
        let uploads = data.chunks(300 * KIB).map(|part| stream.upload(part));
        let uploads = uploads.collect::<Result<Vec<_>, _>>()?;
        uploads
            .iter()
            .zip(data.chunks(300 * KIB))
            .try_for_each(|(mem, part)| same(&mem.to_vec()?, part))
    })
}

fn a_batch_joins_blocks_slices_and_buffers_of_every_kind(cx: &Context) -> Verdict {
    let (stream, kinds) = (cx.device.stream()?, cx.kinds());
    let (mut dsts, mut srcs, mut expected) = (Vec::new(), Vec::new(), Vec::new());
    for (&to, &from) in kinds.iter().flat_map(|to| kinds.iter().map(move |from| (to, from))) {
        for len in [64, 1001] {
            expected.push(cx.random(len));
            srcs.push(cx.holding(from, &expected[dsts.len()])?);
            dsts.push(cx.device.alloc::<u8>(len, to)?);
        }
    }
    let check = |dsts: &[Mem<u8>], expected: &[Vec<u8>]| {
        dsts.iter().zip(expected).try_for_each(|(dst, bytes)| same(&dst.to_vec()?, bytes))
    };
    stream.copy_batch(dsts.iter_mut().zip(&srcs))?;
    check(&dsts, &expected)?;
    expected.iter_mut().for_each(|bytes| bytes.reverse());
    stream.copy_batch(dsts.iter_mut().zip(&expected))?;
    check(&dsts, &expected)
}

fn a_batch_with_a_wrong_length_copies_nothing(cx: &Context) -> Verdict {
    let stream = cx.device.stream()?;
    let mut dsts = [cx.device.upload(&[1u8; 8])?, cx.device.alloc(8, Kind::Device)?];
    let batch = dsts.iter_mut().zip([&[2; 8][..], &[2; 9]]);
    refused(stream.copy_batch(batch), ErrorKind::InvalidArgument, "copy 1 of the batch")?;
    same(&[dsts[0].to_vec()?, dsts[1].to_vec()?].concat(), &[[1; 8], [0; 8]].concat())
}

fn blocks_are_swapped_while_others_are_in_use(cx: &Context) -> Verdict {
    const BLOCKS: usize = 900;
    require_queued_copies(cx)?;
    if !cx.is_divisible(Kind::Device)? || !cx.is_divisible(Kind::Pinned)? {
        return skip("its driver orders a buffer as one unit");
    }
    let (busy, swaps, data) =
        (cx.device.stream()?, cx.device.stream()?, cx.random(BLOCKS * KIB + 64));
    let mut cache = cx.device.upload(&data)?.into_blocks(KIB)?;
    ensure!(cache.len() == BLOCKS + 1, "there are {} blocks", cache.len());
    let mut swap = cx.holding(Kind::Pinned, &[0; BLOCKS / 2 * KIB])?.into_blocks(KIB)?;
    let hold = cx.stall(&busy)?;
    busy.fill(&mut cache[0], 7)?;
    swaps.copy_batch(swap.iter_mut().zip(cache.iter().skip(1).step_by(2)))?;
    let mut odd = swap.iter().zip(data.chunks(KIB).skip(1).step_by(2));
    odd.try_for_each(|(block, expected)| same(block.read()?, expected))?;
    hold.release()?;
    same(&cache[0].to_vec()?, &[7; KIB])?;
    same(&cache[BLOCKS].to_vec()?, &data[BLOCKS * KIB..])
}

fn copies_arrive_at_any_priority_and_without_copy_kernels(cx: &Context) -> Verdict {
    let plain = StreamOptions::new();
    let all = [
        plain.priority(Priority::Low),
        plain.priority(Priority::High),
        plain.without_copy_kernels(),
    ];
    let pieces: Vec<_> =
        (0..64).map(|at| memhal::Piece { dst: at * 256, src: (63 - at) * 256, len: 256 }).collect();
    for options in all {
        each_scene(cx, |mut it| {
            let stream = cx.device.stream_with(options)?;
            let (mut pinned, mut reversed) =
                (cx.holding(Kind::Pinned, &it.old)?, cx.holding(Kind::Pinned, &it.old)?);
            let is_queued = stream.route(&reversed, &pinned)?.is_queued();
            let hold = cx.stall(&stream)?;
            stream.copy_pieces(&mut it.mem, &it.source, &pieces)?;
            stream.copy(&mut it.sink, &it.mem)?;
            stream.copy(&mut pinned, &it.sink)?;
            let mut last = || Ok(stream.copy_pieces(&mut reversed, &pinned, &pieces)?);
            if is_queued {
                last().and(hold.release())?
            } else {
                hold.release_during(last)?
            }
            same(reversed.read()?, &it.new)
        })?;
    }
    Ok(())
}

fn a_stream_that_never_blocks_refuses_ordinary_memory(cx: &Context) -> Verdict {
    let stream = cx.device.stream_with(StreamOptions::new().never_block())?;
    let data = cx.random(LEN);
    let (mut mem, mut host) = (cx.device.upload(&data)?, cx.holding(Kind::Host, &[1; LEN])?);
    ensure!(!stream.route(&mem, &host)?.is_queued(), "the route says that it would be queued");
    let mut large = cx.device.alloc::<u8>(4 * MIB + 1, Kind::Device)?;
    let answers = [
        stream.copy(&mut mem, &host),
        stream.copy(&mut host, &mem),
        stream.copy(&mut mem, &[2; LEN]),
        stream.fill(&mut host, 3),
        stream.copy_batch([(&mut host, &mem)]),
        stream.upload_into(&mut large, &vec![4; 4 * MIB + 1]),
    ];
    answers
        .into_iter()
        .try_for_each(|answer| refused(answer, ErrorKind::WouldBlock, "would block").map(drop))?;
    same(host.read()?, &[1; LEN])?;
    same(&mem.to_vec()?, &data)
}
