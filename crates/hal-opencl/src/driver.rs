//! Calling a driver, and turning its status codes into errors.

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};

use hal::{Error, ErrorKind, Result};
use opencl3::error_codes as code;
use opencl3::types::{cl_int, cl_platform_id};

use crate::library::{self, Functions};

/// NVIDIA's code for a kernel that touched memory it does not own.
const ILLEGAL_ACCESS_NV: cl_int = -9999;

/// One loaded OpenCL library.
#[derive(Clone, Copy)]
pub(crate) struct Driver {
    pub(crate) functions: &'static Functions,
    pub(crate) library: &'static OsStr,
    is_thread_safe: bool,
}

/// Calls a function that returns a status.
macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $driver.call(stringify!($function), |functions| Some(functions.$function?($($argument),*)))
    };
}

/// Calls a function that returns a pointer, and whose last parameter receives its status.
macro_rules! create {
    ($driver:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $driver.create(stringify!($function), |functions, status| {
            Some(functions.$function?($($argument,)* status))
        })
    };
}

/// Calls a `clGet…Info` function, and returns any [`InfoValue`].
macro_rules! query {
    ($driver:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::InfoValue::query(|size, value, needed| {
            $crate::driver::call!($driver, $function($($argument,)* size, value, needed))
        })
    };
}

pub(crate) use {call, create, query};

impl Driver {
    /// Loads the library, or returns the dynamic linker's message.
    pub(crate) fn load(name: &OsStr) -> Result<Self, String> {
        let functions = library::load(name)?;
        Ok(Self { functions, library: Box::leak(name.into()), is_thread_safe: true })
    }

    /// The same library, for a platform that only one thread may call at a time.
    pub(crate) fn serialized(self) -> Self {
        Self { is_thread_safe: false, ..self }
    }

    /// Takes the [`DriverLock`] if the platform is not thread-safe.
    pub(crate) fn lock_if_needed(self) -> Option<DriverLock> {
        if self.is_thread_safe { None } else { DriverLock::acquire() }
    }

    /// Looks up a function of one of `platform`'s extensions.
    ///
    /// # Safety
    ///
    /// `platform` is one of this library's.
    pub(crate) unsafe fn extension(
        self,
        platform: cl_platform_id,
        name: &CStr,
    ) -> Option<NonNull<c_void>> {
        let _driver_lock = self.lock_if_needed();
        let look_up = self.functions.clGetExtensionFunctionAddressForPlatform?;
        // SAFETY: the platform is this library's, and the name is a C string.
        NonNull::new(unsafe { look_up(platform, name.as_ptr()) })
    }

    /// The body of [`call!`].
    ///
    /// # Safety
    ///
    /// `function` keeps the terms of the OpenCL call that it makes.
    pub(crate) unsafe fn call(
        self,
        name: &'static str,
        function: impl FnOnce(&Functions) -> Option<cl_int>,
    ) -> Result<()> {
        let _driver_lock = self.lock_if_needed();
        check(name, function(self.functions))
    }

    /// The body of [`create!`]. A null pointer is an error, whatever status comes with it.
    ///
    /// # Safety
    ///
    /// As for [`Self::call`].
    pub(crate) unsafe fn create(
        self,
        name: &'static str,
        function: impl FnOnce(&Functions, *mut cl_int) -> Option<*mut c_void>,
    ) -> Result<NonNull<c_void>> {
        let _driver_lock = self.lock_if_needed();
        let mut status = code::CL_SUCCESS;
        let created = function(self.functions, &raw mut status);
        check(name, created.map(|_| status))?;
        created.and_then(NonNull::new).ok_or_else(|| null_handle_error(name))
    }
}

thread_local! {
    static HOLDS_DRIVER_LOCK: Cell<bool> = const { Cell::new(false) };
}

/// A re-entrant lock that keeps other threads out of platforms that are not thread-safe. It is taken
/// before any other lock of this crate.
pub(crate) struct DriverLock {
    _guard: MutexGuard<'static, ()>,
}

