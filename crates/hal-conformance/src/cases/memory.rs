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

/// A figure of memory in use, and how far it can be trusted, since more than the case moves it.
struct Gauge<'a> {
    name: &'static str,
    /// Only the differences between readings mean anything.
    used: &'a dyn Fn() -> Option<i128>,
    /// A round is clean if the figure exceeds its highest so far by less than this many bytes.
    tolerance: usize,
    /// How many clean rounds clear the cycle, and how many others convict it.
    clean_rounds: usize,
    costly_rounds: usize,
}

impl Gauge<'_> {
    fn judge(&self, cycle: impl Fn() -> Verdict) -> Verdict {
        let name = self.name;
        let read = || (self.used)().ok_or_else(|| Stop::fail(format_args!("{name} went missing")));
        let (mut clean, mut costly) = (0, 0);
        let mut highest = read()?;
        while clean < self.clean_rounds {
            cycle()?;
            // A driver that frees on a thread of its own makes the figure go up and down.
            let cost = read()? - highest;
            highest += cost.max(0);
            if cost < self.tolerance as i128 {
                clean += 1;
            } else {
                costly += 1;
            }
            ensure!(
                costly < self.costly_rounds,
                "by {name}, freed memory never came back in {costly} rounds: {cost} bytes in the last"
            );
        }
        Ok(())
    }
}

/// The bytes of this process that are in RAM, on Linux.
fn resident_memory() -> Option<i128> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<i128>().ok()? * 1024)
}

/// The free bytes that Linux keeps on a list for each processor. Its figure of available memory leaves
/// them out, and they can grow by a gigabyte before any return.
fn per_processor_free_memory() -> i128 {
    let zones = std::fs::read_to_string("/proc/zoneinfo").unwrap_or_default();
    let counts = zones.lines().filter_map(|line| line.trim().strip_prefix("count:"));
    let pages: i128 = counts.filter_map(|count| count.trim().parse::<i128>().ok()).sum();
    pages * memhal::host::page_size() as i128
}

/// Fails if rounds of `cycle`, which uses so many bytes of `kind` and gives them back, cost memory.
fn does_not_leak(cx: &Context, kind: Kind, cycle: impl Fn(usize) -> Verdict) -> Verdict {
    cx.device.trim()?;
    let size = (cx.room() / 2).clamp(MIB, 32 * MIB);
    let by_majority =
        |name, used| Gauge { name, used, tolerance: size / 8, clean_rounds: 5, costly_rounds: 5 };
    // Every process moves the machine's figure. It shows only a large leak in every round, but it
    // also sees what a driver holds outside the process.
    let in_every_round =
        |name, used| Gauge { name, used, tolerance: size / 2, clean_rounds: 1, costly_rounds: 12 };
    let on_device = || cx.device.available_memory().ok().map(|free| -(free as i128));
    let on_host = || Some(-(host_free_memory()? as i128) - per_processor_free_memory());

    let mut gauges = if kind == Kind::Device && !cx.info().has(Capabilities::SHARES_HOST_MEMORY) {
        vec![by_majority("the device's free memory", &on_device)]
    } else if kind == Kind::Device && cx.info().backend() != "host" && on_device().is_some() {
        // The host device's own figure is the machine's, which the next branch reads in full.
        vec![
            in_every_round("the device's free memory", &on_device),
            by_majority("the process's resident memory", &resident_memory),
        ]
    } else {
        vec![
            in_every_round("the host's free memory", &on_host),
            by_majority("the process's resident memory", &resident_memory),
        ]
    };
    gauges.retain(|gauge| (gauge.used)().is_some());
    if gauges.is_empty() {
        return skip("nothing reports how much of it is free");
    }
    gauges.iter().try_for_each(|gauge| gauge.judge(|| cycle(size)))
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
    let reserved = || cx.device.stats(Kind::Device).map(|stats| stats.reserved_bytes);
    let before = reserved()?;
    let error = refused(alloc(), ErrorKind::OutOfMemory, &size.to_string())?;
    ensure!(
        reserved()? <= before,
        "a refusal raised what is held from {before} to {}",
        reserved()?
    );
    ensure!(error.requested() == Some(size), "the error carries {:?}", error.requested());
    witness.verify()?;
    // No trim comes between: the allocation itself reclaims what has been dropped.
    drop(held);
    drop(alloc()?);
    Ok(cx.device.trim()?)
}
