//! Pixel formats.

use hal::Result;

use super::{ImageLayout, PixelBlock};

/// How the pixels of an image are stored. Samples of several bytes are little-endian.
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
    /// 4:2:0 in two planes: Y, then pairs of V and U.
    Nv21,
    /// 4:2:2 in two planes: Y, then pairs of U and V.
    Nv16,
    /// 4:4:4 in two planes: Y, then pairs of U and V.
    Nv24,
    /// As [`Nv12`](Self::Nv12), with each sample in the high 10 bits of a `u16`.
    P010,
    /// Brightness or depth as `u16`.
    Gray16,
    /// A `u16` with 5 bits of red at the top, then 6 of green and 5 of blue.
    Rgb565,
    /// Red, green and blue bytes, and one that is unused.
    Rgbx8,
    /// Blue, green and red bytes, and one that is unused.
    Bgrx8,
    /// Red, green and blue as `f16`.
    Rgb16f,
    /// Red, green, blue and alpha as `f16`.
    Rgba16f,
    /// Brightness as `f16`.
    Gray16f,
    /// A plane each of red, green and blue bytes, as neural networks take them.
    Rgb8Planar,
    /// A plane each of red, green and blue as `f16`.
    Rgb16fPlanar,
    /// A plane each of red, green and blue as `f32`.
    Rgb32fPlanar,
    /// As [`BayerBggr`](Self::BayerBggr), with each sample in the low 10 bits of a `u16`.
    BayerBggr10,
    /// As [`BayerGbrg`](Self::BayerGbrg), with each sample in the low 10 bits of a `u16`.
    BayerGbrg10,
    /// As [`BayerGrbg`](Self::BayerGrbg), with each sample in the low 10 bits of a `u16`.
    BayerGrbg10,
    /// As [`BayerRggb`](Self::BayerRggb), with each sample in the low 10 bits of a `u16`.
    BayerRggb10,
    /// As [`BayerBggr`](Self::BayerBggr), with each sample in the low 12 bits of a `u16`.
    BayerBggr12,
    /// As [`BayerGbrg`](Self::BayerGbrg), with each sample in the low 12 bits of a `u16`.
    BayerGbrg12,
    /// As [`BayerGrbg`](Self::BayerGrbg), with each sample in the low 12 bits of a `u16`.
    BayerGrbg12,
    /// As [`BayerRggb`](Self::BayerRggb), with each sample in the low 12 bits of a `u16`.
    BayerRggb12,
    /// As [`BayerBggr`](Self::BayerBggr), with each sample in a `u16`.
    BayerBggr16,
    /// As [`BayerGbrg`](Self::BayerGbrg), with each sample in a `u16`.
    BayerGbrg16,
    /// As [`BayerGrbg`](Self::BayerGrbg), with each sample in a `u16`.
    BayerGrbg16,
    /// As [`BayerRggb`](Self::BayerRggb), with each sample in a `u16`.
    BayerRggb16,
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
    /// `u16`.
    U16,
    /// IEEE half precision.
    F16,
}

impl ImageFormat {
    /// Every format. The first twenty are in the order of jetson-utils' `imageFormat`, and new ones come last.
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
        Self::Nv21,
        Self::Nv16,
        Self::Nv24,
        Self::P010,
        Self::Gray16,
        Self::Rgb565,
        Self::Rgbx8,
        Self::Bgrx8,
        Self::Rgb16f,
        Self::Rgba16f,
        Self::Gray16f,
        Self::Rgb8Planar,
        Self::Rgb16fPlanar,
        Self::Rgb32fPlanar,
        Self::BayerBggr10,
        Self::BayerGbrg10,
        Self::BayerGrbg10,
        Self::BayerRggb10,
        Self::BayerBggr12,
        Self::BayerGbrg12,
        Self::BayerGrbg12,
        Self::BayerRggb12,
        Self::BayerBggr16,
        Self::BayerGbrg16,
        Self::BayerGrbg16,
        Self::BayerRggb16,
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

    /// The number of channels, with alpha or the unused one in its place.
    pub const fn channels(self) -> usize {
        self.facts().2
    }

    /// What each channel of a pixel is stored as. [`Rgb565`](Self::Rgb565) has all three in one `u16`.
    pub const fn sample_type(self) -> SampleType {
        self.facts().3
    }

    /// The bits of each pixel, with its share of the chroma.
    pub fn bits_per_pixel(self) -> usize {
        self.blocks().map(|block| block.bytes * 8 / (block.width * block.height)).sum()
    }

    pub(crate) const fn sample_size(self) -> usize {
        match self.sample_type() {
            SampleType::U8 => 1,
            SampleType::U16 | SampleType::F16 => 2,
            SampleType::F32 => 4,
        }
    }

