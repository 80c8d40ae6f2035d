//! Rings of frames that a real V4L2 driver fills.

use std::os::fd::AsFd;

use memhal::host::{HostMem, adopt_dma_buf, dma_heap};
use memhal::{Access, ErrorKind, Kind, Mem};

use super::drivers::vivid::{Camera, FRAME, LAST_ROW, Memory, RING, assert_shows_bars};
use super::{duplicate, importing_card};
use crate::card::card;
use crate::{host, refused};

/// Sends each frame to the camera by `queue`, twice over, and checks each picture.
fn film(camera: &Camera, ring: &mut [Mem<u8>], queue: impl Fn(u32)) {
    for (frame, index) in ring.iter_mut().zip(0..) {
        frame.release_external().unwrap();
        queue(index);
    }
    camera.start();
    for shot in 0..2 * RING {
        let index = camera.dequeue();
        let frame = &mut ring[index as usize];
        frame.acquire_external().unwrap();
        assert_shows_bars(&frame.read().unwrap()[LAST_ROW]);
        if shot < RING {
            frame.release_external().unwrap();
            queue(index);
        }
    }
}

fn exported_ring(camera: &Camera) -> Vec<Mem<u8>> {
    // SAFETY: the tests queue a frame only while it is released.
    (0..RING).map(|index| unsafe { adopt_dma_buf(camera.export(index)) }.unwrap()).collect()
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_dma_buf_that_cannot_be_attached_is_not_swapped_for_a_copy() {
    let camera = Camera::open(Memory::DmaBuf);
    let mut ring: Vec<_> = (0..RING).map(|_| dma_heap::<u8>("system", FRAME).unwrap()).collect();
    let descriptors: Vec<_> = ring.iter().map(duplicate).collect();
    let answers: Vec<_> = ring.iter_mut().map(|frame| frame.attach_or_copy(&host())).collect();
    film(&camera, &mut ring, |index| {
        camera.queue_dma_buf(index, descriptors[index as usize].as_fd());
    });
    for answer in answers {
        refused(answer, ErrorKind::Unsupported, "use copy_from for each frame");
    }
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_cameras_read_only_frames_go_round_and_stay_read_only() {
    let camera = Camera::open(Memory::Mmap);
    let mut ring = exported_ring(&camera);
    film(&camera, &mut ring, |index| camera.queue_own(index));

    let (stream, mut frame) = (host().stream().unwrap(), ring.pop().unwrap());
    let mut copy = host().alloc::<u8>(frame.len(), Kind::Device).unwrap();
    stream.copy(&mut copy, &frame).unwrap();
    assert_shows_bars(&copy.to_vec().unwrap()[LAST_ROW]);
    assert!(frame.is_ready(Access::Write).unwrap());
    for write in [
        frame.write().map(drop),
        frame.fill(1),
        frame.copy_from(&copy),
        stream.fill(&mut frame, 1),
        stream.copy(&mut frame, &copy),
        stream.launch(|launch| launch.write(&mut frame).map(drop)),
    ] {
        refused(write, ErrorKind::InvalidArgument, "read-only");
    }
    refused(HostMem::try_from(frame), ErrorKind::InvalidArgument, "read-only");
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_backend_that_would_write_a_read_only_frame_does_not_get_it() {
    let mut frame = exported_ring(&Camera::open(Memory::Mmap)).pop().unwrap();
    let card = importing_card();
    refused(frame.attach(&card), ErrorKind::Unsupported, "only memory that it may write");
    assert!(!frame.is_attached(&card));
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn frames_dropped_under_a_running_camera_go_to_no_later_allocation() {
    let (camera, device) = (Camera::open(Memory::UserPtr), card(|_| {}));
    let allocate = |_| device.alloc::<u8>(FRAME, Kind::Pinned).unwrap();
    let mut ring: Vec<_> = (0..RING).map(allocate).collect();
    let addresses: Vec<_> = ring.iter().map(|frame| frame.host_ptr().unwrap()).collect();
    for (frame, index) in ring.iter_mut().zip(0..) {
        frame.release_external().unwrap();
        // SAFETY: the frame is released, and is never acquired again.
        unsafe { camera.queue_address(index, addresses[index as usize]) };
    }
    drop(ring);

    let mut later: Vec<_> = (0..RING).map(allocate).collect();
    later.iter_mut().for_each(|mem| mem.fill(0).unwrap());
    camera.start();
    for _ in 0..RING {
        let address = addresses[camera.dequeue() as usize];
        // SAFETY: the frame was leaked, and the camera has finished with it.
        let picture = unsafe { std::slice::from_raw_parts(address.as_ptr(), FRAME) };
        assert_shows_bars(&picture[LAST_ROW]);
    }
    assert!(later.iter().all(|mem| mem.read().unwrap() == [0; FRAME]));
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_dma_buf_dropped_while_released_is_closed_and_not_leaked() {
    let mut frame = dma_heap::<u8>("system", FRAME).unwrap();
    let address = crate::kernel::address(&frame);
    frame.release_external().unwrap();
    assert!(crate::kernel::entry(address).unwrap().contains("dmabuf"));
    drop(frame);
    assert!(crate::kernel::entry(address).is_none_or(|entry| !entry.contains("dmabuf")));
}
