//! `Event`, and the order between queues.

use std::sync::mpsc;

use hal::{Capabilities, Event, Kind, Timing};

use super::{Block, Rig, run};
use crate::context::{Context, KIB, MIB};
use crate::hold::stays_pending;
use crate::verdict::{Stop, Verdict, ensure, is_supported};

cases!(OneDevice:
    polling_alone_sees_the_work_before_an_event,
    an_event_recorded_again_follows_the_later_work,
    a_wait_orders_two_queues_even_if_its_event_is_dropped,
    an_event_of_another_backend_is_unsupported,
    a_dropped_queue_loses_no_work,
    a_host_function_holds_later_work,
);

/// Device memory, and pinned memory that is due to receive its bytes.
fn download(rig: &Rig<'_>, len: usize) -> Verdict<(Block, Block)> {
    let (src, mut dst) = (rig.block(Kind::Device, len)?, rig.block(Kind::Pinned, len)?);
    dst.expected.clone_from(&src.expected);
    Ok((src, dst))
}

fn polling_alone_sees_the_work_before_an_event(cx: &Context) -> Verdict {
    let rig = Rig::new(cx)?;
    let (src, dst) = download(&rig, 2 * MIB)?;
    rig.run(|queue| {
        // SAFETY: both have that many bytes, and the CPU looks only after the event.
        unsafe { queue.copy(dst.at(0), src.at(0), 2 * MIB)? };
        let event = queue.record(Timing::Untimed)?;
        cx.poll_until(|| event.is_complete())?;
        rig.verify(&dst)
    })
}

fn an_event_recorded_again_follows_the_later_work(cx: &Context) -> Verdict {
    let rig = Rig::new(cx)?;
    let (src, dst) = download(&rig, 2 * MIB)?;
    cx.device.trim()?;
    rig.run(|queue| {
        let mut event = queue.record(Timing::Untimed)?;
        event.synchronize()?;
        if !event.is_reusable() {
            return Err(Stop::Skip("its events are not reusable".into()));
        }
        let ((release, released), patience) = (mpsc::channel::<()>(), cx.patience);
        let is_held =
            is_supported(queue.call(Box::new(move || _ = released.recv_timeout(patience))))?;
        // SAFETY: both have that many bytes, and the CPU looks only after the event.
        unsafe { queue.copy(dst.at(0), src.at(0), 2 * MIB)? };
        queue.record_again(&mut *event)?;
        if is_held {
            stays_pending(|| event.is_complete())?;
        }
        drop(release);
        cx.poll_until(|| event.is_complete())?;
        rig.verify(&dst)
    })
}

fn a_wait_orders_two_queues_even_if_its_event_is_dropped(cx: &Context) -> Verdict {
    let rig = Rig::new(cx)?;
    let ((src, mut dst), second) = (download(&rig, 2 * MIB)?, rig.allocator.create_queue()?);
    // SAFETY: the ranges are whole buffers, the wait orders the queues, and `run` ends both.
    rig.run(|first| unsafe {
        (1..=32).try_for_each(|byte| first.fill(&*src.buffer, 0..2 * MIB, &[byte]))?;
        run(&*second, |second| {
            second.wait(&*first.record(Timing::Untimed)?)?;
            Ok(second.copy(dst.at(0), src.at(0), 2 * MIB)?)
        })
    })?;
    dst.expected.fill(32);
    rig.verify(&dst)
}

/// An event of a backend that no other knows.
struct Stranger;

// SAFETY: no work was queued before it.
unsafe impl Event for Stranger {
    fn is_complete(&self) -> hal::Result<bool> {
        Ok(false)
    }

    fn synchronize(&self) -> hal::Result<()> {
        Ok(())
    }
}

fn an_event_of_another_backend_is_unsupported(cx: &Context) -> Verdict {
    let has_waited = Rig::new(cx)?.run(|queue| is_supported(queue.wait(&Stranger)))?;
    ensure!(!has_waited, "it claims to wait for an event that it cannot know");
    Ok(())
}

fn a_dropped_queue_loses_no_work(cx: &Context) -> Verdict {
    let rig = Rig::new(cx)?;
    let ((src, dst), queue) = (download(&rig, 2 * MIB)?, rig.allocator.create_queue()?);
    // SAFETY: both have that many bytes, and are freed only once the copy is known to have ended.
    let queued = unsafe { queue.copy(dst.at(0), src.at(0), 2 * MIB) };
    let event = queued.and_then(|()| queue.record(Timing::Untimed));
    drop(queue);
    if let Err(error) = event.and_then(|event| event.synchronize()) {
        std::mem::forget((src, dst));
        return Err(error.into());
    }
    rig.verify(&dst)
}

fn a_host_function_holds_later_work(cx: &Context) -> Verdict {
    cx.require(Capabilities::HOST_FUNCTIONS)?;
    let rig = Rig::new(cx)?;
    let (mut block, second) = (rig.block(Kind::Device, KIB)?, rig.allocator.create_queue()?);
    // SAFETY: the ranges are within the buffer, and `run` ends the work.
    let fill =
        |queue: &dyn hal::Memcpy, byte| unsafe { queue.fill(&*block.buffer, 0..KIB, &[byte]) };
    rig.run(|queue| Ok(fill(queue, 0)?))?;
    // No free may wait for the held queue on another thread, and take the driver's lock with it.
    cx.device.trim()?;
    rig.run(|first| {
        run(&*second, |second| {
            let ((_release, released), patience) = (mpsc::channel::<()>(), cx.patience);
            first.call(Box::new(move || _ = released.recv_timeout(patience)))?;
            fill(first, 1)?;
            let held = first.record(Timing::Untimed)?;
            second.wait(&*held)?;
            fill(second, 2)?;
            let waiting = second.record(Timing::Untimed)?;
            stays_pending(|| Ok(held.is_complete()? || waiting.is_complete()?))
        })
    })?;
    block.expected.fill(2);
    rig.verify(&block)
}
