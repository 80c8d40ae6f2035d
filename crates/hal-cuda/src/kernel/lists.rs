//! Pinned memory for the lists of long batches.
//!
//! Each list is *free*, *being written* by one thread, or *queued* behind an event. It is free again only
//! once that event has completed. Nobody waits for one: with none free, a batch goes without.

use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CUdeviceptr};
use hal::{Error, Event, Result, Timing};

use super::plan::ListEntry;
use crate::context::Context;
use crate::event::CudaEvent;
use crate::stream::BoundStream;
use crate::sync::lock;

const LISTS: usize = 16;
const ENTRIES: usize = 8192;

pub(super) struct Lists {
    context: Arc<Context>,
    entries: NonNull<ListEntry>,
    on_device: CUdeviceptr,
    /// The lists that no thread is writing, oldest first, each with the end of its last launch.
    unclaimed: Mutex<VecDeque<(usize, Option<CudaEvent>)>>,
}

// SAFETY: a list is written only by the thread that took it out of `unclaimed`.
unsafe impl Send for Lists {}
// SAFETY: as above.
unsafe impl Sync for Lists {}

impl Lists {
    pub(super) fn allocate(context: &Arc<Context>) -> Result<Self> {
        let (driver, mut host) = (context.enter()?, ptr::null_mut());
        let size = LISTS * ENTRIES * size_of::<ListEntry>();
        // SAFETY: it writes one address.
        unsafe { driver.cuMemHostAlloc(&mut host, size, CU_MEMHOSTALLOC_DEVICEMAP) }.check()?;
        let mut lists = Self {
            context: Arc::clone(context),
            entries: NonNull::new(host.cast()).ok_or_else(|| Error::invalid("a null address"))?,
            on_device: 0,
            unclaimed: Mutex::new((0..LISTS).map(|index| (index, None)).collect()),
        };
        // SAFETY: the allocation holds that many entries, for which zeros are valid.
        unsafe {
            lists.entries.write_bytes(0, LISTS * ENTRIES);
            driver.cuMemHostGetDevicePointer(&mut lists.on_device, host, 0).check()?;
        }
        Ok(lists)
    }

    /// Lets `launch` write a free list and queue one kernel that reads it at the given address. Returns
    /// `None` if no list is free.
    ///
    /// # Safety
    ///
    /// `stream` is of this context, and is not capturing.
    pub(super) unsafe fn with_free(
        &self,
        stream: BoundStream<'_>,
        launch: impl FnOnce(&mut [ListEntry], CUdeviceptr) -> Result<()>,
    ) -> Option<Result<()>> {
        let first = self.claim()? * ENTRIES;
        // SAFETY: the list is this thread's alone, and its last launch has ended.
        let entries =
            unsafe { NonNull::slice_from_raw_parts(self.entries.add(first), ENTRIES).as_mut() };
        let launched = launch(entries, self.on_device + (first * size_of::<ListEntry>()) as u64);
        // SAFETY: the caller's terms.
        let recorded = unsafe { CudaEvent::record(&self.context, stream.handle, Timing::Untimed) };
        // Without an event, nothing would prove the list free, so it is never used again.
        if let Ok(event) = recorded {
            lock(&self.unclaimed).push_back((first / ENTRIES, Some(event)));
        }
        Some(launched)
    }

    fn claim(&self) -> Option<usize> {
        (0..LISTS).find_map(|_| {
            let (index, event) = lock(&self.unclaimed).pop_front()?;
            if event.as_ref().is_none_or(|event| matches!(event.is_complete(), Ok(true))) {
                return Some(index);
            }
            lock(&self.unclaimed).push_back((index, event));
            None
        })
    }
}

impl Drop for Lists {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and the driver waits for the launches that read it.
        self.context
            .clean_up(|driver| unsafe { driver.cuMemFreeHost(self.entries.as_ptr().cast()) });
    }
}
