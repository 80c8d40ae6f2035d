//! A stand-in for Android's `libnativewindow.so`, with the types and signatures of `ndk-sys`.
//!
//! Its buffers come from the dma-heap `system`, or are memfds where there is none. It takes away what a phone may
//! forgive: rows and planes are padded, new memory is not zeroed, and a lock is a copy at a new address, which is written
//! back by the unlock and then faults. A lock that is doubled or outlives its buffer ends the process.
//!
//! Put its folder in `LD_LIBRARY_PATH`. [`YUV`] chooses how 4:2:0 is stored, and [`FAULT`] a fault.

#![cfg(any(target_os = "linux", target_os = "android"))]

mod buffer;
mod exports;

/// The variable that chooses how 4:2:0 is stored: `nv21` (the default), `nv12`, `yv12`, or `apart` for chroma that a lock
/// gives at an unrelated address.
pub const YUV: &str = "SIM_ANDROID_YUV";

/// The variable that chooses a fault: `null-buffer` or `null-address` for a success that gives nothing, or `failed-lock`.
pub const FAULT: &str = "SIM_ANDROID_FAULT";

fn is_set(variable: &str, value: &str) -> bool {
    std::env::var(variable).is_ok_and(|chosen| chosen == value)
}

fn violation(what: &str) -> ! {
    eprintln!("simulated Android: {what}");
    std::process::abort()
}
