//! Zero-copy import of descriptors, by Khronos's `cl_khr_external_memory`.

use std::ffi::c_void;
#[cfg(unix)]
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::ptr::{NonNull, null, null_mut};

use cl3::ext::{
    CL_EXTERNAL_MEMORY_HANDLE_DMA_BUF_KHR, CL_EXTERNAL_MEMORY_HANDLE_OPAQUE_FD_KHR,
    clEnqueueAcquireExternalMemObjectsKHR_t as Handover,
};
use hal::{Capabilities, Error, Result};
use opencl3::types::{cl_mem, cl_platform_id};

use crate::command::enqueue;
use crate::driver::Driver;
#[cfg(unix)]
use crate::handle::{ClContext, ClMem};
use crate::handle::{ClQueue, Handle};

/// What a descriptor stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(unix), allow(dead_code, reason = "only Unix has descriptors to share"))]
#[repr(u32)]
pub(crate) enum HandleType {
    /// Memory that the same vendor's driver exported, through CUDA or Vulkan.
    Opaque = CL_EXTERNAL_MEMORY_HANDLE_OPAQUE_FD_KHR,
    DmaBuf = CL_EXTERNAL_MEMORY_HANDLE_DMA_BUF_KHR,
}

/// A device's functions for external memory.
#[derive(Clone, Copy)]
pub(crate) struct ExternalMemory {
    acquire: Handover,
    release: Handover,
    pub(crate) capabilities: Capabilities,
}

impl ExternalMemory {
    /// Finds what a device with these `extensions` offers, which may be nothing.
    ///
    /// # Safety
    ///
    /// `platform` is one of `driver`'s.
    pub(crate) unsafe fn find(
        driver: Driver,
        platform: cl_platform_id,
        extensions: &[&str],
    ) -> Self {
        let offers = |extension| cfg!(unix) && extensions.contains(&extension);
        let mut capabilities = Capabilities::empty();
        // Only the UUID shows that an opaque descriptor is this device's.
        let imports = offers("cl_khr_external_memory_opaque_fd") && offers("cl_khr_device_uuid");
        capabilities.set(Capabilities::IMPORT_MEMORY, imports);
        capabilities.set(
            Capabilities::ATTACH_DMA_BUF | Capabilities::ATTACH_UNMAPPED_DMA_BUF,
            offers("cl_khr_external_memory_dma_buf"),
        );
        let nothing = Self { acquire: None, release: None, capabilities: Capabilities::empty() };
        if capabilities.is_empty() || driver.functions.clCreateBufferWithProperties.is_none() {
            return nothing;
        }
        // SAFETY: the platform is the driver's, and the extension gives both functions this type.
        let function = |name| unsafe {
            std::mem::transmute::<Option<NonNull<c_void>>, Handover>(
                driver.extension(platform, name),
            )
        };
        let acquire = function(c"clEnqueueAcquireExternalMemObjectsKHR");
        let release = function(c"clEnqueueReleaseExternalMemObjectsKHR");
        if acquire.is_some() && release.is_some() {
            Self { acquire, release, capabilities }
        } else {
            nothing
        }
    }

    /// Imports the first `size` bytes behind a duplicate of `descriptor`.
    #[cfg(unix)]
    pub(crate) fn import(
        context: &Handle<ClContext>,
        (handle_type, descriptor): (HandleType, BorrowedFd<'_>),
        size: usize,
        flags: opencl3::types::cl_mem_flags,
    ) -> Result<Handle<ClMem>> {
        let duplicate = descriptor.try_clone_to_owned().map_err(|error| {
            Error::new(hal::ErrorKind::Io, format!("cannot duplicate a descriptor: {error}"))
                .with_source(error)
        })?;
        let properties = [handle_type as u64, duplicate.as_raw_fd() as u64, 0];
        let (driver, properties) = (context.driver, properties.as_ptr());
        // SAFETY: the list ends with zero, no host memory is passed, and the new reference is ours.
        let handle = unsafe {
            let raw = crate::driver::create!(
                driver,
                clCreateBufferWithProperties(context.raw(), properties, flags, size, null_mut())
            )?;
            Handle::new(driver, raw)
        };
        // The driver owns the descriptor once it has succeeded.
        _ = duplicate.into_raw_fd();
        Ok(handle)
    }

    /// Lets the context's queues use `memory`.
    ///
    /// # Safety
    ///
    /// `memory` is an import in the context of `queue`, and is not acquired.
    pub(crate) unsafe fn acquire(self, queue: &Handle<ClQueue>, memory: cl_mem) -> Result<()> {
        // SAFETY: the terms are the caller's.
        unsafe { hand_over("clEnqueueAcquireExternalMemObjectsKHR", self.acquire, queue, memory) }
    }

    /// Lets everything else use `memory`.
    ///
    /// # Safety
    ///
    /// `memory` is an import in the context of `queue`, which is acquired and idle.
    pub(crate) unsafe fn release(self, queue: &Handle<ClQueue>, memory: cl_mem) -> Result<()> {
        // SAFETY: the terms are the caller's.
        unsafe { hand_over("clEnqueueReleaseExternalMemObjectsKHR", self.release, queue, memory) }
    }
}

/// # Safety
///
/// `function` may be called on `memory`.
unsafe fn hand_over(
    name: &'static str,
    function: Handover,
    queue: &Handle<ClQueue>,
    memory: cl_mem,
) -> Result<()> {
    // SAFETY: the queue is live, and the list is one live buffer.
    let ended = unsafe {
        queue
            .driver
            .call(name, |_| Some(function?(queue.raw(), 1, &memory, 0, null(), null_mut())))?;
        enqueue!(queue, clEnqueueMarkerWithWaitList())
    };
    // Any other kind of error would tell the caller that the buffer has not changed hands.
    ended.and_then(|marker| marker.wait()).map_err(|error| {
        Error::new(hal::ErrorKind::DeviceLost, format!("the driver failed in {name}: {error}"))
    })
}
