//! Who must wait for whom.
//!
//! Each stream has a [`Timeline`] that numbers its work. A [`Fence`] is the end of some work: a number
//! on a timeline, a [`Signal`] from a host thread, another library's work, or another driver's. Each
//! buffer has a [`Tracker`] with the fences of its last write and of the reads since.

mod epoch;
mod external;
mod fence;
mod fences;
mod foreign;
#[cfg(all(test, loom))]
mod models;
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
pub(crate) use poller::{Until, Waiter, ended};
pub(crate) use signal::Signal;
pub(crate) use timeline::{Ticket, Timeline};
pub(crate) use tracker::{Hazards, Queued, Tracker, Use, Zeroing};
