//! Polling, waiting and timing.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{self, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use memhal::{Access, Capabilities, ErrorKind, Kind};

use crate::context::{Context, KIB, MIB};
use crate::hold::stays_pending;
use crate::verdict::{Verdict, ensure, on_threads, refused, same};

cases!(OneDevice:
    every_wait_has_a_polling_form,
    an_event_stays_pending_behind_a_stall,
    an_awaited_event_wakes_its_task,
    a_stream_waits_for_an_event_without_blocking,
    an_event_outlives_its_stream_on_any_thread,
    thousands_of_events_can_be_held,
    timed_events_span_the_work_between_them,
    only_timed_events_are_timed,
);

fn every_wait_has_a_polling_form(cx: &Context) -> Verdict {
    let (stream, data) = (cx.device.stream()?, cx.random(MIB));
    let (src, mut dst) = (cx.device.upload(&data)?, cx.device.alloc(MIB, Kind::Pinned)?);
    let idle = stream.record()?;
    cx.poll_until(|| idle.is_complete())?;
    stream.copy(&mut dst, &src)?;
    cx.poll_until(|| dst.is_ready(Access::Read))?;
    ensure!(src.is_ready(Access::Write)?, "the copy has ended for one side only");
    same(dst.read()?, &data)
}

fn an_event_stays_pending_behind_a_stall(cx: &Context) -> Verdict {
    let stream = cx.device.stream()?;
    let before = stream.record()?;
    let hold = cx.stall(&stream)?;
    let after = stream.record()?;
    before.synchronize()?;
    stays_pending(|| after.is_complete())?;
    hold.must_block(|| {
        stream.synchronize()?;
        ensure!(after.is_complete()?, "it is pending on a stream that has been synchronised");
        Ok(())
    })
}

fn an_awaited_event_wakes_its_task(cx: &Context) -> Verdict {
    struct Flag(AtomicBool);
    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Release);
        }
    }
    let (stream, flag) = (cx.device.stream()?, Arc::new(Flag(false.into())));
    let (waker, is_woken) = (Waker::from(Arc::clone(&flag)), || Ok(flag.0.load(Ordering::Acquire)));
    let hold = cx.stall(&stream)?;
    let mut future = pin!(stream.record()?.into_future());
    let mut poll = || future.as_mut().poll(&mut task::Context::from_waker(&waker));
    ensure!(poll().is_pending(), "it is ready behind a stall");
    stays_pending(is_woken)?;
    hold.release()?;
    cx.poll_until(is_woken)?;
    ensure!(matches!(poll(), Poll::Ready(Ok(()))), "the task was woken too soon");
    Ok(())
}

fn a_stream_waits_for_an_event_without_blocking(cx: &Context) -> Verdict {
    let (first, second) = (cx.device.stream()?, cx.device.stream()?);
    let hold = cx.stall(&first)?;
    second.wait(&first.record()?)?;
    let behind = second.record()?;
    stays_pending(|| behind.is_complete())?;
    hold.release()?;
    Ok(behind.synchronize()?)
}

fn an_event_outlives_its_stream_on_any_thread(cx: &Context) -> Verdict {
    let (stream, mut mem) = (cx.device.stream()?, cx.device.alloc::<u8>(MIB, Kind::Device)?);
    stream.fill(&mut mem, 1)?;
    let event = stream.record()?;
    drop(stream);
    on_threads(3, |_| {
        event.clone().synchronize()?;
        ensure!(event.is_complete()? && mem.is_ready(Access::Write)?, "its work is not over");
        Ok(())
    })
}

/// Some drivers have only a thousand.
fn thousands_of_events_can_be_held(cx: &Context) -> Verdict {
    let (stream, mut mem) = (cx.device.stream()?, cx.device.alloc::<u8>(2 * KIB, Kind::Device)?);
    let (data, mut events) = (cx.random(2 * KIB), Vec::new());
    for (at, &byte) in data.iter().enumerate() {
        stream.fill(mem.view_mut(at..=at)?, byte)?;
        events.push(stream.record()?);
    }
    events.iter().rev().try_for_each(memhal::Event::synchronize)?;
    same(&mem.to_vec()?, &data)
}

fn timed_events_span_the_work_between_them(cx: &Context) -> Verdict {
    const PAUSE: Duration = Duration::from_millis(20);
    cx.require(Capabilities::TIMED_EVENTS)?;
    let (stream, mut mem) = (cx.device.stream()?, cx.device.alloc::<u8>(MIB, Kind::Device)?);
    let wall = Instant::now();
    stream.fill(&mut mem, 1)?;
    let start = stream.record_timed()?;
    start.synchronize()?;
    std::thread::sleep(PAUSE);
    stream.fill(&mut mem, 2)?;
    let (timed, wall) = (stream.record_timed()?.elapsed_since(&start)?, wall.elapsed());
    // However slow the machine, the truth is between the two. The margin is for coarse clocks.
    ensure!(PAUSE / 2 < timed && timed < wall * 2, "{timed:?} is not from {PAUSE:?} to {wall:?}");
    Ok(())
}

fn only_timed_events_are_timed(cx: &Context) -> Verdict {
    let stream = cx.device.stream()?;
    let plain = stream.record()?;
    refused(stream.record()?.elapsed_since(&plain), ErrorKind::InvalidArgument, "record_timed")?;
    if !cx.info().has(Capabilities::TIMED_EVENTS) {
        refused(stream.record_timed(), ErrorKind::Unsupported, "does not time")?;
    }
    Ok(())
}
