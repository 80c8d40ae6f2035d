//! Which of ACL's calls may make a copy, and with what arguments.

use std::ffi::c_void;

use hal::{BufferFlags, Place};

use crate::buffer::{Buffer, Space};
use crate::context::Context;
use crate::driver::sys::*;

/// One end of a copy, as the streams of one device see it.
pub(crate) struct Endpoint {
    pub(crate) address: *mut c_void,
    space: Space,
    /// The other device, if it is in one's memory.
    pub(crate) peer: Option<&'static Context>,
}

impl Endpoint {
    fn new(context: &Context, place: Place<'_>) -> Option<Self> {
        let (buffer, offset) = match place {
            Place::Buffer(buffer, offset) => (buffer, offset),
            Place::Host(address) => {
                let (address, space) = (address.as_ptr().cast(), Space::Pageable);
                return Some(Self { address, space, peer: None });
            }
        };
        let (start, space, peer) = match buffer.downcast_ref::<Buffer>() {
            Some(own) => match own.space {
                Space::Device if !context.reaches(own.context) => return None,
                Space::Device => {
                    (own.start.0, Space::Device, Some(own.context).filter(|it| !context.is(it)))
                }
                Space::Locked if !context.is(own.context) => (own.start.0, Space::Pageable, None),
                space => (own.start.0, space, None),
            },
            None if buffer.flags().contains(BufferFlags::BRACKETED) => return None,
            None => (buffer.host_address()?.as_ptr().cast(), Space::Pageable, None),
        };
        Some(Self { address: start.wrapping_byte_add(offset), space, peer })
    }

    fn is_local_device(&self) -> bool {
        self.space == Space::Device && self.peer.is_none()
    }

    fn can_queue(&self, alignment: usize) -> bool {
        self.space != Space::Pageable && self.address.addr().is_multiple_of(alignment)
    }
}

/// A copy that a device's streams can make.
pub(crate) struct Route {
    pub(crate) dst: Endpoint,
    pub(crate) src: Endpoint,
    alignment: usize,
}

impl Route {
    pub(crate) fn between(context: &Context, dst: Place<'_>, src: Place<'_>) -> Option<Self> {
        let route = Self {
            dst: Endpoint::new(context, dst)?,
            src: Endpoint::new(context, src)?,
            alignment: context.chip.copy_alignment,
        };
        // A peer's memory is copied only to or from this device's own.
        (!route.is_peer() || route.dst.is_local_device() || route.src.is_local_device())
            .then_some(route)
    }

    pub(crate) fn is_peer(&self) -> bool {
        self.dst.peer.is_some() || self.src.peer.is_some()
    }

    /// The true direction. Older releases cannot infer it.
    pub(crate) fn kind(&self) -> aclrtMemcpyKind {
        match (self.src.space, self.dst.space) {
            (Space::Device, Space::Device) => ACL_MEMCPY_DEVICE_TO_DEVICE,
            (Space::Device, _) => ACL_MEMCPY_DEVICE_TO_HOST,
            (_, Space::Device) => ACL_MEMCPY_HOST_TO_DEVICE,
            _ => ACL_MEMCPY_HOST_TO_HOST,
        }
    }

    /// ACL forbids a queued copy that is unaligned, pageable or from host to host.
    pub(crate) fn can_queue(&self) -> bool {
        self.dst.can_queue(self.alignment)
            && self.src.can_queue(self.alignment)
            && self.kind() != ACL_MEMCPY_HOST_TO_HOST
    }
}
