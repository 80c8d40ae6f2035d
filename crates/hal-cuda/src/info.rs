//! What a device is and can do, asked without a context.

use std::ffi::{CStr, c_char, c_int};

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute_enum::*;
use hal::{Capabilities, DeviceClass, DeviceInfo, Result};

use crate::abi::AllocationProperties;
use crate::driver::{Driver, Status, code};
use crate::mappings;

/// Xavier, the first Tegra whose GPU snoops the CPU's caches.
const FIRST_COHERENT_TEGRA: (c_int, c_int) = (7, 2);

/// The facts about a device.
pub(crate) struct Properties {
    pub(crate) device: CUdevice,
    pub(crate) info: DeviceInfo,
    /// What is mapped into reserved ranges.
    pub(crate) allocation: AllocationProperties,
    /// The largest pitch of the driver's 2D copies.
    pub(crate) max_pitch: usize,
    /// Whether device memory can be freed in a stream's order, which waits for no other stream.
    pub(crate) frees_in_stream_order: bool,
}

impl Properties {
    pub(crate) fn query(driver: &Driver, ordinal: c_int) -> Result<Self> {
        let (mut device, mut version, mut total) = (0, 0, 0);
        // SAFETY: each call writes one value of the type that it is pointed to.
        unsafe {
            driver.cuDeviceGet(&mut device, ordinal).check()?;
            driver.cuDriverGetVersion(&mut version).check()?;
            driver.cuDeviceTotalMem(&mut total, device).check()?;
        }
        // SAFETY: it writes at most `capacity` bytes.
        let name = read_string(|name, capacity| unsafe {
            driver.cuDeviceGetName(name, capacity, device)
        })?;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            let status = unsafe { driver.cuDeviceGetAttribute(&mut value, which, device) };
            // That is how a driver answers for an attribute newer than itself.
            if status.code == code::INVALID_VALUE { Ok(0) } else { status.check().map(|()| value) }
        };
        let has = |which| attribute(which).map(|value| value != 0);

        let integrated = has(CU_DEVICE_ATTRIBUTE_INTEGRATED)?;
        let generation = (
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        );
        let mapped = has(CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY)?;
        let registers = mapped
            && has(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)?
            && driver.cuMemHostRegister.is_some();
        // Without concurrent access, the CPU faults on any managed page while any kernel runs.
        let managed = has(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)?
            && driver.cuMemAllocManaged.is_some();
        // Without this, a network card cannot register the pool's memory.
        let mut allocation = mappings::allocation_properties(device);
        allocation.gpu_direct_rdma_capable =
            has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?.into();
        let granularity = has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)?
            .then(|| mappings::granularity(driver, &allocation))
            .flatten();
        let mut uuid = [0; 16];
        // SAFETY: it writes 16 bytes.
        let has_uuid = unsafe { driver.cuDeviceGetUuid(&mut uuid, device) }.check().is_ok();
        let shares = cfg!(unix)
            && has_uuid
            && granularity.is_some()
            && has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)?;
        let registers_read_only =
            registers && has(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)?;

        let class = if integrated { DeviceClass::Integrated } else { DeviceClass::Discrete };
        let mut info = DeviceInfo::new(format!("cuda:{ordinal}"), name, class);
        info.driver = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
        info.total_memory = Some(total);
        info.alignment = 256;
        info.granularity = granularity.unwrap_or(1);
        info.numa_node = numa_node(driver, device);
        info.uuid = has_uuid.then_some(uuid);
        info.capabilities = Capabilities::POINTERS
            | Capabilities::WRITE_COMBINING
            | Capabilities::FOREIGN_MEMORY
            | Capabilities::FOREIGN_STREAMS
            | Capabilities::TIMED_EVENTS;
        for (capability, present) in [
            (Capabilities::MAPPED, mapped),
            (Capabilities::MANAGED, managed),
            (Capabilities::ATTACH_HOST, registers),
            (Capabilities::ATTACH_READ_ONLY, registers_read_only),
            (Capabilities::EXPORT_MEMORY | Capabilities::IMPORT_MEMORY, shares),
            (Capabilities::PIN_BY_ATTACHING, registers && !integrated),
            (Capabilities::VIRTUAL_MEMORY, granularity.is_some()),
            (Capabilities::SHARES_HOST_MEMORY, integrated),
            (Capabilities::HOST_FUNCTIONS, driver.cuLaunchHostFunc.is_some()),
            (Capabilities::UNCACHED_PINNED, integrated && generation < FIRST_COHERENT_TEGRA),
        ] {
            info.capabilities.set(capability, present);
        }
        let max_pitch = usize::try_from(attribute(CU_DEVICE_ATTRIBUTE_MAX_PITCH)?).unwrap_or(0);
        let frees_in_stream_order =
            driver.cuMemFreeAsync.is_some() && has(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)?;
        Ok(Self { device, info, allocation, max_pitch, frees_in_stream_order })
    }
}

/// The string that `call` writes into a buffer of the given capacity.
fn read_string(call: impl FnOnce(*mut c_char, c_int) -> Status) -> Result<String> {
    let mut bytes = [0u8; 256];
    call(bytes.as_mut_ptr().cast(), 255).check()?;
    Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned())
}

fn numa_node(driver: &Driver, device: CUdevice) -> Option<u32> {
    // SAFETY: it writes at most `capacity` bytes.
    let bus =
        read_string(|id, capacity| unsafe { driver.cuDeviceGetPCIBusId(id, capacity, device) });
    let path = format!("/sys/bus/pci/devices/{}/numa_node", bus.ok()?.to_lowercase());
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}
