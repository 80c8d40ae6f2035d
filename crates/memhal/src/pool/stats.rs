//! Counting what callers hold.

use std::collections::BTreeMap;

use hal::Kind;

/// What a device holds of one kind of memory, pooled or not. See [`Device::stats`].
///
/// [`Device::stats`]: crate::Device::stats
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The allocations that have not been dropped, and are not [asleep](crate::SleepSet).
    pub live_allocations: usize,
    /// Their bytes, as they were asked for.
    pub live_bytes: usize,
    /// The most that `live_bytes` has been, since the last [`reset_peaks`](crate::Device::reset_peaks).
    pub peak_live_bytes: usize,
    /// The bytes held from the driver: live, idle in the pool, or on their way back.
    pub reserved_bytes: usize,
    /// The most that `reserved_bytes` has been.
    pub peak_reserved_bytes: usize,
    /// The most that `reserved_bytes` may grow to.
    pub budget_bytes: Option<usize>,
    /// How often the driver has given memory.
    pub driver_allocations: u64,
    /// How often it has been given memory back.
    pub driver_frees: u64,
}

/// The live allocations of one kind with one label. See [`Device::live_allocations`].
///
/// [`Device::live_allocations`]: crate::Device::live_allocations
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveAllocations {
    /// Their kind.
    pub kind: Kind,
    /// Their [label](crate::AllocOptions::label), which is empty if they have none.
    pub label: String,
    /// How many there are.
    pub count: usize,
    /// Their bytes, as they were asked for.
    pub bytes: usize,
}

/// One allocation, as its caller asked for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) size: usize,
    pub(crate) label: Option<&'static str>,
}

impl Entry {
    /// For blocks that no caller holds, or that are not counted.
    pub(super) const UNOWNED: Self = Self { size: 0, label: None };
}

#[derive(Clone, Copy, Default)]
struct Tally {
    count: usize,
    bytes: usize,
}

impl Tally {
    #[inline]
    fn add(&mut self, size: usize) {
        self.count += 1;
        self.bytes += size;
    }

    #[inline]
    fn remove(&mut self, size: usize) {
        self.count -= 1;
        self.bytes -= size;
    }
}

#[derive(Default)]
pub(super) struct LiveStats {
    all: Tally,
    peak: usize,
    labelled: BTreeMap<&'static str, Tally>,
}

impl LiveStats {
    #[inline]
    pub(super) fn add(&mut self, entry: Entry) {
        self.all.add(entry.size);
        self.peak = self.peak.max(self.all.bytes);
        if let Some(label) = entry.label {
            self.labelled.entry(label).or_default().add(entry.size);
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, entry: Entry) {
        self.all.remove(entry.size);
        if let Some(tally) = entry.label.and_then(|label| self.labelled.get_mut(label)) {
            tally.remove(entry.size);
        }
    }

    pub(super) fn reset_peak(&mut self) {
        self.peak = self.all.bytes;
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.all.bytes
    }

    /// The peak, had `size` more bytes been added.
    #[inline]
    pub(super) fn peak_with(&self, size: usize) -> usize {
        self.peak.max(self.all.bytes.saturating_add(size))
    }

    #[inline]
    pub(super) fn would_peak(&self, size: usize) -> bool {
        self.peak_with(size) > self.peak
    }

    pub(super) fn fill_in(&self, stats: &mut MemoryStats) {
        stats.live_allocations = self.all.count;
        stats.live_bytes = self.all.bytes;
        stats.peak_live_bytes = self.peak;
    }

    pub(super) fn report(&self, kind: Kind) -> impl Iterator<Item = LiveAllocations> {
        let unlabelled = self.labelled.values().fold(self.all, |rest, tally| Tally {
            count: rest.count - tally.count,
            bytes: rest.bytes - tally.bytes,
        });
        let groups = self.labelled.iter().map(|(&label, &tally)| (label, tally));
        groups.chain([("", unlabelled)]).filter(|(_, tally)| tally.count > 0).map(
            move |(label, Tally { count, bytes })| LiveAllocations {
                kind,
                label: label.to_owned(),
                count,
                bytes,
            },
        )
    }
}