impl DriverLock {
    /// Returns `None` if this thread holds the lock already.
    pub(crate) fn acquire() -> Option<Self> {
        static MUTEX: Mutex<()> = Mutex::new(());
        if HOLDS_DRIVER_LOCK.replace(true) {
            return None;
        }
        Some(Self { _guard: lock(&MUTEX) })
    }
}

impl Drop for DriverLock {
    fn drop(&mut self) {
        HOLDS_DRIVER_LOCK.set(false);
    }
}

/// Locks `mutex`. No update in this crate can be left half done, so poison means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn check(call: &'static str, status: Option<cl_int>) -> Result<()> {
    match status {
        Some(code::CL_SUCCESS) => Ok(()),
        Some(status) => Err(error(call, status)),
        None => Err(Error::new(ErrorKind::Unavailable, format!("the library has no {call}"))),
    }
}

/// The error for a status that `call` returned, or that its command ended with.
pub(crate) fn error(call: &'static str, status: cl_int) -> Error {
    let (kind, meaning) = match status {
        code::CL_MEM_OBJECT_ALLOCATION_FAILURE
        | code::CL_OUT_OF_RESOURCES
        | code::CL_OUT_OF_HOST_MEMORY => (ErrorKind::OutOfMemory, "the driver is out of memory"),
        code::CL_INVALID_BUFFER_SIZE => (ErrorKind::TooLarge, "the driver refuses this size"),
        // Every queue here is valid, and NVIDIA's driver calls them invalid after a kernel faults.
        code::CL_DEVICE_NOT_AVAILABLE | code::CL_INVALID_COMMAND_QUEUE | ILLEGAL_ACCESS_NV => {
            (ErrorKind::DeviceLost, "the device no longer runs work")
        }
        _ => (ErrorKind::Driver, "the driver reports an error"),
    };
    Error::new(kind, format!("{meaning}: {}", code::error_text(status))).with_call(call, status)
}

/// The error for a call that claimed success and gave no handle.
pub(crate) fn null_handle_error(call: &'static str) -> Error {
    Error::new(ErrorKind::Driver, "the driver gave a null handle and no error").with_call(call, 0)
}

/// A `clGet…Info` call, given its last three arguments: the capacity of the output, the output, and
/// where to store the size that is needed.
pub(crate) trait InfoCall: FnMut(usize, *mut c_void, *mut usize) -> Result<()> {}

impl<F: FnMut(usize, *mut c_void, *mut usize) -> Result<()>> InfoCall for F {}

/// A type that a `clGet…Info` call can return.
pub(crate) trait InfoValue: Sized {
    /// Calls `get`, always with an output of the capacity that it is told.
    fn query(get: impl InfoCall) -> Result<Self>;
}

macro_rules! scalar_values {
    ($($scalar:ty = $zero:expr),*) => {$(
        impl InfoValue for $scalar {
            fn query(mut get: impl InfoCall) -> Result<Self> {
                let mut value: Self = $zero;
                get(size_of::<Self>(), (&raw mut value).cast(), ptr::null_mut())?;
                Ok(value)
            }
        }

        impl InfoValue for Vec<$scalar> {
            fn query(mut get: impl InfoCall) -> Result<Self> {
                let mut size = 0;
                get(0, ptr::null_mut(), &raw mut size)?;
                let mut values: Self = vec![$zero; size.min(LONGEST_VALUE) / size_of::<$scalar>()];
                get(size_of_val(&*values), values.as_mut_ptr().cast(), ptr::null_mut())?;
                Ok(values)
            }
        }
    )*};
}

/// A cap on the size that a driver asks for. No real value is longer.
const LONGEST_VALUE: usize = 1 << 20;

scalar_values!(u8 = 0, i32 = 0, u32 = 0, u64 = 0, usize = 0, *mut c_void = ptr::null_mut());

impl InfoValue for String {
    fn query(get: impl InfoCall) -> Result<Self> {
        Ok(text(&Vec::<u8>::query(get)?))
    }
}

/// The text in `bytes` up to the first nul.
pub(crate) fn text(bytes: &[u8]) -> String {
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim().to_owned()
}
