//! A staged copy: DMA into a ring, the CPU's blocks, and DMA out of a ring, all at once.
//!
//! A driver stages ordinary memory on one core, which is far slower than the link. Here several threads
//! copy blocks to or from a ring of pinned memory, while the calling thread alone keeps the DMA going.
//!
//! A block is *closed*, *open*, *taken* or *done*. The caller opens blocks in order, once their source
//! has arrived and their part of the outbound ring is free. Any thread takes the next open block, and
//! marks it done. The invariant: DMA uses a part of a ring only while its blocks are closed or done.
//! Helpers wait only for the caller, and the caller takes blocks too, so it needs none of them.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

use crossbeam_utils::CachePadded;
use hal::{Result, Support};

use super::blocks::{Blocks, Memory};
use super::dma_channel::DmaChannel;
use super::end::End;
use super::store_choice;
use super::tuning::{Tuning, ring_patience};
use crate::pool::Ring;
use crate::shape::{Packed, Shape, Side, try_with_capacity};
use crate::sys::Backoff;
use crate::sys::thread_pool::{self, Job, Progress, Workload};

/// A ring for each end of a copy that is a device.
pub(super) struct Rings<'a> {
    dst: Option<Ring<'a>>,
    src: Option<Ring<'a>>,
}

impl<'a> Rings<'a> {
    /// Returns `None` if a device has no ring to spare, or cannot copy between it and the memory.
    pub(super) fn take(dst: End<'a>, src: End<'a>, size: usize) -> Option<Self> {
        let take = |end, side| {
            let End::Device(pool, place) = end else { return Some(None) };
            let ring = pool.staging().take_ring(Tuning::staged(size).ring, ring_patience(size))?;
            let support = match side {
                Side::Source => pool.device().copy_support(ring.map().place(0), place),
                Side::Destination => pool.device().copy_support(place, ring.map().place(0)),
            };
            (support != Support::No).then_some(Some(ring))
        };
        Some(Self { dst: take(dst, Side::Destination)?, src: take(src, Side::Source)? })
    }
}

/// Copies, and returns when the bytes have arrived.
///
/// # Safety
///
/// The rings were taken for these ends. The shape is not empty and fits both, and nothing else uses
/// them in a conflicting way.
pub(super) unsafe fn copy(
    rings: &Rings<'_>,
    dst: End<'_>,
    src: End<'_>,
    shape: &Shape<'_>,
) -> Result<()> {
    let packed = &Packed::new(shape)?;
    let (to, mut outbound) = connect(dst, Side::Destination, rings.dst.as_ref())?;
    let (from, mut inbound) = connect(src, Side::Source, rings.src.as_ref())?;
    let is_upload = inbound.is_none();
    let mut tuning = Tuning::staged(packed.size());
    match &rings.src {
        Some(ring) if ring.is_alone() || ring.size() >= tuning.ring => {}
        Some(ring) => tuning = tuning.reading_small_ring(ring.size()),
        None => tuning.stores = store_choice::for_upload(packed.size()),
    }
    let state = PipelineState::new(Blocks { dst: to, src: from, packed, tuning })?;
    let drive = |job: &mut Job<'_>| {
        let start = Instant::now();
        // SAFETY: the caller's terms, and both channels are finished below.
        unsafe { state.drive(job, &mut inbound, &mut outbound)? };
        if is_upload && job.is_typical() {
            store_choice::learn(packed.size(), tuning.stores, start.elapsed());
        }
        Ok(())
    };
    let node = [dst, src].into_iter().find_map(|end| end.pool()?.device().info().numa_node);
    let workload = Workload { node, ..state.blocks.workload() };
    let result = thread_pool::share(workload, &|| state.copy_next_block(), drive);
    let finished = [inbound, outbound].map(|channel| channel.map_or(Ok(()), DmaChannel::finish));
    finished.into_iter().fold(result, Result::and)
}

