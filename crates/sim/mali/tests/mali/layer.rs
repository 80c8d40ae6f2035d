//! The simulator refuses what Mali refuses. Without that, passing on it would prove nothing.

use std::ffi::c_void;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use opencl_sys::*;
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::Device;
use opencl3::event::create_user_event;
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::memory::{Buffer, ClMem};
use opencl3::program::Program;

use crate::rig::{PROFILES, Rig, cl_device, forked, page_size, pages};

pub(crate) const DMA_BUF: [isize; 3] = [CL_IMPORT_TYPE_ARM, CL_IMPORT_TYPE_DMA_BUF_ARM, 0];

/// The simulated device, through plain OpenCL.
pub(crate) struct Raw {
    pub(crate) context: Context,
    queue: CommandQueue,
}

impl Raw {
    pub(crate) fn new() -> Self {
        let context = Context::from_device(&Device::new(cl_device())).unwrap();
        Self { queue: CommandQueue::create_default(&context, 0).unwrap(), context }
    }

    pub(crate) fn import_as(
        &self,
        flags: cl_mem_flags,
        properties: &[isize],
        memory: *mut c_void,
        size: usize,
    ) -> Result<Buffer<u8>, cl_int> {
        type Import =
            extern "C" fn(cl_context, u64, *const isize, *mut c_void, usize, &mut cl_int) -> cl_mem;
        let platform = Device::new(cl_device()).platform().unwrap();
        let api = cl3::load_library().as_ref().unwrap();
        let function =
            api.clGetExtensionFunctionAddressForPlatform(platform, c"clImportMemoryARM".as_ptr());
        let import = unsafe { std::mem::transmute::<*mut c_void, Import>(function.unwrap()) };
        let mut status = 1;
        let handle =
            import(self.context.get(), flags, properties.as_ptr(), memory, size, &mut status);
        assert_eq!(handle.is_null(), status != CL_SUCCESS);
        if handle.is_null() { Err(status) } else { Ok(Buffer::new(handle)) }
    }

    pub(crate) fn import(&self, memory: *mut u8, size: usize) -> Result<Buffer<u8>, cl_int> {
        self.import_as(CL_MEM_READ_WRITE, &[0], memory.cast(), size)
    }

    pub(crate) fn buffer(&self, flags: cl_mem_flags, host: *mut u8) -> Buffer<u8> {
        unsafe { Buffer::create(&self.context, flags, 256, host.cast()) }.unwrap()
    }

    fn map(&self, buffer: &Buffer<u8>, flags: cl_map_flags) -> Result<*mut u8, cl_int> {
        let mut address = null_mut();
        unsafe { self.queue.enqueue_map_buffer(buffer, CL_TRUE, flags, 0, 256, &mut address, &[]) }
            .map(|_| address.cast())
            .map_err(|error| error.0)
    }

    fn unmap(&self, buffer: &Buffer<u8>, address: *mut u8) {
        let unmap =
            unsafe { self.queue.enqueue_unmap_mem_object(buffer.get(), address.cast(), &[]) };
        unmap.unwrap().wait().unwrap();
    }

    /// Queues a kernel that sets the first byte to 7.
    fn launch(&self, buffer: &Buffer<u8>) {
        let source = "kernel void seven(global uchar *byte) { *byte = 7; }";
        let program = Program::create_and_build_from_source(&self.context, source, "").unwrap();
        let kernel = Kernel::create(&program, "seven").unwrap();
        let mut launch = ExecuteKernel::new(&kernel);
        unsafe { launch.set_arg(buffer).set_global_work_size(1).enqueue_nd_range(&self.queue) }
            .unwrap();
    }
}

fn refusal<T>(result: opencl3::Result<T>) -> Option<cl_int> {
    result.err().map(|error| error.0)
}

#[test]
fn the_loader_exports_no_import_function() {
    Rig::mali("1.0.0").run(|| {
        assert!(Device::new(cl_device()).name().unwrap().contains("simulated"));
        assert!(!cl3::load_library().as_ref().unwrap().has_clImportMemoryARM());
    });
}

