//! How long a job would have taken its caller alone, going by the units that the caller did itself.

use std::time::Duration;

use smallvec::SmallVec;

/// About how long a thread keeps a core that others want.
const TIME_SLICE: Duration = Duration::from_millis(3);
const SAMPLES: usize = 7;

#[derive(Default)]
pub(super) struct Pace {
    first_units: SmallVec<[Duration; SAMPLES]>,
    units: u32,
    time: Duration,
}

impl Pace {
    pub(super) fn add_unit(&mut self, time: Duration) {
        if self.first_units.len() < SAMPLES {
            self.first_units.push(time);
        }
        self.units = self.units.saturating_add(1);
        self.time += time;
    }

    pub(super) fn units(&self) -> u32 {
        self.units
    }

    /// The time for so many units, or `None` if the caller has done none.
    ///
    /// A short job would have kept its core, so a slow unit is put down to a helper that took the core.
    /// A long job would have lost it now and then anyway, so every unit counts.
    pub(super) fn time_for(&mut self, units: u32) -> Option<Duration> {
        self.first_units.sort_unstable();
        let median = self.first_units[self.first_units.len().checked_sub(1)? / 2];
        let is_short = median.saturating_mul(units) < TIME_SLICE;
        let unit = if is_short { median } else { self.time / self.units };
        Some(unit.saturating_mul(units))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_unit_that_lost_its_core_counts_only_in_a_long_job() {
        let mut pace = Pace::default();
        assert_eq!(pace.time_for(32), None);
        [4, 2992, 4].into_iter().for_each(|time| pace.add_unit(Duration::from_micros(time)));
        assert_eq!(pace.time_for(32), Some(Duration::from_micros(128)));
        assert_eq!(pace.time_for(2000), Some(Duration::from_secs(2)));
    }
}
