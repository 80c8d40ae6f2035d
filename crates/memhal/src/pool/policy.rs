//! How much to ask a driver for.

use hal::{DeviceClass, DeviceInfo, Kind};

use super::bins::QUANTUM;

const MIB: usize = 1 << 20;
/// Blocks up to this length are kept apart, so that one which lives long pins down no large hole.
const SMALL_UP_TO: usize = MIB;
/// Slabs are multiples of a huge page.
const SLAB_STEP: usize = 2 * MIB;
/// The slab that large blocks of device memory share, unless they would fill half of it.
const SHARED_SLAB: usize = 16 * MIB;
/// The longest commit. Drivers charge by the call, but take back only whole commits.
const LONGEST_COMMIT: usize = 32 * MIB;
/// Under a budget, a commit is at most this fraction of it, so that nearly all of it can be used.
const COMMITS_IN_BUDGET: usize = 4096;
/// The addresses reserved for small blocks at a time.
const SMALL_RANGE: usize = 1 << 30;
/// The most addresses reserved at a time. Copy kernels may not reach further into one buffer.
const LONGEST_RANGE: usize = 1 << if usize::BITS == 64 { 39 } else { 30 };
/// The fewest addresses reserved at a time on an integrated GPU.
const SHORTEST_INTEGRATED_RANGE: usize = 128 * MIB;
/// What the pool may hold beyond its share of the peak, to save a stream from waiting for another.
const SLACK: usize = 16 * MIB;

/// Which free list serves a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Small,
    Large,
    /// Buffers that the driver orders as one unit, and that therefore have one owner at a time.
    Whole,
}

impl Class {
    /// The class of a block that can share its buffer.
    #[inline]
    pub(super) fn of(len: usize) -> Self {
        if len <= SMALL_UP_TO { Self::Small } else { Self::Large }
    }
}

/// A device's rules for one kind of memory.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    pub(super) kind: Kind,
    /// A power of two. Every block starts on a multiple of it.
    step: usize,
    padding: usize,
    /// A power of two. Ranges and commits are multiples of it.
    pub(super) granule: usize,
    longest_slab: usize,
    total: usize,
    is_integrated: bool,
}

impl Policy {
    pub(super) fn new(info: &DeviceInfo, kind: Kind) -> Self {
        let step = QUANTUM.max(info.alignment).max(info.copy_alignment);
        let total = info.total_memory.filter(|_| kind == Kind::Device).unwrap_or(usize::MAX);
        let longest = info.max_allocation.min(total).min(isize::MAX as usize / 2);
        Self {
            kind,
            step,
            padding: info.padding,
            granule: info.granularity.max(step),
            longest_slab: longest / step * step,
            total,
            is_integrated: info.class == DeviceClass::Integrated,
        }
    }

    /// Returns true for pooled memory that the CPU usually writes first.
    #[inline]
    pub(super) fn is_filled_by_cpu(&self) -> bool {
        matches!(self.kind, Kind::Pinned | Kind::Mapped)
    }

    /// The largest size whose block fits in a slab.
    pub(super) fn largest(&self) -> usize {
        self.longest_slab.saturating_sub(self.padding.next_multiple_of(32))
    }

    /// The length of a block for `size` bytes, which is at most the [largest](Self::largest).
    #[inline]
    pub(super) fn block_len(&self, size: usize) -> usize {
        (size.next_multiple_of(32) + self.padding + self.step - 1) & !(self.step - 1)
    }

    /// The length of a new slab for a block of `len`.
    pub(super) fn slab_len(&self, class: Class, len: usize) -> usize {
        let wanted = match class {
            Class::Whole if len <= SMALL_UP_TO => len,
            Class::Large if self.kind == Kind::Device && len < SHARED_SLAB / 2 => SHARED_SLAB,
            _ => len.next_multiple_of(SLAB_STEP),
        };
        wanted.next_multiple_of(self.step).min(self.longest_slab)
    }

    /// Whether a block of `len` may be put in a slab of `slab` bytes that has no other. A short block must
    /// not keep a long slab from being given back.
    #[inline]
    pub(super) fn may_occupy(&self, class: Class, len: usize, slab: usize) -> bool {
        match class {
            Class::Whole if len <= SMALL_UP_TO => slab - len <= len / 4,
            Class::Whole => slab - len < SLAB_STEP,
            Class::Large if self.kind == Kind::Device => slab <= SHARED_SLAB || slab / 8 <= len,
            Class::Large => slab / 4 <= len,
            Class::Small => true,
        }
    }

