//! A simulated CUDA driver, for tests. See `sim-core` for how it behaves and is started.
//!
//! It follows the driver API's documents, and takes every liberty that they leave it. It loads no
//! modules. In two things it is stricter: a copy between two devices needs peer access, where the
//! real driver would stage it unseen, and a device's default pool may not be used at all.

#![cfg(target_os = "linux")]

mod abi;
mod context;
mod copy;
mod device;
mod memory;
mod profile;
mod reserved;
mod stream;

use std::collections::{BTreeMap, BTreeSet};

use sim_core::launch::{CUDA, Driver};
use sim_core::{Code, Refusal, Result, Vendor, require};

use crate::abi::*;
use crate::profile::Profile;

sim_core::simulator!(Cuda);

type Session = sim_core::Session<Cuda>;

const DEVICE_MEMORY: usize = 512 << 20;

/// What a graph capture in global mode bars on every thread that has not relaxed its own mode.
const BARRED_BY_CAPTURE: &[&str] = &[
    "cuEventQuery",
    "cuEventSynchronize",
    "cuMemAlloc_v2",
    "cuMemAllocManaged",
    "cuMemFree_v2",
    "cuMemFreeHost",
    "cuMemHostAlloc",
    "cuMemHostRegister_v2",
    "cuMemHostUnregister",
    "cuStreamQuery",
    "cuStreamSynchronize",
];

#[derive(Default)]
struct Cuda {
    profile: Profile,
    is_initialised: bool,
    /// The primary context of each device that has a live one.
    contexts: BTreeMap<usize, context::Context>,
    /// The directions in which peer access is enabled.
    peers: BTreeSet<(usize, usize)>,
    /// The device's address for each write-combined allocation.
    write_combined: BTreeMap<usize, usize>,
    physical: BTreeMap<u64, reserved::Physical>,
    /// The sum of the address ranges that are reserved.
    reserved_addresses: usize,
    /// The streams that are being captured in global mode.
    global_captures: BTreeSet<CUstream>,
    stream_queries: u32,
    /// What was still held when its context was released for the last time.
    lost_to_resets: Vec<String>,
}

impl Cuda {
    /// Fails as a device does that lacks an ability whose symbol the library has.
    fn offer(&self, has: bool) -> Result {
        has.then_some(()).ok_or_else(|| Refusal::answer(NOT_SUPPORTED, "this device lacks it"))
    }
}

impl Vendor for Cuda {
    const DRIVER: &'static Driver = &CUDA;
    const FAILURE_IS_STICKY: bool = true;

    fn new(profile: &str) -> Option<Self> {
        Some(Self { profile: Profile::named(profile)?, ..Self::default() })
    }

    fn memory(&self) -> (usize, usize) {
        (self.profile.devices, DEVICE_MEMORY)
    }

    fn admit(&self, function: &str) -> Result {
        if self.profile.is_stub {
            return Err(Refusal::answer(STUB_LIBRARY, ""));
        }
        let is_ready = self.is_initialised || matches!(function, "cuInit" | "cuDriverGetVersion");
        require!(is_ready => NOT_INITIALIZED, "the driver is not initialised");
        let is_barred = !self.global_captures.is_empty()
            && stream::CAPTURE_MODE.get() == CAPTURE_MODE_GLOBAL
            && BARRED_BY_CAPTURE.contains(&function);
        require!(!is_barred => STREAM_CAPTURE_UNSUPPORTED, "it invalidates a graph capture");
        Ok(())
    }

    fn report(code: Code, _function: &str, _why: &str) -> i32 {
        match code {
            Code::Invalid => INVALID_VALUE,
            Code::BadHandle => INVALID_HANDLE,
            Code::OutOfMemory => OUT_OF_MEMORY,
            Code::Internal => OPERATING_SYSTEM,
            Code::WorkFailed => ILLEGAL_ADDRESS,
            Code::ShutDown => DEINITIALIZED,
            Code::Vendor(code) => code,
        }
    }

    fn leaks(&self) -> Vec<String> {
        let contexts = self.contexts.keys().map(|device| format!("the context of device {device}"));
        let handles = self.physical.values().filter(|memory| !memory.is_released);
        let handles = handles.map(|memory| format!("a handle to {} bytes", memory.len));
        contexts.chain(handles).chain(self.lost_to_resets.iter().cloned()).collect()
    }
}
