//! A simulated AscendCL runtime, for tests. See `sim-core` for how it behaves and is started.
//!
//! It follows the source of the vendor's runtime, and where releases differ takes the strictest.
//! What the documents forbid is a violation here even if the real runtime lets it pass.

#![cfg(target_os = "linux")]

mod abi;
mod context;
mod copy;
mod failure;
mod init;
mod memory;
mod profile;
mod reserved;
mod stream;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use sim_core::launch::{ACL, Driver};
use sim_core::{Code, Point, Refusal, Result, Vendor, require};

use crate::abi::*;
use crate::profile::{Profile, Quirk};

sim_core::simulator!(Acl);

type Session = sim_core::Session<Acl>;

const DEVICE_MEMORY: usize = 512 << 20;

/// What a graph capture in global mode bars on every thread that has not relaxed its own mode.
const BARRED_BY_CAPTURE: &[&str] = &["aclrtMemcpy", "aclrtMemcpy2d", "aclrtMemset"];

/// What works before `aclInit`, from CANN 8.5 on.
const NEEDS_NO_INIT: &[&str] = &[
    "aclrtGetCurrentContext",
    "aclrtGetDeviceCount",
    "aclrtGetRunMode",
    "aclrtGetVersion",
    "aclsysGetVersionNum",
];

thread_local! {
    /// A C string. It has no destructor, so that it outlives the caller's thread-local values.
    static RECENT_ERROR: Cell<[u8; 256]> = const { Cell::new([0; 256]) };
}

struct Acl {
    profile: Profile,
    quirk: Option<Quirk>,
    init: init::State,
    failures: failure::State,
    /// Who is told of a device being set or reset, with its argument.
    state_callbacks: Vec<(aclrtDeviceStateCallback, usize)>,
    /// The handle of each device's default context, which it keeps across a reset.
    default_handles: BTreeMap<usize, aclrtContext>,
    was_reset_by_force: bool,
    /// The bytes that fills of device memory have sent over the bus.
    filled_bytes: u64,
    host_functions: u64,
    contexts: BTreeMap<usize, context::Context>,
    /// The directions in which peer access is enabled.
    peers: BTreeSet<(usize, usize)>,
    /// For each event that holds one of a device's places, that device.
    event_places: BTreeMap<usize, usize>,
    /// Events that were destroyed while pending, and hold their place until they are reached.
    lingering: Vec<(usize, Point)>,
    /// In an early release, each awaited event and the point just after the wait for it.
    waits: Vec<(aclrtEvent, Point)>,
    /// The streams that are being captured in global mode.
    global_captures: BTreeSet<aclrtStream>,
    /// What was still held when its context was destroyed.
    lost_to_resets: Vec<String>,
    physical: BTreeMap<aclrtDrvMemHandle, reserved::Physical>,
}

impl Acl {
    /// Fails as a chip does that lacks an ability whose symbol the library has.
    fn offer(&self, has: bool) -> Result {
        let lacks = || Refusal::answer(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "this chip lacks it");
        has.then_some(()).ok_or_else(lacks)
    }
}

impl Vendor for Acl {
    const DRIVER: &'static Driver = &ACL;
    const FAILURE_IS_STICKY: bool = false;

    fn new(profile: &str) -> Option<Self> {
        let (profile, quirk) = match profile.split_once('+') {
            Some((profile, quirk)) => (profile, Some(Quirk::named(quirk)?)),
            None => (profile, None),
        };
        Some(Self {
            profile: Profile::named(profile)?,
            quirk,
            init: init::State::default(),
            failures: failure::State::default(),
            state_callbacks: Vec::new(),
            default_handles: BTreeMap::new(),
            was_reset_by_force: false,
            filled_bytes: 0,
            host_functions: 0,
            contexts: BTreeMap::new(),
            peers: BTreeSet::new(),
            event_places: BTreeMap::new(),
            lingering: Vec::new(),
            waits: Vec::new(),
            global_captures: BTreeSet::new(),
            lost_to_resets: Vec::new(),
            physical: BTreeMap::new(),
        })
    }

    fn memory(&self) -> (usize, usize) {
        (self.profile.devices, DEVICE_MEMORY)
    }

    fn admit(&self, function: &str) -> Result {
        if self.profile.is_stub {
            return Err(Refusal::answer(ACL_ERROR_COMPILING_STUB_MODE, ""));
        }
        if !self.init.has_started && function != "aclInit" {
            let may_ask = NEEDS_NO_INIT.contains(&function);
            require!(may_ask => ACL_ERROR_UNINITIALIZE, "ACL is not initialised");
            if self.profile.version < 16 {
                return Err(Refusal::answer(ACL_ERROR_UNINITIALIZE, "ACL is not initialised"));
            }
        }
        let is_barred = BARRED_BY_CAPTURE.contains(&function)
            && !self.global_captures.is_empty()
            && stream::CAPTURE_MODE.get() == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
        require!(!is_barred => ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT, "it invalidates a graph capture");
        Ok(())
    }

    fn report(code: Code, function: &str, why: &str) -> i32 {
        let mut text = [0; 256];
        let message = format!("EE9999: simulated\n        {function}: {why}\n");
        text.iter_mut().zip(message.bytes().take(255)).for_each(|(to, byte)| *to = byte);
        RECENT_ERROR.set(text);
        match code {
            Code::Invalid => ACL_ERROR_INVALID_PARAM,
            Code::BadHandle => ACL_ERROR_RT_INVALID_HANDLE,
            Code::OutOfMemory => ACL_ERROR_RT_MEMORY_ALLOCATION,
            Code::Internal => ACL_ERROR_RT_DRV_INTERNAL_ERROR,
            Code::WorkFailed => ACL_ERROR_RT_SYS_DMA,
            Code::ShutDown => ACL_ERROR_UNINITIALIZE,
            Code::Vendor(code) => code,
        }
    }

    /// A device may stay set, since a thread cannot be rid of its context.
    fn leaks(&self) -> Vec<String> {
        let physical =
            self.physical.values().map(|it| format!("{} bytes of physical memory", it.len));
        self.lost_to_resets.iter().cloned().chain(physical).collect()
    }

    fn forces_leaks(&self) -> bool {
        self.failures.has_stopped_a_context()
    }

    fn count(&self, what: &str) -> Option<u64> {
        (what == "filled bytes").then_some(self.filled_bytes)
    }
}
