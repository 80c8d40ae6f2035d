//! Sets of fences.

use std::sync::Arc;

use hal::Result;
use smallvec::SmallVec;

use super::Fence;
use crate::driver::{FreeQueue, Pending, Readiness};

/// A set of fences, which keeps only the latest of each stream, and those that failed.
#[derive(Clone, Default)]
pub(crate) struct Fences(SmallVec<[Fence; 1]>);

impl Fences {
    #[inline]
    pub(crate) const fn new() -> Self {
        Self(SmallVec::new_const())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Fence> {
        self.0.iter()
    }

    pub(crate) fn insert(&mut self, fence: Fence) {
        self.prune();
        self.add(fence);
    }

    /// Within an epoch, later work has failed if earlier work has, so the later fence says all.
    fn add(&mut self, fence: Fence) {
        for known in &mut self.0 {
            if let (
                Fence::Stream { epoch, sequence },
                Fence::Stream { epoch: new, sequence: later },
            ) = (known, &fence)
                && Arc::ptr_eq(epoch, new)
            {
                *sequence = (*sequence).max(*later);
                return;
            }
        }
        self.0.push(fence);
    }

    #[inline]
    pub(crate) fn merge(&mut self, other: Fences) {
        if self.is_empty() {
            *self = other;
        } else {
            self.prune();
            other.0.into_iter().for_each(|fence| self.add(fence));
        }
    }

    /// Forgets the work that is known to have ended well, and replaces resolved external fences.
    pub(crate) fn prune(&mut self) {
        if self.iter().any(|fence| !std::ptr::eq(fence.target(), fence)) {
            std::mem::take(self).iter().for_each(|fence| self.add(fence.target().clone()));
        }
        self.0.retain(|fence| !fence.has_ended() || fence.outcome().is_err());
    }

    /// Notes that other libraries can add no more work, since the caller owns the memory. Returns true
    /// if every fence is now a driver's or a host thread's. It never waits.
    #[inline]
    pub(crate) fn close_external(&mut self) -> bool {
        let is_external = |fence: &Fence| matches!(fence, Fence::External(_));
        if !self.iter().any(is_external) {
            return true;
        }
        for fence in self.iter() {
            if let Fence::External(external) = fence {
                external.close();
            }
        }
        self.prune();
        !self.iter().any(is_external)
    }

    /// Returns true if all the work is known to have ended. It asks no driver.
    #[inline]
    pub(crate) fn have_ended(&self) -> bool {
        self.iter().all(Fence::has_ended)
    }

    /// Returns true if some of the work is known never to be proved over. It asks no driver.
    #[inline]
    pub(crate) fn has_unproven(&self) -> bool {
        self.iter().any(|fence| fence.readiness() == Readiness::Never)
    }

    /// An error if any of the work is known to have failed.
    pub(crate) fn outcome(&self) -> Result<()> {
        self.iter().try_for_each(Fence::outcome)
    }

    /// Has `frees` drop `value`, which holds `bytes` of memory, once all the work has ended.
    pub(crate) fn then_drop(
        self,
        frees: &Arc<FreeQueue>,
        value: impl Send + 'static,
        bytes: usize,
    ) {
        let after: Option<Arc<dyn Pending>> =
            if self.have_ended() { None } else { Some(Arc::new(self)) };
        frees.push(Box::new(value), bytes, after);
    }
}

impl Pending for Fences {
    fn readiness(&self) -> Readiness {
        let mut answers = self.iter().map(Fence::readiness);
        answers.find(|answer| *answer != Readiness::Ready).unwrap_or(Readiness::Ready)
    }

    fn poll(&self) {
        _ = self.iter().all(|fence| matches!(fence.poll(), Ok(true)));
    }

    fn wait(&self) -> Result<()> {
        self.iter().try_for_each(Fence::wait)
    }
}

impl From<Fence> for Fences {
    #[inline]
    fn from(fence: Fence) -> Self {
        Self(SmallVec::from_buf([fence]))
    }
}
