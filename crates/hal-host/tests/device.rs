//! What the host device promises beyond the contract, which the conformance suite covers.

#![allow(clippy::unwrap_used, reason = "helpers of tests fail by panicking")]

use std::ptr::NonNull;
use std::sync::mpsc::{Sender, channel};

use hal::{Buffer, ErrorKind, Kind, Memcpy, Place, Request, Timing};
use hal_host::page_size;

fn allocate(size: usize, kind: Kind) -> Box<dyn Buffer> {
    hal_host::open().allocate(Request::new(size, kind)).unwrap()
}

fn queue() -> Box<dyn Memcpy> {
    hal_host::open().create_queue().unwrap()
}

/// Holds the queue until the result is dropped.
fn stall(queue: &dyn Memcpy) -> Sender<()> {
    let (gate, closed) = channel();
    queue.call(Box::new(move || _ = closed.recv())).unwrap();
    gate
}

fn contents(buffer: &dyn Buffer, size: usize) -> Vec<u8> {
    // SAFETY: every test has written these bytes, and has waited for its queues.
    unsafe { std::slice::from_raw_parts(buffer.host_address().unwrap().as_ptr(), size) }.to_vec()
}

#[test]
fn host_memory_owns_whole_pages_and_has_no_kernel_address() {
    let buffer = allocate(100, Kind::Host);
    assert_eq!(buffer.size(), page_size());
    assert_eq!(buffer.host_address().unwrap().addr().get() % page_size(), 0);
    assert_eq!(buffer.native(), None);
}

#[test]
fn more_than_ram_and_swap_can_never_fit() {
    let limit = hal_host::info().max_allocation;
    for size in [limit + 1, usize::MAX] {
        let error = hal_host::open().allocate(Request::new(size, Kind::Device)).err().unwrap();
        assert_eq!((error.kind(), error.limit()), (ErrorKind::TooLarge, Some(limit)));
    }
}

#[test]
fn fills_repeat_patterns_of_any_length() {
    let (queue, buffer) = (queue(), allocate(100_000, Kind::Device));
    for length in [1, 3, 12, 40_000] {
        let pattern: Vec<u8> = (0..length).map(|index| (index % 251 + 1) as u8).collect();
        let size = 99_990 / length * length;
        // SAFETY: both ranges are within the buffer, which outlives the wait.
        unsafe {
            queue.fill(&*buffer, 0..100_000, &[0]).unwrap();
            queue.fill(&*buffer, 1..1 + size, &pattern).unwrap();
        }
        queue.synchronize().unwrap();
        let expected = [&[0], pattern.repeat(size / length).as_slice(), &[0]].concat();
        assert!(contents(&*buffer, size + 2) == expected, "a pattern of {length} bytes");
    }
}

#[test]
fn a_dropped_queue_still_runs_what_it_was_given() {
    let (queue, buffer, source) = (queue(), allocate(4, Kind::Pinned), [1, 2, 3, 4_u8]);
    let gate = stall(&*queue);
    let from = Place::Host(NonNull::from(&source).cast());
    // SAFETY: both ends have four bytes, and outlive the wait.
    unsafe { queue.copy(Place::Buffer(&*buffer, 0), from, 4) }.unwrap();
    let copied = queue.record(Timing::Untimed).unwrap();
    drop(queue);
    assert!(!copied.is_complete().unwrap());
    drop(gate);
    copied.synchronize().unwrap();
    assert_eq!(contents(&*buffer, 4), source);
}

#[test]
fn a_borrowed_slice_has_been_read_when_synchronize_returns() {
    assert!(hal_host::open().accepts_borrowed_memory());
    let (queue, buffer, mut source) = (queue(), allocate(4, Kind::Pinned), [1, 2, 3, 4_u8]);
    let gate = stall(&*queue);
    // SAFETY: both ends have four bytes, and outlive the wait.
    unsafe {
        queue.copy(Place::Buffer(&*buffer, 0), Place::Host(NonNull::from(&mut source).cast()), 4)
    }
    .unwrap();
    queue.call(Box::new(|| std::panic::resume_unwind(Box::new(())))).unwrap();
    let copied = queue.record(Timing::Untimed).unwrap();
    drop(gate);
    queue.synchronize().unwrap();
    assert!(copied.is_complete().unwrap());
    assert_eq!(contents(&*buffer, 4), source);
}

#[test]
fn each_waiter_wakes_at_its_own_event() {
    let queue = queue();
    let early_gate = stall(&*queue);
    let early = queue.record(Timing::Untimed).unwrap();
    let late_gate = stall(&*queue);
    let late = queue.record(Timing::Untimed).unwrap();
    std::thread::scope(|scope| {
        let early_waiter = scope.spawn(|| early.synchronize());
        scope.spawn(|| late.synchronize());
        drop(early_gate);
        early_waiter.join().unwrap().unwrap();
        assert!(!late.is_complete().unwrap());
        drop(late_gate);
    });
}

#[test]
fn a_function_that_panics_does_not_stop_its_queue() {
    let (queue, (sender, receiver)) = (queue(), channel());
    queue.call(Box::new(|| std::panic::resume_unwind(Box::new(())))).unwrap();
    queue.call(Box::new(move || sender.send(7).unwrap())).unwrap();
    assert_eq!(receiver.recv(), Ok(7));
}

#[cfg(target_os = "linux")]
#[test]
fn a_range_may_exceed_ram_and_decommitted_parts_come_back_zeroed() {
    let (host, queue) = (hal_host::open(), queue());
    let unit = host.info().granularity;
    let range = host.reserve(host.info().max_allocation.next_multiple_of(unit) + unit).unwrap();
    // SAFETY: the first unit is committed while it is used, and the queue is waited for.
    unsafe {
        range.commit(0..unit).unwrap();
        queue.fill(&*range, 0..8, &[9]).unwrap();
        queue.synchronize().unwrap();
        assert_eq!(contents(&*range, 8), [9; 8]);
        range.decommit(0..unit).unwrap();
        range.commit(0..unit).unwrap();
    }
    assert_eq!(contents(&*range, 8), [0; 8]);
}
