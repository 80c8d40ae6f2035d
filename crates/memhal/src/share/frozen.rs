//! Read-only memory that many processes open.

use std::fmt;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bytemuck::Pod;
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Access, Kind, Result};

use super::memory;
use super::message::{Description, Message};
use super::socket::{self, Inbox, Wait};
use crate::api::{Device, Mem, Refused};

/// A handle to memory that nobody writes any more, to clone, send and open.
///
/// The memory lasts while any process has a handle or has it open, so it outlives its maker. It counts in
/// no process's budget. A handle needs no driver until it is opened.
///
/// ```
/// use std::os::unix::net::UnixStream;
///
/// use memhal::share::Frozen;
/// use memhal::{AllocOptions, Device, Kind};
///
/// # let (to_worker, to_server) = UnixStream::pair()?;
/// let device = Device::open("host")?;
/// let mut weights = device.alloc::<f32>(3, AllocOptions::new(Kind::Device).shareable())?;
/// weights.copy_from_slice(&[0.5, 1.5, 2.5])?;
/// Frozen::new(weights)?.send(&to_worker)?;
///
/// // In the worker's process:
/// let weights = Frozen::<f32>::recv(&to_server)?.open()?;
/// assert_eq!(weights.to_vec()?, [0.5, 1.5, 2.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The kernel seals host memory against writing. Device memory has no seal: memhal maps it read-only, but
/// a process that gets the handle is trusted not to map it otherwise.
#[doc(alias = "cudaIpcMemHandle_t", alias = "cuMemExportToShareableHandle", alias = "ipc")]
#[derive(Clone)]
pub struct Frozen<T> {
    description: Description,
    descriptor: Arc<OwnedFd>,
    elements: PhantomData<T>,
}

impl<T: Pod> Frozen<T> {
    /// Waits for the work on `mem`, and freezes it. It copies nothing.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] unless `mem` is all of a [shareable](crate::AllocOptions::shareable) allocation,
    /// and is not empty. After a queued write to it has failed, that failure. The memory is given back.
    #[doc(alias = "freeze", alias = "cudaIpcGetMemHandle")]
    pub fn new(mut mem: Mem<T>) -> Result<Self, Refused<Mem<T>>> {
        // SAFETY: after a success, `mem` is dropped here.
        match unsafe { memory::export(&mut mem, Access::Read) } {
            Ok((description, descriptor)) => Ok(Self::of(description, descriptor)),
            Err(error) => Err(Refused::new(error.context("cannot freeze memory"), mem)),
        }
    }

    /// Sends a handle to whoever calls [`recv`](Self::recv) on the socket's other end.
    ///
    /// The socket can carry other data before and after it.
    ///
    /// # Errors
    ///
    /// [`Io`] if the other side has gone, or the socket's write timeout passes.
    pub fn send(&self, socket: &UnixStream) -> Result<()> {
        let message = Message::Frozen(self.description.clone());
        socket::send(socket, &message, &[self.as_fd()], Wait::ForRoom)
            .map_err(|error| error.context("cannot send frozen memory"))
    }

    /// Blocks until a handle arrives.
    ///
    /// # Errors
    ///
    /// [`Io`] if the other side has gone, or the socket's read timeout passes. [`InvalidArgument`] if something
    /// else arrives, or the elements are not `T`. [`Unsupported`] for a later format than this release's.
    pub fn recv(socket: &UnixStream) -> Result<Self> {
        let received =
            Inbox::default().recv(socket).and_then(|(message, mut descriptors)| {
                match (message, descriptors.pop()) {
                    (Message::Frozen(description), Some(descriptor)) => {
                        description.check_element::<T>().map(|()| Self::of(description, descriptor))
                    }
                    (other, _) => Err(other.unexpected()),
                }
            });
        received.map_err(|error| error.context("cannot receive frozen memory"))
    }

    /// Maps the memory, read-only, on the device that has it. That device is found by its UUID.
    ///
    /// # Errors
    ///
    /// [`Unavailable`] if this process does not see that device. Otherwise as for [`open_on`](Self::open_on).
    #[doc(alias = "cudaIpcOpenMemHandle", alias = "cuMemImportFromShareableHandle")]
    pub fn open(&self) -> Result<Mem<T>> {
        let device = self.description.find_device();
        self.open_on(&device.map_err(|error| error.context("cannot open frozen memory"))?)
    }

    /// Maps the memory, read-only, on `device`, which may be the same GPU under another API.
    ///
    /// [`Kind::Host`] memory belongs to the host device whichever device is named, and can then be
    /// [attached](Mem::attach).
    ///
    /// # Errors
    ///
    /// [`Unsupported`] without [`IMPORT_MEMORY`](crate::Capabilities::IMPORT_MEMORY). [`InvalidArgument`] if the
    /// memory is on another device, or the descriptor is not what its message said.
    pub fn open_on(&self, device: &Device) -> Result<Mem<T>> {
        let opened = self.description.import(device, self.as_fd(), Access::Read);
        opened.map_err(|error| error.context("cannot open frozen memory"))
    }

    /// Returns the number of elements, which is never zero.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.description.len
    }

    /// Returns the kind of memory: [`Kind::Device`] or [`Kind::Host`].
    pub fn kind(&self) -> Kind {
        self.description.kind
    }

    /// Returns the bytes behind the [descriptor](AsFd), which another API's import asks for.
    pub fn allocation_size(&self) -> usize {
        self.description.size
    }

    fn of(description: Description, descriptor: OwnedFd) -> Self {
        Self { description, descriptor: Arc::new(descriptor), elements: PhantomData }
    }
}

/// A GPU's memory has an opaque descriptor, such as Vulkan imports, and the host's has a sealed memfd.
impl<T> AsFd for Frozen<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl<T> fmt::Debug for Frozen<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Description { len, kind, .. } = &self.description;
        f.debug_struct("Frozen").field("len", len).field("kind", kind).finish_non_exhaustive()
    }
}
