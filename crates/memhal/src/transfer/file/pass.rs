//! Running the jobs of one plan, on several threads.
//!
//! Each thread takes the next job, and moves it between the file and a slot of its own. It queues the DMA
//! for that slot itself, on one queue that all share: jobs are long, so they seldom meet in the driver.
//! The slots are kept until that queue has been finished. After an error no more jobs are taken.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use hal::{Error, Kind, Piece, Place, Result, Support};

use super::plan::{Extent, Plan, Run};
use super::slots::Slots;
use crate::driver::{InternalQueue, Queue};
use crate::pool::Pool;
use crate::shape::Shape;
use crate::sys::file::{BLOCK, Direction, OpenFile};
use crate::sys::sync::Mutex;
use crate::sys::thread_pool::{self, Progress, Workload};
use crate::sys::{self, rank};
use crate::transfer::end::End;

/// Memory that the CPU reaches, or else the memory of one device.
pub(super) struct Pass<'a> {
    pub(super) plan: &'a Plan,
    pub(super) slot_size: usize,
    pub(super) direction: Direction,
    pub(super) files: &'a [OpenFile<'a>],
    pub(super) ends: &'a [(End<'a>, Kind)],
    pub(super) pool: Option<&'a Pool>,
}

/// What the threads of a pass share.
struct Shared<'a> {
    pass: &'a Pass<'a>,
    queue: Option<Queue<'a>>,
    next_job: AtomicUsize,
    bytes_done: AtomicUsize,
    failure: OnceLock<Error>,
    used_slots: Mutex<Vec<Slots<'a>>, { rank::LEAF }>,
}

// SAFETY: the addresses of the ends are used only for a job's own runs, and each job goes to one thread.
unsafe impl Sync for Shared<'_> {}

impl Pass<'_> {
    /// Returns when all the bytes have arrived. `report` is told of those that have since its last call.
    ///
    /// # Safety
    ///
    /// The plan's runs fit the ends, which nothing else uses in a conflicting way.
    pub(super) unsafe fn run(&self, report: &mut dyn FnMut(usize)) -> Result<()> {
        let queue = self.pool.map(|pool| InternalQueue::take(pool.device())).transpose()?;
        let shared = Shared {
            pass: self,
            queue: queue.as_ref().map(InternalQueue::get),
            next_job: AtomicUsize::new(0),
            bytes_done: AtomicUsize::new(0),
            failure: OnceLock::new(),
            used_slots: Mutex::default(),
        };
        let node = self.pool.and_then(|pool| pool.device().info().numa_node);
        let units = self.plan.jobs();
        let workload = Workload { units, helpers: units.saturating_sub(1), bytes: None, node };
        let help = || {
            // A helper that gets no staging leaves the work to those that have.
            match shared.pass.pool.map(|pool| shared.take_staging(pool)) {
                Some(None) => {}
                slots => shared.work(slots.flatten(), &mut || {}),
            }
            Progress::Finished
        };
        let mut tell = || {
            let bytes = shared.bytes_done.swap(0, Relaxed);
            if let Some(message) = sys::run_user_code(|| report(bytes)) {
                _ = shared
                    .failure
                    .set(Error::invalid(format!("the progress function panicked: {message}")));
            }
        };
        thread_pool::share(workload, &help, |_| {
            shared.work(self.pool.and_then(|pool| shared.take_staging(pool)), &mut tell);
        });
        let drained = shared.queue.map_or(Ok(()), |queue| queue.drain().into_result());
        if let Some(pool) = self.pool {
            let used = std::mem::take(&mut *shared.used_slots.lock());
            used.into_iter().for_each(|slots| slots.release(pool.device()));
        }
        if drained.is_ok() && shared.failure.get().is_none() {
            tell();
        }
        let result = drained.and(shared.failure.get().cloned().map_or(Ok(()), Err));
        drop(shared);
        result.and(queue.map_or(Ok(()), InternalQueue::finish))
    }
}

impl<'a> Shared<'a> {
    fn take_staging(&self, pool: &'a Pool) -> Option<Slots<'a>> {
        let Pass { slot_size, ends, plan, .. } = *self.pass;
        if self.next_job.load(Relaxed) >= plan.jobs() {
            return None;
        }
        let slots =
            Slots::staged(pool.staging().take_ring(2 * slot_size, Duration::ZERO)?, slot_size)?;
        // The contract promises copies between pinned and device memory, and no others.
        let reaches = |&(end, kind): &(End<'_>, Kind)| {
            kind == Kind::Device
                || pool.device().copy_support(end.place(), slots.place()) != Support::No
        };
        ends.iter().all(reaches).then_some(slots)
    }

    /// Takes jobs until none is left.
    fn work(&self, mut slots: Option<Slots<'a>>, after_each: &mut dyn FnMut()) {
        let plan = self.pass.plan;
        while self.failure.get().is_none()
            && let job = self.next_job.fetch_add(1, Relaxed)
            && job < plan.jobs()
        {
            let extents = plan.extents(job);
            // SAFETY: only this thread took the job, and the terms of `Pass::run` are the rest.
            let moved = unsafe {
                match self.pass.pool.zip(self.queue) {
                    Some((pool, queue)) => self.with_device(pool, queue, extents, &mut slots),
                    None => extents.iter().try_for_each(|extent| self.with_cpu(extent, &mut slots)),
                }
            };
            if let Err(error) = moved {
                _ = self.failure.set(error);
                break;
            }
            let runs = extents.iter().flat_map(|extent| plan.runs(extent));
            self.bytes_done.fetch_add(runs.map(|run| run.len).sum(), Relaxed);
            after_each();
        }
        self.used_slots.lock().extend(slots);
    }

    fn or_ordinary<'s>(&self, slots: &'s mut Option<Slots<'a>>) -> Result<&'s mut Slots<'a>> {
        match slots {
            Some(slots) => Ok(slots),
            None => Ok(slots.insert(Slots::ordinary(self.pass.slot_size)?)),
        }
    }

