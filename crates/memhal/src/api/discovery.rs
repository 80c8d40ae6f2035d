//! Finding devices, and opening them by name.

use std::collections::BTreeMap;
use std::env::VarError;
use std::sync::{Arc, LazyLock, Weak};

#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Allocator, DeviceClass, DeviceInfo, Error, ErrorKind, Result};

use super::Device;
use crate::driver::{FreeQueue, RawDevice};
use crate::pool::{Pool, Settings};
use crate::sys::sync::Mutex;
use crate::sys::{fork, rank};

const HOST: &str = "host";
const OVERRIDE: &str = "MEMHAL_DEVICE";

struct Driver {
    devices: fn() -> Result<Vec<DeviceInfo>>,
    open: fn(usize) -> Result<Box<dyn Allocator>>,
}

/// A backend's name, which is also its feature, and its driver if that feature is on.
macro_rules! optional {
    ($feature:literal, $backend:ident) => {{
        #[cfg(feature = $feature)]
        let driver = Some(Driver { devices: $backend::devices, open: $backend::open });
        #[cfg(not(feature = $feature))]
        let driver = None;
        ($feature, driver)
    }};
}

/// In order of preference among devices of one class.
static DRIVERS: [(&str, Option<Driver>); 4] = [
    optional!("cuda", hal_cuda),
    optional!("ascend", hal_ascend),
    optional!("opencl", hal_opencl),
    (HOST, Some(Driver { devices: || Ok(vec![hal_host::info()]), open: |_| Ok(hal_host::open()) })),
];

/// A backend and an ordinal.
type Name = (&'static str, usize);

/// A device that has been opened by name.
#[derive(Clone)]
struct Opened {
    /// It is gone once nothing uses the device.
    pool: Weak<Pool>,
    /// Every opening shares it, so that a trim covers what earlier ones have left to be freed.
    frees: Arc<FreeQueue>,
    settings: Arc<Settings>,
}

static OPENED: LazyLock<Mutex<BTreeMap<Name, Opened>, { rank::DEVICE_TABLE }>> =
    LazyLock::new(Mutex::default);

/// A backend, and what it found on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackendInfo {
    /// `cuda`, `ascend`, `opencl` or `host`.
    pub name: &'static str,
    /// Its devices, or why it has none.
    pub devices: Result<Vec<DeviceInfo>>,
}

/// Lists every backend with its devices, or with the reason that it is unavailable.
///
/// It loads the drivers, but opens no device.
///
/// ```
/// for backend in memhal::backends() {
///     match backend.devices {
///         Ok(devices) => devices.iter().for_each(|info| println!("{}: {}", info.id, info.name)),
///         Err(reason) => println!("{}: {reason}", backend.name),
///     }
/// }
/// ```
#[doc(alias = "cudaGetDeviceCount", alias = "clGetDeviceIDs")]
pub fn backends() -> Vec<BackendInfo> {
    let list = |name| driver(name).and_then(|(_, driver)| (driver.devices)());
    DRIVERS.iter().map(|&(name, _)| BackendInfo { name, devices: list(name) }).collect()
}

fn driver(backend: &str) -> Result<(&'static str, &'static Driver)> {
    fork::check()?;
    fork::watch();
    match DRIVERS.iter().find(|(name, _)| *name == backend) {
        Some((name, Some(driver))) => Ok((name, driver)),
        Some((name, None)) => Err(Error::new(
            ErrorKind::Unavailable,
            format!("memhal was built without its `{name}` feature"),
        )),
        None => Err(unknown_name()),
    }
}

fn unknown_name() -> Error {
    Error::invalid("unknown device name; use host, cuda:N, opencl:N or ascend:N")
}

