//! Events, and keeping within the number that a device has.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hal::{Error, ErrorKind, Result, Timing};

use crate::chip::Chip;
use crate::context::Context;
use crate::driver::sys::*;
use crate::driver::{Driver, Handle, lock};

const POLLS_BEFORE_SLEEPING: u32 = 1000;
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// Counts one device's events, and holds those that must outlive their owners.
pub(crate) struct EventTracker {
    /// How many more may be made. With none left on the device, `aclrtRecordEvent` would block.
    available: AtomicUsize,
    /// Dropped while pending. Each holds its place on the device until its stream reaches it.
    abandoned: Mutex<Vec<Arc<RawEvent>>>,
    /// Pending, with a stream waiting. On older chips, a wait for that stream does not find the
    /// failures of the stream that it waited for.
    awaited: Mutex<Vec<Arc<RawEvent>>>,
}

impl EventTracker {
    pub(crate) fn new(budget: usize) -> Self {
        Self { available: budget.into(), abandoned: Mutex::default(), awaited: Mutex::default() }
    }

    /// Fails if the device is lost, after looking for failures in the work that any stream has
    /// waited for. Every wait on the host ends with this.
    pub(crate) fn check_awaited(&self, context: &Context) -> Result<()> {
        let outcome = remove_reached(&self.awaited);
        context.check().and(outcome)
    }

    /// Destroys the events that nobody holds and that their streams have reached.
    pub(crate) fn reclaim(&self, context: &Context) {
        for list in [&self.awaited, &self.abandoned] {
            if let Err(error) = remove_reached(list) {
                tracing::debug!(ordinal = context.ordinal, %error, "cannot query an event");
            }
        }
    }

    fn take_slot(&self, context: &Context) -> Result<()> {
        let take = || {
            let one_less = |available: usize| available.checked_sub(1);
            self.available.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_less).is_ok()
        };
        if take() {
            return Ok(());
        }
        self.reclaim(context);
        if take() {
            return Ok(());
        }
        let (budget, ordinal) = (context.chip.event_budget(), context.ordinal);
        Err(Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "all {budget} events of ascend:{ordinal} are in use; wait for some, and drop them"
            ),
        ))
    }

    fn return_slot(&self) {
        self.available.fetch_add(1, Ordering::Relaxed);
    }
}

/// Takes the events that have been reached off `list`, and all of them if the device is lost.
fn remove_reached(list: &Mutex<Vec<Arc<RawEvent>>>) -> Result<()> {
    let mut outcome = Ok(());
    lock(list).retain(|event| match event.poll() {
        Ok(reached) => !reached,
        Err(error) => {
            let keep = error.kind() != ErrorKind::DeviceLost;
            outcome = Err(error);
            keep
        }
    });
    outcome
}

/// One ACL event. It is recorded once, since only newer releases define recording it again.
struct RawEvent {
    context: &'static Context,
    handle: Handle,
    reached: AtomicBool,
    /// Whether it may be destroyed before a stream that waits for it has got past that wait.
    may_destroy_while_awaited: bool,
    /// An event that must last until this one has been reached.
    keeps_alive: Option<Arc<RawEvent>>,
}

impl RawEvent {
    fn create(context: &'static Context, timing: Timing) -> Result<Self> {
        context.events.take_slot(context)?;
        let created = context.run(|acl| create(acl, &context.chip, timing));
        let (handle, may_destroy_while_awaited) =
            created.inspect_err(|_| context.events.return_slot())?;
        Ok(Self {
            context,
            handle,
            reached: false.into(),
            may_destroy_while_awaited,
            keeps_alive: None,
        })
    }

    fn record(&self, stream: Handle) -> Result<()> {
        // SAFETY: the event is new, and the stream is a live one of this context.
        self.context.run(|acl| unsafe { acl.aclrtRecordEvent(self.handle.0, stream.0) })
    }

    fn is_reached(&self) -> bool {
        self.reached.load(Ordering::Acquire)
    }

    fn poll(&self) -> Result<bool> {
        if self.is_reached() {
            return Ok(true);
        }
        // On older chips only a wait makes ACL look for failed work. It now returns at once.
        self.context.run(|acl| Ok(query(acl, self.handle)? && self.wait(acl).map(|()| true)?))
    }

    fn wait(&self, acl: &Driver) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { acl.aclrtSynchronizeEvent(self.handle.0) }?;
        self.reached.store(true, Ordering::Release);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        if self.context.chip.halts_at_failures() {
            return self.context.run(|acl| self.wait(acl));
        }
        // These chips' events are timed, and ACL's wait for a pending timed event may wait for later
        // work on the stream too. ACL's wait for any other event is a loop like this one.
        let mut polls = 0;
        while !self.poll()? {
            if polls < POLLS_BEFORE_SLEEPING {
                polls += 1;
                thread::yield_now();
            } else {
                thread::sleep(POLL_INTERVAL);
            }
        }
        Ok(())
    }
}

