//! An entry is dropped once, after its work, and before a drain returns.

use std::sync::Arc;

use hal::Result;

use super::{FreeQueue, Owners, Pending, Readiness, When};
use crate::sys::Position;
use crate::sys::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use crate::sys::sync::{model, thread};

/// Work that ends when somebody waits for it, or at the second poll.
#[derive(Default)]
struct Work {
    was_polled: AtomicBool,
    has_ended: AtomicBool,
}

impl Pending for Work {
    fn readiness(&self) -> Readiness {
        match self.has_ended.load(Ordering::Acquire) {
            true => Readiness::Ready,
            false => Readiness::WaitingFor(Position { queue: 1, sequence: 1 }),
        }
    }

    fn poll(&self) {
        if self.was_polled.swap(true, Ordering::Relaxed) {
            self.has_ended.store(true, Ordering::Release);
        }
    }

    fn wait(&self) -> Result<()> {
        self.has_ended.store(true, Ordering::Release);
        Ok(())
    }
}

/// Counts its drop, if its work has ended by then.
struct Payload(Arc<Work>, Arc<AtomicUsize>);

impl Drop for Payload {
    fn drop(&mut self) {
        self.1.fetch_add(self.0.has_ended.load(Ordering::Acquire).into(), Ordering::Relaxed);
    }
}

fn push(queue: &Arc<FreeQueue>) -> Arc<AtomicUsize> {
    let (work, drops) = (Arc::<Work>::default(), Arc::<AtomicUsize>::default());
    queue.push(Box::new(Payload(Arc::clone(&work), Arc::clone(&drops))), 1, Some(work), When::Soon);
    drops
}

#[test]
fn a_drain_races_the_worker() {
    model(3, || {
        let queue = FreeQueue::new("model");
        let drops = push(&queue);
        queue.drain(Owners::Drop);
        assert_eq!(drops.load(Ordering::Relaxed), 1);
    });
}

#[test]
fn without_a_drain_the_worker_misses_no_push() {
    model(3, || {
        let queue = FreeQueue::new("model");
        for drops in [push(&queue), push(&queue)] {
            while drops.load(Ordering::Relaxed) == 0 {
                thread::yield_now();
            }
        }
    });
}
