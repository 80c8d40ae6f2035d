//! Turning memory into a descriptor, and back.

use std::os::fd::{BorrowedFd, OwnedFd};

use bytemuck::Pod;
use hal::{
    Access, BufferFlags, Capabilities, DeviceClass, Error, ErrorKind, ExportedMemory, Kind, Result,
};

use super::message::{Description, Element};
use crate::api::{Device, Mem};
use crate::driver::RawBuffer;
use crate::storage::{Region, Sharing, Span};
use crate::transfer;

/// Waits for the work on `mem`, detaches it, and exports it.
///
/// # Safety
///
/// After a success for [`Access::Read`], `mem` is only dropped.
pub(super) unsafe fn export<T: Pod>(
    mem: &mut Mem<T>,
    access: Access,
) -> Result<(Description, OwnedFd)> {
    let allocation = mem.region.allocation();
    allocation.check(Access::Read)?;
    let block = allocation.block().ok_or_else(|| Error::invalid("it is empty"))?;
    if !block.buffer.has(BufferFlags::SHAREABLE | BufferFlags::ZEROED) {
        return Err(Error::invalid(
            "it is not shareable; allocate it with AllocOptions::shareable",
        ));
    }
    if (mem.region.offset(), mem.region.size()) != (0, block.size()) {
        return Err(Error::invalid("it is only a part of its allocation; join the parts first"));
    }
    let description = Description {
        size: block.buffer.size(),
        len: mem.len(),
        element: Element::of::<T>(),
        kind: mem.kind(),
        device: mem.device().info().uuid,
    };
    let buffer = std::sync::Arc::clone(&block.buffer);
    let allocation = transfer::hand_over(&mut mem.region)?;
    allocation.detach_all();
    // SAFETY: no work, borrow or attachment is left, and the rest is the caller's promise.
    let descriptor = unsafe { buffer.export(access) }?;
    allocation.sharing = Sharing::WithProcess;
    Ok((description, descriptor))
}

impl Description {
    pub(super) fn check_element<T>(&self) -> Result<()> {
        let (theirs, ours) = (&self.element, Element::of::<T>());
        if *theirs == ours {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "its elements are {:?} of {} bytes, and not {:?} of {}",
            theirs.name, theirs.size, ours.name, ours.size
        )))
    }

    /// The device that has the memory, under whatever name this process knows it by.
    pub(super) fn find_device(&self) -> Result<Device> {
        let Some(uuid) = self.device else { return Device::host() };
        Device::importing_from(uuid)?.ok_or_else(|| {
            let reason = format!(
                "this process sees no device that can open the memory of {}; check \
                 CUDA_VISIBLE_DEVICES and memhal's features",
                self.place()
            );
            Error::new(ErrorKind::Unavailable, reason)
        })
    }

    /// Maps the memory on `device`. Its elements have been [checked](Self::check_element).
    pub(super) fn import<T: Pod>(
        &self,
        device: &Device,
        descriptor: BorrowedFd<'_>,
        access: Access,
    ) -> Result<Mem<T>> {
        let device = if self.kind == Kind::Host { &Device::host()? } else { device };
        let info = device.info();
        if !info.has(Capabilities::IMPORT_MEMORY) {
            return Err(Error::unsupported(format!("{device} cannot import memory")));
        }
        let is_there = match self.device {
            None => info.class == DeviceClass::Host,
            uuid => uuid == info.uuid,
        };
        if !is_there {
            return Err(Error::invalid(format!(
                "it is on {}, which is not {device}",
                self.place()
            )));
        }
        let exported = ExportedMemory::new(descriptor, self.size, self.kind, access);
        let buffer = RawBuffer::import(device.raw(), exported)?;
        let mut region =
            Region::foreign(device.pool(), self.kind, buffer, self.len * self.element.size);
        Span::of(&region).check_cast::<T>()?;
        if access == Access::Write {
            region.allocation_mut()?.sharing = Sharing::WithProcess;
        }
        Ok(Mem::new(region))
    }

    /// The device, with its UUID as `nvidia-smi -L` prints it.
    fn place(&self) -> String {
        let Some(uuid) = self.device else { return "the host".into() };
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &hex[group]).join("-"))
    }
}
