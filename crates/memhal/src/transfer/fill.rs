//! Repeating a pattern of any length, on drivers that can only repeat a byte.
//!
//! The start of the range is *seeded* with the pattern, and copies then double what is there.

use std::ops::Range;
use std::ptr::NonNull;

use hal::{Access, Error, ErrorKind, Kind, Place, Result, Support};

use super::StreamContext;
use super::cpu_access::begin_cpu_access;
use crate::driver::{Queue, RawBuffer};
use crate::order::Queued;
use crate::shape::{Shape, try_with_capacity};
use crate::storage::Span;
use crate::sys;

/// About how many bytes an uploaded seed has.
const UPLOADED_SEED: usize = 64 << 10;
/// A seed of up to this many bytes costs less as one fill for each than as an upload.
const CHEAP_BYTE_FILLS: usize = 16;
/// Where a seed cannot be uploaded, it is still queued byte by byte up to this length.
const MOST_BYTE_FILLS: usize = 64;

/// How a seed may get to the device.
pub(super) enum Seed<'a> {
    /// From this vector, which outlives the work. The upload may block.
    Blocking(&'a mut Vec<u8>),
    /// Without blocking this stream's caller.
    Queued(&'a StreamContext),
}

/// Answers "unsupported", with nothing queued, if the device cannot do it.
///
/// # Safety
///
/// The terms of use of [`hal::Memcpy`] hold, and the range is a whole number of patterns.
pub(super) unsafe fn enqueue(
    queue: Queue<'_>,
    dst: &RawBuffer,
    range: Range<usize>,
    pattern: &[u8],
    seed: Seed<'_>,
) -> Result<()> {
    // SAFETY: the caller's terms cover every call, as each stays within the range.
    unsafe {
        match queue.fill(dst, range.clone(), pattern) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            queued => return queued,
        }
        let start = dst.place(range.start);
        let unit = aligned_len(pattern.len(), dst.device().info().copy_alignment);
        let long = UPLOADED_SEED.next_multiple_of(unit).min(range.len());
        let seeded = match seed {
            Seed::Blocking(bytes) => {
                *bytes = try_with_capacity(long)?;
                bytes.extend(pattern.iter().cycle().take(long));
                let from = Place::Host(NonNull::from(bytes.as_slice()).cast());
                queue.copy(start, from, &Shape::Flat(long))?;
                long
            }
            Seed::Queued(stream) => {
                let support = stream.device().copy_support(start, start);
                let short =
                    if unit <= MOST_BYTE_FILLS { unit } else { pattern.len() }.min(range.len());
                if support == Support::No || pattern.len() == 1 {
                    return Err(cannot_queue());
                } else if unit.min(range.len()) > CHEAP_BYTE_FILLS
                    && support == Support::Queued
                    && upload_seed(stream, start, pattern, long)?
                {
                    long
                } else if short <= MOST_BYTE_FILLS {
                    let mut bytes = range.clone().zip(pattern.iter().cycle()).take(short);
                    bytes.try_for_each(|(at, &byte)| queue.fill(dst, at..at + 1, &[byte]))?;
                    short
                } else {
                    return Err(cannot_queue());
                }
            }
        };
        double(queue, start, seeded, range.len())
    }
}

/// The shortest multiple of `len` that is also one of `alignment`, a power of two. Doubling from there
/// makes no copy that blocks.
fn aligned_len(len: usize, alignment: usize) -> usize {
    len.saturating_mul((alignment >> len.trailing_zeros().min(usize::BITS - 1)).max(1))
}

/// Queues `size` bytes of `pattern` to `start`, from pinned memory. Returns false, with nothing
/// queued, if that would take a wait.
///
/// # Safety
///
/// The terms of use of [`hal::Memcpy`] hold for those bytes.
unsafe fn upload_seed(
    stream: &StreamContext,
    start: Place<'_>,
    pattern: &[u8],
    size: usize,
) -> Result<bool> {
    // A graph would go on reading the block after it had been freed.
    if stream.timeline.is_capturing()? {
        return Ok(false);
    }
    let Ok(scratch) = stream.scratch(Kind::Pinned, size) else { return Ok(false) };
    let seed = Span::of(&scratch);
    let (Some(from), Some(_)) = (seed.place_on(stream.device()), seed.direct_address()) else {
        return Ok(false);
    };
    let is_idle = matches!(scratch.tracker.poll(Access::Write), Ok(true));
    if !is_idle || stream.device().copy_support(start, from) != Support::Queued {
        return Ok(false);
    }
    // SAFETY: the block is idle and ours alone, and gets a fence before it is dropped.
    let queued = unsafe {
        sys::fill(begin_cpu_access(seed, Access::Write)?, size, pattern);
        stream.timeline.queue().copy(start, from, &Shape::Flat(size))
    };
    scratch.tracker.record(Access::Read, &stream.timeline.fence(), Queued::All);
    queued.map(|()| true)
}

/// Repeats the first `filled` bytes at `start` until there are `size`.
///
/// # Safety
///
/// The terms of use of [`hal::Memcpy`] hold for those `size` bytes.
unsafe fn double(queue: Queue<'_>, start: Place<'_>, mut filled: usize, size: usize) -> Result<()> {
    while filled < size {
        let step = filled.min(size - filled);
        // SAFETY: both ranges lie within the size, one before `filled` and one after.
        unsafe { queue.copy(start.advance(filled), start, &Shape::Flat(step))? };
        filled += step;
    }
    Ok(())
}

fn cannot_queue() -> Error {
    Error::unsupported("the device cannot queue this fill")
}

#[cfg(test)]
mod tests {
    use super::aligned_len;

    #[test]
    fn a_seed_is_whole_patterns_and_ends_on_the_copy_alignment() {
        let lens = [(4, 64), (12, 64), (3, 1), (128, 64), (3, 4)];
        assert_eq!(lens.map(|(len, alignment)| aligned_len(len, alignment)), [64, 192, 3, 128, 12]);
    }
}
