//! Device, pinned, managed and registered memory.

use sim_core::{Area, Refusal, Registration, Result, Space, export, put, require};

use crate::abi::*;
use crate::context::current;
use crate::device::device;
use crate::stream::own_stream;
use crate::{SIMULATOR, Session};

/// All that the driver promises.
const ALIGNMENT: usize = 256;

fn allocate(cuda: &mut Session, space: Space, size: usize) -> Result<usize> {
    let device = current(cuda)?.device;
    cuda.memory.allocate(space, device, size, ALIGNMENT)
}

/// A free waits for stalled streams, as it may, and yet is no fence.
fn free(cuda: &mut Session, address: usize, spaces: &[Space]) -> Result {
    current(cuda)?;
    cuda.outwait_stalls()?;
    cuda.free(address, spaces)
}

fn require_managed(cuda: &Session, address: CUdeviceptr, size: usize, on: CUdevice) -> Result {
    let target = cuda.memory.locate(Area::flat(address, size), current(cuda)?.device)?;
    require!(size > 0 && target.space == Space::Shared, "it is not a range of managed memory");
    if on != DEVICE_CPU {
        device(cuda, on)?;
    }
    require!(!cuda.vendor.profile.is_tegra => INVALID_DEVICE, "it takes concurrent managed access");
    Ok(())
}

/// Every library in the process shares that pool, its settings and its idle memory.
fn refuse_default_pool() -> Result {
    Err(Refusal::violation(NOT_SUPPORTED, "it uses the device's default pool"))
}

