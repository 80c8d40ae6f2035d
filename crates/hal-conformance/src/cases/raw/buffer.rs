//! `Allocator` and `Buffer`.

use std::ptr::NonNull;

use hal::{
    Buffer, BufferFlags, Capabilities, DeviceClass, HostMemory, Kind, Native, Place, Request,
    Support, Timing,
};
use hal_pages::Pages;

use super::{Block, Rig, host, run};
use crate::context::{Context, KIB, MIB};
use crate::verdict::{Stop, Verdict, checking, ensure, for_each, same, skip};

cases!(OneDevice:
    the_declared_facts_agree,
    buffers_have_the_declared_size_alignment_and_address,
    live_buffers_share_no_byte,
    buffers_flagged_as_zeroed_hold_zeros,
    everything_outlives_its_device_on_any_thread,
    reserved_ranges_commit_and_decommit_in_parts,
    adjacent_host_ranges_attach_and_an_overlap_harms_neither,
);

fn the_declared_facts_agree(cx: &Context) -> Verdict {
    let info = cx.subject.raw()?.info();
    ensure!(info == cx.info(), "two openings describe it differently");
    ensure!(!info.backend().is_empty() && !info.name.is_empty(), "it has no id or no name");
    for (fact, value) in [
        ("alignment", info.alignment),
        ("copy_alignment", info.copy_alignment),
        ("granularity", info.granularity),
    ] {
        ensure!(value.is_power_of_two(), "{fact} is {value}, which is not a power of two");
    }
    ensure!(
        info.has(Capabilities::ATTACH_HOST) || !info.has(Capabilities::PIN_BY_ATTACHING),
        "it declares PIN_BY_ATTACHING without ATTACH_HOST"
    );
    ensure!(
        info.has(Capabilities::SHARES_HOST_MEMORY) || info.class != DeviceClass::Host,
        "it is of the host's class without SHARES_HOST_MEMORY"
    );
    if let (Ok(free), Some(total)) = (cx.subject.raw()?.available_memory(), info.total_memory) {
        ensure!(free <= total, "{free} of its {total} bytes are free");
    }
    Ok(())
}

fn buffers_have_the_declared_size_alignment_and_address(cx: &Context) -> Verdict {
    let (allocator, alignment) = (cx.subject.raw()?, cx.info().alignment as u64);
    for_each(cx.own_kinds(), |kind| {
        for size in [1, 33, 4 * KIB + 1, MIB + 1] {
            let buffer = allocator.allocate(Request::new(size, kind))?;
            ensure!(buffer.size() >= size, "{size} bytes were asked for, not {}", buffer.size());
            let on_cpu = buffer.host_address().map(|address| address.addr().get() as u64);
            let is_bracketed = buffer.flags().contains(BufferFlags::BRACKETED);
            ensure!(
                on_cpu.is_some() || is_bracketed || !kind.is_cpu_visible(),
                "it has no CPU address or bracket"
            );
            let on_device = match (buffer.native(), cx.info().has(Capabilities::POINTERS)) {
                (Some(Native::Address(address @ 1..)), true) => Some(address),
                (Some(Native::Handle(1..)), false) => None,
                (native, _) => {
                    let is_for_copies = native.is_none() && kind == Kind::Pinned;
                    ensure!(is_for_copies, "kernels get {native:x?}, against what POINTERS says");
                    None
                }
            };
            for address in on_cpu.into_iter().chain(on_device) {
                ensure!(address % alignment == 0, "{address:#x} is not a multiple of {alignment}");
            }
        }
        Ok(())
    })
}

fn live_buffers_share_no_byte(cx: &Context) -> Verdict {
    let (rig, mut rng) = (Rig::new(cx)?, cx.rng());
    let kinds = cx.own_kinds().into_iter().cycle().take(24);
    let blocks = kinds.map(|kind| rig.block(kind, rng.usize(1..8 * KIB)));
    let blocks = blocks.collect::<Verdict<Vec<_>>>()?;
    blocks.iter().try_for_each(|block| checking(block.kind, || rig.verify(block)))
}

fn buffers_flagged_as_zeroed_hold_zeros(cx: &Context) -> Verdict {
    let (rig, mut has_checked) = (Rig::new(cx)?, false);
    for_each(cx.own_kinds(), |kind| {
        for len in [4 * KIB, 2 * MIB] {
            drop(rig.block(kind, len)?);
            let buffer = rig.allocator.allocate(Request::new(len, kind))?;
            if buffer.flags().contains(BufferFlags::ZEROED) {
                has_checked = true;
                rig.verify(&Block { buffer, kind, expected: vec![0; len] })?;
            }
        }
        Ok(())
    })?;
    if has_checked { Ok(()) } else { skip("the device flags no buffer as ZEROED") }
}

