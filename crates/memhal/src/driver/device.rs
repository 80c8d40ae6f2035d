//! A backend's device, and the checks on every call to it.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use hal::{
    Allocator, DeviceInfo, Error, ErrorKind, Event, Memcpy, Place, QueueOptions, Result, Support,
};

use super::FreeQueue;
use super::deferred::Deferred;
use super::health::Health;
use crate::sys::fork::{self, ParentOnly};
use crate::sys::sync::Mutex;
use crate::sys::{cores, exit, host_function, rank};

/// A backend's event. [`RawDevice`] has the calls on it.
pub(crate) struct RawEvent {
    pub(super) backend: ParentOnly<Box<dyn Event>>,
    pub(crate) is_reusable: bool,
}

/// What a device has answered when it was asked for access to another.
struct Peer {
    device: Weak<RawDevice>,
    is_accessible: bool,
}

/// Whoever holds a device's idle memory.
pub(crate) trait IdleMemory: Send + Sync {
    /// Gives the driver what is known to be idle. It waits for no work, and makes no stream or event.
    fn release_at_once(&self);
}

/// A backend's device. The fields drop in order.
pub(crate) struct RawDevice {
    info: DeviceInfo,
    pub(super) health: Health,
    accepts_borrowed_memory: bool,
    peers: Mutex<Vec<Peer>, { rank::LEAF }>,
    idle_memory: OnceLock<Weak<dyn IdleMemory>>,
    pub(super) idle_queues: Deferred<Mutex<Vec<Box<dyn Memcpy>>, { rank::LEAF }>>,
    allocator: Deferred<Box<dyn Allocator>>,
    frees: Arc<FreeQueue>,
}

impl RawDevice {
    /// `frees` is the queue of the same device's earlier openings, if those are known.
    pub(crate) fn new(
        allocator: Box<dyn Allocator>,
        frees: Option<Arc<FreeQueue>>,
    ) -> Result<Arc<Self>> {
        if let Err(forked) = fork::check() {
            std::mem::forget(allocator);
            return Err(forked);
        }
        let info = allocator.info().clone();
        if !cfg!(loom) {
            fork::watch();
            exit::watch(info.backend());
            cores::remember_process_affinity();
        }
        tracing::debug!(device = info.id, name = info.name, "opened");
        let frees = frees.unwrap_or_else(|| FreeQueue::new(&info.id));
        Ok(Arc::new(Self {
            health: Health::new(info.id.clone()),
            info,
            accepts_borrowed_memory: allocator.accepts_borrowed_memory(),
            peers: Mutex::default(),
            idle_memory: OnceLock::new(),
            idle_queues: Deferred::new(&frees, Mutex::default()),
            allocator: Deferred::new(&frees, allocator),
            frees,
        }))
    }

    /// Calls the backend, unless the device cannot be used from here.
    #[inline]
    pub(super) fn call<T>(&self, call: impl FnOnce(&dyn Allocator) -> Result<T>) -> Result<T> {
        self.check()?;
        host_function::check()?;
        self.health.observe(call(&**self.allocator))
    }

    /// As [`call`](Self::call), for a stream or an event, whose memory the driver takes from the device.
    #[inline]
    pub(super) fn call_to_create<T>(
        &self,
        call: impl Fn(&dyn Allocator) -> Result<T>,
    ) -> Result<T> {
        match self.call(&call) {
            // An error that names no call is a backend's own count of events, which memory does not help.
            Err(error) if error.kind() == ErrorKind::OutOfMemory && error.call().is_some() => {
                self.idle_memory.get().and_then(Weak::upgrade).ok_or(error)?.release_at_once();
                self.call(call)
            }
            answer => answer,
        }
    }

    pub(crate) fn set_idle_memory(&self, holder: Weak<dyn IdleMemory>) {
        _ = self.idle_memory.set(holder);
    }

    /// Calls the backend even if the device is lost, to learn that work has ended or to release
    /// something. A lost device's queues may well run on.
    #[inline]
    pub(super) fn call_to_clean_up<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        fork::check()?;
        self.health.observe(call())
    }

    /// Fails if the device is lost, or the process was forked. For work that may need no driver.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.health.check()
    }

    /// Why the device is lost, if it has a queue that could not be proved idle.
    pub(crate) fn unproven_work(&self) -> Option<Error> {
        self.health.unproven_work()
    }

    #[inline]
    pub(crate) fn info(&self) -> &DeviceInfo {
        &self.info
    }

    #[inline]
    pub(crate) fn frees(&self) -> &Arc<FreeQueue> {
        &self.frees
    }

    pub(crate) fn accepts_borrowed_memory(&self) -> bool {
        self.accepts_borrowed_memory
    }

    pub(crate) fn copy_support(&self, dst: Place<'_>, src: Place<'_>) -> Support {
        self.allocator.copy_support(dst, src)
    }

    pub(crate) fn native_context(&self) -> *mut c_void {
        self.allocator.native()
    }

    /// The backend's own device, for a backend's functions that only read it.
    #[cfg(feature = "opencl")]
    pub(crate) fn backend(&self) -> &dyn Allocator {
        &**self.allocator
    }

    pub(super) fn create_queue(&self, options: QueueOptions) -> Result<Box<dyn Memcpy>> {
        self.call_to_create(|device| match device.create_queue_with(options) {
            Err(error) if error.kind() == ErrorKind::Unsupported => device.create_queue(),
            answer => answer,
        })
    }

    pub(crate) fn available_memory(&self) -> Result<usize> {
        self.call(|device| device.available_memory())
    }

    /// Returns true if this device's queues reach the device memory of `other`. It enables that
    /// access if need be.
    pub(crate) fn enable_peer(&self, other: &Arc<RawDevice>) -> bool {
        let is_other = |peer: &Peer| peer.device.as_ptr() == Arc::as_ptr(other);
        if let Some(peer) = self.peers.lock().iter().find(|peer| is_other(peer)) {
            return peer.is_accessible;
        }
        let answer = self.call(|device| device.enable_peer(&**other.allocator));
        tracing::debug!(device = %self, peer = %other, ?answer, "peer access");
        let is_accessible = answer.is_ok();
        let may_pass = answer.is_err_and(|error| error.kind() == ErrorKind::OutOfMemory);
        if !may_pass && host_function::check().is_ok() {
            let mut peers = self.peers.lock();
            peers.retain(|peer| peer.device.strong_count() > 0 && !is_other(peer));
            peers.push(Peer { device: Arc::downgrade(other), is_accessible });
        }
        is_accessible
    }

    /// Returns true if the queue has reached `event`. It never blocks.
    pub(crate) fn query_event(&self, event: &RawEvent) -> Result<bool> {
        self.call_to_clean_up(|| event.backend.is_complete())
    }

    pub(crate) fn wait_for_event(&self, event: &RawEvent) -> Result<()> {
        self.call_to_clean_up(|| event.backend.synchronize())
    }

    /// Both events are timed, complete and of this device.
    pub(crate) fn elapsed_time(&self, start: &RawEvent, end: &RawEvent) -> Result<Duration> {
        self.call(|_| end.backend.elapsed_since(&**start.backend))
    }
}

impl fmt::Display for RawDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.info.id)
    }
}
