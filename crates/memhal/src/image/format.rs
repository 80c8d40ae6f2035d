//! Pixel formats.

use std::fmt;
use std::str::FromStr;

use hal::{Error, Result};

use super::ImageLayout;

/// How the pixels of an image are stored.
///
/// ```
/// use memhal::ImageFormat;
///
/// let format: ImageFormat = "NV12".parse()?;
/// assert_eq!(format.size(1920, 1080)?, 3_110_400);
/// assert_eq!(format.size(3, 3)?, 17); // chroma rounds up
/// # Ok::<(), memhal::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ImageFormat {
    /// Red, green and blue bytes.
    Rgb8,
    /// Red, green, blue and alpha bytes.
    Rgba8,
    /// Red, green and blue as `f32`. Also parsed from `rgb32`.
    Rgb32f,
    /// Red, green, blue and alpha as `f32`. Also parsed from `rgba32`.
    #[default]
    Rgba32f,
    /// Blue, green and red bytes.
    Bgr8,
    /// Blue, green, red and alpha bytes.
    Bgra8,
    /// Blue, green and red as `f32`.
    Bgr32f,
    /// Blue, green, red and alpha as `f32`.
    Bgra32f,
    /// 4:2:2, as Y, U, Y, V for each two pixels. Also parsed from `yuy2`.
    Yuyv,
    /// 4:2:2, as Y, V, Y, U for each two pixels.
    Yvyu,
    /// 4:2:2, as U, Y, V, Y for each two pixels.
    Uyvy,
    /// 4:2:0 in three planes: Y, U and V.
    I420,
    /// 4:2:0 in three planes: Y, V and U.
    Yv12,
    /// 4:2:0 in two planes: Y, then pairs of U and V.
    Nv12,
    /// An 8-bit Bayer mosaic whose tile reads blue, green; green, red.
    BayerBggr,
    /// An 8-bit Bayer mosaic whose tile reads green, blue; red, green.
    BayerGbrg,
    /// An 8-bit Bayer mosaic whose tile reads green, red; blue, green.
    BayerGrbg,
    /// An 8-bit Bayer mosaic whose tile reads red, green; green, blue.
    BayerRggb,
    /// One byte of brightness. Also parsed from `grey8`.
    Gray8,
    /// Brightness as `f32`. Also parsed from `grey32f`.
    Gray32f,
}

/// What the channels of an [`ImageFormat`] mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ColorModel {
    /// Red, green and blue in that order, and perhaps alpha.
    Rgb,
    /// Blue, green and red in that order, and perhaps alpha.
    Bgr,
    /// Luma, and chroma that neighbouring pixels share.
    Yuv,
    /// One colour for each pixel, as a sensor sees it.
    Bayer,
    /// Brightness alone.
    Gray,
}

/// What the channels of an [`ImageFormat`] are stored as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SampleType {
    /// `u8`.
    U8,
    /// `f32`.
    F32,
}

/// The unit of a plane: so many bytes for each block of pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Block {
    pub(super) bytes: usize,
    pub(super) width: usize,
    pub(super) height: usize,
}

impl Block {
    pub(super) const fn pixel(bytes: usize) -> Self {
        Self { bytes, width: 1, height: 1 }
    }
}

const ALIASES: [(&str, ImageFormat); 5] = [
    ("yuy2", ImageFormat::Yuyv),
    ("rgb32", ImageFormat::Rgb32f),
    ("rgba32", ImageFormat::Rgba32f),
    ("grey8", ImageFormat::Gray8),
    ("grey32f", ImageFormat::Gray32f),
];

