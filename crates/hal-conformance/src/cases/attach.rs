//! Host memory that a device uses in place.

use hal::HostMemory;
use hal_pages::Pages;
use memhal::{Attached, Capabilities, ErrorKind, Kind, Route};

use crate::context::{Context, KIB, MIB, plus};
use crate::verdict::{Verdict, ensure, for_each, refused, same, skip};

cases!(OneDevice:
    attaching_and_detaching_move_nothing,
    only_whole_host_memory_attaches,
    attach_or_copy_says_which_it_did,
    a_device_that_cannot_attach_says_so,
    a_partly_attached_slice_is_copied_whole,
);

fn attaching_and_detaching_move_nothing(cx: &Context) -> Verdict {
    cx.require(Capabilities::ATTACH_HOST)?;
    let stream = cx.device.stream()?;
    for_each([1, 256, 64 * KIB + 1], |len| {
        let data = cx.random(len);
        let (mut mem, mut other) = (cx.holding(Kind::Host, &data)?, cx.device.upload(&data)?);
        let address = mem.host_ptr()?;
        for round in 1..=2 {
            mem.attach(&cx.device)?;
            mem.attach(&cx.device)?;
            ensure!(mem.is_attached(&cx.device), "it is not attached");
            let route = other.route_from(&mem)?;
            ensure!(route == Route::Direct, "a copy from it is {route}");
            other.copy_from_slice(&plus(&data, round))?;
            stream.copy(&mut mem, &other)?;
            mem.detach(&cx.device)?;
            ensure!(!mem.is_attached(&cx.device), "it is still attached");
            ensure!(mem.host_ptr()? == address, "it moved");
            same(mem.read()?, &plus(&data, round))?;
        }
        Ok(())
    })
}

fn only_whole_host_memory_attaches(cx: &Context) -> Verdict {
    let data = cx.random(KIB);
    for_each(cx.kinds(), |kind| {
        let mut mem = cx.holding(kind, &data)?;
        let _tail = if kind == Kind::Host { Some(mem.split_off(KIB)?) } else { None };
        let cause = if kind == Kind::Host { "split" } else { "only host memory" };
        refused(mem.attach(&cx.device), ErrorKind::InvalidArgument, cause)?;
        refused(mem.attach_or_copy(&cx.device), ErrorKind::InvalidArgument, cause)?;
        same(&mem.to_vec()?, &data)
    })
}

fn attach_or_copy_says_which_it_did(cx: &Context) -> Verdict {
    let data = cx.random(5 * KIB);
    let mut mem = cx.holding(Kind::Host, &data)?;
    let (address, outcome) = (mem.host_ptr()?, mem.attach_or_copy(&cx.device)?);
    let is_in_place = matches!(outcome, Attached::InPlace);
    let can_attach = cx.info().has(Capabilities::ATTACH_HOST);
    ensure!(is_in_place == can_attach, "{outcome:?} is not what the device declares");
    ensure!(!is_in_place || mem.host_ptr()? == address, "it moved");
    cx.device.stream()?.launch(|launch| launch.read(&mem))?;
    same(&mem.to_vec()?, &data)
}

fn a_device_that_cannot_attach_says_so(cx: &Context) -> Verdict {
    if cx.info().has(Capabilities::ATTACH_HOST) {
        return skip("the device declares ATTACH_HOST");
    }
    let data = cx.random(KIB);
    let mut mem = cx.holding(Kind::Host, &data)?;
    refused(mem.attach(&cx.device), ErrorKind::Unsupported, "without a copy")?;
    let mut other = cx.device.alloc(KIB, Kind::Device)?;
    other.copy_from(&mem)?;
    same(&other.to_vec()?, &data)
}

/// Another library has pinned the first half of the caller's slice.
fn a_partly_attached_slice_is_copied_whole(cx: &Context) -> Verdict {
    cx.require(Capabilities::ATTACH_HOST)?;
    for_each([128 * KIB, 2 * MIB], |len| {
        let (pages, data) = (Pages::huge(len)?, cx.random(len));
        let half = HostMemory::new(pages.address(), len / 2);
        // SAFETY: the pages are dropped after the attachment, through which no work is queued.
        let (_attachment, slice) = unsafe {
            let attachment = cx.subject.raw()?.attach(half)?;
            (attachment, std::slice::from_raw_parts_mut(pages.address().as_ptr(), len))
        };
        cx.device.upload(&data)?.copy_to_slice(slice)?;
        same(slice, &data)?;
        same(&cx.device.upload(slice)?.to_vec()?, &data)
    })
}
