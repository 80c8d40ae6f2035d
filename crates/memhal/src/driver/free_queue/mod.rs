//! One device's deferred frees, so that `Drop` never waits.
//!
//! An entry is *waiting* for its work, *ready*, or *in progress* on some thread, and moves through
//! those states in that order under the queue's lock. The invariant: an entry becomes ready only on
//! proof that its work has ended, and exactly one thread drops it, with no lock held. An entry whose
//! work can never be proved over is leaked.
//!
//! A free that would stall the device's other users is *put off* before it becomes ready: until the device
//! is quiet, too much has been put off, or a thread waits for it.
//!
//! Two workers take ready entries: one for the driver's objects, and one for the application's
//! owners, whose destructors may block for good. The workers wait for nobody. A thread that
//! [drains](FreeQueue::drain) or is [throttled](FreeQueue::throttle) waits for them, unless it is
//! itself dropping an entry.

mod activity;
#[cfg(all(test, loom))]
mod models;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hal::Result;

pub(crate) use self::activity::{Activity, Running};
use crate::sys::sync::{Condvar, Mutex, MutexGuard, Wakeup, thread_cell};
use crate::sys::{self, AtExit, Position, Role, Step, WaitList, Worker, fork, host_function, rank};

/// With more bytes than this ready to be freed, whoever asks for more waits for the worker.
const MOST_READY_BYTES: usize = 128 << 20;
/// The most that is put off, unless a sixteenth of the host's memory is less.
const MOST_PUT_OFF_BYTES: usize = 4 << 30;
/// What an entry counts as at the least, so that at most 512 small ones are ready.
const SMALLEST_WEIGHT: usize = MOST_READY_BYTES / 512;
/// How long a thread that did not ask to wait does so for one free, or for the owners.
const FREE_PATIENCE: Duration = Duration::from_secs(1);
const OWNER_PATIENCE: Duration = Duration::from_millis(50);
/// How long a worker frees before it looks at the waiting entries again.
const BATCH: Duration = if cfg!(loom) { Duration::MAX } else { Duration::from_millis(1) };

const PAUSES: (Duration, Duration) = (Duration::from_micros(200), Duration::from_millis(20));
static ROLES: [Role; 2] = [
    Role { thread_name: "memhal-free", pauses: PAUSES, at_exit: AtExit::Finish },
    Role { thread_name: "memhal-drop", pauses: PAUSES, at_exit: AtExit::Finish },
];

/// Numbers the entries of all queues, since dropping one can add another to any device's.
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);

thread_cell! {
    /// The root of the entry that this thread is dropping.
    static CURRENT_ROOT: Option<u64> = None;
}

/// Work that must end before something is freed.
pub(crate) trait Pending: Send + Sync {
    /// What is known of it. This asks no driver.
    fn readiness(&self) -> Readiness;

    /// Asks the drivers, without blocking.
    fn poll(&self);

    /// Blocks until it has ended. Fails if that cannot be waited for, now or ever.
    fn wait(&self) -> Result<()>;

    /// Returns true if a thread that drains another queue is waiting for this free. It takes no lock.
    fn is_free_awaited(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    Ready,
    /// It is not ready before this position has been reached.
    WaitingFor(Position),
    /// Its end can never be proved.
    Never,
}

/// When to drop something whose work has ended.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum When {
    Soon,
    /// Dropping it would stall whoever uses the device.
    WhenQuiet,
}

/// What a drain does about the application's owners.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owners {
    /// It sees them dropped, as the caller asked.
    Drop,
    /// It gives their worker a moment. The caller expects no destructor to run now, and may hold a
    /// lock that one takes, such as Python's.
    WaitBriefly,
}

/// Whose code runs when an entry is dropped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Driver,
    Owner,
}

/// Entries are freed in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Id {
    /// The number of the entry whose drop led to this one, or else its own.
    root: u64,
    number: u64,
}

struct Entry {
    id: Id,
    payload: Box<dyn Send>,
    bytes: usize,
    after: Option<Arc<dyn Pending>>,
    when: When,
}

impl Entry {
    fn weight(&self) -> usize {
        self.bytes.max(SMALLEST_WEIGHT)
    }
}

/// The entries of one class that no longer wait for work.
#[derive(Default)]
struct Backlog {
    ready: BTreeMap<Id, Entry>,
    /// The weight of the ready entries.
    weight: usize,
    in_progress: BTreeSet<Id>,
    /// A throttled thread has given up on the worker, which has finished nothing since.
    is_stalled: bool,
}

impl Backlog {
    fn add(&mut self, entry: Entry) {
        self.weight = self.weight.saturating_add(entry.weight());
        self.ready.insert(entry.id, entry);
    }

    fn has_any_before(&self, cutoff: u64) -> bool {
        let mut firsts = self.ready.keys().next().into_iter().chain(self.in_progress.first());
        firsts.any(|id| id.root < cutoff)
    }
}