impl Device {
    /// Opens the device that `MEMHAL_DEVICE` names, or else the best one that opens.
    ///
    /// That is a discrete accelerator, then an integrated one, then the host.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open), where `MEMHAL_DEVICE` is set.
    pub fn best() -> Result<Self> {
        match std::env::var(OVERRIDE) {
            Ok(name) if !name.trim().is_empty() => {
                return Self::open(&name).map_err(|error| error.context(OVERRIDE));
            }
            Err(VarError::NotUnicode(_)) => return Err(unknown_name().context(OVERRIDE)),
            _ => {}
        }
        let found: Vec<_> =
            backends().into_iter().filter_map(|backend| backend.devices.ok()).flatten().collect();
        let of_class = |class| found.iter().filter(move |info| info.class == class);
        for info in of_class(DeviceClass::Discrete).chain(of_class(DeviceClass::Integrated)) {
            match Self::open(&info.id) {
                Ok(device) => return Ok(device),
                Err(error) => tracing::warn!(%error, "passing over a device"),
            }
        }
        Self::open(HOST)
    }

    /// Opens `host`, `cuda:N`, `opencl:N` or `ascend:N`. A backend's name alone means its first device.
    ///
    /// ```
    /// use memhal::{Device, ErrorKind};
    ///
    /// let device = match Device::open("cuda:1") {
    ///     Err(error) if error.kind() == ErrorKind::Unavailable => Device::open("host")?,
    ///     opened => opened?,
    /// };
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for an unknown name, and as for [`from_backend`](Self::from_backend).
    /// [`Unavailable`] if the backend's feature is off, its driver is missing, or it has no such device.
    #[doc(alias = "cudaSetDevice", alias = "aclrtSetDevice", alias = "clCreateContext")]
    pub fn open(name: &str) -> Result<Self> {
        open(&name.trim().to_ascii_lowercase())
            .map_err(|error| error.context(format_args!("cannot open {name:?}")))
    }

    /// Opens the first device that imports the memory of the hardware with this UUID.
    #[cfg(any(target_os = "linux", target_os = "android"))]
    pub(crate) fn importing_from(uuid: [u8; 16]) -> Result<Option<Self>> {
        // One backend at a time, since loading a driver is slow.
        let lists = DRIVERS.iter().map(|&(name, _)| (driver(name)?.1.devices)());
        let imports = |info: &DeviceInfo| {
            info.uuid == Some(uuid) && info.has(hal::Capabilities::IMPORT_MEMORY)
        };
        lists.flatten().flatten().find(imports).map(|info| Self::open(&info.id)).transpose()
    }

    pub(crate) fn host() -> Result<Self> {
        open(HOST)
    }
}

fn open(name: &str) -> Result<Device> {
    let (backend, ordinal) = name.split_once(':').unwrap_or((name, "0"));
    let ordinal = ordinal.parse().ok().filter(|&ordinal| backend != HOST || ordinal == 0);
    let ordinal = ordinal.ok_or_else(unknown_name)?;
    let (backend, driver) = driver(backend)?;
    let key = (backend, ordinal);
    if let Some(pool) = OPENED.lock().get(&key).and_then(|opened| opened.pool.upgrade()) {
        return Ok(Device(pool));
    }
    // Opening can take seconds, so it is done with no lock. The loser of a race drops its device.
    let allocator = (driver.open)(ordinal)?;
    let frees = FreeQueue::new(&allocator.info().id);
    let first = Opened { pool: Weak::new(), frees, settings: Settings::from_environment()? };
    let Opened { frees, settings, .. } = OPENED.lock().entry(key).or_insert(first).clone();
    let device = RawDevice::new(allocator, Some(Arc::clone(&frees)))?;
    // The pool is made under the lock, so that no other opening changes the settings unseen by it.
    let mut table = OPENED.lock();
    if let Some(winner) = table.get(&key).and_then(|opened| opened.pool.upgrade()) {
        return Ok(Device(winner));
    }
    let pool = Pool::new(Arc::clone(&device), Arc::clone(&settings))?;
    table.insert(key, Opened { pool: Arc::downgrade(&pool), frees, settings });
    Ok(Device(pool))
}
