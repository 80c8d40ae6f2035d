//! Awaiting events.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use hal::Result;

use super::Event;
use crate::order::{Until, Waiter};

/// Awaiting an event is the async form of [`Event::synchronize`], on any device and any runtime.
///
/// ```
/// use memhal::{Device, Kind};
///
/// let stream = Device::best()?.stream()?;
/// let mut answer = stream.alloc::<u32>(1, Kind::Pinned)?;
/// futures_lite::future::block_on(async {
///     stream.fill(&mut answer, 42)?;
///     stream.record()?.await?;
///     assert_eq!(answer.read()?, [42]); // the work has ended, so this does not block
///     Ok::<(), memhal::Error>(())
/// })?;
/// # Ok::<(), memhal::Error>(())
/// ```
impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        EventFuture { event: self, waiter: Waiter::default() }
    }
}

/// Awaits an event and keeps it, for example to time it afterwards.
impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        self.clone().into_future()
    }
}

/// An [`Event`] that is being awaited. Dropping it cancels the wait, and none of the work.
#[must_use = "a future does nothing unless it is awaited"]
pub struct EventFuture {
    event: Event,
    waiter: Waiter,
}

impl Future for EventFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { event, waiter } = &mut *self;
        if event.is_complete()? {
            return Poll::Ready(Ok(()));
        }
        waiter.register(Until::EndedOrFailed, &event.fence, &event.device, task.waker());
        Poll::Pending
    }
}

impl fmt::Debug for EventFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EventFuture").field(&self.event).finish()
    }
}
