//! Work that fails after it was queued.

use std::sync::atomic::Ordering::SeqCst;

use memhal::{Access, Device, Kind, Mem, Stream};

use crate::{card, random, stall};

/// Memory into which a queued copy has failed, without anybody knowing yet.
fn failed_write(device: &Device, panel: &card::Panel, stream: &Stream) -> Mem<u8> {
    let (mut dst, src) = (device.alloc(8, Kind::Pinned).unwrap(), device.upload(&[7; 8]).unwrap());
    panel.fail_next_copy.store(true, SeqCst);
    stream.copy(&mut dst, &src).unwrap();
    dst
}

#[test]
fn reading_fails_until_every_byte_is_written_again() {
    let (device, panel) = card::open();
    let stream = device.stream().unwrap();
    let mut mem = failed_write(&device, &panel, &stream);
    assert!(mem.read().unwrap_err().to_string().contains("the DMA failed"));
    assert!(mem.to_vec().is_err() && mem.write().is_err() && mem.is_ready(Access::Read).is_err());
    assert!(mem.view_mut(..7).unwrap().fill(1).is_err());
    assert!(stream.fill(mem.view_mut(..7).unwrap(), 1).is_err());
    stream.fill(&mut mem, 2).unwrap();
    assert_eq!(mem.read().unwrap(), [2; 8]);
}

#[test]
fn both_parts_and_their_join_stay_unreadable() {
    let (device, panel) = card::open();
    let mut head = failed_write(&device, &panel, &device.stream().unwrap());
    let tail = head.split_off(4).unwrap();
    assert!(head.read().is_err() && tail.read().is_err());
    head.fill(1).unwrap();
    head.join(tail).unwrap();
    assert!(head.read().is_err());
}

#[test]
fn a_copy_queued_behind_a_failure_fails_too() {
    let (device, panel) = card::open();
    let (first, second) = (device.stream().unwrap(), device.stream().unwrap());
    let mut onward = device.alloc::<u8>(8, Kind::Device).unwrap();
    let gate = stall(&first);
    let mem = failed_write(&device, &panel, &first);
    second.copy(&mut onward, &mem).unwrap();
    drop(gate);
    assert!(onward.to_vec().is_err());
}

#[test]
fn a_stream_reports_a_failure_once_and_works_on() {
    let (device, panel) = card::open();
    let stream = device.stream().unwrap();
    let _mem = failed_write(&device, &panel, &stream);
    let event = stream.record().unwrap();
    assert!(stream.synchronize().is_err() && event.synchronize().is_err());
    let mut fresh = device.alloc::<u8>(8, Kind::Device).unwrap();
    stream.fill(&mut fresh, 3).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(fresh.to_vec().unwrap(), [3; 8]);
}

#[test]
fn the_next_owner_of_unreadable_memory_gets_zeros() {
    let (device, panel) = card::open();
    let stream = device.stream().unwrap();
    drop(failed_write(&device, &panel, &stream));
    assert_eq!(device.alloc::<u8>(8, Kind::Pinned).unwrap().read().unwrap(), [0; 8]);
}

#[test]
fn a_blocking_copy_reports_a_late_failure_staged_or_not() {
    let (device, panel) = card::open();
    for size in [64, 8 << 20] {
        let data = random(size);
        let mut mem = device.upload(&data).unwrap();
        panel.fail_next_copy.store(true, SeqCst);
        assert!(mem.to_vec().is_err());
        panel.fail_next_copy.store(true, SeqCst);
        assert!(mem.copy_from_slice(&data).is_err());
        mem.copy_from_slice(&data).unwrap();
        assert!(mem.to_vec().unwrap() == data);
    }
}

#[test]
fn work_stays_ordered_when_the_driver_has_no_events() {
    let (device, panel) = card::open();
    let (first, second) = (device.stream().unwrap(), device.stream().unwrap());
    panel.is_out_of_events.store(true, SeqCst);
    let data = random(4 << 20);
    let (src, mut between) =
        (device.upload(&data).unwrap(), device.alloc(data.len(), Kind::Device).unwrap());
    let mut dst = device.alloc(data.len(), Kind::Device).unwrap();
    first.copy(&mut between, &src).unwrap();
    second.copy(&mut dst, &between).unwrap();
    assert!(dst.to_vec().unwrap() == data);
}

#[test]
fn a_copy_fails_with_a_failure_that_is_found_while_it_is_being_queued() {
    let (device, panel) = card::open();
    let stream = device.stream().unwrap();
    let mut onward = device.alloc::<u8>(8, Kind::Device).unwrap();
    let mem = failed_write(&device, &panel, &stream);
    // To get an event back, the stream waits for its oldest work, and so finds the failure.
    panel.is_out_of_events.store(true, SeqCst);
    stream.copy(&mut onward, &mem).unwrap();
    assert!(onward.to_vec().is_err());
    stream.fill(&mut onward, 4).unwrap();
    assert_eq!(onward.to_vec().unwrap(), [4; 8]);
}

#[test]
fn a_launch_fails_with_a_failure_that_another_thread_finds_meanwhile() {
    let (device, panel) = card::open();
    let stream = device.stream().unwrap();
    let mut output = device.upload(&[1u8]).unwrap();
    let input = failed_write(&device, &panel, &stream);
    let launched = stream.launch(|launch| {
        launch.read(&input)?;
        launch.write(&mut output)?;
        std::thread::scope(|scope| _ = scope.spawn(|| stream.synchronize().unwrap_err()));
        Ok(())
    });
    launched.unwrap();
    assert!(output.to_vec().is_err());
}

#[test]
fn the_source_of_a_failed_copy_stays_sound_through_an_untracked_spell() {
    let (device, panel) = card::open();
    let (mut dst, src) = (device.upload(&[0u8]).unwrap(), device.upload(&[7u8]).unwrap());
    panel.fail_next_copy.store(true, SeqCst);
    device.stream().unwrap().copy(&mut dst, &src).unwrap();
    // SAFETY: nothing is done with the handle.
    let handle = unsafe { src.into_untracked() }.unwrap();
    assert_eq!(handle.into_tracked().unwrap().to_vec().unwrap(), [7]);
}

#[test]
fn memory_outlasts_work_that_runs_on_after_its_device_is_lost() {
    let (device, panel) = card::open();
    let stream = device.stream().unwrap();
    let options = memhal::AllocOptions::new(Kind::Pinned).dedicated();
    let mut mem = device.alloc::<u8>(8, options).unwrap();
    let gate = stall(&stream);
    stream.fill(&mut mem, 1).unwrap();
    device.available_memory().unwrap_err();
    drop(mem);
    std::thread::sleep(std::time::Duration::from_millis(50));
    assert_eq!(panel.pinned.load(SeqCst), 8);
    // Other devices are not held up meanwhile.
    card::open().0.trim().unwrap();
    drop(gate);
    device.trim().unwrap_err();
    assert_eq!(panel.pinned.load(SeqCst), 0);
}
