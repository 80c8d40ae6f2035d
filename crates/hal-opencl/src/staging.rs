//! Copies between host memory and a buffer, by way of a staging buffer on the device.
//!
//! They serve a buffer that the driver will not read or write from the host. They also serve many
//! small pieces of borrowed memory, each of which would otherwise be a blocking command.

use std::sync::Arc;

use hal::{BufferFlags, Error, ErrorKind, Event as _, Piece, Result};

use crate::buffer::{DeviceBuffer, Restrictions};
use crate::context::Context;
use crate::copy::{CopyPlan, HostAddress, HostKind};
use crate::event::Event;
use crate::memory::MemObject;

/// The size of the largest staging buffer.
const CAPACITY: usize = 4 << 20;

/// Returns true if `pieces` of borrowed memory are so many and so short that staging them costs less
/// than a wait for each.
pub(crate) fn is_worthwhile(pieces: &[Piece]) -> bool {
    const FEWEST: usize = 16;
    const LONGEST_MEAN: usize = 64 << 10;
    pieces.len() >= FEWEST && total_size(pieces.iter().copied()) / pieces.len() <= LONGEST_MEAN
}

fn total_size(pieces: impl Iterator<Item = Piece>) -> usize {
    pieces.fold(0, |total, piece| total.saturating_add(piece.len))
}

/// Cuts `piece` into parts of at most `size` bytes.
fn split(piece: Piece, size: usize) -> impl Iterator<Item = Piece> {
    (0..piece.len).step_by(size).map(move |done| Piece {
        dst: piece.dst + done,
        src: piece.src + done,
        len: size.min(piece.len - done),
    })
}

/// Copies the `pieces` of a read or a write, and returns when they have arrived. `enqueue` puts one
/// flat copy on an in-order queue. Only the CPU touches the caller's host memory.
///
/// # Safety
///
/// The [terms of use](hal::Memcpy#terms-of-use), and the plan and the queue are of `context`.
pub(crate) unsafe fn copy(
    context: &Arc<Context>,
    plan: CopyPlan<'_>,
    pieces: impl Iterator<Item = Piece> + Clone,
    enqueue: impl Fn(CopyPlan<'_>, usize) -> Result<Event>,
) -> Result<()> {
    let capacity = total_size(pieces.clone()).clamp(1, CAPACITY);
    let staging = MemObject::create(context, 0, capacity)?;
    let staging = DeviceBuffer::new(staging, BufferFlags::empty(), Restrictions::default());
    let mut packed = Vec::<u8>::new();
    packed
        .try_reserve_exact(capacity)
        .map_err(|_| Error::new(ErrorKind::OutOfMemory, "the host has no room to stage a copy"))?;
    let packed = HostAddress { address: packed.as_mut_ptr(), kind: HostKind::Borrowed };

    let mut parts = pieces.flat_map(|piece| split(piece, capacity)).peekable();
    while parts.peek().is_some() {
        // The parts that fit, each with its offset in the staging buffer.
        let mut batch = Vec::new();
        let mut size = 0;
        while let Some(part) = parts.next_if(|part| size + part.len <= capacity) {
            batch.push((part, size));
            size += part.len;
        }
        match plan {
            CopyPlan::Write(dst, src) => {
                for &(part, at) in &batch {
                    // SAFETY: the caller keeps the source in bounds, and the batch fits.
                    unsafe {
                        packed.address.add(at).copy_from(src.address.add(part.src), part.len)
                    };
                }
                let mut last = enqueue(CopyPlan::Write(staging.at(0), packed), size)?;
                for (part, at) in batch {
                    let dst = dst.buffer.at(dst.offset + part.dst);
                    last = enqueue(CopyPlan::between(dst, staging.at(at)), part.len)?;
                }
                last.synchronize()?;
            }
            CopyPlan::Read(dst, src) => {
                for &(part, at) in &batch {
                    let src = src.buffer.at(src.offset + part.src);
                    enqueue(CopyPlan::between(staging.at(at), src), part.len)?;
                }
                enqueue(CopyPlan::Read(packed, staging.at(0)), size)?.synchronize()?;
                for (part, at) in batch {
                    // SAFETY: the caller keeps the destination in bounds, and the read has filled
                    // this part of the vector.
                    unsafe {
                        dst.address.add(part.dst).copy_from(packed.address.add(at), part.len)
                    };
                }
            }
            CopyPlan::Copy(..) | CopyPlan::Kernel(..) => {
                return Err(Error::unsupported("a copy between two buffers is never staged"));
            }
        }
    }
    Ok(())
}
