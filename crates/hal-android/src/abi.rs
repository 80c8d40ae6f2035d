//! The NDK's structures.

use std::ffi::c_void;

/// `AHardwareBuffer_Desc`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Description {
    pub(crate) width: u32,
    pub(crate) height: u32,
    pub(crate) layers: u32,
    pub(crate) format: u32,
    pub(crate) usage: u64,
    /// In pixels.
    pub(crate) stride: u32,
    pub(crate) reserved: u32,
    pub(crate) more_reserved: u64,
}

/// `AHardwareBuffer_Plane`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct LockedPlane {
    pub(crate) address: *mut c_void,
    /// The bytes from one sample to the next.
    pub(crate) step: u32,
    pub(crate) pitch: u32,
}

/// `AHardwareBuffer_Planes`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct LockedPlanes {
    pub(crate) count: u32,
    pub(crate) planes: [LockedPlane; 4],
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::mem::offset_of;

    use ndk_sys::{AHardwareBuffer_Desc, AHardwareBuffer_Plane, AHardwareBuffer_Planes};

    use super::*;

    macro_rules! assert_same {
        ($ours:ty, $theirs:ty, $($field:ident = $their_field:ident),*) => {
            assert_eq!(std::alloc::Layout::new::<$ours>(), std::alloc::Layout::new::<$theirs>());
            $(assert_eq!(offset_of!($ours, $field), offset_of!($theirs, $their_field));)*
        };
    }

    #[test]
    fn the_structures_are_the_ndks() {
        assert_same!(
            Description,
            AHardwareBuffer_Desc,
            width = width,
            height = height,
            layers = layers,
            format = format,
            usage = usage,
            stride = stride
        );
        assert_same!(
            LockedPlane,
            AHardwareBuffer_Plane,
            address = data,
            step = pixelStride,
            pitch = rowStride
        );
        assert_same!(LockedPlanes, AHardwareBuffer_Planes, count = planeCount, planes = planes);
    }
}
