//! Getting more memory from the driver.

use std::ops::Range;
use std::sync::atomic::Ordering;

use hal::{Error, ErrorKind, Kind, Request, Result};

use super::{BlockRequest, Heap};
use crate::driver::RawBuffer;
use crate::pool::arena::{Accept, Memory};
use crate::pool::block::Block;
use crate::pool::budget::Reservation;
use crate::pool::commits::Commits;
use crate::pool::policy::Class;
use crate::sys::host_function;

impl Heap {
    /// A block from the best hole, with memory put behind it, or else from a new segment.
    pub(super) fn take_or_grow(
        &self,
        request: BlockRequest,
        accept: Accept<'_>,
    ) -> Result<Box<Block>> {
        let BlockRequest { entry, class, len } = request;
        host_function::check()?;
        loop {
            let mut arena = self.arena();
            let hole = arena.find(class, len, accept);
            if let Some(block) = hole.and_then(|hole| arena.take(class, hole, len, entry)) {
                drop(arena);
                return match self.commit(&block) {
                    Ok(bytes) => {
                        self.arena().admit(entry);
                        if bytes > 0 {
                            tracing::debug!(device = %self.device, bytes, "committing");
                        }
                        Ok(block)
                    }
                    Err(error) => {
                        self.arena().give(block);
                        Err(error)
                    }
                };
            }
            drop(arena);
            if !self.reserve_range(request, accept)? {
                return self.add_slab(request, self.policy.slab_len(class, len));
            }
        }
    }

    /// The last resort: room among blocks of the other class, or a slab with no byte to spare.
    pub(super) fn allocate_fallback(&self, request: BlockRequest) -> Result<Box<Block>> {
        let other = if request.class == Class::Small { Class::Large } else { Class::Small };
        let block = self.arena().take_ready(other, request.len, request.entry, Accept::Any);
        block.map_or_else(|| self.add_slab(request, request.len), Ok)
    }

    /// Makes sure that a range has room for the block. Returns false if slabs are to be used instead.
    fn reserve_range(&self, request: BlockRequest, accept: Accept<'_>) -> Result<bool> {
        let BlockRequest { class, len, .. } = request;
        if !self.has_ranges.load(Ordering::Relaxed) || class == Class::Whole {
            return Ok(false);
        }
        let size = self.policy.range_len(class, len);
        // A range is kept for good, whereas a slab's addresses go back with its memory.
        if hal_pages::address_limit().is_some_and(|limit| size > limit / 8) {
            return Ok(false);
        }
        let growing = self.growing.lock();
        if self.arena().find(class, len, accept).is_some() {
            return Ok(true);
        }
        match RawBuffer::reserve(&self.device, size) {
            Ok(range) if range.is_divisible() => {
                self.arena().add(range, Memory::Range(Commits::new()), size, len);
                drop(growing);
                tracing::debug!(device = %self.device, bytes = size, "reserved addresses");
                Ok(true)
            }
            refused => {
                self.has_ranges.store(false, Ordering::Relaxed);
                drop(growing);
                tracing::info!(device = %self.device, error = ?refused.err(), "no address range; using slabs");
                self.device.check().map(|()| false)
            }
        }
    }

    /// Puts memory behind all of a pooled `block`, and returns how many bytes that took.
    pub(super) fn commit(&self, block: &Block) -> Result<usize> {
        let _growing = self.growing.lock();
        let granule = self.policy.granule;
        let mut arena = self.arena();
        let extent = arena.extent(block);
        let pages = extent.offset / granule * granule..extent.end().next_multiple_of(granule);
        let gaps = arena.commits(block).map(|commits| commits.gaps(pages)).unwrap_or_default();
        drop(arena);
        // SAFETY: gaps are whole granules of the range, and only this thread is filling any.
        unsafe {
            self.commit_gaps(&block.buffer, &gaps, |commit, share| {
                if let Some(commits) = self.arena().commits(block) {
                    commits.insert(commit, share);
                }
            })
        }
    }

    /// Commits all of `gaps` or none, and returns their bytes. `keep` is given each commit that stands.
    ///
    /// # Safety
    ///
    /// They are whole granules of `range` with no memory, which nobody else commits meanwhile.
    pub(super) unsafe fn commit_gaps(
        &self,
        range: &RawBuffer,
        gaps: &[Range<usize>],
        mut keep: impl FnMut(Range<usize>, Reservation),
    ) -> Result<usize> {
        let bytes = gaps.iter().map(|gap| gap.len()).sum();
        if bytes == 0 {
            return Ok(0);
        }
        let mut reservation = self.reserve_budget(bytes)?;
        self.check_room(bytes)?;
        let step = self.policy.commit_len(self.budget.limit());
        let pieces = |gap: &Range<usize>| {
            let end = gap.end;
            gap.clone().step_by(step).map(move |start| start..end.min(start + step))
        };
        let mut made = Vec::new();
        let result = gaps.iter().flat_map(pieces).try_for_each(|commit| {
            // SAFETY: the caller's terms.
            unsafe { range.commit(commit.clone()) }.map(|()| made.push(commit))
        });
        for commit in made {
            // SAFETY: it is one whole commit, which nobody has been given yet.
            if result.is_ok() || unsafe { range.decommit(commit.clone()) }.is_err() {
                let share = reservation.split_allocated(commit.len());
                keep(commit, share);
            }
        }
        result.map(|()| bytes)
    }

    fn add_slab(&self, request: BlockRequest, size: usize) -> Result<Box<Block>> {
        let BlockRequest { entry, class, len } = request;
        if self.policy.kind != Kind::Device {
            // Slabs beyond the idle limit go to the free queue as fast as they are dropped.
            self.device.frees().throttle();
        } else if class == Class::Large {
            self.release_outgrown(size);
        }
        let (slab, reservation) = self.allocate_buffer(Request::new(size, self.policy.kind))?;
        let mut arena = self.arena();
        let (class, hole) = arena.add(slab, Memory::Slab { _reservation: reservation }, size, len);
        let block = arena.take(class, hole, len, entry);
        let block = block.ok_or_else(|| Error::new(ErrorKind::Driver, "a new slab is missing"))?;
        arena.admit(entry);
        Ok(block)
    }

    pub(super) fn allocate_buffer(&self, request: Request) -> Result<(RawBuffer, Reservation)> {
        let mut reservation = self.reserve_budget(request.size)?;
        let buffer = RawBuffer::allocate(&self.device, request)?;
        Ok((buffer, reservation.split_allocated(request.size)))
    }

    /// Finds room for `bytes` in the budget, at the cost of idle memory.
    fn reserve_budget(&self, bytes: usize) -> Result<Reservation> {
        self.release(self.budget.shortfall(bytes))?;
        self.budget.reserve(bytes).ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, "the budget is used up; drop memory or raise it")
        })
    }
}
