//! memhal's memory inside other libraries.

#[cfg(feature = "cudarc-019")]
pub mod cudarc_019;
#[cfg(feature = "dlpack")]
pub mod dlpack;

use crate::order::Timeline;

/// The handle that stands for the calling thread's own default CUDA stream.
const PER_THREAD: usize = 2;

/// Returns true if a graph may be being captured there.
///
/// CUDA's legacy stream answers with an error while a stream that it synchronises with captures, and
/// recording on it then would invalidate that capture.
fn is_capturing(timeline: &Timeline) -> bool {
    timeline.queue().is_capturing().unwrap_or_else(|_| timeline.device().check().is_ok())
}
