//! `cl_khr_external_memory`, for opaque descriptors and dma-bufs.
//!
//! The specification lets a driver keep a copy between an acquire and a release, so this one does.

use std::ffi::{c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use opencl_sys::*;

use crate::buffer::{Buffer, Storage};
use crate::command::{Command, enqueue};
use crate::layer::{Result, pointer, require, status, violation};
use crate::pages::{self, Pages};

/// The UUID of the simulated CUDA driver's first GPU, whose exports this device imports.
pub(crate) const UUID: [u8; 16] = [1; 16];
const OPAQUE_NAME: &str = "/memfd:simulated-gpu-1 (deleted)";

pub(crate) struct External {
    pages: Pages,
    _descriptor: OwnedFd,
    is_acquired: AtomicBool,
}

impl External {
    pub(crate) fn require_acquired(&self) {
        if !self.is_acquired.load(SeqCst) {
            violation("a command used external memory that is not acquired");
        }
    }
}

pub(crate) unsafe extern "C" fn create(
    context: cl_context,
    properties: *const cl_mem_properties,
    flags: cl_mem_flags,
    size: usize,
    host: *mut c_void,
    status: *mut cl_int,
) -> cl_mem {
    let body = || {
        // SAFETY: the list is the application's, and a key that is not zero has a value and another key.
        let [handle_type, descriptor, end] = unsafe {
            require(properties.as_ref().is_some_and(|&key| key != 0), CL_INVALID_PROPERTY)?;
            properties.cast::<[u64; 3]>().read()
        };
        require(end == 0, CL_INVALID_PROPERTY)?;
        require(host.is_null(), CL_INVALID_HOST_PTR)?;
        let descriptor = descriptor as c_int;
        let length = match handle_type as u32 {
            CL_EXTERNAL_MEMORY_HANDLE_DMA_BUF_KHR => pages::dma_buf_size(descriptor),
            CL_EXTERNAL_MEMORY_HANDLE_OPAQUE_FD_KHR => opaque_size(descriptor),
            _ => None,
        };
        require((1..=length.ok_or(CL_INVALID_PROPERTY)?).contains(&size), CL_INVALID_BUFFER_SIZE)?;
        let pages = Pages::of_file(descriptor, size)?;
        // SAFETY: the specification gives the descriptor to the driver.
        let _descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
        let external = Some(External { pages, _descriptor, is_acquired: false.into() });
        let storage = Storage { flags, external, ..Storage::default() };
        // SAFETY: no host memory is passed.
        unsafe { Buffer::create(context, flags, size, null_mut(), storage) }
    };
    // SAFETY: the place is the application's.
    pointer(unsafe { status.as_mut() }, body)
}

fn opaque_size(descriptor: c_int) -> Option<usize> {
    let path = format!("/proc/self/fd/{descriptor}");
    let is_ours = std::fs::read_link(&path).ok()?.as_os_str() == OPAQUE_NAME;
    std::fs::metadata(path).ok().filter(|_| is_ours)?.len().try_into().ok()
}

/// `clEnqueueAcquireExternalMemObjectsKHR`, or else the release, of one buffer.
pub(crate) unsafe extern "C" fn hand_over<const ACQUIRES: bool>(
    queue: cl_command_queue,
    buffers: cl_uint,
    handle: *const cl_mem,
    count: cl_uint,
    after: *const cl_event,
    event: *mut cl_event,
) -> cl_int {
    status(|| -> Result {
        // SAFETY: the arguments are the application's, and the pages have the buffer's size.
        unsafe {
            require(buffers == 1 && !handle.is_null(), CL_INVALID_VALUE)?;
            let (command, storage) =
                (Command { queue, count, after, event }, Buffer::find(*handle)?.storage);
            let External { pages, is_acquired, .. } =
                storage.external.as_ref().ok_or(CL_INVALID_MEM_OBJECT)?;
            if is_acquired.swap(ACQUIRES, SeqCst) == ACQUIRES {
                violation("external memory was acquired or released twice");
            }
            let (address, size) = (pages.0.start as *mut c_void, pages.0.len());
            if ACQUIRES {
                enqueue!(command, clEnqueueWriteBuffer(*handle, CL_BLOCKING, 0, size, address))
            } else if storage.flags & CL_MEM_READ_ONLY == 0 {
                enqueue!(command, clEnqueueReadBuffer(*handle, CL_BLOCKING, 0, size, address))
            } else {
                enqueue!(command, clEnqueueMarkerWithWaitList())
            }
        }
    })
}