export! {
    Plain fn cuMemGetInfo_v2(cuda, free: *mut usize, total: *mut usize) {
        // A Tegra counts the page cache as used, so allocations succeed far beyond its figure.
        let share = if cuda.vendor.profile.is_tegra { 1024 } else { 1 };
        let left = cuda.memory.free_bytes(current(cuda)?.device) / share;
        put(free, left).and(put(total, cuda.memory.total))
    }

    Allocates fn cuMemAlloc_v2(cuda, out: *mut CUdeviceptr, size: usize) {
        put(out, allocate(cuda, Space::Device, size)?)
    }

    Allocates fn cuMemAllocManaged(cuda, out: *mut CUdeviceptr, size: usize, flags: u32) {
        require!(matches!(flags, 1 | 2), "the flags are {flags}");
        let is_safe = !cuda.vendor.profile.is_tegra || flags == 2;
        require!(is_safe, "the CPU would fault on this memory whenever any kernel runs");
        put(out, allocate(cuda, Space::Shared, size)?)
    }

    Releases fn cuMemFree_v2(cuda, address: CUdeviceptr) {
        free(cuda, address, &[Space::Device, Space::Shared])
    }

    Allocates fn cuMemHostAlloc(cuda, out: *mut usize, size: usize, flags: u32) {
        let known = HOST_PORTABLE | HOST_DEVICE_MAP | HOST_WRITE_COMBINED;
        require!(flags & !known == 0, "the flags are {flags}");
        let (address, device) = (allocate(cuda, Space::Pinned, size)?, current(cuda)?.device);
        if flags & HOST_WRITE_COMBINED != 0 {
            let alias = cuda.memory.alias(Area::flat(address, size), device)?;
            cuda.vendor.write_combined.insert(address, alias);
        }
        put(out, address)
    }

    Releases fn cuMemFreeHost(cuda, address: usize) {
        free(cuda, address, &[Space::Pinned])?;
        if let Some(alias) = cuda.vendor.write_combined.remove(&address) {
            cuda.memory.remove(alias);
        }
        Ok(())
    }

    Allocates fn cuMemHostRegister_v2(cuda, address: usize, size: usize, flags: u32) {
        let (device, area) = (current(cuda)?.device, Area::flat(address, size));
        cuda.vendor.offer(cuda.vendor.profile.has_host_registration)?;
        // Another flag is for I/O memory, which no profile has.
        let read_only = if cuda.vendor.profile.registers_in_place { HOST_REGISTER_READ_ONLY } else { 0 };
        cuda.vendor.offer(flags & !(HOST_PORTABLE | HOST_DEVICE_MAP | read_only) == 0)?;
        let is_known = cuda.memory.region_at(address).is_some();
        if is_known || cuda.memory.registration_over(area, None).is_some() {
            return Err(Refusal::answer(HOST_MEMORY_ALREADY_REGISTERED, "part of it is pinned"));
        }
        let moves = !cuda.vendor.profile.registers_in_place;
        let alias = moves.then(|| cuda.memory.alias(area, device)).transpose()?;
        cuda.memory.register(Registration { area, device, is_locked: true, alias })
    }

    // A registration is never excused as a leak: it would capture the next pages at its address.
    Steady fn cuMemHostUnregister(cuda, address: usize) {
        current(cuda)?;
        cuda.outwait_stalls()?;
        let found = cuda.memory.registration_over(Area::flat(address, 1), None);
        let found = found.filter(|found| found.area.start == address).ok_or_else(|| {
            Refusal::violation(HOST_MEMORY_NOT_REGISTERED, "no registration starts there")
        })?;
        cuda.unregister(found)
    }

    Plain fn cuMemHostGetDevicePointer_v2(cuda, out: *mut CUdeviceptr, host: usize, flags: u32) {
        current(cuda)?;
        require!(flags == 0, "the flags must be 0");
        let allocated = cuda.memory.region_at(host).filter(|(_, it)| it.space == Space::Pinned);
        let allocated = allocated.map(|(start, _)| (start, cuda.vendor.write_combined.get(&start).copied()));
        let registered = cuda.memory.registration_over(Area::flat(host, 1), None);
        let found = allocated.or(registered.map(|it| (it.area.start, it.alias)));
        let (start, alias) = found.ok_or_else(|| Refusal::answer(INVALID_VALUE, "it is not pinned"))?;
        put(out, alias.unwrap_or(start) + (host - start))
    }

    Plain fn cuMemHostGetFlags(cuda, out: *mut u32, host: usize) {
        current(cuda)?;
        let allocated = cuda.memory.region_at(host).filter(|(_, it)| it.space == Space::Pinned);
        let is_registered = cuda.memory.registration_over(Area::flat(host, 1), None).is_some();
        require!(allocated.is_some() || is_registered, "it is not pinned");
        let is_combined = allocated.is_some_and(|it| cuda.vendor.write_combined.contains_key(&it.0));
        // With unified addressing, all pinned memory is portable and mapped.
        put(out, HOST_PORTABLE | HOST_DEVICE_MAP | if is_combined { HOST_WRITE_COMBINED } else { 0 })
    }

    Plain fn cuDeviceGetDefaultMemPool(_cuda, _pool: *mut usize, _id: CUdevice) {
        refuse_default_pool()
    }

    Plain fn cuDeviceGetMemPool(_cuda, _pool: *mut usize, _id: CUdevice) {
        refuse_default_pool()
    }

    Plain fn cuDeviceSetMemPool(_cuda, _id: CUdevice, _pool: usize) {
        refuse_default_pool()
    }

    Plain fn cuMemAllocAsync(_cuda, _out: *mut CUdeviceptr, _size: usize, _stream: CUstream) {
        refuse_default_pool()
    }

    Plain fn cuMemAdvise(cuda, address: CUdeviceptr, size: usize, advice: u32, on: CUdevice) {
        require!((1..=6).contains(&advice), "the advice is {advice}");
        require_managed(cuda, address, size, on)
    }

    Plain fn cuMemPrefetchAsync(
        cuda, address: CUdeviceptr, size: usize, to: CUdevice, stream: CUstream,
    ) {
        own_stream(cuda, stream)?;
        require_managed(cuda, address, size, to)
    }
}
