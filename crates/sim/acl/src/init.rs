//! Initialising and finalising, and the library's version.

use std::ffi::{CStr, c_char};

use sim_core::{Refusal, Result, export, put, require};

use crate::SIMULATOR;
use crate::abi::*;

#[derive(Default)]
pub(crate) struct State {
    /// Whether `aclInit` has ever succeeded. The runtime's calls go on working after `aclFinalize`.
    pub(crate) has_started: bool,
    /// The device that the configuration names for threads with no context.
    pub(crate) default_device: Option<usize>,
    /// Every `aclInit` adds one, a repeated one too.
    references: u64,
}

/// Reads the one setting that is simulated, as in `{"defaultDevice": {"default_device": "0"}}`.
fn default_device(config: &CStr) -> Result<Option<usize>> {
    let text = std::fs::read_to_string(&*config.to_string_lossy())
        .map_err(|error| Refusal::answer(ACL_ERROR_INVALID_FILE, error.to_string()))?;
    let mut strings = text.split('"').skip_while(|&string| string != "default_device");
    Ok(strings.nth(2).and_then(|id| id.parse().ok()))
}

export! {
    // A repeated call does not read its file.
    Plain fn aclInit(acl, config: *const c_char) {
        let init = &mut acl.vendor.init;
        if init.references > 0 {
            init.references += 1;
            return Err(Refusal::answer(ACL_ERROR_REPEAT_INITIALIZE, "ACL is initialised already"));
        }
        if !config.is_null() {
            init.default_device = default_device(CStr::from_ptr(config))?;
        }
        init.has_started = true;
        init.references = 1;
        Ok(())
    }

    Plain fn aclFinalize(acl) {
        acl.vendor.init.references = 0;
        Ok(())
    }

    Plain fn aclFinalizeReference(acl, left: *mut u64) {
        require!(acl.vendor.init.references > 0, "ACL is finalised already");
        acl.vendor.init.references -= 1;
        if left.is_null() { Ok(()) } else { put(left, acl.vendor.init.references) }
    }

    Plain fn aclrtGetVersion(acl, major: *mut i32, minor: *mut i32, patch: *mut i32) {
        put(major, 1).and(put(minor, acl.vendor.profile.version)).and(put(patch, 0))
    }

    Plain fn aclsysGetVersionNum(acl, package: *mut c_char, version: *mut i32) {
        require!(CStr::from_ptr(package) == c"runtime", "only the runtime's version is simulated");
        put(version, acl.vendor.profile.release)
    }
}
