//! Memory comes back, and running out of it is an ordinary error.

use hal::Request;
use memhal::{Capabilities, ErrorKind, Kind};

use crate::context::{Context, MIB, host_free_memory};
use crate::model::Home;
use crate::verdict::{Stop, Verdict, ensure, refused, skip};

cases!(OneDevice:
    raw_buffers_do_not_leak,
    device_memory_does_not_leak,
    pinned_memory_does_not_leak,
    exhausted_memory_is_an_error_that_passes,
);

/// Fails if most rounds of `cycle`, which uses so many bytes of `kind` and gives them back, cost free
/// memory. Other programs move the figure too, so no single round decides.
fn does_not_leak(cx: &Context, kind: Kind, cycle: impl Fn(usize) -> Verdict) -> Verdict {
    const MAJORITY: usize = 5;
    let is_the_hosts = kind != Kind::Device || cx.info().has(Capabilities::SHARES_HOST_MEMORY);
    cx.device.trim()?;
    let has_own_gauge = kind == Kind::Device && cx.device.available_memory().is_ok();
    let gauge = || match has_own_gauge {
        true => cx.device.available_memory().ok(),
        false if is_the_hosts => host_free_memory(),
        false => None,
    };
    let Some(mut free) = gauge() else { return skip("nothing reports how much of it is free") };
    let size = (cx.room() / 2).clamp(MIB, 32 * MIB);
    // Every process on the machine moves the host's figure, so it shows only a large leak.
    let tolerance = if is_the_hosts { size / 2 } else { size / 32 };
    let (mut clean, mut costly) = (0, 0);
    while clean < MAJORITY {
        cycle(size)?;
        let Some(now) = gauge() else {
            return Err(Stop::fail("free memory is no longer reported"));
        };
        let cost = free.saturating_sub(now);
        free = now;
        if cost < tolerance {
            clean += 1;
        } else {
            costly += 1;
        }
        ensure!(
            costly < MAJORITY,
            "in {costly} rounds {size} bytes were freed, and some never came back: last, {cost}"
        );
    }
    Ok(())
}

fn raw_buffers_do_not_leak(cx: &Context) -> Verdict {
    let allocator = cx.subject.raw()?;
    let queue = allocator.create_queue()?;
    does_not_leak(cx, Kind::Device, |size| {
        let buffer = allocator.allocate(Request::new(size, Kind::Device))?;
        // SAFETY: the range is the whole buffer, and the work ends here.
        Ok(unsafe { queue.fill(&*buffer, 0..size, &[1]) }.and(queue.synchronize())?)
    })
}

fn is_freed_after_its_work(cx: &Context, kind: Kind) -> Verdict {
    does_not_leak(cx, kind, |size| {
        cx.device.stream()?.fill(&mut cx.device.alloc::<u8>(size, kind)?, 1)?;
        Ok(cx.device.trim()?)
    })
}

fn device_memory_does_not_leak(cx: &Context) -> Verdict {
    is_freed_after_its_work(cx, Kind::Device)
}

fn pinned_memory_does_not_leak(cx: &Context) -> Verdict {
    is_freed_after_its_work(cx, Kind::Pinned)
}

fn exhausted_memory_is_an_error_that_passes(cx: &Context) -> Verdict {
    if cx.info().has(Capabilities::SHARES_HOST_MEMORY) {
        return skip("its memory is the host's, which the suite does not exhaust");
    }
    let witness = cx.modelled(Home::Of(Kind::Device), MIB)?;
    cx.device.trim()?;
    let Ok(free) = cx.device.available_memory() else {
        return skip("its driver does not report free memory, and may spill into the host's");
    };
    // Large parts leave the rest of the card to whoever else is using it.
    let size = (free / 5 * 3).min(cx.info().max_allocation);
    let alloc = || cx.device.alloc::<u8>(size, Kind::Device);
    let held = (0..free / size.max(1)).map_while(|_| alloc().ok()).collect::<Vec<_>>();
    ensure!(!held.is_empty(), "{size} of {free} free bytes were refused");
    let error = refused(alloc(), ErrorKind::OutOfMemory, &size.to_string())?;
    ensure!(error.requested() == Some(size), "the error carries {:?}", error.requested());
    witness.verify()?;
    // No trim comes between: the allocation itself reclaims what has been dropped.
    drop(held);
    drop(alloc()?);
    Ok(cx.device.trim()?)
}
