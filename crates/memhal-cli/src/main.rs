//! The `memhal` command.

mod bench;
mod conformance;
mod hooks;
mod info;
mod load;
mod output;
mod replay;
mod select;
mod size;
mod stress;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

/// Lists, checks and measures the devices that memhal can use.
#[derive(Parser)]
#[command(name = "memhal", version)]
enum Command {
    /// List every device, and why a backend is unavailable
    Info(info::Args),
    /// Check that devices keep the contract and the safe API's promises
    Conformance(conformance::Args),
    /// Time memhal beside each driver's own calls, and check the bytes
    Bench(bench::Args),
    /// Run random programs on several threads, and compare them with plain vectors
    Stress(stress::Args),
    /// Run an allocation log through the pool, to see what it needs and whether it fits a budget
    Replay(replay::Args),
    /// Load a safetensors checkpoint onto a device, and show the rate
    Load(load::Args),
    /// Be the second process of `memhal bench`
    #[cfg(all(feature = "cuda", target_os = "linux"))]
    #[command(hide = true)]
    BenchPeer { device: String },
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Info(args) => info::run(&args),
        Command::Conformance(args) => conformance::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Stress(args) => stress::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Load(args) => load::run(&args),
        #[cfg(all(feature = "cuda", target_os = "linux"))]
        Command::BenchPeer { device } => bench::cuda_sharing::serve(&device),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
