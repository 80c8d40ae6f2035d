//! Who must wait for whom.
//!
//! Each stream has a [`Timeline`] that numbers its work. A [`Fence`] is the end of some work: a number
//! on a timeline, a [`Signal`] from a host thread, or the [`ExternalWork`] of another library. Each
//! buffer has a [`Tracker`] with the fences of its last write and of the reads since.

mod epoch;
mod external;
mod fence;
mod fences;
mod poller;
mod progress;
mod signal;
mod timeline;
mod tracker;

#[cfg(feature = "cudarc-019")]
pub(crate) use external::ExternalHandle;
#[cfg(any(feature = "cudarc-019", feature = "dlpack"))]
pub(crate) use external::ExternalWork;
pub(crate) use fence::Fence;
pub(crate) use fences::Fences;
pub(crate) use poller::Waiter;
pub(crate) use signal::Signal;
pub(crate) use timeline::{Ticket, Timeline};
pub(crate) use tracker::{Hazards, Queued, Tracker, Use, Zeroing};
