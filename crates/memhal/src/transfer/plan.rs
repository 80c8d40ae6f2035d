//! Choosing who moves the bytes. Pure: it sees facts about an operation, and no device.

use std::fmt;

use hal::Support;

use crate::shape::Side;

/// From this size, staging one run on several threads beats handing it to the driver.
const STAGE_FROM: usize = 512 << 10;
/// A driver takes microseconds for each run, so beyond this many, packing pays even on one thread.
const MOST_DRIVER_RUNS: usize = 8;
/// From this size, a copy between two devices goes through their rings.
const RELAY_FROM: usize = 256 << 10;

/// How a copy travels.
///
/// ```
/// use memhal::{Device, Kind};
///
/// let stream = Device::best()?.stream()?;
/// let on_device = stream.alloc::<u8>(4096, Kind::Device)?;
/// let pinned = stream.alloc::<u8>(4096, Kind::Pinned)?;
/// assert!(stream.route(&on_device, &pinned)?.is_queued());
/// assert!(!stream.route(&on_device, &[0; 4096])?.is_queued());
/// # Ok::<(), memhal::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// In one step. On a stream, the call returns at once.
    Direct,
    /// In one step, from one device to another. On a stream, the call returns at once.
    Peer,
    /// In one step that the stream cannot queue, so the call blocks: a copy that the CPU makes, or
    /// one that the driver only does synchronously.
    Blocking,
    /// Through bounded staging memory on the host. The call blocks.
    Staged,
}

impl Route {
    /// Returns true if a stream queues such a copy, so that the call returns at once.
    ///
    /// That is meaningful only for a route from [`Stream::route`](crate::Stream::route). A blocking
    /// copy's route is [`Direct`](Route::Direct) also where the CPU makes it, which no stream queues.
    pub fn is_queued(self) -> bool {
        matches!(self, Route::Direct | Route::Peer)
    }

    /// What a blocking copy's route is called on a stream that cannot queue the copy.
    pub(super) fn when_not_queued(self) -> Self {
        if self == Route::Staged { self } else { Route::Blocking }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Route::Direct => "direct",
            Route::Peer => "peer",
            Route::Blocking => "blocking",
            Route::Staged => "staged",
        })
    }
}

/// What one device's queues say of both ends of an operation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reach {
    pub(super) support: Support,
    /// One end is in another device's memory.
    pub(super) is_peer: bool,
    /// One end is host memory that the device neither allocated nor has attached.
    pub(super) has_unknown_end: bool,
}

impl Reach {
    pub(super) const NONE: Self =
        Self { support: Support::No, is_peer: false, has_unknown_end: false };

    /// The route, if a stream can queue the operation without blocking.
    pub(super) fn queued_route(self) -> Option<Route> {
        (self.support == Support::Queued).then_some(self.route())
    }

    /// Returns true if the device should make a blocking copy by itself.
    fn suits_blocking(self) -> bool {
        // What a driver would stage by itself, the rings stage faster.
        self.support >= if self.has_unknown_end { Support::Queued } else { Support::Blocking }
    }

    fn route(self) -> Route {
        if self.is_peer { Route::Peer } else { Route::Direct }
    }
}

/// Who can move the bytes at one end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Endpoint {
    /// The CPU, in memory that memhal owns.
    Host,
    /// The CPU, in a slice that goes back to the caller whatever happens.
    Borrowed,
    Device {
        shares_host_memory: bool,
        accepts_borrowed_memory: bool,
    },
}

impl Endpoint {
    fn is_device(self) -> bool {
        matches!(self, Endpoint::Device { .. })
    }
}

/// What the plan of a blocking copy depends on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Facts {
    pub(super) dst: Endpoint,
    pub(super) src: Endpoint,
    pub(super) size: usize,
    /// The number of contiguous runs.
    pub(super) runs: usize,
    pub(super) has_helpers: bool,
}

