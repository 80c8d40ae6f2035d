//! One allocation.

use std::any::Any;
use std::ops::Range;
#[cfg(unix)]
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use crate::{Error, Result};

bitflags::bitflags! {
    /// What sets a buffer apart from plain memory.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct BufferFlags: u32 {
        /// It held only zeros when it was made. In a reserved range, so does each part committed.
        const ZEROED = 1 << 0;
        /// The driver orders it as one unit: no part may be written while another is in use.
        const INDIVISIBLE = 1 << 1;
        /// The CPU reaches it only between [`Buffer::begin_cpu_access`] and
        /// [`Buffer::end_cpu_access`]. It is treated as indivisible too.
        #[doc(alias = "map", alias = "unmap")]
        const BRACKETED = 1 << 2;
        /// Dropping it never waits for a device, so it needs no thread of its own.
        const QUICK_FREE = 1 << 3;
        /// Nothing may write it: not the CPU, a copy, a fill or a kernel.
        ///
        /// A dma-buf whose descriptor is not open for writing is such a buffer, and is mapped for
        /// reading only. A backend that [attaches](crate::Allocator::attach) one sets this flag on
        /// the attachment.
        const READ_ONLY = 1 << 4;
        /// It is an attachment whose device sees what the CPU writes, but may read stale data after
        /// another device has written the memory.
        const COHERENT_WITH_CPU_ONLY = 1 << 5;
        /// Dropping it waits for all work on the device, and holds up every other thread's calls to the
        /// driver meanwhile. memhal puts that off while the device is in use.
        const STALLING_FREE = 1 << 6;
        /// It can be [exported](Buffer::export). It must be [`ZEROED`](Self::ZEROED) too, so that no earlier
        /// owner's bytes leave the process.
        const SHAREABLE = 1 << 7;
        /// Its device uses it only between [`Buffer::begin_device_access`] and
        /// [`Buffer::end_device_access`], and nothing else writes it meanwhile.
        const DEVICE_BRACKETED = 1 << 8;
    }
}

/// How memory is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// It is only read.
    Read,
    /// It is written, and may be read.
    Write,
}

/// What a device's own API calls a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Native {
    /// The address of its first byte, as kernels see it.
    Address(u64),
    /// An opaque handle, such as a `cl_mem`, as an integer with exposed provenance.
    Handle(usize),
}

/// Where managed pages can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Location {
    /// In the host's memory.
    Host,
    /// In the device's memory.
    Device,
}

/// How managed memory will be used. Advice changes speed, never contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Advice {
    /// It is seldom written, so each processor may keep a copy.
    ReadMostly,
    /// Its pages should stay there.
    Prefer(Location),
    /// That processor uses it, and should keep it mapped wherever it is.
    AccessedBy(Location),
    /// Withdraws all advice.
    Normal,
}

/// One allocation, attachment or reserved address range.
///
/// Dropping it releases what the backend acquired, and may block. Whoever queued work on it sees to
/// it that the work has ended first; a CPU bracket may still be open.
///
/// # Safety
///
/// It stands for [`size`](Self::size) bytes that no other buffer reaches, save by attaching,
/// adopting or importing them. Its size, flags and addresses are true and never change.
pub unsafe trait Buffer: Any + Send + Sync {
    /// Its length in bytes: at least what was asked for.
    fn size(&self) -> usize;

    /// What sets it apart from plain memory.
    fn flags(&self) -> BufferFlags {
        BufferFlags::empty()
    }

    /// Where the CPU reads and writes it whenever no conflicting work runs, if there is such a
    /// place. Memory that the CPU may borrow has one, unless it is bracketed and may move.
    fn host_address(&self) -> Option<NonNull<u8>>;

    /// What kernels take, or `None` if they cannot reach it.
    fn native(&self) -> Option<Native>;

    /// Hands a [bracketed](BufferFlags::BRACKETED) buffer to the CPU, and says where it is.
    ///
    /// While it is open for reading, queues may still read the buffer. It waits for no other work.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the buffer is not bracketed. Also if the driver
    /// cannot map it.
    ///
    /// # Safety
    ///
    /// No bracket is open, and no queued work conflicts with `access` until this one ends.
    #[doc(alias = "map")]
    unsafe fn begin_cpu_access(&self, _access: Access) -> Result<NonNull<u8>> {
        Err(Error::unsupported("this buffer has no CPU bracket"))
    }

