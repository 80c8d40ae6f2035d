//! What the core promises whatever the backend does, on a simulated card that the tests control.
#![cfg(test)]

mod asynchronous;
mod capture;
mod card;
mod costs;
mod failure;
#[cfg(target_os = "linux")]
mod files;
mod frees;
mod future;
mod never_block;
mod observing;
mod pool;
mod pressure;
#[cfg(unix)]
mod process;
mod staging;
mod threads;
mod trim;
mod user_code;

/// How long a test waits for what should happen at once.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(20);

#[track_caller]
fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "it never came true");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

fn random(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::fill(&mut bytes);
    bytes
}

/// Holds a stream up until it is dropped.
fn stall(stream: &memhal::Stream) -> impl Drop + Send + use<> {
    let (release, released) = std::sync::mpsc::channel::<()>();
    stream.launch(|launch| launch.call(move || _ = released.recv())).unwrap();
    Box::new(release)
}
