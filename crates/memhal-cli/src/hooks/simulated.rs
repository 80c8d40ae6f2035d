//! The hook that only a simulated driver has. On real hardware, failed work costs the device.

use std::ffi::c_void;

use libloading::Library;
use memhal::{Error, ErrorKind, Launch, Result};

/// Queues work that fails, if `library` is a simulated driver.
pub(super) fn fail(library: &Library, launch: &Launch<'_>) -> Result<()> {
    const NAME: &str = "memhal_sim_queue_failure";
    // SAFETY: that is its prototype, and the launch's stream is one of this driver's.
    let code = unsafe {
        let function = library.get::<unsafe extern "C" fn(*mut c_void) -> i32>(NAME);
        function.map_err(|_| not_simulated())?(launch.raw_stream())
    };
    match code {
        0 => Ok(()),
        code => Err(Error::new(ErrorKind::Driver, "the driver refused").with_call(NAME, code)),
    }
}

pub(super) fn not_simulated() -> Error {
    Error::unsupported("only a simulated driver has a hook to make work fail")
}
