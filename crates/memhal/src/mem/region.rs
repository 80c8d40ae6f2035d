//! The untyped heart of a `Mem`: bytes of an allocation that are tracked as one.

use std::sync::Arc;

use super::{Allocation, Backing, Storage};
use crate::order::{Fences, Tracker, Use};
use crate::{Access, Device, Error, Kind, Result, process, reaper};

/// An unsplit allocation is held inline, which saves a heap block on the way to the pool and back.
enum Hold {
    Whole(Allocation),
    Part(Arc<Allocation>),
}

pub(crate) struct Region {
    hold: Hold,
    /// Where it starts in the backing.
    offset: usize,
    size: usize,
    pub(crate) tracker: Tracker,
}

impl Region {
    #[inline]
    pub(crate) fn new(
        allocation: Allocation,
        offset: usize,
        size: usize,
        tracker: Tracker,
    ) -> Self {
        Self { hold: Hold::Whole(allocation), offset, size, tracker }
    }

    pub(crate) fn empty(device: Device, kind: Kind) -> Self {
        let allocation = Allocation::new(device, kind, Storage::Empty);
        Self::new(allocation, 0, 0, Tracker::new(Fences::new(), false))
    }

    /// The first `size` bytes of a backing that is initialised and idle.
    pub(crate) fn over(device: Device, kind: Kind, backing: Backing, size: usize) -> Self {
        let mut allocation = Allocation::new(device, kind, Storage::Own(Box::new(backing)));
        allocation.reset_bar();
        Self::new(allocation, 0, size, Tracker::new(Fences::new(), false))
    }

    #[inline]
    pub(crate) fn allocation(&self) -> &Allocation {
        match &self.hold {
            Hold::Whole(allocation) => allocation,
            Hold::Part(allocation) => allocation,
        }
    }

    #[inline]
    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// The allocation, with all work on it ended and its zeros written, so that it can be changed as
    /// a whole. Refused while another part of it exists.
    pub(crate) fn settle_alone(&mut self) -> Result<&mut Allocation> {
        self.allocation().device.health().check()?;
        self.alone()?.leftovers().wait();
        self.settle(Use::Update)?;
        self.tracker.clear();
        self.alone()
    }

    pub(crate) fn alone(&mut self) -> Result<&mut Allocation> {
        match &mut self.hold {
            Hold::Whole(allocation) => Ok(allocation),
            Hold::Part(allocation) => Arc::get_mut(allocation)
                .ok_or_else(|| Error::invalid("it is split; join its parts first")),
        }
    }

    /// Fails unless parts of it can be used at the same time.
    pub(crate) fn check_divisible(&self) -> Result<()> {
        let allocation = self.allocation();
        allocation.check(Access::Write)?;
        if allocation.backing().is_some_and(|backing| !backing.is_divisible()) {
            let reason = "its driver orders this buffer as one unit; use a buffer for each part";
            return Err(Error::unsupported(reason));
        }
        Ok(())
    }

    /// Takes the bytes from `at`, which is at most the size, into a region of their own.
    pub(crate) fn split_off(&mut self, at: usize) -> Result<Region> {
        self.check_divisible()?;
        let tail = Region {
            hold: Hold::Part(self.share()),
            offset: self.offset + at,
            size: self.size - at,
            tracker: self.tracker.hazards(Access::Write).into(),
        };
        self.size = at;
        Ok(tail)
    }

    fn share(&mut self) -> Arc<Allocation> {
        let shared = match &mut self.hold {
            Hold::Part(shared) => return Arc::clone(shared),
            Hold::Whole(allocation) => {
                let hollow =
                    Allocation::new(allocation.device.clone(), allocation.kind, Storage::Empty);
                Arc::new(std::mem::replace(allocation, hollow))
            }
        };
        self.hold = Hold::Part(Arc::clone(&shared));
        shared
    }

    /// Takes over the bytes of `next`, which is left empty.
    pub(crate) fn join(&mut self, next: &mut Region) -> Result<()> {
        self.allocation().check(Access::Write)?;
        if !std::ptr::eq(self.allocation(), next.allocation()) {
            return Err(Error::invalid("they are not parts of one allocation"));
        }
        if self.offset + self.size != next.offset {
            return Err(Error::invalid("the second does not start where the first ends"));
        }
        let owes_zeros = |part: &Region| part.tracker.update(|hazards| hazards.owes_zeros);
        match (owes_zeros(self), owes_zeros(next)) {
            (true, false) => self.settle(Use::Update)?,
            (false, true) => next.settle(Use::Update)?,
            _ => {}
        }
        let theirs = next.tracker.update(|all| all.end_loans().map(|()| std::mem::take(all)))?;
        self.tracker.update(|ours| {
            ours.writes.merge(theirs.writes);
            ours.reads.merge(theirs.reads);
            ours.is_inherited |= theirs.is_inherited;
        });
        self.size += std::mem::take(&mut next.size);
        Ok(())
    }
}

impl Drop for Region {
    #[inline]
    fn drop(&mut self) {
        if self.tracker.is_clear(Access::Write) || process::is_forked() {
            return;
        }
        let (work, loans) = self.tracker.take_work();
        if !loans.is_empty() {
            let allocation = Box::new(self.share());
            reaper::defer_lent(self.allocation().device.health(), Fences::new(), loans, allocation);
        }
        match &mut self.hold {
            Hold::Whole(allocation) => *allocation.leftovers() = work,
            Hold::Part(allocation) => allocation.outlive(work),
        }
    }
}
