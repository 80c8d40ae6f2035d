//! Memory that an outside device knows by its address.

use memhal::Access::{Read, Write};
use memhal::{Attached, ErrorKind, Kind, Mem, Native};

use crate::card::card;
use crate::{host, refused, stalled_stream};

#[test]
fn a_block_dropped_while_released_goes_to_no_later_allocation() {
    let device = card(|_| {});
    let mut frame = device.alloc::<u8>(4096, Kind::Pinned).unwrap();
    let address = frame.host_ptr().unwrap();
    frame.release_external().unwrap();
    drop(frame);

    let next = device.alloc::<u8>(4096, Kind::Pinned).unwrap();
    assert_ne!(next.host_ptr().unwrap(), address);
    drop(next);
    device.trim().unwrap();
    // SAFETY: this is the outside device, which still has the frame.
    unsafe { address.write_bytes(7, 4096) };
    assert_eq!(device.alloc::<u8>(4096, Kind::Pinned).unwrap().read().unwrap(), [0; 4096]);
}

#[test]
fn a_block_that_was_acquired_again_is_reused() {
    let device = card(|_| {});
    let mut frame = device.alloc::<u8>(4096, Kind::Pinned).unwrap();
    let address = frame.host_ptr().unwrap();
    frame.release_external().unwrap();
    frame.acquire_external().unwrap();
    drop(frame);
    assert_eq!(device.alloc::<u8>(4096, Kind::Pinned).unwrap().host_ptr().unwrap(), address);
}

/// Sevens that another library owns.
fn adopted_sevens() -> Mem<u8> {
    let mut bytes = vec![7_u8; 64];
    let address = Native::Address(bytes.as_mut_ptr().expose_provenance() as u64);
    // SAFETY: the vector is the owner, and nothing else uses it.
    unsafe { host().adopt(address, 64, Kind::Host, bytes) }.unwrap()
}

#[test]
fn memory_that_has_been_released_is_never_replaced_by_a_copy() {
    let mut frame = host().alloc::<u8>(64, Kind::Host).unwrap();
    let address = frame.host_ptr().unwrap();
    frame.release_external().unwrap();
    frame.acquire_external().unwrap();
    refused(frame.attach_or_copy(&card(|_| {})), ErrorKind::Unsupported, "would not see a copy");
    assert_eq!(frame.host_ptr().unwrap(), address);
    assert!(matches!(frame.attach_or_copy(&host()).unwrap(), Attached::InPlace));
}

#[test]
fn the_copy_of_adopted_memory_is_not_released_in_its_place() {
    let mut frame = adopted_sevens();
    let device = card(|info| info.capabilities |= memhal::Capabilities::MAPPED);
    assert!(matches!(frame.attach_or_copy(&device).unwrap(), Attached::Copied(_)));
    refused(frame.release_external(), ErrorKind::InvalidArgument, "knows only the original");
    assert_eq!(frame.read().unwrap(), [7; 64]);
}

#[test]
fn a_queued_release_follows_the_work_of_one_stream_or_of_several() {
    for readers in 1..3 {
        let mut frame = adopted_sevens();
        let mut copies: Vec<_> =
            (0..readers).map(|_| host().upload(&[0_u8; 64]).unwrap()).collect();
        let mut stalled: Vec<_> = copies.iter().map(|_| stalled_stream(&host())).collect();
        stalled
            .iter()
            .zip(&mut copies)
            .for_each(|((stream, _), copy)| stream.copy(copy, &frame).unwrap());

        assert!(frame.queue_release_external(Read).unwrap().is_complete().unwrap());
        let released = frame.queue_release_external(Write).unwrap();
        refused(frame.queue_release_external(Read), ErrorKind::InvalidArgument, "take it back");
        while let Some((stream, gate)) = stalled.pop() {
            assert!(!released.is_complete().unwrap());
            drop(gate);
            stream.synchronize().unwrap();
        }
        futures_lite::future::block_on(released.into_future()).unwrap();
        frame.acquire_external().unwrap();
        assert!(copies.iter().all(|copy| copy.to_vec().unwrap() == [7; 64]));
    }
}

#[test]
fn a_queued_release_zeroes_a_reused_block() {
    let device = card(|_| {});
    device.alloc::<u8>(4096, Kind::Pinned).unwrap().fill(9).unwrap();
    let mut frame = device.alloc::<u8>(4096, Kind::Pinned).unwrap();
    let address = frame.host_ptr().unwrap();
    frame.queue_release_external(Read).unwrap().synchronize().unwrap();
    // SAFETY: this is the outside device, which may read the frame.
    assert_eq!(unsafe { address.cast::<[u8; 4096]>().read() }, [0; 4096]);
    frame.acquire_external().unwrap();
}

#[test]
fn memory_released_for_reading_is_read_and_never_written() {
    let (mut frame, (stream, gate)) = (adopted_sevens(), stalled_stream(&host()));
    stream.fill(&mut frame, 8).unwrap();
    let released = frame.queue_release_external(Read).unwrap();
    assert!(frame.is_released() && !released.is_complete().unwrap());
    for write in [frame.fill(0), stream.fill(&mut frame, 0), frame.split_off(1).map(drop)] {
        refused(write, ErrorKind::InvalidArgument, "released for an outside device to read");
    }
    drop(gate);
    assert_eq!((frame.read().unwrap(), released.is_complete().unwrap()), (&[8; 64][..], true));
    frame.acquire_external().unwrap();
    frame.fill(0).unwrap();
}

#[test]
fn memory_acquired_before_its_release_has_ended_keeps_its_order() {
    let mut frame = adopted_sevens();
    let mut copies = [(); 2].map(|()| host().upload(&[0_u8; 64]).unwrap());
    let [(first, gate), (second, other_gate)] = [(); 2].map(|()| stalled_stream(&host()));
    [first, second]
        .iter()
        .zip(&mut copies)
        .for_each(|(stream, copy)| stream.copy(copy, &frame).unwrap());
    drop(frame.queue_release_external(Write).unwrap());
    frame.acquire_external().unwrap();
    drop(other_gate);
    crate::opening_late(gate, || frame.fill(0).unwrap());
    assert!(copies.iter().all(|copy| copy.to_vec().unwrap() == [7; 64]));
}

#[test]
#[cfg(target_os = "linux")]
fn a_descriptor_that_is_no_sync_file_leaves_the_memory_released() {
    use std::os::fd::AsFd;

    let mut frame = adopted_sevens();
    frame.release_external().unwrap();
    let counter = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC).unwrap();
    for descriptor in [counter, tempfile::tempfile().unwrap().into()] {
        refused(
            frame.queue_acquire_external([descriptor.as_fd()]),
            ErrorKind::InvalidArgument,
            "not a sync file",
        );
    }
    assert!(frame.is_released());
    frame.queue_acquire_external(None).unwrap();
    assert_eq!(frame.read().unwrap(), [7; 64]);
}
