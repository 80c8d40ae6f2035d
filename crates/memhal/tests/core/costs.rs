//! The driver calls and heap allocations of the commonest operations, once warm.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;

use memhal::{Kind, Stream};

use crate::card::{self, Panel};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's terms.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's terms.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// An event is this card's box round the host's, and memhal's count of its users.
const FOR_AN_EVENT: usize = 3;

/// The calls and the allocations of `operation`, after many like it.
fn cost(panel: &Panel, stream: &Stream, mut operation: impl FnMut()) -> (usize, usize) {
    for _ in 0..300 {
        operation();
        stream.synchronize().unwrap();
    }
    let before = (panel.calls.load(SeqCst), ALLOCATIONS.get());
    operation();
    (panel.calls.load(SeqCst) - before.0, ALLOCATIONS.get() - before.1)
}

#[test]
fn a_warm_allocation_and_its_drop_cost_nothing() {
    let (device, panel) = card::open();
    let stream = device.stream().unwrap();
    assert_eq!(cost(&panel, &stream, || drop(stream.alloc::<u8>(4096, Kind::Device))), (0, 0));
}

#[test]
fn a_queued_copy_or_upload_is_one_copy_and_one_event() {
    let (device, panel) = card::open();
    let (stream, src) = (device.stream().unwrap(), device.upload(&[1u8; 64]).unwrap());
    let mut dst = device.upload(&[0u8; 64]).unwrap();
    assert_eq!(cost(&panel, &stream, || stream.copy(&mut dst, &src).unwrap()), (2, FOR_AN_EVENT));
    let upload = || stream.upload_into(&mut dst, &[2; 64]).unwrap();
    assert_eq!(cost(&panel, &stream, upload), (2, FOR_AN_EVENT));
}

#[test]
fn a_launch_is_one_event() {
    let (device, panel) = card::open();
    let (stream, input) = (device.stream().unwrap(), device.upload(&[1u8]).unwrap());
    let mut output = device.upload(&[0u8]).unwrap();
    let launch =
        || _ = stream.launch(|launch| launch.read(&input).and(launch.write(&mut output))).unwrap();
    assert_eq!(cost(&panel, &stream, launch), (1, FOR_AN_EVENT));
}
