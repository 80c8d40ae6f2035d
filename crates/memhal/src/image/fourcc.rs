//! The four-character codes of V4L2 and DRM.

use hal::{Error, Result};

use super::ImageFormat::{self, *};

type Table = &'static [(ImageFormat, &'static [u8; 4])];

const BOTH: Table = &[
    (Rgba8, b"AB24"),
    (Bgra8, b"AR24"),
    (Rgbx8, b"XB24"),
    (Bgrx8, b"XR24"),
    (Yuyv, b"YUYV"),
    (Yvyu, b"YVYU"),
    (Uyvy, b"UYVY"),
    (I420, b"YU12"),
    (Yv12, b"YV12"),
    (Nv12, b"NV12"),
    (Nv21, b"NV21"),
    (Nv16, b"NV16"),
    (Nv24, b"NV24"),
    (P010, b"P010"),
];

const V4L2: Table = &[
    (Rgb8, b"RGB3"),
    (Bgr8, b"BGR3"),
    (Rgb565, b"RGBP"),
    (Gray8, b"GREY"),
    (Gray16, b"Y16 "),
    (BayerBggr, b"BA81"),
    (BayerGbrg, b"GBRG"),
    (BayerGrbg, b"GRBG"),
    (BayerRggb, b"RGGB"),
    (BayerBggr10, b"BG10"),
    (BayerGbrg10, b"GB10"),
    (BayerGrbg10, b"BA10"),
    (BayerRggb10, b"RG10"),
    (BayerBggr12, b"BG12"),
    (BayerGbrg12, b"GB12"),
    (BayerGrbg12, b"BA12"),
    (BayerRggb12, b"RG12"),
    (BayerBggr16, b"BYR2"),
    (BayerGbrg16, b"GB16"),
    (BayerGrbg16, b"GR16"),
    (BayerRggb16, b"RG16"),
];

/// Second codes for the same pixels. Those with an `M` have a buffer for each plane.
const V4L2_SYNONYMS: Table = &[
    (Nv12, b"NM12"),
    (Nv21, b"NM21"),
    (Nv16, b"NM16"),
    (I420, b"YM12"),
    (Yv12, b"YM21"),
    (Bgrx8, b"BGR4"),
    (Gray16, b"Z16 "),
];

/// DRM names the channels of a little-endian word, so from the last byte to the first.
const DRM: Table = &[
    (Rgb8, b"BG24"),
    (Bgr8, b"RG24"),
    (Rgb565, b"RG16"),
    (Gray8, b"R8  "),
    (Gray16, b"R16 "),
    (Rgba16f, b"AB4H"),
];

/// # V4L2 and DRM codes
///
/// A code is the number that those APIs use: `u32::from_le_bytes(*b"NV12")`. The two disagree, so there is no
/// call that takes either. For example, `RG16` is a Bayer mosaic in V4L2, and [`Rgb565`] in DRM.
///
/// ```
/// use memhal::ImageFormat;
///
/// let format = ImageFormat::from_v4l2_fourcc(u32::from_le_bytes(*b"RGB3"))?;
/// assert_eq!(format, ImageFormat::Rgb8);
/// assert_eq!(format.drm_fourcc(), Some(u32::from_le_bytes(*b"BG24")));
/// # Ok::<(), memhal::Error>(())
/// ```
impl ImageFormat {
    /// Returns the format of a `V4L2_PIX_FMT_*` code.
    ///
    /// A code such as `NV12M` gives the same format as `NV12`. That its planes lie in
    /// [separate buffers](super::ImageLayout::with_separate_planes) is a matter of the layout.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for any other code, which includes all that are tiled or compressed.
    pub fn from_v4l2_fourcc(code: u32) -> Result<Self> {
        format_of(code, "V4L2", &[BOTH, V4L2, V4L2_SYNONYMS])
    }

    /// Returns its `V4L2_PIX_FMT_*` code for planes in one buffer, if it has one.
    pub fn v4l2_fourcc(self) -> Option<u32> {
        code_of(self, &[BOTH, V4L2])
    }

    /// Returns the format of a `DRM_FORMAT_*` code. Give the buffer's [modifier](super::ImageLayout::with_modifier)
    /// to its layout.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for a code that has no format here.
    pub fn from_drm_fourcc(code: u32) -> Result<Self> {
        format_of(code, "DRM", &[BOTH, DRM])
    }

    /// Returns its `DRM_FORMAT_*` code, if it has one.
    pub fn drm_fourcc(self) -> Option<u32> {
        code_of(self, &[BOTH, DRM])
    }
}

fn format_of(code: u32, api: &str, tables: &[Table]) -> Result<ImageFormat> {
    let letters = code.to_le_bytes();
    let found = tables.iter().copied().flatten().find(|(_, known)| **known == letters);
    found.map(|&(format, _)| format).ok_or_else(|| {
        Error::unsupported(format!(
            "{api}'s format \"{}\" has no ImageFormat; if it is linear, describe its planes with ImageLayout::custom",
            letters.escape_ascii()
        ))
    })
}

fn code_of(format: ImageFormat, tables: &[Table]) -> Option<u32> {
    let (_, letters) = tables.iter().copied().flatten().find(|(known, _)| *known == format)?;
    Some(u32::from_le_bytes(**letters))
}
