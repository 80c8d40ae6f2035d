//! What memhal's own tests of host memory do not reach.

use hal::{Buffer, BufferFlags, ErrorKind};
use hal_pages::{Pages, ReservedRange, max_allocation};

#[test]
fn huge_pages_start_and_end_on_two_mebibytes() {
    let pages = Pages::huge((2 << 20) + 1).unwrap();
    assert_eq!(pages.size(), 4 << 20);
    assert_eq!(pages.address().addr().get() % (2 << 20), 0);
    assert!(pages.flags().contains(BufferFlags::ZEROED));
}

#[test]
fn more_pages_than_ram_and_swap_are_too_large() {
    for size in [max_allocation() + 1, usize::MAX] {
        for allocate in [Pages::huge, Pages::with_size] {
            assert_eq!(allocate(size).unwrap_err().kind(), ErrorKind::TooLarge);
        }
    }
}

#[test]
fn a_reserved_range_is_a_whole_number_of_granules() {
    for size in [0, 1, ReservedRange::GRANULARITY + 1, usize::MAX] {
        assert_eq!(ReservedRange::new(size).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    let range = ReservedRange::new(ReservedRange::GRANULARITY);
    assert_eq!(range.is_ok(), ReservedRange::IS_SUPPORTED);
}
