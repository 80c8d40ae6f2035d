//! Allocations, their parts and ranges of them: data and bounds. Nothing here runs or waits for work.
//!
//! A `Mem` is a typed [`Region`]: bytes of an [`Allocation`] that are tracked as one. A view is a typed
//! [`Span`].

mod alias;
mod allocate;
mod allocation;
mod region;
mod span;

pub(crate) use alias::Alias;
pub(crate) use allocate::{Contents, Options, layout_of};
pub(crate) use allocation::{Allocation, Restriction, Sharing};
pub(crate) use region::Region;
pub(crate) use span::Span;
#[cfg(unix)]
pub(crate) use span::checked_range;
