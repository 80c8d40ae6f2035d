//! Frozen memory and channels. Both ends are in this process, and the descriptors still cross a socket.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use hal::{Access, BufferFlags, ExportedMemory, Request};
use memhal::share::{Channel, Frozen};
use memhal::{AllocOptions, Capabilities, ErrorKind, Kind, Mem};

use crate::context::{Context, KIB, MIB, plus};
use crate::verdict::{Stop, Verdict, ensure, for_each, refused, same, skip};

cases!(OneDevice:
    shareable_memory_is_zeroed_to_its_end,
    a_descriptor_of_another_sort_or_size_is_refused,
    frozen_memory_outlives_its_handles_and_is_read_only,
    only_shareable_memory_freezes,
    frozen_host_memory_attaches_read_only,
    a_slot_arrives_after_its_work,
    a_slot_of_host_memory_attaches,
    a_device_that_cannot_export_says_so,
);

const SHARES: Capabilities = Capabilities::EXPORT_MEMORY.union(Capabilities::IMPORT_MEMORY);

fn sockets() -> Verdict<(UnixStream, UnixStream)> {
    UnixStream::pair().map_err(Stop::fail)
}

fn shareable(cx: &Context, kind: Kind, bytes: &[u8]) -> Verdict<Mem<u8>> {
    let mut mem = cx.device.alloc(bytes.len(), AllocOptions::new(kind).shareable())?;
    cx.device.stream()?.copy(&mut mem, &cx.holding(Kind::Pinned, bytes)?)?;
    Ok(mem)
}

/// A handle to `bytes`, after it has crossed a socket.
fn frozen(cx: &Context, kind: Kind, bytes: &[u8]) -> Verdict<Frozen<u8>> {
    let (ours, theirs) = sockets()?;
    Frozen::new(shareable(cx, kind, bytes)?)?.send(&ours)?;
    Ok(Frozen::recv(&theirs)?)
}

fn raw_shareable(cx: &Context, size: usize) -> Verdict<Box<dyn hal::Buffer>> {
    let mut request = Request::new(size, Kind::Device);
    request.shareable = true;
    Ok(cx.subject.raw()?.allocate(request)?)
}

fn shareable_memory_is_zeroed_to_its_end(cx: &Context) -> Verdict {
    cx.require(SHARES | Capabilities::FOREIGN_MEMORY)?;
    for_each(1..4, |_| {
        let buffer = raw_shareable(cx, 100)?;
        let flags = buffer.flags();
        ensure!(flags.contains(BufferFlags::SHAREABLE | BufferFlags::ZEROED), "it is {flags:?}");
        let Some(native) = buffer.native() else { return skip("kernels cannot reach it") };
        // SAFETY: the buffer is of this device's context, and goes with the `Mem`.
        let mut whole =
            unsafe { cx.device.adopt::<u8, _>(native, buffer.size(), Kind::Device, buffer) }?;
        same(&whole.to_vec()?, &vec![0; whole.len()])?;
        whole.fill(0xFF)?;
        drop(whole);
        Ok(cx.device.trim()?)
    })
}

fn a_descriptor_of_another_sort_or_size_is_refused(cx: &Context) -> Verdict {
    cx.require(SHARES)?;
    let (buffer, raw) = (raw_shareable(cx, 4 * MIB)?, cx.subject.raw()?);
    // SAFETY: the buffer is idle.
    let (descriptor, size) = (unsafe { buffer.export(Access::Write) }?, buffer.size());
    let import = |descriptor, size| {
        raw.import(ExportedMemory::new(descriptor, size, Kind::Device, Access::Write))
    };
    for_each([size / 2, size + 1, size * 2, 1 << (usize::BITS - 2)], |wrong| {
        refused(import(descriptor.as_fd(), wrong), ErrorKind::InvalidArgument, "descriptor")
            .map(drop)
    })?;
    let (socket, _) = sockets()?;
    refused(import(socket.as_fd(), size), ErrorKind::InvalidArgument, "descriptor")?;
    ensure!(import(descriptor.as_fd(), size)?.size() == size, "the import has another size");
    Ok(())
}

fn frozen_memory_outlives_its_handles_and_is_read_only(cx: &Context) -> Verdict {
    cx.require(SHARES)?;
    for_each([1, 3 * MIB + 5], |len| {
        let data = cx.random(len);
        let handle = frozen(cx, Kind::Device, &data)?;
        cx.device.trim()?;
        let (mut first, second) =
            (handle.open_on(&cx.device)?, handle.clone().open_on(&cx.device)?);
        drop(handle);
        refused(first.fill(0), ErrorKind::InvalidArgument, "frozen")?;
        refused(
            cx.device.stream()?.launch(|launch| launch.write(&mut first)),
            ErrorKind::InvalidArgument,
            "frozen",
        )?;
        same(&first.to_vec()?, &data)?;
        drop(first);
        let mut copy = cx.device.alloc(len, Kind::Device)?;
        cx.device.stream()?.copy(&mut copy, &second)?;
        drop(second);
        same(&copy.to_vec()?, &data)
    })
}

