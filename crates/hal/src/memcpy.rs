//! An in-order queue of copies and fills.

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;

use crate::{Buffer, Error, Event, Location, Piece, Result, Rows, Timing};

/// Where one end of a copy starts.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    /// So many bytes into a buffer.
    Buffer(&'a dyn Buffer, usize),
    /// In host memory that may be pageable. Where another library has pinned a part of it, a copy may
    /// answer [`InvalidArgument`](crate::ErrorKind::InvalidArgument), and the caller stages it.
    Host(NonNull<u8>),
}

impl fmt::Debug for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Place::Buffer(buffer, offset) => f
                .debug_struct("Buffer")
                .field("size", &buffer.size())
                .field("offset", offset)
                .finish(),
            Place::Host(address) => f.debug_tuple("Host").field(address).finish(),
        }
    }
}

impl Place<'_> {
    /// The place `bytes` further on.
    #[must_use]
    pub fn advance(self, bytes: usize) -> Self {
        match self {
            Place::Buffer(buffer, offset) => Place::Buffer(buffer, offset.wrapping_add(bytes)),
            Place::Host(address) => {
                Place::Host(address.map_addr(|address| address.saturating_add(bytes)))
            }
        }
    }
}

/// An in-order queue of copies and fills: a CUDA or ACL stream, or an OpenCL command queue.
///
/// Several threads may queue work at once. Dropping the queue may block, and loses no queued work.
///
/// # Terms of use
///
/// The unsafe methods share these terms:
///
/// 1. Every byte named is within its buffer or host allocation, and committed.
/// 2. No byte written is read or written by another part of the same call.
/// 3. The two ends of a copy are a pair that [`copy_support`](crate::Allocator::copy_support)
///    accepts.
/// 4. The memory stays alive, and nothing unordered conflicts with the work, until a later event
///    completes or [`synchronize`](Self::synchronize) succeeds. That holds after an error too, since
///    part of the work may have been queued. The one exception is
///    [borrowed memory](crate::Allocator::accepts_borrowed_memory).
///
/// Descriptions, such as a pattern or a list of pieces, are borrowed only for the call.
///
/// # Safety
///
/// Work takes effect in the order in which it was queued, and touches only the bytes named.
#[doc(alias = "stream", alias = "queue", alias = "command_queue")]
pub unsafe trait Memcpy: Any + Send + Sync {
    /// Copies `size` bytes.
    ///
    /// # Errors
    ///
    /// If the driver refuses to queue the copy; see also [`Place::Host`]. A failure while it runs is
    /// reported by a later event, or by [`synchronize`](Self::synchronize).
    ///
    /// # Safety
    ///
    /// The [terms of use](Memcpy#terms-of-use).
    unsafe fn copy(&self, dst: Place<'_>, src: Place<'_>, size: usize) -> Result<()>;

    /// Repeats `pattern` over `range`, whose length is a multiple of the pattern's.
    ///
    /// One byte over this device's [`Kind::Device`](crate::Kind::Device) memory must work. Anything
    /// else may be unsupported, as a buffer of another device or backend is.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for a buffer or a pattern that this queue cannot
    /// fill. Otherwise as for [`copy`](Self::copy).
    ///
    /// # Safety
    ///
    /// The [terms of use](Memcpy#terms-of-use).
    unsafe fn fill(&self, dst: &dyn Buffer, range: Range<usize>, pattern: &[u8]) -> Result<()>;

    /// Marks the point after all work queued so far, and sees to it that the work starts.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the driver has run out of events.
    fn record(&self, timing: Timing) -> Result<Box<dyn Event>>;

    /// As [`record`](Self::record), with a [reusable](Event::is_reusable) event of this queue whose work has
    /// ended. Queues that were told to wait for it earlier are not affected.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for an event that is not reusable. After any error, the
    /// event is only dropped.
    fn record_again(&self, _event: &mut dyn Event) -> Result<()> {
        Err(Error::unsupported("this device records each event once"))
    }

    /// Holds later work until `event` completes, without blocking. If the work before the event
    /// fails, this queue reports a failure too.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for an event that this queue cannot wait for, such as
    /// another backend's.
    fn wait(&self, event: &dyn Event) -> Result<()>;

    /// Blocks until all work queued so far has ended, and reports any failure of it once.
    ///
    /// # Errors
    ///
    /// If any of the work failed, or the driver could not wait for it.
    ///
    /// Only `Ok` proves that the work has ended. After an error the caller asks again, on a lost device
    /// too, and leaks the memory of that work unless it then gets `Ok`. So answer `Ok` only when the
    /// driver has confirmed that the queue is idle.
    fn synchronize(&self) -> Result<()>;

    /// Copies rows in one go.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the driver has no 2D copy for these rows; the
    /// caller then copies them one by one. Otherwise as for [`copy`](Self::copy).
    ///
    /// # Safety
    ///
    /// The [terms of use](Memcpy#terms-of-use).
    unsafe fn copy_rows(&self, _dst: Place<'_>, _src: Place<'_>, _rows: Rows) -> Result<()> {
        Err(Error::unsupported("this queue has no 2D copy"))
    }

    /// Copies pieces in one go, in any order. Their offsets count from `dst` and `src`.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the driver has no batched copy for these pieces;
    /// the caller then copies them one by one. Otherwise as for [`copy`](Self::copy).
    ///
    /// # Safety
    ///
    /// The [terms of use](Memcpy#terms-of-use).
    unsafe fn copy_pieces(
        &self,
        _dst: Place<'_>,
        _src: Place<'_>,
        _pieces: &[Piece],
    ) -> Result<()> {
        Err(Error::unsupported("this queue has no batched copy"))
    }

    /// Migrates part of a managed buffer ahead of its use.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the buffer is not managed memory of this backend.
    ///
    /// # Safety
    ///
    /// The [terms of use](Memcpy#terms-of-use).
    unsafe fn prefetch(&self, _of: &dyn Buffer, _range: Range<usize>, _to: Location) -> Result<()> {
        Err(Error::unsupported("only managed memory can be prefetched"))
    }

    /// Runs `function` on another thread when the queue gets there, and holds later work until it
    /// returns. The function does not unwind, and calls no driver.
    ///
    /// Required by [`HOST_FUNCTIONS`](crate::Capabilities::HOST_FUNCTIONS).
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the queue runs no host functions, or is capturing
    /// a graph.
    fn call(&self, _function: Box<dyn FnOnce() + Send>) -> Result<()> {
        Err(Error::unsupported("this device's streams do not run host functions"))
    }

    /// Runs `body` once, now, with the queue's context current on this thread. The previous context
    /// is restored where the driver allows it, also if `body` unwinds.
    ///
    /// # Errors
    ///
    /// If the context cannot be made current. `body` has then not run.
    fn with_context(&self, body: &mut dyn FnMut()) -> Result<()> {
        body();
        Ok(())
    }

    /// Whether work is being captured into a graph instead of run. While it is, the caller neither
    /// records nor waits, and captured work must stay valid however often the graph is replayed.
    ///
    /// # Errors
    ///
    /// If the driver cannot report the state of the queue.
    fn is_capturing(&self) -> Result<bool> {
        Ok(false)
    }

    /// The driver's handle, such as a `CUstream` or a `cl_command_queue`. Null if there is none.
    fn native(&self) -> *mut c_void {
        std::ptr::null_mut()
    }
}
