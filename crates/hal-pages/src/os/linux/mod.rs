//! Linux and Android.

mod dma_buf;
mod error;
mod mapping;
mod numa;
mod reserved;
mod shared;
mod sync_file;

pub(crate) use dma_buf::{
    begin_access, describe_dma_buf, dma_heap, end_access, map_dma_buf, poll_fences, udmabuf,
    wait_fences,
};
pub(crate) use mapping::{Mapping, address_limit, advise_huge, resident_bytes};
pub(crate) use numa::{nodes_of, set_affinity};
pub use shared::SharedPages;
pub use sync_file::SyncFile;

pub(crate) const HAS_VIRTUAL_MEMORY: bool = true;
