//! Memory that an outside device knows by its address.

use memhal::{Attached, ErrorKind, Kind, Mem, Native};

use crate::card::card;
use crate::{host, refused};

#[test]
fn a_block_dropped_while_released_goes_to_no_later_allocation() {
    let device = card(|_| {});
    let mut frame = device.alloc::<u8>(4096, Kind::Pinned).unwrap();
    let address = frame.host_ptr().unwrap();
    frame.release_external().unwrap();
    drop(frame);

    let next = device.alloc::<u8>(4096, Kind::Pinned).unwrap();
    assert_ne!(next.host_ptr().unwrap(), address);
    drop(next);
    device.trim().unwrap();
    // SAFETY: this is the outside device, which still has the frame.
    unsafe { address.write_bytes(7, 4096) };
    assert_eq!(device.alloc::<u8>(4096, Kind::Pinned).unwrap().read().unwrap(), [0; 4096]);
}

#[test]
fn a_block_that_was_acquired_again_is_reused() {
    let device = card(|_| {});
    let mut frame = device.alloc::<u8>(4096, Kind::Pinned).unwrap();
    let address = frame.host_ptr().unwrap();
    frame.release_external().unwrap();
    frame.acquire_external().unwrap();
    drop(frame);
    assert_eq!(device.alloc::<u8>(4096, Kind::Pinned).unwrap().host_ptr().unwrap(), address);
}

/// Sevens that another library owns.
fn adopted_sevens() -> Mem<u8> {
    let mut bytes = vec![7_u8; 64];
    let address = Native::Address(bytes.as_mut_ptr().expose_provenance() as u64);
    // SAFETY: the vector is the owner, and nothing else uses it.
    unsafe { host().adopt(address, 64, Kind::Host, bytes) }.unwrap()
}

#[test]
fn memory_that_has_been_released_is_never_replaced_by_a_copy() {
    let mut frame = host().alloc::<u8>(64, Kind::Host).unwrap();
    let address = frame.host_ptr().unwrap();
    frame.release_external().unwrap();
    frame.acquire_external().unwrap();
    refused(frame.attach_or_copy(&card(|_| {})), ErrorKind::Unsupported, "would not see a copy");
    assert_eq!(frame.host_ptr().unwrap(), address);
    assert!(matches!(frame.attach_or_copy(&host()).unwrap(), Attached::InPlace));
}

#[test]
fn the_copy_of_adopted_memory_is_not_released_in_its_place() {
    let mut frame = adopted_sevens();
    let device = card(|info| info.capabilities |= memhal::Capabilities::MAPPED);
    assert!(matches!(frame.attach_or_copy(&device).unwrap(), Attached::Copied(_)));
    refused(frame.release_external(), ErrorKind::InvalidArgument, "knows only the original");
    assert_eq!(frame.read().unwrap(), [7; 64]);
}
