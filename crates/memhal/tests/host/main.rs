//! Host memory and images.
//!
//! The tests in `guest` need several NUMA nodes, reserved huge pages and dma-bufs, so they are
//! ignored but under `cargo xtask vm`.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests fail by panicking")]

mod card;
mod external;
mod format_names;
mod geometry;
#[cfg(target_os = "linux")]
mod guest;
mod images;
#[cfg(target_os = "linux")]
mod kernel;
#[cfg(target_os = "linux")]
mod pages;
mod placement;
#[cfg(target_os = "linux")]
mod sharing;
mod vectors;

use std::fmt::Debug;
use std::sync::mpsc::{Sender, channel};

use memhal::{Device, Error, ErrorKind, PlaneLayout, Rect, Stream};

const MIB: usize = 1 << 20;

fn host() -> Device {
    Device::open("host").unwrap()
}

fn random(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

fn rect(x: usize, y: usize, width: usize, height: usize) -> Rect {
    Rect { x, y, width, height }
}

fn plane((offset, pitch): (usize, usize)) -> PlaneLayout {
    PlaneLayout { offset, pitch }
}

/// A stream that runs nothing until the sender is dropped.
fn stalled_stream(device: &Device) -> (Stream, Sender<()>) {
    let (stream, (gate, closed)) = (device.stream().unwrap(), channel());
    stream.launch(|launch| launch.call(move || _ = closed.recv())).unwrap();
    (stream, gate)
}

/// Runs `body`, and opens `gate` once a call in it that failed to wait would have returned.
fn opening_late<R>(gate: Sender<()>, body: impl FnOnce() -> R) -> R {
    std::thread::spawn(move || {
        std::thread::sleep(std::time::Duration::from_millis(50));
        drop(gate);
    });
    body()
}

/// Checks that a call failed with `kind`, and said `words`.
#[track_caller]
fn refused<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) -> Error {
    let error: Error = result.map_err(Into::into).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}
