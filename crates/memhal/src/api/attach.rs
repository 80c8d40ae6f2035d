//! Using host memory from a device, in place.

use bytemuck::Pod;
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Error, ErrorKind, Kind, Result};

use super::{Device, Mem};
use crate::driver::RawBuffer;
use crate::storage::{Allocation, Sharing};
use crate::transfer;

/// What [`Mem::attach_or_copy`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Attached {
    /// The device uses the memory where it is.
    InPlace,
    /// The device refused for this reason, so the elements moved to new memory.
    Copied(Error),
}

/// # Attaching host memory to a device
impl<T: Pod> Mem<T> {
    /// Lets `device` use this [`Kind::Host`] memory in place.
    ///
    /// That pins it for CUDA, registers it with ACL, or imports it into Mali. Copies to and from that
    /// device are then direct, and its kernels can reach the memory.
    ///
    /// It never copies. Memory can be attached to several devices, and stays so until it is
    /// detached or dropped. The call waits for the work on the memory, which includes a dma-buf's own
    /// fences.
    ///
    /// ```
    /// use memhal::{Device, Kind};
    ///
    /// let device = Device::open("host")?;
    /// let mut table = device.alloc::<u64>(1 << 10, Kind::Host)?;
    /// table.attach(&device)?;
    /// assert!(table.is_attached(&device));
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the memory is of another kind, split, protected or released.
    /// [`Unsupported`] if the device cannot use it in place, and [`OutOfMemory`] if no more can be pinned.
    #[doc(alias = "pin", alias = "register", alias = "import", alias = "page_lock")]
    #[doc(alias = "cudaHostRegister", alias = "cuMemHostRegister")]
    #[doc(alias = "aclrtHostRegister", alias = "clImportMemoryARM")]
    pub fn attach(&mut self, device: &Device) -> Result<()> {
        let explain = self.explain_attaching(device);
        match self.prepare_to_attach(device).map_err(explain)? {
            Some(allocation) => allocation.attach(device.pool()).map_err(explain),
            None => Ok(()),
        }
    }

    /// Attaches the memory if `device` allows it, and otherwise replaces it by a copy on that device.
    ///
    /// The device's kernels can reach the copy: it is [`Kind::Mapped`] where there is that, or else
    /// [`Kind::Device`].
    ///
    /// A dma-buf, a hardware buffer, or memory that has ever been [released](Self::release_external), is attached or
    /// refused, and never replaced: an outside device would go on using the original. For the same
    /// reason, the copy of [adopted](Device::adopt) memory cannot be released.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for memory that no device could attach, such as a part or another kind. The
    /// device's own refusal for memory that is never replaced, and otherwise as for [`Device::alloc`].
    pub fn attach_or_copy(&mut self, device: &Device) -> Result<Attached> {
        let explain = self.explain_attaching(device);
        let Some(allocation) = self.prepare_to_attach(device).map_err(explain)? else {
            return Ok(Attached::InPlace);
        };
        let reason = match allocation.attach(device.pool()).map_err(explain) {
            Ok(()) => return Ok(Attached::InPlace),
            Err(error) if error.kind() == ErrorKind::DeviceLost => return Err(error),
            Err(error) => error,
        };
        let buffer = allocation.buffer();
        if buffer.is_some_and(RawBuffer::has_system_handle)
            || allocation.sharing == Sharing::HasBeenReleased
        {
            return Err(reason.context(
                "an outside device shares this memory and would not see a copy, so keep it and \
                 use copy_from for each frame",
            ));
        }
        let is_adopted = buffer.is_some_and(RawBuffer::is_adopted);
        let kind = if device.info().supports(Kind::Mapped) { Kind::Mapped } else { Kind::Device };
        let mut copy = device.alloc(self.len(), kind)?;
        copy.copy_from(&*self)?;
        if is_adopted {
            copy.region.allocation_mut()?.sharing = Sharing::CopyOfAdopted;
        }
        *self = copy;
        Ok(Attached::Copied(reason))
    }

    /// Undoes [`attach`](Self::attach), after waiting for all work on the memory.
    ///
    /// It does nothing if the memory is not attached to `device`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] while the memory is split.
    #[doc(alias = "unpin", alias = "unregister", alias = "page_unlock")]
    #[doc(
        alias = "cudaHostUnregister",
        alias = "cuMemHostUnregister",
        alias = "aclrtHostUnregister"
    )]
    pub fn detach(&mut self, device: &Device) -> Result<()> {
        self.device().raw().check()?;
        if self.is_attached(device) {
            transfer::acquire_whole(&mut self.region)?.detach(device.raw());
        }
        Ok(())
    }

    /// Returns true if the memory is attached to `device`. Empty memory never is, and never needs to be.
    pub fn is_attached(&self, device: &Device) -> bool {
        self.region.allocation().attachment(device.raw()).is_some()
    }

    /// Checks all that does not depend on the device's driver, and waits for the work on the memory.
    /// Returns `None` if it is attached already.
    fn prepare_to_attach(&mut self, device: &Device) -> Result<Option<&mut Allocation>> {
        device.raw().check()?;
        let access = self.region.allocation().max_access();
        self.region.allocation().check(access)?;
        let kind = self.kind();
        if kind != Kind::Host {
            return Err(Error::invalid(format!(
                "only host memory can be, and this is {kind} memory"
            )));
        }
        if self.is_attached(device) {
            return Ok(None);
        }
        let allocation = transfer::acquire_whole(&mut self.region)?;
        // The producer of a dma-buf that was just adopted may still be at work.
        allocation.buffer().map_or(Ok(()), |buffer| buffer.wait_implicit_fences(access))?;
        Ok(Some(allocation))
    }

    fn explain_attaching<'d>(
        &self,
        device: &'d Device,
    ) -> impl Fn(Error) -> Error + Copy + use<'d, T> {
        let size = self.region.size();
        move |error| {
            error.context(format_args!("cannot attach {size} bytes to {device} without a copy"))
        }
    }
}
