//! The CUDA backend of memhal.
//!
//! Applications use it through `memhal`'s feature `cuda`. It needs no toolkit to build and no
//! driver to link: the driver is loaded at run time, from the usual places or from the path in
//! `MEMHAL_CUDA_LIBRARY`.
//!
//! It is a guest in the process. It shares each device's primary context, puts back the thread's
//! current context after every call, and disturbs no other thread's graph capture.
//!
//! ```
//! match hal_cuda::devices() {
//!     Ok(devices) => devices.iter().for_each(|device| println!("{}: {}", device.id, device.name)),
//!     Err(reason) => println!("no CUDA here: {reason}"),
//! }
//! ```

mod abi;
mod batch;
mod buffer;
mod choice;
mod context;
mod device;
mod driver;
mod event;
mod event_cache;
mod fill;
mod gpu;
mod info;
mod kernel;
mod mappings;
mod memcpy;
mod meminfo;
mod physical;
mod registration;
mod route;
mod stream;
mod sync;

use hal::{Allocator, DeviceInfo, Error, ErrorKind, Result};

use crate::device::CudaDevice;
use crate::driver::Driver;
use crate::info::Properties;

/// Lists the CUDA devices, without making a context on any.
///
/// # Errors
///
/// [`ErrorKind::Unavailable`], with the reason, if the driver is missing, too old or a stub, or if
/// it finds no device.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let driver = Driver::get()?;
    (0..driver.device_count()?)
        .map(|ordinal| Ok(Properties::query(driver, ordinal)?.info))
        .collect()
}

/// Opens the device `cuda:ordinal`, in its primary context.
///
/// The driver may wait for running kernels while it loads the copy kernel. That happens here, so
/// that no later copy has to.
///
/// # Errors
///
/// [`ErrorKind::Unavailable`] as for [`devices`], and if there is no such device.
pub fn open(ordinal: usize) -> Result<Box<dyn Allocator>> {
    let driver = Driver::get()?;
    let count = driver.device_count()?;
    match i32::try_from(ordinal) {
        Ok(ordinal) if ordinal < count => Ok(Box::new(CudaDevice::open(driver, ordinal)?)),
        _ => Err(Error::new(
            ErrorKind::Unavailable,
            format!("there is no cuda:{ordinal}: the last CUDA device is cuda:{}", count - 1),
        )),
    }
}