fn only_shareable_memory_freezes(cx: &Context) -> Verdict {
    let data = cx.random(KIB);
    for_each(cx.kinds(), |kind| {
        let Err(refusal) = Frozen::new(cx.holding(kind, &data)?) else {
            return Err(Stop::fail("it froze"));
        };
        let (error, mem) = refusal.into_parts();
        refused(Err::<(), _>(error), ErrorKind::InvalidArgument, "AllocOptions::shareable")?;
        same(&mem.to_vec()?, &data)
    })
}

fn frozen_host_memory_attaches_read_only(cx: &Context) -> Verdict {
    let data = cx.random(MIB + 1);
    let mut mem = frozen(cx, Kind::Host, &data)?.open()?;
    if cx.info().has(Capabilities::ATTACH_READ_ONLY) {
        mem.attach(&cx.device)?;
        refused(mem.fill(0), ErrorKind::InvalidArgument, "frozen")?;
    } else {
        refused(mem.attach(&cx.device), ErrorKind::Unsupported, "without a copy")?;
    }
    let mut copy = cx.device.alloc(data.len(), Kind::Device)?;
    cx.device.stream()?.copy(&mut copy, &mem)?;
    same(&copy.to_vec()?, &data)?;
    same(mem.read()?, &data)
}

fn a_slot_arrives_after_its_work(cx: &Context) -> Verdict {
    cx.require(SHARES)?;
    let ((ours, theirs), stream) = (sockets()?, cx.device.stream()?);
    let (_ours, mut slots) = Channel::<u8>::create(ours, &cx.device, 1, KIB, Kind::Device)?;
    let (mut theirs, mut slot) = (Channel::<u8>::accept_on(theirs, &cx.device)?, slots.remove(0));
    let hold = cx.stall(&stream)?;
    stream.fill(&mut slot, 7)?;
    hold.must_block(|| Ok(slot.send(b"filled")?))?;
    let (slot, message) = theirs.recv()?;
    same(&message, b"filled")?;
    same(&slot.to_vec()?, &[7; KIB])
}

fn a_slot_of_host_memory_attaches(cx: &Context) -> Verdict {
    cx.require(Capabilities::ATTACH_HOST)?;
    let ((ours, theirs), stream) = (sockets()?, cx.device.stream()?);
    let (ours, mut slots) = Channel::<u8>::create(ours, &cx.device, 1, 64 * KIB, Kind::Host)?;
    let (mut receivers, mut slot) = ([Channel::accept(theirs)?, ours], slots.remove(0));
    for turn in 0..4 {
        ensure!(slot.is_attached(&cx.device) == (turn > 1), "an attachment came or went by itself");
        slot.attach(&cx.device)?;
        let data = cx.random(slot.len());
        stream.copy(&mut slot, &cx.device.upload(&data)?)?;
        futures_lite::future::block_on(slot.send_async(&[]))?;
        slot = receivers[turn % 2].recv()?.0;
        same(&slot.to_vec()?, &data)?;
    }
    Ok(())
}

fn a_device_that_cannot_export_says_so(cx: &Context) -> Verdict {
    if cx.info().has(Capabilities::EXPORT_MEMORY) {
        return skip("the device declares EXPORT_MEMORY");
    }
    let options = AllocOptions::new(Kind::Device).shareable();
    refused(cx.device.alloc::<u8>(KIB, options), ErrorKind::Unsupported, "Kind::Host").map(drop)
}

pub(super) mod pairs {
    use super::*;

    cases!(TwoDevices: shared_memory_opens_only_on_its_own_hardware, two_apis_share_one_slot);

    fn is_same_gpu(a: &Context, b: &Context) -> bool {
        a.info().uuid.is_some() && a.info().uuid == b.info().uuid
    }

    fn shared_memory_opens_only_on_its_own_hardware(a: &Context, b: &Context) -> Verdict {
        a.require(Capabilities::EXPORT_MEMORY)?;
        b.require(Capabilities::IMPORT_MEMORY)?;
        let data = a.random(3 * MIB + 5);
        let opened = frozen(a, Kind::Device, &data)?.open_on(&b.device);
        if is_same_gpu(a, b) || a.info().class == b.info().class && a.info().uuid == b.info().uuid {
            same(&opened?.to_vec()?, &data)
        } else {
            refused(opened, ErrorKind::InvalidArgument, "which is not").map(drop)
        }
    }

    fn two_apis_share_one_slot(a: &Context, b: &Context) -> Verdict {
        a.require(Capabilities::EXPORT_MEMORY)?;
        b.require(Capabilities::IMPORT_MEMORY)?;
        if !is_same_gpu(a, b) {
            return skip("they are not one GPU");
        }
        let ((ours, theirs), data) = (sockets()?, a.random(KIB));
        let (mut ours, mut slots) = Channel::<u8>::create(ours, &a.device, 1, KIB, Kind::Device)?;
        let (mut theirs, mut slot) =
            (Channel::<u8>::accept_on(theirs, &b.device)?, slots.remove(0));
        for round in 0..3 {
            a.device.stream()?.upload_into(&mut slot, &plus(&data, round))?;
            slot.send(&[])?;
            slot = theirs.recv()?.0;
            b.add(&b.device.stream()?, &mut slot, None, 9)?;
            slot.send(&[])?;
            slot = ours.recv()?.0;
            same(&slot.to_vec()?, &plus(&data, round + 9))?;
        }
        Ok(())
    }
}
