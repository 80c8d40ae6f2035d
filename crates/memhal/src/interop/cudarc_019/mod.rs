//! memhal's memory as an argument to cudarc 0.19: to its kernel launches and copies, to cuBLAS and to
//! NCCL. Nothing is copied, and the work of the two libraries is ordered both ways.
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use memhal::Kind;
//! use memhal::cudarc_019::SharedStream;
//!
//! let theirs = CudaContext::new(0)?.new_stream()?;
//! let stream = SharedStream::new(theirs.clone())?;
//! let mut source = stream.alloc::<f32>(1024, Kind::Device)?;
//! let mut target = stream.alloc::<f32>(1024, Kind::Device)?;
//!
//! stream.fill(&mut source, 1.5)?; // memhal's work, on cudarc's stream
//! theirs.memcpy_dtod(&stream.read(&source)?, &mut stream.write(&mut target)?)?; // cudarc's
//! assert_eq!(target.to_vec()?, [1.5; 1024]); // waits for both
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod adopted;
mod borrowed;
mod cross_stream;
mod guard;
mod work;

use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut, DriverError};
use hal::{Access, Error, ErrorKind, Kind, Native, Result};

use self::adopted::Adopted;
use self::guard::LentMemory;
pub use self::guard::{ReadGuard, WriteGuard};
use crate::api::{Device, Mem, Refused, Stream, View, ViewMut};
use crate::order::Queued;

/// A cudarc stream that memhal works on too. It dereferences to a [`Stream`].
#[derive(Debug)]
pub struct SharedStream {
    ours: Stream,
    theirs: Arc<CudaStream>,
}

impl SharedStream {
    /// Shares `stream`, which may be one of the default streams. Refused unless it belongs to its
    /// device's primary context, as it does after `CudaContext::new`.
    ///
    /// # Errors
    ///
    /// If the stream is of another context, or memhal cannot open its device.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let device = Device::open(&format!("cuda:{}", stream.context().ordinal()))?;
        check_context(&device, stream.context())?;
        // SAFETY: the stream is of the device's context, and its clone keeps it alive. The backend
        // makes one queue of the per-thread streams.
        let ours = unsafe { device.adopt_stream(stream.cu_stream().cast(), Arc::clone(&stream)) }?;
        Ok(Self { ours, theirs: stream })
    }

    /// The stream as cudarc knows it.
    pub fn as_cudarc(&self) -> &Arc<CudaStream> {
        &self.theirs
    }

    /// Lends memory to cudarc for reading. cudarc's work waits for the writes queued so far, and
    /// later writes wait for cudarc's work.
    ///
    /// While the stream captures a graph, only [`Untracked`](crate::Untracked) memory can be lent.
    ///
    /// # Errors
    ///
    /// As for [`Launch::read`](crate::Launch::read).
    pub fn read<'a, T: Pod>(&'a self, mem: impl Into<View<'a, T>>) -> Result<ReadGuard<'a, T>> {
        let view = mem.into();
        let address = self.launch(|launch| launch.read(view)?.ptr())?.address();
        Ok(ReadGuard::new(LentMemory::new(self, view.span, Access::Read, address)))
    }

    /// Lends memory to cudarc for writing. cudarc's work waits for all work queued so far, and all
    /// later work waits for cudarc's.
    ///
    /// While the stream captures a graph, only [`Untracked`](crate::Untracked) memory can be lent.
    ///
    /// # Errors
    ///
    /// As for [`Launch::write`](crate::Launch::write).
    pub fn write<'a, T: Pod>(
        &'a self,
        mem: impl Into<ViewMut<'a, T>>,
    ) -> Result<WriteGuard<'a, T>> {
        let mut view = mem.into();
        let address = self.launch(|launch| launch.write(&mut view)?.ptr())?.address();
        Ok(WriteGuard::new(LentMemory::new(self, view.span, Access::Write, address)))
    }

    /// Takes over a slice that cudarc allocated, with no copy and without waiting. Work on the `Mem`
    /// runs after cudarc's work on the slice, and the memory is freed after the last of it.
    ///
    /// # Errors
    ///
    /// If the slice is of another device or context. It is given back.
    pub fn adopt<T: Pod>(&self, mut slice: CudaSlice<T>) -> Result<Mem<T>, Refused<CudaSlice<T>>> {
        let address = match self.wait_for_slice(&mut slice) {
            Ok(address) => Native::Address(address),
            Err(error) => {
                return Err(Refused::new(error.context("cannot adopt a CudaSlice"), slice));
            }
        };
        let owner = Arc::new(Adopted::new(slice.context()));
        // SAFETY: the slice is the only way to these elements, and gives them to the owner. Its
        // earlier work becomes the last write before anything can use the `Mem`.
        let adopted =
            unsafe { self.device().adopt(address, slice.len(), Kind::Device, Arc::clone(&owner)) };
        let mem = match adopted {
            Ok(mem) => mem,
            Err(refused) => return Err(Refused::new(refused.into(), slice)),
        };
        owner.take(slice);
        mem.region.tracker.record(Access::Write, &self.timeline().fence(), Queued::All);
        Ok(mem)
    }

    fn check_neither_captures(&self, other: &CudaStream) -> Result<()> {
        let capturing = |stream: &CudaStream| work::is_capturing(stream).map_err(from_cudarc);
        if capturing(&self.theirs)? || capturing(other)? {
            return Err(Error::invalid(
                "a stream is capturing a graph, whose runs no Mem can track",
            ));
        }
        Ok(())
    }

    /// Puts this stream behind all work on `slice`, and gives its address.
    fn wait_for_slice<T>(&self, slice: &mut CudaSlice<T>) -> Result<u64> {
        check_context(self.device(), slice.context())?;
        let own = Arc::clone(slice.stream());
        self.launch(|_| {
            self.check_neither_captures(&own)?;
            // On the slice's own stream, this waits for its work on every other.
            let (address, _) = slice.device_ptr_mut(&own);
            self.theirs.join(&own).map_err(from_cudarc)?;
            Ok(address)
        })
    }
}

impl Deref for SharedStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.ours
    }
}

fn check_context(device: &Device, context: &CudaContext) -> Result<()> {
    if context.cu_ctx().cast() == device.raw_context() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "it is not of the primary context of {device}; use CudaContext::new"
    )))
}

fn from_cudarc(error: DriverError) -> Error {
    Error::new(ErrorKind::Driver, "the CUDA driver refused").with_call("cudarc", error.0 as u32)
}
