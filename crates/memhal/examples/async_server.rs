//! An inference server on tokio with one thread, which it never blocks.
//!
//! ```sh
//! cargo run --release -p memhal --features cuda --example async_server
//! ```
//!
//! Eight clients upload large payloads, while a scheduler swaps blocks of a paged cache out and in. It
//! prints the upload rate beside that of blocking calls, and the longest that the runtime was held.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use memhal::{Access, Device, DeviceClass, Kind, Mem, Priority, Stream, StreamOptions};
use tokio::task::{JoinSet, yield_now};

const CLIENTS: usize = 8;
const BLOCKS: usize = 256;
/// Words in a block: 4 KiB.
const BLOCK: usize = 1024;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let device = Device::best()?;
    let (size, requests) = match device.info().class {
        DeviceClass::Discrete => (32 << 20, 32),
        _ => (1 << 20, 4),
    };
    let payloads: Vec<Arc<[u8]>> =
        (0..CLIENTS).map(|client| vec![client as u8; size].into()).collect();
    let mut cache = PagedCache::new(&device)?;
    // The first memory and staging come from the driver, which holds up other calls. So warm up first.
    device.reserve_staging()?;
    let clients = |requests| -> JoinSet<_> {
        payloads
            .iter()
            .map(|payload| serve(device.clone(), Arc::clone(payload), requests))
            .collect()
    };
    clients(4).join_all().await;
    cache.step(0).await?;

    let start = Instant::now();
    for payload in payloads.iter().cycle().take(CLIENTS * requests) {
        device.upload(payload)?;
    }
    let blocking = start.elapsed();

    let is_serving = Arc::new(AtomicBool::new(true));
    let watchdog = tokio::spawn(longest_stall(Arc::clone(&is_serving)));
    let scheduler = tokio::spawn(cache.run(Arc::clone(&is_serving)));
    let start = Instant::now();
    let answers = clients(requests).join_all().await;
    let served = start.elapsed();
    is_serving.store(false, Relaxed);
    let (steps, stall) = (scheduler.await??, watchdog.await?);
    for answer in answers {
        let (input, payload) = answer?;
        ensure!(input.to_vec_async().await? == *payload, "a payload arrived wrongly");
    }

    let rate = (CLIENTS * requests * size) as f64 / served.as_secs_f64() / 1e9;
    let share = blocking.div_duration_f64(served);
    println!("{device}: uploaded {rate:.1} GB/s, {share:.2} times the blocking rate");
    println!("swapped the cache {steps} times; the runtime was held for at most {stall:.2?}");
    Ok(())
}

/// One client's requests. It returns the last input, and what that should hold.
async fn serve(
    device: Device,
    payload: Arc<[u8]>,
    requests: usize,
) -> Result<(Mem<u8>, Arc<[u8]>)> {
    for _ in 1..requests {
        device.upload_async(Arc::clone(&payload)).await?;
    }
    Ok((device.upload_async(Arc::clone(&payload)).await?, payload))
}

/// The longest time between two turns of a task that is always ready.
async fn longest_stall(is_serving: Arc<AtomicBool>) -> Duration {
    let mut longest = Duration::ZERO;
    while is_serving.load(Relaxed) {
        let start = Instant::now();
        yield_now().await;
        longest = longest.max(start.elapsed());
    }
    longest
}

/// Each block is a `Mem` of its own, so the compiler sees that a swap and a kernel use different ones.
struct PagedCache {
    on_device: Vec<Mem<u32>>,
    swapped: Vec<Mem<u32>>,
    compute: Stream,
    swaps: Stream,
}

impl PagedCache {
    fn new(device: &Device) -> Result<Self> {
        // Any call on these that would block is an error, on a laptop too.
        let options = StreamOptions::new().never_block();
        Ok(Self {
            on_device: device.alloc(BLOCKS * BLOCK, Kind::Device)?.into_blocks(BLOCK)?,
            swapped: device.alloc(BLOCKS / 2 * BLOCK, Kind::Pinned)?.into_blocks(BLOCK)?,
            compute: device.stream_with(options)?,
            swaps: device.stream_with(options.priority(Priority::High))?,
        })
    }

    async fn run(mut self, is_serving: Arc<AtomicBool>) -> Result<u32> {
        let mut steps = 0;
        while is_serving.load(Relaxed) {
            steps += 1;
            self.step(steps).await?;
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(steps)
    }

    /// Writes tokens to one half of the cache, while the half that the last step wrote is swapped out.
    async fn step(&mut self, step: u32) -> Result<()> {
        let (mut active, mut idle) = self.on_device.split_at_mut(BLOCKS / 2);
        if step % 2 == 1 {
            std::mem::swap(&mut active, &mut idle);
        }
        let tokens = [step + 1; BLOCK];
        self.compute.copy_batch(active.iter_mut().map(|block| (block, &tokens)))?;
        self.swaps.copy_batch(self.swapped.iter_mut().zip(&*idle))?;
        for block in &self.swapped {
            block.ready(Access::Read).await?;
            ensure!(block.read()? == [step; BLOCK], "a block was swapped wrongly");
        }
        Ok(())
    }
}
