//! A simulated Arm Mali: an OpenCL layer that makes a real CPU driver as strict as Mali's.
//!
//! Kernels are compiled and run by the driver below. The layer adds `cl_arm_import_memory`, refuses
//! what Mali refuses, and takes away what CPU drivers forgive:
//!
//! - Imports must be cache-line aligned, mapped and writable, and take no command but kernels.
//! - A mapping is a copy at a new address, which faults once it is unmapped.
//! - `CL_MEM_USE_HOST_PTR` is a copy, brought up to date only by a map.
//! - What would be undefined behaviour ends the process with a message: a command on a mapped
//!   buffer, a host write to an import that work is using, pages unmapped under an import, or a
//!   call from a forked child.
//!
//! It cannot show stale caches, and its speed means nothing.
//!
//! Put the library's path in `OPENCL_LAYERS`. [`PROFILE`] chooses the driver, and [`FAULT`] a fault.

#![cfg(any(target_os = "linux", target_os = "android"))]

mod buffer;
mod command;
mod config;
mod external;
mod hardware_buffer;
mod identity;
mod import;
mod kernel;
mod layer;
mod map;
mod pages;
mod transfer;

/// The variable that chooses the driver: `bare`, `2019`, `1.0.0` (the default), `1.1.0`, `android` or `khronos`.
///
/// The numbers are versions of the extension, and 1.1.0 lifts the ban on commands. The driver of
/// 2019 also refuses sub-buffers of imports, the consistency key, and the query for versions.
/// `bare` is the same, and lists `cl_arm_import_memory` without the strings that name its types.
/// `android` is `2019` with the import of hardware buffers.
/// `khronos` stands for no real driver: it has `cl_khr_external_memory` in place of Arm's extension.
pub const PROFILE: &str = "SIM_MALI_PROFILE";

/// The variable that chooses a fault.
///
/// | Value | Fault |
/// |---|---|
/// | `null-import` | An import gives a null handle and reports success |
/// | `refused-import` | An import reports that the host is out of memory |
/// | `no-function` | The extension is listed, and its function is missing |
/// | `late-allocation` | A buffer of 1 MiB or more is created, and fails at each use |
/// | `failed-copy` | The first `clEnqueueCopyBuffer` is accepted and fails; later commands run |
/// | `lost-device` | The first `clEnqueueCopyBuffer` loses the device: later commands, `clFinish` and releases of buffers fail |
/// | `unresponsive` | The same, and no event can be queried or waited for either |
/// | `slow-release` | An import is destroyed 100 ms after it is released |
pub const FAULT: &str = "SIM_MALI_FAULT";

/// A `clGetDeviceInfo` query for the number of imports made so far, as a `u64`.
pub const IMPORTS_MADE: u32 = 0x7F00;

/// A `clGetDeviceInfo` query for the number of imports not yet destroyed, as a `u64`.
pub const IMPORTS_ALIVE: u32 = 0x7F01;

/// A `clGetDeviceInfo` query for the number of reads, writes, copies, fills and maps, as a `u64`.
pub const TRANSFERS: u32 = 0x7F02;

/// A `clGetDeviceInfo` query for the number of reads and writes that did not block, as a `u64`. The
/// driver may use their host memory at any later time.
pub const NON_BLOCKING_TRANSFERS: u32 = 0x7F03;
