//! A paged cache that NIXL knows.

use anyhow::Result;
use memhal::{Device, DeviceClass, Kind, Mem};
use nixl_sys::{Agent, MemType, MemoryRegion, NixlDescriptor, RegistrationHandle};

/// The bytes of a block.
pub const BLOCK: usize = 1 << 20;

/// Memory from the pool, registered once and cut into blocks that memhal orders apart.
pub struct Cache {
    // A registration does not borrow its memory, so it is declared first, and dropped first.
    _registration: RegistrationHandle,
    pub blocks: Vec<Mem<u32>>,
    pub address: usize,
    pub mem_type: MemType,
    pub ordinal: u64,
}

impl Cache {
    pub fn new(agent: &Agent, device: &Device, blocks: usize) -> Result<Self> {
        let len = BLOCK / size_of::<u32>();
        let whole = device.alloc::<u32>(blocks * len, Kind::Device)?;
        let info = device.info();
        let range = Range {
            address: whole.device_ptr()?.address() as usize,
            size: blocks * BLOCK,
            mem_type: if info.class == DeviceClass::Host { MemType::Dram } else { MemType::Vram },
            ordinal: info.id.split_once(':').map_or(Ok(0), |(_, ordinal)| ordinal.parse())?,
        };
        let blocks = whole.into_blocks(len).map_err(memhal::Error::from)?;
        let Range { address, mem_type, ordinal, .. } = range;
        Ok(Self {
            _registration: agent.register_memory(&range, None)?,
            blocks,
            address,
            mem_type,
            ordinal,
        })
    }
}

#[derive(Debug)]
struct Range {
    address: usize,
    size: usize,
    mem_type: MemType,
    ordinal: u64,
}

impl MemoryRegion for Range {
    unsafe fn as_ptr(&self) -> *const u8 {
        std::ptr::with_exposed_provenance(self.address)
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl NixlDescriptor for Range {
    fn mem_type(&self) -> MemType {
        self.mem_type
    }

    fn device_id(&self) -> u64 {
        self.ordinal
    }
}
