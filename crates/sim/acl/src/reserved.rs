//! Virtual memory. Contents belong to the address, so memory is mapped in one place, and whole.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut as pointer;

use sim_core::{Refusal, Result, Space, export, put, require};

use crate::abi::*;
use crate::context::current;
use crate::{SIMULATOR, Session};

const GRANULARITY: usize = 2 << 20;

/// Memory from `aclrtMallocPhysical`.
pub(crate) struct Physical {
    pub(crate) len: usize,
    device: usize,
    mapped_at: Option<usize>,
}

fn owner(acl: &Session, properties: Option<&aclrtPhysicalMemProp>) -> Result<usize> {
    acl.vendor.offer(!acl.vendor.profile.is_board)?;
    let Some(it) = properties else {
        return Err(Refusal::violation(ACL_ERROR_INVALID_PARAM, "the properties are null"));
    };
    let is_plain =
        (it.handle_type, it.allocation_type, it.attribute, it.location.kind, it.reserved)
            == (
                ACL_MEM_HANDLE_TYPE_NONE,
                ACL_MEM_ALLOCATION_TYPE_PINNED,
                ACL_HBM_MEM_HUGE,
                ACL_MEM_LOCATION_TYPE_DEVICE,
                0,
            );
    require!(is_plain, "the properties are not those of a device's huge pages");
    require!(it.location.id as usize == current(acl)?.device, "it is not the current device");
    Ok(it.location.id as usize)
}

fn held(acl: &mut Session, handle: aclrtDrvMemHandle) -> Result<&mut Physical> {
    let memory = acl.vendor.physical.get_mut(&handle);
    memory.ok_or_else(|| Refusal::violation(ACL_ERROR_RT_PARAM_INVALID, "it is not a live handle"))
}

export! {
    Plain fn aclrtMemGetAllocationGranularity(
        acl, properties: *mut aclrtPhysicalMemProp, _option: aclrtMemGranularityOptions, bytes: *mut usize,
    ) {
        owner(acl, properties.as_ref()).and(put(bytes, GRANULARITY))
    }

    Allocates fn aclrtReserveMemAddress(
        acl, out: *mut *mut c_void, size: usize, alignment: usize, hint: *mut c_void, flags: u64,
    ) {
        acl.vendor.offer(!acl.vendor.profile.is_board)?;
        require!(alignment == 0 && hint.is_null() && flags <= 1, "the alignment, the hint or the flags are wrong");
        let device = current(acl)?.device;
        put(out, pointer(acl.memory.allocate(Space::Reserved, device, size, GRANULARITY)?))
    }

    Releases fn aclrtReleaseMemAddress(acl, address: *mut c_void) {
        let len = acl.memory.region_at(address.addr()).map_or(0, |(_, range)| range.len);
        let range = address.addr()..address.addr() + len;
        let has_memory = acl.vendor.physical.values().any(|it| it.mapped_at.is_some_and(|at| range.contains(&at)));
        require!(!has_memory, "the range still has memory mapped");
        acl.free(address.addr(), &[Space::Reserved])
    }

    Allocates fn aclrtMallocPhysical(
        acl, out: *mut aclrtDrvMemHandle, len: usize, properties: *const aclrtPhysicalMemProp, flags: u64,
    ) {
        let device = owner(acl, properties.as_ref())?;
        require!(flags == 0 && len > 0 && len.is_multiple_of(GRANULARITY), "the flags or the size are wrong");
        acl.memory.charge(device, len)?;
        let handle = acl.queues.new_handle();
        acl.vendor.physical.insert(handle, Physical { len, device, mapped_at: None });
        put(out, handle)
    }

    Releases fn aclrtFreePhysical(acl, handle: aclrtDrvMemHandle) {
        let &mut Physical { len, device, mapped_at } = held(acl, handle)?;
        require!(mapped_at.is_none(), "it is still mapped");
        acl.vendor.physical.remove(&handle);
        acl.memory.refund(device, len);
        Ok(())
    }

    Plain fn aclrtMapMem(
        acl, address: *mut c_void, size: usize, offset: usize, handle: aclrtDrvMemHandle, flags: u64,
    ) {
        let (address, &mut Physical { len, device, mapped_at }) = (address.addr(), held(acl, handle)?);
        let is_plain = offset == 0 && flags == 0 && size == len && mapped_at.is_none();
        require!(is_plain && address.is_multiple_of(GRANULARITY), "memory is mapped once, whole, and aligned");
        let is_its_own = acl.memory.region_at(address).is_some_and(|(_, range)| range.device == device);
        require!(is_its_own, "a range holds the memory of one device");
        acl.memory.map(address, size)?;
        held(acl, handle)?.mapped_at = Some(address);
        // Each copy checks for peer access.
        (0..acl.vendor.profile.devices).try_for_each(|user| acl.memory.set_access(address, size, user, true))
    }

    Releases fn aclrtUnmapMem(acl, address: *mut c_void) {
        // The caller is about to hear that the call failed, and may rightly repeat it.
        if acl.queues.is_lost {
            return Ok(());
        }
        let found = acl.vendor.physical.iter().find(|(_, it)| it.mapped_at == Some(address.addr()));
        let Some((&handle, &Physical { len, .. })) = found else {
            return Err(Refusal::violation(ACL_ERROR_RT_PARAM_INVALID, "no mapping starts there"));
        };
        acl.unmap(address.addr(), len)?;
        held(acl, handle)?.mapped_at = None;
        Ok(())
    }
}
