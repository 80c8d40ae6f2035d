//! Classifies the source and the destination of a copy, as seen from the device that makes it.

use cudarc::driver::sys::CUdeviceptr;
use hal::{Buffer, BufferFlags, Place, Support};

use crate::buffer::{CudaBuffer, MemoryType};
use crate::choice::Direction;
use crate::gpu::Gpu;
use crate::kernel::{self, KernelCopy};

/// Where one end of a copy is, seen from the device that copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Locality {
    /// Its own memory, or managed memory.
    Local,
    /// Another device's memory.
    Peer,
    /// Host memory that the driver has locked.
    Pinned,
    /// Host memory that the driver copies with the CPU.
    Pageable,
}

/// One end of a copy.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint {
    pub(crate) locality: Locality,
    /// The address for the driver's copies.
    pub(crate) address: CUdeviceptr,
    /// The address for this device's copy kernel, if the kernel reaches the whole buffer.
    kernel_address: Option<CUdeviceptr>,
}

impl Endpoint {
    #[inline]
    fn new(gpu: &Gpu, place: Place<'_>) -> Option<Self> {
        let (host, offset) = match place {
            Place::Host(address) => (address, 0),
            Place::Buffer(buffer, offset) => match buffer.downcast_ref() {
                Some(buffer) => return Self::within(gpu, buffer, offset as u64),
                None if buffer.flags().contains(BufferFlags::BRACKETED) => return None,
                None => (buffer.host_address()?, offset),
            },
        };
        let address = host.as_ptr().expose_provenance().wrapping_add(offset) as CUdeviceptr;
        Some(Self { locality: Locality::Pageable, address, kernel_address: None })
    }

    fn within(gpu: &Gpu, buffer: &CudaBuffer, offset: u64) -> Option<Self> {
        let own = buffer.context.device == gpu.context.device;
        // Another library's memory may be from a pool, or pinned for one context only. The driver's
        // copies cope with that; another device's kernel would fault.
        let shared = !buffer.is_adopted();
        let (locality, reached) = match buffer.memory {
            MemoryType::Device if own => (Locality::Local, true),
            MemoryType::Device if gpu.has_peer(&buffer.context) => (Locality::Peer, shared),
            MemoryType::Device => return None,
            MemoryType::Managed => (Locality::Local, own),
            MemoryType::Pinned { on_device } => {
                (Locality::Pinned, own || shared && on_device == Some(buffer.address))
            }
        };
        let reached = reached && kernel::can_address(buffer.size());
        let kernel_address = if reached { buffer.device_address() } else { None };
        let advance = |address: CUdeviceptr| address.wrapping_add(offset);
        Some(Self {
            locality,
            address: advance(buffer.address),
            kernel_address: kernel_address.map(advance),
        })
    }

    fn is_on_host(self) -> bool {
        matches!(self.locality, Locality::Pinned | Locality::Pageable)
    }
}

/// The two ends of a copy that a device can make.
#[derive(Clone, Copy)]
pub(crate) struct Route<'a> {
    pub(crate) dst: Endpoint,
    pub(crate) src: Endpoint,
    /// `None` if the kernel is not loaded, or does not reach both ends.
    pub(crate) by_kernel: Option<KernelCopy<'a>>,
}

impl<'a> Route<'a> {
    #[inline]
    pub(crate) fn new(gpu: &'a Gpu, dst: Place<'_>, src: Place<'_>) -> Option<Self> {
        let (dst, src) = (Endpoint::new(gpu, dst)?, Endpoint::new(gpu, src)?);
        let by_kernel = match (&gpu.kernel, dst.kernel_address, src.kernel_address) {
            (Some(kernel), Some(dst), Some(src)) => Some(KernelCopy { kernel, dst, src }),
            _ => None,
        };
        Some(Self { dst, src, by_kernel })
    }

    pub(crate) fn support(&self) -> Support {
        if self.driver_blocks() && self.by_kernel.is_none() {
            Support::Blocking
        } else {
            Support::Queued
        }
    }

    /// Whether the driver's own copies block the calling thread.
    pub(crate) fn driver_blocks(&self) -> bool {
        self.is_pageable() || self.dst.is_on_host() && self.src.is_on_host()
    }

    pub(crate) fn is_within_pinned(&self) -> bool {
        self.dst.locality == Locality::Pinned && self.src.locality == Locality::Pinned
    }

    pub(crate) fn is_pageable(&self) -> bool {
        self.dst.locality == Locality::Pageable || self.src.locality == Locality::Pageable
    }

    pub(crate) fn direction(&self) -> Direction {
        match (self.dst.locality, self.src.locality) {
            _ if self.driver_blocks() => Direction::WithinHost,
            (Locality::Local, Locality::Local) => Direction::WithinDevice,
            (Locality::Local, _) => Direction::ToDevice,
            _ => Direction::FromDevice,
        }
    }
}
