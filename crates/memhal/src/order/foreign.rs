//! Fences that something outside memhal signals, such as another driver's on a dma-buf.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hal::{Access, Result};

use super::Fence;
use crate::driver::RawBuffer;

/// A fence that can only be polled, or waited for on the host.
pub(crate) trait ForeignFence: Send + Sync {
    /// Returns true if it has signalled. It never blocks.
    fn poll(&self) -> Result<bool>;

    fn wait(&self) -> Result<()>;
}

/// A foreign fence, and whether it has been seen to signal.
pub(crate) struct Foreign {
    fence: Box<dyn ForeignFence>,
    has_signalled: AtomicBool,
}

impl Foreign {
    pub(super) fn has_signalled(&self) -> bool {
        self.has_signalled.load(Ordering::Acquire)
    }

    pub(super) fn poll(&self) -> Result<bool> {
        let has_signalled = self.fence.poll()?;
        self.has_signalled.fetch_or(has_signalled, Ordering::Release);
        Ok(has_signalled)
    }

    pub(super) fn wait(&self) -> Result<()> {
        self.fence.wait().map(|()| self.has_signalled.store(true, Ordering::Release))
    }
}

/// The fences that other drivers keep on a buffer, as far as they conflict with an access.
struct Implicit(Arc<RawBuffer>, Access);

impl ForeignFence for Implicit {
    fn poll(&self) -> Result<bool> {
        self.0.poll_implicit_fences(self.1)
    }

    fn wait(&self) -> Result<()> {
        self.0.wait_implicit_fences(self.1)
    }
}

impl Fence {
    pub(crate) fn foreign(fence: impl ForeignFence + 'static) -> Self {
        Self::Foreign(Arc::new(Foreign { fence: Box::new(fence), has_signalled: false.into() }))
    }

    /// The end of other drivers' work on `buffer` that conflicts with `access`.
    pub(crate) fn implicit(buffer: &Arc<RawBuffer>, access: Access) -> Self {
        Self::foreign(Implicit(Arc::clone(buffer), access))
    }
}