#[derive(Default)]
struct State {
    waiting: WaitList<Entry>,
    put_off: Vec<Entry>,
    put_off_weight: usize,
    backlogs: [Backlog; 2],
}

impl State {
    fn stop_putting_off(&mut self) {
        self.put_off_weight = 0;
        self.put_off.drain(..).for_each(|entry| self.backlogs[Class::Driver as usize].add(entry));
    }
}

type Guard<'a> = MutexGuard<'a, State, { rank::LEAF }>;

pub(crate) struct FreeQueue {
    device: String,
    state: Mutex<State, { rank::LEAF }>,
    /// Notified after each entry has been dropped.
    freed: Condvar,
    workers: [Worker; 2],
    activity: Activity,
    most_put_off: usize,
}

impl FreeQueue {
    pub(crate) fn new(device: &str) -> Arc<Self> {
        Arc::new(Self {
            device: device.to_owned(),
            state: Mutex::default(),
            freed: Condvar::default(),
            workers: ROLES.each_ref().map(Worker::new),
            activity: Activity::default(),
            most_put_off: hal_pages::total_memory()
                .map_or(MOST_PUT_OFF_BYTES, |total| MOST_PUT_OFF_BYTES.min(total / 16)),
        })
    }

    #[inline]
    pub(crate) fn activity(&self) -> &Activity {
        &self.activity
    }

    /// Drops `payload`, which holds `bytes` of memory, once the work of `after` has ended.
    pub(crate) fn push(
        self: &Arc<Self>,
        payload: Box<dyn Send>,
        bytes: usize,
        after: Option<Arc<dyn Pending>>,
        when: When,
    ) {
        self.enqueue(Class::Driver, Entry { id: next_id(), payload, bytes, after, when });
    }

    pub(super) fn push_owner(self: &Arc<Self>, payload: Box<dyn Send>) {
        let entry = Entry { id: next_id(), payload, bytes: 0, after: None, when: When::Soon };
        self.enqueue(Class::Owner, entry);
    }

    /// Returns true if a thread is there to free the driver's objects.
    pub(crate) fn ensure_worker(self: &Arc<Self>) -> bool {
        self.wake(Class::Driver)
    }

    /// Waits while the workers are far behind, which bounds the memory that is on its way back.
    ///
    /// It is for whoever is about to take something that will later be pushed here, since the drop
    /// itself must not wait. A worker that makes no progress is waited for only once.
    pub(crate) fn throttle(&self) {
        if fork::is_child() || is_dropping_an_entry() || host_function::check().is_err() {
            return;
        }
        let mut state = self.state.lock();
        for (class, patience) in [(Class::Driver, FREE_PATIENCE), (Class::Owner, OWNER_PATIENCE)] {
            let is_behind = |it: &Backlog| it.weight > MOST_READY_BYTES && !it.is_stalled;
            while is_behind(&state.backlogs[class as usize]) {
                let wakeup;
                (state, wakeup) = self.freed.wait_timeout(&self.state, state, patience);
                state.backlogs[class as usize].is_stalled |= wakeup == Wakeup::TimedOut;
            }
        }
    }

    /// Frees all that has been pushed so far, after waiting for its work. That covers what those frees
    /// push in turn, but not what other threads drop meanwhile.
    pub(crate) fn drain(&self, owners: Owners) {
        let cutoff = NEXT_NUMBER.load(Ordering::Relaxed);
        let mut cannot_wait_for = BTreeSet::new();
        let mut owners_deadline = None;
        loop {
            self.poll_waiting();
            while self.free_next(Class::Driver, cutoff) {}
            if owners == Owners::Drop && self.free_next(Class::Owner, cutoff) {
                continue;
            }
            let mut state = self.state.lock();
            state.stop_putting_off();
            let is_due = |it: &&Entry| it.id.root < cutoff && !cannot_wait_for.contains(&it.id);
            let waiting = state.waiting.items().find(is_due);
            let [driver, owner] = &state.backlogs;
            let has_ready =
                |it: &Backlog| it.ready.keys().next().is_some_and(|id| id.root < cutoff);
            if let Some((id, Some(after))) = waiting.map(|entry| (entry.id, entry.after.clone())) {
                drop(state);
                if after.wait().is_err() {
                    cannot_wait_for.insert(id);
                }
            } else if has_ready(driver) || (owners == Owners::Drop && has_ready(owner)) {
                continue;
            } else if is_dropping_an_entry() {
                // The entry in progress may be this thread's own.
                return;
            } else if driver.has_any_before(cutoff) {
                drop(self.freed.wait(state));
            } else if !owner.has_any_before(cutoff) {
                return;
            } else if owners == Owners::Drop {
                drop(self.freed.wait(state));
            } else {
                let deadline =
                    *owners_deadline.get_or_insert_with(|| Instant::now() + OWNER_PATIENCE);
                let Some(left) = deadline.checked_duration_since(Instant::now()) else { return };
                drop(self.freed.wait_timeout(&self.state, state, left));
            }
        }
    }

