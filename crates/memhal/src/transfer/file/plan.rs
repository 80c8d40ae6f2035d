//! Cutting a transfer to or from files into jobs. Pure: it sees offsets, and no file or device.
//!
//! A [`Run`] is contiguous in its file and in its memory. An [`Extent`] is one system call's range of a
//! file, with the runs in it. A job is as many extents as fit one slot of staging.

use std::ops::Range;

use hal::{Error, Result};

use crate::shape::try_with_capacity;
use crate::sys::file::{BLOCK, Caching, Direction, OpenFile};

/// A read goes on across a gap of this many bytes, or of an eighth of the next run.
const SHORT_GAP: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub(super) file: usize,
    pub(super) position: u64,
    /// Which memory, and where in it.
    pub(super) end: usize,
    pub(super) offset: usize,
    pub(super) len: usize,
}

#[derive(Debug)]
pub(super) struct Extent {
    pub(super) file: usize,
    pub(super) range: Range<u64>,
    /// Where it lies in its job's slot. If it may use direct I/O, that suits its position.
    pub(super) at: usize,
    runs: Range<usize>,
}

impl Extent {
    pub(super) fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    /// Where one of its runs lies in the slot.
    pub(super) fn slot_offset(&self, run: &Run) -> usize {
        self.at + (run.position - self.range.start) as usize
    }
}

pub(super) struct Plan {
    runs: Vec<Run>,
    extents: Vec<Extent>,
    /// The extents of each job.
    jobs: Vec<Range<usize>>,
}

impl Plan {
    /// `slot` is a multiple of a block, and no run is empty. Fails if two writes overlap.
    pub(super) fn new(
        runs: impl Iterator<Item = Run> + Clone,
        slot: usize,
        direction: Direction,
        caching: Caching,
    ) -> Result<Self> {
        let cut = runs.flat_map(|run| cut_at_multiples(run, slot));
        let mut runs = try_with_capacity(cut.clone().count())?;
        runs.extend(cut);
        runs.sort_unstable_by_key(|run| (run.file, run.position));
        let mut extents = merge(&runs, slot, direction)?;
        let jobs = pack(&mut extents, slot, caching);
        Ok(Self { runs, extents, jobs })
    }

    pub(super) fn jobs(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn extents(&self, job: usize) -> &[Extent] {
        &self.extents[self.jobs[job].clone()]
    }

    pub(super) fn runs(&self, extent: &Extent) -> &[Run] {
        &self.runs[extent.runs.clone()]
    }
}

/// So that all but the ends of a long range are whole blocks of the file.
fn cut_at_multiples(mut rest: Run, slot: usize) -> impl Iterator<Item = Run> + Clone {
    std::iter::from_fn(move || {
        let len = rest.len.min(slot - (rest.position % slot as u64) as usize);
        let part = Run { len, ..rest };
        rest.position += len as u64;
        rest.offset += len;
        rest.len -= len;
        (len > 0).then_some(part)
    })
}

fn merge(runs: &[Run], slot: usize, direction: Direction) -> Result<Vec<Extent>> {
    let mut extents: Vec<Extent> = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        let range = run.position..run.position + run.len as u64;
        let gap = if direction == Direction::Read { SHORT_GAP.max(run.len / 8) } else { 0 };
        let in_one_slot = |last: &&mut Extent| {
            last.file == run.file && last.range.start / slot as u64 == range.start / slot as u64
        };
        match extents.last_mut().filter(in_one_slot) {
            Some(last) if direction == Direction::Write && range.start < last.range.end => {
                let at = range.start;
                return Err(Error::invalid(format!("two writes overlap at byte {at} of a file")));
            }
            Some(last) if range.start <= last.range.end + gap as u64 => {
                last.range.end = last.range.end.max(range.end);
                last.runs.end = index + 1;
            }
            _ => extents.push(Extent { file: run.file, range, at: 0, runs: index..index + 1 }),
        }
    }
    Ok(extents)
}

/// Gives each extent its place in a slot.
fn pack(extents: &mut [Extent], slot: usize, caching: Caching) -> Vec<Range<usize>> {
    let mut jobs: Vec<Range<usize>> = Vec::new();
    let mut used = 0;
    for (index, extent) in extents.iter_mut().enumerate() {
        let (alignment, skew) = match OpenFile::may_be_direct(caching, extent.len()) {
            true => (BLOCK, (extent.range.start % BLOCK as u64) as usize),
            false => (16, 0),
        };
        let at = usize::next_multiple_of(used, alignment) + skew;
        match jobs.last_mut() {
            Some(job) if at + extent.len() <= slot => {
                extent.at = at;
                job.end = index + 1;
            }
            _ => {
                extent.at = skew;
                jobs.push(index..index + 1);
            }
        }
        used = extent.at + extent.len();
    }
    jobs
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SLOT: usize = 2 * BLOCK;

    fn run(position: u64, len: usize) -> Run {
        Run { file: 0, position, end: 0, offset: 0, len }
    }

    fn bytes_moved(plan: &Plan) -> usize {
        plan.extents.iter().map(Extent::len).sum()
    }

    proptest! {
        #[test]
        fn every_byte_has_one_place_in_a_slot(
            ranges in prop::collection::vec((0..2usize, 0..40_000u64, 1..12_000usize), 1..12),
            caching in prop_oneof![Just(Caching::Buffered), Just(Caching::Direct)],
        ) {
            let runs = ranges.iter().enumerate().map(|(end, &(file, position, len))| Run { file, end, ..run(position, len) });
            let plan = Plan::new(runs, SLOT, Direction::Read, caching).unwrap();
            let mut covered = vec![0; ranges.len()];
            for job in 0..plan.jobs() {
                let mut used = 0;
                for extent in plan.extents(job) {
                    prop_assert!(extent.at >= used);
                    used = extent.at + extent.len();
                    prop_assert!(caching != Caching::Direct || extent.at % BLOCK == extent.range.start as usize % BLOCK);
                    for run in plan.runs(extent) {
                        let (file, position, _) = ranges[run.end];
                        prop_assert_eq!((extent.file, run.position, run.offset), (file, position + run.offset as u64, covered[run.end]));
                        prop_assert!(extent.slot_offset(run) + run.len <= used);
                        covered[run.end] += run.len;
                    }
                }
                prop_assert!(used <= SLOT);
            }
            prop_assert!(covered.into_iter().eq(ranges.iter().map(|range| range.2)));
        }
    }

    #[test]
    fn a_read_crosses_short_gaps_only_and_a_write_none() {
        let plan = |gap: u64, direction| {
            let runs = (0..4).map(|row| run(row * (800 + gap), 800));
            Plan::new(runs, SLOT, direction, Caching::Auto).unwrap()
        };
        assert_eq!(plan(100, Direction::Read).extents.len(), 1);
        assert_eq!(bytes_moved(&plan(101, Direction::Read)), 3200);
        assert_eq!(bytes_moved(&plan(1, Direction::Write)), 3200);
    }

    #[test]
    fn overlapping_writes_are_refused() {
        let runs = [run(SLOT as u64 - 10, 20), run(SLOT as u64 + 9, 1)].into_iter();
        assert!(Plan::new(runs, SLOT, Direction::Write, Caching::Auto).is_err());
    }
}