/// Makes an event, and says whether it may be destroyed while a stream still waits for it.
fn create(acl: &Driver, chip: &Chip, timing: Timing) -> Result<(Handle, bool)> {
    let is_timed = timing == Timing::Timed || !chip.halts_at_failures();
    let flags = if is_timed { ACL_EVENT_SYNC | ACL_EVENT_TIME_LINE } else { ACL_EVENT_SYNC };
    // SAFETY: it writes one handle.
    match Handle::new(|out| unsafe { acl.aclrtCreateEventExWithFlag(out, flags) }) {
        // The oldest releases have no flag for waiting, but a plain event does everything.
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            // SAFETY: as above.
            Ok((Handle::new(|out| unsafe { acl.aclrtCreateEvent(out) })?, false))
        }
        created => Ok((created?, true)),
    }
}

/// Whether a live event has been reached.
fn query(acl: &Driver, event: Handle) -> Result<bool> {
    let mut status = u32::MAX;
    if acl.aclrtQueryEventStatus.is_some() {
        // SAFETY: the event is alive; it writes one enum.
        unsafe { acl.aclrtQueryEventStatus(event.0, &mut status) }?;
        Ok(status == ACL_EVENT_RECORDED_STATUS_COMPLETE)
    } else {
        // SAFETY: as above.
        unsafe { acl.aclrtQueryEvent(event.0, &mut status) }?;
        Ok(status == ACL_EVENT_STATUS_COMPLETE)
    }
}

/// Blocks until the work on a live `stream` has ended, on a lost device too, and leaves the error of
/// a failed task on the stream. Its short-lived event is outside the budget.
pub(crate) fn wait_for_stream(context: &Context, stream: Handle) -> Result<()> {
    context.run_even_if_lost(|acl| {
        let (event, _) = create(acl, &context.chip, Timing::Untimed)?;
        // SAFETY: the event is new, and nothing else knows of it.
        unsafe {
            let waited = acl
                .aclrtRecordEvent(event.0, stream.0)
                .and_then(|()| acl.aclrtSynchronizeEvent(event.0));
            waited.and(acl.aclrtDestroyEvent(event.0))
        }
    })
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and ACL allows destroying it while it is pending.
        self.context.release(|acl| unsafe { acl.aclrtDestroyEvent(self.handle.0) });
        self.context.events.return_slot();
    }
}

pub(crate) struct Event(Arc<RawEvent>);

impl Event {
    pub(crate) fn record(
        context: &'static Context,
        stream: Handle,
        timing: Timing,
    ) -> Result<Self> {
        let event = RawEvent::create(context, timing)?;
        event.record(stream)?;
        Ok(Self(Arc::new(event)))
    }

    pub(crate) fn context(&self) -> &'static Context {
        self.0.context
    }

    /// Makes `stream`, which is of the same device, wait for this event.
    pub(crate) fn make_stream_wait(&self, stream: Handle) -> Result<()> {
        if self.0.is_reached() {
            return Ok(());
        }
        if self.0.may_destroy_while_awaited {
            return self.queue_wait(stream);
        }
        // A second event, behind the wait, tells when the stream has done with this one.
        let context = self.context();
        let mut guard = RawEvent::create(context, Timing::Untimed)?;
        guard.keeps_alive = Some(Arc::clone(&self.0));
        self.queue_wait(stream)?;
        if guard.record(stream).is_err() {
            return wait_for_stream(context, stream);
        }
        lock(&context.events.abandoned).push(Arc::new(guard));
        Ok(())
    }

    fn queue_wait(&self, stream: Handle) -> Result<()> {
        let mut awaited = lock(&self.context().events.awaited);
        // SAFETY: both are alive, and the event was made for this.
        self.context().run(|acl| unsafe { acl.aclrtStreamWaitEvent(stream.0, self.0.handle.0) })?;
        awaited.push(Arc::clone(&self.0));
        Ok(())
    }

    fn check_awaited(&self) -> Result<()> {
        self.context().events.check_awaited(self.context())
    }
}

// SAFETY: completion is reported only after `aclrtSynchronizeEvent` has succeeded, for this event
// and for every finished one that a stream was made to wait for, and the failure callback has still
// not marked the device as lost.
unsafe impl hal::Event for Event {
    fn is_complete(&self) -> Result<bool> {
        Ok(self.0.poll()? && self.check_awaited().map(|()| true)?)
    }

    fn synchronize(&self) -> Result<()> {
        if !self.0.is_reached() {
            self.0.synchronize()?;
        }
        self.check_awaited()
    }

    fn elapsed_since(&self, start: &dyn hal::Event) -> Result<Duration> {
        let start = start.downcast_ref::<Self>().filter(|start| start.context().is(self.context()));
        let start = start.ok_or_else(|| Error::invalid("the events are of different devices"))?;
        let (start, end, mut ms) = (start.0.handle.0, self.0.handle.0, 0.0);
        // SAFETY: both events are alive; it writes one float.
        self.context().run(|acl| unsafe { acl.aclrtEventElapsedTime(&mut ms, start, end) })?;
        Ok(Duration::try_from_secs_f32(ms / 1000.0).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(false) = self.0.poll() {
            lock(&self.context().events.abandoned).push(Arc::clone(&self.0));
        }
    }
}
