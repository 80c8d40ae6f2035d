//! Virtual memory. Contents belong to the address, so memory is mapped in one place, and whole.

use std::slice;

use sim_core::{Refusal, Result, Space, export, put, require};

use crate::abi::*;
use crate::device::device;
use crate::{SIMULATOR, Session};

const GRANULARITY: usize = 2 << 20;

/// Memory from `cuMemCreate`, which lasts while it has a handle or a mapping.
pub(crate) struct Physical {
    pub(crate) len: usize,
    pub(crate) is_released: bool,
    device: usize,
    mapped_at: Option<CUdeviceptr>,
}

fn located(cuda: &Session, location: Location) -> Result<usize> {
    cuda.vendor.offer(cuda.vendor.profile.reservation_limit > 0)?;
    require!(location.kind == LOCATION_DEVICE, "the location is not a device");
    device(cuda, location.id)
}

fn owner(cuda: &Session, properties: Option<&AllocationProp>) -> Result<usize> {
    match properties {
        Some(it) if it.kind == ALLOCATION_PINNED => located(cuda, it.location),
        _ => Err(Refusal::violation(INVALID_VALUE, "the properties are null or of no known type")),
    }
}

fn require_granules(values: &[usize]) -> Result {
    let are_whole = values.iter().all(|value| *value > 0 && value.is_multiple_of(GRANULARITY));
    require!(are_whole, "{values:x?} are not all multiples of the granularity");
    Ok(())
}

fn held(cuda: &mut Session, handle: u64) -> Result<&mut Physical> {
    let memory = cuda.vendor.physical.get_mut(&handle).filter(|memory| !memory.is_released);
    memory.ok_or_else(|| Refusal::violation(INVALID_VALUE, "it is not a live handle"))
}

fn collect(cuda: &mut Session) {
    let sim_core::Machine { memory, vendor, .. } = &mut **cuda;
    vendor.physical.retain(|_, it| {
        let is_unused = it.is_released && it.mapped_at.is_none();
        if is_unused {
            memory.refund(it.device, it.len);
        }
        !is_unused
    });
}

export! {
    Plain fn cuMemGetAllocationGranularity(
        cuda, bytes: *mut usize, properties: *const AllocationProp, _which: u32,
    ) {
        owner(cuda, properties.as_ref()).and(put(bytes, GRANULARITY))
    }

    Allocates fn cuMemAddressReserve(
        cuda, out: *mut CUdeviceptr, size: usize, alignment: usize, _hint: CUdeviceptr, flags: u64,
    ) {
        require_granules(&[size])?;
        require!(flags == 0 && alignment.count_ones() <= 1, "the flags or the alignment are wrong");
        if size > cuda.vendor.profile.reservation_limit - cuda.vendor.reserved_addresses {
            return Err(Refusal::answer(OUT_OF_MEMORY, "there are not so many addresses"));
        }
        let address = cuda.memory.allocate(Space::Reserved, 0, size, alignment.max(GRANULARITY))?;
        cuda.vendor.reserved_addresses += size;
        put(out, address)
    }

    Releases fn cuMemAddressFree(cuda, address: CUdeviceptr, size: usize) {
        let is_whole = cuda.memory.region_at(address).is_some_and(|(_, range)| range.len == size);
        require!(is_whole, "it is not a whole reserved range");
        if cuda.vendor.physical.values().any(|it| it.mapped_at.is_some_and(|at| (address..address + size).contains(&at))) {
            // The range then leaks, which fails the run unless an unmap was made to fail.
            return Err(Refusal::answer(INVALID_VALUE, "the range still has memory mapped"));
        }
        cuda.free(address, &[Space::Reserved])?;
        cuda.vendor.reserved_addresses -= size;
        Ok(())
    }

    Allocates fn cuMemCreate(
        cuda, out: *mut u64, len: usize, properties: *const AllocationProp, flags: u64,
    ) {
        let device = owner(cuda, properties.as_ref())?;
        require!(flags == 0, "the flags must be 0");
        require_granules(&[len])?;
        cuda.memory.charge(device, len)?;
        let handle = cuda.queues.new_handle() as u64;
        cuda.vendor.physical.insert(handle, Physical { len, is_released: false, device, mapped_at: None });
        put(out, handle)
    }

    Releases fn cuMemRelease(cuda, handle: u64) {
        held(cuda, handle)?.is_released = true;
        collect(cuda);
        Ok(())
    }

    Plain fn cuMemMap(cuda, address: CUdeviceptr, size: usize, offset: usize, handle: u64, flags: u64) {
        require_granules(&[address, size])?;
        let memory = held(cuda, handle)?;
        let is_plain = offset == 0 && flags == 0 && size == memory.len && memory.mapped_at.is_none();
        require!(is_plain, "memory is mapped once, whole, and with no flags");
        cuda.memory.map(address, size)?;
        held(cuda, handle)?.mapped_at = Some(address);
        Ok(())
    }

    Releases fn cuMemUnmap(cuda, address: CUdeviceptr, size: usize) {
        cuda.outwait_stalls()?;
        // The caller is about to hear that the call failed, and may rightly repeat it.
        if cuda.queues.is_lost {
            return Ok(());
        }
        cuda.unmap(address, size)?;
        for memory in cuda.vendor.physical.values_mut() {
            memory.mapped_at.take_if(|at| (address..address + size).contains(at));
        }
        collect(cuda);
        Ok(())
    }

    Plain fn cuMemSetAccess(cuda, address: CUdeviceptr, size: usize, users: *const AccessDesc, count: usize) {
        require!(!users.is_null() && count > 0, "nobody is given access");
        for user in slice::from_raw_parts(users, count) {
            let device = located(cuda, user.location)?;
            let is_foreign = cuda.vendor.physical.values().any(|it| {
                it.device != device && it.mapped_at.is_some_and(|at| (address..address + size).contains(&at))
            });
            let may = !is_foreign || cuda.vendor.profile.has_peer_access;
            require!(may => INVALID_DEVICE, "device {device} is not a peer of the memory's own");
            cuda.memory.set_access(address, size, device, user.flags == ACCESS_READ_WRITE)?;
        }
        Ok(())
    }
}
