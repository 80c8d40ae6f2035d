//! Copies and order from one device to another, of any two backends.

use memhal::{Access, Capabilities, ErrorKind, Kind, Route};

use super::engine::BEYOND_THE_RING;
use crate::context::{Context, KIB, MIB};
use crate::hold::stays_pending;
use crate::model::{Copies, Home, Mode, OFFSETS};
use crate::shape::Shape;
use crate::verdict::{Stop, Verdict, checking, ensure, for_each, on_threads, refused, same, skip};

cases!(TwoDevices:
    every_shape_joins_every_pair_of_kinds,
    large_shapes_cross,
    a_copy_larger_than_the_rings_crosses,
    a_copy_waits_for_the_other_device,
    a_route_that_promises_to_queue_does,
    a_stream_waits_for_an_event_of_the_other_device,
    pinned_memory_serves_both_devices,
    host_memory_attaches_to_both_devices,
    kernels_are_refused_memory_of_the_other_device,
    peer_access_can_be_enabled_again,
    copies_reach_memory_that_the_pool_adds_later,
    calls_and_drops_alternate_between_the_devices,
);

const LEN: usize = 16 * KIB;

/// Checks `shapes` from each of `homes` on one device to each on the other: blocking, and on a
/// stream of either.
fn across(
    [from, to]: [&Context; 2],
    homes: impl Fn(&Context) -> Vec<Home>,
    shapes: &[Shape],
    offsets: &[(usize, usize)],
) -> Verdict {
    let (pushing, pulling) = (from.device.stream()?, to.device.stream()?);
    let modes = &[Mode::Blocking, Mode::On(&pushing), Mode::On(&pulling)];
    let (sources, mut destinations) =
        (from.ends(&homes(from), shapes)?, to.ends(&homes(to), shapes)?);
    Copies { shapes, modes, offsets }.check(to, &mut destinations, &sources)
}

fn every_shape_joins_every_pair_of_kinds(from: &Context, to: &Context) -> Verdict {
    let shapes =
        [Shape::Flat(5001), Shape::rows(128, 12, 64, 0), Shape::pieces(&mut to.rng(), 12, 300, 1)];
    let homes = |cx: &Context| {
        let is_own = |home: &Home| !matches!(home, Home::Slice | Home::Of(Kind::Host));
        cx.homes().into_iter().filter(|home| is_own(home) && *home != Home::WriteCombined).collect()
    };
    across([from, to], homes, &shapes, &OFFSETS)
}

fn large_shapes_cross(from: &Context, to: &Context) -> Verdict {
    let device = |_: &Context| vec![Home::Of(Kind::Device)];
    // From this size the transfer engine relays a copy through a ring on each side.
    across([from, to], device, &[256 * KIB - 1, 256 * KIB].map(Shape::Flat), &OFFSETS)?;
    let shapes = [Shape::rows(3001, 700, 7, 95), Shape::pieces(&mut to.rng(), 200, 16 * KIB, 1)];
    across([from, to], device, &shapes, &OFFSETS[1..])
}

fn a_copy_larger_than_the_rings_crosses(from: &Context, to: &Context) -> Verdict {
    from.require_room(BEYOND_THE_RING).and(to.require_room(BEYOND_THE_RING))?;
    let data = from.random(BEYOND_THE_RING);
    let (src, mut dst) = (from.device.upload(&data)?, to.device.alloc(data.len(), Kind::Device)?);
    dst.copy_from(&src)?;
    same(&dst.to_vec()?, &data)?;

    // With no staging to spare, it goes through an ordinary buffer of a few megabytes.
    let (bare, part) = (to.private()?, 1..9 * MIB);
    bare.device.set_staging_limit(0)?;
    let mut dst = bare.device.alloc(part.len(), Kind::Device)?;
    dst.copy_from(src.view(part.clone())?)?;
    checking("with no staging", || same(&dst.to_vec()?, &data[part]))
}

