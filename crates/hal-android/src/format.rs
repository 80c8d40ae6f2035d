//! What a hardware buffer holds, and who may use it.

/// The `AHARDWAREBUFFER_FORMAT_*` of a hardware buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Format {
    /// `R8G8B8A8_UNORM`.
    Rgba8 = 1,
    /// `R8G8B8X8_UNORM`.
    Rgbx8 = 2,
    /// `R8G8B8_UNORM`.
    Rgb8 = 3,
    /// `R5G6B5_UNORM`.
    Rgb565 = 4,
    /// `R16G16B16A16_FLOAT`.
    Rgba16f = 22,
    /// `BLOB`. Plain bytes: the width is their number, and the height is 1.
    Blob = 33,
    /// `Y8Cb8Cr8_420`. The phone chooses among NV12, NV21 and I420.
    Yuv420 = 35,
    /// `YCbCr_P010`.
    P010 = 54,
    /// `R8_UNORM`.
    Gray8 = 56,
    /// `R16_UINT`.
    Gray16 = 57,
}

impl Format {
    pub(crate) fn from_code(code: u32) -> Option<Self> {
        use Format::*;
        /// Cameras also give NV21 and YV12 by their own codes, which lock as any other 4:2:0 does.
        const OTHER_420: [u32; 2] = [0x11, u32::from_le_bytes(*b"YV12")];
        let all = [Rgba8, Rgbx8, Rgb8, Rgb565, Rgba16f, Blob, Yuv420, P010, Gray8, Gray16];
        all.into_iter()
            .find(|&format| format as u32 == code)
            .or(OTHER_420.contains(&code).then_some(Yuv420))
    }

    pub(crate) fn is_yuv(self) -> bool {
        matches!(self, Self::Yuv420 | Self::P010)
    }

    /// The bytes of a pixel, or of one sample of YUV.
    pub(crate) fn unit(self) -> usize {
        match self {
            Self::Blob | Self::Yuv420 | Self::Gray8 => 1,
            Self::Rgb565 | Self::P010 | Self::Gray16 => 2,
            Self::Rgb8 => 3,
            Self::Rgba8 | Self::Rgbx8 => 4,
            Self::Rgba16f => 8,
        }
    }
}

bitflags::bitflags! {
    /// The `AHARDWAREBUFFER_USAGE_*` of a hardware buffer. `from_bits_retain` takes a vendor's own.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Usage: u64 {
        /// The CPU reads it now and then.
        const CPU_READ_RARELY = 0x2;
        /// The CPU reads it often, so it should be cached.
        const CPU_READ_OFTEN = 0x3;
        /// The CPU writes it now and then.
        const CPU_WRITE_RARELY = 0x20;
        /// The CPU writes it often.
        const CPU_WRITE_OFTEN = 0x30;
        /// The GPU reads it as a texture.
        const GPU_SAMPLED_IMAGE = 0x100;
        /// The GPU draws into it.
        const GPU_FRAMEBUFFER = 0x200;
        /// The display shows it.
        const COMPOSER_OVERLAY = 0x800;
        /// Only protected hardware may see it. memhal refuses such a buffer.
        const PROTECTED_CONTENT = 0x4000;
        /// A video encoder reads it.
        const VIDEO_ENCODE = 0x1_0000;
        /// The GPU reads and writes it as a buffer.
        const GPU_DATA_BUFFER = 0x100_0000;
    }
}

#[cfg(all(test, target_os = "linux", target_pointer_width = "64"))]
mod tests {
    use ndk_sys::{AHardwareBuffer_Format as F, AHardwareBuffer_UsageFlags as U};

    use super::*;

    #[test]
    fn the_codes_are_the_ndks() {
        for (ours, theirs) in [
            (Format::Rgba8, F::AHARDWAREBUFFER_FORMAT_R8G8B8A8_UNORM),
            (Format::Rgbx8, F::AHARDWAREBUFFER_FORMAT_R8G8B8X8_UNORM),
            (Format::Rgb8, F::AHARDWAREBUFFER_FORMAT_R8G8B8_UNORM),
            (Format::Rgb565, F::AHARDWAREBUFFER_FORMAT_R5G6B5_UNORM),
            (Format::Rgba16f, F::AHARDWAREBUFFER_FORMAT_R16G16B16A16_FLOAT),
            (Format::Blob, F::AHARDWAREBUFFER_FORMAT_BLOB),
            (Format::Yuv420, F::AHARDWAREBUFFER_FORMAT_Y8Cb8Cr8_420),
            (Format::P010, F::AHARDWAREBUFFER_FORMAT_YCbCr_P010),
            (Format::Gray8, F::AHARDWAREBUFFER_FORMAT_R8_UNORM),
            (Format::Gray16, F::AHARDWAREBUFFER_FORMAT_R16_UINT),
        ] {
            assert_eq!(Format::from_code(theirs.0), Some(ours));
        }
        for (ours, theirs) in [
            (Usage::CPU_READ_RARELY, U::AHARDWAREBUFFER_USAGE_CPU_READ_RARELY),
            (Usage::CPU_READ_OFTEN, U::AHARDWAREBUFFER_USAGE_CPU_READ_OFTEN),
            (Usage::CPU_WRITE_RARELY, U::AHARDWAREBUFFER_USAGE_CPU_WRITE_RARELY),
            (Usage::CPU_WRITE_OFTEN, U::AHARDWAREBUFFER_USAGE_CPU_WRITE_OFTEN),
            (Usage::GPU_SAMPLED_IMAGE, U::AHARDWAREBUFFER_USAGE_GPU_SAMPLED_IMAGE),
            (Usage::GPU_FRAMEBUFFER, U::AHARDWAREBUFFER_USAGE_GPU_FRAMEBUFFER),
            (Usage::COMPOSER_OVERLAY, U::AHARDWAREBUFFER_USAGE_COMPOSER_OVERLAY),
            (Usage::PROTECTED_CONTENT, U::AHARDWAREBUFFER_USAGE_PROTECTED_CONTENT),
            (Usage::VIDEO_ENCODE, U::AHARDWAREBUFFER_USAGE_VIDEO_ENCODE),
            (Usage::GPU_DATA_BUFFER, U::AHARDWAREBUFFER_USAGE_GPU_DATA_BUFFER),
        ] {
            assert_eq!(ours.bits(), theirs.0);
        }
    }
}
