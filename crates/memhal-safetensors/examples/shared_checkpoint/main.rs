//! Keeps one copy of a checkpoint on the card, while workers start, use it and are killed.
//!
//! ```sh
//! cargo run --release -p memhal-safetensors --features memhal/cuda --example shared_checkpoint [PATH]
//! ```
//!
//! Without a path it makes a small checkpoint of its own. Without a GPU the host stands in for one.

#[cfg(target_os = "linux")]
mod processes;

fn main() -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return processes::run();
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("sharing memory between processes needs Linux")
}
