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
//! | Grow memory in place, or free the card and come back | [`GrowableMem`], [`SleepSet`] |
//! | Read and write files | [`Mem::read_file`], [`FileBatch`] |
//! | Share memory with other processes and APIs | `share`, on Linux |
//! | Run your own kernels | [`Stream::launch`] |
//! | Order work yourself | [`Untracked`] |
//! | Use NUMA nodes, huge pages, vectors and dma-bufs | [`host`] |
//! | Lay out and copy images | [`Image`], [`ImageFormat`], [`ImageLayout`] |
//!
//! Each [`Mem`] remembers the work queued on it, so conflicting work waits and safe code cannot
//! race, dangle or read stale bytes. The [guide] explains which kind of memory to use, how copies
//! travel and how work is ordered. A search for a CUDA, OpenCL or ACL call, such as `cudaMemcpyAsync`,
//! finds its counterpart here.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda`, `opencl`, `ascend` | That backend. Its driver is loaded at run time, so one binary runs with or without it |
//! | `android` | Android's hardware buffers, such as a camera's frames |
//! | `cudarc-019` | Sharing memory and streams with cudarc 0.19, and so with cuBLAS and NCCL |
//! | `dlpack` | Sharing memory with PyTorch, NumPy, JAX and CuPy |
//!
//! # Errors
//!
//! Each call's own section lists what it refuses. Besides those, any call that uses a device can give:
//!
//! - [`ErrorKind::DeviceLost`] once that device is lost, and in a forked child.
//! - [`ErrorKind::Driver`] or [`ErrorKind::OutOfMemory`] if a driver fails or runs out of something.
//! - [`ErrorKind::InvalidArgument`] inside a [host function](Launch::call).
#![cfg_attr(docsrs, feature(doc_cfg))]

// The layers, from the bottom. Each imports only from those before it.
mod shape;
mod sys;

mod driver;

mod order;

mod pool;

mod storage;

mod transfer;

mod api;

#[cfg(all(feature = "android", unix))]
pub mod android;
#[cfg(feature = "ascend")]
pub mod ascend;
#[cfg(doctest)]
mod forbidden;
#[cfg(all(doc, not(doctest)))]
#[doc = include_str!("../guide.md")]
///
/// The pages that it links to are in the repository's `docs` folder.
pub mod guide {}
pub mod host;
mod image;
#[cfg(any(feature = "cudarc-019", feature = "dlpack"))]
mod interop;
#[cfg(feature = "opencl")]
pub mod opencl;
#[cfg(any(target_os = "linux", target_os = "android"))]
pub mod share;

#[doc(hidden)]
pub use api::assume_cores;
pub use api::{
    AllocOptions, Arg, ArgMut, Attached, BackendInfo, BufferHandle, Device, DevicePtr,
    DevicePtrMut, Event, EventFuture, FileBatch, GrowableMem, Launch, Mem, Refused, SleepSet,
    Sleepable, Stream, StreamOptions, TransferStats, Untracked, View, ViewMut, backends,
    set_copy_threads,
};
#[doc(no_inline)]
pub use bytemuck::Pod;
#[doc(no_inline)]
pub use hal;
pub use hal::{
    Access, Advice, Capabilities, DeviceClass, DeviceInfo, Error, ErrorKind, Kind, Location,
    Native, Piece, Priority, Result, Rows,
};
pub use image::{
    ColorModel, Image, ImageFormat, ImageLayout, ImageView, ImageViewMut, PixelBlock, Plane,
    PlaneLayout, Rect, SampleType,
};
#[cfg(feature = "cudarc-019")]
pub use interop::cudarc_019;
#[cfg(feature = "dlpack")]
pub use interop::dlpack;
pub use pool::{LiveAllocations, MemoryStats};
pub use sys::file::Caching;
pub use transfer::Route;
