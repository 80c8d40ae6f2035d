//! Granted memory, as kernels take it.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;

#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Error, Native, Result};

use super::{DevicePtr, DevicePtrMut};

/// Memory that a kernel reads. It is good for the work that its [`Launch`](super::Launch) queues,
/// and no other.
#[derive(Clone, Copy)]
pub struct Arg<T> {
    buffer: Native,
    offset: usize,
    len: usize,
    elements: PhantomData<fn() -> T>,
}

/// Where elements are on a device without pointers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferHandle {
    /// The `cl_mem`. Null if there is no element.
    pub raw: *mut c_void,
    /// Where the first element starts in it. A kernel must apply this, since buffers are parts of
    /// larger ones.
    pub byte_offset: u64,
}

impl<T> Arg<T> {
    pub(super) fn new(buffer: Native, offset: usize, len: usize) -> Self {
        Self { buffer, offset, len, elements: PhantomData }
    }

    /// Returns the address of the first element. Null if there is no element.
    ///
    /// # Errors
    ///
    /// [`Unsupported`] on a device without [pointers](crate::Capabilities::POINTERS), such as OpenCL's.
    #[inline]
    pub fn ptr(&self) -> Result<DevicePtr<T>> {
        match self.buffer {
            Native::Address(base) => Ok(DevicePtr::new(base + self.offset as u64)),
            _ => Err(Error::unsupported("this device has no pointers; use Arg::handle")),
        }
    }

    /// Returns the buffer, and the offset of the first element in it.
    ///
    /// # Errors
    ///
    /// [`Unsupported`] on a device with pointers.
    pub fn handle(&self) -> Result<BufferHandle> {
        match self.buffer {
            Native::Handle(raw) => Ok(BufferHandle {
                raw: std::ptr::with_exposed_provenance_mut(raw),
                byte_offset: self.offset as u64,
            }),
            _ => Err(Error::unsupported("this device has no handles; use Arg::ptr")),
        }
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns true if there is no element.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// Memory that a kernel writes, and may read. Otherwise it is like an [`Arg`].
#[derive(Clone, Copy)]
pub struct ArgMut<T>(pub(super) Arg<T>);

impl<T> ArgMut<T> {
    /// Returns the address of the first element. Null if there is no element.
    ///
    /// # Errors
    ///
    /// As for [`Arg::ptr`].
    pub fn ptr(&self) -> Result<DevicePtrMut<T>> {
        self.0.ptr().map(DevicePtr::cast_mut)
    }

    /// Returns the buffer, and the offset of the first element in it.
    ///
    /// # Errors
    ///
    /// As for [`Arg::handle`].
    pub fn handle(&self) -> Result<BufferHandle> {
        self.0.handle()
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns true if there is no element.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T> From<ArgMut<T>> for Arg<T> {
    fn from(written: ArgMut<T>) -> Self {
        written.0
    }
}

impl<T> fmt::Debug for Arg<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arg")
            .field("buffer", &self.buffer)
            .field("offset", &self.offset)
            .field("len", &self.len)
            .finish()
    }
}

impl<T> fmt::Debug for ArgMut<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ArgMut").field(&self.0).finish()
    }
}
