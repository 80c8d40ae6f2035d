//! The rows of the pool.

use std::hint::black_box;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hal::{Allocator, Buffer, Request};
use memhal::{Device, Kind, Mem, Stream};

use super::MIB;
use super::race::{Bench, Case, Contender};
use crate::replay::{Step, Trace};

/// An allocator of device memory that does not zero it.
pub(super) trait Source {
    type Block;

    fn allocate(&self, size: usize) -> Result<Self::Block>;

    fn free(&self, block: Self::Block) -> Result<()> {
        drop(block);
        Ok(())
    }

    #[inline]
    fn allocate_and_free(&self, size: usize) -> Result<()> {
        self.free(black_box(self.allocate(size)?))
    }
}

impl Source for Stream {
    type Block = Mem<u8>;

    #[inline]
    fn allocate(&self, size: usize) -> Result<Mem<u8>> {
        // SAFETY: no row reads its blocks.
        Ok(unsafe { self.alloc_uninit(size, Kind::Device) }?)
    }

    /// As a program writes it, without the moves of a `Mem` that this trait would add.
    #[inline]
    fn allocate_and_free(&self, size: usize) -> Result<()> {
        // SAFETY: it is never read.
        let mem = unsafe { self.alloc_uninit::<u8>(size, Kind::Device) }?;
        black_box(&mem);
        Ok(())
    }
}

impl Source for Box<dyn Allocator> {
    type Block = Box<dyn Buffer>;

    fn allocate(&self, size: usize) -> Result<Self::Block> {
        Ok(Allocator::allocate(&**self, Request::new(size.max(1), Kind::Device))?)
    }
}

/// A log, read once so that parsing is not timed. It ends with all freed.
pub(super) struct Script {
    name: String,
    steps: Vec<Step>,
    slots: usize,
    peak: usize,
}

impl Script {
    pub(super) fn load(path: &Path) -> Result<Self> {
        Self::read(path).with_context(|| format!("cannot read {}", path.display()))
    }

    fn read(path: &Path) -> Result<Self> {
        let (mut trace, mut steps, mut sizes) = (Trace::open(path)?, Vec::new(), Vec::new());
        let (mut live, mut peak) = (0usize, 0);
        while let Some(step) = trace.next_step()? {
            match step {
                Step::Allocate { slot, size } => {
                    sizes.resize(sizes.len().max(slot + 1), None);
                    sizes[slot] = Some(size);
                    live = live.checked_add(size).context("its sizes overflow")?;
                }
                Step::Free { slot } => live -= sizes[slot].take().unwrap_or(0),
            }
            peak = peak.max(live);
            steps.push(step);
        }
        ensure!(!steps.is_empty(), "it has no allocation");
        let left = (0..sizes.len()).filter(|&slot| sizes[slot].is_some());
        steps.extend(left.map(|slot| Step::Free { slot }));
        let name = path.file_stem().unwrap_or_default().display().to_string();
        Ok(Self { name, steps, slots: sizes.len(), peak })
    }

    fn play<S: Source>(&self, source: &S, live: &mut Vec<Option<S::Block>>) -> Result<()> {
        live.resize_with(self.slots, || None);
        for &step in &self.steps {
            match step {
                Step::Allocate { slot, size } => live[slot] = Some(source.allocate(size)?),
                Step::Free { slot } => live[slot].take().map_or(Ok(()), |it| source.free(it))?,
            }
        }
        Ok(())
    }
}

/// Runs every row, beside the driver's own pool where it has one.
pub(super) fn rows(bench: &mut Bench, device: &Device, scripts: &[Script]) -> Result<()> {
    #[cfg(feature = "cuda")]
    let driver_pool = super::cuda_pool::DriverPool::of(device)?;
    #[cfg(not(feature = "cuda"))]
    let driver_pool = None::<Stream>;
    match driver_pool {
        Some(pool) => beside(bench, device, scripts, &pool, "cuMemAllocAsync")?,
        None => beside(bench, device, scripts, &backend(device)?, "the backend's allocate")?,
    }
    threads(bench, device)?;
    crowded(bench, device)?;
    Ok(device.trim()?)
}

/// The device once more, with nothing above the contract.
fn backend(device: &Device) -> Result<Box<dyn Allocator>> {
    Ok(match device.info().backend() {
        "host" => hal_host::open(),
        #[cfg(feature = "ascend")]
        "ascend" => hal_ascend::open(super::ordinal(device))?,
        #[cfg(feature = "cuda")]
        "cuda" => hal_cuda::open(super::ordinal(device))?,
        #[cfg(feature = "opencl")]
        "opencl" => hal_opencl::open(super::ordinal(device))?,
        backend => bail!("there is no baseline for {backend}"),
    })
}

