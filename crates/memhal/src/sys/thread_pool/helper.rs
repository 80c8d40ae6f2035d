//! A helper thread's life.
//!
//! A caller must wait for a helper that loses its core in the middle of a unit of work. So a helper with
//! nothing to do leaves its job and sleeps, which holds nobody up and costs no processor time.

use std::time::{Duration, Instant};

use super::slot::JobSlot;
use super::{Progress, ThreadPool};
use crate::sys::sync::atomic::Ordering;
use crate::sys::sync::{Wakeup, hint};
use crate::sys::{Backoff, cores};

/// How long a helper spins for a unit to become ready, and how long it then sleeps.
const SPIN_WHILE_BLOCKED: Duration = Duration::from_micros(30);
const NAP: Duration = Duration::from_micros(20);
/// A helper spins for the next job only if the last one came within this time.
const BACK_TO_BACK: Duration = if cfg!(loom) { Duration::ZERO } else { Duration::from_micros(80) };

/// Why a helper left a job.
#[derive(PartialEq, Eq)]
enum Departure {
    /// The job is over, or another needs the helper more.
    NotNeeded,
    Blocked,
}

impl ThreadPool {
    pub(super) fn help(&self) {
        let mut binding = cores::Binding::to_process();
        let mut idle_since = Instant::now();
        let mut spin_for = Duration::ZERO;
        let mut was_idle = false;
        loop {
            if let Some(slot) = self.neediest_slot() {
                if std::mem::take(&mut was_idle) {
                    let is_back_to_back = idle_since.elapsed() < BACK_TO_BACK;
                    spin_for = if is_back_to_back { BACK_TO_BACK } else { Duration::ZERO };
                }
                binding.move_near(slot.node());
                if self.work_at(slot) == Departure::Blocked {
                    std::thread::sleep(NAP);
                }
                idle_since = Instant::now();
                continue;
            }
            was_idle = true;
            if idle_since.elapsed() < spin_for {
                hint::spin_loop();
            } else if self.sleep() == Wakeup::TimedOut {
                self.threads.fetch_sub(1, Ordering::Relaxed);
                return;
            } else if self.neediest_slot().is_some_and(|slot| slot.counts().vacancies() > 1) {
                self.wake_two();
            }
        }
    }

    fn work_at(&self, slot: &JobSlot) -> Departure {
        let is_needier = |other: &JobSlot| other.counts().running() + 1 < slot.counts().running();
        let mut backoff = Backoff::default();
        let departure = slot.join(|task| {
            while slot.counts().is_open() && !self.neediest_slot().is_some_and(is_needier) {
                match task() {
                    Progress::Worked => backoff.reset(),
                    Progress::Blocked if backoff.waited() > SPIN_WHILE_BLOCKED => {
                        return Departure::Blocked;
                    }
                    Progress::Blocked => backoff.pause(),
                    Progress::Finished => slot.close(),
                }
            }
            Departure::NotNeeded
        });
        departure.unwrap_or(Departure::NotNeeded)
    }
}