fn everything_outlives_its_device_on_any_thread(cx: &Context) -> Verdict {
    let allocator = cx.subject.open()?;
    let buffer = allocator.allocate(Request::new(KIB, Kind::Device))?;
    let queue = allocator.create_queue()?;
    drop(allocator);
    let elsewhere = std::thread::spawn(move || {
        let mut bytes = [0; KIB];
        // SAFETY: both have that many bytes, and `run` ends the work before either goes.
        let event = run(&*queue, |queue| unsafe {
            queue.fill(&*buffer, 0..KIB, &[7])?;
            queue.copy(host(&raw mut bytes), Place::Buffer(&*buffer, 0), KIB)?;
            Ok(queue.record(Timing::Untimed)?)
        })?;
        drop((queue, buffer));
        event.synchronize()?;
        same(&bytes, &[7; KIB])
    });
    elsewhere.join().unwrap_or_else(Stop::panicked)
}

fn reserved_ranges_commit_and_decommit_in_parts(cx: &Context) -> Verdict {
    cx.require(Capabilities::VIRTUAL_MEMORY)?;
    let (rig, unit) = (Rig::new(cx)?, cx.info().granularity.max(4 * KIB));
    let range = rig.allocator.reserve(8 * unit)?;
    let (address, at) = (range.native(), |offset| Place::Buffer(&*range, offset));
    let commit = |part: std::ops::Range<usize>| -> Verdict {
        // SAFETY: each caller names whole units of the range that are not committed.
        unsafe { range.commit(part.clone())? };
        if range.flags().contains(BufferFlags::ZEROED) {
            same(&rig.read(at(part.start), part.len())?, &vec![0; part.len()])?;
        }
        Ok(())
    };
    commit(unit..2 * unit)?;
    commit(2 * unit..4 * unit)?;
    let data = cx.random(3 * unit);
    rig.write(at(unit), &data)?;
    checking("across two commits", || same(&rig.read(at(unit), 3 * unit)?, &data))?;

    // SAFETY: one commit took just this, and the rig has ended its work.
    unsafe { range.decommit(unit..2 * unit)? };
    commit(0..2 * unit)?;
    rig.write(at(0), &cx.random(2 * unit))?;
    checking("beside a new commit", || same(&rig.read(at(2 * unit), 2 * unit)?, &data[unit..]))?;
    ensure!(address.is_some() && range.native() == address, "it has no fixed address");
    Ok(())
}

/// Fails unless the device reads and writes `len` bytes at `address` through `attached`.
///
/// # Safety
///
/// `attached` stands for those bytes, which nothing else uses.
unsafe fn is_in_place(
    rig: &Rig<'_>,
    attached: &dyn Buffer,
    address: NonNull<u8>,
    len: usize,
) -> Verdict {
    let (mut other, here) = (rig.block(Kind::Device, len)?, Place::Buffer(attached, 0));
    let supports = |dst, src| rig.allocator.copy_support(dst, src) != Support::No;
    ensure!(
        supports(here, other.at(0)) && supports(other.at(0), here),
        "the device does not copy between its own and attached memory"
    );
    let fresh = rig.cx.random(len);
    // SAFETY: the backend accepts these pairs, and the CPU looks only when their work has ended.
    unsafe {
        rig.run(|queue| Ok(queue.copy(here, other.at(0), len)?))?;
        same(std::slice::from_raw_parts(address.as_ptr(), len), &other.expected)?;
        address.as_ptr().copy_from_nonoverlapping(fresh.as_ptr(), len);
        rig.run(|queue| Ok(queue.copy(other.at(0), here, len)?))?;
    }
    other.expected = fresh;
    rig.verify(&other)
}

fn adjacent_host_ranges_attach_and_an_overlap_harms_neither(cx: &Context) -> Verdict {
    cx.require(Capabilities::ATTACH_HOST)?;
    let (rig, page) = (Rig::new(cx)?, hal_host::page_size());
    let pages = Pages::huge(8 * page)?;
    // SAFETY: every range is within the pages, which are dropped after the attachments.
    unsafe {
        let at = |index| pages.address().add(index * page);
        let attach = |first, count| rig.allocator.attach(HostMemory::new(at(first), count * page));
        let (low, high) = (attach(0, 4)?, attach(4, 4)?);
        for (first, count) in [(0, 4), (1, 2), (3, 2)] {
            if let Ok(shared) = attach(first, count) {
                checking("an overlap", || is_in_place(&rig, &*shared, at(first), count * page))?;
            }
        }
        is_in_place(&rig, &*low, at(0), 4 * page)?;
        drop(low);
        is_in_place(&rig, &*high, at(4), 4 * page)?;
        // This time the neighbour that is there first begins just past the end.
        is_in_place(&rig, &*attach(0, 4)?, at(0), 4 * page)
    }
}
