//! A stream as a queue of copies and fills.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::{iter, ptr};

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemorytype};
use hal::{
    Buffer, Error, ErrorKind, Event, Location, Memcpy, Piece, Place, QueueOptions, Result, Rows,
    Timing,
};

use crate::abi::host_pointer;
use crate::buffer::{CudaBuffer, MemoryType, device_at};
use crate::choice::LONGEST_CPU_COPY;
use crate::driver::code;
use crate::gpu::Gpu;
use crate::route::{Endpoint, Locality, Route};
use crate::stream::{BoundStream, HostFunction, Stream};
use crate::{batch, fill};

pub(crate) struct CudaQueue {
    // Dropped first, so that its launches have ended when the kernel is unloaded.
    stream: Stream,
    gpu: Arc<Gpu>,
    uses_kernel: bool,
}

impl CudaQueue {
    pub(crate) fn new(gpu: &Arc<Gpu>, stream: Stream, options: QueueOptions) -> Self {
        Self { stream, gpu: Arc::clone(gpu), uses_kernel: options.copy_kernels }
    }

    fn route(&self, dst: Place<'_>, src: Place<'_>) -> Result<Route<'_>> {
        let route = Route::new(&self.gpu, dst, src).ok_or_else(|| {
            Error::unsupported("this device does not reach both ends of the copy")
        })?;
        Ok(if self.uses_kernel { route } else { Route { by_kernel: None, ..route } })
    }
}

// SAFETY: all work goes to one stream, and names only the bytes that the caller named.
unsafe impl Memcpy for CudaQueue {
    unsafe fn copy(&self, dst: Place<'_>, src: Place<'_>, size: usize) -> Result<()> {
        let route = self.route(dst, src)?;
        // SAFETY: the caller keeps the terms of use.
        self.stream.submit(|stream| unsafe {
            if let Some(kernel) = route.by_kernel
                && route.driver_blocks()
            {
                if size <= LONGEST_CPU_COPY && stream.is_idle()? {
                    copy_with_cpu(route.dst.address, route.src.address, size);
                    return Ok(());
                }
                return kernel.copy_pieces(stream, iter::once(Piece { dst: 0, src: 0, len: size }));
            }
            let (dst, src) = (route.dst.address, route.src.address);
            // Between two pinned buffers the driver would block, where this backend promises to queue.
            if !self.uses_kernel && route.is_within_pinned() && !stream.is_capturing()? {
                return stream.call(Box::new(move || copy_with_cpu(dst, src, size)));
            }
            let status = stream.driver.cuMemcpyAsync(dst, src, size, stream.handle);
            if status.code == code::INVALID_VALUE && route.is_pageable() {
                let reason =
                    "the driver refuses this host range, as it does a partly registered one";
                return Err(status.explain(ErrorKind::InvalidArgument, reason));
            }
            status.check()
        })
    }

    unsafe fn copy_rows(&self, dst: Place<'_>, src: Place<'_>, rows: Rows) -> Result<()> {
        if rows.height == 1 || rows.dst_pitch == rows.width && rows.src_pitch == rows.width {
            // SAFETY: the rows are one run, for which the caller keeps the terms of use.
            return unsafe { self.copy(dst, src, rows.width * rows.height) };
        }
        let route = self.route(dst, src)?;
        let pitches_fit = rows.dst_pitch.max(rows.src_pitch) <= self.gpu.properties.max_pitch;
        // SAFETY: the caller keeps the terms of use.
        self.stream.submit(|stream| unsafe {
            if let Some(kernel) = route.by_kernel
                && route.direction().kernel_suits(rows)
            {
                return kernel.copy_rows(stream, rows);
            }
            if !self.uses_kernel && route.is_within_pinned() {
                return Err(Error::unsupported("the driver would block on these rows"));
            }
            if !pitches_fit {
                return Err(Error::unsupported("the pitch is above the device's maximum"));
            }
            let status = stream.driver.cuMemcpy2DAsync(&describe_2d(route, rows), stream.handle);
            if status.code == code::INVALID_VALUE {
                // It may refuse pitches that it did not choose, and partly registered memory.
                return Err(status.explain(ErrorKind::Unsupported, "the driver refuses these rows"));
            }
            status.check()
        })
    }

    unsafe fn copy_pieces(&self, dst: Place<'_>, src: Place<'_>, pieces: &[Piece]) -> Result<()> {
        if let [piece] = pieces {
            // SAFETY: the caller keeps the terms of use.
            return unsafe { self.copy(dst.advance(piece.dst), src.advance(piece.src), piece.len) };
        }
        let route = self.route(dst, src)?;
        // SAFETY: the caller keeps the terms of use.
        self.stream.submit(|stream| unsafe { batch::copy(stream, route, pieces) })
    }

