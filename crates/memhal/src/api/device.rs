//! Devices.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Allocator, DeviceInfo, Result};

use crate::driver::RawDevice;
use crate::pool::{Pool, Settings};

/// A processor with memory: a GPU, an NPU, or the host.
///
/// A device stands for a driver's context (on CUDA, the primary one) and for the pool that its
/// allocations come from. Its own calls block. To queue work behind the caller, make a
/// [`Stream`](crate::Stream).
///
/// ```
/// use memhal::{Device, Kind};
///
/// let device = Device::best()?;
/// println!("{device} is {}", device.info().name);
///
/// let counts = device.alloc::<u32>(4, Kind::Device)?;
/// assert_eq!(counts.to_vec()?, [0; 4]);
/// assert_eq!(counts.device(), &device);
/// # Ok::<(), memhal::Error>(())
/// ```
///
/// # Sharing and dropping
///
/// Clones are cheap and equal, and so is a device opened twice by name. No thread has a current device:
/// each call binds the context that it needs, and restores the previous one. Memory and streams keep
/// their device alive, so they can be dropped in any order, on any thread.
///
/// # Losing a device
///
/// After an error that its driver cannot recover from, every call on a device, its memory and its
/// streams gives [`DeviceLost`] with the first cause. Other devices go on working.
#[doc(alias = "CUcontext", alias = "cl_context", alias = "aclrtContext")]
#[derive(Clone)]
#[repr(transparent)]
pub struct Device(pub(super) Arc<Pool>);

// A panic leaves none of its state half-changed, and nor does it a backend's.
impl std::panic::UnwindSafe for Device {}
impl std::panic::RefUnwindSafe for Device {}

impl Device {
    /// Makes a device of a backend that memhal does not know, or of one that the caller set up.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if `MEMHAL_POOL` has an unknown value, or the file that `MEMHAL_ALLOC_LOG`
    /// names cannot be written.
    pub fn from_backend(allocator: Box<dyn Allocator>) -> Result<Self> {
        Pool::new(RawDevice::new(allocator, None)?, Settings::from_environment()?).map(Self)
    }

    /// Returns the device's name, limits and capabilities.
    #[doc(alias = "cudaGetDeviceProperties", alias = "clGetDeviceInfo")]
    #[inline]
    pub fn info(&self) -> &DeviceInfo {
        self.raw().info()
    }

    /// Returns the driver's estimate of the free bytes of device memory.
    ///
    /// It is advice: on a device that shares the host's memory, a larger request may well succeed.
    ///
    /// # Errors
    ///
    /// [`Unsupported`] if the driver does not tell.
    #[doc(alias = "cudaMemGetInfo", alias = "cuMemGetInfo", alias = "aclrtGetMemInfo")]
    pub fn available_memory(&self) -> Result<usize> {
        self.raw().available_memory()
    }

    /// Returns the driver's context: a `CUcontext`, a `cl_context` or an `aclrtContext`. Null on the host.
    pub fn raw_context(&self) -> *mut c_void {
        self.raw().native_context()
    }

    #[inline]
    pub(super) fn of(pool: &Arc<Pool>) -> &Self {
        // SAFETY: `Device` is a transparent wrapper of that type.
        unsafe { &*std::ptr::from_ref(pool).cast() }
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.0
    }

    #[inline]
    pub(crate) fn raw(&self) -> &Arc<RawDevice> {
        self.0.device()
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

/// Shows the name that opens the device, such as `cuda:0`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.info().id)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.info().id).field(&self.info().name).finish()
    }
}