    /// The unit of each plane.
    pub(super) fn blocks(self) -> impl Iterator<Item = PixelBlock> {
        let block = |samples, width, height| PixelBlock {
            bytes: samples * self.sample_size(),
            width,
            height,
        };
        let one = block(1, 1, 1);
        let (first, rest, planes) = match self {
            Self::Yuyv | Self::Yvyu | Self::Uyvy => (block(4, 2, 1), one, 1),
            Self::I420 | Self::Yv12 => (one, block(1, 2, 2), 3),
            Self::Nv12 | Self::Nv21 | Self::P010 => (one, block(2, 2, 2), 2),
            Self::Nv16 => (one, block(2, 2, 1), 2),
            Self::Nv24 => (one, block(2, 1, 1), 2),
            Self::Rgb565 => (one, one, 1),
            Self::Rgb8Planar | Self::Rgb16fPlanar | Self::Rgb32fPlanar => (one, one, 3),
            _ => (block(self.channels(), 1, 1), one, 1),
        };
        [first, rest, rest].into_iter().take(planes)
    }

    pub(super) const fn name(self) -> &'static str {
        self.facts().0
    }

    /// Its name, its colour model, its channels and their type.
    const fn facts(self) -> (&'static str, ColorModel, usize, SampleType) {
        use ColorModel::{Bayer, Bgr, Gray, Rgb, Yuv};
        use SampleType::{F16, F32, U8, U16};
        match self {
            Self::Rgb8 => ("rgb8", Rgb, 3, U8),
            Self::Rgba8 => ("rgba8", Rgb, 4, U8),
            Self::Rgb32f => ("rgb32f", Rgb, 3, F32),
            Self::Rgba32f => ("rgba32f", Rgb, 4, F32),
            Self::Bgr8 => ("bgr8", Bgr, 3, U8),
            Self::Bgra8 => ("bgra8", Bgr, 4, U8),
            Self::Bgr32f => ("bgr32f", Bgr, 3, F32),
            Self::Bgra32f => ("bgra32f", Bgr, 4, F32),
            Self::Yuyv => ("yuyv", Yuv, 3, U8),
            Self::Yvyu => ("yvyu", Yuv, 3, U8),
            Self::Uyvy => ("uyvy", Yuv, 3, U8),
            Self::I420 => ("i420", Yuv, 3, U8),
            Self::Yv12 => ("yv12", Yuv, 3, U8),
            Self::Nv12 => ("nv12", Yuv, 3, U8),
            Self::BayerBggr => ("bayer-bggr", Bayer, 1, U8),
            Self::BayerGbrg => ("bayer-gbrg", Bayer, 1, U8),
            Self::BayerGrbg => ("bayer-grbg", Bayer, 1, U8),
            Self::BayerRggb => ("bayer-rggb", Bayer, 1, U8),
            Self::Gray8 => ("gray8", Gray, 1, U8),
            Self::Gray32f => ("gray32f", Gray, 1, F32),
            Self::Nv21 => ("nv21", Yuv, 3, U8),
            Self::Nv16 => ("nv16", Yuv, 3, U8),
            Self::Nv24 => ("nv24", Yuv, 3, U8),
            Self::P010 => ("p010", Yuv, 3, U16),
            Self::Gray16 => ("gray16", Gray, 1, U16),
            Self::Rgb565 => ("rgb565", Rgb, 3, U16),
            Self::Rgbx8 => ("rgbx8", Rgb, 4, U8),
            Self::Bgrx8 => ("bgrx8", Bgr, 4, U8),
            Self::Rgb16f => ("rgb16f", Rgb, 3, F16),
            Self::Rgba16f => ("rgba16f", Rgb, 4, F16),
            Self::Gray16f => ("gray16f", Gray, 1, F16),
            Self::Rgb8Planar => ("rgb8-planar", Rgb, 3, U8),
            Self::Rgb16fPlanar => ("rgb16f-planar", Rgb, 3, F16),
            Self::Rgb32fPlanar => ("rgb32f-planar", Rgb, 3, F32),
            Self::BayerBggr10 => ("bayer-bggr10", Bayer, 1, U16),
            Self::BayerGbrg10 => ("bayer-gbrg10", Bayer, 1, U16),
            Self::BayerGrbg10 => ("bayer-grbg10", Bayer, 1, U16),
            Self::BayerRggb10 => ("bayer-rggb10", Bayer, 1, U16),
            Self::BayerBggr12 => ("bayer-bggr12", Bayer, 1, U16),
            Self::BayerGbrg12 => ("bayer-gbrg12", Bayer, 1, U16),
            Self::BayerGrbg12 => ("bayer-grbg12", Bayer, 1, U16),
            Self::BayerRggb12 => ("bayer-rggb12", Bayer, 1, U16),
            Self::BayerBggr16 => ("bayer-bggr16", Bayer, 1, U16),
            Self::BayerGbrg16 => ("bayer-gbrg16", Bayer, 1, U16),
            Self::BayerGrbg16 => ("bayer-grbg16", Bayer, 1, U16),
            Self::BayerRggb16 => ("bayer-rggb16", Bayer, 1, U16),
        }
    }
}
