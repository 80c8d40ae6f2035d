//! Finding the devices, and what each can do.

use std::ffi::{OsStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use hal::{Capabilities, DeviceClass, DeviceInfo, Error, ErrorKind, Result};
use opencl3::device as cl;
use opencl3::error_codes::{CL_DEVICE_NOT_FOUND, CL_PLATFORM_NOT_FOUND_KHR};
use opencl3::platform::platform::{CL_PLATFORM_NAME, CL_PLATFORM_VERSION};
use opencl3::types::{cl_context, cl_device_id, cl_int, cl_mem, cl_platform_id};

use crate::driver::{Driver, call, query};
use crate::external::ExternalMemory;
use crate::import::Importer;
use crate::library::{self, LIBRARY_VARIABLE};

/// `clCreateBufferNV`: `clCreateBuffer` with a second set of flags.
pub(crate) type CreateBufferNv =
    unsafe extern "system" fn(cl_context, u64, u64, usize, *mut c_void, *mut cl_int) -> cl_mem;

/// A device that has not been opened.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(crate) driver: Driver,
    pub(crate) platform: cl_platform_id,
    pub(crate) device: cl_device_id,
    pub(crate) info: DeviceInfo,
    /// Its zero-copy import, or why it has none.
    pub(crate) importer: Result<Importer>,
    pub(crate) external_memory: ExternalMemory,
    pub(crate) create_buffer_nv: Option<CreateBufferNv>,
}

// SAFETY: platforms and devices belong to no thread.
unsafe impl Send for Adapter {}
// SAFETY: every call on a platform or a device is thread-safe.
unsafe impl Sync for Adapter {}

/// The devices of the first library that has any. They are looked for once.
pub(crate) fn adapters() -> Result<&'static [Adapter]> {
    static FOUND: OnceLock<Result<Vec<Adapter>>> = OnceLock::new();
    FOUND.get_or_init(search).as_deref().map_err(Error::clone)
}

/// The library that has the devices.
pub(crate) fn driver() -> Result<Driver> {
    let driver = adapters()?.first().map(|adapter| adapter.driver);
    driver.ok_or_else(|| Error::new(ErrorKind::Unavailable, "OpenCL has no device"))
}

fn search() -> Result<Vec<Adapter>> {
    let libraries = library::candidates();
    let mut first_load_error = None;
    let mut first_list_error = None;
    for library in &libraries {
        match Driver::load(library).map(list) {
            Ok(Ok(adapters)) => {
                tracing::debug!(?library, devices = adapters.len(), "loaded OpenCL");
                return Ok(adapters);
            }
            Ok(Err(error)) => _ = first_list_error.get_or_insert(error),
            Err(reason) => _ = first_load_error.get_or_insert(reason),
        }
    }
    if let Some(error) = first_list_error {
        return Err(Error::new(ErrorKind::Unavailable, error.to_string()));
    }
    let advice = if cfg!(target_os = "android") {
        "name it in a <uses-native-library> element of the app's manifest, and check that the \
         phone lists it in /vendor/etc/public.libraries.txt; opencl::set_library names another"
    } else {
        &format!("install a driver, or set {LIBRARY_VARIABLE} to its path")
    };
    let message = format!(
        "no OpenCL library loads; {advice} (tried {}: {})",
        libraries.join(OsStr::new(", ")).display(),
        first_load_error.unwrap_or_default(),
    );
    Err(Error::new(ErrorKind::Unavailable, message))
}

