//! The fences that other drivers leave on a dma-buf.

use std::os::fd::AsFd;

use futures_lite::future::{block_on, poll_once};
use memhal::Access::{Read, Write};
use memhal::host::dma_heap;
use memhal::{ErrorKind, Kind, Mem, StreamOptions};

use super::drivers::vgem::Fence;
use super::limits::{deny, on_own_thread};
use super::{duplicate, importing_card};
use crate::{host, refused};

fn frame() -> Mem<u8> {
    dma_heap("system", 4096).unwrap()
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_frame_is_not_ready_while_a_conflicting_fence_is_pending() {
    let frame = frame();
    let readiness = || [Read, Write].map(|access| frame.is_ready(access).unwrap());
    for (theirs, expected) in [(Write, [false, false]), (Read, [true, false])] {
        let fence = Fence::attach(duplicate(&frame).as_fd(), theirs);
        assert_eq!(readiness(), expected);
        drop(fence);
        assert_eq!(readiness(), [true, true]);
    }
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn acquiring_waits_for_outside_writers_and_readers() {
    let mut frame = frame();
    for theirs in [Write, Read] {
        frame.release_external().unwrap();
        let fence = Fence::attach(duplicate(&frame).as_fd(), theirs);
        fence.assert_awaited(|| {}, || frame.acquire_external().unwrap());
        assert!(frame.is_ready(Write).unwrap());
    }
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn attaching_waits_for_the_producer_of_a_frame() {
    let (mut frame, card) = (frame(), importing_card());
    let fence = Fence::attach(duplicate(&frame).as_fd(), Write);
    fence.assert_awaited(|| {}, || frame.attach(&card).unwrap());
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_frame_whose_fences_cannot_be_polled_stays_released() {
    on_own_thread(|| {
        let mut frame = frame();
        frame.release_external().unwrap();
        deny(&[libc::SYS_ppoll]);
        refused(frame.acquire_external(), ErrorKind::Driver, "poll");
        assert!(frame.is_released());
    });
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_queued_acquire_returns_at_once_and_all_later_work_follows_its_sync_file() {
    // This memory has no fences of its own, so only the sync file orders it.
    let mut frame = host().alloc::<u8>(64, Kind::Pinned).unwrap();
    let (mut copy, stream) = (
        host().upload(&[0_u8; 64]).unwrap(),
        host().stream_with(StreamOptions::new().never_block()).unwrap(),
    );
    let address = frame.host_ptr().unwrap().as_ptr().expose_provenance();
    frame.release_external().unwrap();
    let (fence, sync_file) = Fence::explicit();
    frame.queue_acquire_external([sync_file.as_fd()]).unwrap();
    drop(sync_file);

    refused(stream.copy(&mut copy, &frame), ErrorKind::WouldBlock, "await Mem::ready");
    assert!(block_on(poll_once(frame.ready(Read))).is_none());
    // SAFETY: this is the outside device, whose fence is pending.
    let last_work =
        move || unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(7, 64) };
    fence.assert_awaited(last_work, || assert_eq!(frame.read().unwrap(), [7; 64]));
    stream.copy(&mut copy, &frame).unwrap();
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_queued_acquire_takes_the_fences_that_are_on_the_dma_buf() {
    let mut frame = frame();
    for theirs in [Write, Read] {
        frame.release_external().unwrap();
        let fence = Fence::attach(duplicate(&frame).as_fd(), theirs);
        frame.queue_acquire_external(None).unwrap();
        assert_eq!(frame.is_ready(Read).unwrap(), theirs == Read);
        let released = frame.queue_release_external(Write).unwrap();
        assert!(!released.is_complete().unwrap());
        drop(fence);
        block_on(released.into_future()).unwrap();
    }
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn an_outside_readers_sync_file_holds_up_only_writers() {
    let mut frame = frame();
    frame.queue_release_external(Read).unwrap().synchronize().unwrap();
    let (fence, sync_file) = Fence::explicit();
    frame.queue_acquire_external([sync_file.as_fd()]).unwrap();
    assert!(frame.is_ready(Read).unwrap() && frame.read().unwrap() == [0; 4096]);
    fence.assert_awaited(|| {}, || frame.fill(1).unwrap());
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_task_is_woken_when_a_sync_file_signals() {
    let (mut frame, (fence, sync_file)) = (frame(), Fence::explicit());
    frame.queue_acquire_external([sync_file.as_fd()]).unwrap();
    let mut ready = std::pin::pin!(frame.ready(Read));
    assert!(block_on(poll_once(&mut ready)).is_none());
    let signal = std::thread::spawn(move || drop(fence));
    block_on(ready).unwrap();
    signal.join().unwrap();
}
