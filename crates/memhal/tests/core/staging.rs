//! The transfer engine, and the zeros that it can skip.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;

use memhal::{Kind, Piece, Route, Rows};

use crate::{card, random, stall};

const MIB: usize = 1 << 20;

#[test]
fn a_copy_many_times_the_ring_stays_within_the_limit() {
    let (device, panel) = card::open();
    device.set_staging_limit(MIB).unwrap();
    for size in [9 * MIB + 1, MIB - 3, 5 * MIB + 77] {
        let data = random(size);
        assert!(device.upload(&data).unwrap().to_vec().unwrap() == data);
    }
    assert_eq!((panel.peak_pinned.load(SeqCst), panel.unstaged.load(SeqCst)), (MIB, 0));
    device.trim().unwrap();
    assert_eq!(panel.pinned.load(SeqCst), 0);
}

#[test]
fn reserved_staging_serves_later_copies_with_no_more_pinning() {
    let (device, panel) = card::open();
    device.set_staging_limit(18 * MIB).unwrap();
    device.reserve_staging().unwrap();
    assert_eq!(panel.pinned.load(SeqCst), 16 * MIB);
    let data = random(20 * MIB);
    let queued = device.stream().unwrap().upload(&data[..MIB]).unwrap();
    device.reserve_staging().unwrap();
    assert!(device.upload(&data).unwrap().to_vec().unwrap() == data);
    assert!(queued.to_vec().unwrap() == data[..MIB]);
    assert_eq!((panel.peak_pinned.load(SeqCst), panel.unstaged.load(SeqCst)), (16 * MIB, 0));
    device.trim().unwrap();
    assert_eq!(panel.pinned.load(SeqCst), 0);
}

#[test]
fn racing_copies_share_the_limit_and_all_arrive() {
    let (device, panel) = card::open();
    // One copy alone would take all of this.
    device.set_staging_limit(8 * MIB).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                let data = random(9 * MIB + fastrand::usize(..MIB));
                assert!(device.upload(&data).unwrap().to_vec().unwrap() == data);
            });
        }
    });
    assert!(panel.peak_pinned.load(SeqCst) <= 8 * MIB);
}

#[test]
fn beside_another_copy_a_ring_goes_to_the_driver_in_whole_quarters() {
    let (device, panel) = card::open();
    let data = random(4 * MIB);
    let ((has_begun, begun), (release, released)) = (mpsc::channel(), mpsc::channel());
    *panel.hold_next_copy.lock().unwrap() = Some((has_begun, released));
    let (copied, calls) = std::thread::scope(|scope| {
        scope.spawn(|| device.upload(&data).unwrap());
        begun.recv().unwrap();
        let _release = release;
        let before = panel.copies.load(SeqCst);
        let copied = device.upload(&data).unwrap().to_vec().unwrap();
        (copied, panel.copies.load(SeqCst) - before)
    });
    assert!(copied == data);
    assert_eq!((calls, panel.unstaged.load(SeqCst)), (8, 0));
}

#[test]
fn queued_uploads_hold_their_staging_and_a_copy_then_falls_back_to_the_driver() {
    let (device, panel) = card::open();
    device.set_staging_limit(8 * MIB).unwrap();
    let (stream, data) = (device.stream().unwrap(), random(8 * MIB));
    let gate = stall(&stream);
    let queued: Vec<_> = data.chunks(MIB).map(|part| stream.upload(part).unwrap()).collect();
    let blocking = device.upload(&[1u8; MIB]).unwrap();
    assert_eq!((panel.unstaged.load(SeqCst), device.transfer_stats().driver_fallbacks), (MIB, 1));
    drop(gate);
    stream.synchronize().unwrap();
    assert!(queued.iter().flat_map(|mem| mem.to_vec().unwrap()).eq(data));
    assert!(blocking.to_vec().unwrap() == [1; MIB]);
    assert_eq!((panel.unstaged.load(SeqCst), panel.peak_pinned.load(SeqCst)), (MIB, 8 * MIB));
    device.trim().unwrap();
    assert_eq!(panel.pinned.load(SeqCst), 0);
}

#[test]
fn a_batch_of_many_slices_is_staged_on_several_threads() {
    let (device, panel) = card::open();
    let (stream, data) = (device.stream().unwrap(), random(9 * MIB));
    let alloc = |part: &[u8]| stream.alloc(part.len(), Kind::Device).unwrap();
    let mut tensors: Vec<_> = data.chunks(70_001).map(alloc).collect();
    stream.copy_batch(tensors.iter_mut().zip(data.chunks(70_001))).unwrap();
    assert_eq!(panel.unstaged.load(SeqCst), 0);
    assert!(tensors.iter().flat_map(|mem| mem.to_vec().unwrap()).eq(data));
}

#[test]
fn rows_and_pieces_survive_the_wrap_of_the_ring() {
    let (device, panel) = card::open();
    device.set_staging_limit(MIB).unwrap();
    let data = random(4 * MIB);
    let rows = Rows { width: 5001, height: 700, dst_pitch: 5003, src_pitch: 5500 };
    let row = |row| Piece { dst: row * rows.dst_pitch, src: row * rows.src_pitch, len: rows.width };
    let mut pieces: Vec<_> = (0..rows.height).map(row).collect();
    fastrand::shuffle(&mut pieces);
    let mut expected = vec![0; data.len()];
    pieces
        .iter()
        .for_each(|piece| expected[piece.dst_range()].copy_from_slice(&data[piece.src_range()]));

    let mut by_rows = device.alloc(data.len(), Kind::Device).unwrap();
    by_rows.copy_rows_from(&data, rows).unwrap();
    let mut by_pieces = device.alloc(data.len(), Kind::Device).unwrap();
    by_pieces.copy_pieces_from(&data, &pieces).unwrap();
    assert_eq!(panel.unstaged.load(SeqCst), 0);
    assert!(by_rows.to_vec().unwrap() == expected && by_pieces.to_vec().unwrap() == expected);
}

#[test]
fn two_devices_exchange_with_rings_and_without() {
    let data = random(9 * MIB + 5);
    for limit in [2 * MIB, 0] {
        let ((here, panel), (there, _)) = (card::open(), card::open());
        [&here, &there].iter().for_each(|device| device.set_staging_limit(limit).unwrap());
        let (src, mut dst) =
            (here.upload(&data).unwrap(), there.alloc(data.len(), Kind::Device).unwrap());
        assert_eq!(dst.route_from(&src).unwrap(), Route::Staged);
        dst.copy_from(&src).unwrap();
        assert!(dst.to_vec().unwrap() == data);
        assert_eq!(panel.peak_pinned.load(SeqCst), limit);
    }
}

#[test]
fn zeros_are_written_only_when_some_would_be_seen() {
    let (device, panel) = card::open();
    let _whole = device.upload(&[1u8; 64]).unwrap();
    assert_eq!(panel.fills.load(SeqCst), 0);
    let mut part = device.alloc::<u8>(4, Kind::Device).unwrap();
    part.view_mut(1..).unwrap().copy_from(&[1, 2, 3]).unwrap();
    assert_eq!((part.to_vec().unwrap(), panel.fills.load(SeqCst)), (vec![0, 1, 2, 3], 1));
}
