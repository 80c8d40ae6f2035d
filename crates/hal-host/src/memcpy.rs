//! A queue whose jobs run on a worker thread of its own.
//!
//! Callers append jobs under the queue's lock, and number them. The worker takes them in order, runs
//! each with no lock held, and then advances the [`Progress`]. So the first `n` jobs have ended exactly
//! when the progress has reached `n`, which is all that an event or `synchronize` waits for. The worker
//! waits only for new jobs, and for events that were recorded before the job that names them.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Instant;

use hal::{
    Buffer, BufferFlags, Error, ErrorKind, Event, Location, Memcpy, Piece, Place, Result, Rows,
    Timing,
};

use crate::buffer::HostBuffer;
use crate::event::{HostEvent, Progress, lock};
use crate::heap::out_of_memory;
use crate::job::Job;

/// The CPU address of `place`, if it has one that needs no mapping or cache maintenance.
pub(crate) fn cpu_address(place: Place<'_>) -> Option<NonNull<u8>> {
    match place {
        Place::Host(address) => Some(address),
        Place::Buffer(buffer, _) if buffer.flags().contains(BufferFlags::BRACKETED) => None,
        Place::Buffer(buffer, offset) => {
            NonNull::new(buffer.host_address()?.as_ptr().wrapping_add(offset))
        }
    }
}

fn require_address(place: Place<'_>) -> Result<NonNull<u8>> {
    cpu_address(place)
        .ok_or_else(|| Error::unsupported("the host's queues cannot reach this buffer"))
}

fn try_to_vec<T: Copy>(items: &[T]) -> Result<Vec<T>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(items.len()).map_err(|_| out_of_memory(size_of_val(items)))?;
    copy.extend_from_slice(items);
    Ok(copy)
}

/// Its worker starts with the first job, and ends once the queue is dropped and drained.
#[derive(Default)]
pub(crate) struct Queue {
    jobs: Arc<JobQueue>,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct JobQueue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    pending: VecDeque<Job>,
    submitted: u64,
    is_worker_asleep: bool,
    is_closed: bool,
}

impl JobQueue {
    /// Waits for the next job. Returns `None` once the queue is closed and empty.
    fn next(&self) -> Option<Job> {
        let mut state = lock(&self.state);
        while state.pending.is_empty() && !state.is_closed {
            state.is_worker_asleep = true;
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state.pending.pop_front()
    }
}

impl Queue {
    /// # Safety
    ///
    /// The terms of use of [`Memcpy`] hold for any memory that `job` names.
    unsafe fn submit(&self, job: Job) -> Result<()> {
        let mut state = lock(&self.jobs.state);
        state.pending.try_reserve(1).map_err(|_| out_of_memory(size_of::<Job>()))?;
        if state.submitted == 0 {
            self.spawn_worker()?;
        }
        state.pending.push_back(job);
        state.submitted += 1;
        let wake = std::mem::take(&mut state.is_worker_asleep);
        drop(state);
        if wake {
            self.jobs.changed.notify_one();
        }
        Ok(())
    }

    fn spawn_worker(&self) -> Result<()> {
        let (jobs, progress) = (Arc::clone(&self.jobs), Arc::clone(&self.progress));
        let work = move || {
            while let Some(job) = jobs.next() {
                // SAFETY: whoever submitted it keeps the terms until the progress passes it.
                unsafe { job.run() };
                progress.advance();
            }
        };
        match std::thread::Builder::new().name("memhal-host".into()).spawn(work) {
            Ok(_) => Ok(()),
            Err(cause) => Err(Error::new(
                ErrorKind::OutOfMemory,
                format!("cannot start the thread of a host stream: {cause}"),
            )),
        }
    }

    fn submitted(&self) -> u64 {
        lock(&self.jobs.state).submitted
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        lock(&self.jobs.state).is_closed = true;
        self.jobs.changed.notify_one();
    }
}

// SAFETY: one thread runs the jobs in order, and each touches only the bytes that it names.
unsafe impl Memcpy for Queue {
    unsafe fn copy(&self, dst: Place<'_>, src: Place<'_>, size: usize) -> Result<()> {
        // SAFETY: the caller keeps the terms of use.
        unsafe {
            self.submit(Job::Copy { dst: require_address(dst)?, src: require_address(src)?, size })
        }
    }

    unsafe fn fill(&self, dst: &dyn Buffer, range: Range<usize>, pattern: &[u8]) -> Result<()> {
        let dst = require_address(Place::Buffer(dst, range.start))?;
        // SAFETY: the caller keeps the terms of use.
        unsafe { self.submit(Job::Fill { dst, size: range.len(), pattern: try_to_vec(pattern)? }) }
    }

    fn record(&self, timing: Timing) -> Result<Box<dyn Event>> {
        let reached_at = (timing == Timing::Timed).then(|| Arc::new(OnceLock::new()));
        if let Some(time) = reached_at.clone() {
            self.call(Box::new(move || _ = time.set(Instant::now())))?;
        }
        let progress = Arc::clone(&self.progress);
        Ok(Box::new(HostEvent { progress, count: self.submitted(), reached_at }))
    }

    fn wait(&self, event: &dyn Event) -> Result<()> {
        let event: &HostEvent = event
            .downcast_ref()
            .ok_or_else(|| Error::unsupported("the host's queues wait only for its own events"))?;
        if event.progress.has_reached(event.count) {
            return Ok(());
        }
        // SAFETY: a wait names no memory.
        unsafe { self.submit(Job::Wait(event.clone())) }
    }

    fn synchronize(&self) -> Result<()> {
        self.progress.wait_for(self.submitted());
        Ok(())
    }

    unsafe fn copy_rows(&self, dst: Place<'_>, src: Place<'_>, rows: Rows) -> Result<()> {
        // SAFETY: the caller keeps the terms of use.
        unsafe {
            self.submit(Job::Rows { dst: require_address(dst)?, src: require_address(src)?, rows })
        }
    }

    unsafe fn copy_pieces(&self, dst: Place<'_>, src: Place<'_>, pieces: &[Piece]) -> Result<()> {
        let job = Job::Pieces {
            dst: require_address(dst)?,
            src: require_address(src)?,
            pieces: try_to_vec(pieces)?,
        };
        // SAFETY: the caller keeps the terms of use.
        unsafe { self.submit(job) }
    }

    unsafe fn prefetch(&self, of: &dyn Buffer, _range: Range<usize>, _to: Location) -> Result<()> {
        if of.downcast_ref().is_some_and(HostBuffer::is_managed) {
            Ok(())
        } else {
            Err(Error::unsupported("only the host's own managed memory can be prefetched"))
        }
    }

    fn call(&self, function: Box<dyn FnOnce() + Send>) -> Result<()> {
        // SAFETY: a call names no memory.
        unsafe { self.submit(Job::Call(function)) }
    }
}
