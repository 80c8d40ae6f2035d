//! Real dma-bufs, imported through the simulator. `cargo xtask vm` runs these in its guest.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::{Arc, mpsc};

use memhal::{Device, Kind, Mem, host};
use opencl_sys::CL_INVALID_BUFFER_SIZE;

use crate::kernel::{Invert, inverted};
use crate::layer::{DMA_BUF, Raw};
use crate::rig::{Rig, count, page_size, random, warnings};

/// An NV12 frame of 48 by 20, small enough for a simulator in an emulator.
pub(crate) const FRAME: usize = 48 * 20 * 3 / 2;

pub(crate) fn share(frame: &Mem<u8>) -> OwnedFd {
    unsafe { frame.dma_buf_fd() }.unwrap().try_clone_to_owned().unwrap()
}

/// Lends `access` a mapping of its own, as a camera's driver has.
pub(crate) fn outside<R>(descriptor: &OwnedFd, access: impl FnOnce(&mut [u8]) -> R) -> R {
    const SYNC: libc::Ioctl = 0x4008_6200;
    const START: u64 = 3;
    const END: u64 = 7;
    let (descriptor, both) = (descriptor.as_raw_fd(), libc::PROT_READ | libc::PROT_WRITE);
    unsafe {
        let address = libc::mmap(null_mut(), FRAME, both, libc::MAP_SHARED, descriptor, 0);
        assert_ne!(address, libc::MAP_FAILED);
        assert_eq!(libc::ioctl(descriptor, SYNC, &START), 0);
        let result = access(std::slice::from_raw_parts_mut(address.cast(), FRAME));
        assert_eq!(libc::ioctl(descriptor, SYNC, &END), 0);
        libc::munmap(address, FRAME);
        result
    }
}

#[test]
#[ignore = "needs /dev/dma_heap and /dev/udmabuf"]
fn a_ring_of_four_frames_with_an_outside_writer_is_imported_once() {
    Rig::mali("2019").run(|| {
        let device = Device::open("opencl").unwrap();
        let (stream, invert) = (device.stream().unwrap(), Invert::new(&device));
        let cameras_own = share(&host::dma_heap("system", FRAME).unwrap());
        let mut ring = [
            host::dma_heap("system", FRAME).unwrap(),
            host::dma_heap("system", FRAME).unwrap(),
            host::udmabuf(FRAME).unwrap(),
            unsafe { host::adopt_dma_buf(cameras_own) }.unwrap(),
        ];
        let descriptors = ring.each_ref().map(share);
        let mut results = ring.each_ref().map(|_| device.alloc::<u8>(FRAME, Kind::Host).unwrap());
        ring.iter_mut().chain(&mut results).for_each(|mem| mem.attach(&device).unwrap());

        let ((to_camera, empty), (to_us, filled)) = (mpsc::channel::<usize>(), mpsc::channel());
        let camera = std::thread::spawn(move || {
            for slot in empty {
                let picture = random(FRAME);
                outside(&descriptors[slot], |frame| frame.copy_from_slice(&picture));
                to_us.send((slot, picture)).unwrap();
            }
        });
        for (slot, frame) in ring.iter_mut().enumerate() {
            frame.release_external().unwrap();
            to_camera.send(slot).unwrap();
        }

        let mut in_flight = VecDeque::new();
        for (slot, picture) in filled.iter().take(13) {
            let (frame, result) = (&mut ring[slot], &mut results[slot]);
            assert!(invert.launch(&stream, &mut *result, frame.view(..FRAME).unwrap()).is_err());
            frame.acquire_external().unwrap();
            invert.launch(&stream, result, frame.view(..FRAME).unwrap()).unwrap();
            assert_eq!(frame.read().unwrap()[..FRAME], picture);
            in_flight.push_back((slot, picture));

            if in_flight.len() > 1 {
                let (slot, picture) = in_flight.pop_front().unwrap();
                ring[slot].release_external().unwrap();
                to_camera.send(slot).unwrap();
                assert_eq!(results[slot].read().unwrap(), inverted(&picture));
            }
        }
        drop(to_camera);
        camera.join().unwrap();
        assert_eq!((count(sim_mali::IMPORTS_MADE), count(sim_mali::TRANSFERS)), (4 + 4, 0));
    });
}