/// Where the CPU finds an end, and the channel that serves it there.
fn connect<'a>(
    end: End<'a>,
    side: Side,
    ring: Option<&'a Ring<'a>>,
) -> Result<(Memory<'a>, Option<DmaChannel<'a>>)> {
    match (end, ring) {
        (End::Cpu(address), _) => Ok((Memory::Shaped(address), None)),
        (End::Device(pool, place), Some(ring)) => {
            let channel = DmaChannel::new(pool.device(), side, place, ring)?;
            Ok((Memory::Ring(ring.map()), Some(channel)))
        }
        (End::Device(..), None) => Err(hal::Error::invalid("a staged copy has no ring")),
    }
}

/// What the caller and its helpers share.
struct PipelineState<'a> {
    blocks: Blocks<'a>,
    /// The first block that nobody has taken.
    next: CachePadded<AtomicUsize>,
    /// The blocks below this have been opened.
    open: CachePadded<AtomicUsize>,
    done: Vec<AtomicBool>,
}

impl<'a> PipelineState<'a> {
    fn new(blocks: Blocks<'a>) -> Result<Self> {
        let mut done = try_with_capacity(blocks.count())?;
        done.resize_with(blocks.count(), AtomicBool::default);
        Ok(Self { blocks, next: CachePadded::default(), open: CachePadded::default(), done })
    }

    fn copy_next_block(&self) -> Progress {
        // Pairs with the store in `drive`, which follows the DMA's end.
        let open = self.open.load(Ordering::Acquire);
        let take = |next| (next < open).then(|| next + 1);
        match self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take) {
            Ok(index) => {
                // SAFETY: the block is open, so no DMA uses its part of a ring, and only this thread took it.
                unsafe { self.blocks.copy(index) };
                // Pairs with the load in `drive`, which then hands the block to the DMA.
                self.done[index].store(true, Ordering::Release);
                Progress::Worked
            }
            Err(next) if next == self.done.len() => Progress::Finished,
            Err(_) => Progress::Blocked,
        }
    }

    /// Keeps the channels going and opens blocks behind them, until the last bytes have been queued.
    ///
    /// # Safety
    ///
    /// The channels may move the whole copy, and are finished afterwards.
    unsafe fn drive(
        &self,
        job: &mut Job<'_>,
        inbound: &mut Option<DmaChannel<'_>>,
        outbound: &mut Option<DmaChannel<'_>>,
    ) -> Result<()> {
        let Blocks { packed, tuning: Tuning { block, chunk, .. }, .. } = self.blocks;
        let size = packed.size();
        let mut blocks_done = 0;
        let mut blocks_opened = 0;
        let mut backoff = Backoff::default();
        loop {
            while self.done.get(blocks_done).is_some_and(|done| done.load(Ordering::Acquire)) {
                blocks_done += 1;
            }
            let copied = size.min(blocks_done * block);
            let untaken = (blocks_opened - self.next.load(Ordering::Relaxed)) * block;
            let mut open_bytes = size;
            let mut has_moved = false;
            if let Some(channel) = inbound {
                // Chunks start small, so that the CPU has work early.
                let chunk = chunk.min(channel.submitted().max(2 * block));
                // SAFETY: the CPU has left the ring up to one lap ahead of what it has copied.
                has_moved |=
                    unsafe { channel.submit(packed, copied + channel.ring_size(), chunk)? };
                has_moved |= channel.poll(untaken)?;
                open_bytes = channel.completed();
            }
            if let Some(channel) = outbound {
                // SAFETY: the CPU has filled the ring up to what it has copied.
                has_moved |= unsafe { channel.submit(packed, copied, chunk)? };
                has_moved |= channel.poll(untaken)?;
                open_bytes = open_bytes.min(channel.completed() + channel.ring_size());
            }
            if outbound.as_ref().map_or(copied, DmaChannel::submitted) == size {
                return Ok(());
            }
            let open = if open_bytes == size { self.done.len() } else { open_bytes / block };
            if open > blocks_opened {
                self.open.store(open, Ordering::Release);
                blocks_opened = open;
            }
            if has_moved || job.work() == Progress::Worked {
                backoff.reset();
            } else {
                backoff.pause();
            }
        }
    }
}
