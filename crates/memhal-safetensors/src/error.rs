//! Errors that name a file.

use std::fmt::Display;
use std::io;
use std::path::Path;

use memhal::{Error, ErrorKind};

/// What is wrong with the contents of `path`.
pub(crate) fn malformed(path: &Path, problem: impl Display) -> Error {
    Error::invalid(format!("{}: {problem}", path.display()))
}

/// For `map_err`: the system's refusal to do `attempt` to `path`.
pub(crate) fn failed(attempt: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let message = format!("cannot {attempt} {}: {cause}", path.display());
        Error::new(ErrorKind::Io, message).with_source(cause)
    }
}
