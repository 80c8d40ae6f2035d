//! Totals of a device's transfers.

use std::time::Duration;

use super::Device;
use crate::pool::Counter;
use crate::transfer::Route;

/// What a device has copied since it was opened. See [`Device::transfer_stats`].
///
/// A copy counts on its stream's device. A blocking one counts on the device that moves the bytes, or
/// else on its destination's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferStats {
    /// The bytes that took the [direct](Route::Direct) route.
    pub direct_bytes: u64,
    /// The bytes that took the [peer](Route::Peer) route.
    pub peer_bytes: u64,
    /// The bytes that took the [blocking](Route::Blocking) route.
    pub blocking_bytes: u64,
    /// The bytes that were [staged](Route::Staged), queued uploads included.
    pub staged_bytes: u64,
    /// The copies that memhal would have staged on several threads, but left to the driver because
    /// staging was full or no core was free.
    pub driver_fallbacks: u64,
    /// The time that copies, borrows and grants have held their callers to wait for earlier work. It does
    /// not include `synchronize`, or the copying itself.
    pub blocked: Duration,
}

impl Device {
    /// Returns how many bytes the device has copied by each route, and how long callers have waited.
    ///
    /// Each copy is also a `tracing` span at the debug level, named `transfer`, with `device`, `bytes`,
    /// `route` and the memory's [`label`](crate::AllocOptions::label).
    ///
    /// ```
    /// let stream = memhal::Device::best()?.stream()?;
    /// let before = stream.device().transfer_stats().staged_bytes;
    /// stream.upload(&[0u8; 100])?;
    /// assert_eq!(stream.device().transfer_stats().staged_bytes, before + 100);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    pub fn transfer_stats(&self) -> TransferStats {
        let counters = self.pool().counters();
        let bytes = |route: Route| counters.get(route.counter());
        TransferStats {
            direct_bytes: bytes(Route::Direct),
            peer_bytes: bytes(Route::Peer),
            blocking_bytes: bytes(Route::Blocking),
            staged_bytes: bytes(Route::Staged),
            driver_fallbacks: counters.get(Counter::DriverFallbacks),
            blocked: Duration::from_nanos(counters.get(Counter::BlockedNanoseconds)),
        }
    }
}
