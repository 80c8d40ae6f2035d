//! Transfers between memory and files.
//!
//! A file is read and written by offset, and never mapped: a mapping would turn a truncated file or a disk
//! error into a signal. All the ranges of one call are planned together, and then run in one `pass` for
//! the memory that the CPU reaches, and one for each device's.

mod pass;
mod plan;
mod slots;

use std::fs::File;
use std::ptr;

use hal::{Access, Error, ErrorKind, Result};

use self::pass::Pass;
use self::plan::{Plan, Run};
use super::end::{End, copying_pool};
use super::observe::Observation;
use super::{Route, Target, acquire, run};
use crate::order::Use;
use crate::pool::Pool;
use crate::shape::Shape;
use crate::storage::Span;
use crate::sys::file::{Caching, Direction, OpenFile};

/// A thread's rate halves with much shorter reads. Transfers too small to give each thread a few of this
/// size are cut finer.
const LARGEST_SLOT: usize = 2 << 20;
const SMALLEST_SLOT: usize = 256 << 10;
/// Below this many bytes in all, [`Caching::Auto`] does not consider direct I/O.
const DIRECT_FROM: usize = 4 << 20;

/// Checked ranges of one piece of memory, and of one file.
#[derive(Clone)]
pub(crate) struct FileRanges {
    /// Which of the call's files.
    pub(crate) file: usize,
    direction: Direction,
    offset: u64,
    /// The file is its source in a read, and its destination in a write.
    shape: Shape<'static>,
    /// The first byte of the file beyond it.
    end: u64,
}

impl FileRanges {
    /// `shape` fits `memory`, and counts in the file from `offset`.
    pub(crate) fn new(
        direction: Direction,
        memory: Span<'_>,
        file: usize,
        offset: u64,
        shape: Shape<'_>,
    ) -> Result<Self> {
        let mut ranges = Self { file, direction, offset: 0, shape: shape.into_owned(), end: 0 };
        memory.check(ranges.usage(memory).access())?;
        let len = ranges.runs(0).map(|run| run.position + run.len as u64).max().unwrap_or(0);
        ranges.offset = offset;
        ranges.end =
            offset.checked_add(len).filter(|&end| end <= i64::MAX as u64).ok_or_else(|| {
                Error::new(
                    ErrorKind::TooLarge,
                    format!("no file has {len} bytes from byte {offset} on"),
                )
            })?;
        Ok(ranges)
    }

    pub(crate) fn usage(&self, memory: Span<'_>) -> Use {
        match self.direction {
            Direction::Read => memory.usage_writing(self.shape.size()),
            Direction::Write => Use::Read,
        }
    }

    fn runs(&self, end: usize) -> impl Iterator<Item = Run> + Clone {
        (0..self.shape.count()).map(move |index| {
            let piece = self.shape.run(index);
            let (offset, in_file) = match self.direction {
                Direction::Read => (piece.dst, piece.src),
                Direction::Write => (piece.src, piece.dst),
            };
            Run {
                file: self.file,
                position: self.offset + in_file as u64,
                end,
                offset,
                len: piece.len,
            }
        })
    }
}

/// The transfers that go one way, between the files and the memory of one device or of the CPU.
struct Group<'a> {
    direction: Direction,
    pool: Option<&'a Pool>,
    members: Vec<(Span<'a>, &'a FileRanges)>,
}

