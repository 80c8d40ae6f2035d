//! What cudarc takes in place of a `CudaSlice`.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use hal::Access;

use super::SharedStream;
use super::work::CudarcWork;
use crate::order::{ExternalHandle, ExternalWork, Fence, Queued};
use crate::storage::Span;
use crate::sys::fork;

/// Memory lent to cudarc for reading, by [`SharedStream::read`].
///
/// It implements cudarc's [`DevicePtr`] and is a kernel argument, on any stream of the shared
/// stream's `CudaContext`. Dropping it never waits. Forgetting it is harmless: the memory's next use
/// still waits for cudarc's work.
pub struct ReadGuard<'a, T>(LentMemory<'a>, PhantomData<&'a [T]>);

/// Memory lent to cudarc for writing, by [`SharedStream::write`].
///
/// It implements cudarc's [`DevicePtrMut`] too, and is otherwise like a [`ReadGuard`].
pub struct WriteGuard<'a, T>(LentMemory<'a>, PhantomData<&'a mut [T]>);

/// The untyped heart of both guards.
pub(super) struct LentMemory<'a> {
    span: Span<'a>,
    address: CUdeviceptr,
    primary: &'a Arc<CudaStream>,
    /// The tracker owns it, so a forgotten guard keeps nothing of the driver alive. Only a use that
    /// conflicts with the borrow behind `span` can end it. Empty memory has none.
    work: Weak<CudarcWork>,
    fence: ExternalHandle,
    began_in_capture: bool,
}

impl<'a> LentMemory<'a> {
    /// `stream` has been ordered after the hazards of `span`.
    pub(super) fn new(
        stream: &'a SharedStream,
        span: Span<'a>,
        access: Access,
        address: u64,
    ) -> Self {
        let is_tracked = span.tracked().is_some();
        let work = Arc::new(CudarcWork::new(stream, is_tracked.then_some(access)));
        // Untracked memory is only kept alive, for which a read is enough.
        let access = if is_tracked { access } else { Access::Read };
        let fence = Fence::external(work.clone(), access);
        let lent = Self {
            span,
            address,
            primary: stream.as_cudarc(),
            work: Arc::downgrade(&work),
            fence: ExternalHandle::of(&fence),
            began_in_capture: !is_tracked && work.is_capturing(),
        };
        if span.size() > 0
            && let Some(region) = span.region()
        {
            region.tracker.record(access, &fence, Queued::Part);
        }
        lent
    }

    fn use_on<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        let event = self.work.upgrade().and_then(|work| work.begin_call(stream));
        // SAFETY: the work lasts as long as the guard, and holds the event until `forget_uses`.
        let record = event.map(|event| (unsafe { &*Arc::as_ptr(&event) }, stream));
        (self.address, SyncOnDrop::Record(record))
    }

    fn push<'s>(&'s self, launch: &mut LaunchArgs<'s>) {
        match self.work.upgrade() {
            // SAFETY: the work lasts as long as the guard, which the launch borrows.
            Some(work) => unsafe { work.push(launch, &self.address) },
            None => _ = launch.arg(&self.address),
        }
    }

    /// Keeps a guard that is used again and again from growing.
    fn forget_uses(&mut self) {
        if let Some(work) = self.work.upgrade() {
            // SAFETY: whatever referred to a use borrowed `self`.
            unsafe { work.forget_uses() }
        }
    }
}

impl Drop for LentMemory<'_> {
    fn drop(&mut self) {
        if fork::is_child() {
            return;
        }
        if self.began_in_capture && self.work.upgrade().is_some_and(|work| work.is_capturing()) {
            self.fence.cancel();
        } else {
            self.fence.close();
        }
    }
}

/// What the two guards have in common.
macro_rules! readable {
    ($guard:ident) => {
        impl<'a, T> $guard<'a, T> {
            pub(super) fn new(lent: LentMemory<'a>) -> Self {
                Self(lent, PhantomData)
            }
        }

        impl<T> DeviceSlice<T> for $guard<'_, T> {
            fn len(&self) -> usize {
                self.0.span.len::<T>()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.0.primary
            }
        }

        impl<T> DevicePtr<T> for $guard<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                self.0.use_on(stream)
            }
        }

        // SAFETY: it pushes one device address, which the guard keeps valid.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $guard<'_, T>> for LaunchArgs<'a> {
            fn arg(&mut self, guard: &'b $guard<'_, T>) -> &mut Self {
                guard.0.push(self);
                self
            }
        }

        impl<T> fmt::Debug for $guard<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($guard)).field("len", &self.len()).finish_non_exhaustive()
            }
        }
    };
}

readable!(ReadGuard);
readable!(WriteGuard);

impl<T> DevicePtrMut<T> for WriteGuard<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.forget_uses();
        self.0.use_on(stream)
    }
}

// SAFETY: it pushes one device address, which the guard keeps valid.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut WriteGuard<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, guard: &'b mut WriteGuard<'_, T>) -> &mut Self {
        guard.0.forget_uses();
        guard.0.push(self);
        self
    }
}
