//! Loading `libnativewindow.so`.

use std::error::Error as _;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use hal::{Error, ErrorKind, Result};

use crate::abi::{Description, LockedPlanes};

const NAME: &str = "libnativewindow.so";

/// It takes the buffer, the usage, a fence to wait for, a rectangle, and the place for its answer.
type Lock<T> = unsafe extern "C" fn(*mut c_void, u64, i32, *const c_void, *mut T) -> c_int;

/// The `AHardwareBuffer_*` functions.
pub(crate) struct Library {
    pub(crate) allocate: unsafe extern "C" fn(*const Description, *mut *mut c_void) -> c_int,
    pub(crate) acquire: unsafe extern "C" fn(*mut c_void),
    pub(crate) release: unsafe extern "C" fn(*mut c_void),
    pub(crate) describe: unsafe extern "C" fn(*const c_void, *mut Description),
    pub(crate) lock: Lock<*mut c_void>,
    /// From Android 10.
    pub(crate) lock_planes: Option<Lock<LockedPlanes>>,
    pub(crate) unlock: unsafe extern "C" fn(*mut c_void, *mut i32) -> c_int,
    _library: libloading::Library,
}

impl Library {
    pub(crate) fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Library>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| {
            Self::load().map_err(|error| {
                let reason = error.source().unwrap_or(&error);
                Error::new(
                    ErrorKind::Unavailable,
                    format!("hardware buffers need {NAME} of Android 8 or later: {reason}"),
                )
            })
        });
        loaded.as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: a library of this name is Android's, where the functions have these types. It is kept with them.
        unsafe {
            let library = libloading::Library::new(NAME)?;
            Ok(Self {
                allocate: *library.get(c"AHardwareBuffer_allocate")?,
                acquire: *library.get(c"AHardwareBuffer_acquire")?,
                release: *library.get(c"AHardwareBuffer_release")?,
                describe: *library.get(c"AHardwareBuffer_describe")?,
                lock: *library.get(c"AHardwareBuffer_lock")?,
                lock_planes: library.get(c"AHardwareBuffer_lockPlanes").ok().map(|it| *it),
                unlock: *library.get(c"AHardwareBuffer_unlock")?,
                _library: library,
            })
        }
    }
}

/// The functions answer with zero, or with a negative error number.
pub(crate) fn check(call: &'static str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let cause = std::io::Error::from_raw_os_error(status.saturating_abs());
    let kind = match cause.kind() {
        std::io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
        _ => ErrorKind::Driver,
    };
    Err(Error::new(kind, cause.to_string()).with_call(call, status))
}
