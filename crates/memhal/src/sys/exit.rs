//! Getting memhal's threads out of the drivers before those shut down.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::rank;
use super::sync::Mutex;

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

/// Returns true if the process is exiting, and waits for the workers to finish.
pub(crate) fn has_begun() -> bool {
    HAS_BEGUN.load(Ordering::Relaxed)
}

/// Stops the workers at exit, before the driver of `backend` shuts down. Exit handlers run newest
/// first, so call this after that driver has loaded.
pub(crate) fn watch(backend: &str) {
    static WATCHED: LazyLock<Mutex<Vec<String>, { rank::DEVICE_TABLE }>> =
        LazyLock::new(Mutex::default);
    let mut watched = WATCHED.lock();
    if watched.iter().any(|known| known == backend) {
        return;
    }
    watched.push(backend.to_owned());
    #[cfg(unix)]
    {
        extern "C" fn at_exit() {
            if !super::fork::is_child() {
                HAS_BEGUN.store(true, Ordering::Relaxed);
                super::worker::stop_all();
            }
        }
        // SAFETY: the handler takes no argument and does not unwind.
        unsafe { libc::atexit(at_exit) };
    }
}

pub(crate) use super::worker::is_exiting;
