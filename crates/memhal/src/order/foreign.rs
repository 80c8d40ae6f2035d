//! Fences that something outside memhal signals, such as another driver's on a dma-buf.

use std::sync::{Arc, OnceLock};

use hal::{Access, Result};

use super::Fence;
use crate::driver::RawBuffer;

/// A fence that can only be polled, or waited for on the host.
pub(crate) trait ForeignFence: Send + Sync {
    /// Returns true if it has signalled. It never blocks.
    fn poll(&self) -> Result<bool>;

    fn wait(&self) -> Result<()>;

    /// An error if its work failed. It has signalled.
    fn outcome(&self) -> Result<()> {
        Ok(())
    }
}

/// A foreign fence, and its outcome once it has been seen to signal.
pub(crate) struct Foreign {
    fence: Box<dyn ForeignFence>,
    outcome: OnceLock<Result<()>>,
}

impl Foreign {
    pub(super) fn has_signalled(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub(super) fn outcome(&self) -> Result<()> {
        self.outcome.get().cloned().unwrap_or(Ok(()))
    }

    pub(super) fn poll(&self) -> Result<bool> {
        let has_signalled = self.fence.poll()?;
        if has_signalled {
            _ = self.outcome.set(self.fence.outcome());
        }
        Ok(has_signalled)
    }

    pub(super) fn wait(&self) -> Result<()> {
        self.fence.wait().map(|()| _ = self.outcome.set(self.fence.outcome()))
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

#[cfg(any(target_os = "linux", target_os = "android"))]
impl ForeignFence for hal_pages::SyncFile {
    fn poll(&self) -> Result<bool> {
        self.poll()
    }

    fn wait(&self) -> Result<()> {
        self.wait()
    }

    fn outcome(&self) -> Result<()> {
        self.outcome()
    }
}

impl Fence {
    pub(crate) fn foreign(fence: impl ForeignFence + 'static) -> Self {
        Self::Foreign(Arc::new(Foreign { fence: Box::new(fence), outcome: OnceLock::new() }))
    }

    /// The end of other drivers' work on `buffer` that conflicts with `access`.
    pub(crate) fn implicit(buffer: &Arc<RawBuffer>, access: Access) -> Self {
        Self::foreign(Implicit(Arc::clone(buffer), access))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use hal::Error;

    use super::*;
    use crate::order::{Fences, Queued, Tracker, Zeroing};

    /// No driver in the guest can signal an error.
    struct Failed;

    impl ForeignFence for Failed {
        fn poll(&self) -> Result<bool> {
            Ok(true)
        }

        fn wait(&self) -> Result<()> {
            Ok(())
        }

        fn outcome(&self) -> Result<()> {
            Err(Error::invalid("the frame is torn"))
        }
    }

    #[test]
    fn an_outside_writers_failure_stops_reads_until_the_frame_goes_back() {
        let mut tracker = Tracker::new(Fences::new(), Zeroing::Done);
        tracker.record(Access::Write, &Fence::foreign(Failed), Queued::Part);
        assert!(tracker.poll(Access::Read).unwrap_err().to_string().contains("torn"));
        tracker.forgive_foreign_writes();
        assert!(tracker.poll(Access::Write).unwrap());
    }
}
