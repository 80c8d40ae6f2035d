//! Taking timings, and summing them up.

use std::time::{Duration, Instant};

use anyhow::Result;
use cpu_time::ProcessTime;

/// The seconds of each run of one contender.
#[derive(Clone, Default)]
pub(super) struct Samples(Vec<f64>);

impl Samples {
    /// Times `runs` calls of `work` together, as one sample.
    pub(super) fn take(&mut self, runs: u32, mut work: impl FnMut() -> Result<()>) -> Result<()> {
        let start = Instant::now();
        (0..runs).try_for_each(|_| work())?;
        self.0.push(start.elapsed().as_secs_f64() / f64::from(runs));
        Ok(())
    }

    pub(super) fn push(&mut self, time: Duration) {
        self.0.push(time.as_secs_f64());
    }

    pub(super) fn median(&self) -> f64 {
        self.percentile(50)
    }

    /// With fewer than a hundred samples, the 99th is the slowest.
    pub(super) fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len() * percent / 100).copied().unwrap_or(f64::NAN)
    }
}

/// The processor time of the whole process for one run of `work`, with `pause` after each.
pub(super) fn core_seconds(pause: Duration, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    const SPAN: Duration = Duration::from_millis(100);
    /// Long enough for helper threads to fall asleep, which books their time.
    const SETTLE: Duration = Duration::from_millis(1);
    std::thread::sleep(SETTLE);
    let (start, cpu) = (Instant::now(), ProcessTime::try_now()?);
    let mut runs = 0;
    while start.elapsed() < SPAN {
        work()?;
        runs += 1;
        if !pause.is_zero() {
            std::thread::sleep(pause);
        }
    }
    std::thread::sleep(SETTLE);
    Ok(cpu.try_elapsed()?.as_secs_f64() / f64::from(runs))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_count_from_the_quickest() {
        let samples = Samples((0..200).rev().map(f64::from).collect());
        assert_eq!((samples.median(), samples.percentile(99)), (100.0, 198.0));
    }
}
