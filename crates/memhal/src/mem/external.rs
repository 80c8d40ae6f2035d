//! Handing memory to a device that memhal does not drive.

use bytemuck::Pod;

use super::{Backing, Bar, Span, Storage};
use crate::{Access, Error, Mem, Result};

pub(super) static RELEASED: Bar = Bar {
    allows_reads: false,
    reason: "the memory has been released to an outside device; take it back with Mem::acquire_external",
};

/// Whether an outside device may know the memory by its address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    NeverReleased,
    HasBeenReleased,
    /// It took the place of adopted memory, and an outside device would know only the original.
    CopyOfAdopted,
}

impl<T: Pod> Mem<T> {
    /// Hands it to an outside device, such as a camera, which knows it by its dma-buf descriptor
    /// or its [address](Self::host_ptr). Refused for memory that has neither, and while it is
    /// split.
    ///
    /// It waits for all work on the memory, and makes what the CPU wrote to a dma-buf visible. Until
    /// [`acquire_external`](Self::acquire_external), every use is an error; attachments stay. To
    /// avoid the wait, poll [`is_ready`](Self::is_ready) for [`Access::Write`] first.
    ///
    /// Memory that is dropped while released is leaked, with a warning, since the device may still
    /// write it. A dma-buf is not leaked: the kernel keeps it for its other users.
    pub fn release_external(&mut self) -> Result<()> {
        self.try_release().map_err(|error| error.context("cannot release memory"))
    }

    /// Takes it back once the outside device has finished. It does nothing unless it is released.
    ///
    /// For a dma-buf it waits for the fences that other drivers have put on it, and the CPU and the
    /// devices that it is attached to then see what was written meanwhile. For other memory that
    /// depends on the hardware: a Mali may read stale data from attached host memory, and
    /// [`release_external`](Self::release_external) warns of that.
    pub fn acquire_external(&mut self) -> Result<()> {
        self.device().health().check()?;
        if self.is_released() {
            let allocation = self.region.settle_alone()?;
            if let Some(backing) = allocation.backing() {
                let waited = backing.buffer().wait_implicit_fences(allocation.max_access());
                waited.map_err(|error| error.context("cannot acquire memory"))?;
            }
            allocation.reset_bar();
        }
        Ok(())
    }

    /// Whether it has been [released](Self::release_external) and not acquired again.
    pub fn is_released(&self) -> bool {
        self.region.allocation().is_released()
    }

    /// For what may be done to protected memory, but not while an outside device has it.
    pub(crate) fn check_not_released(&self) -> Result<()> {
        if self.is_released() { Err(Error::invalid(RELEASED.reason)) } else { Ok(()) }
    }

    fn try_release(&mut self) -> Result<()> {
        if self.is_released() {
            return self.device().health().check();
        }
        let allocation = self.region.allocation();
        allocation.check(allocation.max_access())?;
        if allocation.sharing == Sharing::CopyOfAdopted {
            return Err(Error::invalid(
                "attach_or_copy put this copy in the place of adopted memory, and an outside \
                 device knows only the original; keep that, and use copy_from for each frame",
            ));
        }
        let is_reachable = |it: &Backing| it.dma_buf.is_some() || it.plain_address().is_some();
        if !allocation.kind.is_cpu_visible() || !allocation.backing().is_none_or(is_reachable) {
            return Err(Error::invalid(format!(
                "this {} memory has no fixed CPU address; allocate with host::dma_heap",
                allocation.kind
            )));
        }
        self.region.settle_alone()?;
        Span::of(&self.region).lend_to_device(Access::Write)?;
        let allocation = self.region.alone()?;
        if let Storage::Own(backing) = &mut allocation.storage {
            backing.warn_of_stale_reads();
        }
        allocation.bar = Some(&RELEASED);
        allocation.sharing = Sharing::HasBeenReleased;
        Ok(())
    }
}
