//! The driver calls and heap allocations of the commonest operations, once warm, and at scale.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;

use futures_lite::future::{block_on, poll_once};
use memhal::{Access, Device, Kind, Piece, Stream};

use crate::card::{self, Panel};
use crate::stall;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });
thread_local!(static ALLOCATED_BYTES: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get().saturating_add(layout.size()));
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

#[test]
fn a_reused_event_follows_its_new_work_and_costs_memhal_no_allocation() {
    let (device, panel) = card::open();
    panel.reuses_events.store(true, SeqCst);
    let (stream, mut mem) = (device.stream().unwrap(), device.upload(&[0u8]).unwrap());
    assert_eq!(cost(&panel, &stream, || stream.launch(|_| Ok(())).unwrap()), (1, FOR_AN_EVENT - 1));
    let earlier: Vec<_> = (0..3).map(|_| stream.record().unwrap()).collect();
    stream.synchronize().unwrap();
    let gate = stall(&stream);
    stream.fill(&mut mem, 1).unwrap();
    assert!(!mem.is_ready(Access::Read).unwrap());
    assert!(earlier.iter().all(|event| event.is_complete().unwrap()));
    drop(gate);
    assert_eq!(mem.to_vec().unwrap(), [1]);
}

fn pieces(device: &Device, count: usize) {
    let (src, mut dst) =
        (device.upload(&[1u8; 3]).unwrap(), device.alloc(3 * count, Kind::Device).unwrap());
    let pieces: Vec<_> =
        (0..count).rev().map(|index| Piece { dst: 3 * index, src: 0, len: 3 }).collect();
    device.stream().unwrap().copy_pieces(&mut dst, &src, &pieces).unwrap();
}

fn blocks(device: &Device, count: usize) {
    let cache = || device.upload(&vec![1u8; count]).unwrap().into_blocks(1).unwrap();
    device.stream().unwrap().copy_batch(cache().iter_mut().zip(cache().iter().rev())).unwrap();
}

fn readers(device: &Device, count: usize) {
    let mut shared = device.upload(&[1u8]).unwrap();
    let streams: Vec<_> = (0..count).map(|_| device.stream().unwrap()).collect();
    streams.iter().for_each(|stream| _ = stream.launch(|launch| launch.read(&shared)).unwrap());
    shared.fill(2).unwrap();
}

fn waiters(device: &Device, count: usize) {
    let (stream, mut shared) = (device.stream().unwrap(), device.upload(&[1u8]).unwrap());
    let gate = stall(&stream);
    stream.fill(&mut shared, 2).unwrap();
    let mut tasks: Vec<_> = (0..count).map(|_| Box::pin(shared.to_vec_async())).collect();
    tasks.iter_mut().for_each(|task| assert!(block_on(poll_once(task)).is_none()));
    drop(gate);
    tasks.into_iter().for_each(|task| assert_eq!(block_on(task).unwrap(), [2]));
}

/// A vector that doubles as it grows may take 16 times as much for ten times the items.
#[test]
fn memory_grows_no_faster_than_the_work() {
    let device = card::open().0;
    for (index, work) in [pieces, blocks, readers, waiters].into_iter().enumerate() {
        let [_, usual, large] = [100, 100, 1000].map(|count| {
            let before = ALLOCATED_BYTES.get();
            work(&device, count);
            ALLOCATED_BYTES.get() - before
        });
        assert!(large <= 16 * usual, "work {index} took {usual} bytes, and then {large}");
    }
}

#[test]
fn a_writer_waits_for_the_latest_read_of_each_of_many_streams() {
    let device = card::open().0;
    let streams: Vec<_> = (0..40).map(|_| device.stream().unwrap()).collect();
    for slow in [0, 17, 39] {
        let shared = device.upload(&[1u8]).unwrap();
        let read_on_all =
            || streams.iter().for_each(|it| _ = it.launch(|launch| launch.read(&shared)).unwrap());
        let first_gates: Vec<_> = streams.iter().map(stall).collect();
        read_on_all();
        let gate = stall(&streams[slow]);
        (0..3).for_each(|_| read_on_all());
        assert!(!shared.is_ready(Access::Write).unwrap());
        drop(first_gates);
        streams
            .iter()
            .enumerate()
            .filter(|&(index, _)| index != slow)
            .for_each(|(_, it)| it.synchronize().unwrap());
        assert!(!shared.is_ready(Access::Write).unwrap());
        drop(gate);
        block_on(shared.ready(Access::Write)).unwrap();
    }
}
