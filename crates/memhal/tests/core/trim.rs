//! Trimming while other threads use the device.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use memhal::{AllocOptions, Device, ErrorKind, Kind, Native, Stream};

use crate::{card, stall};

/// Drops a buffer whose work ends when the result is dropped.
fn drop_busy_buffer(stream: &Stream) -> impl Drop + use<> {
    let gate = stall(stream);
    let mut mem = stream.alloc::<u8>(8, AllocOptions::new(Kind::Pinned).dedicated()).unwrap();
    stream.fill(&mut mem, 1).unwrap();
    gate
}

#[test]
fn a_trim_ends_though_another_thread_keeps_dropping_busy_memory() {
    let (device, _) = card::open();
    let stream = device.stream().unwrap();
    thread::scope(|scope| {
        let mut gate = drop_busy_buffer(&stream);
        let (trim, start) = (scope.spawn(|| device.trim().unwrap()), Instant::now());
        while !trim.is_finished() {
            assert!(start.elapsed() < Duration::from_secs(20), "the trim never catches up");
            drop(std::mem::replace(&mut gate, drop_busy_buffer(&stream)));
            thread::sleep(Duration::from_millis(1));
        }
    });
}

#[test]
fn a_trim_destroys_a_dropped_stream_though_another_thread_is_asking_about_its_work() {
    let (device, panel) = card::open();
    let stream = device.stream().unwrap();
    let (gate, event) = (stall(&stream), stream.record().unwrap());
    let ((has_begun, begun), (release, released)) = (mpsc::channel(), mpsc::channel());
    *panel.hold_next_event_wait.lock().unwrap() = Some((has_begun, released));
    thread::scope(|scope| {
        scope.spawn(|| event.synchronize().unwrap());
        begun.recv().unwrap();
        drop((gate, stream));
        scope.spawn(|| {
            device.trim().unwrap();
            assert_eq!(panel.queues.load(SeqCst), 0);
        });
        thread::sleep(Duration::from_millis(100));
        drop(release);
    });
}

#[test]
fn each_of_two_trims_waits_for_the_same_dropped_memory() {
    let (device, panel) = card::open();
    let stream = device.stream().unwrap();
    thread::scope(|scope| {
        let _gate = drop_busy_buffer(&stream);
        for _ in 0..2 {
            scope.spawn(|| {
                device.trim().unwrap();
                assert_eq!(panel.pinned.load(SeqCst), 0);
            });
            thread::sleep(Duration::from_millis(50));
        }
    });
}

#[test]
fn an_allocation_that_is_short_of_memory_waits_for_no_owners_destructor() {
    /// Its destructor needs the test's leave, as a Python tensor's needs the interpreter's lock.
    struct Owner(Box<u8>, std::sync::mpsc::Receiver<()>, Arc<AtomicBool>);
    impl Drop for Owner {
        fn drop(&mut self) {
            _ = self.1.recv_timeout(Duration::from_secs(20));
            self.2.store(true, SeqCst);
        }
    }
    let device = Device::from_backend(hal_host::open()).unwrap();
    device.set_budget(Some(2 << 20)).unwrap();
    let _full = device.alloc::<u8>(2 << 20, Kind::Device).unwrap();
    let ((leave, waits), is_dropped) = (std::sync::mpsc::channel(), Arc::default());
    let mut owner = Owner(Box::new(0), waits, Arc::clone(&is_dropped));
    let address = Native::Address((&raw mut *owner.0).expose_provenance() as u64);
    // SAFETY: the owner holds the byte, which nothing uses.
    drop(unsafe { device.adopt::<u8, _>(address, 1, Kind::Device, owner) }.unwrap());

    let refusal = device.alloc::<u8>(2 << 20, Kind::Device).unwrap_err();
    assert_eq!((refusal.kind(), is_dropped.load(SeqCst)), (ErrorKind::OutOfMemory, false));
    drop(leave);
    device.trim().unwrap();
    assert!(is_dropped.load(SeqCst));
}