/// Makes all the transfers, and returns when the bytes have arrived. `progress` is told how many have.
pub(crate) fn execute(
    transfers: &[(Span<'_>, FileRanges)],
    files: &[&File],
    caching: Caching,
    progress: &mut dyn FnMut(u64),
) -> Result<()> {
    let mut groups: Vec<Group<'_>> = Vec::new();
    for (memory, ranges) in transfers.iter().filter(|(_, ranges)| ranges.shape.size() > 0) {
        let (direction, pool) = (ranges.direction, copying_pool(*memory));
        let is_its = |group: &&mut Group<'_>| {
            group.direction == direction && group.pool.map(ptr::from_ref) == pool.map(ptr::from_ref)
        };
        match groups.iter_mut().find(is_its) {
            Some(group) => group.members.push((*memory, ranges)),
            None => groups.push(Group { direction, pool, members: vec![(*memory, ranges)] }),
        }
    }
    // All that can be refused is, before a byte moves.
    let prepared =
        groups.iter().map(|group| group.prepare(files, caching)).collect::<Result<Vec<_>>>()?;
    for &(memory, ranges) in groups.iter().flat_map(|group| &group.members) {
        acquire(Target::Caller, memory, ranges.usage(memory))?;
    }
    let mut done = 0;
    let mut report = |bytes: usize| {
        done += bytes as u64;
        progress(done);
    };
    // SAFETY: all the memory was just acquired.
    groups.iter().zip(&prepared).try_for_each(|(group, it)| unsafe { group.run(it, &mut report) })
}

struct Prepared<'f> {
    files: Vec<OpenFile<'f>>,
    plan: Plan,
    slot_size: usize,
    size: usize,
}

impl Group<'_> {
    fn prepare<'f>(&self, all_files: &[&'f File], caching: Caching) -> Result<Prepared<'f>> {
        let size = self
            .members
            .iter()
            .map(|(_, ranges)| ranges.shape.size())
            .fold(0, usize::saturating_add);
        let caching = if caching == Caching::Auto && size < DIRECT_FROM {
            Caching::Buffered
        } else {
            caching
        };
        let mut ends = vec![None; all_files.len()];
        for (_, ranges) in &self.members {
            ends[ranges.file] = ends[ranges.file].max(Some(ranges.end));
        }
        // The plan numbers only the files that this group uses.
        let (mut files, mut numbers) = (Vec::new(), Vec::new());
        for (file, end) in all_files.iter().zip(ends) {
            numbers.push(files.len());
            let Some(end) = end else { continue };
            let file = OpenFile::new(file, self.direction, caching)?;
            if self.direction == Direction::Read {
                file.check_reaches(end)?;
            }
            files.push(file);
        }
        let largest =
            self.pool.and_then(|pool| pool.staging().slab_size()).map_or(LARGEST_SLOT, |it| it / 2);
        let slot_size =
            (size / 32).next_power_of_two().clamp(SMALLEST_SLOT, largest.min(LARGEST_SLOT));
        let runs = self.members.iter().enumerate().flat_map(|(end, (_, ranges))| ranges.runs(end));
        let runs = runs.map(|run| Run { file: numbers[run.file], ..run });
        Ok(Prepared {
            files,
            plan: Plan::new(runs, slot_size, self.direction, caching)?,
            slot_size,
            size,
        })
    }

    /// # Safety
    ///
    /// The members have been acquired.
    unsafe fn run(&self, prepared: &Prepared<'_>, report: &mut dyn FnMut(usize)) -> Result<()> {
        let Self { direction, pool, ref members } = *self;
        let Prepared { files, plan, slot_size, size } = prepared;
        let access = if direction == Direction::Read { Access::Write } else { Access::Read };
        let spans: Vec<_> = members.iter().map(|&(memory, _)| memory).collect();
        let owner =
            pool.or_else(|| spans.iter().find_map(|span| Some(&**span.allocation()?.pool())));
        let route = if pool.is_some() { Route::Staged } else { Route::Direct };
        let observation = owner.map(|owner| Observation::begin(owner, route, *size, &spans));
        // SAFETY: the caller's terms, and the plan's runs are those of shapes that fit the memory.
        let result = unsafe {
            let ends = spans.iter().map(|&span| Ok((End::of(span, access)?, span.kind())));
            let ends = &ends.collect::<Result<Vec<_>>>()?;
            Pass { plan, slot_size: *slot_size, direction, files, ends, pool }.run(report)
        };
        if let Some(error) = pool.and_then(|pool| pool.device().unproven_work()) {
            spans.iter().for_each(|&span| run::hold_for_good(span, access, &error));
            return Err(error);
        }
        result?;
        if direction == Direction::Read {
            spans
                .iter()
                .filter_map(|span| span.tracked())
                .for_each(|region| region.tracker.clear());
        }
        observation.into_iter().for_each(Observation::succeed);
        Ok(())
    }
}
