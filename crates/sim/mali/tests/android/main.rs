//! What an Android app does, over stand-ins for `libnativewindow.so` and the Mali.
//!
//! These run on Linux too. `cargo xtask cross` runs their Android build under an app's system call filter, and
//! `cargo xtask vm` the imports on real dma-bufs.

#![cfg(any(target_os = "linux", target_os = "android"))]
#![allow(clippy::undocumented_unsafe_blocks, reason = "tests pass their own live objects")]
#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests fail as tests do")]

mod app;
mod hardware_buffers;
#[path = "../mali/kernel.rs"]
mod kernel;
#[allow(dead_code, reason = "the Mali's own tests use the rest")]
#[path = "../mali/rig.rs"]
mod rig;
#[path = "../../../../memhal/tests/host/guest/seccomp.rs"]
mod seccomp;

use rig::Rig;

/// A process with the stand-ins, whose Mali has this profile.
fn phone(profile: &str) -> Rig {
    Rig::mali(profile)
        .with("LD_LIBRARY_PATH", rig::library().parent().unwrap())
        .with("OPENCL_DYLIB_PATH", "libOpenCL.so.1")
}

/// Runs `test` in the process of `rig`, which in the Android build dies of what Android forbids an app.
fn as_app(rig: Rig, test: impl FnOnce()) {
    rig.run(|| {
        if cfg!(target_os = "android") {
            app::forbid_system_calls();
        }
        test();
    });
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, impl Into<memhal::Error>>, words: &str) {
    let message = result.map_err(Into::into).unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}
