//! The backend's own duties, below memhal: failures, and the life of an import.

use std::ptr::NonNull;

use hal::{
    Allocator, Buffer, ErrorKind, HostMemory, Kind, Memcpy, Piece, Place, Request, Rows, Timing,
};

use crate::rig::{PROFILES, Rig, count, page_size, pages, random};

fn open() -> Box<dyn Allocator> {
    hal_opencl::open(0).unwrap()
}

fn allocate(device: &dyn Allocator, size: usize) -> Box<dyn Buffer> {
    device.allocate(Request::new(size, Kind::Device)).unwrap()
}

#[test]
fn a_failed_command_shows_in_later_events_and_in_queues_that_wait_for_them() {
    Rig::faulty("failed-copy").run(|| {
        let device = open();
        let (a, b) = (allocate(&*device, 64), allocate(&*device, 64));
        let (queue, waiter) = (device.create_queue().unwrap(), device.create_queue().unwrap());
        let before = queue.record(Timing::Untimed).unwrap();
        for _ in 0..2 {
            unsafe { queue.copy(Place::Buffer(&*a, 0), Place::Buffer(&*b, 0), 64) }.unwrap();
        }
        let after = queue.record(Timing::Untimed).unwrap();
        waiter.wait(&*after).unwrap();

        assert_eq!(after.synchronize().unwrap_err().call(), Some("clEnqueueCopyBuffer"));
        assert!(before.is_complete().unwrap());
        assert!(queue.record(Timing::Timed).unwrap().synchronize().is_err());
        for queue in [queue, waiter] {
            assert_eq!(queue.synchronize().unwrap_err().kind(), ErrorKind::OutOfMemory);
            queue.synchronize().unwrap();
            queue.record(Timing::Untimed).unwrap().synchronize().unwrap();
        }
        assert!(after.is_complete().is_err());
    });
}

/// Queues the copy at which the simulator loses the device.
fn lose(device: &dyn Allocator, queue: &dyn Memcpy) {
    let (a, b) = (allocate(device, 64), allocate(device, 64));
    unsafe { queue.copy(Place::Buffer(&*a, 0), Place::Buffer(&*b, 0), 64) }.unwrap();
}

#[test]
fn a_lost_queue_whose_commands_have_all_ended_is_idle_once_the_failure_is_reported() {
    Rig::faulty("lost-device").run(|| {
        let device = open();
        let (queue, shared) = (device.create_queue().unwrap(), device.create_queue().unwrap());
        // Whoever has the handle may have queued work that the backend cannot see.
        shared.native();
        lose(&*device, &*queue);
        assert_eq!(queue.synchronize().unwrap_err().call(), Some("clEnqueueCopyBuffer"));
        for _ in 0..2 {
            queue.synchronize().unwrap();
            assert_eq!(shared.synchronize().unwrap_err().kind(), ErrorKind::DeviceLost);
        }
    });
}

#[test]
fn a_queue_whose_driver_confirms_nothing_is_never_called_idle() {
    Rig::faulty("unresponsive").run(|| {
        let device = open();
        let queue = device.create_queue().unwrap();
        lose(&*device, &*queue);
        for _ in 0..3 {
            queue.synchronize().unwrap_err();
        }
    });
}

#[test]
fn the_driver_has_finished_with_borrowed_memory_when_a_copy_returns() {
    Rig::mali("1.0.0").run(|| unsafe {
        let device = open();
        assert!(device.accepts_borrowed_memory());
        let (buffer, queue) = (allocate(&*device, 4000), device.create_queue().unwrap());
        let rows = Rows { width: 100, height: 40, dst_pitch: 100, src_pitch: 100 };
        let pieces = |len| {
            Vec::from_iter((0..4000).step_by(len).map(|at| Piece {
                dst: 4000 - len - at,
                src: at,
                len,
            }))
        };
        type Copy<'a> = &'a dyn Fn(Place<'_>, Place<'_>) -> hal::Result<()>;
        let copies: [Copy<'_>; 4] = [
            &|dst, src| queue.copy(dst, src, 4000),
            &|dst, src| queue.copy_rows(dst, src, rows),
            &|dst, src| queue.copy_pieces(dst, src, &pieces(2000)),
            &|dst, src| queue.copy_pieces(dst, src, &pieces(40)),
        ];
        let before = count(sim_mali::NON_BLOCKING_TRANSFERS);
        for copy in copies {
            let (mut bytes, mut back) = (random(4000), vec![0_u8; 4000]);
            let host = |bytes: &mut [u8]| Place::Host(NonNull::from(bytes).cast());
            copy(Place::Buffer(&*buffer, 0), host(&mut bytes)).unwrap();
            copy(host(&mut back), Place::Buffer(&*buffer, 0)).unwrap();
            assert_eq!(count(sim_mali::NON_BLOCKING_TRANSFERS), before);
            assert_eq!(back, bytes);
        }
    });
}

