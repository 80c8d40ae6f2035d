//! Copies and fills. The blocking ones wait for no stream.

use std::ffi::c_void;

use sim_core::{Area, Refusal, Result, Space, Target, Work, export, require};

use crate::abi::*;
use crate::context::current;
use crate::profile::Quirk;
use crate::stream::running_stream;
use crate::{SIMULATOR, Session};

/// Mapped parts of a range are device memory like any other.
fn locate(acl: &Session, area: Area, device: usize) -> Result<Target> {
    let found = acl.memory.locate(area, device)?;
    Ok(if found.space == Space::Reserved {
        Target { space: Space::Device, ..found }
    } else {
        found
    })
}

/// Checks a copy's two ends against each other and against the direction that the caller gave.
fn copy(acl: &Session, dst: Area, src: Area, kind: aclrtMemcpyKind) -> Result<[Target; 2]> {
    let here = current(acl)?.device;
    let (dst, src) = (locate(acl, dst, here)?, locate(acl, src, here)?);
    let is_alias = dst.space == Space::Alias || src.space == Space::Alias;
    require!(!is_alias, "it copies through the device's address for host memory");
    let on =
        |end: Target| end.device.filter(|_| matches!(end.space, Space::Device | Space::Shared));
    let truth = match (on(src), on(dst)) {
        (None, None) => ACL_MEMCPY_HOST_TO_HOST,
        (None, Some(_)) => ACL_MEMCPY_HOST_TO_DEVICE,
        (Some(_), None) => ACL_MEMCPY_DEVICE_TO_HOST,
        (Some(_), Some(_)) => ACL_MEMCPY_DEVICE_TO_DEVICE,
    };
    let is_same = acl.vendor.profile.is_board && kind <= ACL_MEMCPY_DEVICE_TO_DEVICE;
    require!(kind == truth || is_same, "the kind is {kind}, but the addresses make it {truth}");
    let devices = [on(src), on(dst)];
    for there in devices.into_iter().flatten().filter(|&there| there != here) {
        require!(devices.contains(&Some(here)), "neither end is on the current device");
        let peers = &acl.vendor.peers;
        let is_enabled = peers.contains(&(here, there)) && peers.contains(&(there, here));
        require!(is_enabled, "peer access between devices {here} and {there} is not enabled");
    }
    Ok([dst, src])
}

fn flat(
    acl: &Session,
    (dst, dst_max): (*mut c_void, usize),
    (src, count): (*const c_void, usize),
    kind: aclrtMemcpyKind,
) -> Result<[Target; 2]> {
    require!(count > 0 => ACL_ERROR_RT_PARAM_INVALID, "the count is 0");
    require!(count <= dst_max => ACL_ERROR_RT_PARAM_INVALID, "{count} bytes exceed {dst_max}");
    let area = |address| Area::flat(address, count);
    let ends = copy(acl, area(dst.expose_provenance()), area(src.expose_provenance()), kind)?;
    require!(dst_max <= ends[0].capacity, "destMax is more than the destination holds");
    Ok(ends)
}

fn rows(
    acl: &Session,
    (dst, dst_pitch): (*mut c_void, usize),
    (src, src_pitch): (*const c_void, usize),
    (width, height): (usize, usize),
    kind: aclrtMemcpyKind,
) -> Result<[Target; 2]> {
    require!(!acl.vendor.profile.is_board, "a board has no 2D copy");
    require!(width > 0 && height > 0, "the extent is 0");
    require!(width <= dst_pitch.min(src_pitch), "the width is more than a pitch");
    require!(kind != ACL_MEMCPY_HOST_TO_HOST, "there is no 2D copy from host to host");
    let fits = width <= 5_000_000 && height <= 5_242_880;
    require!(fits => ACL_ERROR_RT_PARAM_INVALID, "{width} by {height} is too large");
    let area = |start, pitch| Area { start, width, height, pitch };
    let dst = area(dst.expose_provenance(), dst_pitch);
    copy(acl, dst, area(src.expose_provenance(), src_pitch), kind)
}

fn work([dst, src]: [Target; 2]) -> Work {
    Work::Copy { dst: dst.bytes, src: src.bytes }
}

fn enqueue(
    acl: &mut Session,
    ends: [Target; 2],
    starts: [usize; 2],
    stream: aclrtStream,
) -> Result {
    let (stream, here) = (running_stream(acl, stream)?, current(acl)?.device);
    let is_aligned = starts.iter().all(|start| start.is_multiple_of(64));
    let is_allowed = is_aligned || !acl.vendor.profile.needs_aligned_copies();
    require!(is_allowed => ACL_ERROR_RT_ADDR_UNALIGNED, "an address is not a multiple of 64");
    for end in ends {
        let is_locked = match end.space {
            Space::Pageable | Space::PartlyRegistered => false,
            Space::Registered => end.device == Some(here),
            _ => true,
        };
        require!(is_locked, "it queues a copy of pageable memory");
    }
    let out_of_reach = match acl.vendor.quirk {
        Some(Quirk::PrivatePinned) => has_foreign_end(ends, Space::Pinned, here),
        Some(Quirk::NeedsP2pPolicy) => has_foreign_end(ends, Space::Device, here),
        _ => false,
    };
    acl.enqueue(stream, if out_of_reach { Work::Fail } else { work(ends) })
}

