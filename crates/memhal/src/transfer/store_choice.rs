//! Choosing by measurement how a large upload writes its ring.
//!
//! Streaming stores suit most hosts. On some, a long upload is a third faster through the cache, where
//! the device finds the bytes without a trip to memory; on others that halves the rate.

use std::sync::LazyLock;
use std::time::Duration;

use crate::sys::sync::Mutex;
use crate::sys::{Stores, rank};

/// Shorter uploads end before the ring has filled, and never gain from the cache.
const SMALLEST: usize = 64 << 20;
/// After so many uploads by the winner, the other way is tried again.
const RETRY_AFTER: u32 = 48;

/// For uploads from the smallest, from 4 times that, and from 16 times.
static CHOICES: LazyLock<[Mutex<Choice, { rank::LEAF }>; 3]> = LazyLock::new(Default::default);

#[derive(Default)]
struct Choice {
    /// The recent rates of streaming and of cached stores, or zero while unknown.
    rates: [f64; 2],
    since_retry: u32,
}

impl Choice {
    /// The first upload takes the way that is never far off, and the second tries the other.
    fn next(&self) -> Stores {
        let [streaming, cached] = self.rates;
        let is_retry = self.since_retry >= if cached == 0.0 { 1 } else { RETRY_AFTER };
        if (cached > streaming) != is_retry { Stores::Cached } else { Stores::Streaming }
    }

    fn learn(&mut self, stores: Stores, rate: f64) {
        let is_cached = stores == Stores::Cached;
        let was_winner = is_cached == (self.rates[1] > self.rates[0]);
        let known = &mut self.rates[usize::from(is_cached)];
        // The other way's last rate is too old to count.
        *known = if was_winner && *known > 0.0 { known.midpoint(rate) } else { rate };
        self.since_retry = if was_winner { self.since_retry + 1 } else { 0 };
    }
}

fn choice_for(size: usize) -> Option<&'static Mutex<Choice, { rank::LEAF }>> {
    let class = (size / SMALLEST).checked_ilog(4)?;
    CHOICES.get(class as usize).or(CHOICES.last())
}

pub(super) fn for_upload(size: usize) -> Stores {
    choice_for(size).map_or(Stores::Streaming, |choice| choice.lock().next())
}

/// Takes the time of an upload that had the machine to itself.
pub(super) fn learn(size: usize, stores: Stores, time: Duration) {
    if let Some(choice) = choice_for(size) {
        choice.lock().learn(stores, size as f64 / time.as_secs_f64());
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// How many of a hundred uploads go through the cache, on a host with these rates.
    fn cached_uploads(choice: &mut Choice, streaming: f64, cached: f64) -> usize {
        let mut upload = || {
            let stores = choice.next();
            choice.learn(stores, if stores == Stores::Cached { cached } else { streaming });
            stores
        };
        (0..100).filter(|_| upload() == Stores::Cached).count()
    }

    #[test]
    fn the_first_upload_streams() {
        assert_eq!(Choice::default().next(), Stores::Streaming);
    }

    #[test]
    fn the_faster_way_is_kept_and_the_other_is_retried_seldom() {
        assert_eq!(cached_uploads(&mut Choice::default(), 35.0, 18.0), 3);
        assert_eq!(cached_uploads(&mut Choice::default(), 35.0, 45.0), 97);
    }

    #[test]
    fn a_change_in_the_host_is_followed() {
        let mut choice = Choice::default();
        cached_uploads(&mut choice, 35.0, 45.0);
        assert!(cached_uploads(&mut choice, 35.0, 18.0) <= 3);
    }
}