#[test]
fn a_staged_read_that_fails_hands_out_no_byte_of_its_staging_buffer() {
    Rig::faulty("failed-copy").run(|| unsafe {
        let device = open();
        let (buffer, queue) = (allocate(&*device, 64), device.create_queue().unwrap());
        let pieces = Vec::from_iter((0..64).map(|at| Piece { dst: at, src: at, len: 1 }));
        let mut bytes = [7_u8; 64];
        let host = Place::Host(NonNull::from(&mut bytes).cast());
        queue.copy_pieces(host, Place::Buffer(&*buffer, 0), &pieces).unwrap_err();
        assert_eq!(queue.synchronize().unwrap_err().call(), Some("clEnqueueCopyBuffer"));
        queue.synchronize().unwrap();
        assert_eq!(bytes, [7; 64]);
    });
}

#[test]
fn an_allocation_that_would_fail_at_first_use_is_out_of_memory_at_once() {
    Rig::faulty("late-allocation").run(|| {
        let device = open();
        for kind in [Kind::Device, Kind::Pinned, Kind::Mapped] {
            let error = device.allocate(Request::new(1 << 20, kind)).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            device.allocate(Request::new(1 << 10, kind)).unwrap();
        }
    });
}

#[test]
fn dropping_an_import_waits_until_the_driver_has_let_go_of_the_pages() {
    Rig::faulty("slow-release").run(|| {
        let import = unsafe { open().attach(HostMemory::new(pages(1), page_size())) }.unwrap();
        assert_eq!(count(sim_mali::IMPORTS_ALIVE), 1);
        drop(import);
        assert_eq!(count(sim_mali::IMPORTS_ALIVE), 0);
    });
}

#[test]
fn an_import_is_filled_and_copied_at_any_offset_with_kernels_only_where_it_must_be() {
    for profile in PROFILES {
        Rig::mali(profile).run(|| unsafe {
            let (device, memory, size) = (open(), pages(1), page_size());
            let mut expected = random(size);
            memory.copy_from(NonNull::from(&expected[..]).cast(), size);
            let import = device.attach(HostMemory::new(memory, size)).unwrap();
            let (plain, queue) = (allocate(&*device, size), device.create_queue().unwrap());
            let (import_at, plain_at) = (Place::Buffer(&*import, 0), Place::Buffer(&*plain, 0));
            let transfers = count(sim_mali::TRANSFERS);

            queue.fill(&*import, 4..40, &[1, 2, 3, 4]).unwrap();
            expected[4..40].copy_from_slice(&[1, 2, 3, 4].repeat(9));
            queue.copy(plain_at.advance(5), import_at.advance(3), 1001).unwrap();
            let rows = Rows { width: 37, height: 20, dst_pitch: 50, src_pitch: 41 };
            queue.copy_rows(import_at.advance(2001), plain_at.advance(5), rows).unwrap();
            for row in 0..20 {
                expected.copy_within(3 + row * 41..40 + row * 41, 2001 + row * 50);
            }
            queue.synchronize().unwrap();

            assert_eq!(std::slice::from_raw_parts(memory.as_ptr(), size), expected);
            let commands = count(sim_mali::TRANSFERS) - transfers;
            assert_eq!(commands, if profile == "1.1.0" { 3 } else { 0 });
        });
    }
}
