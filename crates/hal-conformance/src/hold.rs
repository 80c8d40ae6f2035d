//! Stalling a stream without hanging the case.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use memhal::{Kind, Stream};

use crate::context::Context;
use crate::verdict::{Stop, Verdict, ensure};

/// Long enough for work that wrongly waits for nothing to get ahead.
const HEAD_START: Duration = Duration::from_millis(10);

/// A stalled stream. It is released on any way out of the case, and when patience runs out.
pub(crate) struct Hold {
    delay: mpsc::Sender<Duration>,
    /// Set just before the stream is released, so nothing that waited for the stream sees it unset.
    is_released: Arc<AtomicBool>,
    /// Whether it was told to release the stream in time.
    watchdog: JoinHandle<bool>,
}

impl Context {
    /// Stalls `stream`, or skips the case if there is no hook for that.
    ///
    /// A driver may wait for every stream to allocate, to free or to load code, so the case gets its
    /// memory and its streams first.
    pub(crate) fn stall(&self, stream: &Stream) -> Verdict<Hold> {
        self.warm_up()?;
        let stall = self.hook(stream, |_| Ok(()), |hooks, launch, ()| hooks.stall(launch))?;
        let ((delay, told), patience) = (mpsc::channel(), self.patience);
        let is_released = Arc::new(AtomicBool::new(false));
        let release_flag = Arc::clone(&is_released);
        let watchdog = thread::spawn(move || {
            let answer = told.recv_timeout(patience).map(thread::sleep);
            release_flag.store(true, Ordering::SeqCst);
            drop(stall);
            answer != Err(RecvTimeoutError::Timeout)
        });
        Ok(Hold { delay, is_released, watchdog })
    }

    fn warm_up(&self) -> Verdict {
        if let Err(failure @ Stop::Fail(_)) = self.require_kernel() {
            return Err(failure);
        }
        let mut mem = self.device.alloc::<u8>(64, Kind::Device)?;
        mem.copy_from(&self.device.alloc(64, Kind::Device)?)?;
        mem.to_vec()?;
        drop(mem);
        Ok(self.device.trim()?)
    }

    /// Fails unless polling alone sees `has_ended` become true.
    pub(crate) fn poll_until(
        &self,
        mut has_ended: impl FnMut() -> memhal::Result<bool>,
    ) -> Verdict {
        let start = Instant::now();
        while !has_ended()? {
            ensure!(start.elapsed() < self.patience, "polling did not see it end");
            thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }
}

impl Hold {
    /// Fails if the case could not get here while the stream was stalled.
    #[track_caller]
    pub(crate) fn release(self) -> Verdict {
        // The thread sanitizer sees the order that a message gives, and not that of a hang-up.
        _ = self.delay.send(Duration::ZERO);
        let was_in_time = self.watchdog.join().or_else(Stop::panicked)?;
        ensure!(was_in_time, "a call waited for the stalled stream, and should not have");
        Ok(())
    }

    /// Runs a `call` that must wait for the stream, and fails if it returns before the release.
    pub(crate) fn must_block<T>(self, call: impl FnOnce() -> Verdict<T>) -> Verdict<T> {
        let is_released = Arc::clone(&self.is_released);
        self.release_during(|| {
            let value = call()?;
            ensure!(
                is_released.load(Ordering::SeqCst),
                "a call did not wait for the stalled stream"
            );
            Ok(value)
        })
    }

    /// Runs a `call` that may wait for the stream, which is released a moment into it.
    pub(crate) fn release_during<T>(self, call: impl FnOnce() -> Verdict<T>) -> Verdict<T> {
        _ = self.delay.send(HEAD_START);
        let result = call();
        self.release().and(result)
    }
}

/// Fails if work that is behind a stall ends, given the time to.
#[track_caller]
pub(crate) fn stays_pending(mut has_ended: impl FnMut() -> memhal::Result<bool>) -> Verdict {
    for _ in 0..5 {
        thread::sleep(HEAD_START / 5);
        ensure!(!has_ended()?, "work ended that had to wait for the stalled stream");
    }
    Ok(())
}
