//! The buffers that exist, and what the layer knows of each.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use opencl_sys::*;

use crate::command::IS_LOST;
use crate::config::{Fault, Profile};
use crate::external::External;
use crate::identity::{BASE_ALIGNMENT, MAX_ALLOCATION};
use crate::import::Import;
use crate::layer::{Result, below, check, lock, pointer, require};
use crate::map::Mapping;

type Destructor = unsafe extern "C" fn(cl_mem, *mut c_void);

static BUFFERS: Mutex<BTreeMap<usize, Buffer>> = Mutex::new(BTreeMap::new());

/// What a buffer shares with its sub-buffers.
#[derive(Default)]
pub(crate) struct Storage {
    pub(crate) flags: cl_mem_flags,
    /// The address given with `CL_MEM_USE_HOST_PTR`, to which maps copy.
    pub(crate) host: Option<usize>,
    pub(crate) import: Option<Import>,
    pub(crate) external: Option<External>,
    /// Whether it has no memory behind it, by the `late-allocation` fault.
    pub(crate) hollow: bool,
    pub(crate) mappings: Mutex<Vec<Mapping>>,
}

/// A buffer or a sub-buffer.
#[derive(Clone)]
pub(crate) struct Buffer {
    pub(crate) storage: Arc<Storage>,
    /// Its part of the storage.
    pub(crate) range: Range<usize>,
    is_part: bool,
    /// The application's callbacks, each with its data. They run after the layer's own checks.
    destructors: Vec<(Destructor, usize)>,
}

impl Buffer {
    pub(crate) fn find(handle: cl_mem) -> Result<Self> {
        lock(&BUFFERS).get(&(handle as usize)).cloned().ok_or(CL_INVALID_MEM_OBJECT)
    }

    /// Whether any buffer's storage satisfies `predicate`.
    pub(crate) fn any(predicate: impl Fn(&Storage) -> bool) -> bool {
        lock(&BUFFERS).values().any(|buffer| predicate(&buffer.storage))
    }

    /// Where `size` bytes at `offset` are in the storage, if they are some and are in the buffer.
    pub(crate) fn locate(&self, offset: usize, size: usize) -> Result<Range<usize>> {
        let fits = offset.checked_add(size).is_some_and(|end| end <= self.range.len());
        require(size > 0 && fits, CL_INVALID_VALUE)?;
        Ok(self.range.start + offset..self.range.start + offset + size)
    }

    /// Has the driver below make a buffer, and keeps `storage` until that is destroyed.
    ///
    /// # Safety
    ///
    /// As for `clCreateBuffer`.
    pub(crate) unsafe fn create(
        context: cl_context,
        flags: cl_mem_flags,
        size: usize,
        host: *mut c_void,
        storage: Storage,
    ) -> Result<cl_mem> {
        let (storage, mut status) = (Arc::new(storage), CL_SUCCESS);
        // SAFETY: the terms are the caller's.
        unsafe {
            let handle = below!(clCreateBuffer(context, flags, size, host, &mut status));
            check(status)?;
            Self { storage, range: 0..size, is_part: false, destructors: Vec::new() }.keep(handle)
        }
    }

    /// # Safety
    ///
    /// `handle` is a new buffer.
    unsafe fn keep(self, handle: cl_mem) -> Result<cl_mem> {
        unsafe extern "C" fn forget(handle: cl_mem, _: *mut c_void) {
            let Some(buffer) = lock(&BUFFERS).remove(&(handle as usize)) else { return };
            if let Some(import) = buffer.storage.import.as_ref().filter(|_| !buffer.is_part) {
                import.end();
            }
            for &(destructor, data) in buffer.destructors.iter().rev() {
                // SAFETY: the application registered it for this moment.
                unsafe { destructor(handle, data as *mut c_void) };
            }
        }

        lock(&BUFFERS).insert(handle as usize, self);
        // SAFETY: the buffer is live.
        let status =
            unsafe { below!(clSetMemObjectDestructorCallback(handle, Some(forget), null_mut())) };
        check(status).map(|()| handle)
    }
}

pub(crate) unsafe extern "C" fn create(
    context: cl_context,
    flags: cl_mem_flags,
    size: usize,
    host: *mut c_void,
    status: *mut cl_int,
) -> cl_mem {
    // SAFETY: the arguments are the application's.
    unsafe {
        pointer(status.as_mut(), || {
            require((1..=MAX_ALLOCATION).contains(&size), CL_INVALID_BUFFER_SIZE)?;
            let hollow = Fault::LateAllocation.is_on() && size >= 1 << 20;
            let storage = Storage { flags, hollow, ..Storage::default() };
            if flags & CL_MEM_USE_HOST_PTR == 0 {
                return Buffer::create(context, flags, size, host, storage);
            }
            require(flags & (CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR) == 0, CL_INVALID_VALUE)?;
            let copied = flags & !CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR;
            let storage = Storage { host: Some(host as usize), ..storage };
            Buffer::create(context, copied, size, host, storage)
        })
    }
}

pub(crate) unsafe extern "C" fn create_part(
    parent: cl_mem,
    flags: cl_mem_flags,
    sort: cl_buffer_create_type,
    region: *const c_void,
    status: *mut cl_int,
) -> cl_mem {
    // SAFETY: the arguments are the application's, and a region is the only sort of description.
    unsafe {
        pointer(status.as_mut(), || {
            let whole = Buffer::find(parent)?;
            require(!whole.is_part, CL_INVALID_MEM_OBJECT)?;
            let banned = whole.storage.import.is_some() && Profile::get().is_old();
            require(!banned, CL_INVALID_OPERATION)?;
            let part = region.cast::<cl_buffer_region>().as_ref().ok_or(CL_INVALID_VALUE)?;
            require(part.size > 0, CL_INVALID_BUFFER_SIZE)?;
            let range = whole.locate(part.origin, part.size)?;
            require(part.origin % BASE_ALIGNMENT == 0, CL_MISALIGNED_SUB_BUFFER_OFFSET)?;

            let mut status = CL_SUCCESS;
            let handle = below!(clCreateSubBuffer(parent, flags, sort, region, &mut status));
            check(status)?;
            Buffer { range, is_part: true, destructors: Vec::new(), ..whole }.keep(handle)
        })
    }
}

pub(crate) unsafe extern "C" fn release(handle: cl_mem) -> cl_int {
    if IS_LOST.load(SeqCst) {
        return CL_OUT_OF_RESOURCES;
    }
    let handle = handle as usize;
    // SAFETY: the application gave up this reference.
    let release = move || unsafe { below!(clReleaseMemObject(handle as cl_mem)) };
    let is_import = || Buffer::find(handle as cl_mem).is_ok_and(|it| it.storage.import.is_some());
    if !(Fault::SlowRelease.is_on() && is_import()) {
        return release();
    }
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(100));
        release()
    });
    CL_SUCCESS
}

pub(crate) unsafe extern "C" fn on_destruction(
    handle: cl_mem,
    destructor: Option<Destructor>,
    data: *mut c_void,
) -> cl_int {
    match (lock(&BUFFERS).get_mut(&(handle as usize)), destructor) {
        (None, _) => CL_INVALID_MEM_OBJECT,
        (_, None) => CL_INVALID_VALUE,
        (Some(buffer), Some(destructor)) => {
            buffer.destructors.push((destructor, data as usize));
            CL_SUCCESS
        }
    }
}
