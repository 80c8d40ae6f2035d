//! memhal, `hal-ascend` and `hal-cuda` on simulated drivers. No hardware is involved.
//!
//! A process loads one driver for good, and is judged when it exits. So each test runs its body in
//! processes of their own: see [`rig`].

#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod ascend;
mod ascend_failures;
mod ascend_guest;
mod cuda;
mod dlpack;
mod faults;
mod guest;
mod host;
mod lifetime;
mod loading;
mod peers;
mod rig;
mod rules;
mod script;
#[path = "../../../../memhal/tests/host/guest/seccomp.rs"]
mod seccomp;
mod sharing;
