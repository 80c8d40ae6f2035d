//! The fences that other drivers leave on a dma-buf.

use std::os::fd::AsFd;

use memhal::Access::{Read, Write};
use memhal::host::dma_heap;
use memhal::{ErrorKind, Mem};

use super::drivers::vgem::Fence;
use super::limits::{deny, on_own_thread};
use super::{duplicate, importing_card};
use crate::refused;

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
