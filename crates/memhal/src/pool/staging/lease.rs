//! Staging for queued uploads: bytes of a slab that outlive the call.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Slab, Staging};
use crate::driver::RawBuffer;
use crate::order::{Fence, Fences};

/// Leases start on a cache line, so that no two threads write the same one.
const LEAST_ALIGNMENT: usize = 64;

/// A slab that is cut into leases from front to back, and reused as a whole.
pub(super) struct SharedSlab {
    pub(super) slab: Arc<Slab>,
    /// The work that reads its released leases.
    pub(super) work: Fences,
    used: usize,
    leases: usize,
}

impl SharedSlab {
    pub(super) fn has_ended(&self) -> bool {
        self.leases == 0 && self.work.have_ended()
    }
}

/// Bytes of staging that one upload or batch has to itself.
pub(crate) struct Lease<'a> {
    staging: &'a Staging,
    slab: Arc<Slab>,
    /// The part of the slab that has not been taken.
    room: Range<usize>,
    read_by: Option<Fence>,
}

impl Staging {
    /// Returns `None` if `size` is more than a slab, or there is no room.
    pub(crate) fn lease(&self, size: usize) -> Option<Lease<'_>> {
        let slab_size = self.slab_size().filter(|&slab_size| size <= slab_size)?;
        let cut = |shared: &mut SharedSlab| {
            let offset = shared.used.next_multiple_of(self.alignment());
            shared.used = Some(offset + size).filter(|&end| end <= shared.slab.size)?;
            shared.leases += 1;
            let room = offset..shared.used;
            Some(Lease { staging: self, slab: Arc::clone(&shared.slab), room, read_by: None })
        };
        if let Some(lease) = self.state.lock().shared.last_mut().and_then(cut) {
            return Some(lease);
        }
        let slab = self.take_slab(slab_size)?;
        let mut state = self.state.lock();
        state.shared.push(SharedSlab { slab, work: Fences::new(), used: 0, leases: 0 });
        state.shared.last_mut().and_then(cut)
    }

    fn alignment(&self) -> usize {
        self.device.info().copy_alignment.max(LEAST_ALIGNMENT)
    }
}

impl Lease<'_> {
    /// The slab that it lies in.
    pub(crate) fn slab(&self) -> &Arc<Slab> {
        &self.slab
    }

    /// Takes `size` of its bytes, if it has them, and returns their offset in the slab.
    pub(crate) fn take(&mut self, size: usize) -> Option<usize> {
        let offset = self.room.start.next_multiple_of(self.staging.alignment());
        self.room.start = offset.checked_add(size).filter(|&end| end <= self.room.end)?;
        Some(offset)
    }

    /// Gives the bytes back once the work of `fence` has ended.
    pub(crate) fn release_after(mut self, fence: &Fence) {
        self.read_by = Some(fence.clone());
    }
}

impl Slab {
    pub(crate) fn buffer(&self) -> &RawBuffer {
        &self.buffer
    }

    pub(crate) fn address(&self) -> NonNull<u8> {
        self.address
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.staging.state.lock();
        let is_ours = |shared: &&mut SharedSlab| Arc::ptr_eq(&shared.slab, &self.slab);
        if let Some(shared) = state.shared.iter_mut().rfind(is_ours) {
            shared.leases -= 1;
            if let Some(fence) = self.read_by.take() {
                shared.work.insert(fence);
            }
        }
    }
}
