//! The host's backend, posing as a small card, with one flaw.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use hal::{
    Allocator, Buffer, BufferFlags, Capabilities, DeviceInfo, Error, ErrorKind, Event, Kind,
    Memcpy, Native, Place, Request, Result, Support, Timing,
};
use hal_conformance::{Hooks, HostHooks, Subject};
use memhal::Launch;

const MEMORY: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Flaw {
    None,
    /// A queue goes ahead without the event that it was told to wait for.
    DropsWaits,
    /// A wait holds up the caller instead of the queue.
    BlocksInWaits,
    /// Events are complete from the start.
    EarlyEvents,
    /// An event that is recorded again stays complete.
    StaleReusedEvents,
    /// Copies of over 4 KiB lose their last byte.
    ShortCopies,
    /// Fills write one byte too many, where the buffer has one.
    LongFills,
    /// Fills of pinned memory are made at once, on the calling thread.
    EagerHostFills,
    /// Only a queue's `synchronize` reports failed work, and events do not.
    SilentEvents,
    /// A quarter of each device buffer is never counted as free again.
    LeaksALittle,
    /// Pinned memory is never freed.
    LeaksPinned,
    /// Device memory is never counted as free again.
    Leaks,
    /// New buffers are flagged as zeroed, and are not.
    DirtyZeros,
    /// It declares an ability that it lacks.
    Claims(Capabilities),
    PanicsInFills,
    HangsInFills,
}

pub(crate) fn subject(flaw: Flaw) -> Subject {
    without_hooks(flaw).with_hooks(HostHooks::for_device)
}

/// The card with only a hook to make work fail, which the host's hooks lack.
pub(crate) fn failing(flaw: Flaw) -> Subject {
    struct FailHook;

    impl Hooks for FailHook {
        fn fail(&self, launch: &Launch<'_>) -> Result<()> {
            // SAFETY: a queue's handle is the address of its flag, and the launch keeps it alive.
            let has_failed = unsafe { &*launch.raw_stream().cast::<AtomicBool>() };
            has_failed.store(true, Ordering::SeqCst);
            Ok(())
        }
    }

    without_hooks(flaw).with_hooks(|_| Ok(Box::new(FailHook)))
}

pub(crate) fn without_hooks(flaw: Flaw) -> Subject {
    let mut info = hal_host::info();
    info.id = "flawed:0".into();
    info.total_memory = Some(MEMORY);
    info.capabilities =
        Capabilities::POINTERS | Capabilities::HOST_FUNCTIONS | Capabilities::SHARES_HOST_MEMORY;
    if let Flaw::Claims(capability) = flaw {
        info.capabilities |= capability;
    }
    if flaw == Flaw::LeaksALittle {
        info.capabilities -= Capabilities::SHARES_HOST_MEMORY;
    }
    let used = Arc::default();
    let open = move || -> Result<Box<dyn Allocator>> {
        let (info, used) = (info.clone(), Arc::clone(&used));
        Ok(Box::new(Card { host: hal_host::open(), info, used, flaw }))
    };
    Subject::new(open).unwrap()
}

struct Card {
    host: Box<dyn Allocator>,
    info: DeviceInfo,
    used: Arc<AtomicUsize>,
    flaw: Flaw,
}

// SAFETY: it is the host's backend. No flaw reaches outside a buffer, and where one hides work from
// its caller, no memory is ever freed.
unsafe impl Allocator for Card {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, request: Request) -> Result<Box<dyn Buffer>> {
        if matches!(request.kind, Kind::Mapped | Kind::Managed) || request.write_combined {
            return Err(Error::unsupported("the card has none"));
        }
        let charge = if request.kind == Kind::Device { request.size } else { 0 };
        if charge > self.available_memory()? {
            return Err(Error::new(ErrorKind::OutOfMemory, "the card is full"));
        }
        let host = Arc::<dyn Buffer>::from(self.host.allocate(request)?);
        let leaks = self.flaw == Flaw::LeaksPinned && request.kind == Kind::Pinned;
        if leaks || matches!(self.flaw, Flaw::DropsWaits | Flaw::EarlyEvents) {
            std::mem::forget(Arc::clone(&host));
        }
        if self.flaw == Flaw::DirtyZeros {
            // SAFETY: the buffer is new, and has that many bytes.
            unsafe { host.host_address().unwrap().write_bytes(1, request.size) };
        }
        self.used.fetch_add(charge, Ordering::Relaxed);
        Ok(Box::new(Block { host, charge, used: Arc::clone(&self.used), flaw: self.flaw }))
    }

    fn create_queue(&self) -> Result<Box<dyn Memcpy>> {
        let host = self.host.create_queue()?;
        Ok(Box::new(Queue { host, has_failed: false.into(), flaw: self.flaw }))
    }

    fn copy_support(&self, dst: Place<'_>, src: Place<'_>) -> Support {
        self.host.copy_support(dst, src)
    }

    fn available_memory(&self) -> Result<usize> {
        Ok(MEMORY.saturating_sub(self.used.load(Ordering::Relaxed)))
    }
}

