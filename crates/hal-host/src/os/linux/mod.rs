//! Linux and Android.

mod dma_buf;
mod mapping;
mod numa;
mod reserved;

pub(crate) use dma_buf::{
    begin_access, dma_heap, end_access, map_dma_buf, poll_fences, udmabuf, wait_fences,
};
use hal::{Error, ErrorKind};
pub(crate) use mapping::{Mapping, advise_huge};
pub(crate) use numa::{nodes_of, run_on};
pub(crate) use reserved::reserve;
use rustix::io::Errno;
pub(crate) use rustix::param::page_size;

pub(crate) const HAS_VIRTUAL_MEMORY: bool = true;

/// The error for a `call` that failed, in the system's own words.
fn failed(call: &'static str, errno: Errno) -> Error {
    Error::new(ErrorKind::Driver, errno.kind().to_string()).with_call(call, errno.raw_os_error())
}

/// The error for a `call` that refused to provide `size` bytes.
fn refused(call: &'static str, errno: Errno, size: usize) -> Error {
    match errno {
        Errno::NOMEM | Errno::AGAIN => {
            crate::system::exhausted(size).with_call(call, errno.raw_os_error())
        }
        _ => failed(call, errno).context(format_args!("the system refused {size} bytes")),
    }
}
