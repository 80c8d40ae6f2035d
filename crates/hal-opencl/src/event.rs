//! Events, and the log of commands through which they learn of failures.
//!
//! OpenCL gives each command a status of its own, and whether a failure reaches later commands is
//! up to the driver: rusticl runs them as if nothing had happened. So a queue logs every command,
//! and an event's result is found by reading the log in order.
//!
//! An entry of the log is pending or resolved. Entries are resolved oldest first, by any thread,
//! under the log's lock, and each gets the first unreported failure up to and including its own.
//! No thread blocks in the driver under that lock, or holds the locks of two logs.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use hal::{Error, Result};

use crate::command::{Command, Status};
use crate::context::Context;
use crate::driver::lock;

/// From this many pending entries, each new command resolves those that have ended.
const RESOLVE_FROM: usize = 64;

/// A logged command.
struct Entry {
    command: Command,
    /// Set when the entry is resolved.
    result: OnceLock<Result<()>>,
}

impl Entry {
    fn is_resolved(&self) -> bool {
        self.result.get().is_some()
    }
}

struct PendingEntry {
    entry: Arc<Entry>,
    /// The event that the command waits for. If that fails, so does this entry.
    dependency: Option<Event>,
}

#[derive(Default)]
struct LogState {
    pending: VecDeque<PendingEntry>,
    /// The first failure that `synchronize` has not reported.
    failure: Option<Error>,
    /// The driver would not give the status of a resolved command, so that command may still run.
    may_have_lost_track: bool,
}

/// The commands of one queue whose result is not known yet.
pub(crate) struct CommandLog {
    state: Mutex<LogState>,
    pub(crate) context: Arc<Context>,
}

impl CommandLog {
    pub(crate) fn new(context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), context: Arc::clone(context) })
    }

    /// Logs the queue's newest command, which counts as failed if its `dependency` fails.
    pub(crate) fn push(self: &Arc<Self>, command: Command, dependency: Option<Event>) -> Event {
        let entry = Arc::new(Entry { command, result: OnceLock::new() });
        let mut state = lock(&self.state);
        state.pending.push_back(PendingEntry { entry: Arc::clone(&entry), dependency });
        let is_long = state.pending.len() >= RESOLVE_FROM;
        drop(state);
        if is_long {
            self.resolve_through(&entry);
        }
        Event { entry, log: Arc::clone(self), timestamp: None }
    }

    /// Returns the failure that later events would report, and forgets it.
    pub(crate) fn take_failure(&self) -> Option<Error> {
        lock(&self.state).failure.take()
    }

    /// Returns true if the driver has confirmed the end of every resolved command.
    pub(crate) fn is_confirmed(&self) -> bool {
        !lock(&self.state).may_have_lost_track
    }

    /// Resolves entries up to `last` without blocking. If a running command stops it, returns that.
    fn resolve_through(&self, last: &Entry) -> Option<Arc<Entry>> {
        let _driver_lock = self.context.driver().lock_if_needed();
        loop {
            let mut state = lock(&self.state);
            if last.is_resolved() {
                return None;
            }
            let PendingEntry { entry, dependency } = state.pending.front()?;
            let (own, may_have_lost_track) = match entry.command.status() {
                Ok(Status::Running) => return Some(Arc::clone(entry)),
                // The queue runs in order, so every earlier command has ended too.
                Ok(Status::Ended(Ok(()))) => (Ok(()), false),
                Ok(Status::Ended(Err(error))) => (Err(error), state.may_have_lost_track),
                Err(error) => (Err(error), true),
            };
            let inherited = match dependency {
                None => Ok(()),
                Some(event) => match event.entry.result.get() {
                    Some(result) => result.clone(),
                    None => {
                        let event = event.clone();
                        drop(state);
                        match event.log.resolve_through(&event.entry) {
                            None => continue,
                            running => return running,
                        }
                    }
                },
            };
            let entry = state.pending.pop_front()?.entry;
            state.may_have_lost_track = may_have_lost_track;
            if state.failure.is_none() {
                state.failure = inherited.and(own).err();
            }
            entry.result.get_or_init(|| state.failure.clone().map_or(Ok(()), Err));
        }
    }
}

/// The point in a queue after a command.
#[derive(Clone)]
pub(crate) struct Event {
    entry: Arc<Entry>,
    /// For a timed event, a profiled command that ends just before it.
    pub(crate) timestamp: Option<Arc<Command>>,
    pub(crate) log: Arc<CommandLog>,
}

impl Event {
    /// Returns true if its result is already known. It calls no driver.
    pub(crate) fn is_resolved(&self) -> bool {
        self.entry.is_resolved()
    }

    /// Returns true if it is already known to report a failure. It calls no driver.
    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.entry.result.get(), Some(Err(_)))
    }

    pub(crate) fn command(&self) -> &Command {
        &self.entry.command
    }

    /// When it was reached, in nanoseconds on the device's clock.
    fn time(&self) -> Result<u64> {
        self.timestamp.as_ref().ok_or_else(|| Error::invalid("the event is not timed"))?.end_time()
    }
}

// SAFETY: an entry is resolved as a success only once the driver has said that its command has
// completed, and no unreported failure comes before it.
unsafe impl hal::Event for Event {
    fn is_complete(&self) -> Result<bool> {
        if !self.is_resolved() {
            self.log.resolve_through(&self.entry);
        }
        match self.entry.result.get() {
            Some(result) => result.clone().map(|()| true),
            None => Ok(false),
        }
    }

    fn synchronize(&self) -> Result<()> {
        let mut running = Arc::clone(&self.entry);
        // One wait is enough, unless a failure ended this command ahead of earlier ones.
        loop {
            if let Some(result) = self.entry.result.get() {
                return result.clone();
            }
            let waited = running.command.wait();
            if let Some(next) = self.log.resolve_through(&self.entry) {
                if Arc::ptr_eq(&next, &running) {
                    waited?;
                }
                running = next;
            }
        }
    }

    fn elapsed_since(&self, start: &dyn hal::Event) -> Result<Duration> {
        let start = start
            .downcast_ref::<Self>()
            .ok_or_else(|| Error::invalid("the two events are of different backends"))?;
        Ok(Duration::from_nanos(self.time()?.saturating_sub(start.time()?)))
    }
}
