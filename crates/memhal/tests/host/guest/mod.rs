//! Tests for the machine that `xtask/src/vm.rs` describes. They run one at a time, as root.

mod dma_buf;
mod limits;
mod numa;
mod page_types;

use memhal::Mem;
use memhal::host::Placement;

use crate::MIB;

/// So many MiB, every page of which has been written.
fn touched(placement: Placement, mebibytes: usize) -> Mem<u8> {
    let mut mem = placement.alloc::<u8>(mebibytes * MIB).unwrap();
    mem.write().unwrap().iter_mut().step_by(4096).for_each(|byte| *byte = 1);
    mem
}
