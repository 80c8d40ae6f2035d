//! What the parts of a `Mem` share, and how it is released.

use std::sync::Arc;

use hal::{Access, BufferFlags, Error, Kind, Result};

use crate::driver::{RawBuffer, RawDevice};
use crate::order::{Fence, Fences};
use crate::pool::{Block, Pool, PoolHandle};
use crate::sys::{self, fork};

/// Why memory may not be written, or not be used at all, for now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Restriction {
    ReadOnlyBuffer,
    #[cfg(feature = "dlpack")]
    ReadOnlyTensor,
    WriteProtected,
    Protected,
    /// An outside device has this access.
    Released(Access),
}

impl Restriction {
    fn allows_reads(self) -> bool {
        !matches!(self, Self::Protected | Self::Released(Access::Write))
    }

    #[cold]
    pub(crate) fn error(self) -> Error {
        Error::invalid(match self {
            Self::ReadOnlyBuffer => {
                "the memory is frozen, or was adopted from a read-only buffer; copy it to memory of your own, or have its producer open it for writing"
            }
            #[cfg(feature = "dlpack")]
            Self::ReadOnlyTensor => "this memory came from a read-only tensor; copy it first",
            Self::WriteProtected => "the memory is read-only; allow writing with Mem::protect",
            Self::Protected => "the memory is protected; allow access with Mem::protect",
            Self::Released(Access::Read) => {
                "the memory has been released for an outside device to read; take it back with Mem::acquire_external"
            }
            Self::Released(Access::Write) => {
                "the memory has been released to an outside device; take it back with Mem::acquire_external"
            }
        })
    }
}

/// Who else may know the memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sharing {
    NeverReleased,
    HasBeenReleased,
    /// It took the place of adopted memory, and an outside device would know only the original.
    CopyOfAdopted,
    /// Another process has it mapped for writing, and is only trusted to keep off it.
    WithProcess,
}

/// Host memory as one more device knows it.
#[derive(Clone)]
struct Attachment {
    buffer: Arc<RawBuffer>,
    /// Keeps the device open, so that opening it again by name gives the same one.
    _pool: Arc<Pool>,
    has_warned_of_stale_reads: bool,
}

/// One block, and the devices that it is attached to.
pub(crate) struct Allocation {
    handle: PoolHandle,
    /// `None` if it is empty. No driver then knows of it.
    block: Option<Box<Block>>,
    attachments: Vec<Attachment>,
    pub(crate) kind: Kind,
    pub(crate) restriction: Option<Restriction>,
    pub(crate) sharing: Sharing,
}

impl Allocation {
    #[inline]
    pub(super) fn new(handle: PoolHandle, kind: Kind, block: Option<Box<Block>>) -> Self {
        let sharing = Sharing::NeverReleased;
        Self { handle, block, attachments: Vec::new(), kind, restriction: None, sharing }
    }

    /// An allocation of the same device and kind, with no bytes.
    pub(super) fn empty_twin(&self) -> Self {
        Self::new(self.handle.clone(), self.kind, None)
    }

    /// Another hold on the same buffers, to be ended by [`free_foreign_now`](Self::free_foreign_now).
    pub(super) fn alias(&self) -> Self {
        Self {
            handle: self.handle.clone(),
            block: self.block.as_deref().map(Block::alias),
            attachments: self.attachments.clone(),
            ..*self
        }
    }

