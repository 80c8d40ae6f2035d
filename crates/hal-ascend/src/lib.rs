//! The Huawei Ascend backend of `memhal`, over AscendCL (ACL).
//!
//! Applications enable `memhal`'s `ascend` feature and open `ascend:0`; they need nothing from
//! this crate. It has run on a simulated driver, and on the vendor's runtime over a stand-in for
//! the driver, but not on Ascend hardware.
//!
//! CANN is loaded on first use, from the path in `MEMHAL_ASCEND_LIBRARY` or else from where it is
//! usually installed.
//!
//! ```
//! match hal_ascend::devices() {
//!     Ok(devices) => devices.iter().for_each(|device| println!("{}", device.name)),
//!     Err(reason) => println!("no Ascend device: {reason}"),
//! }
//! ```

mod buffer;
mod callbacks;
mod chip;
mod context;
mod device;
mod driver;
mod event;
mod fill;
mod memcpy;
mod registration;
mod reserved;
mod route;

use std::ffi::CString;
use std::path::Path;

use hal::{Allocator, DeviceInfo, Error, ErrorKind, Result};

use crate::chip::Chip;
use crate::device::Device;
use crate::driver::Driver;

/// Lists the Ascend devices. It sets no device, and so cannot tell how much memory each has, nor
/// whether the driver will register host memory or has virtual memory. It initialises ACL only if that release insists.
///
/// # Errors
///
/// [`ErrorKind::Unavailable`] says why there is none: no library, a link stub, a missing symbol or
/// no device.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let driver = Driver::get()?;
    let count = driver.device_count()?;
    let chip = Chip::detect(driver)?;
    Ok((0..count).map(|ordinal| chip.describe(ordinal)).collect())
}

/// Opens a device in its default context, which other libraries share, after initialising ACL if
/// nobody has. The device stays set until the process ends.
///
/// # Errors
///
/// Those of [`devices`], and [`ErrorKind::Unavailable`] if there is no such device.
pub fn open(ordinal: usize) -> Result<Box<dyn Allocator>> {
    let driver = Driver::get()?;
    let count = driver.device_count()?;
    match i32::try_from(ordinal) {
        Ok(ordinal) if ordinal < count => Ok(Box::new(Device::open(driver, ordinal)?)),
        _ => Err(Error::new(
            ErrorKind::Unavailable,
            format!("there is no ascend:{ordinal}: the last device is ascend:{}", count - 1),
        )),
    }
}

/// Initialises ACL with the configuration in a JSON file, as `aclInit` does.
///
/// # Errors
///
/// [`ErrorKind::InvalidArgument`] if ACL is initialised already or cannot read the file, and
/// [`ErrorKind::Unavailable`] if there is no usable library.
pub fn init_with_config(path: &Path) -> Result<()> {
    let initialise = || {
        // ACL would take an empty path for no configuration at all.
        let config = CString::new(path.as_os_str().as_encoded_bytes()).unwrap_or_default();
        if config.is_empty() {
            return Err(Error::invalid("the path is empty, or has a nul byte in it"));
        }
        Driver::get()?.initialise_with(&config)
    };
    initialise().map_err(|error| error.context(format_args!("cannot initialise ACL with {path:?}")))
}
