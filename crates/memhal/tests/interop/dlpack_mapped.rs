//! Exporting memory that the CPU must map first, as it must a dma-buf or an OpenCL buffer.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use hal::{Allocator, Buffer, BufferFlags, Memcpy, Native, Place, Request, Support};
use memhal::dlpack::{DataType, Tensor};
use memhal::{Access, AllocOptions, Capabilities, Device, DeviceClass, DeviceInfo, Kind, Result};

struct Backend {
    info: DeviceInfo,
    is_mapped_for_writing: Arc<AtomicBool>,
}

struct Mappable {
    pages: Box<dyn Buffer>,
    is_mapped_for_writing: Arc<AtomicBool>,
}

// SAFETY: the host backend does the work.
unsafe impl Allocator for Backend {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, request: Request) -> Result<Box<dyn Buffer>> {
        let pages = hal_host::open().allocate(request)?;
        let is_mapped_for_writing = Arc::clone(&self.is_mapped_for_writing);
        Ok(Box::new(Mappable { pages, is_mapped_for_writing }))
    }

    fn create_queue(&self) -> Result<Box<dyn Memcpy>> {
        hal_host::open().create_queue()
    }

    fn copy_support(&self, _: Place<'_>, _: Place<'_>) -> Support {
        Support::No
    }
}

// SAFETY: as above.
unsafe impl Buffer for Mappable {
    fn size(&self) -> usize {
        self.pages.size()
    }

    fn flags(&self) -> BufferFlags {
        BufferFlags::BRACKETED
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        None
    }

    fn native(&self) -> Option<Native> {
        None
    }

    unsafe fn begin_cpu_access(&self, access: Access) -> Result<NonNull<u8>> {
        self.is_mapped_for_writing.store(access == Access::Write, SeqCst);
        Ok(self.pages.host_address().unwrap())
    }

    unsafe fn end_cpu_access(&self, _: Access) -> Result<()> {
        self.is_mapped_for_writing.store(false, SeqCst);
        Ok(())
    }
}

#[test]
fn a_cpu_tensor_keeps_its_buffer_mapped_for_writing() {
    let mut info = DeviceInfo::new("mapping:0", "simulated GPU", DeviceClass::Integrated);
    info.capabilities = Capabilities::MAPPED;
    let is_mapped_for_writing = Arc::new(AtomicBool::new(false));
    let backend = Backend { info, is_mapped_for_writing: Arc::clone(&is_mapped_for_writing) };
    let device = Device::from_backend(Box::new(backend)).unwrap();
    let host = Device::open("host").unwrap();

    for consumer in [None, Some(&host.stream().unwrap())] {
        let mut mem = device.alloc::<u8>(2, AllocOptions::new(Kind::Mapped).dedicated()).unwrap();
        mem.write().unwrap().copy_from_slice(&[7, 8]);
        assert_eq!(mem.read().unwrap(), [7, 8]);
        let refused = mem.into_dlpack(DataType::U8, &[2], consumer).unwrap_err();
        assert!(refused.to_string().contains("into_dlpack_on"), "{refused}");
        assert!(!is_mapped_for_writing.load(SeqCst));

        let tensor = refused.into_inner().into_dlpack_on(&host, DataType::U8, &[2], consumer);
        assert!(is_mapped_for_writing.load(SeqCst));
        let raw = tensor.unwrap().into_raw_legacy().unwrap();
        // SAFETY: the legacy form starts with the address of the elements, and the tensor is ours.
        let (elements, _tensor) =
            unsafe { (*raw.cast::<*const [u8; 2]>().read(), Tensor::from_raw_legacy(raw)) };
        assert_eq!(elements, [7, 8]);
    }
}
