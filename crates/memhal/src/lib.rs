//! One safe API to allocate, share and move memory across the host, CUDA, OpenCL and Ascend.
//!
//! ```
//! use memhal::{Device, Kind};
//!
//! let device = Device::best()?; // or Device::open("cuda:0"), "opencl:0", "ascend:0", "host"
//! let values = vec![1.0f32; 1 << 20];
//!
//! let mut weights = device.upload(&values)?; // Mem<f32>, Kind::Device
//! let mut frame = device.alloc::<f32>(values.len(), Kind::Mapped)?; // zeroed, shared with the CPU
//! frame.copy_from(&weights)?; // any kind, any device, any vendor
//! frame.write()?[0] = 2.0; // a borrow, not a copy
//!
//! let stream = device.stream()?;
//! stream.copy(&mut weights, &frame)?; // queued; returns at once
//! assert_eq!(weights.to_vec()?[0], 2.0); // waits for just that copy
//! assert_eq!(frame.read()?[1], 1.0);
//! # Ok::<(), memhal::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Find a device and allocate | [`Device`], [`Kind`], [`AllocOptions`] |
//! | Bound and watch the pool | [`Device::set_budget`], [`Device::stats`], [`Device::trim`] |
//! | Own, borrow and copy memory | [`Mem`], and [`View`] and [`ViewMut`] for ranges of it |
//! | Queue work, and wait for it or await it | [`Stream`], [`Event`] |
//! | Run your own kernels | [`Stream::launch`] |
//! | Order work yourself | [`Untracked`] |
//! | Use NUMA nodes, huge pages, vectors and dma-bufs | [`host`] |
//! | Lay out and copy images | [`Image`], [`ImageFormat`], [`ImageLayout`] |
//!
//! Each [`Mem`] remembers the work queued on it, so conflicting work waits and safe code cannot
//! race, dangle or read stale bytes. The features `cuda`, `opencl` and `ascend` add backends. Their
//! drivers are loaded at run time, so one binary runs with or without them. The features `cudarc-019`
//! and `dlpack` each add a module, to share memory with cudarc and with PyTorch.

#[cfg(feature = "ascend")]
pub mod ascend;
mod copy;
mod device;
mod engine;
#[cfg(doctest)]
mod forbidden;
pub mod host;
mod image;
#[cfg(any(feature = "cudarc-019", feature = "dlpack"))]
mod interop;
mod mem;
#[cfg(feature = "opencl")]
pub mod opencl;
mod order;
mod pool;
mod process;
mod reaper;
mod stream;
mod sync;
mod watcher;

pub use copy::Route;
pub use device::{AllocOptions, BackendInfo, Device, backends};
pub use engine::set_copy_threads;
pub use hal::{
    Access, Advice, Capabilities, DeviceClass, DeviceInfo, Error, ErrorKind, Kind, Location,
    Native, Piece, Result, Rows,
};
pub use image::{
    ColorModel, Image, ImageFormat, ImageLayout, ImageView, ImageViewMut, Plane, PlaneLayout, Rect,
    SampleType,
};
#[cfg(feature = "cudarc-019")]
pub use interop::cudarc_019;
#[cfg(feature = "dlpack")]
pub use interop::dlpack;
pub use mem::{Attached, DevicePtr, DevicePtrMut, Mem, Refused, Untracked, View, ViewMut};
pub use pool::{LiveAllocations, MemoryStats};
pub use stream::{Arg, ArgMut, BufferHandle, Event, EventFuture, Launch, Stream};
