//! Counting transfers, and showing them to `tracing`.

use tracing::span::EnteredSpan;

use super::Route;
use crate::pool::{Counter, Pool};
use crate::storage::Span;

/// One transfer, from its plan to the end of its call.
pub(super) struct Observation<'a> {
    pool: &'a Pool,
    route: Route,
    bytes: usize,
    _span: EnteredSpan,
}

impl<'a> Observation<'a> {
    /// `ends` give it its label, from the first that has one.
    #[inline]
    pub(super) fn begin(pool: &'a Pool, route: Route, bytes: usize, ends: &[Span<'_>]) -> Self {
        let span = tracing::debug_span!(
            "transfer",
            device = %pool.device(),
            bytes,
            %route,
            label = ends.iter().find_map(|end| end.allocation()?.label()),
        );
        Self { pool, route, bytes, _span: span.entered() }
    }

    /// Counts the bytes, which have arrived or been queued.
    #[inline]
    pub(super) fn succeed(self) {
        self.pool.counters().add(self.route.counter(), self.bytes as u64);
    }
}

impl Route {
    #[inline]
    pub(crate) fn counter(self) -> Counter {
        match self {
            Route::Direct => Counter::DirectBytes,
            Route::Peer => Counter::PeerBytes,
            Route::Blocking => Counter::BlockingBytes,
            Route::Staged => Counter::StagedBytes,
        }
    }
}
