//! Real dma-bufs, from the system heap and from udmabuf.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};

use memhal::host::{adopt_dma_buf, dma_heap, udmabuf};
use memhal::{ErrorKind, Kind, Mem};
use memmap2::{MmapMut, MmapOptions};

use super::limits::{deny, on_own_thread};
use crate::{MIB, host, opening_late, random, refused, stalled_stream};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

fn of_both_sources(len: usize) -> [Mem<u8>; 2] {
    [dma_heap("system", len).unwrap(), udmabuf(len).unwrap()]
}

fn duplicate(mem: &Mem<u8>) -> OwnedFd {
    // SAFETY: the tests use a duplicate only while the memory is released or gone.
    unsafe { mem.dma_buf_fd() }.unwrap().try_clone_to_owned().unwrap()
}

/// An outside device: a mapping that memhal knows nothing about.
fn camera(mem: &Mem<u8>) -> MmapMut {
    // SAFETY: as for the duplicate.
    unsafe { MmapOptions::new().len(mem.len()).map_mut(&duplicate(mem)) }.unwrap()
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_new_dma_buf_is_zeroed_host_memory_that_copies_take() {
    for mut mem in of_both_sources(5000) {
        assert_eq!((mem.kind(), mem.read().unwrap()), (Kind::Host, &[0; 5000][..]));
        let (bytes, stream) = (random(5000), host().stream().unwrap());
        stream.copy(&mut mem, &host().upload(&bytes).unwrap()).unwrap();
        assert_eq!(mem.to_vec().unwrap(), bytes);
        refused(mem.split_off(4096), ErrorKind::Unsupported, "one unit");
    }
    assert!(of_both_sources(0).iter().all(Mem::is_empty));
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_released_frame_is_the_cameras_until_it_is_acquired() {
    for mut frame in of_both_sources(8192) {
        let mut camera = camera(&frame);
        for _ in 0..2 {
            let (ours, theirs) = (random(8192), random(8192));
            frame.write().unwrap().copy_from_slice(&ours);
            frame.release_external().unwrap();
            assert!(frame.is_released() && camera[..] == ours);
            refused(frame.read(), INVALID, "Mem::acquire_external");
            refused(frame.fill(0), INVALID, "Mem::acquire_external");
            refused(
                host().upload(&ours).unwrap().copy_from(&frame),
                INVALID,
                "Mem::acquire_external",
            );
            camera.copy_from_slice(&theirs);
            frame.acquire_external().unwrap();
            assert!(!frame.is_released() && frame.read().unwrap() == theirs);
        }
    }
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn the_cpus_accesses_are_bracketed_by_the_sync_call() {
    on_own_thread(|| {
        let [mut written, unread] = of_both_sources(64);
        written.fill(1).unwrap();
        deny(&[libc::SYS_ioctl]);
        refused(unread.read(), ErrorKind::Driver, "DMA_BUF_IOCTL_SYNC");
        refused(written.release_external(), ErrorKind::Driver, "DMA_BUF_IOCTL_SYNC");
        assert!(!written.is_released());
    });
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn release_waits_for_a_kernel_that_uses_the_frame() {
    let card = crate::card::card(|info| info.capabilities |= hal::Capabilities::ATTACH_DMA_BUF);
    let mut frame = dma_heap::<u8>("system", 64).unwrap();
    let camera = camera(&frame);
    frame.attach(&card).unwrap();
    let (stream, gate) = stalled_stream(&card);
    let kernel = stream.launch(|launch| {
        let first = launch.write(&mut frame)?.ptr()?;
        // SAFETY: this card's pointers are the CPU's, and the frame has been declared.
        launch.call(move || unsafe { *first.as_ptr() = 42 })
    });
    kernel.unwrap();
    opening_late(gate, || frame.release_external()).unwrap();
    assert_eq!(camera[0], 42);
    refused(stream.launch(|launch| launch.read(&frame)), INVALID, "Mem::acquire_external");
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn an_adopted_descriptor_keeps_its_bytes_and_is_closed_with_the_memory() {
    let before = open_descriptors();
    for mut original in of_both_sources(5000) {
        original.fill(3).unwrap();
        let descriptor = duplicate(&original);
        drop(original);
        // SAFETY: nothing else has the dma-buf any more.
        let adopted = unsafe { adopt_dma_buf(descriptor) }.unwrap();
        assert_eq!((adopted.len(), adopted.read().unwrap()[4999]), (8192, 3));
    }
    assert_eq!(open_descriptors(), before);
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn what_cannot_be_had_is_explained() {
    refused(dma_heap::<u8>("cma", 1), ErrorKind::Unsupported, "the heaps here are system");
    refused(dma_heap::<u8>("system", 2800 * MIB), ErrorKind::OutOfMemory, "no room");
    let error = refused(udmabuf::<u8>(65 * MIB), ErrorKind::TooLarge, "size_limit_mb");
    assert_eq!(error.limit(), Some(64 * MIB));
}

#[test]
fn other_descriptors_are_given_back_as_they_were() {
    let file = File::open(std::env::current_exe().unwrap()).unwrap();
    let number = file.as_raw_fd();
    // SAFETY: it is refused, and so never used.
    let refusal = unsafe { adopt_dma_buf(file.into()) }.unwrap_err();
    assert!(refusal.to_string().contains("not a dma-buf"), "{refusal}");
    let (mut file, mut magic) = (File::from(refusal.into_inner()), [0; 4]);
    file.read_exact(&mut magic).unwrap();
    assert_eq!((file.as_raw_fd(), &magic), (number, b"\x7fELF"));
}

#[test]
fn a_heap_is_a_name_and_only_a_dma_buf_has_a_descriptor() {
    refused(dma_heap::<u8>("/dev/dma_heap/system", 1), INVALID, "not the name of a dma-heap");
    let plain = host().alloc::<u8>(1, Kind::Host).unwrap();
    // SAFETY: there is no descriptor to share.
    refused(unsafe { plain.dma_buf_fd() }, INVALID, "not a dma-buf");
}
