//! Knowing when this thread is inside a host function.
//!
//! A stream is held until its host function returns, so a wait there can be a wait for itself. CUDA
//! and ACL also forbid every driver call there.

use std::cell::Cell;

use hal::{Error, Result};

use super::run_user_code;
use super::sync::thread_cell;

thread_cell! {
    static IS_INSIDE: bool = false;
}

/// Runs `function`, and returns its panic's message, if it panicked.
pub(crate) fn run(function: impl FnOnce()) -> Option<String> {
    let was_inside = IS_INSIDE.with(|cell| cell.replace(true));
    let panic = run_user_code(function);
    IS_INSIDE.with(|cell| cell.set(was_inside));
    panic
}

/// Fails inside a host function.
#[inline]
pub(crate) fn check() -> Result<()> {
    if IS_INSIDE.with(Cell::get) { Err(refusal()) } else { Ok(()) }
}

#[cold]
fn refusal() -> Error {
    Error::invalid(
        "a function queued with Launch::call holds up its stream, so it can neither wait for work nor use a device; do this outside the function",
    )
}
