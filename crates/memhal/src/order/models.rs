//! The timeline and the tracker, with threads that race.

use std::ops::Range;
use std::sync::Arc;

use hal::{
    Access, Allocator, Buffer, DeviceClass, DeviceInfo, Error, ErrorKind, Event, Memcpy, Place,
    QueueOptions, Request, Result, Support, Timing,
};

use super::{Fences, Timeline, Tracker, Zeroing};
use crate::driver::{OwnedQueue, RawDevice};
use crate::sys::sync::atomic::{AtomicBool, Ordering};
use crate::sys::sync::{UnsafeCell, model, thread};

/// A device whose queues start with a failure, which they forget once they have reported it.
struct Device(DeviceInfo);
struct Queue(AtomicBool);
struct Mark(bool);

fn verdict(has_failed: bool) -> Result<()> {
    if has_failed { Err(Error::new(ErrorKind::Driver, "it failed")) } else { Ok(()) }
}

// SAFETY: it has no memory.
unsafe impl Allocator for Device {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn allocate(&self, _: Request) -> Result<Box<dyn Buffer>> {
        Err(Error::unsupported("it has no memory"))
    }

    fn create_queue(&self) -> Result<Box<dyn Memcpy>> {
        Ok(Box::new(Queue(AtomicBool::new(true))))
    }

    fn copy_support(&self, _: Place<'_>, _: Place<'_>) -> Support {
        Support::No
    }
}

// SAFETY: it does no work.
unsafe impl Memcpy for Queue {
    unsafe fn copy(&self, _: Place<'_>, _: Place<'_>, _: usize) -> Result<()> {
        Err(Error::unsupported("it has no memory"))
    }

    unsafe fn fill(&self, _: &dyn Buffer, _: Range<usize>, _: &[u8]) -> Result<()> {
        Err(Error::unsupported("it has no memory"))
    }

    fn record(&self, _: Timing) -> Result<Box<dyn Event>> {
        Ok(Box::new(Mark(self.0.load(Ordering::SeqCst))))
    }

    fn wait(&self, _: &dyn Event) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        verdict(self.0.swap(false, Ordering::SeqCst))
    }
}

// SAFETY: there is no work before it.
unsafe impl Event for Mark {
    fn is_complete(&self) -> Result<bool> {
        verdict(self.0).map(|()| true)
    }

    fn synchronize(&self) -> Result<()> {
        verdict(self.0)
    }
}

/// It is never dropped, which would start the free thread.
fn failing_timeline() -> &'static Timeline {
    let info = DeviceInfo::new("model", "model", DeviceClass::Discrete);
    let device = RawDevice::new(Box::new(Device(info)), None).unwrap();
    Box::leak(Box::new(Timeline::new(
        OwnedQueue::create(&device, QueueOptions::default()).unwrap(),
    )))
}

#[test]
fn a_failure_that_another_thread_sees_late_is_not_charged_to_later_work() {
    model(3, || {
        let timeline = failing_timeline();
        let failed = timeline.fence();
        let seen_late = failed.clone();
        let other = thread::spawn(move || seen_late.wait().and(seen_late.outcome()));
        failed.wait().unwrap();
        assert!(failed.outcome().is_err() && timeline.take_failure().is_err());
        let healthy = timeline.fence();
        assert!(other.join().unwrap().is_err());
        healthy.wait().unwrap();
        assert!(healthy.outcome().is_ok() && timeline.take_failure().is_ok());
    });
}

#[test]
fn work_that_is_queued_behind_a_failure_fails_whoever_finds_it() {
    model(3, || {
        let timeline = failing_timeline();
        let (failed, ticket) = (timeline.fence(), timeline.ticket());
        let other = thread::spawn(move || failed.wait());
        let behind = timeline.fence_after(ticket);
        behind.wait().unwrap();
        assert!(behind.outcome().is_err());
        other.join().unwrap().unwrap();
    });
}

struct Memory {
    tracker: Tracker,
    /// How often the zeros have been written.
    zeroings: UnsafeCell<u8>,
}

// SAFETY: loom fails the model on any race.
unsafe impl Sync for Memory {}

impl Memory {
    /// Reads as a blocking call does.
    fn read(&self) -> u8 {
        while !self.tracker.is_clear(Access::Read) {
            let hazards = self.tracker.hazards(Access::Read);
            hazards.fences().try_for_each(|fence| fence.wait()).unwrap();
            if hazards.zeroing == Zeroing::Needed
                && let Some(claim) = self.tracker.begin_zeroing()
            {
                // SAFETY: the claim keeps the others out.
                self.zeroings.with_mut(|count| unsafe { *count += 1 });
                claim.finish(Fences::new());
            }
        }
        // SAFETY: the tracker is clear for reading.
        self.zeroings.with(|count| unsafe { *count })
    }
}

#[test]
fn racing_readers_zero_once_and_both_see_it() {
    model(3, || {
        let tracker = Tracker::new(Fences::new(), Zeroing::Needed);
        let memory = Arc::new(Memory { tracker, zeroings: UnsafeCell::new(0) });
        let shared = Arc::clone(&memory);
        let other = thread::spawn(move || shared.read());
        assert_eq!((memory.read(), other.join().unwrap()), (1, 1));
    });
}
