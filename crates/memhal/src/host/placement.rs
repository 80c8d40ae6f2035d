//! Choosing the nodes and the pages of host memory.

use bytemuck::Pod;
use hal::{Error, Kind, Result};
use hal_pages::{PageRequest, PageType, Pages, Spread};

use super::{host, raw_buffer, wrap};
use crate::api::{Device, Mem};
use crate::storage::{Region, layout_of};
use crate::sys::thread_pool;

/// Where host memory is to be: on which NUMA nodes, in which pages, and how aligned.
///
/// A placement is strict: [`alloc`](Self::alloc) gives exactly that, or fails with the reason.
/// Memory that is bound to nodes gets all its pages at once, so a full node is an error and never
/// a kill on first touch. A run on one node ends on a page boundary.
///
/// ```no_run
/// use memhal::host::{PageType, Placement, residency};
///
/// // A quarter on node 0 and the rest on node 1, in huge pages of 2 MiB.
/// let placement = Placement::ratios([(0, 1), (1, 3)]).pages(PageType::Huge(2 << 20));
/// let relation = placement.alloc::<u64>(1 << 20)?;
/// assert_eq!(residency(&relation)?.bytes_on(0), 2 << 20);
/// # Ok::<(), memhal::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Placement {
    request: PageRequest,
    /// The number of elements that it is for, where it was given by lengths.
    len: Option<u128>,
}

impl Placement {
    /// Wherever the system puts it: as a rule, each page on the node that touches it first.
    pub fn anywhere() -> Self {
        Self::spread(Spread::Anywhere)
    }

    /// All on one node.
    pub fn node(node: u32) -> Self {
        Self::ratios([(node, 1)])
    }

    /// All on the node of `device`, or on the nearest to it that has memory which this process may use.
    pub fn near(device: &Device) -> Self {
        Self::spread(Spread::Near(device.info().numa_node))
    }

    /// One run for each `(node, weight)`, in order. The weights may have any sum.
    pub fn ratios(runs: impl IntoIterator<Item = (u32, usize)>) -> Self {
        Self::spread(Spread::Runs(runs.into_iter().collect()))
    }

    /// One run for each `(node, elements)`, in order. They must add up to the length allocated.
    pub fn lengths(runs: impl IntoIterator<Item = (u32, usize)>) -> Self {
        let runs: Vec<_> = runs.into_iter().collect();
        Self { len: Some(runs.iter().map(|&(_, len)| len as u128).sum()), ..Self::ratios(runs) }
    }

    /// Page by page, on each of `nodes` in turn.
    pub fn interleaved(nodes: impl IntoIterator<Item = u32>) -> Self {
        Self::spread(Spread::Interleaved(nodes.into_iter().collect()))
    }

    /// The start on `first`, as far as it has room, and the rest on `then`. A sixteenth of `first`,
    /// and at most 1 GiB, is left to the kernel.
    pub fn spill(first: u32, then: u32) -> Self {
        Self::spill_after(first, usize::MAX, then)
    }

    /// The same, with at most `bytes` on `first`.
    pub fn spill_after(first: u32, bytes: usize, then: u32) -> Self {
        Self::spread(Spread::Spill { first, then, limit: bytes })
    }

    /// In this type of page. The allocation is rounded up to whole ones.
    pub fn pages(mut self, pages: PageType) -> Self {
        self.request.pages = pages;
        self
    }

    /// Starting on a multiple of `bytes`, a power of two. It starts on a page in any case.
    pub fn aligned(mut self, bytes: usize) -> Self {
        self.request.alignment = bytes;
        self
    }

    /// Makes the nodes and the page type a preference. Where they cannot be had, the memory comes as
    /// close as the system allows, and [`Mem::unbound_reason`] gives the reason.
    pub fn preferred(mut self) -> Self {
        self.request.strict = false;
        self
    }

    /// Allocates `len` zeroed elements of [`Kind::Host`], in pages that they share with nothing.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for a node that does not exist, or lengths
    /// that do not add up to `len`. [`Unsupported`](crate::ErrorKind::Unsupported) if the system denies the
    /// placement or lacks the page size. [`TooLarge`](crate::ErrorKind::TooLarge) or
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if a node, the reserved huge pages or the cgroup has
    /// no room. A [preferred](Self::preferred) placement falls back where it can.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Mem<T>> {
        let (host, size) = (host()?, layout_of::<T>(len)?.size());
        if let Some(sum) = self.len.filter(|&sum| sum != len as u128) {
            return Err(Error::invalid(format!(
                "cannot place {len} elements: the nodes' lengths add up to {sum}"
            )));
        }
        if len == 0 {
            return Ok(Mem::new(Region::empty(host.handle(), Kind::Host)));
        }
        let mut request = self.request.clone();
        request.size = size;
        if request.alignment.is_power_of_two() {
            request.alignment = request.alignment.max(align_of::<T>());
        }
        tracing::debug!(?request, "placing host memory");
        let pages = Pages::new(&request, thread_pool::repeat)?;
        Ok(wrap(&host, raw_buffer(&host, pages), size))
    }

    fn spread(spread: Spread) -> Self {
        let mut request = PageRequest::new(0);
        request.spread = spread;
        Self { request, len: None }
    }
}

impl Default for Placement {
    fn default() -> Self {
        Self::anywhere()
    }
}
