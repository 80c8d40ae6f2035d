//! Dropped events, kept for reuse: memhal records one after every queued operation and staged chunk.

use std::sync::Mutex;

use cudarc::driver::sys::CUevent_st;
use hal::Timing;

use crate::abi::Handle;
use crate::sync::lock;

/// The most timed events, and the most untimed ones, that a context keeps.
const CAPACITY: usize = 1024;

pub(crate) type RawEvent = Handle<CUevent_st>;

/// A context's idle events.
///
/// An event may be put back while it is pending or while a stream waits for it. A wait takes the
/// event's state at the time of the call, so recording the event again disturbs nothing.
#[derive(Default)]
pub(crate) struct EventCache {
    untimed: Mutex<Vec<RawEvent>>,
    timed: Mutex<Vec<RawEvent>>,
}

impl EventCache {
    pub(crate) fn take(&self, timing: Timing) -> Option<RawEvent> {
        lock(self.list(timing)).pop()
    }

    /// Keeps `event`, or returns it if the cache is full.
    pub(crate) fn put(&self, event: RawEvent, timing: Timing) -> Result<(), RawEvent> {
        let mut list = lock(self.list(timing));
        if list.len() == CAPACITY {
            return Err(event);
        }
        list.push(event);
        Ok(())
    }

    pub(crate) fn take_all(&self) -> impl Iterator<Item = RawEvent> {
        [&self.untimed, &self.timed].into_iter().flat_map(|list| std::mem::take(&mut *lock(list)))
    }

    fn list(&self, timing: Timing) -> &Mutex<Vec<RawEvent>> {
        match timing {
            Timing::Untimed => &self.untimed,
            Timing::Timed => &self.timed,
        }
    }
}
