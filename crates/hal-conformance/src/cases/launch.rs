//! Lending memory to the caller's own kernels.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;

use memhal::{Capabilities, Error, ErrorKind, Kind};

use crate::context::{Context, KIB, plus};
use crate::hold::stays_pending;
use crate::model::{GUARD, Home};
use crate::verdict::{Stop, Verdict, ensure, for_each, refused, same};

cases!(OneDevice:
    arguments_locate_their_view,
    kernels_read_and_write_just_their_views,
    kernels_and_copies_take_turns_across_streams,
    memory_out_of_reach_is_refused_with_advice,
    work_is_tracked_when_the_body_fails_or_unwinds,
    host_functions_run_in_stream_order,
);

/// The homes that kernels must reach.
fn reachable(cx: &Context) -> impl Iterator<Item = Home> {
    cx.homes().into_iter().filter(|home| {
        matches!(home, Home::Of(Kind::Device | Kind::Mapped | Kind::Managed) | Home::Attached)
    })
}

fn arguments_locate_their_view(cx: &Context) -> Verdict {
    let (stream, mem) = (cx.device.stream()?, cx.device.alloc::<u32>(100, Kind::Device)?);
    let (whole, part) = stream.launch(|it| Ok((it.read(&mem)?, it.read(mem.view(5..12)?)?)))?;
    ensure!((whole.len(), part.len()) == (100, 7), "they are {whole:?} and {part:?}");
    if cx.info().has(Capabilities::POINTERS) {
        ensure!(whole.ptr()? == mem.device_ptr()?, "{whole:?} is not at its fixed address");
        ensure!(part.ptr()?.address() == whole.ptr()?.address() + 20, "{part:?} is misplaced");
        refused(whole.handle(), ErrorKind::Unsupported, "Arg::ptr")?;
    } else {
        let (whole_at, part_at) = (whole.handle()?, part.handle()?);
        ensure!(!whole_at.raw.is_null(), "its handle is null");
        ensure!(
            (part_at.raw, part_at.byte_offset) == (whole_at.raw, whole_at.byte_offset + 20),
            "{part:?} is misplaced"
        );
        refused(whole.ptr(), ErrorKind::Unsupported, "Arg::handle")?;
        refused(mem.device_ptr(), ErrorKind::Unsupported, "no pointers")?;
    }
    Ok(())
}

fn kernels_read_and_write_just_their_views(cx: &Context) -> Verdict {
    cx.require_kernel()?;
    let stream = cx.device.stream()?;
    let (to, from) = (GUARD + 1..GUARD + 334, 7..340);
    for_each(reachable(cx), |src_home| {
        let src = cx.modelled(src_home, KIB)?;
        for_each(reachable(cx), |dst_home| {
            let mut dst = cx.modelled(dst_home, KIB)?;
            cx.add(&stream, dst.view_mut(to.clone())?, Some(src.view(from.clone())?), 3)?;
            dst.expected[to.clone()].copy_from_slice(&plus(&src.expected[from.clone()], 3));
            dst.verify()
        })?;
        src.verify()
    })
}

fn kernels_and_copies_take_turns_across_streams(cx: &Context) -> Verdict {
    cx.require_kernel()?;
    let (streams, data) = ([cx.device.stream()?, cx.device.stream()?], cx.random(KIB));
    let (mut mem, mut parked) = (cx.device.upload(&data)?, cx.device.alloc(KIB, Kind::Pinned)?);
    for round in 0..10 {
        let [one, other] = [&streams[round % 2], &streams[1 - round % 2]];
        cx.add(one, &mut mem, None, 1)?;
        other.copy(&mut parked, &mem)?;
        one.fill(&mut mem, 0)?;
        one.copy(&mut mem, &parked)?;
    }
    same(&mem.to_vec()?, &plus(&data, 10))
}

fn memory_out_of_reach_is_refused_with_advice(cx: &Context) -> Verdict {
    let (stream, host) = (cx.device.stream()?, cx.device.alloc::<u8>(KIB, Kind::Host)?);
    refused(stream.launch(|it| it.read(&[0u8; 4])), ErrorKind::InvalidArgument, "upload")?;
    if *host.device() != cx.device {
        refused(stream.launch(|it| it.read(&host)), ErrorKind::InvalidArgument, "attach")?;
    }
    Ok(stream.synchronize()?)
}

fn work_is_tracked_when_the_body_fails_or_unwinds(cx: &Context) -> Verdict {
    let stream = cx.device.stream()?;
    let (mut failed, mut unwound) = (cx.device.upload(&[1u8])?, cx.device.upload(&[2u8])?);
    let hold = cx.stall(&stream)?;
    let failing = stream.launch(|launch| {
        launch.write(&mut failed)?;
        Err::<(), _>(Error::invalid("the body gave up"))
    });
    refused(failing, ErrorKind::InvalidArgument, "the body gave up")?;
    let unwinding = AssertUnwindSafe(|| {
        stream.launch::<()>(|launch| {
            launch.write(&mut unwound)?;
            resume_unwind(Box::new(()))
        })
    });
    ensure!(catch_unwind(unwinding).is_err(), "the unwinding was swallowed");
    let is_ready = |mem: &memhal::Mem<u8>| mem.is_ready(memhal::Access::Read);
    stays_pending(|| Ok(is_ready(&failed)? || is_ready(&unwound)?))?;
    hold.release()?;
    same(&[failed.to_vec()?, unwound.to_vec()?].concat(), &[1, 2])
}

fn host_functions_run_in_stream_order(cx: &Context) -> Verdict {
    cx.require(Capabilities::HOST_FUNCTIONS)?;
    let (stream, (report, reports)) = (cx.device.stream()?, mpsc::channel());
    for index in 0..8 {
        let report = report.clone();
        stream.launch(|launch| {
            launch.call(move || {
                _ = report.send(index);
                resume_unwind(Box::new(()));
            })
        })?;
    }
    // Nobody waits for the stream, as when the function is to wake a task.
    let order = (0..8).map(|_| reports.recv_timeout(cx.patience).map_err(Stop::fail));
    same(&order.collect::<Verdict<Vec<u8>>>()?, &[0, 1, 2, 3, 4, 5, 6, 7])?;
    ensure!(stream.synchronize().is_err(), "the functions' panics were reported as success");
    Ok(stream.synchronize()?)
}
