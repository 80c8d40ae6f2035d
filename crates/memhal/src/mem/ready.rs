//! Getting a region ready for use: waiting for its hazards, and writing the zeros that it owes.

use super::{Region, Span};
use crate::order::{Fence, Fences, Use};
use crate::{Access, ErrorKind, Result, Stream, copy};

impl Region {
    /// Whether [`settle`](Self::settle) would find no work to wait for.
    pub(crate) fn poll(&self, access: Access) -> Result<bool> {
        let allocation = self.allocation();
        // Asking about writes is how to learn that read-only memory is idle, and can be released.
        allocation.check(if access == Access::Write { allocation.max_access() } else { access })?;
        let hazards = self.tracker.hazards(access);
        let has_ended = hazards.fences().all(Fence::poll);
        hazards.soundness(access.into())?;
        match allocation.backing() {
            Some(backing) if has_ended => backing.buffer().poll_implicit_fences(access),
            _ => Ok(has_ended),
        }
    }

    /// Blocks until the calling thread may go ahead.
    #[inline]
    pub(crate) fn settle(&self, usage: Use) -> Result<()> {
        if self.tracker.is_clear(usage.access()) { Ok(()) } else { self.wait_for_hazards(usage) }
    }

    fn wait_for_hazards(&self, usage: Use) -> Result<()> {
        self.clear_hazards(usage, Fence::wait, || self.write_zeros())
    }

    /// Makes `stream` wait until its next work may go ahead.
    #[inline]
    pub(crate) fn order(&self, stream: &Stream, usage: Use) -> Result<()> {
        let zero = || match self.queue_zeros(stream) {
            Err(error) if error.kind() == ErrorKind::Unsupported => self.settle(usage),
            queued => queued,
        };
        self.clear_hazards(usage, |fence| stream.timeline().follow(fence), zero)
    }

    #[inline]
    fn clear_hazards(
        &self,
        usage: Use,
        wait: impl Fn(&Fence),
        zero: impl Fn() -> Result<()>,
    ) -> Result<()> {
        while !self.tracker.is_clear(usage.access()) {
            let hazards = self.tracker.hazards(usage.access());
            hazards.fences().for_each(&wait);
            hazards.soundness(usage)?;
            if !hazards.owes_zeros || usage == Use::Replace {
                break;
            }
            // Another first reader may queue the zeros first, so the hazards are looked at again.
            zero()?;
        }
        Ok(())
    }

    /// The tracker's lock makes one of several first readers do it, and holds the others back.
    fn write_zeros(&self) -> Result<()> {
        self.tracker.update(|all| {
            if all.owes_zeros {
                // SAFETY: the hazards have ended, and memory that owes zeros has lent nothing out.
                unsafe { copy::fill_now(Span::of(self), &[0])? };
                all.pay_zeros(Fences::new());
            }
            Ok(())
        })
    }

    fn queue_zeros(&self, stream: &Stream) -> Result<()> {
        self.tracker.update(|all| {
            if !all.owes_zeros {
                return Ok(());
            }
            let outset = stream.timeline().outset();
            // SAFETY: the stream follows the hazards, nothing is lent out, and the fence is noted.
            let queued = unsafe { copy::fill_queued(stream, Span::of(self), &[0]) };
            match &queued {
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                Err(_) => all.reads.insert(stream.timeline().mark()),
                Ok(()) => all.pay_zeros(stream.timeline().mark_since(outset).into()),
            }
            queued
        })
    }
}