    /// # Safety
    ///
    /// The job is this thread's, and the queue is finished before the slots are dropped.
    unsafe fn with_device(
        &self,
        pool: &Pool,
        queue: Queue<'_>,
        extents: &[Extent],
        slots: &mut Option<Slots<'a>>,
    ) -> Result<()> {
        let (slots, device) = (self.or_ordinary(slots)?, pool.device());
        slots.swap();
        // SAFETY: the extents fit the slot, which the CPU uses only while no work is queued on it.
        unsafe {
            if self.pass.direction == Direction::Write {
                self.queue_copies(queue, extents, slots.place())?;
                slots.mark(queue)?;
            }
            slots.wait(device)?;
            for extent in extents {
                let file = &self.pass.files[extent.file];
                let is_direct = file.prefers_direct(extent.range.clone());
                file.transfer(
                    slots.address().add(extent.at),
                    extent.range.start,
                    extent.len(),
                    is_direct,
                )?;
            }
            if self.pass.direction == Direction::Read {
                self.queue_copies(queue, extents, slots.place())?;
                slots.mark(queue)?;
            }
        }
        Ok(())
    }

    /// Queues a job's copies, in one call for each stretch of runs that lie in one buffer.
    ///
    /// # Safety
    ///
    /// The terms of use of [`hal::Memcpy`] hold for the runs and the slot.
    unsafe fn queue_copies(
        &self,
        queue: Queue<'_>,
        extents: &[Extent],
        slot: Place<'_>,
    ) -> Result<()> {
        let Pass { plan, ends, direction, .. } = *self.pass;
        let mut copies = Vec::new();
        for extent in extents {
            for run in plan.runs(extent) {
                if let Place::Buffer(buffer, offset) = ends[run.end].0.place().advance(run.offset) {
                    let (at, len) = (extent.slot_offset(run), run.len);
                    copies.push(match direction {
                        Direction::Read => (buffer, Piece { dst: offset, src: at, len }),
                        Direction::Write => (buffer, Piece { dst: at, src: offset, len }),
                    });
                }
            }
        }
        // Tensors that follow each other in a file often do in memory too.
        copies.dedup_by(|(buffer, next), (last_buffer, last)| {
            let follows = std::ptr::addr_eq(*buffer, *last_buffer)
                && (next.dst, next.src) == (last.dst + last.len, last.src + last.len);
            if follows {
                last.len += next.len;
            }
            follows
        });
        copies.chunk_by(|a, b| std::ptr::addr_eq(a.0, b.0)).try_for_each(|stretch| {
            let memory = Place::Buffer(stretch[0].0, 0);
            let (dst, src) =
                if direction == Direction::Read { (memory, slot) } else { (slot, memory) };
            let pieces = Cow::Owned(stretch.iter().map(|&(_, piece)| piece).collect());
            // SAFETY: the caller's terms.
            unsafe { queue.copy(dst, src, &Shape::Pieces(pieces)) }
        })
    }

    /// Moves an extent straight to or from its memory, unless direct I/O needs a slot's alignment.
    ///
    /// # Safety
    ///
    /// The extent is this thread's.
    unsafe fn with_cpu(&self, extent: &Extent, slots: &mut Option<Slots<'a>>) -> Result<()> {
        let Pass { plan, files, ends, direction, .. } = *self.pass;
        let (file, runs) = (&files[extent.file], plan.runs(extent));
        let address = |run: &Run| match ends[run.end].0 {
            End::Cpu(address) => address.as_ptr().wrapping_add(run.offset),
            End::Device(..) => std::ptr::null_mut(),
        };
        let is_direct = file.prefers_direct(extent.range.clone());
        let is_aligned = |run: &Run| {
            (address(run).addr() as u64).abs_diff(run.position).is_multiple_of(BLOCK as u64)
        };
        let is_straight = match runs {
            [run] => !is_direct || is_aligned(run),
            // One call and some copying cost less than a call for each of many short runs.
            _ => !is_direct && extent.len() / runs.len() >= BLOCK,
        };
        // SAFETY: each run fits its memory, and the extent its slot.
        unsafe {
            if is_straight {
                return runs.iter().try_for_each(|run| {
                    file.transfer(address(run), run.position, run.len, is_direct)
                });
            }
            let slot = self.or_ordinary(slots)?.address();
            let in_slot = |run| slot.add(extent.slot_offset(run));
            if direction == Direction::Write {
                runs.iter()
                    .for_each(|run| in_slot(run).copy_from_nonoverlapping(address(run), run.len));
            }
            file.transfer(slot.add(extent.at), extent.range.start, extent.len(), is_direct)?;
            if direction == Direction::Read {
                runs.iter()
                    .for_each(|run| address(run).copy_from_nonoverlapping(in_slot(run), run.len));
            }
        }
        Ok(())
    }
}
