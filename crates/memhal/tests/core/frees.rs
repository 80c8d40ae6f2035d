//! What happens after a drop.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;

use memhal::{AllocOptions, Device, Kind, Mem};

use crate::card::{self, Panel};
use crate::{PATIENCE, eventually, stall};

const MIB: usize = 1 << 20;

fn dedicated(device: &Device, size: usize) -> Mem<u8> {
    device.alloc(size, AllocOptions::new(Kind::Device).dedicated()).unwrap()
}

/// Keeps the device's free thread inside the driver until the result is dropped.
fn hold_a_free(device: &Device, panel: &Panel) -> mpsc::Sender<()> {
    let ((has_begun, begun), (release, released)) = (mpsc::channel(), mpsc::channel());
    *panel.hold_next_free.lock().unwrap() = Some((has_begun, released));
    drop(dedicated(device, 1));
    begun.recv_timeout(PATIENCE).unwrap();
    release
}

#[test]
fn one_devices_free_holds_up_no_other_device() {
    let ((slow, slow_panel), (quick, panel)) = (card::open(), card::open());
    let _held = hold_a_free(&slow, &slow_panel);
    drop(dedicated(&quick, 1));
    eventually(|| panel.buffers.load(SeqCst) == 0);
    drop(dedicated(&quick, 1));
    quick.trim().unwrap();
    assert_eq!((panel.buffers.load(SeqCst), slow_panel.buffers.load(SeqCst)), (0, 1));
}

#[test]
fn allocating_waits_while_too_much_is_on_its_way_back() {
    let (device, panel) = card::open();
    let held = hold_a_free(&device, &panel);
    (0..9).for_each(|_| drop(dedicated(&device, 16 * MIB)));
    let start = std::time::Instant::now();
    // It gives up on a driver that frees nothing for a second.
    drop(dedicated(&device, 16 * MIB));
    assert!(start.elapsed().as_millis() >= 1000);
    drop(held);
    eventually(|| panel.buffers.load(SeqCst) == 0);
}

#[test]
fn a_dropped_stream_goes_when_its_work_ends_though_its_memory_lives_on() {
    let (device, panel) = card::open();
    let stream = device.stream().unwrap();
    let mut mem = stream.alloc::<u8>(4, Kind::Pinned).unwrap();
    let gate = stall(&stream);
    stream.fill(&mut mem, 1).unwrap();
    drop(stream);
    assert_eq!(panel.queues.load(SeqCst), 1);
    drop(gate);
    eventually(|| panel.queues.load(SeqCst) == 0);
    assert_eq!(mem.read().unwrap(), [1; 4]);
}

#[test]
fn a_free_that_would_stall_the_device_waits_until_it_is_quiet() {
    let (device, panel) = card::open();
    panel.has_stalling_frees.store(true, SeqCst);
    let stream = device.stream().unwrap();
    let gate = stall(&stream);
    drop(dedicated(&device, 1));
    // Longer than the quiet time, so it is the running stream that keeps the buffer.
    std::thread::sleep(std::time::Duration::from_millis(1500));
    let while_running = panel.buffers.load(SeqCst);
    drop(gate);
    eventually(|| panel.buffers.load(SeqCst) == 0);
    assert_eq!(while_running, 1);
}

#[test]
fn a_trim_frees_at_once_what_was_put_off() {
    let (device, panel) = card::open();
    panel.has_stalling_frees.store(true, SeqCst);
    let stream = device.stream().unwrap();
    let _gate = stall(&stream);
    drop(dedicated(&device, 1));
    device.trim().unwrap();
    assert_eq!(panel.buffers.load(SeqCst), 0);
}

#[test]
fn work_that_cannot_be_proved_over_keeps_its_memory_and_its_staging() {
    let (device, panel) = card::open();
    let (stream, mut mem) = (device.stream().unwrap(), dedicated(&device, 4));
    panel.confirms_nothing.store(true, SeqCst);
    stream.upload_into(&mut mem, &[1; 4]).unwrap();
    assert!(stream.synchronize().is_err());
    drop((mem, stream));
    assert!(device.trim().is_err());
    assert_eq!(panel.buffers.load(SeqCst), 2);
}
