//! What the conformance suite cannot ask, on every OpenCL device that is installed.

#![allow(clippy::undocumented_unsafe_blocks, reason = "tests pass their own live objects")]
#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

use std::io::Write;
use std::ptr::{NonNull, null_mut};

use hal::{Allocator, ErrorKind, Kind, Native, Place, Request, Timing};
use opencl3::command_queue::{self as queue, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device, get_all_devices};
use opencl3::error_codes::CL_OUT_OF_RESOURCES;
use opencl3::event;
use opencl3::memory::{self, Buffer, ClMem, Image};
use opencl3::types::CL_BLOCKING;

/// Runs `test` on each device, opened in a context that opencl3 made. Having no driver is a
/// failure in CI, and a skip elsewhere.
fn on_each_device(test: impl Fn(&Context, Box<dyn Allocator>)) {
    if let Err(reason) = hal_opencl::devices() {
        assert!(std::env::var_os("CI").is_none(), "CI must skip no test, and {reason}");
        // Past the harness, which hides what passing tests print.
        let name = std::thread::current().name().unwrap_or_default().to_owned();
        _ = writeln!(std::io::stderr(), "skipped {name}: {reason}");
        return;
    }
    for id in get_all_devices(CL_DEVICE_TYPE_ALL).unwrap() {
        let context = Context::from_device(&Device::new(id)).unwrap();
        match unsafe { hal_opencl::from_context(context.get(), id) } {
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            device => test(&context, device.unwrap()),
        }
    }
}

#[test]
fn an_applications_context_buffer_and_queue_are_used_in_place() {
    on_each_device(|context, device| unsafe {
        assert_eq!(device.native(), context.get());
        let theirs = Buffer::<u8>::create(context, 0, 4, null_mut()).unwrap();
        let their_queue = CommandQueue::create_default(context, 0).unwrap();
        let handle = Native::Handle(theirs.get().expose_provenance());
        let buffer = device.adopt(handle, 4, Kind::Device).unwrap();
        let queue = device.adopt_queue(their_queue.get()).unwrap();

        let mut bytes = [1u8, 2, 3, 4];
        let source = Place::Host(NonNull::from(&mut bytes).cast());
        queue.copy(Place::Buffer(&*buffer, 0), source, 4).unwrap();
        drop((queue, buffer, device));

        let mut read = [0; 4];
        their_queue.enqueue_read_buffer(&theirs, CL_BLOCKING, 0, &mut read, &[]).unwrap();
        assert_eq!(read, [1, 2, 3, 4]);
    });
}

#[test]
fn foreign_objects_that_do_not_fit_are_refused() {
    on_each_device(|context, device| unsafe {
        let other = Context::from_device(&Device::new(context.default_device())).unwrap();
        let adopt = |context, size| {
            let buffer = Buffer::<u8>::create(context, 0, 4, null_mut()).unwrap();
            device.adopt(Native::Handle(buffer.get().expose_provenance()), size, Kind::Device).err()
        };
        let queue = CommandQueue::create_default(&other, 0).unwrap();
        for (error, reason) in [
            (adopt(&other, 4), "another context"),
            (adopt(context, 5), "4 bytes, not 5"),
            (device.adopt(Native::Handle(0), 4, Kind::Device).err(), "null"),
            (device.adopt_queue(queue.get()).err(), "another context"),
            (hal_opencl::from_context(context.get(), null_mut()).err(), "not one of those"),
            (hal_opencl::from_context(null_mut(), null_mut()).err(), "null"),
        ] {
            let error = error.unwrap();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().contains(reason), "{error}");
        }
        let unordered = queue::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
        if let Ok(queue) = CommandQueue::create_default(context, unordered) {
            let error = device.adopt_queue(queue.get()).err().unwrap();
            assert!(error.to_string().contains("out of order"), "{error}");
        }
    });
}

#[test]
fn an_image_is_refused() {
    on_each_device(|context, device| unsafe {
        let format = memory::cl_image_format {
            image_channel_order: memory::CL_RGBA,
            image_channel_data_type: memory::CL_UNORM_INT8,
        };
        let shape = memory::cl_image_desc {
            image_type: memory::CL_MEM_OBJECT_IMAGE2D,
            image_width: 16,
            image_height: 16,
            ..std::mem::zeroed()
        };
        // A device need not have images.
        if !Device::new(context.default_device()).image_support().unwrap() {
            return;
        }
        let image = Image::create(context, 0, &format, &shape, null_mut()).unwrap();
        let handle = Native::Handle(image.get().expose_provenance());
        let error = device.adopt(handle, 1024, Kind::Device).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains("an image"), "{error}");
    });
}

#[test]
fn a_buffer_that_is_closed_to_the_host_is_copied_through_another() {
    on_each_device(|context, device| unsafe {
        let theirs = Buffer::<u8>::create(context, memory::CL_MEM_HOST_NO_ACCESS, 8, null_mut());
        let theirs = theirs.unwrap();
        let handle = Native::Handle(theirs.get().expose_provenance());
        let buffer = device.adopt(handle, 8, Kind::Device).unwrap();
        let queue = device.create_queue().unwrap();
        let (mut bytes, mut read) = ([1u8, 2, 3, 4], [0u8; 3]);
        let host = |bytes: &mut [u8]| Place::Host(NonNull::from(bytes).cast());
        queue.copy(Place::Buffer(&*buffer, 2), host(&mut bytes), 4).unwrap();
        queue.copy(host(&mut read), Place::Buffer(&*buffer, 3), 3).unwrap();
        queue.synchronize().unwrap();
        assert_eq!(read, [2, 3, 4]);
    });
}

#[test]
fn an_event_covers_work_that_others_put_on_the_queue() {
    on_each_device(|context, device| unsafe {
        let buffer = device.allocate(Request::new(64, Kind::Device)).unwrap();
        let (queue, waiter) = (device.create_queue().unwrap(), device.create_queue().unwrap());
        queue.fill(&*buffer, 0..64, &[1]).unwrap();
        queue.synchronize().unwrap();

        let gate = event::create_user_event(context.get()).unwrap();
        let barrier = queue::enqueue_barrier_with_wait_list(queue.native(), 1, &gate).unwrap();
        let _owned = [gate, barrier].map(event::Event::new);
        let behind = queue.record(Timing::Untimed).unwrap();
        waiter.wait(&*behind).unwrap();
        let waiting = waiter.record(Timing::Untimed).unwrap();
        assert!(!behind.is_complete().unwrap() && !waiting.is_complete().unwrap());

        // Whether a failure of their work reaches ours is up to the driver, but nothing may hang.
        event::set_user_event_status(gate, CL_OUT_OF_RESOURCES).unwrap();
        assert_eq!(waiter.synchronize().is_ok(), behind.synchronize().is_ok());
        waiter.synchronize().unwrap();
    });
}
