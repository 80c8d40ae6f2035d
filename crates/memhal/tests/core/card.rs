//! A simulated discrete card: the host backend, with its device memory hidden from the CPU.

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};

use hal::{Allocator, Buffer, BufferFlags, Event, Memcpy, Native, Place, Request, Support, Timing};
use memhal::{Capabilities, Device, DeviceClass, DeviceInfo, Error, ErrorKind, Kind, Result};

/// The test's hand on the card, and its view of it.
#[derive(Default)]
pub(crate) struct Panel {
    /// The next copy is accepted, and then fails on the device.
    pub(crate) fail_next_copy: AtomicBool,
    pub(crate) is_out_of_events: AtomicBool,
    /// New events say that they can be recorded again.
    pub(crate) reuses_events: AtomicBool,
    /// While any buffer exists, there is no memory for a stream or an event.
    pub(crate) is_full_with_any_buffer: AtomicBool,
    /// Every stream says that it captures a graph.
    pub(crate) is_capturing: AtomicBool,
    /// The events that were recorded meanwhile, which the contract forbids.
    pub(crate) captured_events: AtomicUsize,
    pub(crate) copies: AtomicUsize,
    pub(crate) fills: AtomicUsize,
    /// Bytes that were handed over in ordinary memory.
    pub(crate) unstaged: AtomicUsize,
    pub(crate) pinned: AtomicUsize,
    pub(crate) peak_pinned: AtomicUsize,
    /// From now on no wait succeeds, though the queues run on.
    pub(crate) confirms_nothing: AtomicBool,
    /// New buffers say that freeing them stalls the device.
    pub(crate) has_stalling_frees: AtomicBool,
    pub(crate) hold_next_copy: Hold,
    pub(crate) hold_next_free: Hold,
    pub(crate) hold_next_event_wait: Hold,
    pub(crate) buffers: AtomicUsize,
    pub(crate) queues: AtomicUsize,
    /// The calls that a real backend would pass on to its driver.
    pub(crate) calls: AtomicUsize,
}

/// The next such call says that it has begun, and then waits until the sender of this has been dropped.
type Hold = Mutex<Option<(mpsc::Sender<()>, mpsc::Receiver<()>)>>;

fn pass(hold: &Hold) {
    let hold = hold.lock().unwrap().take();
    if let Some((has_begun, released)) = hold {
        _ = has_begun.send(());
        _ = released.recv();
    }
}

impl Panel {
    fn check_room(&self) -> Result<()> {
        if self.is_full_with_any_buffer.load(SeqCst) && self.buffers.load(SeqCst) > 0 {
            return Err(
                Error::new(ErrorKind::OutOfMemory, "the card is full").with_call("create", 2)
            );
        }
        Ok(())
    }
}

pub(crate) fn open() -> (Device, Arc<Panel>) {
    open_with(|_| {})
}

/// A card whose facts `change` has altered.
pub(crate) fn open_with(change: impl FnOnce(&mut DeviceInfo)) -> (Device, Arc<Panel>) {
    let mut info = DeviceInfo::new("card:0", "simulated card", DeviceClass::Discrete);
    info.capabilities = Capabilities::POINTERS | Capabilities::HOST_FUNCTIONS;
    info.alignment = 64;
    change(&mut info);
    // So that any machine runs copies as a large one does.
    memhal::assume_cores(12.try_into().unwrap());
    let panel = Arc::<Panel>::default();
    let card = Card { host: hal_host::open(), info, panel: Arc::clone(&panel) };
    (Device::from_backend(Box::new(card)).unwrap(), panel)
}

struct Card {
    host: Box<dyn Allocator>,
    info: DeviceInfo,
    panel: Arc<Panel>,
}

// SAFETY: the host backend does the work.
unsafe impl Allocator for Card {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, request: Request) -> Result<Box<dyn Buffer>> {
        assert!(request.size <= self.info.max_allocation, "{request:?} exceeds the cap");
        let pinned = if request.kind == Kind::Pinned { request.size } else { 0 };
        let inner = self.host.allocate(request)?;
        // SAFETY: the buffer is new, and has this many bytes.
        unsafe { inner.host_address().unwrap().write_bytes(0xa5, request.size) };
        self.panel
            .peak_pinned
            .fetch_max(self.panel.pinned.fetch_add(pinned, SeqCst) + pinned, SeqCst);
        self.panel.calls.fetch_add(1, SeqCst);
        self.panel.buffers.fetch_add(1, SeqCst);
        let mut flags = BufferFlags::empty();
        flags.set(BufferFlags::STALLING_FREE, self.panel.has_stalling_frees.load(SeqCst));
        Ok(Box::new(Memory { inner, pinned, flags, panel: Arc::clone(&self.panel) }))
    }

    fn create_queue(&self) -> Result<Box<dyn Memcpy>> {
        self.panel.check_room()?;
        let (inner, panel) = (self.host.create_queue()?, Arc::clone(&self.panel));
        panel.queues.fetch_add(1, SeqCst);
        Ok(Box::new(Queue { inner, has_failed: AtomicBool::new(false), panel }))
    }

    fn accepts_borrowed_memory(&self) -> bool {
        true
    }

    /// The one call that loses the card. Its queues run on, as a real driver's may.
    fn available_memory(&self) -> Result<usize> {
        Err(Error::new(ErrorKind::DeviceLost, "the card has stopped answering"))
    }

    fn copy_support(&self, dst: Place<'_>, src: Place<'_>) -> Support {
        let support = |place| match place {
            Place::Host(_) => Support::Blocking,
            Place::Buffer(buffer, _) => match buffer.downcast_ref::<Memory>() {
                Some(memory) if Arc::ptr_eq(&memory.panel, &self.panel) => Support::Queued,
                _ => Support::No,
            },
        };
        support(dst).min(support(src))
    }
}

