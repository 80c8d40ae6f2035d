//! The threads that share copies.

use std::num::NonZero;

use crate::sys::cores;

/// Sets how many threads, the caller included, may share the CPU's part of a copy.
///
/// The default is `MEMHAL_COPY_THREADS`, or else 12. It is always capped at the number that the
/// process may run. With 1, memhal starts no thread for copies.
pub fn set_copy_threads(threads: NonZero<usize>) {
    cores::set_threads(threads);
}

/// For memhal's own tests, so that a small, busy machine runs copies as a large, idle one does. It may
/// change in any release.
#[doc(hidden)]
pub fn assume_cores(cores: NonZero<usize>) {
    cores::assume(cores);
}
