//! Where an operation runs.

use std::alloc::Layout;
use std::sync::Arc;

use hal::{Error, Kind, Result};

use crate::driver::{OwnedQueue, RawDevice};
use crate::order::{Fence, Timeline};
use crate::pool::{Pool, PoolHandle};
use crate::storage::{Contents, Options, Region};

/// The untyped heart of a `Stream`.
pub(crate) struct StreamContext {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) pool: PoolHandle,
}

impl StreamContext {
    pub(crate) fn new(pool: &Arc<Pool>, queue: OwnedQueue) -> Self {
        Self { timeline: Timeline::new(queue), pool: PoolHandle::for_stream(pool) }
    }

    #[inline]
    pub(crate) fn device(&self) -> &Arc<RawDevice> {
        self.timeline.device()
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

impl Target<'_> {
    pub(super) fn wait_for(self, fence: &Fence) -> Result<()> {
        match self {
            Target::Caller => fence.wait(),
            Target::Stream(stream) => stream.timeline.wait_for(fence),
        }
    }
}
