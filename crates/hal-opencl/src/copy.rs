//! Choosing the command that makes a copy, and enqueuing it.

use std::ffi::c_void;

use hal::{BufferFlags, Capabilities, Error, Place, Result, Rows, Support};
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING, cl_bool};

use crate::buffer::{BufferOffset, DeviceBuffer};
use crate::command::{Command, enqueue};
use crate::context::Context;
use crate::handle::{ClQueue, Handle};
use crate::kernels;
use crate::pinned::PinnedBuffer;

/// Where a copy starts in host memory.
#[derive(Clone, Copy)]
pub(crate) struct HostAddress {
    pub(crate) address: *mut u8,
    pub(crate) kind: HostKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HostKind {
    /// The device reaches it by itself: it is pinned, or the device shares the host's memory.
    Direct,
    /// A discrete device's driver stages it, on the caller's thread.
    Pageable,
    /// It may be gone soon after the call, so every command on it blocks.
    Borrowed,
}

enum Endpoint<'a> {
    Buffer(BufferOffset<'a>),
    Host(HostAddress),
}

impl<'a> Endpoint<'a> {
    fn new(context: &Context, place: Place<'a>) -> Option<Self> {
        let (buffer, offset) = match place {
            Place::Buffer(buffer, offset) => (buffer, offset),
            Place::Host(address) => {
                let address = address.as_ptr();
                return Some(Self::Host(HostAddress { address, kind: HostKind::Borrowed }));
            }
        };
        if let Some(buffer) = DeviceBuffer::of(context, buffer) {
            return Some(Self::Buffer(buffer.at(offset)));
        }
        if buffer.flags().contains(BufferFlags::BRACKETED) {
            return None;
        }
        let address = buffer.host_address()?.as_ptr().wrapping_add(offset);
        let is_direct = PinnedBuffer::is_of(context, buffer)
            || context.adapter.info.has(Capabilities::SHARES_HOST_MEMORY);
        let kind = if is_direct { HostKind::Direct } else { HostKind::Pageable };
        Some(Self::Host(HostAddress { address, kind }))
    }
}

/// The command that makes a copy, with its two ends, destination first.
#[derive(Clone, Copy)]
pub(crate) enum CopyPlan<'a> {
    Write(BufferOffset<'a>, HostAddress),
    Read(HostAddress, BufferOffset<'a>),
    Copy(BufferOffset<'a>, BufferOffset<'a>),
    Kernel(BufferOffset<'a>, BufferOffset<'a>),
}

impl<'a> CopyPlan<'a> {
    /// Returns `None` if OpenCL cannot copy between these places, or if the CPU does it better: an
    /// attachment is host memory too.
    pub(crate) fn new(context: &Context, dst: Place<'a>, src: Place<'a>) -> Option<Self> {
        match (Endpoint::new(context, dst)?, Endpoint::new(context, src)?) {
            (Endpoint::Buffer(dst), Endpoint::Buffer(src)) => match Self::between(dst, src) {
                Self::Kernel(..) if src.buffer.restrictions.no_kernel_reads => None,
                plan => Some(plan),
            },
            (Endpoint::Buffer(dst), Endpoint::Host(src)) if !dst.buffer.is_attachment() => {
                Some(Self::Write(dst, src))
            }
            (Endpoint::Host(dst), Endpoint::Buffer(src)) if !src.buffer.is_attachment() => {
                Some(Self::Read(dst, src))
            }
            _ => None,
        }
    }

    /// As [`Self::new`], with an error in place of `None`.
    pub(crate) fn require(context: &Context, dst: Place<'a>, src: Place<'a>) -> Result<Self> {
        Self::new(context, dst, src)
            .ok_or_else(|| Error::unsupported("no OpenCL command copies between these places"))
    }

    pub(crate) fn between(dst: BufferOffset<'a>, src: BufferOffset<'a>) -> Self {
        if dst.buffer.restrictions.kernels_only || src.buffer.restrictions.kernels_only {
            Self::Kernel(dst, src)
        } else {
            Self::Copy(dst, src)
        }
    }

    fn host_kind(self) -> Option<HostKind> {
        match self {
            Self::Write(_, host) | Self::Read(host, _) => Some(host.kind),
            Self::Copy(..) | Self::Kernel(..) => None,
        }
    }

    pub(crate) fn uses_borrowed_memory(self) -> bool {
        self.host_kind() == Some(HostKind::Borrowed)
    }

    /// Returns true if the driver refuses this read or write, so that it needs a staging buffer.
    pub(crate) fn needs_staging(self) -> bool {
        match self {
            Self::Write(end, _) | Self::Read(_, end) => end.buffer.restrictions.no_host_transfers,
            Self::Copy(..) | Self::Kernel(..) => false,
        }
    }

    pub(crate) fn support(self) -> Support {
        match self.host_kind() {
            None | Some(HostKind::Direct) if !self.needs_staging() => Support::Queued,
            _ => Support::Blocking,
        }
    }

    /// Returns true if a flat copy is made by a blocking command.
    ///
    /// NVIDIA's driver hands a queued read of pageable memory to another thread, which doubles the
    /// time of a small one. Long writes are quicker when they block, too.
    pub(crate) fn blocks(self, size: usize) -> bool {
        const LONGEST_QUEUED_WRITE: usize = 64 << 10;
        match self.host_kind() {
            Some(HostKind::Borrowed) => true,
            Some(HostKind::Pageable) => {
                matches!(self, Self::Read(..)) || size > LONGEST_QUEUED_WRITE
            }
            Some(HostKind::Direct) | None => false,
        }
    }

    /// Enqueues a copy of `size` bytes.
    ///
    /// # Safety
    ///
    /// The [terms of use](hal::Memcpy#terms-of-use), and the plan and queue are of `context`.
    pub(crate) unsafe fn enqueue(
        self,
        context: &Context,
        queue: &Handle<ClQueue>,
        size: usize,
    ) -> Result<Command> {
        let blocking = if self.blocks(size) { CL_BLOCKING } else { CL_NON_BLOCKING };
        // SAFETY: the caller keeps both ends alive, in bounds and apart.
        unsafe {
            match self {
                Self::Write(BufferOffset { buffer, offset }, host) => enqueue!(
                    queue,
                    clEnqueueWriteBuffer(buffer.raw(), blocking, offset, size, host.raw())
                ),
                Self::Read(host, BufferOffset { buffer, offset }) => enqueue!(
                    queue,
                    clEnqueueReadBuffer(buffer.raw(), blocking, offset, size, host.raw())
                ),
                Self::Copy(dst, src) => {
                    let (from, to) = (src.buffer.raw(), dst.buffer.raw());
                    enqueue!(queue, clEnqueueCopyBuffer(from, to, src.offset, dst.offset, size))
                }
                Self::Kernel(dst, src) => {
                    let row = Rows { width: size, height: 1, dst_pitch: size, src_pitch: size };
                    kernels::copy(context, queue, dst, src, row)
                }
            }
        }
    }

    /// Enqueues a copy of `rows`.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`].
    #[rustfmt::skip]
    pub(crate) unsafe fn enqueue_rows(
        self,
        context: &Context,
        queue: &Handle<ClQueue>,
        rows: Rows,
    ) -> Result<Command> {
        let Rows { width, height, dst_pitch, src_pitch } = rows;
        let blocking: cl_bool = self.uses_borrowed_memory().into();
        let (start, extent) = ([0; 3], [width, height, 1]);
        let (start, extent) = (start.as_ptr(), extent.as_ptr());
        // SAFETY: the caller keeps both ends alive, in bounds and apart. Each array has three
        // numbers and outlives its call, and a slice pitch of zero means that there is one slice.
        unsafe {
            match self {
                Self::Write(dst, src) => enqueue!(queue, clEnqueueWriteBufferRect(
                    dst.buffer.raw(), blocking, origin(dst, dst_pitch).as_ptr(), start,
                    extent, dst_pitch, 0, src_pitch, 0, src.raw(),
                )),
                Self::Read(dst, src) => enqueue!(queue, clEnqueueReadBufferRect(
                    src.buffer.raw(), blocking, origin(src, src_pitch).as_ptr(), start,
                    extent, src_pitch, 0, dst_pitch, 0, dst.raw(),
                )),
                Self::Copy(dst, src) => enqueue!(queue, clEnqueueCopyBufferRect(
                    src.buffer.raw(), dst.buffer.raw(),
                    origin(src, src_pitch).as_ptr(), origin(dst, dst_pitch).as_ptr(),
                    extent, src_pitch, 0, dst_pitch, 0,
                )),
                Self::Kernel(dst, src) => kernels::copy(context, queue, dst, src, rows),
            }
        }
    }
}

impl HostAddress {
    fn raw(self) -> *mut c_void {
        self.address.cast()
    }
}

/// An offset as a column and a row, which is the form in which drivers look for overlap.
fn origin(start: BufferOffset<'_>, pitch: usize) -> [usize; 3] {
    [start.offset % pitch, start.offset / pitch, 0]
}
