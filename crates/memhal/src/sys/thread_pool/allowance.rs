//! How many helpers a job may have, going by what they have lately gained.
//!
//! On a busy machine a helper may get no core, take the caller's, or lose its own in the middle of a unit of
//! work that the caller must then wait for. So each job's time is weighed against the caller's own pace.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// The helpers of a trial, after none have been allowed for a while.
const ON_TRIAL: usize = 2;
/// The time between trials: at least this, and long enough that failed ones cost a few percent.
const SHORTEST_BREAK: Duration = Duration::from_millis(20);
const BREAK_PER_LOSS: u32 = 30;
/// A job may lose this much to the driver's calls and to waking threads, on an idle machine too.
const USUAL_DELAY: Duration = Duration::from_micros(80);

/// How one job went.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outcome {
    pub(super) helpers: usize,
    /// Whether any of them came in time to do a unit.
    pub(super) was_helped: bool,
    pub(super) took: Duration,
    /// What it would have taken without them.
    pub(super) alone: Duration,
}

/// The helpers allowed to jobs of about one size. Races between callers only lose an update.
pub(super) struct Allowance {
    helpers: AtomicUsize,
    /// While none are allowed, the time of the next trial in microseconds.
    next_trial: AtomicU64,
}

impl Allowance {
    pub(super) const fn new() -> Self {
        Self { helpers: AtomicUsize::new(usize::MAX), next_trial: AtomicU64::new(0) }
    }

    /// `now` is on the same clock in every call.
    pub(super) fn helpers(&self, now: impl FnOnce() -> Duration) -> usize {
        match self.helpers.load(Relaxed) {
            0 if now().as_micros() as u64 >= self.next_trial.load(Relaxed) => ON_TRIAL,
            helpers => helpers,
        }
    }

    /// A gain adds helpers and a loss halves them. A usual delay changes nothing, but fails a trial.
    pub(super) fn learn(&self, outcome: Outcome, now: Duration) {
        let Outcome { helpers, was_helped, took, alone } = outcome;
        if was_helped && took < alone {
            self.helpers.fetch_max(helpers + 2, Relaxed);
            return;
        }
        let was_trial = self.helpers.load(Relaxed) == 0;
        let loss = took.saturating_sub(alone);
        if was_helped && loss < USUAL_DELAY && !was_trial {
            return;
        }
        self.helpers.store(if was_trial { 0 } else { helpers / 2 }, Relaxed);
        let pause = SHORTEST_BREAK.max(loss.saturating_mul(BREAK_PER_LOSS));
        self.next_trial.store(now.saturating_add(pause).as_micros() as u64, Relaxed);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// Runs a job at `now` that would take 10 ms alone, and returns the helpers that it had.
    fn run(allowance: &Allowance, now: Duration, took: Duration) -> usize {
        let helpers = allowance.helpers(|| now).min(11);
        if helpers > 0 {
            allowance.learn(Outcome { helpers, was_helped: true, took, alone: 10 * MS }, now);
        }
        helpers
    }

    #[test]
    fn helpers_that_gain_nothing_are_halved_down_to_none() {
        let allowance = Allowance::new();
        assert_eq!([(); 5].map(|()| run(&allowance, MS, 11 * MS)), [11, 5, 2, 1, 0]);
    }

    #[test]
    fn a_usual_delay_keeps_helpers_that_came_and_brings_back_none() {
        let (allowance, took) = (Allowance::new(), 10 * MS + USUAL_DELAY / 2);
        assert_eq!([(); 3].map(|()| run(&allowance, MS, took)), [11; 3]);
        allowance.learn(Outcome { helpers: 1, was_helped: false, took, alone: 10 * MS }, MS);
        assert_eq!([(); 2].map(|()| run(&allowance, 21 * MS, took)), [ON_TRIAL, 0]);
    }

    #[test]
    fn a_costly_trial_is_repeated_seldom_and_a_good_one_brings_the_helpers_back() {
        let allowance = Allowance::new();
        while run(&allowance, Duration::ZERO, 14 * MS) > 0 {}
        assert_eq!(run(&allowance, 119 * MS, 14 * MS), 0);
        assert_eq!(run(&allowance, 120 * MS, 14 * MS), ON_TRIAL);
        assert_eq!(run(&allowance, 239 * MS, 14 * MS), 0);
        assert_eq!([(); 6].map(|()| run(&allowance, 240 * MS, 5 * MS)), [2, 4, 6, 8, 10, 11]);
    }
}
