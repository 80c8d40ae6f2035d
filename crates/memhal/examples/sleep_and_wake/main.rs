//! Two models take turns on a card that has room for one. The first one's graph is captured once, and
//! replayed after it has slept.
//!
//! ```sh
//! cargo run --release -p memhal --features cudarc-019 --example sleep_and_wake
//! ```

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use memhal::cudarc_019::SharedStream;
use memhal::{Device, ErrorKind, Kind, SleepSet, Untracked};

/// Words in each buffer: 256 MiB.
const WORDS: usize = 64 << 20;

/// Each run adds the weights to the sums.
struct Model {
    graph: CudaGraph,
    weights: Untracked<u32>,
    sums: Untracked<u32>,
}

impl Model {
    fn load(stream: &SharedStream, weights: &[u32]) -> Result<Self> {
        let (device, raw) = (stream.device(), stream.as_cudarc());
        let (weights, sums) = (device.upload(weights)?, device.alloc::<u32>(WORDS, Kind::Device)?);
        // SAFETY: only the graph uses them, `run` waits for it, and it is dropped first.
        let (weights, sums) = unsafe { (weights.into_untracked()?, sums.into_untracked()?) };
        let add = raw
            .context()
            .load_module(Ptx::from_src(include_str!("add.ptx")))?
            .load_function("accumulate")?;

        raw.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        {
            let (mut sums, weights) = (stream.write(&sums)?, stream.read(&weights)?);
            let (mut launch, threads) =
                (raw.launch_builder(&add), LaunchConfig::for_num_elems(WORDS as u32));
            // SAFETY: the kernel takes these two, and has a thread for each word.
            unsafe { launch.arg(&mut sums).arg(&weights).launch(threads) }?;
        }
        // The graph needs the kernel's module for as long as it may run.
        std::mem::forget(add);
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = raw.end_capture(flags)?.context("nothing was captured")?;
        Ok(Self { graph, weights, sums })
    }

    fn run(&self, stream: &SharedStream) -> Result<Vec<u32>> {
        self.graph.launch()?;
        stream.synchronize()?;
        Ok(self.sums.view(..)?.to_vec()?)
    }

    fn memory(&mut self) -> SleepSet<'_> {
        let mut set = SleepSet::new();
        set.save(&mut self.weights).discard(&mut self.sums);
        set
    }
}

fn main() -> Result<()> {
    let device = Device::open("cuda:0")?;
    device.set_budget(Some(600 << 20))?;
    let stream = SharedStream::new(CudaContext::new(0)?.new_stream()?)?;
    let random = || (0..WORDS).map(|_| fastrand::u32(..)).collect::<Vec<_>>();
    let (first_weights, second_weights) = (random(), random());

    let mut first = Model::load(&stream, &first_weights)?;
    ensure!(first.run(&stream)? == first_weights, "the first model went wrong");
    first.memory().sleep()?;

    let second = Model::load(&stream, &second_weights)?;
    ensure!(second.run(&stream)? == second_weights, "the second model went wrong");
    let refused = first.memory().wake().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory);
    ensure!(refused, "both models fitted");
    drop(second);

    let start = Instant::now();
    first.memory().wake()?;
    let taken = start.elapsed();
    ensure!(first.run(&stream)? == first_weights, "the graph went wrong after the sleep");
    println!("the first model woke in {taken:.1?}, and its graph gave the same sums");
    Ok(())
}
