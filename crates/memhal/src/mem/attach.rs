//! Using host memory from a device, in place.

use bytemuck::Pod;

use super::external::Sharing;
use super::{Backing, Span, Storage};
use crate::{Device, Error, ErrorKind, Kind, Mem, Result};

/// What [`Mem::attach_or_copy`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Attached {
    /// The device uses the memory where it is.
    InPlace,
    /// The device refused for this reason, so the elements moved to new memory.
    Copied(Error),
}

impl<T: Pod> Mem<T> {
    /// Lets `device` use this [`Kind::Host`] memory in place: pins it for CUDA, registers it with
    /// ACL, or imports it into Mali. Copies to and from that device are then direct, and its kernels
    /// can reach the memory.
    ///
    /// It never copies. Memory can be attached to several devices, and stays so until it is
    /// detached or dropped. It must not be split at the time. The call waits for the work on the
    /// memory, which includes a dma-buf's own fences.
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
    #[doc(alias = "pin", alias = "register", alias = "import", alias = "page_lock")]
    pub fn attach(&mut self, device: &Device) -> Result<()> {
        self.offer_to(device)?
    }

    /// Attaches the memory if `device` allows it. Otherwise replaces it by a copy that the device's
    /// kernels can reach: [`Kind::Mapped`] where there is that, or else [`Kind::Device`].
    ///
    /// Memory that no device could attach, such as a part or another kind, is an error here too.
    ///
    /// A dma-buf, or memory that has ever been [released](Self::release_external), is attached or
    /// refused, and never replaced: an outside device would go on using the original. For the same
    /// reason, the copy of [adopted](Device::adopt) memory cannot be released.
    pub fn attach_or_copy(&mut self, device: &Device) -> Result<Attached> {
        let reason = match self.offer_to(device)? {
            Ok(()) => return Ok(Attached::InPlace),
            Err(error) if error.kind() == ErrorKind::DeviceLost => return Err(error),
            Err(error) => error,
        };
        let allocation = self.region.allocation();
        let is_dma_buf = allocation.backing().is_some_and(|backing| backing.dma_buf.is_some());
        if is_dma_buf || allocation.sharing == Sharing::HasBeenReleased {
            return Err(reason.context(
                "an outside device shares this memory and would not see a copy, so keep it and \
                 use copy_from for each frame",
            ));
        }
        let is_adopted = allocation.backing().is_some_and(Backing::has_owner);
        let kind = if device.info().supports(Kind::Mapped) { Kind::Mapped } else { Kind::Device };
        let mut copy = device.alloc(self.len(), kind)?;
        copy.copy_from(&*self)?;
        if is_adopted {
            copy.region.alone()?.sharing = Sharing::CopyOfAdopted;
        }
        *self = copy;
        Ok(Attached::Copied(reason))
    }

    /// Undoes [`attach`](Self::attach), after waiting for all work on the memory. It does nothing
    /// if the memory is not attached to `device`.
    #[doc(alias = "unpin", alias = "unregister", alias = "page_unlock")]
    pub fn detach(&mut self, device: &Device) -> Result<()> {
        self.device().health().check()?;
        if self.is_attached(device)
            && let Some(backing) = self.idle_backing()?
        {
            backing.detach(device);
        }
        Ok(())
    }

    /// Whether it is attached to `device`. Empty memory never is, and never needs to be.
    pub fn is_attached(&self, device: &Device) -> bool {
        Span::of(&self.region).backing().is_some_and(|backing| backing.attachment(device).is_some())
    }

    /// The device's answer. The outer error is for what is no refusal of the device's.
    fn offer_to(&mut self, device: &Device) -> Result<Result<()>> {
        let size = self.region.size();
        let refusal = |error: Error| {
            error.context(format_args!("cannot attach {size} bytes to {device} without a copy"))
        };
        let backing = self.backing_to_attach(device).map_err(refusal)?;
        Ok(backing.map_or(Ok(()), |backing| backing.attach(device).map_err(refusal)))
    }

    /// `None` if it is attached already, or empty.
    fn backing_to_attach(&mut self, device: &Device) -> Result<Option<&mut Backing>> {
        device.health().check()?;
        let access = self.region.allocation().max_access();
        self.region.allocation().check(access)?;
        let kind = self.kind();
        if kind != Kind::Host {
            let reason = format!("only host memory can be, and this is {kind} memory");
            return Err(Error::invalid(reason));
        }
        if self.is_attached(device) {
            return Ok(None);
        }
        let Some(backing) = self.idle_backing()? else { return Ok(None) };
        // The producer of a dma-buf that was just adopted may still be at work.
        backing.buffer().wait_implicit_fences(access)?;
        Ok(Some(backing))
    }

    fn idle_backing(&mut self) -> Result<Option<&mut Backing>> {
        Ok(match &mut self.region.settle_alone()?.storage {
            Storage::Own(backing) => Some(backing),
            _ => None,
        })
    }
}
