//! The memory behind reserved address ranges.
//!
//! Peer access between contexts does not cover it: each mapping names the devices that may use it.
//! So a context lists its mappings, to grant access to a peer that is enabled later.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Mutex, PoisonError, RwLock};

use cudarc::driver::sys::{
    CUdevice, CUdeviceptr, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationProp, CUmemAllocationType, CUmemLocation, CUmemLocationType,
};
use hal::Result;

use crate::driver::{Driver, Status, code};
use crate::sync::lock;

/// The mappings of one context.
#[derive(Default)]
pub(crate) struct Mappings {
    /// Held for reading during a map or an unmap, so that a new peer misses none.
    peers: RwLock<Vec<CUdevice>>,
    sizes: Mutex<BTreeMap<CUdeviceptr, usize>>,
}

impl Mappings {
    /// Creates physical memory and maps it at `address`. After an error nothing is mapped.
    ///
    /// # Safety
    ///
    /// The range is reserved, unmapped, and aligned to the granularity. The context of `device`,
    /// which owns these mappings, is current.
    pub(crate) unsafe fn map(
        &self,
        driver: &Driver,
        device: CUdevice,
        address: u64,
        size: usize,
    ) -> Result<()> {
        let peers = self.peers.read().unwrap_or_else(PoisonError::into_inner);
        let users: Vec<_> =
            [device].iter().chain(&*peers).copied().map(read_write_access).collect();
        let mut memory = 0;
        // SAFETY: the caller vouches for the range. A mapping keeps its memory alive without the
        // handle, which is therefore released at once, whether or not the mapping was made.
        unsafe {
            driver.cuMemCreate(&mut memory, size, &allocation_properties(device), 0).check()?;
            let mapped = driver.cuMemMap(address, size, 0, memory, 0);
            driver.cuMemRelease(memory).log();
            mapped.check()?;
            let opened = driver.cuMemSetAccess(address, size, users.as_ptr(), users.len());
            opened.check().inspect_err(|_| driver.cuMemUnmap(address, size).log())?;
        }
        lock(&self.sizes).insert(address, size);
        Ok(())
    }

    /// # Safety
    ///
    /// The range is one whole mapping, which no work uses.
    pub(crate) unsafe fn unmap(&self, driver: &Driver, address: u64, size: usize) -> Status {
        let _peers = self.peers.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's terms.
        let status = unsafe { driver.cuMemUnmap(address, size) };
        if status.code == code::SUCCESS {
            lock(&self.sizes).remove(&address);
        }
        status
    }

    /// Removes the mappings of a range that is being freed from the list, and returns them.
    pub(crate) fn take_within(&self, address: u64, size: usize) -> Vec<(CUdeviceptr, usize)> {
        let mut sizes = lock(&self.sizes);
        let within = sizes.range(address..address + size as u64);
        let taken: Vec<_> = within.map(|(&address, &size)| (address, size)).collect();
        for (address, _) in &taken {
            sizes.remove(address);
        }
        taken
    }

    /// Gives `peer` access to all mappings, present and future. Their context must be current.
    pub(crate) fn grant_access(&self, driver: &Driver, peer: CUdevice) -> Result<()> {
        let mut peers = self.peers.write().unwrap_or_else(PoisonError::into_inner);
        if !peers.contains(&peer) {
            for (&address, &size) in lock(&self.sizes).iter() {
                // SAFETY: it is a whole mapping, and stays one while `peers` is locked.
                unsafe { driver.cuMemSetAccess(address, size, &read_write_access(peer), 1) }
                    .check()?;
            }
            peers.push(peer);
        }
        Ok(())
    }
}

/// The unit of `device`'s mappings, or `None` if the driver has none.
pub(crate) fn granularity(driver: &Driver, device: CUdevice) -> Option<usize> {
    let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let mut bytes = 0usize;
    // SAFETY: it reads the description, and writes one size.
    let status = unsafe {
        driver.cuMemGetAllocationGranularity(&mut bytes, &allocation_properties(device), minimum)
    };
    (status.code == code::SUCCESS && bytes.is_power_of_two()).then_some(bytes)
}

fn allocation_properties(device: CUdevice) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(device),
        // SAFETY: every field is a number, a pointer, or an enum with a variant of zero.
        ..unsafe { std::mem::zeroed() }
    }
}

fn read_write_access(device: CUdevice) -> CUmemAccessDesc {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    CUmemAccessDesc { location: location(device), flags }
}

fn location(device: CUdevice) -> CUmemLocation {
    let fields = [CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int, device];
    // SAFETY: it is a type and an id in every version, though the id's field changes its name.
    unsafe { std::mem::transmute::<[c_int; 2], CUmemLocation>(fields) }
}