/// Who moves the bytes of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    /// An internal queue of the device at this side, in one step.
    Dma(Side, Route),
    /// The CPU alone.
    Cpu,
    /// The driver, which is handed ordinary host memory.
    Driver,
    /// Helper threads and DMA at once, through a ring of pinned memory for each device.
    Rings,
    /// One step after another, through a buffer of ordinary memory.
    Bounce,
}

impl Plan {
    /// The plan of a blocking copy. `reach` is asked only about sides that are a device, and no more
    /// than is needed, since asking enables peer access.
    pub(super) fn for_copy(facts: &Facts, reach: impl Fn(Side) -> Reach) -> Self {
        for (side, endpoint) in [(Side::Destination, facts.dst), (Side::Source, facts.src)] {
            if endpoint.is_device()
                && let reach = reach(side)
                && reach.suits_blocking()
            {
                return Plan::Dma(side, reach.route());
            }
        }
        let is_worth_staging = match (facts.dst, facts.src) {
            (Endpoint::Device { .. }, Endpoint::Device { .. }) => facts.size >= RELAY_FROM,
            (Endpoint::Device { shares_host_memory, .. }, _)
            | (_, Endpoint::Device { shares_host_memory, .. }) => {
                let is_large = facts.size >= STAGE_FROM && facts.has_helpers;
                !shares_host_memory && (is_large || facts.runs > MOST_DRIVER_RUNS)
            }
            _ => return Plan::Cpu,
        };
        if is_worth_staging { Plan::Rings } else { Self::without_rings(facts) }
    }

    /// The plan of a copy between a device and the CPU or another device, when it gets no ring.
    pub(super) fn without_rings(facts: &Facts) -> Self {
        match (facts.dst, facts.src) {
            (Endpoint::Device { .. }, Endpoint::Device { .. }) => Plan::Bounce,
            // If the driver never confirmed the copy's end, the slice could not be held back.
            (Endpoint::Device { accepts_borrowed_memory: false, .. }, Endpoint::Borrowed)
            | (Endpoint::Borrowed, Endpoint::Device { accepts_borrowed_memory: false, .. }) => {
                Plan::Bounce
            }
            _ => Plan::Driver,
        }
    }

    /// Returns true if it leaves to the driver what helpers would stage faster, had they room and cores.
    pub(super) fn is_fallback(self, facts: &Facts) -> bool {
        let helped = Facts { has_helpers: true, ..*facts };
        matches!(self, Plan::Driver | Plan::Bounce)
            && Self::for_copy(&helped, |_| Reach::NONE) == Plan::Rings
    }

    /// The plan of a blocking fill.
    pub(super) fn for_fill(dst: Endpoint) -> Self {
        if dst.is_device() { Plan::Dma(Side::Destination, Route::Direct) } else { Plan::Cpu }
    }

    /// What callers are told of a blocking copy. It does not depend on the size.
    pub(super) fn route(self, facts: &Facts) -> Route {
        match (self, facts.dst, facts.src) {
            (Plan::Dma(_, route), ..) => route,
            (Plan::Cpu, ..) => Route::Direct,
            (_, Endpoint::Device { .. }, Endpoint::Device { .. }) => Route::Staged,
            (_, Endpoint::Device { shares_host_memory: true, .. }, _)
            | (_, _, Endpoint::Device { shares_host_memory: true, .. }) => Route::Direct,
            _ => Route::Staged,
        }
    }

    /// Returns true if a device's queue is given the memory at an end that the CPU could copy.
    pub(super) fn exposes_host_ends(self) -> bool {
        matches!(self, Plan::Dma(..) | Plan::Driver)
    }
}

#[cfg(test)]
mod tests {
    use super::Endpoint::{Borrowed, Host};
    use super::*;

    const CARD: Endpoint =
        Endpoint::Device { shares_host_memory: false, accepts_borrowed_memory: true };
    const INTEGRATED: Endpoint =
        Endpoint::Device { shares_host_memory: true, accepts_borrowed_memory: true };
    const WARY: Endpoint =
        Endpoint::Device { shares_host_memory: false, accepts_borrowed_memory: false };
    const MIB: usize = 1 << 20;

