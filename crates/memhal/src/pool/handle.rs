//! Allocating and freeing, through a device or through one of its streams.

use std::sync::Arc;

use crossbeam_utils::CachePadded;
use hal::{Kind, Request, Result};

use super::block::{Block, Origin};
use super::cache::Cache;
use super::log::Action;
use super::{Entry, Pool};
use crate::driver::RawBuffer;
use crate::order::Timeline;

/// A stream's way to its pool. It has a reference count of its own, so that threads with a stream each
/// write no common cache line.
pub(crate) struct StreamPool {
    pool: Arc<Pool>,
    cache: Arc<CachePadded<Cache>>,
}

/// What a block was allocated through, and is freed through.
#[derive(Clone)]
pub(crate) enum PoolHandle {
    Device(Arc<Pool>),
    Stream(Arc<CachePadded<StreamPool>>),
}

impl PoolHandle {
    /// A handle with a cache for one stream's blocks.
    pub(crate) fn for_stream(pool: &Arc<Pool>) -> Self {
        Self::Stream(Arc::new(StreamPool { pool: Arc::clone(pool), cache: Arc::default() }.into()))
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Arc<Pool> {
        match self {
            Self::Device(pool) => pool,
            Self::Stream(stream) => &stream.pool,
        }
    }

    #[inline]
    fn cache(&self, kind: Kind) -> Option<&Arc<CachePadded<Cache>>> {
        match self {
            Self::Stream(stream) if kind == Kind::Device => Some(&stream.cache),
            _ => None,
        }
    }

    /// A block that the pool [serves](Pool::serves), which `stream` will use first if that is known.
    #[inline]
    pub(crate) fn allocate(
        &self,
        kind: Kind,
        entry: Entry,
        stream: Option<&Timeline>,
    ) -> Result<Box<Block>> {
        let pool = self.pool();
        let cache = self.cache(kind);
        let block = match cache.and_then(|cache| cache.take(entry, stream)) {
            Some(block) => block,
            None => pool.heap(kind).allocate(entry, stream, cache, &**pool)?,
        };
        self.log(kind, entry, || Action::Allocate(block.log_pointer()));
        Ok(block)
    }

    /// A buffer of its own, which counts in the budget and the statistics.
    pub(crate) fn allocate_dedicated(&self, entry: Entry, request: Request) -> Result<Box<Block>> {
        let pool = self.pool();
        let block = pool.heap(request.kind).allocate_dedicated(entry, request, &**pool)?;
        self.log(request.kind, entry, || Action::Allocate(block.log_pointer()));
        Ok(block)
    }

    /// An empty block of device memory that can grow to `largest` bytes.
    pub(crate) fn allocate_growable(
        &self,
        label: Option<&'static str>,
        largest: usize,
    ) -> Result<Box<Block>> {
        let block =
            self.pool().heap(Kind::Device).allocate_growable(Entry { size: 0, label }, largest)?;
        self.log(Kind::Device, block.entry, || Action::Allocate(block.log_pointer()));
        Ok(block)
    }

    /// Changes the size of a growable block, within its range. New bytes have any contents.
    ///
    /// # Safety
    ///
    /// No work uses the bytes beyond `size`.
    pub(crate) unsafe fn resize(&self, block: &mut Block, size: usize) -> Result<()> {
        let (pool, before) = (self.pool(), block.entry);
        let heap = pool.heap(Kind::Device);
        let result = if size > before.size {
            heap.grow(block, size, &**pool)
        } else {
            // SAFETY: the caller's terms.
            let shrunk = unsafe { heap.shrink(block, size) };
            heap.room.notify();
            shrunk
        };
        if block.entry != before {
            self.log(Kind::Device, before, || Action::Free(block.log_pointer()));
            self.log(Kind::Device, block.entry, || Action::Allocate(block.log_pointer()));
        }
        result
    }

    /// Takes back a pooled block, with the work that is left on it.
    #[inline]
    pub(crate) fn free(&self, kind: Kind, block: Box<Block>) {
        let heap = self.pool().heap(kind);
        if block.is_asleep() {
            return heap.free_asleep(block);
        }
        self.log(kind, block.entry, || Action::Free(block.log_pointer()));
        let uncached = match self.cache(kind) {
            Some(cache) => cache.keep(block),
            None => Some(block),
        };
        if let Some(block) = uncached {
            heap.free(block);
        }
        heap.room.notify();
    }

    /// Frees a block that is a whole buffer once its work has ended, and its `attachments` before it.
    pub(crate) fn free_unpooled(
        &self,
        kind: Kind,
        mut block: Box<Block>,
        attachments: Vec<Arc<RawBuffer>>,
    ) {
        let is_counted = !matches!(block.origin, Origin::Foreign) && !block.is_asleep();
        if is_counted {
            self.log(kind, block.entry, || Action::Free(block.log_pointer()));
            self.pool().heap(kind).arena().live.remove(block.entry);
        }
        let work = std::mem::take(&mut block.work);
        if !(attachments.is_empty() && block.buffer.frees_quickly() && work.have_ended()) {
            // An adopted buffer's memory goes with its owner, and not with this entry.
            let bytes = match block.origin {
                Origin::Growable(_) => block.entry.size,
                _ if block.buffer.is_adopted() => 0,
                _ => block.buffer.size(),
            };
            let when = attachments.iter().map(|attached| attached.when_to_free());
            let when = when.fold(block.buffer.when_to_free(), Ord::max);
            work.then_drop(self.pool().device().frees(), (attachments, block), bytes, when);
        } else {
            drop(block);
        }
        self.pool().heap(kind).room.notify();
    }

    /// Logs an allocation that found no room.
    pub(crate) fn log_failure(&self, kind: Kind, entry: Entry) {
        self.log(kind, entry, || Action::Fail);
    }

    /// Gives the pool back the cached blocks of a stream that is going away.
    pub(crate) fn close_cache(&self) {
        if let Some(cache) = self.cache(Kind::Device).filter(|cache| cache.is_open()) {
            self.pool().heap(Kind::Device).arena().close_cache(cache);
        }
    }

    #[inline]
    pub(super) fn log(&self, kind: Kind, entry: Entry, action: impl FnOnce() -> Action) {
        let (log, device) = (&self.pool().settings.log, &self.pool().device);
        if log.is_on() && kind == Kind::Device {
            let stream = self.cache(kind).map_or(0, |cache| Arc::as_ptr(cache).addr());
            log.write(&device.info().id, action(), entry.size, stream);
        }
    }
}
