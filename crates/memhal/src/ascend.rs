//! Configuring AscendCL (ACL), the runtime of Huawei's Ascend devices.

use std::path::Path;

use hal::Result;

use crate::sys::fork;

/// Initialises ACL with the configuration in a JSON file, as `aclInit` does.
///
/// ACL reads a configuration only the first time that it is initialised in a process, so call this
/// before any library opens an Ascend device. Without it, the first [`Device::open`] of one
/// initialises ACL with the defaults.
///
/// ```no_run
/// memhal::ascend::init_with_config("acl.json")?;
/// let device = memhal::Device::open("ascend:0")?;
/// # Ok::<(), memhal::Error>(())
/// ```
///
/// # Errors
///
/// [`InvalidArgument`] if ACL is initialised already or cannot read the file, and [`Unavailable`]
/// if CANN is not installed.
///
/// [`Device::open`]: crate::Device::open
/// [`InvalidArgument`]: crate::ErrorKind::InvalidArgument
/// [`Unavailable`]: crate::ErrorKind::Unavailable
#[doc(alias = "aclInit")]
pub fn init_with_config(path: impl AsRef<Path>) -> Result<()> {
    fork::check()?;
    hal_ascend::init_with_config(path.as_ref())
}
