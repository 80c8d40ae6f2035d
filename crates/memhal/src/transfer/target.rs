//! Where an operation runs.

use std::alloc::Layout;
use std::sync::Arc;

use hal::{Error, ErrorKind, Kind, Result};

use crate::driver::{OwnedQueue, RawDevice};
use crate::order::{Fence, Timeline};
use crate::pool::{Pool, PoolHandle};
use crate::storage::{Contents, Options, Region};

/// What a stream does about work that it cannot queue without making the caller wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Blocking {
    Wait,
    Refuse,
}

/// The untyped heart of a `Stream`.
pub(crate) struct StreamContext {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) pool: PoolHandle,
    pub(crate) blocking: Blocking,
}

impl StreamContext {
    pub(crate) fn new(pool: &Arc<Pool>, queue: OwnedQueue, blocking: Blocking) -> Self {
        Self { timeline: Timeline::new(queue), pool: PoolHandle::for_stream(pool), blocking }
    }

    #[inline]
    pub(crate) fn device(&self) -> &Arc<RawDevice> {
        self.timeline.device()
    }

    /// Holds later work until `fence` has ended. The caller checks its outcome afterwards.
    pub(crate) fn wait_for(&self, fence: &Fence) -> Result<()> {
        if self.timeline.try_wait_for(fence)? {
            return Ok(());
        }
        self.check_may_block("it needs pending work that this device cannot wait for; await Mem::ready or the event first")?;
        self.pool.pool().counters().blocked(|| self.timeline.wait_for(fence))
    }

    /// Fails, giving `reason`, if the stream refuses to make its caller wait.
    pub(super) fn check_may_block(&self, reason: &str) -> Result<()> {
        if self.blocking == Blocking::Refuse {
            let message =
                format!("this call on a stream of {} would block: {reason}", self.device());
            return Err(Error::new(ErrorKind::WouldBlock, message));
        }
        Ok(())
    }

    /// A block of any contents that one operation uses and drops. It is idle if the pool has such.
    pub(super) fn scratch(&self, kind: Kind, size: usize) -> Result<Region> {
        let layout = Layout::array::<u8>(size).map_err(|_| Error::invalid("it is too large"))?;
        let options = Options { label: Some("memhal's scratch"), ..Options::new(kind) };
        Region::allocate(self.pool.clone(), None, layout, options, Contents::Anything)
    }
}

/// Who is ordered after an operation's hazards.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    /// The calling thread, which blocks until the operation has ended.
    Caller,
    Stream(&'a StreamContext),
}
