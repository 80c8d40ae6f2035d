//! Loading and initialising ACL.

mod search;
pub(crate) mod status;
pub(crate) mod sys;

use std::ffi::{CStr, c_void};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use hal::{Error, ErrorKind, Result};
use libloading::Library;

use self::sys::{
    ACL_ERROR_COMPILING_STUB_MODE, ACL_ERROR_REPEAT_INITIALIZE, ACL_ERROR_UNINITIALIZE, Api,
};

const NO_DEVICE: &str =
    "CANN sees no Ascend device; check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES";

/// ACL, loaded. It is never finalised, since that would end it for every library in the process.
pub(crate) struct Driver {
    api: Api,
    is_initialised: AtomicBool,
}

impl Driver {
    /// The process's one driver. Threads may race to load it.
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        match DRIVER.get() {
            Some(driver) => Ok(driver),
            None => search::find(Self::load).map(|driver| DRIVER.get_or_init(|| driver)),
        }
    }

    fn load(path: PathBuf, library: Library) -> Result<Self> {
        // CANN starts threads and registers exit handlers, so its code must stay mapped.
        let library = ManuallyDrop::new(library);
        let path = path.display();
        let lacks = |symbol| {
            unavailable(format!("{path} lacks the symbol {symbol}; install a newer CANN runtime"))
        };
        // SAFETY: it was found under ACL's name, and is never unloaded.
        let api = unsafe { Api::resolve(&library) }.map_err(lacks)?;
        if api.aclrtQueryEventStatus.is_none() && api.aclrtQueryEvent.is_none() {
            return Err(lacks("aclrtQueryEventStatus"));
        }
        if api.aclrtExceptionInfoCallbackRegister.is_none()
            && api.rtRegTaskFailCallbackByModule.is_none()
        {
            return Err(lacks("aclrtExceptionInfoCallbackRegister"));
        }
        // A link stub has every symbol, so only a call gives it away.
        // SAFETY: it writes one integer.
        if let Err(error) = unsafe { api.aclrtGetDeviceCount(&mut 0) }
            && status::is(&error, ACL_ERROR_COMPILING_STUB_MODE)
        {
            return Err(error.context(format_args!("cannot use {path}")));
        }
        tracing::debug!(%path, "loaded ACL");
        Ok(Self { api, is_initialised: false.into() })
    }

    /// Initialises ACL with its default configuration, unless somebody has initialised it.
    pub(crate) fn initialise(&self) -> Result<()> {
        if self.is_initialised.load(Ordering::Acquire) {
            return Ok(());
        }
        match self.call_init(None) {
            Err(error) if !status::is(&error, ACL_ERROR_REPEAT_INITIALIZE) => {
                Err(as_unavailable(error).context("cannot initialise ACL"))
            }
            _ => Ok(()),
        }
    }

    /// Initialises ACL with a configuration file, which only the first call in a process reads.
    pub(crate) fn initialise_with(&self, config: &CStr) -> Result<()> {
        self.call_init(Some(config)).map_err(|error| {
            if status::is(&error, ACL_ERROR_REPEAT_INITIALIZE) {
                return Error::invalid(
                    "ACL is initialised already, and would ignore the file; do this before any \
                     library opens an Ascend device",
                );
            }
            error
        })
    }

    fn call_init(&self, config: Option<&CStr>) -> Result<()> {
        // SAFETY: it only reads the path. Null asks for the default configuration.
        let outcome = unsafe { self.aclInit(config.map_or(ptr::null(), CStr::as_ptr)) };
        match &outcome {
            Ok(()) => {}
            // ACL counts a repeated call too. Left like that, the count would keep the library
            // that came first from ever finalising ACL.
            Err(error) if status::is(error, ACL_ERROR_REPEAT_INITIALIZE) => {
                // SAFETY: it gives back only the reference taken just now, and may be given null.
                _ = unsafe { self.aclFinalizeReference(ptr::null_mut()) };
            }
            Err(_) => return outcome,
        }
        self.is_initialised.store(true, Ordering::Release);
        outcome
    }

    /// How many devices there are: at least one.
    pub(crate) fn device_count(&self) -> Result<i32> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        self.query(|| unsafe { self.aclrtGetDeviceCount(&mut count) })
            .map_err(|error| error.context("cannot count the Ascend devices"))?;
        i32::try_from(count).ok().filter(|&count| count > 0).ok_or_else(|| unavailable(NO_DEVICE))
    }

    /// Asks about the machine, and initialises ACL for that only if it insists. Whoever initialises
    /// it first chooses its configuration, and a library that only lists devices should not.
    pub(crate) fn query(&self, mut call: impl FnMut() -> Result<()>) -> Result<()> {
        let outcome = match call() {
            Err(error) if status::is(&error, ACL_ERROR_UNINITIALIZE) => {
                self.initialise().and_then(|()| call())
            }
            outcome => outcome,
        };
        outcome.map_err(as_unavailable)
    }

    /// CANN's own major and minor version. It tells from 9.0 on, once `set_env.sh` has been sourced.
    pub(crate) fn cann_version(&self) -> Option<(i32, i32)> {
        let (mut package, mut number) = (*b"runtime\0", 0);
        // SAFETY: the name is a C string; it writes one integer.
        unsafe { self.aclsysGetVersionNum(package.as_mut_ptr().cast(), &mut number) }.ok()?;
        Some((number / 10_000_000, number / 100_000 % 100))
    }

    /// The version of the API, which is not CANN's own, if the library tells.
    pub(crate) fn version(&self) -> Option<(i32, i32)> {
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: it writes three integers.
        unsafe { self.aclrtGetVersion(&mut major, &mut minor, &mut patch) }.ok()?;
        Some((major, minor))
    }
}

impl Deref for Driver {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

/// A context, stream, event or address that ACL gave out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Handle(pub(crate) *mut c_void);

// SAFETY: ACL's handles and addresses are valid on every thread of the process.
unsafe impl Send for Handle {}
// SAFETY: as above, and ACL's calls do their own locking.
unsafe impl Sync for Handle {}

impl Handle {
    /// What `create` writes through the pointer that it is given.
    pub(crate) fn new(create: impl FnOnce(*mut *mut c_void) -> Result<()>) -> Result<Self> {
        let mut handle = ptr::null_mut();
        create(&mut handle)?;
        if handle.is_null() {
            return Err(Error::new(ErrorKind::Driver, "ACL reported success but returned null"));
        }
        Ok(Self(handle))
    }
}

/// Nothing that this crate guards is left half changed by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whatever goes wrong during discovery, the backend cannot be used.
fn as_unavailable(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Unavailable => error,
        _ => unavailable(error.to_string()),
    }
}

fn unavailable(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, reason.into())
}
