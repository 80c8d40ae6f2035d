//! A stand-in for an accelerator.

use hal::{Allocator, Buffer, DeviceInfo, HostMemory, Memcpy, Place, Request, Support};
use memhal::{Capabilities, Device, Error, Result};

/// The host device under a description of the test's choosing.
pub(crate) fn card(describe: impl FnOnce(&mut DeviceInfo)) -> Device {
    let mut info = DeviceInfo::new("card:0", "card", hal::DeviceClass::Integrated);
    info.capabilities = Capabilities::POINTERS | Capabilities::HOST_FUNCTIONS;
    describe(&mut info);
    Device::from_backend(Box::new(Card(info, hal_host::open()))).unwrap()
}

struct Card(DeviceInfo, Box<dyn Allocator>);

// SAFETY: the host device does all the work.
unsafe impl Allocator for Card {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn allocate(&self, request: Request) -> Result<Box<dyn Buffer>> {
        self.1.allocate(request)
    }

    fn create_queue(&self) -> Result<Box<dyn Memcpy>> {
        self.1.create_queue()
    }

    fn copy_support(&self, dst: Place<'_>, src: Place<'_>) -> Support {
        self.1.copy_support(dst, src)
    }

    unsafe fn attach(&self, memory: HostMemory) -> Result<Box<dyn Buffer>> {
        let needed = match memory.dma_buf {
            Some(_) => Capabilities::ATTACH_DMA_BUF,
            None => Capabilities::ATTACH_HOST,
        };
        if !self.0.has(needed) {
            return Err(Error::unsupported("this card does not attach such memory"));
        }
        // SAFETY: the caller's promise. The CPU is this card, so a dma-buf is plain memory to it.
        unsafe { self.1.attach(HostMemory::new(memory.address, memory.size)) }
    }
}
