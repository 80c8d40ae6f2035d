//! The memory behind reserved address ranges.
//!
//! Peer access between contexts does not cover it: each mapping names the devices that may use it.
//! So a context lists its mappings, to grant access to a peer that is enabled later.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::sync::{Mutex, PoisonError, RwLock};

use cudarc::driver::sys::{
    CUdevice, CUdeviceptr, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationType, CUmemLocation, CUmemLocationType,
};
use hal::{Access, Result};

use crate::abi::AllocationProperties;
use crate::driver::{Driver, Status, code};
use crate::physical::PhysicalMemory;
use crate::sync::lock;

/// The mappings of one context.
#[derive(Default)]
pub(crate) struct Mappings {
    /// Held for reading during a map or an unmap, so that a new peer misses none.
    peers: RwLock<Vec<CUdevice>>,
    mapped: Mutex<BTreeMap<CUdeviceptr, (usize, Access)>>,
}

impl Mappings {
    /// Maps the `size` bytes of `memory` at `address`. After an error nothing is mapped.
    ///
    /// # Safety
    ///
    /// The range is reserved, unmapped, and aligned to the granularity. The context of `device`,
    /// which owns these mappings, is current.
    pub(crate) unsafe fn map(
        &self,
        memory: &PhysicalMemory,
        device: CUdevice,
        (address, size): (CUdeviceptr, usize),
        access: Access,
    ) -> Result<()> {
        let driver = memory.driver;
        let peers = self.peers.read().unwrap_or_else(PoisonError::into_inner);
        let users: Vec<_> =
            [device].iter().chain(&*peers).map(|&user| access_for(user, access)).collect();
        // SAFETY: the caller vouches for the range.
        unsafe {
            driver.cuMemMap(address, size, 0, memory.handle, 0).check()?;
            let opened = driver.cuMemSetAccess(address, size, users.as_ptr(), users.len());
            opened.check().inspect_err(|_| driver.cuMemUnmap(address, size).log())?;
        }
        lock(&self.mapped).insert(address, (size, access));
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
            lock(&self.mapped).remove(&address);
        }
        status
    }

    /// Removes the mappings of a range that is being freed from the list, and returns them.
    pub(crate) fn take_within(&self, address: u64, size: usize) -> Vec<(CUdeviceptr, usize)> {
        let mut mapped = lock(&self.mapped);
        let within = mapped.range(address..address + size as u64);
        let taken: Vec<_> = within.map(|(&address, &(size, _))| (address, size)).collect();
        for (address, _) in &taken {
            mapped.remove(address);
        }
        taken
    }

    /// Gives `peer` access to all mappings, present and future. Their context must be current.
    pub(crate) fn grant_access(&self, driver: &Driver, peer: CUdevice) -> Result<()> {
        let mut peers = self.peers.write().unwrap_or_else(PoisonError::into_inner);
        if !peers.contains(&peer) {
            for (&address, &(size, access)) in lock(&self.mapped).iter() {
                // SAFETY: it is a whole mapping, and stays one while `peers` is locked.
                unsafe { driver.cuMemSetAccess(address, size, &access_for(peer, access), 1) }
                    .check()?;
            }
            peers.push(peer);
        }
        Ok(())
    }
}

/// The unit in which such memory is mapped, or `None` if the driver has none.
pub(crate) fn granularity(driver: &Driver, properties: &AllocationProperties) -> Option<usize> {
    let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let mut bytes = 0usize;
    // SAFETY: it reads the description, and writes one size.
    let status = unsafe { driver.cuMemGetAllocationGranularity(&mut bytes, properties, minimum) };
    (status.code == code::SUCCESS && bytes.is_power_of_two()).then_some(bytes)
}

/// Describes memory of `device` that is not for export and not for RDMA.
pub(crate) fn allocation_properties(device: CUdevice) -> AllocationProperties {
    AllocationProperties {
        allocation_type: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as c_uint,
        location: location(device),
        ..AllocationProperties::default()
    }
}

fn access_for(device: CUdevice, access: Access) -> CUmemAccessDesc {
    let flags = match access {
        Access::Read => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
        Access::Write => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    // SAFETY: it is a type and an id in every version, though the id's field changes its name.
    let location = unsafe { std::mem::transmute::<[c_int; 2], CUmemLocation>(location(device)) };
    CUmemAccessDesc { location, flags }
}

fn location(device: CUdevice) -> [c_int; 2] {
    [CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int, device]
}
