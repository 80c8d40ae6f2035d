//! How many threads may share a copy, and on which cores.
//!
//! Both are the process's, and not the caller's: a thread that is bound to one core must neither
//! leave the other threads without helpers, nor pass its binding on to the helpers that it starts.

use std::num::NonZero;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// More threads than this, the caller included, gain nothing on a PCIe 5 link.
const DEFAULT_THREADS: usize = 12;
const MOST_CORES: usize = 1024;

/// Each of these is 0 until it has been set.
static CHOSEN_THREADS: AtomicUsize = AtomicUsize::new(0);
static CORES: AtomicUsize = AtomicUsize::new(0);
static ARE_ASSUMED: AtomicBool = AtomicBool::new(false);

pub(crate) fn set_threads(threads: NonZero<usize>) {
    CHOSEN_THREADS.store(threads.get(), Relaxed);
}

pub(crate) fn assume(cores: NonZero<usize>) {
    CORES.store(cores.get().min(MOST_CORES), Relaxed);
    ARE_ASSUMED.store(true, Relaxed);
}

/// Returns true if a test has said how many idle cores there are, so that timings mean nothing.
pub(crate) fn are_assumed() -> bool {
    ARE_ASSUMED.load(Relaxed)
}

/// The most threads that may help a caller.
pub(crate) fn helper_limit() -> usize {
    let threads = NonZero::new(CHOSEN_THREADS.load(Relaxed));
    threads.map_or_else(default_threads, NonZero::get).min(cores()) - 1
}

fn default_threads() -> usize {
    static THREADS: OnceLock<usize> = OnceLock::new();
    if let Some(&threads) = THREADS.get() {
        return threads;
    }
    let parsed = std::env::var("MEMHAL_COPY_THREADS").map(|text| text.trim().parse());
    let threads = match parsed {
        Ok(Ok(threads)) => NonZero::get(threads),
        _ => DEFAULT_THREADS,
    };
    // The warning follows the store, so that a subscriber that copies does not come here again.
    if let (Ok(()), Ok(Err(error))) = (THREADS.set(threads), parsed) {
        tracing::warn!(%error, "ignoring MEMHAL_COPY_THREADS");
    }
    threads
}

/// The cores that the process may use at once, by its affinity and its cgroup's quota.
fn cores() -> usize {
    if CORES.load(Relaxed) == 0 {
        let count = || std::thread::available_parallelism().map_or(1, NonZero::get);
        let cores = affinity::with_process_affinity(count).min(MOST_CORES);
        _ = CORES.compare_exchange(0, cores, Relaxed, Relaxed);
    }
    CORES.load(Relaxed)
}

pub(crate) use affinity::remember_process_affinity;

/// Where one of memhal's threads may run.
pub(super) struct Binding {
    node: Option<u32>,
}

impl Binding {
    /// Lets this thread run wherever the process may, whatever its parent was bound to.
    pub(super) fn to_process() -> Self {
        affinity::run_near(None);
        Self { node: None }
    }

    /// Keeps this thread on `node`, if the process has a core there for each helper.
    pub(super) fn move_near(&mut self, node: Option<u32>) {
        if std::mem::replace(&mut self.node, node) != node {
            affinity::run_near(node);
        }
    }
}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod affinity {
    use std::sync::LazyLock;

    use rustix::process::Pid;
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    /// The cores on which any thread of the process may run. Linux has no mask for a whole process.
    fn process_affinity() -> Option<CpuSet> {
        let mut all = sched_getaffinity(None).ok()?;
        for task in std::fs::read_dir("/proc/self/task").ok()?.flatten() {
            let id = task.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
            if let Ok(mask) = sched_getaffinity(id) {
                (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).for_each(|cpu| all.set(cpu));
            }
        }
        Some(all)
    }

    /// Looks at the process's threads now, unless that has been done, before more of them are bound.
    pub(crate) fn remember_process_affinity() {
        known_affinity();
    }

    /// Lets this thread run on the process's cores of `node`, or else on all of the process's.
    pub(super) fn run_near(node: Option<u32>) {
        static NODES: LazyLock<Vec<hal_pages::Node>> = LazyLock::new(hal_pages::nodes);
        let Some(all) = known_affinity() else { return };
        let mut near = CpuSet::new();
        if let Some(node) = node.and_then(|id| NODES.iter().find(|node| node.id() == id)) {
            let is_ours = |cpu: &&usize| **cpu < CpuSet::MAX_CPU && all.is_set(**cpu);
            node.cpus().iter().filter(is_ours).for_each(|&cpu| near.set(cpu));
        }
        let has_room = near.count() > 0 && near.count() as usize >= super::helper_limit();
        _ = sched_setaffinity(None, if has_room { &near } else { &all });
    }

    fn known_affinity() -> Option<CpuSet> {
        static MASK: std::sync::OnceLock<Option<CpuSet>> = std::sync::OnceLock::new();
        *MASK.get_or_init(process_affinity)
    }

    /// Asks `query` on a thread with the process's affinity, and leaves the caller's alone.
    pub(super) fn with_process_affinity(query: fn() -> usize) -> usize {
        if known_affinity().is_none_or(|mask| sched_getaffinity(None) == Ok(mask)) {
            return query();
        }
        let thread = std::thread::Builder::new().spawn(move || {
            run_near(None);
            query()
        });
        thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(query)
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod affinity {
    pub(crate) fn remember_process_affinity() {}

    pub(super) fn run_near(_node: Option<u32>) {}

    pub(super) fn with_process_affinity(query: fn() -> usize) -> usize {
        query()
    }
}
