//! Reading an allocation log in RMM's CSV format, a row at a time.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::cell::{self, Sizes};
use super::rows::{Lines, Splitter};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The lines that may come before the header, such as a title.
const MOST_PREAMBLE: u64 = 100;

/// What to do next. A slot names one live allocation, and is used again once that is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Allocate { slot: usize, size: usize },
    Free { slot: usize },
}

/// The rows of each sort so far. The fields are keys of the JSON.
#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Counts {
    pub(super) allocations: u64,
    pub(super) frees: u64,
    /// Allocations that failed in the logged run.
    pub(super) failed_allocations: u64,
    /// Frees of pointers that the log never allocated.
    pub(super) unknown_frees: u64,
}

/// Where the cells that matter are.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Columns {
    action: usize,
    pointer: usize,
    size: usize,
    count: usize,
}

impl Columns {
    fn of_header(cells: &[String]) -> Option<Self> {
        let find = |name| cells.iter().position(|cell| cell.eq_ignore_ascii_case(name));
        let (action, pointer, size) = (find("action")?, find("pointer")?, find("size")?);
        Some(Self { action, pointer, size, count: cells.len() })
    }
}

/// The steps of a log. It remembers only the pointers that are live.
pub(crate) struct Trace {
    lines: Lines,
    splitter: Splitter,
    columns: Columns,
    sizes: Sizes,
    /// The slot of each live pointer, and the line that allocated it.
    live: HashMap<u128, (usize, u64)>,
    /// How many empty allocations are live at each pointer, which need not be theirs alone.
    empty: HashMap<u128, u64>,
    spare_slots: Vec<usize>,
    pub(super) counts: Counts,
}

impl Trace {
    /// Opens a file, or standard input for `-`, and finds the header.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let mut lines = match path.to_str() {
            Some("-") => Lines::new(io::stdin()),
            _ => Lines::new(File::open(path)?),
        };
        while lines.number < MOST_PREAMBLE
            && let Some(line) = lines.read()?
        {
            for delimiter in DELIMITERS {
                let mut splitter = Splitter::new(delimiter);
                let cells = splitter.split(&line).unwrap_or_default();
                if let Some(columns) = Columns::of_header(&cells) {
                    let sizes = Sizes::new(delimiter);
                    let (live, empty, spare_slots, counts) = Default::default();
                    return Ok(Self {
                        lines,
                        splitter,
                        columns,
                        sizes,
                        live,
                        empty,
                        spare_slots,
                        counts,
                    });
                }
                let number = lines.number;
                ensure!(
                    !cells.iter().any(|cell| cell.eq_ignore_ascii_case("allocate")),
                    "line {number}: no header above this row names the columns Action, Pointer and Size"
                );
            }
        }
        bail!(
            "it has no header with the columns Action, Pointer and Size, so it is no allocation log"
        )
    }

    /// The line of the latest step.
    pub(super) fn line(&self) -> u64 {
        self.lines.number
    }

    pub(crate) fn next_step(&mut self) -> Result<Option<Step>> {
        while let Some(line) = self.lines.read()? {
            let number = self.line();
            if let Some(step) = self.row(&line).with_context(|| format!("line {number}"))? {
                return Ok(Some(step));
            }
        }
        Ok(None)
    }

    fn row(&mut self, line: &str) -> Result<Option<Step>> {
        // A spreadsheet's error, such as #N/A, is no comment.
        if line == "#" || line.starts_with("# ") {
            return Ok(None);
        }
        let cells = self.splitter.split(line)?;
        if cells.is_empty() || Columns::of_header(&cells) == Some(self.columns) {
            return Ok(None);
        }
        let (Columns { action, pointer, size, count }, found) = (self.columns, cells.len());
        // A row that a crash cut short may have lost digits of its size, so a later cell must show.
        let needed = (action.max(pointer).max(size + 1) + 1).min(count);
        ensure!((needed..=count).contains(&found), "it has {found} cells, and the header {count}");
        let is_allocation = match cells[action].to_ascii_lowercase().as_str() {
            "allocate" => true,
            "free" => false,
            "allocate failure" => {
                self.counts.failed_allocations += 1;
                return Ok(None);
            }
            _ => bail!("the action {:?} is not allocate, free or allocate failure", cells[action]),
        };
        let (key, size) = (cell::pointer(&cells[pointer])?, self.sizes.parse(&cells[size])?);
        if size == 0 && self.count_empty(is_allocation, key) {
            return Ok(None);
        }
        let (next_slot, number) = (self.live.len(), self.line());
        Ok(match (is_allocation, self.live.entry(key)) {
            (true, Entry::Vacant(entry)) => {
                let slot = self.spare_slots.pop().unwrap_or(next_slot);
                entry.insert((slot, number));
                self.counts.allocations += 1;
                Some(Step::Allocate { slot, size })
            }
            (true, Entry::Occupied(entry)) => {
                let (pointer, first) = (&cells[pointer], entry.get().1);
                bail!(
                    "{pointer} is allocated, but has been live since line {first}; are the rows in their first order?"
                )
            }
            (false, Entry::Occupied(entry)) => {
                let (slot, _) = entry.remove();
                self.spare_slots.push(slot);
                self.counts.frees += 1;
                Some(Step::Free { slot })
            }
            (false, Entry::Vacant(_)) => {
                self.counts.unknown_frees += 1;
                None
            }
        })
    }

    /// Counts a row of no bytes, unless it is a free that gives no size.
    fn count_empty(&mut self, is_allocation: bool, pointer: u128) -> bool {
        match (is_allocation, self.empty.entry(pointer)) {
            (true, entry) => *entry.or_default() += 1,
            (false, Entry::Occupied(entry)) if *entry.get() == 1 => _ = entry.remove(),
            (false, Entry::Occupied(mut entry)) => *entry.get_mut() -= 1,
            (false, Entry::Vacant(_)) if pointer == 0 => {}
            (false, Entry::Vacant(_)) => return false,
        }
        *(if is_allocation { &mut self.counts.allocations } else { &mut self.counts.frees }) += 1;
        true
    }
}
