//! Making a stream with options.

#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Priority, QueueOptions, Result};

use super::{Device, Stream};
use crate::driver::OwnedQueue;
use crate::transfer::{Blocking, StreamContext};

/// The choices for [`Device::stream_with`].
///
/// ```
/// use memhal::{Device, ErrorKind, Kind, Priority, StreamOptions};
///
/// let options = StreamOptions::new().priority(Priority::High).never_block();
/// let stream = Device::best()?.stream_with(options)?;
/// let tokens = stream.upload(&[1u32, 2, 3])?;
/// let refused = stream.copy(&mut [0; 3], &tokens).unwrap_err();
/// assert_eq!(refused.kind(), ErrorKind::WouldBlock);
/// # Ok::<(), memhal::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamOptions {
    queue: QueueOptions,
    blocking: Blocking,
}

impl StreamOptions {
    /// Asks for a stream like that of [`Device::stream`].
    pub fn new() -> Self {
        Self { queue: QueueOptions::default(), blocking: Blocking::Wait }
    }

    /// Sets whose kernels start first when several streams have one waiting. Only CUDA heeds it.
    #[doc(alias = "cudaStreamCreateWithPriority", alias = "cuStreamCreateWithPriority")]
    #[must_use]
    pub fn priority(mut self, priority: Priority) -> Self {
        self.queue.priority = priority;
        self
    }

    /// Keeps memhal's own copy kernels off the stream, so that its copies to and from the host take no
    /// compute units from your kernels.
    ///
    /// Batches of small pieces then run at the driver's speed. A driver may still use kernels of its own,
    /// as CUDA's does within device memory.
    #[must_use]
    pub fn without_copy_kernels(mut self) -> Self {
        self.queue.copy_kernels = false;
        self
    }

    /// Makes the stream refuse with [`WouldBlock`] any copy, fill, upload, wait or grant that would wait
    /// for earlier work or run on the caller's thread.
    ///
    /// Plain slices (except as the source of an upload or a batch) and host memory that is not
    /// [attached](crate::Mem::attach) are refused on every device. So the host device shows where a
    /// server would block on CUDA.
    ///
    /// [`Stream::synchronize`] still waits. So may an allocation that needs the driver, and a driver
    /// whose own queue is full.
    #[must_use]
    pub fn never_block(mut self) -> Self {
        self.blocking = Blocking::Refuse;
        self
    }
}

impl Default for StreamOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl Device {
    /// Makes a stream with a priority or other options, that is ordered against no other.
    ///
    /// # Errors
    ///
    /// As for [`stream`](Self::stream).
    pub fn stream_with(&self, options: StreamOptions) -> Result<Stream> {
        self.raw().check()?;
        let queue = OwnedQueue::create(self.raw(), options.queue);
        let queue = queue.map_err(|error| error.context(format_args!("no stream on {self}")))?;
        Ok(Stream { context: StreamContext::new(self.pool(), queue, options.blocking) })
    }
}