/// Runs `body`, which must wait for `stream`. Without a stall hook it runs all the same, since a
/// driver that runs work late shows a missing wait by itself.
fn behind<T>(
    cx: &Context,
    stream: &memhal::Stream,
    body: impl FnOnce() -> Verdict<T>,
) -> Verdict<T> {
    match cx.stall(stream) {
        Ok(hold) => hold.release_during(body),
        Err(Stop::Skip(_)) => body(),
        Err(failure) => Err(failure),
    }
}

fn a_copy_waits_for_the_other_device(from: &Context, to: &Context) -> Verdict {
    let (writer, pushing) = (from.device.stream()?, from.device.stream()?);
    let pulling = to.device.stream()?;
    for_each([Mode::Blocking, Mode::On(&pushing), Mode::On(&pulling)], |mode| {
        let (mut src, mut dst) = (from.device.upload(&[0; LEN])?, to.device.upload(&[0; LEN])?);
        behind(from, &writer, || {
            writer.fill(&mut src, 1)?;
            mode.copy((&mut dst).into(), (&src).into(), &Shape::Flat(LEN))?;
            Ok(writer.fill(&mut src, 2)?)
        })?;
        same(&dst.to_vec()?, &[1; LEN])?;
        same(&src.to_vec()?, &[2; LEN])
    })
}

fn a_route_that_promises_to_queue_does(from: &Context, to: &Context) -> Verdict {
    let (stream, data) = (to.device.stream()?, from.random(LEN));
    for_each([Kind::Device, Kind::Pinned], |kind| {
        let (src, mut dst) = (from.holding(kind, &data)?, to.device.upload(&[0; LEN])?);
        let route = stream.route(&dst, &src)?;
        let is_peer = dst.route_from(&src)? == Route::Peer;
        ensure!(is_peer || route != Route::Peer, "only a stream reaches the peer");
        if !route.is_queued() {
            stream.copy(&mut dst, &src)?;
            ensure!(dst.is_ready(Access::Read)?, "a {route} copy was left queued");
            return same(&dst.to_vec()?, &data);
        }
        from.device.trim()?;
        let hold = to.stall(&stream)?;
        stream.copy(&mut dst, &src)?;
        stays_pending(|| Ok(dst.is_ready(Access::Read)? || src.is_ready(Access::Write)?))?;
        drop(src);
        hold.release()?;
        same(&dst.to_vec()?, &data)
    })
}

fn a_stream_waits_for_an_event_of_the_other_device(from: &Context, to: &Context) -> Verdict {
    let (first, second) = (from.device.stream()?, to.device.stream()?);
    let mut mem = from.device.upload(&[0u8; LEN])?;
    behind(from, &first, || {
        first.fill(&mut mem, 1)?;
        let event = first.record()?;
        second.wait(&event)?;
        second.record()?.synchronize()?;
        ensure!(event.is_complete()?, "the stream got past an event that is pending");
        Ok(())
    })
}

fn copies_reach_memory_that_the_pool_adds_later(from: &Context, to: &Context) -> Verdict {
    let (from, to) = (from.private()?, to.private()?);
    let (pushing, pulling) = (from.device.stream()?, to.device.stream()?);
    let mut kept = Vec::new();
    for size in [LEN, 3 * MIB, 3 * MIB] {
        let data = from.random(size);
        let (mut src, mut dst) = (from.device.upload(&data)?, to.device.alloc(size, Kind::Device)?);
        pushing.copy(&mut dst, &src)?;
        pushing.fill(&mut src, 0)?;
        pulling.copy(dst.view_mut(..KIB)?, src.view(..KIB)?)?;
        same(&dst.to_vec()?, &[&[0; KIB], &data[KIB..]].concat())?;
        kept.push((src, dst));
    }
    Ok(())
}

