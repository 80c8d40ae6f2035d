//! The simulated Mali, and memhal on it. Each test runs in a process of its own, over PoCL.

#![cfg(target_os = "linux")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "tests pass their own live objects")]
#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests fail as tests do")]

mod adopted;
mod backend;
#[cfg(target_pointer_width = "64")]
mod camera;
mod devices;
mod discovery;
#[cfg(target_pointer_width = "64")]
mod dma_buf;
mod imports;
mod kernel;
mod layer;
mod lifetime;
mod rig;
#[allow(dead_code, reason = "other tests use the rest")]
#[path = "../../../../memhal/tests/host/guest/seccomp.rs"]
mod seccomp;