#[test]
fn bad_arguments_to_an_import_get_the_codes_of_the_specification() {
    Rig::mali("2019").run(|| {
        let (raw, page, size) = (Raw::new(), pages(1).as_ptr().cast(), page_size());
        let with_flags = |flags| raw.import_as(flags, &[0], page, size).err();
        assert_eq!(with_flags(CL_MEM_ALLOC_HOST_PTR), Some(CL_INVALID_VALUE));
        assert_eq!(with_flags(CL_MEM_READ_ONLY | CL_MEM_WRITE_ONLY), Some(CL_INVALID_VALUE));
        assert_eq!(with_flags(CL_MEM_READ_ONLY | CL_MEM_USE_HOST_PTR), None);
        assert_eq!(raw.import(null_mut(), size).err(), Some(CL_INVALID_VALUE));
        assert_eq!(raw.import(page.cast(), 0).err(), Some(CL_INVALID_BUFFER_SIZE));

        let consistency = CL_IMPORT_DMA_BUF_DATA_CONSISTENCY_WITH_HOST_ARM;
        for properties in [
            &[0x1234, 1, 0][..],
            &[CL_IMPORT_TYPE_ARM, CL_IMPORT_TYPE_ANDROID_HARDWARE_BUFFER_ARM, 0],
            &[CL_IMPORT_TYPE_PROTECTED_ARM, 1, 0],
            &[CL_IMPORT_TYPE_ARM, CL_IMPORT_TYPE_DMA_BUF_ARM, consistency, 1, 0],
        ] {
            assert_eq!(raw.import_as(0, properties, page, size).err(), Some(CL_INVALID_PROPERTY));
        }

        let file = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
        let mut descriptor = file.as_raw_fd();
        let by_value = raw.import_as(0, &DMA_BUF, descriptor as *mut c_void, size);
        assert_eq!(by_value.err(), Some(CL_INVALID_VALUE));
        assert!(raw.import_as(0, &DMA_BUF, (&raw mut descriptor).cast(), size).is_err());
    });
}

#[test]
fn memory_that_the_kernel_driver_would_refuse_is_refused() {
    Rig::mali("1.0.0").run(|| {
        let (raw, start, page) = (Raw::new(), pages(4).as_ptr(), page_size());
        let at = |offset| start.wrapping_add(offset);
        let codes = [(16, 256), (0, 100), (8, 64)].map(|(to, n)| raw.import(at(to), n).err());
        assert_eq!(codes, [-6, -30, -59].map(Some));

        let _holder = raw.import(at(64), 64).unwrap();
        assert!(raw.import(at(256), 64).is_err(), "two partial imports share a page");

        unsafe { libc::mprotect(at(page).cast(), page, libc::PROT_READ) };
        assert!(raw.import(at(page), page).is_err());
        assert!(raw.import_as(CL_MEM_READ_ONLY, &[0], at(page).cast(), page).is_ok());

        unsafe { libc::munmap(at(3 * page).cast(), page) };
        assert_eq!(raw.import(at(2 * page), 2 * page).err(), Some(CL_INVALID_OPERATION));
    });
}

