//! What else the machine is doing while a row is timed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use memhal::Device;

use super::race::{Bench, Case};
use super::{MIB, report};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Condition {
    Idle,
    /// A thread spins for each core.
    Busy,
    /// There are 2 ms between copies, in which threads fall asleep.
    Paced,
}

impl Condition {
    pub(super) const ALL: [Self; 3] = [Self::Idle, Self::Busy, Self::Paced];

    /// How its rows' names start.
    pub(super) fn prefix(self) -> &'static str {
        match self {
            Self::Idle => "",
            Self::Busy => "busy-",
            Self::Paced => "paced-",
        }
    }

    pub(super) fn sizes(self, bench: &Bench, name: &str, device: &Device) -> Vec<usize> {
        let mut sizes = bench.sizes(name, device);
        match self {
            Self::Idle => {}
            Self::Busy => sizes.retain(|size| [MIB, 16 * MIB, 256 * MIB].contains(size)),
            Self::Paced => sizes.retain(|size| [MIB, 2 * MIB, 16 * MIB].contains(size)),
        }
        sizes
    }

    pub(super) fn apply(self, case: Case<'_>) -> Case<'_> {
        match self {
            Self::Idle => Case { has_cpu_cost: true, ..case },
            Self::Busy => Case { budget: 4 * case.budget, ..case },
            Self::Paced => Case { has_cpu_cost: true, pause: Duration::from_millis(2), ..case },
        }
    }

    /// The condition lasts until the result is dropped.
    pub(super) fn begin(self) -> Spinners {
        let stop = Arc::new(AtomicBool::new(false));
        let spin = |_| {
            let stop = Arc::clone(&stop);
            std::thread::spawn(move || while !std::hint::black_box(stop.load(Relaxed)) {})
        };
        let count = if self == Self::Busy { report::cores() } else { 0 };
        Spinners { threads: (0..count).map(spin).collect(), stop }
    }
}

pub(super) struct Spinners {
    threads: Vec<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
}

impl Drop for Spinners {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