#[inline]
fn pairs(source: &impl Source, size: usize, count: u32) -> Result<()> {
    (0..count).try_for_each(|_| source.allocate_and_free(black_box(size)))
}

/// `alloc-free` and `alloc-trace`.
fn beside(
    bench: &mut Bench,
    device: &Device,
    scripts: &[Script],
    rival: &impl Source,
    call: &str,
) -> Result<()> {
    let (stream, calls) = (device.stream()?, [call]);
    for size in [4096, MIB, 32 * MIB] {
        if bench.wants("alloc-free", device, size) {
            pairs(&stream, size, 1000)?;
            let case = Case::new("alloc-free", device, size, &calls);
            bench.race(
                Case { shape: Some("not zeroed"), ..case },
                |contender| match contender {
                    Contender::Memhal => pairs(&stream, size, 1),
                    _ => pairs(rival, size, 1),
                },
            )?;
        }
    }
    for script in scripts {
        if bench.wants("alloc-trace", device, 0) {
            let (mut ours, mut theirs) = (Vec::new(), Vec::new());
            let shape = format!("{}, {} calls", script.name, script.steps.len());
            let case = Case::new("alloc-trace", device, script.peak, &calls);
            bench.race(Case { shape: Some(&shape), ..case }, |contender| match contender {
                Contender::Memhal => script.play(&stream, &mut ours),
                _ => script.play(rival, &mut theirs),
            })?;
            device.trim()?;
        }
    }
    Ok(())
}

/// `alloc-free-threads`: the same number of pairs, shared among threads with a stream each.
fn threads(bench: &mut Bench, device: &Device) -> Result<()> {
    const NAME: &str = "alloc-free-threads";
    const THREADS: u32 = 8;
    const PAIRS: u32 = 400_000;
    if !bench.wants(NAME, device, MIB) {
        return Ok(());
    }
    let streams = (0..THREADS).map(|_| device.stream()).collect::<Result<Vec<_>, _>>()?;
    let shape = format!("{PAIRS} pairs on {THREADS} threads");
    let case = Case::new(NAME, device, MIB, &["memhal on one thread"]);
    bench.race(Case { shape: Some(&shape), ..case }, |contender| {
        if contender != Contender::Memhal {
            return pairs(&streams[0], MIB, PAIRS);
        }
        std::thread::scope(|scope| {
            let start = |stream| scope.spawn(move || pairs(stream, MIB, PAIRS / THREADS));
            let threads: Vec<_> = streams.iter().map(start).collect();
            threads.into_iter().try_for_each(|it| it.join().map_err(|_| anyhow!("it panicked"))?)
        })
    })?;
    Ok(())
}

/// `alloc-crowded`: blocks of changing sizes come and go among many live ones, and among few.
fn crowded(bench: &mut Bench, device: &Device) -> Result<()> {
    const NAME: &str = "alloc-crowded";
    if !bench.wants(NAME, device, 1024 * MIB) {
        return Ok(());
    }
    let other = Device::from_backend(backend(device)?)?;
    let (mut many, mut few) = (Crowd::new(device, 1_000_000)?, Crowd::new(&other, 1000)?);
    let case = Case::new(NAME, device, Crowd::LARGEST, &["memhal among 1,000"]);
    bench.race(Case { shape: Some("among 1,000,000 live blocks"), ..case }, |contender| {
        if contender == Contender::Memhal { many.churn() } else { few.churn() }
    })?;
    Ok(())
}

/// Live blocks, with a hole after every fourth.
struct Crowd {
    stream: Stream,
    live: Vec<Mem<u8>>,
    rng: fastrand::Rng,
}

impl Crowd {
    const LARGEST: usize = 1024;
    /// How many blocks take turns at being replaced. They are spread over the whole crowd.
    const RESTLESS: usize = 500;

    fn new(device: &Device, count: usize) -> Result<Self> {
        let (stream, mut rng) = (device.stream()?, fastrand::Rng::with_seed(0));
        let block = |_| stream.allocate(rng.usize(1..=Self::LARGEST));
        let mut live = (0..count / 4 * 5).map(block).collect::<Result<Vec<_>>>()?;
        let mut index = 0;
        live.retain(|_| {
            index += 1;
            index % 5 != 0
        });
        (0..Self::RESTLESS).for_each(|index| live.swap(index, index * (count / Self::RESTLESS)));
        Ok(Self { stream, live, rng })
    }

    fn churn(&mut self) -> Result<()> {
        let block = self.stream.allocate(self.rng.usize(1..=Self::LARGEST))?;
        self.live[self.rng.usize(..Self::RESTLESS)] = block;
        Ok(())
    }
}