struct Memory {
    inner: Box<dyn Buffer>,
    pinned: usize,
    flags: BufferFlags,
    panel: Arc<Panel>,
}

// SAFETY: it tells no more than the host's buffer does.
unsafe impl Buffer for Memory {
    fn size(&self) -> usize {
        self.inner.size()
    }

    fn flags(&self) -> BufferFlags {
        self.flags
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        self.inner.host_address().filter(|_| self.pinned > 0)
    }

    fn native(&self) -> Option<Native> {
        self.inner.native()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        pass(&self.panel.hold_next_free);
        self.panel.buffers.fetch_sub(1, SeqCst);
        self.panel.pinned.fetch_sub(self.pinned, SeqCst);
    }
}

fn unwrapped(buffer: &dyn Buffer) -> &dyn Buffer {
    &*buffer.downcast_ref::<Memory>().unwrap().inner
}

fn verdict(has_failed: bool) -> Result<()> {
    if has_failed { Err(Error::new(ErrorKind::Driver, "the DMA failed")) } else { Ok(()) }
}

struct Queue {
    inner: Box<dyn Memcpy>,
    has_failed: AtomicBool,
    panel: Arc<Panel>,
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.panel.queues.fetch_sub(1, SeqCst);
    }
}

// SAFETY: the host's queue does the work, under the caller's own terms.
unsafe impl Memcpy for Queue {
    unsafe fn copy(&self, dst: Place<'_>, src: Place<'_>, size: usize) -> Result<()> {
        self.panel.calls.fetch_add(1, SeqCst);
        self.panel.copies.fetch_add(1, SeqCst);
        pass(&self.panel.hold_next_copy);
        if self.panel.fail_next_copy.swap(false, SeqCst) {
            self.has_failed.store(true, SeqCst);
            return Ok(());
        }
        let [dst, src] = [dst, src].map(|place| match place {
            Place::Buffer(buffer, offset) => Place::Buffer(unwrapped(buffer), offset),
            Place::Host(_) => {
                self.panel.unstaged.fetch_add(size, SeqCst);
                place
            }
        });
        // SAFETY: the caller's terms.
        unsafe { self.inner.copy(dst, src, size) }
    }

    unsafe fn fill(&self, dst: &dyn Buffer, range: Range<usize>, pattern: &[u8]) -> Result<()> {
        self.panel.calls.fetch_add(1, SeqCst);
        self.panel.fills.fetch_add(1, SeqCst);
        // SAFETY: the caller's terms.
        unsafe { self.inner.fill(unwrapped(dst), range, pattern) }
    }

    fn record(&self, timing: Timing) -> Result<Box<dyn Event>> {
        self.panel.calls.fetch_add(1, SeqCst);
        self.panel.captured_events.fetch_add(self.is_capturing()?.into(), SeqCst);
        self.panel.check_room()?;
        if self.panel.is_out_of_events.load(SeqCst) {
            return Err(Error::new(ErrorKind::OutOfMemory, "no event is left"));
        }
        Ok(Box::new(Mark {
            inner: self.inner.record(timing)?,
            has_failed: self.has_failed.load(SeqCst) || self.panel.confirms_nothing.load(SeqCst),
            panel: Arc::clone(&self.panel),
        }))
    }

    fn record_again(&self, event: &mut dyn Event) -> Result<()> {
        let new: Box<dyn Any> = self.record(Timing::Untimed)?;
        *(event as &mut dyn Any).downcast_mut::<Mark>().unwrap() = *new.downcast().unwrap();
        Ok(())
    }

    fn wait(&self, event: &dyn Event) -> Result<()> {
        self.panel.calls.fetch_add(1, SeqCst);
        let mark = event.downcast_ref::<Mark>().ok_or_else(|| Error::unsupported("foreign"))?;
        self.has_failed.fetch_or(mark.has_failed, SeqCst);
        self.inner.wait(&*mark.inner)
    }

    fn synchronize(&self) -> Result<()> {
        self.panel.calls.fetch_add(1, SeqCst);
        verdict(self.panel.confirms_nothing.load(SeqCst))?;
        self.inner.synchronize().and(verdict(self.has_failed.swap(false, SeqCst)))
    }

    fn call(&self, function: Box<dyn FnOnce() + Send>) -> Result<()> {
        self.inner.call(function)
    }

    fn is_capturing(&self) -> Result<bool> {
        Ok(self.panel.is_capturing.load(SeqCst))
    }
}

struct Mark {
    inner: Box<dyn Event>,
    has_failed: bool,
    panel: Arc<Panel>,
}

// SAFETY: it completes with the host's event.
unsafe impl Event for Mark {
    fn is_complete(&self) -> Result<bool> {
        let is_complete = self.inner.is_complete()?;
        verdict(is_complete && self.has_failed).map(|()| is_complete)
    }

    fn synchronize(&self) -> Result<()> {
        pass(&self.panel.hold_next_event_wait);
        self.inner.synchronize().and(verdict(self.has_failed))
    }

    fn is_reusable(&self) -> bool {
        self.panel.reuses_events.load(SeqCst)
    }
}
