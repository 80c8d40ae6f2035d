//! Fills at any address, from the driver's fills of bytes and of aligned words.

use cudarc::driver::sys::CUdeviceptr;
use hal::Result;

use crate::stream::BoundStream;

/// One call to the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memset {
    Bytes { address: CUdeviceptr, value: u8, count: usize },
    Words { address: CUdeviceptr, value: [u8; 4], count: usize },
}

impl Memset {
    /// # Safety
    ///
    /// The terms of use of [`hal::Memcpy`].
    pub(crate) unsafe fn queue(
        self,
        BoundStream { driver, handle }: BoundStream<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's terms, and `memsets` aligns the words.
        let status = unsafe {
            match self {
                Memset::Bytes { address, value, count } => {
                    driver.cuMemsetD8Async(address, value, count, handle)
                }
                Memset::Words { address, value, count } => {
                    driver.cuMemsetD32Async(address, u32::from_le_bytes(value), count, handle)
                }
            }
        };
        status.check()
    }
}

/// Returns a 4-byte word that fills memory as `pattern` does, if there is one.
pub(crate) fn word(pattern: &[u8]) -> Option<[u8; 4]> {
    if pattern.is_empty() {
        return None;
    }
    let repeats = |period: &usize| {
        pattern.len().is_multiple_of(*period)
            && pattern.chunks(*period).all(|chunk| chunk == &pattern[..*period])
    };
    let period = [1, 2, 4].into_iter().find(repeats)?;
    Some(std::array::from_fn(|index| pattern[index % period]))
}

/// The calls that repeat `word` over `size` bytes at `address`.
pub(crate) fn memsets(address: CUdeviceptr, size: usize, word: [u8; 4]) -> Vec<Memset> {
    if word == [word[0]; 4] {
        return vec![Memset::Bytes { address, value: word[0], count: size }];
    }
    let head = size.min((address.wrapping_neg() % 4) as usize);
    let count = (size - head) / 4;
    let value = std::array::from_fn(|index| word[(head + index) % 4]);
    let body =
        (count > 0).then_some(Memset::Words { address: address + head as u64, value, count });
    let edge =
        |at: usize| Memset::Bytes { address: address + at as u64, value: word[at % 4], count: 1 };
    (0..head).chain(head + 4 * count..size).map(edge).chain(body).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_pattern_is_native_only_if_it_repeats_within_four_bytes() {
        assert_eq!(word(&[7; 3]), Some([7; 4]));
        assert_eq!(word(&[1, 2, 1, 2, 1, 2]), Some([1, 2, 1, 2]));
        assert_eq!(word(&[1, 2, 3, 4, 1, 2, 3, 4]), Some([1, 2, 3, 4]));
        assert_eq!(word(&[1, 2, 1]), None);
        assert_eq!(word(&[1, 2, 3, 4, 1, 2]), None);
        assert_eq!(word(&[]), None);
    }

    #[test]
    fn memsets_write_the_pattern_and_nothing_else_at_any_alignment() {
        for (start, size) in (0..4).flat_map(|start| (1..14).map(move |size| (start, size))) {
            let mut memory = [0u8; 20];
            for memset in memsets(start as u64, size, [1, 2, 3, 4]) {
                let (address, bytes) = match memset {
                    Memset::Bytes { address, value, count } => (address, vec![value; count]),
                    Memset::Words { address, value, count } => {
                        assert_eq!(address % 4, 0);
                        (address, value.repeat(count))
                    }
                };
                memory[address as usize..][..bytes.len()].copy_from_slice(&bytes);
            }
            let mut expected = [0u8; 20];
            (0..size).for_each(|at| expected[start + at] = at as u8 % 4 + 1);
            assert_eq!(memory, expected, "{size} bytes at {start}");
        }
    }
}
