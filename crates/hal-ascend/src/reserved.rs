//! Reserved address ranges, and the memory behind them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;

use hal::{ErrorKind, Result};

use crate::context::Context;
use crate::driver::sys::*;
use crate::driver::{Driver, Handle, lock};

/// Device addresses. Dropping them frees what is still mapped there.
pub(crate) struct ReservedRange {
    context: &'static Context,
    pub(crate) start: Handle,
    /// The physical memory at each offset. ACL wants it unmapped before it is freed.
    mappings: Mutex<BTreeMap<usize, Handle>>,
}

impl ReservedRange {
    pub(crate) fn new(context: &'static Context, size: usize) -> Result<Self> {
        let start = context.run(|acl| {
            // SAFETY: it writes one address.
            Handle::new(|out| unsafe {
                acl.aclrtReserveMemAddress(out, size, 0, ptr::null_mut(), 0)
            })
        })?;
        Ok(Self { context, start, mappings: Mutex::default() })
    }

    /// # Safety
    ///
    /// `range` is whole granules within the range, with nothing mapped.
    pub(crate) unsafe fn commit(&self, range: Range<usize>) -> Result<()> {
        let (address, size) = (self.start.0.wrapping_byte_add(range.start), range.len());
        let properties = properties(self.context);
        // SAFETY: the caller's terms. Memory that could not be mapped is freed at once.
        let memory = self.context.run(|acl| unsafe {
            let memory = Handle::new(|out| acl.aclrtMallocPhysical(out, size, &properties, 0))?;
            acl.aclrtMapMem(address, size, 0, memory.0, 0).inspect_err(|_| free(acl, memory))?;
            Ok(memory)
        })?;
        lock(&self.mappings).insert(range.start, memory);
        Ok(())
    }

    /// # Safety
    ///
    /// A commit starts at `offset`, and no work uses it.
    pub(crate) unsafe fn decommit(&self, offset: usize) -> Result<()> {
        // SAFETY: the caller's terms.
        self.context.run_even_if_lost(|acl| unsafe { self.unmap(acl, offset) })
    }

    /// # Safety
    ///
    /// As for [`decommit`](Self::decommit), and the context is current.
    unsafe fn unmap(&self, acl: &Driver, offset: usize) -> Result<()> {
        // SAFETY: the caller's terms.
        unsafe { acl.aclrtUnmapMem(self.start.0.wrapping_byte_add(offset))? };
        let memory = lock(&self.mappings).remove(&offset);
        // SAFETY: it has just been unmapped.
        memory.into_iter().for_each(|memory| unsafe { free(acl, memory) });
        Ok(())
    }
}

impl Drop for ReservedRange {
    fn drop(&mut self) {
        let offsets: Vec<_> = lock(&self.mappings).keys().copied().collect();
        // SAFETY: the owner has seen the range's work end, and the range goes only once it is empty.
        self.context.release(|acl| unsafe {
            // A mapping that stays would keep the whole range, so each is tried twice.
            let unmap = |offset| self.unmap(acl, offset).or_else(|_| self.unmap(acl, offset));
            offsets.into_iter().map(unmap).fold(Ok(()), Result::and)?;
            acl.aclrtReleaseMemAddress(self.start.0)
        });
    }
}

/// # Safety
///
/// `memory` is mapped nowhere, and is not used again.
unsafe fn free(acl: &Driver, memory: Handle) {
    // SAFETY: the caller's terms.
    if let Err(error) = unsafe { acl.aclrtFreePhysical(memory.0) } {
        tracing::debug!(%error, "ACL did not take physical memory back");
    }
}

/// The unit of the device's mappings, or `None` if it has no virtual memory.
pub(crate) fn granularity(context: &Context) -> Result<Option<usize>> {
    if context.chip.is_board {
        return Ok(None);
    }
    let (mut properties, mut bytes) = (properties(context), 0usize);
    // SAFETY: it reads the properties, and writes one size.
    let asked = context.run(|acl| unsafe {
        acl.aclrtMemGetAllocationGranularity(
            &mut properties,
            ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM,
            &mut bytes,
        )
    });
    match asked {
        Ok(()) => Ok(Some(bytes).filter(|bytes| bytes.is_power_of_two())),
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
        Err(error) => Err(error),
    }
}

fn properties(context: &Context) -> aclrtPhysicalMemProp {
    aclrtPhysicalMemProp {
        handle_type: ACL_MEM_HANDLE_TYPE_NONE,
        allocation_type: ACL_MEM_ALLOCATION_TYPE_PINNED,
        attribute: ACL_HBM_MEM_HUGE,
        location: aclrtMemLocation {
            id: context.ordinal.cast_unsigned(),
            kind: ACL_MEM_LOCATION_TYPE_DEVICE,
        },
        reserved: 0,
    }
}