/// Whether an end is memory in `space` that came from another device than `here`.
fn has_foreign_end(ends: [Target; 2], space: Space, here: usize) -> bool {
    ends.iter().any(|end| end.space == space && end.device != Some(here))
}

fn fill(
    acl: &Session,
    dst: *mut c_void,
    max: usize,
    value: i32,
    count: usize,
) -> Result<(Work, Space)> {
    let here = current(acl)?.device;
    require!(0 < count && count <= max => ACL_ERROR_RT_PARAM_INVALID, "it fills {count} of {max}");
    let dst = locate(acl, Area::flat(dst.expose_provenance(), count), here)?;
    let is_acls = matches!(dst.space, Space::Device | Space::Shared | Space::Pinned);
    require!(is_acls, "it fills host memory that ACL did not allocate");
    require!(dst.space == Space::Pinned || dst.device == Some(here), "it fills another device");
    require!(max <= dst.capacity, "maxCount is more than the destination holds");
    Ok((Work::Fill(dst.bytes, vec![value as u8]), dst.space))
}

export! {
    Plain fn aclrtMemcpy(
        acl, dst: *mut c_void, dst_max: usize, src: *const c_void, count: usize,
        kind: aclrtMemcpyKind,
    ) {
        let ends = flat(acl, (dst, dst_max), (src, count), kind)?;
        let is_peer = has_foreign_end(ends, Space::Device, current(acl)?.device);
        let is_virtual = |at| acl.memory.region_at(at).is_some_and(|(_, it)| it.space == Space::Reserved);
        let has_virtual_end = is_virtual(dst.addr()) || is_virtual(src.addr());
        require!(!(is_peer && has_virtual_end), "only a queued copy takes virtual memory between devices");
        if is_peer && acl.vendor.quirk == Some(Quirk::NeedsP2pPolicy) {
            return Err(Refusal::answer(ACL_ERROR_RT_DRV_INTERNAL_ERROR, "the peer is out of reach"));
        }
        if dst.addr() == src.addr() { Ok(()) } else { acl.perform(work(ends)) }
    }

    Plain fn aclrtMemcpyAsync(
        acl, dst: *mut c_void, dst_max: usize, src: *const c_void, count: usize,
        kind: aclrtMemcpyKind, stream: aclrtStream,
    ) {
        let ends = flat(acl, (dst, dst_max), (src, count), kind)?;
        let can = kind != ACL_MEMCPY_HOST_TO_HOST || acl.vendor.profile.is_board;
        require!(can => ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "it queues a copy from host to host");
        enqueue(acl, ends, [dst.addr(), src.addr()], stream)
    }

    Plain fn aclrtMemcpy2d(
        acl, dst: *mut c_void, dst_pitch: usize, src: *const c_void, src_pitch: usize,
        width: usize, height: usize, kind: aclrtMemcpyKind,
    ) {
        require!(kind != ACL_MEMCPY_DEVICE_TO_DEVICE, "a blocking 2D copy must involve the host");
        let ends = rows(acl, (dst, dst_pitch), (src, src_pitch), (width, height), kind)?;
        acl.perform(work(ends))
    }

    Plain fn aclrtMemcpy2dAsync(
        acl, dst: *mut c_void, dst_pitch: usize, src: *const c_void, src_pitch: usize,
        width: usize, height: usize, kind: aclrtMemcpyKind, stream: aclrtStream,
    ) {
        let ends = rows(acl, (dst, dst_pitch), (src, src_pitch), (width, height), kind)?;
        let can_stay = acl.vendor.profile.is_a2 && ends[0].device == ends[1].device;
        require!(kind != ACL_MEMCPY_DEVICE_TO_DEVICE || can_stay, "it must involve the host");
        enqueue(acl, ends, [dst.addr(), src.addr()], stream)
    }

    Plain fn aclrtMemset(acl, dst: *mut c_void, max: usize, value: i32, count: usize) {
        let (work, _) = fill(acl, dst, max, value, count)?;
        acl.perform(work)
    }

    Plain fn aclrtMemsetAsync(
        acl, dst: *mut c_void, max: usize, value: i32, count: usize, stream: aclrtStream,
    ) {
        let (work, space) = fill(acl, dst, max, value, count)?;
        let stream = running_stream(acl, stream)?;
        // The runtime writes host memory itself, at once, whatever the stream holds.
        if space == Space::Pinned {
            return acl.perform(work);
        }
        acl.vendor.filled_bytes += count as u64;
        acl.enqueue(stream, work)
    }
}
