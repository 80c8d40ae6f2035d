//! cudarc's memory as an end of memhal's copies, for the length of a call.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice};
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Access, Kind, Native, Result};

use super::{SharedStream, check_context, from_cudarc};
use crate::api::{Mem, View, ViewMut};
use crate::driver::Pending;
use crate::order::Queued;

/// Memory that is only borrowed. It never leaves this file, so its drop always runs.
struct Borrowed<T>(Vec<Mem<T>>);

impl<T> Borrowed<T> {
    fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(|mem| {
            let work = mem.region.tracker.all_work();
            work.wait().and(work.outcome())
        })
    }
}

impl<T> Drop for Borrowed<T> {
    fn drop(&mut self) {
        self.0.iter().for_each(|mem| _ = mem.region.tracker.all_work().wait());
    }
}

impl SharedStream {
    /// Lets `body` read cudarc's memory as it reads memhal's own, with no copy.
    ///
    /// The work that `body` makes or queues runs after cudarc's work on `slices`, and has ended when this
    /// returns.
    ///
    /// ```no_run
    /// use cudarc::driver::CudaContext;
    /// use memhal::cudarc_019::SharedStream;
    ///
    /// let theirs = CudaContext::new(0)?.new_stream()?;
    /// let stream = SharedStream::new(theirs.clone())?;
    /// let mut slice = theirs.alloc_zeros::<u8>(3)?;
    /// stream.borrow_mut(&mut [slice.as_view_mut()], |mut views| views[0].copy_from(&[1, 2, 3]))?;
    /// assert_eq!(stream.borrow(&[slice.as_view()], |views| views[0].to_vec())?, [1, 2, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// What `body` returns, or a failure of its work. [`InvalidArgument`] for a slice of another context,
    /// and while its stream or this one captures a graph.
    pub fn borrow<T: Pod, R>(
        &self,
        slices: &[CudaView<'_, T>],
        body: impl FnOnce(Vec<View<'_, T>>) -> Result<R>,
    ) -> Result<R> {
        let streams = slices.iter().map(|slice| Arc::clone(slice.stream())).collect();
        let find = || slices.iter().map(|it| (it.device_ptr(it.stream()).0, it.len())).collect();
        // SAFETY: the slices are borrowed for the whole call, and `body` gets views that only read.
        let borrowed = unsafe { self.wrap(streams, find)? };
        let value = body(borrowed.0.iter().map(View::from).collect())?;
        borrowed.wait().map(|()| value)
    }

    /// Lets `body` write cudarc's memory as it writes memhal's own. See [`borrow`](Self::borrow).
    ///
    /// # Errors
    ///
    /// As for [`borrow`](Self::borrow).
    pub fn borrow_mut<T: Pod, R>(
        &self,
        slices: &mut [CudaViewMut<'_, T>],
        body: impl FnOnce(Vec<ViewMut<'_, T>>) -> Result<R>,
    ) -> Result<R> {
        let streams = slices.iter().map(|slice| Arc::clone(slice.stream())).collect();
        let locate = |slice: &mut CudaViewMut<'_, T>| {
            let (stream, len) = (Arc::clone(slice.stream()), slice.len());
            (slice.device_ptr_mut(&stream).0, len)
        };
        // SAFETY: the slices are borrowed exclusively for the whole call.
        let mut borrowed =
            unsafe { self.wrap(streams, || slices.iter_mut().map(locate).collect())? };
        let value = body(borrowed.0.iter_mut().map(ViewMut::from).collect())?;
        borrowed.wait().map(|()| value)
    }

    /// Wraps slices of `streams`, behind all their work. `find` gives each one's address and length, and
    /// has its own stream wait for its work on every other.
    ///
    /// # Safety
    ///
    /// The slices are borrowed until the result has been dropped.
    unsafe fn wrap<T: Pod>(
        &self,
        mut streams: Vec<Arc<CudaStream>>,
        find: impl FnOnce() -> Vec<(u64, usize)>,
    ) -> Result<Borrowed<T>> {
        streams.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let slices = self.launch(|_| {
            for stream in &streams {
                check_context(self.device(), stream.context())?;
                self.check_neither_captures(stream)?;
            }
            let slices = find();
            streams.iter().try_for_each(|stream| self.theirs.join(stream)).map_err(from_cudarc)?;
            Ok(slices)
        })?;
        let (fence, mut borrowed) = (self.timeline().fence(), Borrowed(Vec::new()));
        for (address, len) in slices {
            // SAFETY: the caller's terms. Its earlier work becomes the last write before anything uses it.
            let mem =
                unsafe { self.device().adopt(Native::Address(address), len, Kind::Device, ()) }?;
            mem.region.tracker.record(Access::Write, &fence, Queued::All);
            borrowed.0.push(mem);
        }
        Ok(borrowed)
    }
}
