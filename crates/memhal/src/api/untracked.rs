//! Memory whose work the caller orders.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Access, Error, Kind, Result};

use super::{Device, DevicePtr, Mem, Refused, View, ViewMut};
use crate::order::Use;
use crate::storage::Span;
use crate::transfer::{self, Target};

/// A cloneable handle to memory whose work the caller orders.
///
/// It is for what no tracker can see: a cache whose blocks are swapped while kernels and captured graphs
/// use others.
///
/// Operations take it by `&`, as source and as destination. They check bounds and keep the memory
/// alive until their work has ended, but they wait for nothing and nothing waits for them.
///
/// ```
/// use memhal::{Device, Kind};
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// // SAFETY: all work on it is on one stream, which is synchronised before the CPU looks.
/// let cache = unsafe { device.alloc::<u8>(4, Kind::Device)?.into_untracked()? };
/// stream.fill(cache.view_mut(..2)?, 7)?;
/// stream.copy(cache.view_mut(2..)?, cache.view(..2)?)?;
/// stream.synchronize()?;
/// assert_eq!(cache.view(..)?.to_vec()?, [7; 4]);
/// # Ok::<(), memhal::Error>(())
/// ```
pub struct Untracked<T>(Arc<Mem<T>>);

impl<T: Pod> Mem<T> {
    /// Hands the ordering of work over to the caller, after waiting for the work so far.
    ///
    /// # Errors
    ///
    /// [`Unsupported`] where a driver orders the buffer as one unit, and otherwise as for
    /// [`write`](Self::write), except that any kind will do. The memory is given back.
    ///
    /// # Safety
    ///
    /// Through this handle and its clones, no element is written while other work or a CPU borrow
    /// uses it. A captured graph does not keep the memory alive, so a handle outlives its last run.
    pub unsafe fn into_untracked(self) -> Result<Untracked<T>, Refused<Self>> {
        let wait = || transfer::acquire(Target::Caller, Span::of(&self.region), Use::Update);
        match self.region.check_divisible().and_then(|()| wait()) {
            Ok(()) => {
                // A read that failed would otherwise count as a write in `into_tracked`.
                self.region.tracker.clear();
                Ok(Untracked(Arc::new(self)))
            }
            Err(error) => Err(Refused::new(error.context("cannot stop tracking memory"), self)),
        }
    }
}

impl<T: Pod> Untracked<T> {
    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns true if there is no element.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the kind of memory.
    pub fn kind(&self) -> Kind {
        self.0.kind()
    }

    /// Returns the device that the memory was allocated on.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// Returns the address at which its device's kernels find the memory, for life. Null if it is empty.
    ///
    /// # Errors
    ///
    /// As for [`Mem::device_ptr`].
    pub fn device_ptr(&self) -> Result<DevicePtr<T>> {
        View::from(self).device_ptr()
    }

    /// Borrows a range of the elements for reading.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the range is out of bounds.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        View::from(self).view(range)
    }

    /// Borrows a range of the elements for writing.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the range is out of bounds.
    pub fn view_mut(&self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        Span::untracked(&self.0.region).narrow::<T>(range).map(ViewMut::new)
    }

    /// Gives the ordering back to memhal. Later work waits for all that it queued through the handles.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] unless this is the last handle, which is given back.
    pub fn into_tracked(self) -> Result<Mem<T>, Refused<Self>> {
        if let Err(error) = self.0.region.allocation().check(Access::Write) {
            return Err(Refused::new(error, self));
        }
        let mut mem = Arc::try_unwrap(self.0).map_err(|shared| {
            let reason = "cannot track memory again while other handles to it exist";
            Refused::new(Error::invalid(reason), Self(shared))
        })?;
        mem.region.tracker.treat_reads_as_writes();
        Ok(mem)
    }
}

impl<T> Untracked<T> {
    /// The memory, unless it has other handles.
    pub(super) fn only_handle(&mut self) -> Option<&mut Mem<T>> {
        Arc::get_mut(&mut self.0)
    }
}

impl<T> Clone for Untracked<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T: Pod> fmt::Debug for Untracked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        super::view::describe::<T>("Untracked", Span::untracked(&self.0.region), f)
    }
}

impl<'a, T: Pod> From<&'a Untracked<T>> for View<'a, T> {
    fn from(handle: &'a Untracked<T>) -> Self {
        Self::new(Span::untracked(&handle.0.region))
    }
}

impl<'a, T: Pod> From<&'a Untracked<T>> for ViewMut<'a, T> {
    fn from(handle: &'a Untracked<T>) -> Self {
        Self::new(Span::untracked(&handle.0.region))
    }
}
