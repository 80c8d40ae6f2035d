//! Pacing a polling loop.

use std::time::{Duration, Instant};

use super::sync::{hint, thread};

/// Spins at first, then yields, and sleeps once the wait proves long.
#[derive(Default)]
pub(crate) struct Backoff {
    spins: u32,
    yielding_since: Option<Instant>,
}

impl Backoff {
    const SPINS: u32 = 16;
    const YIELD_FOR: Duration = Duration::from_millis(2);
    const SLEEP: Duration = Duration::from_micros(100);

    pub(crate) fn pause(&mut self) {
        if cfg!(loom) {
            thread::yield_now();
        } else if self.spins < Self::SPINS {
            self.spins += 1;
            (0..4).for_each(|_| hint::spin_loop());
        } else if self.yielding_since.get_or_insert_with(Instant::now).elapsed() < Self::YIELD_FOR {
            thread::yield_now();
        } else {
            std::thread::sleep(Self::SLEEP);
        }
    }

    pub(crate) fn reset(&mut self) {
        *self = Self::default();
    }
}
