//! A job's borrow outlives its helpers, and the caller sees all that they wrote.

use std::sync::Arc;

use super::{Progress, ThreadPool, Workload};
use crate::sys::sync::atomic::{AtomicUsize, Ordering};
use crate::sys::sync::{UnsafeCell, model};

struct Unit(UnsafeCell<u8>);

// SAFETY: loom fails the model on any race.
unsafe impl Sync for Unit {}

/// Adds one to each unit, with a helper.
fn run_job(pool: &Arc<ThreadPool>, units: &[Unit]) {
    let next = AtomicUsize::new(0);
    let task = || match units.get(next.fetch_add(1, Ordering::Relaxed)) {
        Some(unit) => {
            // SAFETY: only this thread took the unit.
            unit.0.with_mut(|value| unsafe { *value += 1 });
            Progress::Worked
        }
        None => Progress::Finished,
    };
    let workload = Workload { units: units.len(), helpers: 1, bytes: None, node: None };
    pool.share(workload, 1, &task, |job| while job.work() == Progress::Worked {});
}

#[test]
fn two_jobs_in_turn_do_each_unit_once_each() {
    model(2, || {
        let (pool, units) = (Arc::default(), [Unit(UnsafeCell::new(0))]);
        for expected in [1, 2] {
            run_job(&pool, &units);
            // SAFETY: the job has ended.
            assert!(units.iter().all(|unit| unit.0.with(|value| unsafe { *value }) == expected));
        }
    });
}
