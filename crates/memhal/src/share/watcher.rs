//! Waking a task when a socket can be read, on any runtime.
//!
//! A thread sleeps in `poll` while a waker is stored, and ends when it takes that waker. So a socket has at
//! most one such thread, however many waits are cancelled. Shutting the socket down ends it too.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::Waker;

use hal::Result;
use rustix::event::PollFlags;

use super::socket::{failure, wait_until};
use crate::sys::sync::Mutex;
use crate::sys::{self, rank};

#[derive(Default)]
pub(super) struct Watcher(Arc<Mutex<Option<Waker>, { rank::LEAF }>>);

impl Watcher {
    /// Has `waker`, and no earlier one, woken once `socket` can be read or has been closed.
    pub(super) fn register(&mut self, socket: &Arc<UnixStream>, waker: &Waker) -> Result<()> {
        let waker = waker.clone();
        let replaced = self.0.lock().replace(waker);
        if replaced.is_some() {
            return Ok(());
        }
        let (stored, socket) = (Arc::clone(&self.0), Arc::clone(socket));
        let watch = move || {
            // The task finds any error for itself.
            _ = wait_until(&socket, PollFlags::IN, None);
            drop(socket);
            let waker = stored.lock().take();
            sys::run_user_code(|| waker.into_iter().for_each(Waker::wake));
        };
        if let Err(error) = std::thread::Builder::new().name("memhal-socket".into()).spawn(watch) {
            let _waker = self.0.lock().take();
            return Err(failure(error).context("cannot start a thread"));
        }
        Ok(())
    }
}
