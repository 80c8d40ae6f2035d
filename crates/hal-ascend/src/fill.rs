//! Filling device memory without sending it all over the bus.
//!
//! For a fill, ACL allocates pinned memory, fills that on the CPU and uploads it, up to 64 MiB. So
//! only the start of a long range is left to ACL, and copies on the device double it from there.

use crate::chip::ALIGNMENT;

/// How much ACL fills of a long range, after the bytes before its first aligned address.
const SEED: usize = 256 << 10;

/// A copy within the range, by offsets from its start.
#[derive(Debug)]
pub(crate) struct Doubling {
    pub(crate) dst: usize,
    pub(crate) src: usize,
    pub(crate) len: usize,
}

/// Splits a fill of `len` bytes at `address` into the number of bytes for ACL to fill, and the
/// copies that fill the rest in order. Both ends of each copy are aligned.
pub(crate) fn plan(address: usize, len: usize) -> (usize, impl Iterator<Item = Doubling>) {
    let src = address.wrapping_neg() % ALIGNMENT;
    let seed = len.min(src + SEED);
    let mut filled = seed;
    let copies = std::iter::from_fn(move || {
        if filled == len {
            return None;
        }
        let copy = Doubling { dst: filled, src, len: (filled - src).min(len - filled) };
        filled += copy.len;
        Some(copy)
    });
    (seed, copies)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_are_aligned_read_only_what_is_filled_and_end_with_the_range() {
        for address in [4096, 4097, 4159] {
            for len in [1, 63, SEED, SEED + 64, 3 * SEED + 5, 1 << 30] {
                let (mut filled, copies) = plan(address, len);
                assert!(filled < SEED + ALIGNMENT);
                for copy in copies {
                    assert!(copy.dst == filled && copy.src + copy.len <= filled, "{copy:?}");
                    assert_eq!(((address + copy.dst) | (address + copy.src)) % ALIGNMENT, 0);
                    filled += copy.len;
                }
                assert_eq!(filled, len);
            }
        }
    }

    #[test]
    fn a_gibibyte_takes_twelve_copies() {
        assert_eq!(plan(0, 1 << 30).1.count(), 12);
    }
}
