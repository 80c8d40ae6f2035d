//! `clImportMemoryARM`. The driver below uses the same pages, so kernels really write in place.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use opencl_sys::*;

use crate::buffer::{Buffer, Storage};
use crate::config::{Fault, Profile};
use crate::hardware_buffer;
use crate::identity::CACHE_LINE;
use crate::layer::{Result, lock, pointer, require, violation};
use crate::pages::{self, Pages};

pub(crate) static MADE: AtomicU64 = AtomicU64::new(0);
pub(crate) static ALIVE: AtomicU64 = AtomicU64::new(0);

const DEVICE_ACCESS: cl_mem_flags = CL_MEM_READ_WRITE | CL_MEM_WRITE_ONLY | CL_MEM_READ_ONLY;
const HOST_ACCESS: cl_mem_flags =
    CL_MEM_HOST_WRITE_ONLY | CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_NO_ACCESS;

/// Imported memory.
pub(crate) struct Import {
    addresses: Range<usize>,
    /// The layer's own mapping, unless it is host memory.
    _mapping: Option<Pages>,
    _hardware_buffer: Option<hardware_buffer::Reference>,
    watch: Mutex<Watch>,
}

/// What the memory should hold when the next command starts, while any is queued.
#[derive(Default)]
struct Watch {
    queued: usize,
    expected: Vec<u8>,
}

impl Import {
    /// A command that uses it is being queued.
    pub(crate) fn queue(&self) {
        let mut watch = lock(&self.watch);
        if watch.queued == 0 {
            watch.expected = self.bytes().to_vec();
        }
        watch.queued += 1;
    }

    /// That command is about to start.
    pub(crate) fn start(&self) {
        if lock(&self.watch).expected != self.bytes() {
            violation("an import was written while a queued command was using it");
        }
    }

    /// That command has ended.
    pub(crate) fn finish(&self) {
        let mut watch = lock(&self.watch);
        watch.queued -= 1;
        watch.expected = if watch.queued == 0 { Vec::new() } else { self.bytes().to_vec() };
    }

    /// Its `cl_mem` is being destroyed.
    pub(crate) fn end(&self) {
        self.require_mapped();
        ALIVE.fetch_sub(1, SeqCst);
    }

    fn require_mapped(&self) {
        if !pages::are_mapped(&self.addresses) {
            violation("memory was unmapped before the cl_mem that imports it was destroyed");
        }
    }

    fn bytes(&self) -> &[u8] {
        self.require_mapped();
        // SAFETY: the pages are mapped, and a write to them now is the fault being looked for.
        unsafe { std::slice::from_raw_parts(self.addresses.start as _, self.addresses.len()) }
    }
}

pub(crate) unsafe extern "C" fn import(
    context: cl_context,
    flags: cl_mem_flags,
    properties: *const isize,
    memory: *mut c_void,
    size: usize,
    status: *mut cl_int,
) -> cl_mem {
    let body = || {
        let flags = flags & !CL_MEM_USE_HOST_PTR;
        let valid_flags = flags & !(DEVICE_ACCESS | HOST_ACCESS) == 0
            && [DEVICE_ACCESS, HOST_ACCESS].iter().all(|group| (flags & group).count_ones() <= 1);
        require(!context.is_null(), CL_INVALID_CONTEXT)?;
        require(valid_flags && !memory.is_null(), CL_INVALID_VALUE)?;
        require(size > 0, CL_INVALID_BUFFER_SIZE)?;
        // SAFETY: the list is the application's.
        let import_type = unsafe { import_type(properties) }?;
        if Fault::NullImport.is_on() {
            return Ok(null_mut());
        }
        require(!Fault::RefusedImport.is_on(), CL_OUT_OF_HOST_MEMORY)?;

        let (mapping, _hardware_buffer) = match import_type {
            CL_IMPORT_TYPE_DMA_BUF_ARM => (Some(map_dma_buf(memory, size)?), None),
            CL_IMPORT_TYPE_ANDROID_HARDWARE_BUFFER_ARM => {
                // A smaller size would do too, but no caller knows that of the whole.
                require(size == usize::MAX, CL_INVALID_BUFFER_SIZE)?;
                // SAFETY: the application says that it is a hardware buffer.
                let (pages, reference) = unsafe { hardware_buffer::map(memory) }?;
                (Some(pages), Some(reference))
            }
            _ => (None, None),
        };
        let addresses = match &mapping {
            Some(pages) => pages.0.clone(),
            None => check_host_memory(memory as usize, size, flags)?,
        };
        let (host, size) = (addresses.start as *mut c_void, addresses.len());
        let import =
            Import { addresses, _mapping: mapping, _hardware_buffer, watch: Mutex::default() };
        let storage = Storage { flags, import: Some(import), ..Storage::default() };
        let in_place = flags & DEVICE_ACCESS | CL_MEM_USE_HOST_PTR;
        // SAFETY: `size` bytes are mapped there, and the application must keep them so.
        let handle = unsafe { Buffer::create(context, in_place, size, host, storage) }?;
        MADE.fetch_add(1, SeqCst);
        ALIVE.fetch_add(1, SeqCst);
        Ok(handle)
    };
    // SAFETY: the place is the application's.
    pointer(unsafe { status.as_mut() }, body)
}

