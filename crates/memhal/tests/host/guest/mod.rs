//! Tests for the machine that `xtask/src/vm.rs` describes. They run one at a time, as root.

mod camera;
mod containers;
mod dma_buf;
mod drivers;
mod fences;
mod formats;
mod limits;
mod numa;
mod page_types;
mod seccomp;

use std::os::fd::OwnedFd;

use memhal::Mem;
use memhal::host::Placement;

use crate::MIB;

/// So many MiB, every page of which has been written.
fn touched(placement: Placement, mebibytes: usize) -> Mem<u8> {
    let mut mem = placement.alloc::<u8>(mebibytes * MIB).unwrap();
    mem.write().unwrap().iter_mut().step_by(4096).for_each(|byte| *byte = 1);
    mem
}

fn duplicate(mem: &Mem<u8>) -> OwnedFd {
    // SAFETY: the tests use a duplicate only while the memory is released or gone.
    unsafe { mem.dma_buf_fd() }.unwrap().try_clone_to_owned().unwrap()
}

/// A card that imports dma-bufs, as a Mali does.
fn importing_card() -> memhal::Device {
    crate::card::card(|info| info.capabilities |= memhal::Capabilities::ATTACH_DMA_BUF)
}
