//! Protecting and locking pages.

use memhal::host::{HostMem, Placement, Protection, page_size};
use memhal::{Access, ErrorKind, Kind, Mem, Piece, Rows};

use crate::kernel::{address, permissions};
use crate::{host, opening_late, refused, stalled_stream};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;
const READ_WRITE: Protection = Protection::READ.union(Protection::WRITE);

fn sevens() -> Mem<u8> {
    let mut mem = Placement::anywhere().alloc(4).unwrap();
    mem.fill(7).unwrap();
    mem
}

/// Tries every safe way to write.
#[track_caller]
fn assert_writes_fail(mem: &mut Mem<u8>, words: &str) {
    let (stream, other) = (host().stream().unwrap(), sevens());
    let piece = [Piece { dst: 0, src: 2, len: 1 }];
    let rows = Rows { width: 1, height: 2, dst_pitch: 2, src_pitch: 1 };
    for result in [
        mem.write().map(drop),
        mem.fill(1),
        mem.copy_from_slice(&[1; 4]),
        mem.copy_from(&other),
        mem.copy_rows_from(&other, rows),
        mem.copy_pieces_from(&other, &piece),
        mem.copy_pieces_within(&piece),
        stream.fill(&mut *mem, 1),
        stream.copy(&mut *mem, &other),
        stream.launch(|launch| launch.write(&mut *mem).map(drop)),
        mem.attach(&host()),
        mem.split_off(1).map(drop),
    ] {
        refused(result, INVALID, words);
    }
}

#[test]
fn read_only_memory_is_read_and_refuses_every_write() {
    let mut mem = sevens();
    mem.protect(Protection::READ).unwrap();
    assert_eq!((permissions(address(&mem)), mem.protection()), ("r-", Protection::READ));
    assert_writes_fail(&mut mem, "read-only");
    assert_eq!(mem.to_vec().unwrap(), [7; 4]);
    let mut mem = HostMem::try_from(mem).unwrap_err().into_inner();

    mem.protect(READ_WRITE).unwrap();
    mem.write().unwrap()[0] = 1;
    assert_eq!(mem.read().unwrap(), [1, 7, 7, 7]);
}

#[test]
fn memory_without_access_refuses_reads_too_and_keeps_its_bytes() {
    let (mut mem, mut other) = (sevens(), sevens());
    let at = address(&mem);
    mem.protect(Protection::empty()).unwrap();
    assert_eq!(permissions(at), "--");
    assert_writes_fail(&mut mem, "protected");
    for result in [
        mem.read().map(drop),
        mem.to_vec().map(drop),
        mem.is_ready(Access::Read).map(drop),
        other.copy_from(&mem),
        host().stream().unwrap().copy(&mut other, &mem),
        mem.attach_or_copy(&host()).map(drop),
    ] {
        refused(result, INVALID, "protected");
    }
    refused(mem.lock_pages(), INVALID, "lock them first");
    mem.protect(Protection::READ).unwrap();
    assert_eq!((permissions(at), mem.read().unwrap()), ("r-", &[7; 4][..]));
}

#[test]
fn released_pages_are_out_of_reach_until_they_are_acquired() {
    let ((stream, gate), mut mem) = (stalled_stream(&host()), sevens());
    let start = mem.host_ptr().unwrap();
    stream.fill(&mut mem, 3).unwrap();
    opening_late(gate, || mem.release_external()).unwrap();
    // SAFETY: this is the outside device, which has the four bytes now.
    assert_eq!(unsafe { start.replace(9) }, 3);
    assert_writes_fail(&mut mem, "released");
    refused(mem.read(), INVALID, "released");
    refused(mem.protect(READ_WRITE), INVALID, "released");
    mem.acquire_external().unwrap();
    assert_eq!(mem.read().unwrap(), [9, 3, 3, 3]);
}

#[test]
fn releasing_lifts_no_protection_and_gives_no_vector_away() {
    let mut mem = sevens();
    mem.protect(Protection::READ).unwrap();
    refused(mem.release_external(), INVALID, "read-only");
    mem.acquire_external().unwrap();
    assert_writes_fail(&mut mem, "read-only");

    let mut vector = Mem::try_from(vec![1u8]).unwrap();
    vector.release_external().unwrap();
    let refusal = Vec::try_from(vector).unwrap_err();
    assert!(refusal.to_string().contains("released"), "{refusal}");
    refusal.into_inner().acquire_external().unwrap();
    refused(host().upload(&[1u8]).unwrap().release_external(), INVALID, "no fixed CPU address");
}

#[test]
fn write_only_pages_are_refused_and_nothing_changes() {
    let mut mem = sevens();
    refused(mem.protect(Protection::WRITE), INVALID, "add Protection::READ");
    assert_eq!(mem.write().unwrap(), [7; 4]);
}

#[test]
fn protection_leaves_neighbours_alone() {
    let mut all: Vec<_> = (0..9).map(|_| host().alloc::<u8>(1, Kind::Host).unwrap()).collect();
    all[4].protect(Protection::empty()).unwrap();
    for mem in all.iter().filter(|mem| mem.protection() == READ_WRITE) {
        assert_eq!(permissions(address(mem)), "rw");
    }
    assert_eq!(all.iter_mut().filter_map(|mem| mem.fill(1).ok()).count(), 8);
}

#[test]
fn protection_waits_for_queued_work() {
    let ((stream, gate), mut mem) = (stalled_stream(&host()), sevens());
    stream.fill(&mut mem, 3).unwrap();
    opening_late(gate, || mem.protect(Protection::READ)).unwrap();
    assert_eq!(mem.read().unwrap(), [3; 4]);
}

#[test]
fn protection_waits_for_the_work_of_a_dropped_part() {
    let ((stream, gate), mut mem) = (stalled_stream(&host()), sevens());
    stream.fill(&mut mem.split_off(2).unwrap(), 3).unwrap();
    let filled = stream.record().unwrap();
    opening_late(gate, || mem.protect(Protection::empty())).unwrap();
    filled.synchronize().unwrap();
}

#[test]
fn pages_that_others_use_are_neither_protected_nor_locked() {
    let mut split = Placement::anywhere().alloc::<u8>(2 * page_size()).unwrap();
    let _tail = split.split_off(page_size()).unwrap();
    for (mut mem, words) in [
        (split, "join its parts"),
        (Mem::try_from(vec![1_u8; 100]).unwrap(), "as a vector's"),
        (host().alloc(100, Kind::Pinned).unwrap(), "pinned memory"),
        (host().alloc(100, Kind::Device).unwrap(), "device memory"),
    ] {
        refused(mem.protect(Protection::READ), INVALID, words);
        refused(mem.lock_pages(), INVALID, words);
        mem.fill(2).unwrap();
    }
}

#[test]
fn attached_memory_is_protected_only_once_detached() {
    let mut mem = sevens();
    mem.attach(&host()).unwrap();
    refused(mem.protect(Protection::READ), INVALID, "detach");
    mem.detach(&host()).unwrap();
    mem.protect(Protection::READ).unwrap();
}
