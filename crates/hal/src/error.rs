//! The one error type of memhal and its backends.

use std::borrow::Cow;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

/// A result whose error is [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What callers handle differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Memory, or another resource of the driver, has run out for now. Freeing some may help.
    OutOfMemory,
    /// The request can never fit: its size overflows, or exceeds a fixed limit.
    TooLarge,
    /// This device or system lacks the ability.
    Unsupported,
    /// The call itself is wrong: a range out of bounds, unequal lengths, an unknown name.
    InvalidArgument,
    /// The driver is missing, too old or a stub, or it has no such device.
    Unavailable,
    /// The device runs no more work in this process, and its memory is gone.
    DeviceLost,
    /// The driver or the system refused for another reason.
    Driver,
    /// The call would have had to wait, on a stream that was told not to. It has done nothing.
    WouldBlock,
    /// A file or a socket failed, or ended early. The system's error is the [source](std::error::Error::source).
    Io,
}

/// What was asked, what refused it, and what to do.
///
/// ```
/// use hal::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::OutOfMemory, "the card is full")
///     .with_call("cuMemAlloc", 2)
///     .context("cannot allocate 64 bytes");
/// assert_eq!(error.code(), Some(2));
/// assert_eq!(
///     error.to_string(),
///     "cannot allocate 64 bytes: the card is full (cuMemAlloc returned 2)"
/// );
/// ```
pub struct Error(Box<Details>);

impl Clone for Error {
    /// Out of line, so that a check which may repeat an earlier error stays small enough to inline.
    #[cold]
    fn clone(&self) -> Error {
        Self(self.0.clone())
    }
}

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: Cow<'static, str>,
    call: Option<(&'static str, i64)>,
    requested: Option<usize>,
    limit: Option<usize>,
    source: Option<Source>,
}

/// Shared, so that an error can be cloned. Nothing changes it, so a panic cannot leave it torn.
type Source = Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>;

impl Error {
    /// An error of `kind`. The message starts in lower case and has no full stop.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        let message = message.into();
        Self(Box::new(Details {
            kind,
            message,
            call: None,
            requested: None,
            limit: None,
            source: None,
        }))
    }

    /// An error of kind [`ErrorKind::Unsupported`].
    pub fn unsupported(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// An error of kind [`ErrorKind::InvalidArgument`].
    pub fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// Names the driver or system call that failed, and its code.
    #[must_use]
    pub fn with_call(mut self, call: &'static str, code: impl Into<i64>) -> Self {
        self.0.call = Some((call, code.into()));
        self
    }

    /// Records the bytes asked for. The message should give them too.
    #[must_use]
    pub fn with_requested(mut self, bytes: usize) -> Self {
        self.0.requested = Some(bytes);
        self
    }

    /// Records the limit that refused the request. The message should give it too.
    #[must_use]
    pub fn with_limit(mut self, bytes: usize) -> Self {
        self.0.limit = Some(bytes);
        self
    }

    /// Attaches the error that caused this one, for [`source`](std::error::Error::source) to return.
    ///
    /// `Display` does not print the source, so the message must make sense without it.
    ///
    /// ```
    /// use std::error::Error as _;
    /// use std::io;
    ///
    /// use hal::{Error, ErrorKind};
    ///
    /// let error = Error::new(ErrorKind::Driver, "cannot write the log: the disk is full")
    ///     .with_source(io::Error::from(io::ErrorKind::StorageFull));
    /// let cause = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    /// assert_eq!(cause.map(io::Error::kind), Some(io::ErrorKind::StorageFull));
    /// ```
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(AssertUnwindSafe(Box::new(source))));
        self
    }

    /// Puts what was being attempted in front of the message.
    #[must_use]
    pub fn context(mut self, attempt: impl fmt::Display) -> Self {
        self.0.message = format!("{attempt}: {}", self.0.message).into();
        self
    }

    /// How a caller should treat it.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The driver or system call that failed, if one did.
    pub fn call(&self) -> Option<&'static str> {
        self.0.call.map(|(call, _)| call)
    }

    /// That call's own error code.
    pub fn code(&self) -> Option<i64> {
        self.0.call.map(|(_, code)| code)
    }

    /// The bytes asked for, where a size was refused.
    pub fn requested(&self) -> Option<usize> {
        self.0.requested
    }

    /// The limit, in bytes, that refused them.
    pub fn limit(&self) -> Option<usize> {
        self.0.limit
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_ref()?.0.as_ref())
    }
}

/// Keeps the error inside, for [`io::Error::downcast`]. If its source is an I/O error, the result has
/// that error's kind; otherwise the kind that is nearest to the [`ErrorKind`].
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let cause =
            std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<Self>());
        let kind = match (cause, error.kind()) {
            (Some(cause), _) => cause.kind(),
            (None, ErrorKind::OutOfMemory) => io::ErrorKind::OutOfMemory,
            (None, ErrorKind::TooLarge | ErrorKind::InvalidArgument) => io::ErrorKind::InvalidInput,
            (None, ErrorKind::Unsupported) => io::ErrorKind::Unsupported,
            (None, ErrorKind::Unavailable) => io::ErrorKind::NotFound,
            (None, ErrorKind::WouldBlock) => io::ErrorKind::WouldBlock,
            (None, ErrorKind::DeviceLost | ErrorKind::Driver | ErrorKind::Io) => {
                io::ErrorKind::Other
            }
        };
        Self::new(kind, error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        match self.0.call {
            Some((call, code)) => write!(f, " ({call} returned {code})"),
            None => Ok(()),
        }
    }
}

/// Reads as a sentence too, since `main` prints its error this way.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use super::{Error, ErrorKind};

    fn full_disk() -> Error {
        Error::new(ErrorKind::Driver, "cannot write")
            .with_source(io::Error::from(io::ErrorKind::StorageFull))
    }

    #[test]
    fn a_source_survives_context_and_cloning_and_is_not_printed() {
        fn copy<T: Clone + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>(value: &T) -> T {
            value.clone()
        }
        let error = copy(&full_disk().context("cannot log"));
        assert!(error.source().unwrap().is::<io::Error>());
        assert_eq!(error.to_string(), "cannot log: cannot write");
        assert!(Error::invalid("no cause").source().is_none());
    }

    #[test]
    fn an_io_error_has_the_nearest_kind_and_gives_the_error_back() {
        assert_eq!(io::Error::from(full_disk()).kind(), io::ErrorKind::StorageFull);
        let refusal = Error::new(ErrorKind::WouldBlock, "busy");
        assert_eq!(io::Error::from(refusal).kind(), io::ErrorKind::WouldBlock);
        let error = io::Error::from(Error::new(ErrorKind::OutOfMemory, "full").with_limit(8));
        assert_eq!((error.kind(), error.to_string()), (io::ErrorKind::OutOfMemory, "full".into()));
        assert_eq!(error.downcast::<Error>().unwrap().limit(), Some(8));
    }
}
