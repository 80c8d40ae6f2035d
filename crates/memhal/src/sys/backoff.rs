//! Pacing a polling loop.

use std::time::{Duration, Instant};

use super::sync::{hint, thread};

/// Spins at first, and sleeps once the wait proves long.
///
/// It never yields: beside other busy threads, a yield gives away a time slice of milliseconds.
#[derive(Default)]
pub(crate) struct Backoff {
    since: Option<Instant>,
}

impl Backoff {
    const SPIN_FOR: Duration = Duration::from_micros(400);
    const SLEEP: Duration = Duration::from_micros(50);

    pub(crate) fn pause(&mut self) {
        if cfg!(loom) {
            thread::yield_now();
        } else if self.since.get_or_insert_with(Instant::now).elapsed() < Self::SPIN_FOR {
            (0..4).for_each(|_| hint::spin_loop());
        } else {
            std::thread::sleep(Self::SLEEP);
        }
    }

    /// The time since the first pause.
    pub(crate) fn waited(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(crate) fn reset(&mut self) {
        self.since = None;
    }
}