    /// Takes the buffer back from the CPU. On return any queue may use it.
    ///
    /// # Errors
    ///
    /// If the driver cannot unmap the buffer. The bracket is then still open.
    ///
    /// # Safety
    ///
    /// A bracket is open for `access`, and its address is not used again.
    #[doc(alias = "unmap")]
    unsafe fn end_cpu_access(&self, _access: Access) -> Result<()> {
        Ok(())
    }

    /// Hands a [device-bracketed](BufferFlags::DEVICE_BRACKETED) buffer to its device. On return any
    /// queue may use it. It waits for no other work.
    ///
    /// # Errors
    ///
    /// If the driver cannot take the buffer.
    ///
    /// # Safety
    ///
    /// The device does not have it already.
    #[doc(alias = "acquire")]
    unsafe fn begin_device_access(&self) -> Result<()> {
        Ok(())
    }

    /// Takes the buffer back from its device. On return others see what the device wrote.
    ///
    /// # Errors
    ///
    /// If the driver cannot give the buffer up. The device then still has it.
    ///
    /// # Safety
    ///
    /// The device has it, and its work on it has ended.
    #[doc(alias = "release")]
    unsafe fn end_device_access(&self) -> Result<()> {
        Ok(())
    }

    /// Returns a descriptor of a [shareable](BufferFlags::SHAREABLE) buffer, for
    /// [`import`](crate::Allocator::import). It keeps the memory alive, and is closed on exec.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the buffer is not shareable. After any error the
    /// buffer is as it was.
    ///
    /// # Safety
    ///
    /// No work, borrow or attachment uses the buffer. After an export for [`Access::Read`], it is only dropped.
    #[cfg(unix)]
    unsafe fn export(&self, _access: Access) -> Result<OwnedFd> {
        Err(Error::unsupported("this buffer is not shareable"))
    }

    /// Returns true if no implicit fence that conflicts with `access` is pending. It never waits.
    ///
    /// Implicit fences are those that other drivers keep on a shared buffer, as on a dma-buf, for
    /// work that memhal did not queue. Most buffers have none.
    ///
    /// # Errors
    ///
    /// If the system cannot report the state of the fences.
    fn poll_implicit_fences(&self, _access: Access) -> Result<bool> {
        Ok(true)
    }

    /// Blocks until the [implicit fences](Self::poll_implicit_fences) that conflict with `access`
    /// have signalled.
    ///
    /// # Errors
    ///
    /// If the system cannot wait for them. They may then still be pending.
    fn wait_implicit_fences(&self, _access: Access) -> Result<()> {
        Ok(())
    }

    /// Advises the driver on part of a managed buffer.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the buffer is not managed memory, or the driver
    /// does not take this advice.
    ///
    /// # Safety
    ///
    /// `range` is within the buffer.
    unsafe fn advise(&self, _range: Range<usize>, _advice: Advice) -> Result<()> {
        Err(Error::unsupported("only managed memory takes advice"))
    }

    /// Puts memory behind part of a reserved range, for this device and for its peers, present and
    /// future.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the device is full, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the buffer is not a reserved range. After an
    /// error none of `range` is committed.
    ///
    /// # Safety
    ///
    /// `range` is within the buffer, wholly uncommitted, and its ends are multiples of the
    /// [granularity](crate::DeviceInfo::granularity).
    unsafe fn commit(&self, _range: Range<usize>) -> Result<()> {
        Err(Error::unsupported("this buffer is not a reserved range"))
    }

    /// Gives back the memory behind part of a reserved range. It may block.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the buffer is not a reserved range. After any
    /// error all of `range` is still committed.
    ///
    /// # Safety
    ///
    /// `range` is exactly what one call of [`commit`](Self::commit) took, and no work uses it.
    unsafe fn decommit(&self, _range: Range<usize>) -> Result<()> {
        Err(Error::unsupported("this buffer is not a reserved range"))
    }
}

impl dyn Buffer {
    /// The backend's own type, or `None` for a buffer of another backend.
    pub fn downcast_ref<T: Buffer>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}
