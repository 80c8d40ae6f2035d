//! What the parts of a `Mem` share, and how it is released.

use std::sync::Mutex;

use hal::BufferFlags;

use super::Backing;
use super::external::{RELEASED, Sharing};
use crate::order::Fences;
use crate::pool::{Block, Receipt};
use crate::sync::{lock, unshared};
use crate::{Access, Device, Error, Kind, Result, process, reaper};

/// Where an allocation's bytes come from.
pub(crate) enum Storage {
    /// It has none, and no driver knows of it.
    Empty,
    /// A buffer of its own.
    Own(Box<Backing>),
    /// Part of a buffer of the pool.
    Pooled(Box<Block>),
}

/// Why memory may not be used for now.
#[derive(Clone, Copy)]
pub(crate) struct Bar {
    pub(crate) allows_reads: bool,
    pub(crate) reason: &'static str,
}

static READ_ONLY: Bar = Bar {
    allows_reads: true,
    reason: "the memory was adopted from a read-only buffer; copy it to memory of your own, or \
             have its producer open it for writing",
};

pub(crate) struct Allocation {
    pub(crate) device: Device,
    pub(crate) kind: Kind,
    pub(crate) storage: Storage,
    pub(crate) bar: Option<&'static Bar>,
    pub(super) sharing: Sharing,
    /// How a buffer of its own is counted, if memhal allocated it.
    pub(crate) receipt: Option<Box<Receipt>>,
    /// The work on parts that have been dropped.
    leftovers: Mutex<Fences>,
}

impl Allocation {
    #[inline]
    pub(crate) fn new(device: Device, kind: Kind, storage: Storage) -> Self {
        Self {
            device,
            kind,
            storage,
            bar: None,
            sharing: Sharing::NeverReleased,
            receipt: None,
            leftovers: Mutex::new(Fences::new()),
        }
    }

    #[inline]
    pub(crate) fn backing(&self) -> Option<&Backing> {
        match &self.storage {
            Storage::Empty => None,
            Storage::Own(backing) => Some(backing),
            Storage::Pooled(block) => Some(&block.backing),
        }
    }

    /// Fails if the memory cannot be used for `access` at all.
    #[inline]
    pub(crate) fn check(&self, access: Access) -> Result<()> {
        self.device.health().check()?;
        match self.bar {
            Some(bar) if access == Access::Write || !bar.allows_reads => {
                Err(Error::invalid(bar.reason))
            }
            _ => Ok(()),
        }
    }

    /// The most that its buffer ever allows: reading if that is read-only, and otherwise writing.
    pub(super) fn max_access(&self) -> Access {
        match self.backing() {
            Some(backing) if backing.has(BufferFlags::READ_ONLY) => Access::Read,
            _ => Access::Write,
        }
    }

    /// Lifts every bar but the one that a read-only buffer always has.
    pub(super) fn reset_bar(&mut self) {
        self.bar = match self.max_access() {
            Access::Read => Some(&READ_ONLY),
            Access::Write => None,
        };
    }

    #[inline]
    pub(super) fn is_released(&self) -> bool {
        self.bar.is_some_and(|bar| std::ptr::eq(bar, &RELEASED))
    }

    /// Keeps the memory until the work of a dropped part has ended.
    pub(super) fn outlive(&self, work: Fences) {
        lock(&self.leftovers).merge(work);
    }

    #[inline]
    pub(super) fn leftovers(&mut self) -> &mut Fences {
        unshared(&mut self.leftovers)
    }

    fn free_own(&mut self, backing: Box<Backing>) {
        if backing.dma_buf.is_some() {
            // Other devices may use it as soon as this drop returns, and the free may come later.
            // SAFETY: the allocation is being dropped, so no borrow is left.
            if let Err(error) = unsafe { backing.lend_to_device(Access::Write) } {
                tracing::warn!(%error, "cannot end the CPU's access to a dropped dma-buf");
            }
        }
        let (work, receipt) = (std::mem::take(self.leftovers()), self.receipt.take());
        if let Some(receipt) = &receipt {
            self.device.pool().free_apart(&self.device, self.kind, receipt);
        }
        let is_quick = backing.frees_quickly() && work.have_ended();
        let garbage = (backing, receipt);
        if !is_quick {
            reaper::defer(self.device.health(), work, Box::new(garbage));
        }
    }

    /// Frees a dma-buf, which the kernel keeps for its other users, and leaks any other memory: the
    /// outside device knows that by its address, and may write there at any time.
    #[cold]
    fn drop_released(&mut self, storage: Storage) {
        match storage {
            Storage::Own(backing) if backing.dma_buf.is_some() => self.free_own(backing),
            storage => {
                tracing::warn!(
                    device = %self.device,
                    kind = %self.kind,
                    "leaking memory that was dropped while released to an outside device; stop \
                     that device and call Mem::acquire_external before the drop"
                );
                std::mem::forget((storage, self.receipt.take()));
            }
        }
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        match std::mem::replace(&mut self.storage, Storage::Empty) {
            Storage::Empty => {}
            storage if process::is_forked() => std::mem::forget(storage),
            storage if self.is_released() => self.drop_released(storage),
            Storage::Own(backing) => self.free_own(backing),
            Storage::Pooled(mut block) => {
                if !self.leftovers().is_empty() {
                    std::mem::swap(&mut block.work, self.leftovers());
                }
                self.device.pool().free(&self.device, self.kind, block);
            }
        }
    }
}