impl ImageFormat {
    /// Every format, in the order of jetson-utils' `imageFormat`.
    pub const ALL: &'static [ImageFormat] = &[
        Self::Rgb8,
        Self::Rgba8,
        Self::Rgb32f,
        Self::Rgba32f,
        Self::Bgr8,
        Self::Bgra8,
        Self::Bgr32f,
        Self::Bgra32f,
        Self::Yuyv,
        Self::Yvyu,
        Self::Uyvy,
        Self::I420,
        Self::Yv12,
        Self::Nv12,
        Self::BayerBggr,
        Self::BayerGbrg,
        Self::BayerGrbg,
        Self::BayerRggb,
        Self::Gray8,
        Self::Gray32f,
    ];

    /// The bytes of a packed image. Shared chroma rounds up where a dimension is odd.
    ///
    /// # Errors
    ///
    /// If its size overflows.
    pub fn size(self, width: usize, height: usize) -> Result<usize> {
        Ok(ImageLayout::packed(self, width, height)?.size())
    }

    /// What its channels mean.
    pub const fn color_model(self) -> ColorModel {
        self.facts().1
    }

    /// The number of channels, alpha included.
    pub const fn channels(self) -> usize {
        self.facts().2
    }

    /// What each channel of a pixel is stored as.
    pub const fn sample_type(self) -> SampleType {
        match self {
            Self::Rgb32f | Self::Rgba32f | Self::Bgr32f | Self::Bgra32f | Self::Gray32f => {
                SampleType::F32
            }
            _ => SampleType::U8,
        }
    }

    /// The bits of each pixel, with its share of the chroma.
    pub fn bits_per_pixel(self) -> usize {
        self.blocks().map(|block| block.bytes * 8 / (block.width * block.height)).sum()
    }

    pub(super) const fn sample_size(self) -> usize {
        match self.sample_type() {
            SampleType::U8 => size_of::<u8>(),
            SampleType::F32 => size_of::<f32>(),
        }
    }

    /// The unit of each plane.
    pub(super) fn blocks(self) -> impl Iterator<Item = Block> {
        let chroma = |bytes| Block { bytes, width: 2, height: 2 };
        let (first, rest, planes) = match self {
            Self::Yuyv | Self::Yvyu | Self::Uyvy => {
                (Block { height: 1, ..chroma(4) }, chroma(0), 1)
            }
            Self::I420 | Self::Yv12 => (Block::pixel(1), chroma(1), 3),
            Self::Nv12 => (Block::pixel(1), chroma(2), 2),
            _ => (Block::pixel(self.channels() * self.sample_size()), chroma(0), 1),
        };
        [first, rest, rest].into_iter().take(planes)
    }

    /// Its name, its colour model and its channels.
    const fn facts(self) -> (&'static str, ColorModel, usize) {
        use ColorModel::{Bayer, Bgr, Gray, Rgb, Yuv};
        match self {
            Self::Rgb8 => ("rgb8", Rgb, 3),
            Self::Rgba8 => ("rgba8", Rgb, 4),
            Self::Rgb32f => ("rgb32f", Rgb, 3),
            Self::Rgba32f => ("rgba32f", Rgb, 4),
            Self::Bgr8 => ("bgr8", Bgr, 3),
            Self::Bgra8 => ("bgra8", Bgr, 4),
            Self::Bgr32f => ("bgr32f", Bgr, 3),
            Self::Bgra32f => ("bgra32f", Bgr, 4),
            Self::Yuyv => ("yuyv", Yuv, 3),
            Self::Yvyu => ("yvyu", Yuv, 3),
            Self::Uyvy => ("uyvy", Yuv, 3),
            Self::I420 => ("i420", Yuv, 3),
            Self::Yv12 => ("yv12", Yuv, 3),
            Self::Nv12 => ("nv12", Yuv, 3),
            Self::BayerBggr => ("bayer-bggr", Bayer, 1),
            Self::BayerGbrg => ("bayer-gbrg", Bayer, 1),
            Self::BayerGrbg => ("bayer-grbg", Bayer, 1),
            Self::BayerRggb => ("bayer-rggb", Bayer, 1),
            Self::Gray8 => ("gray8", Gray, 1),
            Self::Gray32f => ("gray32f", Gray, 1),
        }
    }
}

impl fmt::Display for ImageFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.facts().0)
    }
}

/// Takes a name or an alias in any letter case.
impl FromStr for ImageFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let names = || Self::ALL.iter().map(|&format| (format.facts().0, format));
        let known = names().chain(ALIASES).find(|(name, _)| name.eq_ignore_ascii_case(text));
        known.map(|(_, format)| format).ok_or_else(|| {
            let names: Vec<_> = names().map(|(name, _)| name).collect();
            Error::invalid(format!("{text:?} is not an image format; use {}", names.join(", ")))
        })
    }
}