#[test]
#[ignore = "needs /dev/dma_heap"]
fn what_the_device_and_the_cpu_write_to_an_imported_dma_buf_is_seen_outside() {
    Rig::mali("1.0.0").run(|| {
        let device = Device::open("opencl").unwrap();
        let (stream, mut expected) = (device.stream().unwrap(), random(FRAME));
        let mut on_device = device.upload(&expected).unwrap();
        let mut frame = host::dma_heap::<u8>("system", FRAME).unwrap();
        frame.attach(&device).unwrap();

        stream.copy(&mut frame, &on_device).unwrap();
        stream.fill(frame.view_mut(3..40).unwrap(), 7).unwrap();
        frame.view_mut(100..103).unwrap().copy_from(&[1, 2, 3]).unwrap();
        on_device.copy_from(&frame).unwrap();
        expected[3..40].fill(7);
        expected[100..103].copy_from_slice(&[1, 2, 3]);

        assert_eq!(warnings(|| frame.release_external().unwrap()), [""; 0]);
        assert_eq!(outside(&share(&frame), |frame| frame.to_vec()), expected);
        assert_eq!(on_device.to_vec().unwrap(), expected);
    });
}

#[test]
#[ignore = "needs /dev/dma_heap"]
fn a_cpu_reader_never_takes_a_khronos_import_from_a_kernel_that_reads_it() {
    Rig::mali("khronos").run(|| {
        let device = Device::open("opencl").unwrap();
        let stream = device.stream().unwrap();
        let (invert, picture) = (Invert::new(&device), random(FRAME));
        let mut on_device = device.upload(&picture).unwrap();
        let mut frame = host::dma_heap::<u8>("system", FRAME).unwrap();
        frame.attach(&device).unwrap();
        invert.launch(&stream, &mut frame, &on_device).unwrap();

        // As if another thread read it between the launch's ordering and its kernel.
        let read = || assert_eq!(frame.read().unwrap(), inverted(&picture));
        invert.launch_after(read, &stream, &mut on_device, &frame).unwrap();
        assert_eq!(on_device.to_vec().unwrap(), picture);
    });
}

#[test]
#[ignore = "needs /dev/dma_heap"]
fn a_khronos_import_changes_hands_between_the_device_the_cpu_and_the_outside() {
    Rig::mali("khronos").run(|| {
        let device = Device::open("opencl").unwrap();
        let (stream, invert) = (device.stream().unwrap(), Invert::new(&device));
        let mut result = device.alloc::<u8>(FRAME, Kind::Device).unwrap();
        let mut frame = host::dma_heap::<u8>("system", FRAME).unwrap();
        let descriptor = share(&frame);
        frame.attach(&device).unwrap();

        for _ in 0..2 {
            let mut picture = random(FRAME);
            frame.release_external().unwrap();
            outside(&descriptor, |frame| frame.copy_from_slice(&picture));
            frame.acquire_external().unwrap();
            invert.launch(&stream, &mut result, &frame).unwrap();
            assert_eq!(result.to_vec().unwrap(), inverted(&picture));

            picture[5] ^= 1;
            frame.write().unwrap()[5] ^= 1;
            invert.launch(&stream, &mut result, &frame).unwrap();
            stream.copy(&mut frame, &result).unwrap();
            assert_eq!(frame.read().unwrap(), inverted(&picture));

            invert.launch(&stream, &mut frame, &result).unwrap();
            frame.release_external().unwrap();
            assert_eq!(outside(&descriptor, |frame| frame.to_vec()), picture);
            frame.acquire_external().unwrap();
        }
    });
}

