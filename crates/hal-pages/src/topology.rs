//! The system's NUMA nodes, as sysfs describes them.

use std::fs::read_to_string;

use hal::{Error, ErrorKind, Result};

use crate::os;
use crate::page_type::{PageType, pool_name, too_few_huge_pages};
use crate::system::{read_number, report_field};

const NODES: &str = "/sys/devices/system/node";

/// The most that is left free on a node that is being filled.
const MAX_HEADROOM: usize = 1 << 30;

/// A NUMA node, as it was when [`nodes`] looked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    id: u32,
    cpus: Vec<usize>,
    total: usize,
    available: usize,
}

/// Lists the system's NUMA nodes in order. A system without NUMA support has none.
///
/// ```
/// for node in hal_pages::nodes() {
///     println!("node {}: {} bytes, processors {:?}", node.id(), node.total_memory(), node.cpus());
/// }
/// ```
pub fn nodes() -> Vec<Node> {
    let online = read_to_string(format!("{NODES}/online")).unwrap_or_default();
    parse_list(&online).filter_map(|id| Node::read(id.try_into().ok()?)).collect()
}

/// The numbers in one of the kernel's lists, such as `0-3,8`.
fn parse_list(text: &str) -> impl Iterator<Item = usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(range).flatten()
}

impl Node {
    /// Returns the kernel's number for the node.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Returns the node's processors. A node of device or expansion memory has none.
    pub fn cpus(&self) -> &[usize] {
        &self.cpus
    }

    /// Returns the node's bytes of memory.
    pub fn total_memory(&self) -> usize {
        self.total
    }

    /// Returns the node's bytes that are free, or that only cache files.
    pub fn available_memory(&self) -> usize {
        self.available
    }

    /// Keeps the calling thread, and threads that it starts later, on this node's processors.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) if the node has no processor that the process may
    /// use, or the system is not Linux.
    pub fn bind_current_thread(&self) -> Result<()> {
        os::set_affinity(&self.cpus)
            .map_err(|error| error.context(format_args!("cannot run on node {}", self.id)))
    }

    fn read(id: u32) -> Option<Self> {
        let report = read_to_string(format!("{NODES}/node{id}/meminfo")).ok()?;
        let cpus = read_to_string(format!("{NODES}/node{id}/cpulist")).unwrap_or_default();
        let reclaimable = ["MemFree", "Active(file)", "Inactive(file)", "SReclaimable"];
        Some(Self {
            id,
            cpus: parse_list(&cpus).collect(),
            total: report_field(&report, "MemTotal")?,
            available: reclaimable.iter().filter_map(|field| report_field(&report, field)).sum(),
        })
    }

    /// Node `id` if this process can allocate on it, and otherwise the nearest one where it can.
    pub(crate) fn nearest_usable(id: u32) -> Result<Self> {
        Self::usable(id).or_else(|error| {
            // There is a distance for each node that is online, in order.
            let distances =
                read_to_string(format!("{NODES}/node{id}/distance")).unwrap_or_default();
            let distances =
                distances.split_whitespace().map(|distance| distance.parse::<u32>().ok());
            let others = distances.zip(nodes());
            let usable =
                others.filter_map(|(distance, it)| Some((distance?, Self::usable(it.id).ok()?)));
            usable.min_by_key(|&(distance, _)| distance).map(|(_, node)| node).ok_or(error)
        })
    }

    /// The node `id`, if this process may put memory there.
    pub(crate) fn usable(id: u32) -> Result<Self> {
        let Some(node) = Self::read(id) else {
            let ids: Vec<u32> = nodes().iter().map(Node::id).collect();
            return Err(match ids.as_slice() {
                [] => Error::unsupported("this system has no NUMA nodes"),
                ids => Error::invalid(format!("there is no node {id}; the nodes are {ids:?}")),
            });
        };
        if node.total == 0 {
            return Err(Error::invalid(format!("node {id} has no memory")));
        }
        let status = read_to_string("/proc/thread-self/status").unwrap_or_default();
        match status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:")) {
            Some(allowed) if !parse_list(allowed).any(|allowed| allowed == id as usize) => {
                Err(Error::unsupported(format!(
                    "this process's cpuset denies it node {id}; it allows {}",
                    allowed.trim()
                )))
            }
            _ => Ok(node),
        }
    }

    /// How many bytes of `pages` would fill the node, short of the reserve that the kernel needs there.
    pub(crate) fn usable_bytes(&self, pages: PageType) -> usize {
        match pages {
            PageType::Huge(page) => self.free_huge_pages(page).saturating_mul(page),
            _ => self.available.saturating_sub((self.total / 16).min(MAX_HEADROOM)),
        }
    }

    /// Refuses `size` bytes of `pages` that the node plainly cannot hold.
    pub(crate) fn check_capacity(&self, size: usize, pages: PageType) -> Result<()> {
        let Self { id, total, available, .. } = *self;
        let (kind, limit, state) = match pages {
            PageType::Huge(page) => {
                let free = self.free_huge_pages(page);
                if size.div_ceil(page) <= free {
                    return Ok(());
                }
                return Err(too_few_huge_pages(size, page, free, &self.pool(page)));
            }
            _ if size > total => (ErrorKind::TooLarge, total, "in all"),
            _ if size > available => (ErrorKind::OutOfMemory, available, "available"),
            _ => return Ok(()),
        };
        let message = format!("node {id} is asked for {size} bytes, and has {limit} {state}");
        Err(Error::new(kind, message).with_requested(size).with_limit(limit))
    }

    fn pool(&self, page: usize) -> String {
        format!("{NODES}/node{}/hugepages/{}", self.id, pool_name(page))
    }

    fn free_huge_pages(&self, page: usize) -> usize {
        read_number(format!("{}/free_hugepages", self.pool(page))).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::parse_list;

    #[test]
    fn kernel_lists_mix_ranges_and_numbers() {
        assert_eq!(parse_list("0-2,8,252-253\n").collect::<Vec<_>>(), [0, 1, 2, 8, 252, 253]);
        assert_eq!(parse_list("\n").count(), 0);
    }
}
