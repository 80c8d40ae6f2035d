//! Handing memory to a device that memhal does not drive.

use bytemuck::Pod;
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Error, Result};

use super::Mem;
use crate::driver::RawBuffer;
use crate::storage::{Restriction, Sharing};
use crate::transfer;

/// # Sharing with an outside device
impl<T: Pod> Mem<T> {
    /// Hands the memory to an outside device, such as a camera.
    ///
    /// That device knows it by its dma-buf descriptor or its [address](Self::host_ptr).
    ///
    /// The call waits for all work on the memory, and makes what the CPU wrote to a dma-buf visible.
    /// Until [`acquire_external`](Self::acquire_external), every use is an error; attachments stay. To
    /// avoid the wait, poll [`is_ready`](Self::is_ready) for [`Access::Write`](hal::Access::Write) first.
    ///
    /// Memory that is dropped while released is leaked, with a warning, since the device may still
    /// write it. A dma-buf is not leaked: the kernel keeps it for its other users.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for memory that has neither a descriptor nor a fixed address, and while it is
    /// split or protected.
    pub fn release_external(&mut self) -> Result<()> {
        self.try_release().map_err(|error| error.context("cannot release memory"))
    }

    /// Takes the memory back once the outside device has finished. It does nothing unless it is released.
    ///
    /// For a dma-buf it waits for the fences that other drivers have put on it, and the CPU and the
    /// devices that it is attached to then see what was written meanwhile. For other memory that
    /// depends on the hardware: a Mali may read stale data from attached host memory, and
    /// [`release_external`](Self::release_external) warns of that.
    ///
    /// # Errors
    ///
    /// [`Driver`] if the system cannot wait for a dma-buf's fences. The memory then stays released.
    pub fn acquire_external(&mut self) -> Result<()> {
        self.device().raw().check()?;
        if self.is_released() {
            let allocation = transfer::acquire_whole(&mut self.region)?;
            if let Some(buffer) = allocation.buffer() {
                let waited = buffer.wait_implicit_fences(allocation.max_access());
                waited.map_err(|error| error.context("cannot acquire memory"))?;
            }
            allocation.reset_restriction();
        }
        Ok(())
    }

    /// Returns true if the memory has been [released](Self::release_external) and not acquired again.
    pub fn is_released(&self) -> bool {
        self.region.allocation().is_released()
    }

    /// For what may be done to protected memory, but not while an outside device has it.
    pub(crate) fn check_not_released(&self) -> Result<()> {
        if self.is_released() { Err(Restriction::Released.error()) } else { Ok(()) }
    }

    fn try_release(&mut self) -> Result<()> {
        if self.is_released() {
            return self.device().raw().check();
        }
        let allocation = self.region.allocation();
        allocation.check(allocation.max_access())?;
        if allocation.sharing == Sharing::CopyOfAdopted {
            return Err(Error::invalid(
                "attach_or_copy put this copy in the place of adopted memory, and an outside \
                 device knows only the original; keep that, and use copy_from for each frame",
            ));
        }
        let is_reachable = |it: &RawBuffer| it.is_dma_buf() || it.direct_address().is_some();
        if !allocation.kind.is_cpu_visible() || !allocation.buffer().is_none_or(is_reachable) {
            return Err(Error::invalid(format!(
                "this {} memory has no fixed CPU address; allocate with host::dma_heap",
                allocation.kind
            )));
        }
        let allocation = transfer::hand_over(&mut self.region)?;
        allocation.restriction = Some(Restriction::Released);
        allocation.sharing = Sharing::HasBeenReleased;
        allocation.warn_of_stale_reads();
        Ok(())
    }
}