#[test]
fn commands_on_an_import_are_banned_before_version_1_1() {
    for profile in PROFILES {
        Rig::mali(profile).run(|| unsafe {
            let (raw, page) = (Raw::new(), pages(1).as_ptr());
            let (queue, mut host, mut plain) = (&raw.queue, [0; 8], raw.buffer(0, null_mut()));
            let mut import = raw.import(page, page_size()).unwrap();
            let (zero, extent) = ([0; 3].as_ptr(), [4, 2, 1].as_ptr());
            let answers = [
                refusal(queue.enqueue_read_buffer(&import, CL_TRUE, 0, &mut host, &[])),
                refusal(queue.enqueue_write_buffer(&mut import, CL_TRUE, 0, &host, &[])),
                refusal(queue.enqueue_copy_buffer(&import, &mut plain, 0, 0, 8, &[])),
                refusal(queue.enqueue_copy_buffer(&plain, &mut import, 0, 0, 8, &[])),
                refusal(queue.enqueue_fill_buffer(&mut import, &[1], 0, 8, &[])),
                refusal(queue.enqueue_copy_buffer_rect(
                    &import,
                    &mut plain,
                    zero,
                    zero,
                    extent,
                    0,
                    0,
                    0,
                    0,
                    &[],
                )),
                raw.map(&import, CL_MAP_READ).map(|address| raw.unmap(&import, address)).err(),
            ];
            assert_eq!(answers, [(profile != "1.1.0").then_some(CL_INVALID_OPERATION); 7]);
            let part = refusal(import.create_sub_buffer(0, 128, 128));
            assert_eq!(part, (profile == "2019").then_some(CL_INVALID_OPERATION));

            raw.launch(&import);
            queue.finish().unwrap();
            assert_eq!(*page, 7);
        });
    }
}

#[test]
fn host_pointers_are_copies_and_mappings_move() {
    Rig::mali("1.0.0").run(|| unsafe {
        let (raw, page) = (Raw::new(), pages(1).as_ptr());
        let buffer = raw.buffer(CL_MEM_USE_HOST_PTR, page);
        raw.launch(&buffer);
        raw.queue.finish().unwrap();
        assert_eq!(*page, 0);
        assert_eq!(raw.map(&buffer, CL_MAP_READ), Ok(page));
        assert_eq!(*page, 7);

        let buffer = raw.buffer(CL_MEM_ALLOC_HOST_PTR, null_mut());
        let first = raw.map(&buffer, CL_MAP_WRITE).unwrap();
        assert_eq!(raw.map(&buffer, CL_MAP_WRITE), Err(CL_INVALID_OPERATION));
        *first = 9;
        raw.unmap(&buffer, first);
        let second = raw.map(&buffer, CL_MAP_READ).unwrap();
        assert_ne!(first, second);
        assert_eq!(*second, 9);
    });
}

#[test]
fn a_kernel_on_a_mapped_buffer_is_caught() {
    Rig::mali("1.0.0").stops_with("a buffer that is mapped", || {
        let raw = Raw::new();
        let buffer = raw.buffer(CL_MEM_ALLOC_HOST_PTR, null_mut());
        raw.map(&buffer, CL_MAP_WRITE).unwrap();
        raw.launch(&buffer);
    });
}

#[test]
fn a_host_write_under_a_queued_kernel_is_caught() {
    Rig::mali("1.0.0").stops_with("written while a queued command", || unsafe {
        let (raw, page) = (Raw::new(), pages(1).as_ptr());
        let import = raw.import(page, page_size()).unwrap();
        let gate = create_user_event(raw.context.get()).unwrap();
        raw.queue.enqueue_barrier_with_wait_list(&[gate]).unwrap();
        raw.launch(&import);
        *page.add(100) = 1;
        opencl3::event::set_user_event_status(gate, CL_COMPLETE).unwrap();
        raw.queue.finish().unwrap();
    });
}

#[test]
fn pages_unmapped_under_an_import_are_caught() {
    Rig::mali("1.0.0").stops_with("unmapped before the cl_mem", || {
        let (raw, page) = (Raw::new(), pages(1).as_ptr());
        let import = raw.import(page, page_size()).unwrap();
        unsafe { libc::munmap(page.cast(), page_size()) };
        drop(import);
    });
}

#[test]
fn a_release_in_a_forked_child_is_caught() {
    Rig::mali("1.0.0").stops_with("a forked child called the driver", || {
        let raw = Raw::new();
        let buffer = raw.buffer(CL_MEM_READ_WRITE, null_mut());
        let release = || {
            drop(buffer);
            true
        };
        assert_eq!(forked(release), 0);
    });
}