    fn enqueue(self: &Arc<Self>, class: Class, entry: Entry) {
        if fork::is_child() {
            return std::mem::forget(entry);
        }
        let readiness = entry.after.as_ref().map_or(Readiness::Ready, |after| after.readiness());
        self.file(self.state.lock(), class, entry, readiness);
        // Without a thread, the entry waits for the next push or drain.
        self.wake(class);
    }

    fn file(&self, mut state: Guard<'_>, class: Class, entry: Entry, readiness: Readiness) {
        match readiness {
            Readiness::Ready if entry.when == When::WhenQuiet => {
                if state.put_off.is_empty() {
                    // The quiet time counts from now.
                    self.activity.note_use();
                }
                state.put_off_weight = state.put_off_weight.saturating_add(entry.weight());
                state.put_off.push(entry);
                if state.put_off_weight > self.most_put_off {
                    state.stop_putting_off();
                }
            }
            Readiness::Ready => state.backlogs[class as usize].add(entry),
            Readiness::WaitingFor(position) => {
                state.waiting.insert((position, entry.id.number), entry);
            }
            Readiness::Never => {
                drop(state);
                let bytes = entry.bytes;
                sys::leak(entry);
                sys::run_user_code(|| {
                    tracing::warn!(
                        device = self.device,
                        bytes,
                        "leaking what a lost device may still use"
                    );
                });
            }
        }
    }

    fn wake(self: &Arc<Self>, class: Class) -> bool {
        let queue = Arc::clone(self);
        self.workers[class as usize].wake(move || queue.step(class))
    }

    fn step(&self, class: Class) -> Step {
        if class == Class::Driver {
            self.poll_waiting();
            self.poll_put_off();
        }
        let start = Instant::now();
        while self.free_next(class, u64::MAX) {
            if start.elapsed() > BATCH || sys::exit::is_exiting() {
                return Step::Continue;
            }
        }
        let state = self.state.lock();
        if !state.backlogs[class as usize].ready.is_empty() {
            Step::Continue
        } else if class == Class::Driver && !(state.waiting.is_empty() && state.put_off.is_empty())
        {
            Step::Poll
        } else {
            Step::Idle
        }
    }

    fn poll_put_off(&self) {
        let state = self.state.lock();
        if state.put_off.is_empty() {
            return;
        }
        let is_awaited =
            state.put_off.iter().flat_map(|it| &it.after).any(|it| it.is_free_awaited());
        drop(state);
        if is_awaited || sys::exit::has_begun() || self.activity.is_quiet() {
            self.state.lock().stop_putting_off();
        }
    }

    /// Makes ready the entries whose work has ended.
    fn poll_waiting(&self) {
        let mut queue = 0;
        loop {
            let state = self.state.lock();
            let Some((key, entry)) = state.waiting.first_from(queue) else { return };
            let after = entry.after.clone();
            drop(state);
            let readiness = after.as_ref().map_or(Readiness::Ready, |after| {
                after.poll();
                after.readiness()
            });
            drop(after);
            queue = key.0.queue;
            if readiness == Readiness::WaitingFor(key.0) {
                queue += 1;
            } else {
                let mut state = self.state.lock();
                if let Some(entry) = state.waiting.remove(key) {
                    self.file(state, Class::Driver, entry, readiness);
                }
            }
        }
    }

    /// Drops the first ready entry whose root is before `cutoff`. Returns false if there is none.
    fn free_next(&self, class: Class, cutoff: u64) -> bool {
        let mut state = self.state.lock();
        let backlog = &mut state.backlogs[class as usize];
        let Some(first) = backlog.ready.first_entry().filter(|it| it.key().root < cutoff) else {
            return false;
        };
        let (id, entry) = first.remove_entry();
        backlog.weight = backlog.weight.saturating_sub(entry.weight());
        backlog.in_progress.insert(id);
        drop(state);

        let outer_root = CURRENT_ROOT.with(|root| root.replace(Some(id.root)));
        let Entry { payload, after, .. } = entry;
        sys::run_user_code(|| drop((payload, after)));
        CURRENT_ROOT.with(|root| root.set(outer_root));

        let mut state = self.state.lock();
        let backlog = &mut state.backlogs[class as usize];
        backlog.in_progress.remove(&id);
        backlog.is_stalled = false;
        self.freed.notify_all();
        true
    }
}

fn next_id() -> Id {
    let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
    Id { root: CURRENT_ROOT.with(Cell::get).unwrap_or(number), number }
}

fn is_dropping_an_entry() -> bool {
    CURRENT_ROOT.with(Cell::get).is_some()
}
