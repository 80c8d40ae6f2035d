//! `memhal replay`: what an allocation log would cost in the pool.

mod cell;
mod dry_run;
mod rows;
mod trace;

use std::path::PathBuf;

use anyhow::{Context, Error, Result, ensure};
use memhal::{Device, DeviceClass, ErrorKind, Kind, Mem};
use serde::Serialize;

use self::trace::Counts;
pub(crate) use self::trace::{Step, Trace};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A log in RMM's CSV format, from RMM or from MEMHAL_ALLOC_LOG; - is standard input
    file: PathBuf,
    /// Allocate on this device, such as cuda:0; host takes no memory [default: the best one]
    #[arg(long)]
    device: Option<String>,
    /// Pool as on a device with no virtual memory, such as OpenCL's. It needs no device
    #[arg(long, conflicts_with = "device")]
    slabs: bool,
    /// Fail unless the log fits in this much device memory, such as 12GiB
    #[arg(long, value_name = "SIZE", value_parser = crate::size::parse)]
    budget: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The fields are the keys of the JSON.
#[derive(Serialize)]
struct Report {
    device: String,
    /// If not, the rest is as it stood at the row that was refused.
    fits: bool,
    budget_bytes: Option<usize>,
    peak_live_bytes: usize,
    peak_reserved_bytes: usize,
    live_bytes_at_end: usize,
    #[serde(flatten)]
    rows: Counts,
    driver_allocations: u64,
    driver_frees: u64,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let name = args.file.display();
    spare_earlier_log()?;
    let mut trace = Trace::open(&args.file).with_context(|| format!("cannot read {name}"))?;
    let wanted = if args.slabs { Some("host") } else { args.device.as_deref() };
    let mut device = wanted.map_or_else(Device::best, Device::open)?;
    if device.info().class == DeviceClass::Host {
        device = dry_run::open(device.info(), !args.slabs)?;
    }
    device.set_budget(args.budget)?;

    let mut live = Vec::new();
    let refusal = play(&mut trace, &device, &mut live).with_context(|| format!("in {name}"))?;
    let stats = device.stats(Kind::Device)?;
    let report = Report {
        device: device.to_string(),
        fits: refusal.is_none(),
        budget_bytes: stats.budget_bytes,
        peak_live_bytes: stats.peak_live_bytes,
        peak_reserved_bytes: stats.peak_reserved_bytes,
        live_bytes_at_end: stats.live_bytes,
        rows: trace.counts,
        driver_allocations: stats.driver_allocations,
        driver_frees: stats.driver_frees,
    };
    if args.json { output::json(&report) } else { print(&report) }?;
    let verdict = format!("{name} does not fit: line {}", trace.line());
    refusal.map_or(Ok(()), |refusal| Err(Error::new(refusal).context(verdict)))
}

/// Fails if opening a device would overwrite a log. Left set from the recorded run, the variable
/// names the very input, by whatever path or pipe that comes.
pub(crate) fn spare_earlier_log() -> Result<()> {
    let log = PathBuf::from(std::env::var_os("MEMHAL_ALLOC_LOG").unwrap_or_default());
    let has_rows = log.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
    ensure!(!has_rows, "MEMHAL_ALLOC_LOG would overwrite {}; unset it", log.display());
    Ok(())
}

/// Takes the steps up to the first that finds no room, and gives the error of that one.
fn play(
    trace: &mut Trace,
    device: &Device,
    live: &mut Vec<Option<Mem<u8>>>,
) -> Result<Option<memhal::Error>> {
    while let Some(step) = trace.next_step()? {
        match step {
            Step::Free { slot } => live[slot] = None,
            Step::Allocate { slot, size } => {
                // SAFETY: the memory is never read.
                match unsafe { device.alloc_uninit(size, Kind::Device) } {
                    Ok(mem) if slot == live.len() => live.push(Some(mem)),
                    Ok(mem) => live[slot] = Some(mem),
                    Err(error)
                        if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::TooLarge) =>
                    {
                        return Ok(Some(error));
                    }
                    Err(error) => return Err(error).context(format!("line {}", trace.line())),
                }
            }
        }
    }
    Ok(None)
}

fn print(report: &Report) -> Result<()> {
    let Counts { allocations, frees, failed_allocations, unknown_frees } = report.rows;
    let bytes = |bytes| format!("{bytes} bytes ({})", output::size(bytes));
    let mut reserved = bytes(report.peak_reserved_bytes);
    if report.peak_live_bytes > 0 {
        let ratio = report.peak_reserved_bytes as f64 / report.peak_live_bytes as f64;
        reserved += &format!(", {ratio:.3} times live");
    }
    let calls = format!("{} allocations, {} frees", report.driver_allocations, report.driver_frees);
    let skipped = format!(
        "{failed_allocations} failed allocations, {unknown_frees} frees of unknown pointers"
    );
    let lines = [
        ("device", report.device.clone()),
        ("replayed", format!("{allocations} allocations, {frees} frees")),
        ("skipped", skipped),
        ("peak live", bytes(report.peak_live_bytes)),
        ("peak reserved", reserved),
        ("budget", report.budget_bytes.map_or("none".into(), bytes)),
        ("live at the end", bytes(report.live_bytes_at_end)),
        ("driver calls", calls),
    ];
    lines.iter().try_for_each(|(name, value)| output::line(format_args!("{name:<17}{value}")))
}