    fn facts(dst: Endpoint, src: Endpoint, size: usize) -> Facts {
        Facts { dst, src, size, runs: 1, has_helpers: true }
    }

    fn plan(facts: Facts) -> Plan {
        Plan::for_copy(&facts, |_| Reach::NONE)
    }

    #[test]
    fn the_cpu_copies_between_host_ends_and_no_device_is_asked() {
        let plan = Plan::for_copy(&facts(Host, Borrowed, MIB), |side| panic!("{side:?} was asked"));
        assert_eq!(plan, Plan::Cpu);
    }

    #[test]
    fn the_destinations_device_is_preferred_and_then_the_other_is_not_asked() {
        let peer = Reach { support: Support::Queued, is_peer: true, has_unknown_end: false };
        let only = |allowed| move |side| if side == allowed { peer } else { Reach::NONE };
        let facts = facts(CARD, CARD, 1);
        let first = |side| if side == Side::Source { panic!("the source was asked") } else { peer };
        assert_eq!(Plan::for_copy(&facts, first), Plan::Dma(Side::Destination, Route::Peer));
        assert_eq!(
            Plan::for_copy(&facts, only(Side::Source)),
            Plan::Dma(Side::Source, Route::Peer)
        );
    }

    #[test]
    fn a_driver_that_would_stage_unknown_memory_is_passed_over() {
        let blocking =
            |has_unknown_end| Reach { support: Support::Blocking, is_peer: false, has_unknown_end };
        let facts = facts(CARD, Host, MIB);
        assert_eq!(Plan::for_copy(&facts, |_| blocking(true)), Plan::Rings);
        assert_eq!(
            Plan::for_copy(&facts, |_| blocking(false)),
            Plan::Dma(Side::Destination, Route::Direct)
        );
        assert_eq!(blocking(false).queued_route(), None);
    }

    #[test]
    fn one_run_is_staged_only_if_it_is_large_and_helpers_exist() {
        assert_eq!(plan(facts(CARD, Borrowed, STAGE_FROM)), Plan::Rings);
        assert_eq!(plan(facts(Borrowed, CARD, STAGE_FROM - 1)), Plan::Driver);
        assert_eq!(plan(Facts { has_helpers: false, ..facts(CARD, Host, 64 * MIB) }), Plan::Driver);
    }

    #[test]
    fn many_runs_are_packed_even_on_one_thread() {
        let scattered = |runs| Facts { runs, has_helpers: false, ..facts(CARD, Borrowed, 64) };
        assert_eq!(plan(scattered(MOST_DRIVER_RUNS)), Plan::Driver);
        assert_eq!(plan(scattered(MOST_DRIVER_RUNS + 1)), Plan::Rings);
    }

    #[test]
    fn a_device_on_the_hosts_own_memory_is_never_staged_for() {
        let facts = facts(Borrowed, INTEGRATED, 64 * MIB);
        assert_eq!((plan(facts), plan(facts).route(&facts)), (Plan::Driver, Route::Direct));
    }

    #[test]
    fn two_devices_that_are_not_peers_are_staged_at_any_size() {
        for (size, expected) in [(RELAY_FROM - 1, Plan::Bounce), (RELAY_FROM, Plan::Rings)] {
            let facts = facts(INTEGRATED, CARD, size);
            assert_eq!((plan(facts), plan(facts).route(&facts)), (expected, Route::Staged));
            assert_eq!(Plan::without_rings(&facts), Plan::Bounce);
        }
    }

    #[test]
    fn a_borrowed_slice_never_reaches_a_driver_that_may_keep_it() {
        for size in [1, 64 * MIB] {
            for facts in [facts(WARY, Borrowed, size), facts(Borrowed, WARY, size)] {
                assert!(!plan(facts).exposes_host_ends());
                assert!(!Plan::without_rings(&facts).exposes_host_ends());
            }
        }
        assert_eq!(plan(facts(Host, WARY, 1)), Plan::Driver);
    }
}
