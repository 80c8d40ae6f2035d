//! Allocating, freeing and registering.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut as pointer;

use sim_core::{Area, Refusal, Registration, Result, Space, export, page_size, put, require};

use crate::abi::*;
use crate::context::current;
use crate::profile::Quirk;
use crate::{SIMULATOR, Session};

fn register(
    acl: &mut Session,
    address: *mut c_void,
    size: u64,
    flags: u32,
) -> Result<Option<usize>> {
    let device = current(acl)?.device;
    acl.vendor.offer(acl.vendor.profile.is_a2)?;
    if acl.vendor.quirk == Some(Quirk::NoRegistration) {
        return Err(Refusal::answer(ACL_ERROR_RT_DRV_INTERNAL_ERROR, "the driver refuses"));
    }
    let area = Area::flat(address.expose_provenance(), size as usize);
    let is_aligned = area.start.is_multiple_of(page_size());
    require!(is_aligned => ACL_ERROR_RT_ADDR_UNALIGNED, "the address does not start a page");
    let known = ACL_HOST_REG_MAPPED | ACL_HOST_REG_PINNED;
    require!(flags != 0 && flags & !known == 0, "the flags are {flags:#x}");
    // The runtime has one table for the process, whatever the device.
    if acl.memory.registration_over(area, None).is_some() {
        let code = ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
        return Err(Refusal::answer(code, "it is registered already"));
    }
    let space = acl.memory.locate(area, device)?.space;
    require!(!matches!(space, Space::Device | Space::Alias), "it is not host memory");
    let is_mapped = flags & ACL_HOST_REG_MAPPED != 0;
    let alias = is_mapped.then(|| acl.memory.alias(area, device)).transpose()?;
    let is_locked = flags & ACL_HOST_REG_PINNED != 0;
    acl.memory.register(Registration { area, device, is_locked, alias })?;
    Ok(alias)
}

/// The current device's registration that starts at `address`.
fn registration(acl: &Session, address: *mut c_void) -> Result<Registration> {
    let device = current(acl)?.device;
    let found = acl.memory.registration_over(Area::flat(address.addr(), 1), Some(device));
    found.filter(|found| found.area.start == address.addr()).ok_or_else(|| {
        Refusal::violation(ACL_ERROR_RT_PARAM_INVALID, "this device has no registration there")
    })
}

export! {
    Allocates fn aclrtMalloc(acl, out: *mut *mut c_void, size: usize, policy: aclrtMemMallocPolicy) {
        let (device, profile) = (current(acl)?.device, acl.vendor.profile);
        require!(policy <= ACL_MEM_MALLOC_NORMAL_ONLY_P2P, "the policy is {policy}");
        acl.vendor.offer(!profile.is_board || policy < ACL_MEM_MALLOC_HUGE_FIRST_P2P)?;
        let space = if profile.is_board { Space::Shared } else { Space::Device };
        put(out, pointer(acl.memory.allocate(space, device, size, 64)?))
    }

    Allocates fn aclrtMallocHost(acl, out: *mut *mut c_void, size: usize) {
        let device = current(acl)?.device;
        let align = if acl.vendor.profile.is_board { 16 } else { 64 };
        put(out, pointer(acl.memory.allocate(Space::Pinned, device, size, align)?))
    }

    // Only from CANN 8.5 on do the frees need no context.
    Releases fn aclrtFree(acl, address: *mut c_void) {
        current(acl)?;
        acl.free(address.addr(), &[Space::Device, Space::Shared])
    }

    Releases fn aclrtFreeHost(acl, address: *mut c_void) {
        current(acl)?;
        acl.free(address.addr(), &[Space::Pinned])
    }

    Plain fn aclrtGetMemInfo(acl, attr: aclrtMemAttr, free: *mut usize, total: *mut usize) {
        let device = current(acl)?.device;
        let suits = usize::from(attr == ACL_HBM_MEM);
        put(free, acl.memory.free_bytes(device) * suits).and(put(total, acl.memory.total * suits))
    }

    Plain fn aclrtHostRegister(
        acl, address: *mut c_void, size: u64, kind: aclrtHostRegisterType, mapped: *mut *mut c_void,
    ) {
        require!(kind == ACL_HOST_REGISTER_MAPPED, "the type is {kind}");
        put(mapped, pointer(register(acl, address, size, ACL_HOST_REG_MAPPED)?.unwrap_or(0)))
    }

    Plain fn aclrtHostRegisterV2(acl, address: *mut c_void, size: u64, flags: u32) {
        register(acl, address, size, flags).map(drop)
    }

    Plain fn aclrtHostGetDevicePointer(
        acl, address: *mut c_void, mapped: *mut *mut c_void, flags: u32,
    ) {
        require!(flags == 0, "the flags must be 0");
        let alias = registration(acl, address)?.alias;
        require!(alias.is_some(), "it was not registered as mapped");
        put(mapped, pointer(alias.unwrap_or(0)))
    }

    // A registration is never excused as a leak: it would capture the next pages at its address.
    Steady fn aclrtHostUnregister(acl, address: *mut c_void) {
        let registration = registration(acl, address)?;
        acl.unregister(registration)
    }
}
