//! Points in a queue.

use std::any::Any;
use std::time::Duration;

use crate::{Error, Result};

/// Whether an event notes when it was reached, which costs more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// It only orders work.
    Untimed,
    /// It can be given to [`Event::elapsed_since`].
    Timed,
}

/// A point in a queue, made by [`Memcpy::record`](crate::Memcpy::record).
///
/// Dropping one never blocks, and is allowed while it is pending or while a queue waits for it.
///
/// # Safety
///
/// It reports completion only when all work queued before it has ended and its writes are visible
/// to the calling thread. If any of that work failed, and `Memcpy::synchronize` has not reported
/// the failure yet, it reports an error instead.
pub unsafe trait Event: Any + Send + Sync {
    /// Whether the queue has reached it. Never blocks; polling alone gets there in the end.
    ///
    /// # Errors
    ///
    /// If work before the event failed, or the driver cannot be asked. An error is no proof that the work
    /// has ended.
    fn is_complete(&self) -> Result<bool>;

    /// Blocks until the queue has reached it.
    ///
    /// # Errors
    ///
    /// As for [`is_complete`](Self::is_complete).
    fn synchronize(&self) -> Result<()>;

    /// The time from `start` to this event. Both are timed, complete and of the same device.
    ///
    /// Required by [`TIMED_EVENTS`](crate::Capabilities::TIMED_EVENTS).
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device does not time events, and
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `start` is of another backend.
    fn elapsed_since(&self, _start: &dyn Event) -> Result<Duration> {
        Err(Error::unsupported("this device does not time events"))
    }

    /// Whether [`Memcpy::record_again`](crate::Memcpy::record_again) takes it.
    ///
    /// An idle stream keeps a few dozen reusable events, so answer false where events are scarce.
    fn is_reusable(&self) -> bool {
        false
    }
}

impl dyn Event {
    /// The backend's own type, or `None` for an event of another backend.
    pub fn downcast_ref<T: Event>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}
