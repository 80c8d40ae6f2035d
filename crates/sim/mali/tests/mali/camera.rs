//! A real V4L2 camera and real fences, with the simulator. `cargo xtask vm` runs these in its guest.

#[allow(dead_code, reason = "memhal's own tests use the rest")]
#[path = "../../../../memhal/tests/host/guest/drivers/mod.rs"]
pub(crate) mod drivers;

use std::mem::ManuallyDrop;
use std::os::fd::AsFd;

use memhal::{Access, Device, Kind, host};
use opencl3::memory::{Buffer, CL_MEM_READ_ONLY, ClMem};

use self::drivers::vgem::Fence;
use self::drivers::vivid::{Camera, LAST_ROW, Memory, assert_shows_bars};
use crate::dma_buf::{FRAME, outside, share};
use crate::kernel::{Invert, inverted};
use crate::rig::{Rig, count, random};

#[test]
#[ignore = "needs vivid"]
fn a_kernel_reads_a_cameras_read_only_frames_in_place() {
    Rig::mali("bare").run(|| {
        let (device, camera) = (Device::open("opencl").unwrap(), Camera::open(Memory::Mmap));
        let (stream, invert) = (device.stream().unwrap(), Invert::new(&device));
        let mut result = device.alloc::<u8>(LAST_ROW.len(), Kind::Device).unwrap();
        let mut ring = [0, 1].map(|index| {
            let mut frame = unsafe { host::adopt_dma_buf(camera.export(index)) }.unwrap();
            frame.attach(&device).unwrap();
            frame.release_external().unwrap();
            camera.queue_own(index);
            frame
        });
        camera.start();
        for _ in 0..4 {
            let index = camera.dequeue();
            let frame = &mut ring[index as usize];
            frame.acquire_external().unwrap();
            invert.launch(&stream, &mut result, frame.view(LAST_ROW).unwrap()).unwrap();
            assert_shows_bars(&inverted(&result.to_vec().unwrap()));

            let handle = stream.launch(|launch| launch.read(&*frame)?.handle()).unwrap();
            let flags = ManuallyDrop::new(Buffer::<u8>::new(handle.raw)).flags().unwrap();
            assert_ne!(flags & CL_MEM_READ_ONLY, 0);
            let refusal = invert.launch(&stream, &mut *frame, &result).unwrap_err();
            assert!(refusal.to_string().contains("read-only"), "{refusal}");
            frame.release_external().unwrap();
            camera.queue_own(index);
        }
        assert_eq!(count(sim_mali::IMPORTS_MADE), 2);
    });
}

#[test]
#[ignore = "needs vgem"]
fn a_kernel_sees_all_that_a_fenced_producer_wrote() {
    Rig::mali("1.0.0").run(|| {
        let (device, picture) = (Device::open("opencl").unwrap(), random(FRAME));
        let (stream, invert) = (device.stream().unwrap(), Invert::new(&device));
        let mut result = device.alloc::<u8>(FRAME, Kind::Device).unwrap();
        let mut frame = host::dma_heap::<u8>("system", FRAME).unwrap();
        let descriptor = share(&frame);
        frame.attach(&device).unwrap();
        frame.release_external().unwrap();

        outside(&descriptor, |pixels| {
            Fence::attach(descriptor.as_fd(), Access::Write).assert_awaited(
                || pixels.copy_from_slice(&picture),
                || frame.acquire_external().unwrap(),
            );
        });
        invert.launch(&stream, &mut result, &frame).unwrap();
        assert_eq!(result.to_vec().unwrap(), inverted(&picture));
    });
}
