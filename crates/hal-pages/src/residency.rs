//! Where pages really are.

use std::collections::BTreeMap;

use hal::Result;

use crate::os::{self, page_size};

/// How many pages the kernel is asked about at a time.
const BATCH: usize = 1024;

/// How many bytes of a range the kernel had on each NUMA node when it was asked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Residency {
    nodes: BTreeMap<u32, usize>,
    absent: usize,
}

impl Residency {
    /// Returns the bytes that are on `node`.
    pub fn bytes_on(&self, node: u32) -> usize {
        self.nodes.get(&node).copied().unwrap_or(0)
    }

    /// Lists each node that holds any of the range, in order, with its bytes.
    pub fn nodes(&self) -> impl Iterator<Item = (u32, usize)> {
        self.nodes.iter().map(|(&node, &bytes)| (node, bytes))
    }

    /// Returns the bytes that are on no node: never written, swapped out, or mapped by a driver.
    pub fn absent(&self) -> usize {
        self.absent
    }
}

/// Asks the kernel where the pages behind `size` bytes at `address` are. It touches none of them.
///
/// # Errors
///
/// [`Unsupported`](hal::ErrorKind::Unsupported) if the system has no NUMA calls, or denies them.
pub fn residency(address: usize, size: usize) -> Result<Residency> {
    let (page, end) = (page_size(), address.saturating_add(size));
    let mut residency = Residency::default();
    let mut starts = (address / page * page..end).step_by(page).peekable();
    let mut nodes = [0; BATCH];
    while size > 0 && starts.peek().is_some() {
        let batch: Vec<usize> = starts.by_ref().take(BATCH).collect();
        os::nodes_of(&batch, &mut nodes)?;
        for (start, node) in batch.into_iter().zip(nodes) {
            let bytes = start.saturating_add(page).min(end) - start.max(address);
            match u32::try_from(node) {
                Ok(node) => *residency.nodes.entry(node).or_default() += bytes,
                Err(_) => residency.absent += bytes,
            }
        }
    }
    Ok(residency)
}