    /// The addresses to reserve for blocks such as one of `len`. Holes may have no memory behind
    /// them, so there are more addresses than the device has bytes.
    ///
    /// An integrated GPU has few addresses, which the whole process shares, so there a range is
    /// sized for its first block. Ranges are kept for good: rounding to a power of two stops a
    /// buffer that grows step by step from leaving a range behind at each step.
    pub(super) fn range_len(&self, class: Class, len: usize) -> usize {
        let wanted = match (class, self.total.checked_mul(2)) {
            _ if self.is_integrated => {
                len.max(SHORTEST_INTEGRATED_RANGE).next_power_of_two().min(self.total)
            }
            (Class::Large, Some(twice)) => twice.min(LONGEST_RANGE),
            _ => SMALL_RANGE,
        };
        wanted.max(len).next_multiple_of(self.granule)
    }

    /// The addresses of a block that can grow to `size` bytes, unless those are too many.
    pub(super) fn own_range_len(&self, size: usize) -> Option<usize> {
        (size <= LONGEST_RANGE).then(|| self.committed_len(size.max(1)))
    }

    /// The memory that a block of `size` needs at the start of a range.
    pub(super) fn committed_len(&self, size: usize) -> usize {
        if size == 0 { 0 } else { self.block_len(size).next_multiple_of(self.granule) }
    }

    /// The most to commit in one call.
    pub(super) fn commit_len(&self, budget: Option<usize>) -> usize {
        let most = budget.map_or(LONGEST_COMMIT, |budget| budget / COMMITS_IN_BUDGET);
        (most.min(LONGEST_COMMIT) / self.granule).max(1) * self.granule
    }
}

/// Whether the pool should grow by `len`, sooner than give out a block that another stream uses.
pub(super) fn grows_to_avoid_waiting(len: usize, reserved: usize, peak_live: usize) -> bool {
    let allowed = [peak_live / 8, SLACK, len].into_iter().fold(peak_live, usize::saturating_add);
    reserved <= allowed
}

#[cfg(test)]
mod tests {
    use hal::{DeviceClass, DeviceInfo, Kind};

    use super::{Class, MIB, Policy};

    fn policy(kind: Kind, change: impl FnOnce(&mut DeviceInfo)) -> Policy {
        let mut info = DeviceInfo::new("test", "test", DeviceClass::Discrete);
        change(&mut info);
        Policy::new(&info, kind)
    }

    #[test]
    fn a_block_has_the_drivers_padding_and_alignment() {
        let policy = policy(Kind::Device, |info| (info.alignment, info.padding) = (512, 32));
        assert_eq!([1, 480, 481].map(|size| policy.block_len(size)), [512, 512, 1024]);
    }

    #[test]
    fn no_slab_exceeds_the_drivers_cap() {
        let cap = 3 * MIB + 100;
        let policy = policy(Kind::Device, |info| (info.max_allocation, info.padding) = (cap, 32));
        let len = policy.block_len(policy.largest());
        assert!((len..=cap).contains(&policy.slab_len(Class::Large, len)));
    }

    #[test]
    fn an_integrated_gpu_gets_a_range_sized_for_the_block() {
        let policy = policy(Kind::Device, |info| {
            info.class = DeviceClass::Integrated;
            info.total_memory = Some(900 * MIB);
        });
        let lens = [512, 2 * MIB, 200 * MIB, 600 * MIB];
        let ranges = lens.map(|len| policy.range_len(Class::of(len), len));
        assert_eq!(ranges, [128 * MIB, 128 * MIB, 256 * MIB, 900 * MIB]);
    }

    #[test]
    fn commits_are_finer_under_a_budget() {
        let policy = policy(Kind::Device, |info| info.granularity = 2 * MIB);
        let lens = [None, Some(0), Some(1 << 30)].map(|budget| policy.commit_len(budget));
        assert_eq!(lens, [32 * MIB, 2 * MIB, 2 * MIB]);
    }
}