fn pinned_memory_serves_both_devices(from: &Context, to: &Context) -> Verdict {
    let (pushing, pulling) = (from.device.stream()?, to.device.stream()?);
    let (mut src, mut dst) = (from.device.upload(&[0u8; LEN])?, to.device.upload(&[0; 4 * LEN])?);
    for round in 0..4 {
        // Each is dropped with work of both devices on it, and the next may take its place.
        let mut between = from.device.alloc(LEN, Kind::Pinned)?;
        pushing.fill(&mut src, round as u8 + 1)?;
        pushing.copy(&mut between, &src)?;
        pulling.copy(dst.view_mut(round * LEN..(round + 1) * LEN)?, &between)?;
    }
    same(&dst.to_vec()?, [1, 2, 3, 4].map(|byte| [byte; LEN]).as_flattened())
}

fn host_memory_attaches_to_both_devices(from: &Context, to: &Context) -> Verdict {
    from.require(Capabilities::ATTACH_HOST).and(to.require(Capabilities::ATTACH_HOST))?;
    let (data, mut between) = (from.random(LEN), from.attached(LEN)?);
    let both = between.attach(&to.device);
    let (src, mut dst) = (from.device.upload(&data)?, to.device.alloc(LEN, Kind::Device)?);
    from.device.stream()?.copy(&mut between, &src)?;
    // One driver may allow a single registration. The memory must then be able to move across.
    let backend = |cx: &Context| cx.info().id.split(':').next().map(str::to_owned);
    if let Err(refusal) = &both
        && refusal.kind() == ErrorKind::Unsupported
        && backend(from) == backend(to)
    {
        ensure!(between.is_attached(&from.device), "the refusal detached it");
        between.detach(&from.device)?;
        between.attach(&to.device)?;
        to.device.stream()?.copy(&mut dst, &between)?;
        same(&dst.to_vec()?, &data)?;
        return skip(refusal);
    }
    both?;
    to.device.stream()?.copy(&mut dst, &between)?;
    same(&dst.to_vec()?, &data)?;

    between.detach(&from.device)?;
    ensure!(between.is_attached(&to.device), "it left both devices");
    between.write()?.fill(3);
    to.device.stream()?.copy(&mut dst, &between)?;
    same(&dst.to_vec()?, &[3; LEN])
}

fn kernels_are_refused_memory_of_the_other_device(from: &Context, to: &Context) -> Verdict {
    let mem = from.device.alloc::<u8>(LEN, Kind::Device)?;
    let answer = to.device.stream()?.launch(|launch| launch.read(&mem));
    refused(answer, ErrorKind::InvalidArgument, &from.info().id).map(drop)
}

/// Another opening of the device stands for another library that got there first.
fn peer_access_can_be_enabled_again(from: &Context, to: &Context) -> Verdict {
    let (data, peer) = (from.random(LEN), from.subject.raw()?);
    let (src, mut dst) = (from.device.upload(&data)?, to.device.alloc(LEN, Kind::Device)?);
    let (route, other) = (to.device.stream()?.route(&dst, &src)?, to.subject.open()?);
    let answers = [other.enable_peer(peer), other.enable_peer(peer)];
    ensure!(answers[0].is_ok() == answers[1].is_ok(), "the answers differ: {answers:?}");
    ensure!(answers[0].is_ok() || route != Route::Peer, "a peer is refused: {answers:?}");
    drop(other);
    to.device.stream()?.copy(&mut dst, &src)?;
    same(&dst.to_vec()?, &data)
}

/// On a new thread no context is current, and after each step the wrong one may be.
fn calls_and_drops_alternate_between_the_devices(from: &Context, to: &Context) -> Verdict {
    on_threads(1, |_| {
        for_each([Kind::Device, Kind::Pinned], |kind| {
            let (stream, mut mem) = (from.device.stream()?, from.device.alloc::<u8>(LEN, kind)?);
            let mut other = to.modelled(Home::Of(Kind::Device), LEN)?;
            stream.fill(&mut mem, 1)?;
            other.scramble(to)?;
            drop(stream);
            same(&mem.to_vec()?, &[1; LEN])?;
            other.verify()?;
            drop(mem);
            from.device.trim()?;
            other.verify()
        })
    })
}
