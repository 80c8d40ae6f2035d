//! Errors for system calls that failed.

use hal::{Error, ErrorKind};
use rustix::io::Errno;

use crate::system::out_of_memory;

/// The error for a `call` that failed, in the system's own words.
pub(super) fn syscall_error(call: &'static str, errno: Errno) -> Error {
    Error::new(ErrorKind::Driver, errno.kind().to_string()).with_call(call, errno.raw_os_error())
}

/// The error for a `call` that failed to provide `size` bytes.
pub(super) fn allocation_error(call: &'static str, errno: Errno, size: usize) -> Error {
    match errno {
        Errno::NOMEM | Errno::AGAIN => out_of_memory(size).with_call(call, errno.raw_os_error()),
        _ => syscall_error(call, errno).context(format_args!("the system refused {size} bytes")),
    }
}
