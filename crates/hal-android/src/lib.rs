//! Android's `AHardwareBuffer` as a [`hal::Buffer`]. Applications use `memhal::android`.
//!
//! `libnativewindow.so` is loaded at run time, so this builds for any system, and needs no NDK.

mod abi;
mod buffer;
mod format;
mod geometry;
mod library;

pub use buffer::HardwareBuffer;
pub use format::{Format, Usage};
pub use geometry::{Chroma, Geometry, Plane};
