//! The only caller of the backends.
//!
//! Each type here wraps one trait of `hal`, and makes every call through [`RawDevice`]. That is where a
//! forked child, a lost device and a call from inside a host function are refused, and where the first
//! cause of a loss is recorded. Whatever may block when it is dropped goes to the device's
//! [`FreeQueue`].

mod buffer;
mod deferred;
mod device;
mod free_queue;
mod health;
mod internal_queue;
mod pinned;
mod queue;

#[cfg(unix)]
pub(crate) use buffer::SystemHandle;
pub(crate) use buffer::{Copier, RawBuffer};
pub(crate) use deferred::Owner;
pub(crate) use device::{IdleMemory, RawDevice, RawEvent};
pub(crate) use free_queue::{FreeQueue, Owners, Pending, Readiness, Running, When};
pub(crate) use internal_queue::InternalQueue;
pub(crate) use queue::{Drained, OwnedQueue, Queue};
