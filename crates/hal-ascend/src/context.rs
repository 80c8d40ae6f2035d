//! A device's default context, and making it current for the length of a call.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use hal::{Error, ErrorKind, Result};

use crate::callbacks;
use crate::chip::Chip;
use crate::driver::sys::ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
use crate::driver::{Driver, Handle, lock, status};
use crate::event::EventTracker;

/// What everything on one device shares.
///
/// It lasts as long as the process. ACL cannot return a thread to having no context, so any thread
/// that has called in may still have this one current, and resetting the device would leave it
/// dangling there.
pub(crate) struct Context {
    pub(crate) driver: &'static Driver,
    pub(crate) chip: Chip,
    pub(crate) ordinal: i32,
    pub(crate) handle: Handle,
    pub(crate) events: EventTracker,
    /// The devices to which access has been enabled from this one.
    peers: Mutex<Vec<i32>>,
    /// The first error that lost the device. ACL may report it only once.
    lost: OnceLock<Error>,
    /// Whether another library has reset the device. Its handles and addresses may since have been
    /// given out again, so none of them is passed to ACL any more, not even to free it.
    was_reset: AtomicBool,
}

impl Context {
    /// The context of a device that exists. The first call sets the device.
    pub(crate) fn of(driver: &'static Driver, ordinal: i32) -> Result<&'static Self> {
        static ALL: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());
        static HAS_CALLBACKS: OnceLock<()> = OnceLock::new();
        let mut all = lock(&ALL);
        if let Some(context) = all.iter().find(|context| context.ordinal == ordinal) {
            return Ok(context);
        }
        driver.initialise()?;
        if HAS_CALLBACKS.get().is_none() {
            callbacks::register(driver)?;
            HAS_CALLBACKS.get_or_init(|| ());
        }
        let chip = Chip::detect(driver)?;
        let _restore = Binding { driver, previous: driver.current_context()?.map(Handle) };
        // SAFETY: the device exists.
        unsafe { driver.aclrtSetDevice(ordinal) }?;
        // SAFETY: it writes one handle.
        let handle = Handle::new(|out| unsafe { driver.aclrtGetCurrentContext(out) });
        let handle = handle.inspect_err(|_| {
            // SAFETY: this drops only the reference taken just now.
            let _ = unsafe { driver.aclrtResetDevice(ordinal) };
        })?;
        let context = Box::leak(Box::new(Self {
            driver,
            events: EventTracker::new(chip.event_budget()),
            chip,
            ordinal,
            handle,
            peers: Mutex::default(),
            lost: OnceLock::new(),
            was_reset: false.into(),
        }));
        callbacks::add_listener(context);
        all.push(context);
        Ok(context)
    }

