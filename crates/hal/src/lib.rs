//! The contract between `memhal` and its backends.
//!
//! A backend translates four traits to one driver, and does nothing else:
//!
//! | Trait | Stands for |
//! |---|---|
//! | [`Allocator`] | A device: it makes buffers and queues |
//! | [`Buffer`] | One allocation, freed when dropped |
//! | [`Memcpy`] | An in-order queue of copies and fills: a stream |
//! | [`Event`] | A point in a queue, which outlives the call that marked it |
//!
//! Bounds, overflow, empty buffers, ordering, pooling, staging and routing are written once, in
//! `memhal`. That is why the contract is unsafe: a backend trusts its caller and checks none of it.
//!
//! Memory is addressed as a buffer and an offset ([`Place`]), because OpenCL has no pointers.
//! Optional abilities are provided methods that answer [`ErrorKind::Unsupported`], so the contract
//! can grow without breaking a backend. Devices differ through [`Capabilities`], never by name.
//!
//! # Rules for every backend
//!
//! - Any method may be called, and any value dropped, on any thread and in any order. So each value
//!   keeps alive what it needs of the driver, and binds its context for each call.
//! - Nothing panics, whatever the driver answers. `Drop` swallows errors.
//! - A method that answers `Unsupported` has done nothing, so that the caller can take another way.
//! - An error after which the device cannot be trusted with more work is [`ErrorKind::DeviceLost`].
//!   Any method that calls the driver may give that or [`ErrorKind::Driver`], beside the errors it lists.
//! - Sizes and offsets are in bytes, and no length is zero.

mod allocator;
mod buffer;
mod error;
mod event;
mod info;
mod kind;
mod memcpy;
mod queue_options;
mod shape;

#[cfg(unix)]
pub use allocator::ExportedMemory;
pub use allocator::{Allocator, HostMemory, Request, Support};
pub use buffer::{Access, Advice, Buffer, BufferFlags, Location, Native};
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Timing};
pub use info::{Capabilities, DeviceClass, DeviceInfo};
pub use kind::Kind;
pub use memcpy::{Memcpy, Place};
pub use queue_options::{Priority, QueueOptions};
pub use shape::{Piece, Rows};
