//! The callbacks through which ACL tells of a failed task, and of a reset device.
//!
//! No call on an event reports failed work. A stream's synchronise does, but it waits for later work
//! too, and takes the error away from the stream's owner. Stop-on-failure mode would change the
//! context for every library in it. That leaves the failure callback. ACL calls it on a thread of
//! its own or inside a wait, and it marks the device as lost, which every wait checks afterwards.
//!
//! The callbacks are registered under a name of their own. `aclrtSetExceptionInfoCallback` has one
//! slot for the whole process, so it would displace the application's callback, or be displaced.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Mutex;

use hal::Result;

use crate::context::Context;
use crate::driver::sys::*;
use crate::driver::{Driver, lock, status};

/// The contexts that hear from the callbacks. It is never held during a call into ACL.
static LISTENERS: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());

/// Registers the callbacks. Doing so again after an error is harmless.
pub(crate) fn register(driver: &Driver) -> Result<()> {
    let on_failure: aclrtExceptionInfoCallback = on_task_failure;
    // The address keeps two copies of this crate in one process apart.
    let name = CString::new(format!("memhal-{on_failure:p}")).unwrap_or_default();
    // SAFETY: ACL copies the name, and the callbacks may run on any thread at any time.
    unsafe {
        if driver.aclrtExceptionInfoCallbackRegister.is_some() {
            driver.aclrtExceptionInfoCallbackRegister(on_failure)?;
        } else {
            // The runtime's own call, on which both of ACL's are built.
            driver.rtRegTaskFailCallbackByModule(name.as_ptr(), on_failure)?;
        }
        if driver.aclrtRegDeviceStateCallback.is_some() {
            driver.aclrtRegDeviceStateCallback(name.as_ptr(), on_device_state, ptr::null_mut())?;
        }
    }
    Ok(())
}

pub(crate) fn add_listener(context: &'static Context) {
    lock(&LISTENERS).push(context);
}

unsafe extern "C" fn on_task_failure(info: *mut aclrtExceptionInfo) {
    let listeners = lock(&LISTENERS).clone();
    for context in listeners {
        // SAFETY: the getters only read `info`, which lasts until this callback returns.
        let read = |getter: unsafe extern "C" fn(*const aclrtExceptionInfo) -> u32| unsafe {
            getter(info).cast_signed()
        };
        let code = context.driver.aclrtGetErrorCodeFromExceptionInfo.map(read);
        // This one is a warning that the device is short of memory. No task has failed.
        if code == Some(ACL_ERROR_RT_DEVICE_OOM) {
            return;
        }
        let device = context.driver.aclrtGetDeviceIdFromExceptionInfo.map(read);
        let is_elsewhere = device.is_some_and(|device| device != context.ordinal);
        if !(is_elsewhere && context.chip.names_the_failed_device()) {
            context.mark_lost(status::failed_task(code));
        }
    }
}

unsafe extern "C" fn on_device_state(device: i32, state: aclrtDeviceState, _: *mut c_void) {
    if state == ACL_RT_DEVICE_STATE_RESET_PRE {
        let listeners = lock(&LISTENERS);
        listeners.iter().filter(|context| context.ordinal == device).for_each(|it| it.mark_reset());
    }
}