#[test]
#[ignore = "needs /dev/dma_heap"]
fn a_range_of_a_dma_buf_keeps_its_owner_until_the_last_kernel_has_ended() {
    Rig::mali("2019").run(|| {
        let (device, host, owner) =
            (Device::open("opencl").unwrap(), Device::open("host").unwrap(), Arc::new(()));
        let (stream, invert, picture) =
            (device.stream().unwrap(), Invert::new(&device), random(FRAME));
        let descriptor = share(&host::dma_heap("system", FRAME).unwrap());
        outside(&descriptor, |frame| frame.copy_from_slice(&picture));
        let refusal =
            unsafe { host::adopt_dma_buf_range(descriptor, 1..=page_size(), Arc::clone(&owner)) }
                .unwrap_err();
        assert!(refusal.to_string().contains("out of bounds"), "{refusal}");

        let (descriptor, same_owner) = refusal.into_inner();
        let mut plane =
            unsafe { host::adopt_dma_buf_range(descriptor, 101..700, same_owner) }.unwrap();
        assert_eq!(plane.read().unwrap(), &picture[101..700]);
        plane.attach(&device).unwrap();
        let mut result = device.alloc::<u8>(599, Kind::Device).unwrap();
        invert.launch(&stream, &mut result, &plane).unwrap();
        let (fence, sync_file) = crate::camera::drivers::vgem::Fence::explicit();
        plane.queue_acquire_external([std::os::fd::AsFd::as_fd(&sync_file)]).unwrap();
        drop(plane);
        assert_eq!(
            (result.to_vec().unwrap(), Arc::strong_count(&owner)),
            (inverted(&picture[101..700]), 2)
        );
        drop(fence);
        [device, host].iter().for_each(|device| device.trim().unwrap());
        assert_eq!(Arc::strong_count(&owner), 1);
    });
}

#[test]
#[ignore = "needs /dev/dma_heap"]
fn a_dma_buf_that_the_cpu_cannot_map_is_imported_all_the_same() {
    Rig::mali("1.0.0").run(|| {
        let (device, picture) = (Device::open("opencl").unwrap(), random(FRAME));
        let descriptor = share(&host::dma_heap("system", FRAME).unwrap());
        outside(&descriptor, |frame| frame.copy_from_slice(&picture));
        let adopt = move || {
            deny_mapping(descriptor.as_raw_fd());
            unsafe { host::adopt_dma_buf_range(descriptor, ..FRAME, ()) }.unwrap()
        };
        let mut frame = std::thread::spawn(adopt).join().unwrap();
        for refusal in [frame.read().unwrap_err(), frame.to_vec().unwrap_err()] {
            assert!(refusal.to_string().contains("does not let the CPU map it"), "{refusal}");
        }
        assert!(frame.host_ptr().is_err() && frame.attach(&Device::open("host").unwrap()).is_err());

        frame.attach(&device).unwrap();
        frame.release_external().and_then(|()| frame.acquire_external()).unwrap();
        let mut copy = device.alloc::<u8>(FRAME, Kind::Device).unwrap();
        device.stream().unwrap().copy(&mut copy, &frame).unwrap();
        assert_eq!(copy.to_vec().unwrap(), picture);
    });
}

/// Makes `mmap` of this descriptor fail on the calling thread, as an exporter with no mapping does on all.
fn deny_mapping(descriptor: i32) {
    use crate::seccomp::{ALLOW, LOAD, LOAD_CALL, RETURN, SKIP_UNLESS, install};
    const FIFTH_ARGUMENT: u32 = 48;
    install([
        LOAD_CALL,
        (SKIP_UNLESS, libc::SYS_mmap as u32, 3),
        (LOAD, FIFTH_ARGUMENT, 0),
        (SKIP_UNLESS, descriptor as u32, 1),
        (RETURN, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32, 0),
        ALLOW,
    ]);
}

#[test]
#[ignore = "needs /dev/dma_heap"]
fn the_simulator_refuses_more_than_a_dma_buf_has_and_its_mapping_as_host_memory() {
    Rig::mali("1.0.0").run(|| {
        let (raw, descriptor) = (Raw::new(), share(&host::dma_heap("system", FRAME).unwrap()));
        let import = |size| {
            raw.import_as(0, &DMA_BUF, std::ptr::from_mut(&mut descriptor.as_raw_fd()).cast(), size)
                .err()
        };
        assert_eq!(import(page_size()), None);
        assert_eq!(import(page_size() + 1), Some(CL_INVALID_BUFFER_SIZE));
        assert!(outside(&descriptor, |frame| raw.import(frame.as_mut_ptr(), 1024).is_err()));
    });
}
