//! Many pieces in one go: small ones by the copy kernel, large ones by the copy engine.

use std::ffi::c_uint;

use hal::{Error, Piece, Result};

use crate::abi::MemcpyAttributes;
use crate::driver::code;
use crate::route::Route;
use crate::stream::BoundStream;

/// The source is read when the stream gets there, as by any other copy.
const STREAM_ORDER: c_uint = 1;

/// The most pieces in one of the driver's batches, which bounds the lists built for it.
const MAX_BATCH: usize = 1 << 14;

/// # Safety
///
/// The terms of use of [`hal::Memcpy`].
pub(crate) unsafe fn copy(
    stream: BoundStream<'_>,
    route: Route<'_>,
    pieces: &[Piece],
) -> Result<()> {
    let batches = takes_batches(stream)?;
    let longest = match route.by_kernel {
        Some(_) => route.direction().longest_kernel_piece(pieces.len(), batches),
        None if batches && !route.driver_blocks() => 0,
        None => return Err(Error::unsupported("the driver has no batched copy for this")),
    };
    // SAFETY: the caller's terms; each piece goes one way or the other.
    unsafe {
        if let Some(kernel) = route.by_kernel
            && longest > 0
        {
            kernel
                .copy_pieces(stream, pieces.iter().copied().filter(|piece| piece.len <= longest))?;
        }
        let mut large = pieces.iter().filter(|piece| piece.len > longest);
        loop {
            let mut lists = BatchArrays::new(route, large.by_ref().take(MAX_BATCH));
            match lists.sizes.len() {
                0 => return Ok(()),
                2.. if batches => lists.queue_together(stream)?,
                _ => lists.queue_singly(stream)?,
            }
        }
    }
}

/// The legacy stream refuses a batch. So does a capturing one, and the refusal invalidates the capture.
fn takes_batches(stream: BoundStream<'_>) -> Result<bool> {
    let driver = stream.driver;
    let exists = driver.cuMemcpyBatchAsync_v2.is_some() || driver.cuMemcpyBatchAsync.is_some();
    Ok(exists && !stream.is_legacy() && !stream.is_capturing()?)
}

/// Pieces as the driver takes them. Its unsafe methods have the terms of use of [`hal::Memcpy`].
struct BatchArrays {
    dsts: Vec<u64>,
    srcs: Vec<u64>,
    sizes: Vec<usize>,
}

impl BatchArrays {
    fn new<'a>(route: Route<'_>, pieces: impl Iterator<Item = &'a Piece>) -> Self {
        let (dst, src) = (route.dst.address, route.src.address);
        let (dsts, srcs, sizes) = pieces
            .map(|piece| (dst + piece.dst as u64, src + piece.src as u64, piece.len))
            .collect();
        Self { dsts, srcs, sizes }
    }

    unsafe fn queue_together(&mut self, stream: BoundStream<'_>) -> Result<()> {
        let BoundStream { driver, handle } = stream;
        let (dsts, srcs) = (self.dsts.as_mut_ptr(), self.srcs.as_mut_ptr());
        let (sizes, count) = (self.sizes.as_mut_ptr(), self.sizes.len());
        let how = &mut MemcpyAttributes {
            source_access_order: STREAM_ORDER,
            ..MemcpyAttributes::default()
        };
        // SAFETY: the lists have `count` entries, and one set of attributes holds from the first on.
        let status = unsafe {
            if driver.cuMemcpyBatchAsync_v2.is_some() {
                driver.cuMemcpyBatchAsync_v2(dsts, srcs, sizes, count, how, &mut 0, 1, handle)
            } else {
                driver.cuMemcpyBatchAsync(dsts, srcs, sizes, count, how, &mut 0, 1, &mut 0, handle)
            }
        };
        if status.code == code::NOT_SUPPORTED {
            // SAFETY: the caller's terms. No piece writes what another reads, so repeats are harmless.
            return unsafe { self.queue_singly(stream) };
        }
        status.check()
    }

    unsafe fn queue_singly(&self, BoundStream { driver, handle }: BoundStream<'_>) -> Result<()> {
        self.dsts.iter().zip(&self.srcs).zip(&self.sizes).try_for_each(|((&dst, &src), &size)| {
            // SAFETY: the caller's terms.
            unsafe { driver.cuMemcpyAsync(dst, src, size, handle) }.check()
        })
    }
}
