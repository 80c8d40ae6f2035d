//! Fences for the work of another library, which queues it without saying when.
//!
//! Such a fence is *open* while more work may be added, *closed* once none can be, and *resolved* once a
//! stream's fence stands for it. Asking about an open fence covers the work so far. The first question
//! after it has closed resolves it. It lives in a tracker and not in a guard, so if the guard is
//! forgotten, the next use of the memory still finds it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use hal::{Error, Result};

use super::Fence;
use crate::sys::sync::Mutex;
use crate::sys::{self, host_function, rank};

/// Another library's work on some memory.
pub(crate) trait ExternalWork: Send + Sync {
    /// Returns true if its stream is capturing a graph, and so gives no fence for now.
    fn is_capturing(&self) -> bool;

    /// A stream's fence after all the work so far. It may block.
    fn fence(&self) -> Fence;

    /// That fence, unless making it would block.
    fn try_fence(&self) -> Option<Fence>;
}

pub(crate) struct External {
    /// `None` once it is resolved.
    work: Mutex<Option<Arc<dyn ExternalWork>>, { rank::LEAF }>,
    is_closed: AtomicBool,
    /// Whether a background thread is resolving it.
    is_resolving: AtomicBool,
    resolved: OnceLock<Fence>,
}

#[cfg(any(feature = "cudarc-019", feature = "dlpack"))]
impl Fence {
    /// The fence of `work`, which uses some memory for `access`.
    ///
    /// Nobody can ask about memory while it is lent for writing, so that fence starts closed.
    pub(crate) fn external(work: Arc<dyn ExternalWork>, access: hal::Access) -> Self {
        Self::External(Arc::new(External {
            work: Mutex::new(Some(work)),
            is_closed: AtomicBool::new(access == hal::Access::Write),
            is_resolving: AtomicBool::new(false),
            resolved: OnceLock::new(),
        }))
    }
}

impl External {
    pub(super) fn resolved(&self) -> Option<&Fence> {
        self.resolved.get()
    }

    /// Notes that no more work can be added, and resolves the fence if that takes no wait.
    pub(super) fn close(&self) {
        self.is_closed.store(true, Ordering::Release);
        _ = self.try_resolve();
    }

    /// A stream's fence after the work so far. It may block.
    pub(super) fn resolve(&self) -> Result<Fence> {
        host_function::check()?;
        Ok(self.snapshot(|work| Some(work.fence()))?.unwrap_or(Fence::Signaled))
    }

    /// That fence, unless making it would block.
    pub(super) fn try_resolve(&self) -> Result<Option<Fence>> {
        self.snapshot(|work| work.try_fence())
    }

    pub(super) fn poll(self: &Arc<Self>) -> Result<bool> {
        if let Some(fence) = self.try_resolve()? {
            return fence.poll();
        }
        if self.is_closed.load(Ordering::Acquire)
            && !self.is_resolving.swap(true, Ordering::Relaxed)
        {
            let external = Arc::clone(self);
            let resolve = move || {
                // If a capture has begun meanwhile, a later poll tries again.
                _ = external.resolve();
                external.is_resolving.store(false, Ordering::Relaxed);
            };
            if !sys::run_in_background(resolve) {
                self.is_resolving.store(false, Ordering::Relaxed);
            }
        }
        Ok(false)
    }

    /// The fence that `make` gives for the work so far, which is final if no more can be added.
    fn snapshot(
        &self,
        make: impl FnOnce(&dyn ExternalWork) -> Option<Fence>,
    ) -> Result<Option<Fence>> {
        let is_closed = self.is_closed.load(Ordering::Acquire);
        let work = self.work.lock().clone();
        let Some(work) = work else { return Ok(self.resolved().cloned()) };
        if work.is_capturing() {
            return Err(Error::invalid(
                "the memory was lent to a stream that now captures a graph; end that first",
            ));
        }
        Ok(make(&*work).map(|fence| if is_closed { self.resolve_to(fence) } else { fence }))
    }

    fn resolve_to(&self, fence: Fence) -> Fence {
        let fence = self.resolved.get_or_init(|| fence).clone();
        // It is dropped after the lock has been released.
        let _work = self.work.lock().take();
        fence
    }
}

/// A guard's hold on an external fence. It keeps nothing alive.
#[cfg(feature = "cudarc-019")]
#[derive(Default)]
pub(crate) struct ExternalHandle(std::sync::Weak<External>);

#[cfg(feature = "cudarc-019")]
impl ExternalHandle {
    pub(crate) fn of(fence: &Fence) -> Self {
        match fence {
            Fence::External(external) => Self(Arc::downgrade(external)),
            _ => Self::default(),
        }
    }

    /// Notes that no more work can be added. It never waits.
    pub(crate) fn close(&self) {
        self.0.upgrade().inspect(|external| external.close());
    }

    /// Notes that there is no work to wait for, since all of it went into a graph.
    pub(crate) fn cancel(&self) {
        self.0.upgrade().map(|external| external.resolve_to(Fence::Signaled));
    }
}