struct Block {
    host: Arc<dyn Buffer>,
    charge: usize,
    used: Arc<AtomicUsize>,
    flaw: Flaw,
}

// SAFETY: as for `Card`.
unsafe impl Buffer for Block {
    fn size(&self) -> usize {
        self.host.size()
    }

    fn flags(&self) -> BufferFlags {
        if self.flaw == Flaw::DirtyZeros { BufferFlags::ZEROED } else { self.host.flags() }
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        self.host.host_address()
    }

    fn native(&self) -> Option<Native> {
        self.host.native()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let leaked = match self.flaw {
            Flaw::Leaks => self.charge,
            Flaw::LeaksALittle => self.charge / 4,
            _ => 0,
        };
        self.used.fetch_sub(self.charge - leaked, Ordering::Relaxed);
    }
}

struct Queue {
    host: Box<dyn Memcpy>,
    /// Whether work has failed that `synchronize` has yet to report.
    has_failed: AtomicBool,
    flaw: Flaw,
}

/// An event behind failed work.
struct FailedEvent;

fn failure<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Driver, "a task failed"))
}

// SAFETY: it never reports completion.
unsafe impl Event for FailedEvent {
    fn is_complete(&self) -> Result<bool> {
        failure()
    }

    fn synchronize(&self) -> Result<()> {
        failure()
    }
}

struct Mark(Box<dyn Event>);

// SAFETY: as for `Card`.
unsafe impl Event for Mark {
    fn is_complete(&self) -> Result<bool> {
        self.0.is_complete()
    }

    fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    fn elapsed_since(&self, start: &dyn Event) -> Result<Duration> {
        self.0.elapsed_since(start.downcast_ref::<Self>().map_or(start, |mark| &*mark.0))
    }

    fn is_reusable(&self) -> bool {
        true
    }
}

impl Queue {
    fn mark(&self) -> Result<Mark> {
        if self.flaw == Flaw::EarlyEvents {
            return hal_host::open().create_queue()?.record(Timing::Untimed).map(Mark);
        }
        if self.has_failed.load(Ordering::SeqCst) && self.flaw != Flaw::SilentEvents {
            return Ok(Mark(Box::new(FailedEvent)));
        }
        self.host.record(Timing::Untimed).map(Mark)
    }
}

// SAFETY: as for `Card`.
unsafe impl Memcpy for Queue {
    unsafe fn copy(&self, dst: Place<'_>, src: Place<'_>, size: usize) -> Result<()> {
        let lost = usize::from(self.flaw == Flaw::ShortCopies && size > 4096);
        // SAFETY: the caller's terms cover a shorter copy.
        unsafe { self.host.copy(dst, src, size - lost) }
    }

    unsafe fn fill(&self, dst: &dyn Buffer, mut range: Range<usize>, pattern: &[u8]) -> Result<()> {
        match self.flaw {
            Flaw::LongFills if pattern.len() == 1 => range.end = dst.size().min(range.end + 1),
            Flaw::EagerHostFills
                if dst.downcast_ref::<Block>().is_some_and(|it| it.charge == 0) =>
            {
                let idle = hal_host::open().create_queue()?;
                // SAFETY: the caller's terms, but for the order. The stream that it overtakes is stalled.
                return unsafe { idle.fill(dst, range, pattern) }.and(idle.synchronize());
            }
            Flaw::PanicsInFills => panic!("the driver fell over"),
            Flaw::HangsInFills => loop {
                std::thread::park();
            },
            _ => {}
        }
        // SAFETY: the range is still within the buffer.
        unsafe { self.host.fill(dst, range, pattern) }
    }

    fn record(&self, _timing: Timing) -> Result<Box<dyn Event>> {
        Ok(Box::new(self.mark()?))
    }

    fn record_again(&self, event: &mut dyn Event) -> Result<()> {
        if self.flaw != Flaw::StaleReusedEvents {
            *(event as &mut dyn Any).downcast_mut().unwrap() = self.mark()?;
        }
        Ok(())
    }

    fn wait(&self, event: &dyn Event) -> Result<()> {
        let event = event.downcast_ref::<Mark>().map_or(event, |mark| &*mark.0);
        if event.downcast_ref::<FailedEvent>().is_some() {
            self.has_failed.store(true, Ordering::SeqCst);
            return Ok(());
        }
        match self.flaw {
            Flaw::DropsWaits => Ok(()),
            Flaw::BlocksInWaits => event.synchronize(),
            _ => self.host.wait(event),
        }
    }

    fn synchronize(&self) -> Result<()> {
        self.host.synchronize()?;
        if self.has_failed.swap(false, Ordering::SeqCst) { failure() } else { Ok(()) }
    }

    fn native(&self) -> *mut c_void {
        self.has_failed.as_ptr().cast()
    }

    fn call(&self, function: Box<dyn FnOnce() + Send>) -> Result<()> {
        self.host.call(function)
    }
}
