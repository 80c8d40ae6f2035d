//! Handing memory to a device that memhal does not drive.

use bytemuck::Pod;
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Access, Error, Result};

use super::{Event, Mem};
use crate::driver::RawBuffer;
use crate::storage::{Restriction, Sharing};
use crate::transfer;

/// # Sharing with an outside device
impl<T: Pod> Mem<T> {
    /// Hands the memory to an outside device, such as a camera.
    ///
    /// That device knows it by its dma-buf descriptor, its hardware buffer or its [address](Self::host_ptr), or
    /// it is where [adopted](super::Device::adopt) memory came from.
    ///
    /// The call waits for all work on the memory, and makes what the CPU wrote to a dma-buf visible.
    /// Until [`acquire_external`](Self::acquire_external), every use is an error; attachments stay.
    /// [`queue_release_external`](Self::queue_release_external) does not wait.
    ///
    /// Memory that is dropped while released is leaked, with a warning, since the device may still
    /// write it. A dma-buf or a hardware buffer is not leaked: the system keeps it for its other users.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for memory that nothing outside can know, and while it is split or protected.
    pub fn release_external(&mut self) -> Result<()> {
        let released = self.prepare_release(Access::Write).and_then(|()| {
            transfer::hand_over(&mut self.region)?;
            self.mark_released(Access::Write)
        });
        released.map_err(|error| error.context("cannot release memory"))
    }

    /// Releases the memory with no wait. The outside device may have `access` once the event is complete.
    ///
    /// | `access` | The event follows | Until it is acquired, memhal may |
    /// |---|---|---|
    /// | [`Write`](Access::Write) | All work so far | Do nothing with it, as after [`release_external`](Self::release_external) |
    /// | [`Read`](Access::Read) | The writes so far | Read it, so that a GPU, an NPU and an encoder read one frame together |
    ///
    /// Memory that is released for reading can be released again for writing.
    ///
    /// ```
    /// use memhal::{Access, Device, Kind};
    ///
    /// # futures_lite::future::block_on(async {
    /// let device = Device::open("host")?;
    /// let mut frame = device.alloc::<u8>(4096, Kind::Pinned)?;
    /// device.stream()?.fill(&mut frame, 7)?;
    /// frame.queue_release_external(Access::Read)?.await?; // an encoder may now read it
    /// assert_eq!(frame.read()?[0], 7);
    /// assert!(frame.fill(0).is_err());
    /// frame.acquire_external()?;
    /// # Ok::<(), memhal::Error>(())
    /// # })?;
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`release_external`](Self::release_external), and [`InvalidArgument`] for reading while it is released for
    /// writing. If the event fails, the memory stays released, and must not be handed over.
    pub fn queue_release_external(&mut self, access: Access) -> Result<Event> {
        let released = self.prepare_release(access).and_then(|()| {
            let fence = transfer::queue_hand_over(&mut self.region, access)?;
            self.mark_released(access)?;
            Ok(Event::of(fence, self.device().raw()))
        });
        released.map_err(|error| error.context("cannot release memory"))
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
            let allocation = self.region.allocation_mut()?;
            if let Some(buffer) = allocation.buffer() {
                let waited = buffer.wait_implicit_fences(allocation.max_access());
                waited.map_err(|error| error.context("cannot acquire memory"))?;
            }
            allocation.reset_restriction();
        }
        Ok(())
    }

    /// Takes the memory back with no wait, while the outside device may still be at work.
    ///
    /// That work is then ordered like memhal's own. It ends with the `sync_files`, which are duplicated, and
    /// with the fences that are on a dma-buf now. Memory that was released for reading can be read meanwhile.
    /// Memory that is not released, such as a frame that was just adopted, takes the fences too.
    ///
    /// No device can wait for such a fence, so a stream's caller would. Await [`ready`](Self::ready) first.
    ///
    /// ```no_run
    /// # use std::os::fd::BorrowedFd;
    /// # async fn process(frame: &mut memhal::Mem<u8>, fence: Option<BorrowedFd<'_>>) -> memhal::Result<()> {
    /// frame.queue_acquire_external(fence)?;
    /// frame.ready(memhal::Access::Read).await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// If a writer's sync file signals an error, reading is an error until the memory has been overwritten, or released for writing.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if a descriptor is not a sync file, and [`Driver`] if the system cannot poll a dma-buf.
    /// The memory is then as it was.
    #[cfg(any(target_os = "linux", target_os = "android"))]
    #[doc(alias = "sync_file", alias = "fence")]
    pub fn queue_acquire_external<'f>(
        &mut self,
        sync_files: impl IntoIterator<Item = std::os::fd::BorrowedFd<'f>>,
    ) -> Result<()> {
        use crate::order::{Fence, Queued};

        self.device().raw().check()?;
        let explain = |error: Error| error.context("cannot acquire memory");
        let allocation = self.region.allocation();
        let theirs = allocation.released_for().unwrap_or(Access::Write);
        let mut work = Vec::new();
        for file in sync_files {
            work.push((theirs, Fence::foreign(hal_pages::SyncFile::new(file).map_err(explain)?)));
        }
        // What conflicts with reading is their writing, and what conflicts with writing is all their work.
        for (ours, theirs) in [(Access::Read, theirs), (allocation.max_access(), Access::Read)] {
            work.extend(
                allocation.implicit_fence(ours).map_err(explain)?.map(|fence| (theirs, fence)),
            );
        }
        if self.is_released() {
            self.region.allocation_mut()?.reset_restriction();
        }
        work.iter()
            .for_each(|(access, fence)| self.region.tracker.record(*access, fence, Queued::Part));
        Ok(())
    }

    /// Returns true if the memory has been [released](Self::release_external), for writing or for reading, and not acquired again.
    pub fn is_released(&self) -> bool {
        self.region.allocation().released_for().is_some()
    }

    /// For what may be done to protected memory, but not while an outside device has it.
    pub(crate) fn check_not_released(&self) -> Result<()> {
        self.region
            .allocation()
            .released_for()
            .map_or(Ok(()), |it| Err(Restriction::Released(it).error()))
    }

    fn prepare_release(&mut self, access: Access) -> Result<()> {
        let allocation = self.region.allocation();
        match allocation.released_for() {
            None => allocation.check(allocation.max_access())?,
            Some(Access::Write) if access == Access::Read => return self.check_not_released(),
            Some(_) => allocation.device().check()?,
        }
        if allocation.sharing == Sharing::CopyOfAdopted {
            return Err(Error::invalid(
                "attach_or_copy put this copy in the place of adopted memory, and an outside \
                 device knows only the original; keep that, and use copy_from for each frame",
            ));
        }
        let is_visible = allocation.kind.is_cpu_visible();
        let is_known = |it: &RawBuffer| {
            it.has_system_handle()
                || it.is_adopted()
                || (is_visible && it.direct_address().is_some())
        };
        if !allocation.buffer().map_or(is_visible, is_known) {
            return Err(Error::invalid(format!(
                "this {} memory has no fixed CPU address, and was not adopted; allocate with host::dma_heap",
                allocation.kind
            )));
        }
        self.region.allocation_mut()?;
        if access == Access::Write {
            self.region.tracker.forgive_foreign_writes();
        }
        Ok(())
    }

    fn mark_released(&mut self, access: Access) -> Result<()> {
        let allocation = self.region.allocation_mut()?;
        allocation.restriction = Some(Restriction::Released(access));
        allocation.sharing = Sharing::HasBeenReleased;
        if access == Access::Write {
            allocation.warn_of_stale_reads();
        }
        Ok(())
    }
}