    /// Runs `calls` in this context, unless the device is lost.
    pub(crate) fn run<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        self.check()?;
        self.run_even_if_lost(calls)
    }

    /// Runs `calls` in this context, to wait for work or to free something.
    pub(crate) fn run_even_if_lost<T>(
        &self,
        calls: impl FnOnce(&Driver) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.bind().and_then(|_binding| calls(self.driver));
        outcome.map_err(|error| self.check_for_loss(error))
    }

    /// Runs `calls` with this thread's capture mode relaxed. While any thread captures a graph in
    /// global mode, a blocking call would otherwise fail and invalidate that capture.
    pub(crate) fn run_relaxed<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        self.run(|acl| {
            let mut mode = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
            // SAFETY: it swaps one valid mode for another.
            let mut exchange = || unsafe { acl.aclmdlRICaptureThreadExchangeMode(&mut mode) };
            match exchange() {
                Err(error) if error.kind() == ErrorKind::Unsupported => calls(acl),
                Err(error) => Err(error),
                Ok(()) => {
                    let outcome = calls(acl);
                    let restored = exchange();
                    outcome.and_then(|value| restored.map(|()| value))
                }
            }
        })
    }

    /// Runs the caller's code in this context. That code may go on to make another one current.
    pub(crate) fn run_user_code(&self, body: impl FnOnce()) -> Result<()> {
        self.check()?;
        let mut binding = self.bind().map_err(|error| self.check_for_loss(error))?;
        binding.previous.get_or_insert(self.handle);
        body();
        Ok(())
    }

    /// Runs `calls`, which give something back to ACL, from a destructor.
    pub(crate) fn release(&self, calls: impl FnOnce(&Driver) -> Result<()>) {
        // No caller is left to try again.
        let binding = self.bind().or_else(|_| self.bind());
        if let Err(error) = binding.and_then(|_binding| calls(self.driver)) {
            let error = self.check_for_loss(error);
            tracing::debug!(ordinal = self.ordinal, %error, "ACL did not take a resource back");
        }
    }

    /// Fails with the first cause if the device is lost.
    pub(crate) fn check(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |cause| Err(self.check_for_loss(cause.clone())))
    }

    /// Marks the device as lost if `error` says that it is, and then returns the first cause.
    fn check_for_loss(&self, error: Error) -> Error {
        if status::is_reset(&error) {
            self.was_reset.store(true, Ordering::Release);
        }
        if error.kind() != ErrorKind::DeviceLost {
            return error;
        }
        let cause = self.mark_lost(error);
        // The tasks behind a failed one still run, but whoever hears of the loss will free their
        // memory. So they end first.
        if let Ok(_binding) = self.bind() {
            // SAFETY: it takes no argument.
            _ = unsafe { self.driver.aclrtSynchronizeDevice() };
        }
        cause
    }

    /// Marks the device as lost, and returns the first cause. It does not call ACL.
    pub(crate) fn mark_lost(&self, cause: Error) -> Error {
        self.lost.get_or_init(|| cause).clone()
    }

    /// Marks the device as reset by another library, and so lost. It does not call ACL.
    pub(crate) fn mark_reset(&self) {
        self.was_reset.store(true, Ordering::Release);
        self.mark_lost(reset_error());
    }

    /// Whether this device's streams may touch `other`'s memory.
    pub(crate) fn reaches(&self, other: &Self) -> bool {
        self.is(other) || (self.has_enabled(other) && other.has_enabled(self))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        self.ordinal == other.ordinal
    }

    /// Enables access from this device to `peer`, once. It is never disabled, because another
    /// library may have come to rely on it.
    pub(crate) fn enable_access_to(&self, peer: &Self) -> Result<()> {
        let mut peers = lock(&self.peers);
        if peers.contains(&peer.ordinal) {
            return Ok(());
        }
        self.run(|acl| {
            let mut can = 0;
            if self.chip.may_have_peers() {
                // SAFETY: it writes one integer, and both devices exist.
                unsafe { acl.aclrtDeviceCanAccessPeer(&mut can, self.ordinal, peer.ordinal) }?;
            }
            if can == 0 {
                let (from, to) = (self.ordinal, peer.ordinal);
                return Err(Error::unsupported(format!("ascend:{from} cannot reach ascend:{to}")));
            }
            // SAFETY: the peer is another device, and the flags must be zero.
            unsafe { acl.aclrtDeviceEnablePeerAccess(peer.ordinal, 0) }
        })?;
        peers.push(peer.ordinal);
        Ok(())
    }

    fn has_enabled(&self, peer: &Self) -> bool {
        lock(&self.peers).contains(&peer.ordinal)
    }

    fn bind(&self) -> Result<Binding> {
        let driver = self.driver;
        if self.was_reset.load(Ordering::Acquire) {
            return Err(reset_error());
        }
        let previous = driver.current_context()?.map(Handle);
        if previous == Some(self.handle) {
            return Ok(Binding { driver, previous: None });
        }
        // SAFETY: this crate's reference keeps the context alive.
        unsafe { driver.aclrtSetCurrentContext(self.handle.0) }?;
        Ok(Binding { driver, previous })
    }
}

fn reset_error() -> Error {
    Error::new(ErrorKind::DeviceLost, status::WAS_RESET)
}

/// Puts the thread's previous context back when dropped.
struct Binding {
    driver: &'static Driver,
    previous: Option<Handle>,
}

impl Drop for Binding {
    fn drop(&mut self) {
        let Some(previous) = self.previous else { return };
        // SAFETY: it was current on this thread when the call began.
        if let Err(error) = unsafe { self.driver.aclrtSetCurrentContext(previous.0) } {
            tracing::warn!(%error, "cannot restore this thread's ACL context");
        }
    }
}