    pub(crate) fn label(&self) -> Option<&'static str> {
        self.block.as_ref()?.label()
    }

    /// The fence of other drivers' work that conflicts with `access`, if there is any.
    pub(crate) fn implicit_fence(&self, access: Access) -> Result<Option<Fence>> {
        let Some(block) = &self.block else { return Ok(None) };
        let is_idle = block.buffer.poll_implicit_fences(access)?;
        Ok((!is_idle).then(|| Fence::implicit(&block.buffer, access)))
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Arc<Pool> {
        self.handle.pool()
    }

    #[inline]
    pub(crate) fn device(&self) -> &Arc<RawDevice> {
        self.pool().device()
    }

    #[inline]
    pub(crate) fn handle(&self) -> &PoolHandle {
        &self.handle
    }

    #[inline]
    pub(crate) fn block(&self) -> Option<&Block> {
        self.block.as_deref()
    }

    /// Changes the size of growable memory.
    ///
    /// # Safety
    ///
    /// As for [`PoolHandle::resize`].
    pub(super) unsafe fn resize(&mut self, size: usize) -> Result<()> {
        // SAFETY: the caller's terms.
        self.block.as_mut().map_or(Ok(()), |block| unsafe { self.handle.resize(block, size) })
    }

    /// The buffer of the device that it was allocated on.
    #[inline]
    pub(crate) fn buffer(&self) -> Option<&RawBuffer> {
        self.block.as_ref().map(|block| &*block.buffer)
    }

    #[inline]
    pub(crate) fn is_asleep(&self) -> bool {
        self.block().is_some_and(Block::is_asleep)
    }

    /// Fails if the memory cannot be used for `access` at all.
    #[inline]
    pub(crate) fn check(&self, access: Access) -> Result<()> {
        self.device().check()?;
        if self.is_asleep() {
            return Err(Error::invalid("the memory is asleep; wake it with SleepSet::wake"));
        }
        match self.restriction {
            Some(restriction) if access == Access::Write || !restriction.allows_reads() => {
                Err(restriction.error())
            }
            _ => Ok(()),
        }
    }

    /// The most that its buffer ever allows: reading if that is read-only, and otherwise writing.
    pub(crate) fn max_access(&self) -> Access {
        match self.buffer() {
            Some(buffer) if buffer.has(BufferFlags::READ_ONLY) => Access::Read,
            _ => Access::Write,
        }
    }

    /// Lifts every restriction but the one that a read-only buffer always has.
    pub(crate) fn reset_restriction(&mut self) {
        self.restriction = match self.max_access() {
            Access::Read => Some(Restriction::ReadOnlyBuffer),
            Access::Write => None,
        };
    }

    /// What an outside device may do with it for now.
    #[inline]
    pub(crate) fn released_for(&self) -> Option<Access> {
        match self.restriction {
            Some(Restriction::Released(access)) => Some(access),
            _ => None,
        }
    }

    /// Returns true if its parts may be used at the same time.
    pub(super) fn is_divisible(&self) -> bool {
        self.buffers().all(RawBuffer::is_divisible)
    }

    /// Its own buffer, and then that of each attachment.
    #[inline]
    pub(crate) fn buffers(&self) -> impl Iterator<Item = &RawBuffer> {
        let attached = self.attachments.iter().map(|attachment| &*attachment.buffer);
        self.buffer().into_iter().chain(attached)
    }

    #[inline]
    pub(crate) fn attachment(&self, device: &RawDevice) -> Option<&RawBuffer> {
        let mut buffers = self.attachments.iter().map(|attachment| &*attachment.buffer);
        buffers.find(|buffer| std::ptr::eq(&**buffer.device(), device))
    }

    #[inline]
    pub(crate) fn has_attachments(&self) -> bool {
        !self.attachments.is_empty()
    }

    /// Returns false if no driver needs to be told when the CPU or a device begins to use it.
    #[inline]
    pub(crate) fn may_change_hands(&self) -> bool {
        let needs_telling = |buffer: &RawBuffer| {
            buffer.has(BufferFlags::BRACKETED) || buffer.has(BufferFlags::DEVICE_BRACKETED)
        };
        self.has_attachments() || self.buffer().is_some_and(needs_telling)
    }

    /// Makes this host memory usable in place by the device of `pool`.
    pub(crate) fn attach(&mut self, pool: &Arc<Pool>) -> Result<()> {
        let Some(buffer) = self.buffer() else { return Ok(()) };
        // SAFETY: every way of freeing the block drops the attachments first.
        let buffer = Arc::new(unsafe { buffer.attach_to(pool.device())? });
        self.attachments.push(Attachment {
            buffer,
            _pool: Arc::clone(pool),
            has_warned_of_stale_reads: false,
        });
        Ok(())
    }

    /// Undoes `attach`. No work on the memory is left.
    pub(crate) fn detach(&mut self, device: &RawDevice) {
        self.attachments.retain(|attachment| !std::ptr::eq(&**attachment.buffer.device(), device));
    }

    /// Undoes every `attach`. No work on the memory is left.
    #[cfg(any(target_os = "linux", target_os = "android"))]
    pub(crate) fn detach_all(&mut self) {
        self.attachments.clear();
    }

    /// Warns, once for each attachment, of a device that may miss what an outside device writes.
    pub(crate) fn warn_of_stale_reads(&mut self) {
        for attachment in &mut self.attachments {
            let may_be_stale = attachment.buffer.has(BufferFlags::COHERENT_WITH_CPU_ONLY);
            if may_be_stale && !attachment.has_warned_of_stale_reads {
                attachment.has_warned_of_stale_reads = true;
                tracing::warn!(
                    device = %attachment.buffer.device(),
                    "this device may read stale data from attached host memory that an outside \
                     device writes; share a dma-buf instead, such as one from host::dma_heap"
                );
            }
        }
    }

    /// Detaches and frees memory that the pool did not allocate, here and now. No work on it is left.
    pub(crate) fn free_foreign_now(&mut self) {
        self.attachments.clear();
        self.block = None;
    }

    /// Keeps the memory until `work` has ended.
    #[inline]
    pub(super) fn outlive(&mut self, work: Fences) {
        if let Some(block) = &mut self.block {
            block.work.merge(work);
        }
    }

    fn free_unpooled(&mut self, mut block: Box<Block>) {
        // Other devices may use a dma-buf as soon as this drop returns, and the free may come later.
        // A job that was left behind may still need a mapping that moves.
        if block.buffer.has_system_handle()
            && (block.buffer.fixed_address().is_some() || block.work.have_ended())
            // SAFETY: the allocation is being dropped, so no borrow is left.
            && let Err(error) = unsafe { block.buffer.end_cpu_access(Access::Write) }
        {
            tracing::warn!(%error, "cannot end the CPU's access to dropped memory");
        }
        // Detaching can wait for its whole device, which must hold up no other device's frees.
        let work = block.work.clone();
        let mut attachments_left = Vec::new();
        for Attachment { buffer, .. } in std::mem::take(&mut self.attachments) {
            let frees = Arc::clone(buffer.device().frees());
            if Arc::ptr_eq(&frees, self.device().frees()) || !frees.ensure_worker() {
                attachments_left.push(buffer);
            } else {
                let (bytes, when) = (block.buffer.size(), buffer.when_to_free());
                block.work.insert(work.clone().then_drop_and_signal(&frees, buffer, bytes, when));
            }
        }
        self.handle.free_unpooled(self.kind, block, attachments_left);
    }

    /// The outside device knows the memory by its address, and may use it at any time.
    #[cold]
    fn leak_released(&mut self, block: Box<Block>) {
        sys::leak((block, std::mem::take(&mut self.attachments)));
        tracing::warn!(
            device = %self.device(),
            kind = %self.kind,
            "leaking memory that was dropped while released to an outside device; stop \
             that device and call Mem::acquire_external before the drop"
        );
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        if fork::is_child() {
            std::mem::forget((block, std::mem::take(&mut self.attachments)));
        } else if self.released_for().is_some() && !block.buffer.has_system_handle() {
            self.leak_released(block);
        } else if block.is_pooled() {
            self.handle.free(self.kind, block);
        } else {
            self.free_unpooled(block);
        }
    }
}
