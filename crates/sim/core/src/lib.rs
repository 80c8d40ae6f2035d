//! What memhal's simulated drivers share, and how a test starts one.
//!
//! A simulated driver is a shared library with a vendor's C interface, which the unmodified backend
//! loads. It runs no kernels and says nothing about speed. It is as hostile as the vendor's rules
//! allow:
//!
//! - Device addresses fault when the CPU touches them, and fresh memory is poisoned.
//! - Queued work runs only when something waits for it, in an order drawn from a seed.
//! - Two accesses that conflict with no wait between them break a rule, whichever ran first.
//! - Any call can be made to fail.
//! - A broken rule or a leak is printed, and the process then exits with [`FAILURE_STATUS`].
//!
//! [`launch`] lists the profiles and sets a process up to load one. The rest is for the drivers.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MEMHAL_SIM_ACL`, `MEMHAL_SIM_CUDA` | The profile |
//! | `MEMHAL_SIM_SEED` | The order of work. With 0, nothing runs that need not |
//! | `MEMHAL_SIM_FAULT` | A [`Fault`] |

mod area;
mod fault;
pub mod launch;
mod refusal;

#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
mod pages;
#[cfg(target_os = "linux")]
mod queues;
#[cfg(target_os = "linux")]
mod session;
#[cfg(target_os = "linux")]
mod simulator;

pub use area::Area;
pub use fault::Fault;
pub use refusal::{Code, Refusal, Result};
#[cfg(target_os = "linux")]
pub use {
    memory::{Memory, Region, Registration, Space, Target},
    pages::{page_size, poisoned_file},
    queues::{Event, Failure, Point, Queues, Stream, Work},
    session::{Machine, Session},
    simulator::{Role, Simulator, Vendor, put},
};

/// The exit status of a process that broke a rule or leaked.
pub const FAILURE_STATUS: i32 = 86;
