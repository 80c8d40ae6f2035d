//! The server, and its workers.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use memhal::share::Frozen;
use memhal::{AllocOptions, Device, Kind, Mem, ViewMut};
use memhal_safetensors::{Checkpoint, Tensor};

/// Where each tensor lies in the shared memory.
type Index = BTreeMap<String, Range<usize>>;

pub(crate) fn run() -> Result<()> {
    let argument = std::env::args_os().nth(1).map(PathBuf::from);
    if argument.as_deref() == Some("--worker".as_ref()) {
        return work(std::io::stdin().as_fd().try_clone_to_owned()?.into());
    }
    let (device, folder) = (Device::best()?, tempfile::tempdir()?);
    let path = argument.map_or_else(|| make_checkpoint(folder.path(), &device), Ok)?;
    let (weights, index) = load(&Checkpoint::open(path)?, &device)?;
    let expected = digest(&weights, &index)?;
    let weights = Frozen::new(weights)?;
    println!("{} tensors, {} bytes, are frozen on {device}", index.len(), weights.len());

    for number in 1..=3 {
        // A pair of sockets has no name, so no other user can reach it.
        let (mut socket, theirs) = UnixStream::pair()?;
        let mut worker = Command::new(std::env::current_exe()?)
            .arg("--worker")
            .stdin(OwnedFd::from(theirs))
            .spawn()?;
        weights.send(&socket)?;
        writeln!(socket, "{}", serde_json::to_string(&index)?)?;
        let answer = read_line(&socket);
        worker.kill()?;
        worker.wait()?;
        ensure!(answer?.parse::<u64>()? == expected, "worker {number} read other weights");
        println!("worker {number} read every tensor, and was killed as it read them again");
    }
    ensure!(digest(&weights.open()?, &index)? == expected, "the weights have changed");
    Ok(())
}

/// Loads all tensors into one allocation, each on a multiple of 256 bytes.
fn load(checkpoint: &Checkpoint, device: &Device) -> Result<(Mem<u8>, Index)> {
    let (mut index, mut size) = (Index::new(), 0);
    for tensor in checkpoint.tensors() {
        index.insert(tensor.name().into(), size..size + tensor.size());
        size += tensor.size().next_multiple_of(256);
    }
    let mut rest = device.alloc(size, AllocOptions::new(Kind::Device).shareable())?;
    let mut whole = rest.split_to(0)?;
    let (mut parts, mut destinations) = (Vec::new(), Vec::<ViewMut<'_, u8>>::new());
    for tensor in checkpoint.tensors() {
        parts.push(rest.split_to(tensor.size().next_multiple_of(256))?);
    }
    for (part, tensor) in parts.iter_mut().zip(checkpoint.tensors()) {
        destinations.push(part.view_mut(..tensor.size())?);
    }
    checkpoint.loader().load_into(destinations)?;
    parts.into_iter().chain([rest]).try_for_each(|part| whole.join(part))?;
    Ok((whole, index))
}

fn work(mut socket: UnixStream) -> Result<()> {
    let frozen = Frozen::<u8>::recv(&socket)?;
    let index: Index = serde_json::from_str(&read_line(&socket)?)?;
    let start = Instant::now();
    let weights = frozen.open()?;
    println!(
        "a worker started its driver and opened them on {} in {:.1?}",
        weights.device(),
        start.elapsed()
    );
    loop {
        writeln!(socket, "{}", digest(&weights, &index)?)?;
    }
}

/// Stands in for running the model.
fn digest(weights: &Mem<u8>, index: &Index) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    for range in index.values() {
        weights.view(range.clone())?.to_vec()?.hash(&mut hasher);
    }
    Ok(hasher.finish())
}

fn read_line(socket: &UnixStream) -> Result<String> {
    Ok(BufReader::new(socket).lines().next().context("the other process has ended")??)
}

fn make_checkpoint(folder: &Path, device: &Device) -> Result<PathBuf> {
    let layer = |layer: u32| {
        let values: Vec<u32> = (layer..).take(100_001).collect();
        Tensor::new(format!("layers.{layer}.weight"), [values.len()], device.upload(&values)?)
    };
    let path = folder.join("model.safetensors");
    memhal_safetensors::save(&path, &(0..8).map(layer).collect::<Result<Vec<_>, _>>()?)?;
    Ok(path)
}