    unsafe fn fill(&self, dst: &dyn Buffer, range: Range<usize>, pattern: &[u8]) -> Result<()> {
        let address = dst
            .downcast_ref::<CudaBuffer>()
            .filter(|buffer| buffer.context.device == self.gpu.context.device)
            .and_then(CudaBuffer::device_address)
            .ok_or_else(|| {
                Error::unsupported("a CUDA stream fills only its own device's memory")
            })?;
        let word = fill::word(pattern)
            .ok_or_else(|| Error::unsupported("CUDA fills with patterns of 1, 2 or 4 bytes"))?;
        let memsets = fill::memsets(address + range.start as u64, range.len(), word);
        self.stream.submit(|stream| {
            // SAFETY: the memsets cover just the range, for which the caller keeps the terms of use.
            memsets.into_iter().try_for_each(|memset| unsafe { memset.queue(stream) })
        })
    }

    unsafe fn prefetch(&self, of: &dyn Buffer, range: Range<usize>, to: Location) -> Result<()> {
        let buffer = of
            .downcast_ref::<CudaBuffer>()
            .filter(|buffer| buffer.memory == MemoryType::Managed)
            .ok_or_else(|| Error::unsupported("only managed memory can be prefetched"))?;
        let address = buffer.address + range.start as u64;
        let to = device_at(to, self.gpu.context.device)?;
        self.stream.submit(|BoundStream { driver, handle }| {
            // SAFETY: the range is within a managed buffer.
            unsafe { driver.cuMemPrefetchAsync(address, range.len(), to, handle) }.check()
        })
    }

    fn record(&self, timing: Timing) -> Result<Box<dyn Event>> {
        Ok(Box::new(self.stream.record(timing)?))
    }

    fn record_again(&self, event: &mut dyn Event) -> Result<()> {
        let event = event
            .downcast_ref()
            .ok_or_else(|| Error::unsupported("a CUDA stream records only CUDA events"))?;
        self.stream.record_again(event)
    }

    fn wait(&self, event: &dyn Event) -> Result<()> {
        let event = event
            .downcast_ref()
            .ok_or_else(|| Error::unsupported("a CUDA stream waits only for CUDA events"))?;
        self.stream.submit(|stream| stream.wait(event))
    }

    fn synchronize(&self) -> Result<()> {
        self.stream.submit(|stream| stream.synchronize())
    }

    fn call(&self, function: HostFunction) -> Result<()> {
        self.stream.submit(|stream| {
            if stream.is_capturing()? {
                return Err(Error::unsupported("a graph cannot replay a function that runs once"));
            }
            stream.call(function)
        })
    }

    fn with_context(&self, body: &mut dyn FnMut()) -> Result<()> {
        self.stream.wait_for_other_threads()?;
        let _current = self.gpu.context.enter_for_user_code()?;
        body();
        Ok(())
    }

    fn is_capturing(&self) -> Result<bool> {
        BoundStream { driver: &*self.gpu.context.make_current()?, handle: self.stream.handle() }
            .is_capturing()
    }

    fn native(&self) -> *mut c_void {
        self.stream.handle().cast()
    }
}

/// # Safety
///
/// Both addresses are of `size` bytes of host memory, which nothing else uses meanwhile.
unsafe fn copy_with_cpu(dst: u64, src: u64, size: usize) {
    // SAFETY: the caller's terms.
    unsafe { ptr::copy(host_pointer(src).cast::<u8>(), host_pointer(dst).cast(), size) }
}

fn describe_2d(route: Route<'_>, rows: Rows) -> CUDA_MEMCPY2D {
    let memory_type = |end: Endpoint| match end.locality {
        Locality::Pageable => CUmemorytype::CU_MEMORYTYPE_HOST,
        _ => CUmemorytype::CU_MEMORYTYPE_UNIFIED,
    };
    CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: memory_type(route.src),
        srcHost: host_pointer(route.src.address),
        srcDevice: route.src.address,
        srcArray: ptr::null_mut(),
        srcPitch: rows.src_pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: memory_type(route.dst),
        dstHost: host_pointer(route.dst.address),
        dstDevice: route.dst.address,
        dstArray: ptr::null_mut(),
        dstPitch: rows.dst_pitch,
        WidthInBytes: rows.width,
        Height: rows.height,
    }
}