/// Checks the properties, and says which type of memory they name.
///
/// # Safety
///
/// `list` is null, or pairs ended by a zero.
unsafe fn import_type(mut list: *const isize) -> Result<isize> {
    let (mut keys, mut import_type) = (Vec::new(), CL_IMPORT_TYPE_HOST_ARM);
    // SAFETY: a key that is not zero has a value and another key behind it.
    while let Some(&key) = unsafe { list.as_ref() }.filter(|&&key| key != 0) {
        // SAFETY: as above.
        match (key, unsafe { *list.add(1) }) {
            _ if keys.contains(&key) => return Err(CL_INVALID_PROPERTY),
            (CL_IMPORT_TYPE_ARM, named @ CL_IMPORT_TYPE_DMA_BUF_ARM) => import_type = named,
            (CL_IMPORT_TYPE_ARM, named @ CL_IMPORT_TYPE_ANDROID_HARDWARE_BUFFER_ARM)
                if Profile::get() == Profile::Android =>
            {
                import_type = named
            }
            (CL_IMPORT_TYPE_ARM, CL_IMPORT_TYPE_HOST_ARM) | (CL_IMPORT_TYPE_PROTECTED_ARM, 0) => {}
            (CL_IMPORT_DMA_BUF_DATA_CONSISTENCY_WITH_HOST_ARM, 0 | 1)
                if !Profile::get().is_old() => {}
            _ => return Err(CL_INVALID_PROPERTY),
        }
        keys.push(key);
        list = list.wrapping_add(2);
    }
    let consistency = keys.contains(&CL_IMPORT_DMA_BUF_DATA_CONSISTENCY_WITH_HOST_ARM);
    require(import_type == CL_IMPORT_TYPE_DMA_BUF_ARM || !consistency, CL_INVALID_PROPERTY)?;
    Ok(import_type)
}

fn check_host_memory(start: usize, size: usize, flags: cl_mem_flags) -> Result<Range<usize>> {
    /// The specification names no code for a misaligned import, so callers can rely on none.
    const CODES: [cl_int; 3] = [CL_OUT_OF_HOST_MEMORY, CL_INVALID_VALUE, CL_INVALID_OPERATION];
    static MISALIGNED: AtomicUsize = AtomicUsize::new(0);

    if !(start | size).is_multiple_of(CACHE_LINE) {
        return Err(CODES[MISALIGNED.fetch_add(1, SeqCst) % CODES.len()]);
    }
    let range = start..start.checked_add(size).ok_or(CL_INVALID_BUFFER_SIZE)?;
    require(pages::are_mapped(&range), CL_INVALID_OPERATION)?;
    let needed = if flags & CL_MEM_READ_ONLY == 0 { "rw" } else { "r" };
    let usable = |(permissions, name): &(String, String)| {
        permissions.starts_with(needed) && !name.contains("dmabuf")
    };
    require(pages::describe(&range).iter().all(usable), CL_OUT_OF_HOST_MEMORY)?;

    let held = pages::around(&range);
    let clash = Buffer::any(|other| {
        let Some(Import { addresses, .. }) = &other.import else { return false };
        let partial = [held != range, pages::around(addresses) != *addresses];
        pages::overlap(&held, addresses)
            && (partial == [true; 2] || partial.contains(&true) && other.flags != flags)
    });
    require(!clash, CL_OUT_OF_HOST_MEMORY)?;
    Ok(range)
}

/// Maps the dma-buf whose descriptor `memory` points to.
fn map_dma_buf(memory: *mut c_void, size: usize) -> Result<Pages> {
    // A descriptor passed by value points into the first page, which is never mapped.
    let address = memory as usize;
    require(pages::are_mapped(&(address..address + size_of::<c_int>())), CL_INVALID_VALUE)?;
    // SAFETY: the descriptor's bytes are mapped.
    let descriptor = unsafe { memory.cast::<c_int>().read_unaligned() };
    let length = pages::dma_buf_size(descriptor).ok_or(CL_OUT_OF_HOST_MEMORY)?;
    require(size <= length, CL_INVALID_BUFFER_SIZE)?;
    Pages::of_file(descriptor, size)
}
