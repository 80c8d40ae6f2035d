//! What pages to ask for, and how they divide among nodes.

use std::ops::Range;

use hal::{Error, Result};

use crate::page_type::PageType;

/// Which NUMA nodes get which pages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Spread {
    /// The system decides: as a rule, each page goes to the node that touches it first.
    #[default]
    Anywhere,
    /// All on the node nearest to a device, which is its
    /// [`numa_node`](hal::DeviceInfo::numa_node). Where that is unknown, only a system with one node
    /// has an answer.
    Near(Option<u32>),
    /// One run for each `(node, weight)`, in order. A run ends on the page boundary nearest to
    /// where the weights say.
    Runs(Vec<(u32, usize)>),
    /// Page by page, each of these nodes in turn.
    Interleaved(Vec<u32>),
    /// As much as fits on one node, and the rest on another.
    Spill {
        /// The node that gets the start.
        first: u32,
        /// The node that gets the rest.
        then: u32,
        /// The most bytes that `first` gets.
        limit: usize,
    },
}

/// What [`Pages::new`](crate::Pages::new) is to allocate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageRequest {
    /// Bytes, which are rounded up to whole pages.
    pub size: usize,
    /// A power of two that the address is a multiple of, beside the size of a page.
    pub alignment: usize,
    /// The type of page.
    pub pages: PageType,
    /// The nodes.
    pub spread: Spread,
    /// Whether to fail, rather than to fall back, where the nodes or the pages cannot be had.
    pub strict: bool,
}

impl PageRequest {
    /// A strict request for `size` bytes of default pages on any node.
    pub fn new(size: usize) -> Self {
        Self {
            size,
            alignment: 1,
            pages: PageType::Default,
            spread: Spread::Anywhere,
            strict: true,
        }
    }

    /// Refuses what would be wrong on any system.
    pub(crate) fn validate(&self) -> Result<()> {
        let reason = match (&self.spread, self.pages) {
            _ if !self.alignment.is_power_of_two() => {
                format!("the alignment must be a power of two, not {}", self.alignment)
            }
            (_, PageType::Huge(page)) if !page.is_power_of_two() => {
                format!("the size of a huge page must be a power of two, not {page}")
            }
            (Spread::Runs(runs), _) if runs.iter().all(|&(_, weight)| weight == 0) => {
                "give at least one node a share above zero".to_owned()
            }
            (Spread::Runs(runs), _) if total_weight(runs).is_none() => {
                "the sum of the nodes' shares overflows".to_owned()
            }
            (Spread::Interleaved(nodes), _) if nodes.is_empty() => {
                "give at least one node to interleave over".to_owned()
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(reason))
    }
}

fn total_weight(runs: &[(u32, usize)]) -> Option<usize> {
    runs.iter().try_fold(0, |sum: usize, &(_, weight)| sum.checked_add(weight))
}

/// Divides the pages of `unit` bytes that cover `size` by weight. No run is empty.
pub(crate) fn divide(size: usize, unit: usize, runs: &[(u32, usize)]) -> Vec<(u32, Range<usize>)> {
    let total = total_weight(runs).unwrap_or(usize::MAX) as u128;
    let mut start = 0;
    let mut weight_so_far = 0;
    let mut divided = Vec::new();
    for &(node, weight) in runs.iter().filter(|&&(_, weight)| weight > 0) {
        weight_so_far += weight as u128;
        let end = if weight_so_far < total {
            ((size as u128 * weight_so_far / total) as usize + unit / 2) / unit * unit
        } else {
            size.max(1).next_multiple_of(unit)
        };
        if end > start {
            divided.push((node, start..end));
            start = end;
        }
    }
    divided
}

#[cfg(test)]
mod tests {
    use super::divide;

    #[test]
    fn runs_follow_their_weights_in_order() {
        assert_eq!(divide(800, 100, &[(2, 1), (0, 3)]), [(2, 0..200), (0, 200..800)]);
    }

    #[test]
    fn a_run_ends_on_the_nearest_page_so_errors_do_not_add_up() {
        let runs = divide(1000, 100, &[(0, 1), (1, 1), (2, 1)]);
        assert_eq!(runs, [(0, 0..300), (1, 300..700), (2, 700..1000)]);
    }

    #[test]
    fn the_last_page_goes_to_the_last_node_with_a_share() {
        assert_eq!(divide(401, 100, &[(0, 1), (1, 1), (2, 0)]), [(0, 0..200), (1, 200..500)]);
        assert_eq!(divide(0, 100, &[(0, 1), (1, 1)]), [(1, 0..100)]);
    }

    #[test]
    fn huge_weights_do_not_overflow() {
        let half = usize::MAX / 2;
        let runs = divide(1 << 30, 4096, &[(0, half), (1, half)]);
        assert_eq!(runs, [(0, 0..1 << 29), (1, 1 << 29..1 << 30)]);
    }
}