/// Every usable device of `driver`. A platform without one is skipped.
fn list(driver: Driver) -> Result<Vec<Adapter>> {
    let library = driver.library.display();
    // SAFETY: the list has the stated capacity.
    let platforms = list_handles(CL_PLATFORM_NOT_FOUND_KHR, |capacity, list, count| unsafe {
        call!(driver, clGetPlatformIDs(capacity, list, count))
    })
    .map_err(|error| error.context(format_args!("{library} lists no platform")))?;

    let mut adapters = Vec::new();
    let mut reason = match platforms.len() {
        0 if cfg!(target_os = "android") => "this phone's vendor ships no OpenCL driver".to_owned(),
        0 => "no driver is registered with it; install your device's ICD".to_owned(),
        _ => "none of its platforms has a device".to_owned(),
    };
    for platform in platforms {
        // SAFETY: the driver listed this platform, and the list has the stated capacity.
        let devices = list_handles(CL_DEVICE_NOT_FOUND, |capacity, list, count| unsafe {
            call!(driver, clGetDeviceIDs(platform, cl::CL_DEVICE_TYPE_ALL, capacity, list, count))
        });
        let devices = devices.inspect_err(|error| reason = error.to_string());
        for device in devices.unwrap_or_default() {
            // SAFETY: the driver listed this device.
            match unsafe { Adapter::new(driver, device, format!("opencl:{}", adapters.len())) } {
                Ok(adapter) => adapters.push(adapter),
                Err(error) => {
                    tracing::debug!(%error, "skipped an OpenCL device");
                    reason = error.to_string();
                }
            }
        }
    }
    if adapters.is_empty() {
        let message = format!("{library} has no usable device: {reason}");
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    Ok(adapters)
}

/// Asks `get` for a count and then for that many handles. `empty_status` means an empty list.
fn list_handles(
    empty_status: cl_int,
    get: impl Fn(u32, *mut *mut c_void, *mut u32) -> Result<()>,
) -> Result<Vec<*mut c_void>> {
    let mut count = 0;
    match get(0, ptr::null_mut(), &raw mut count) {
        Err(error) if error.code() == Some(empty_status.into()) => return Ok(Vec::new()),
        other => other?,
    }
    let count = count.min(u16::MAX.into());
    let mut list = vec![ptr::null_mut(); count as usize];
    if count > 0 {
        get(count, list.as_mut_ptr(), ptr::null_mut())?;
    }
    list.retain(|handle| !handle.is_null());
    Ok(list)
}

impl Adapter {
    /// Queries `device`, and refuses one that this backend cannot use.
    ///
    /// # Safety
    ///
    /// `device` is one of `driver`'s, and outlives the adapter.
    pub(crate) unsafe fn new(driver: Driver, device: cl_device_id, id: String) -> Result<Self> {
        macro_rules! info {
            ($type:ty, $function:ident($object:expr, $name:expr)) => {{
                // SAFETY: the device is live, and so is the platform that it names.
                let value: Result<$type> = unsafe { query!(driver, $function($object, $name)) };
                value
            }};
            ($type:ty, $name:ident) => {
                info!($type, clGetDeviceInfo(device, cl::$name))
            };
        }

        let name = info!(String, CL_DEVICE_NAME)?;
        let version = info!(String, CL_DEVICE_VERSION)?;
        let (major, minor) = parse_version(&version).filter(|&v| v >= (1, 2)).ok_or_else(|| {
            Error::unsupported(format!(
                "{name} offers \"{version}\", and memhal needs OpenCL 1.2 or later"
            ))
        })?;
        if info!(u32, CL_DEVICE_AVAILABLE)? == 0 {
            return Err(Error::unsupported(format!("{name} is not available")));
        }

        let platform = info!(cl_platform_id, CL_DEVICE_PLATFORM)?;
        let platform_name = info!(String, clGetPlatformInfo(platform, CL_PLATFORM_NAME))?;
        let platform_version = info!(String, clGetPlatformInfo(platform, CL_PLATFORM_VERSION))?;
        let unified = info!(u32, CL_DEVICE_HOST_UNIFIED_MEMORY).is_ok_and(|answer| answer != 0);
        let class = if info!(u64, CL_DEVICE_TYPE)? & cl::CL_DEVICE_TYPE_CPU != 0 {
            DeviceClass::Software
        } else if unified {
            DeviceClass::Integrated
        } else {
            DeviceClass::Discrete
        };

        let mut info = DeviceInfo::new(id, name, class);
        let driver_version = info!(String, CL_DRIVER_VERSION)?;
        let driver_version = driver_version.trim_start_matches(&platform_name).trim_start();
        info.driver = format!("{platform_name} {driver_version}, OpenCL {major}.{minor}");
        info.total_memory = info!(u64, CL_DEVICE_GLOBAL_MEM_SIZE)?.try_into().ok();
        let limit = info!(u64, CL_DEVICE_MAX_MEM_ALLOC_SIZE)?;
        info.max_allocation = info.max_allocation.min(limit.try_into().unwrap_or(usize::MAX));
        let alignment_bits = info!(u32, CL_DEVICE_MEM_BASE_ADDR_ALIGN)?;
        info.alignment = (alignment_bits as usize / 8).next_power_of_two();

        let extensions = info!(String, CL_DEVICE_EXTENSIONS)?;
        let extensions: Vec<&str> = extensions.split_whitespace().collect();
        // SAFETY: the device is the caller's, and names this platform.
        let importer = unsafe { Importer::find(driver, platform, device, &extensions) };
        // SAFETY: as above.
        let external_memory = unsafe { ExternalMemory::find(driver, platform, &extensions) };
        if extensions.contains(&"cl_khr_device_uuid") {
            let uuid = info!(Vec<u8>, clGetDeviceInfo(device, cl3::ext::CL_DEVICE_UUID_KHR));
            info.uuid = uuid.ok().and_then(|uuid| uuid.try_into().ok());
        }
        let mut create_buffer_nv = None;
        if extensions.contains(&"cl_nv_create_buffer") {
            // SAFETY: the device names this platform, and the extension gives its function this type.
            create_buffer_nv = unsafe {
                let address = driver.extension(platform, c"clCreateBufferNV");
                std::mem::transmute::<Option<NonNull<c_void>>, Option<CreateBufferNv>>(address)
            };
        }

        info.capabilities = Capabilities::MAPPED
            | Capabilities::FOREIGN_MEMORY
            | Capabilities::FOREIGN_STREAMS
            | external_memory.capabilities
            | importer.as_ref().map_or(Capabilities::empty(), |importer| importer.capabilities);
        info.capabilities.set(Capabilities::SHARES_HOST_MEMORY, unified);
        // A driver without a timer, such as an early rusticl, answers with made-up times.
        let timed = info!(usize, CL_DEVICE_PROFILING_TIMER_RESOLUTION).is_ok_and(|ns| ns > 0);
        info.capabilities.set(Capabilities::TIMED_EVENTS, timed);

        // Oclgrind changes tables that all its objects share, with no lock.
        let thread_safe = !platform_version.contains("Oclgrind");
        let driver = if thread_safe { driver } else { driver.serialized() };
        Ok(Self { driver, platform, device, info, importer, external_memory, create_buffer_nv })
    }
}

/// The numbers in "OpenCL 1.2 and anything".
fn parse_version(text: &str) -> Option<(u32, u32)> {
    let (major, minor) = text.strip_prefix("OpenCL ")?.split(' ').next()?.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::parse_version;

    #[test]
    fn a_version_is_read_whatever_the_vendor_puts_behind_it() {
        assert_eq!(parse_version("OpenCL 3.0"), Some((3, 0)));
        assert_eq!(parse_version("OpenCL 2.1 v1.r20p0-01rel0.5"), Some((2, 1)));
        assert_eq!(parse_version("OpenCL C 1.2"), None);
        assert_eq!(parse_version(""), None);
    }
}
