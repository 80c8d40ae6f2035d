//! Making large pinned memory out of huge pages, which is quicker than asking the driver.

use std::ptr::NonNull;

use hal::{Buffer, Capabilities, Error, ErrorKind, HostMemory, Kind, Request, Result};
use hal_pages::Pages;

use super::RawDevice;
use crate::sys;

/// From this size, pinning huge pages of our own beats the driver's allocator.
const PIN_FROM: usize = 2 << 20;
/// From this size, pages are touched only if the host has them to spare.
const ASK_HOST_FROM: usize = 64 << 20;

/// Zeroed pages, and the buffer that pins them. The buffer must be dropped first.
pub(super) struct PinnedPages {
    pub(super) buffer: Box<dyn Buffer>,
    pub(super) pages: Box<dyn Buffer>,
    pub(super) address: NonNull<u8>,
}

/// Returns `None` if the request is better left to the driver's allocator.
pub(super) fn pin_huge_pages(device: &RawDevice, request: Request) -> Result<Option<PinnedPages>> {
    let is_suitable = device.info().has(Capabilities::PIN_BY_ATTACHING)
        && matches!(request.kind, Kind::Pinned | Kind::Mapped)
        && !request.write_combined
        && request.size >= PIN_FROM;
    if !is_suitable {
        return Ok(None);
    }
    check_host_has(request.size)?;
    let pinned = pin(device, request.size);
    Ok(pinned
        .inspect_err(|error| tracing::debug!(%error, "leaving pinned memory to the driver"))
        .ok())
}

fn pin(device: &RawDevice, size: usize) -> Result<PinnedPages> {
    let pages = Box::new(Pages::huge(size)?);
    // DMA from the device's own node crosses no link between sockets.
    device.info().numa_node.inspect(|&node| pages.prefer_node(node));
    let address = pages.address();
    // SAFETY: the pages are ours alone, and hold zeros.
    unsafe { sys::fault_in(address, pages.size()) };
    let memory = HostMemory::new(address, pages.size());
    // SAFETY: the pages outlive the buffer.
    let buffer = device.call(|device| unsafe { device.attach(memory) })?;
    Ok(PinnedPages { buffer, pages, address })
}

/// Touching more pages than the host has would get the process killed instead of an error.
fn check_host_has(size: usize) -> Result<()> {
    if size >= ASK_HOST_FROM
        && let Some(free) = hal_pages::available_memory()
        && free < size
    {
        let reason = format!("the host has only {free} bytes available");
        return Err(Error::new(ErrorKind::OutOfMemory, reason).with_limit(free));
    }
    Ok(())
}
