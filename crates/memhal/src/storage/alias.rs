//! A hold on borrowed memory, for a job that may outlive the borrow.

use super::{Region, Span};
use crate::order::{Hazards, Tracker};

/// The bytes of a region, with a tracker of their own. It keeps the buffers alive, but not from being
/// reused: the original's tracker must have a fence that is signalled only after this has been dropped.
pub(crate) struct Alias(Region);

impl Alias {
    pub(crate) fn new(region: &Region, hazards: Hazards) -> Self {
        let allocation = region.allocation().alias();
        Self(Region::new(allocation, region.offset(), region.size(), Tracker::with(hazards)))
    }

    pub(crate) fn span(&self) -> Span<'_> {
        Span::of(&self.0)
    }

    pub(crate) fn region(&self) -> &Region {
        &self.0
    }

    pub(crate) fn tracker(&self) -> &Tracker {
        &self.0.tracker
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        self.0.tracker.clear();
        if let Ok(allocation) = self.0.allocation_mut() {
            allocation.free_foreign_now();
        }
    }
}
