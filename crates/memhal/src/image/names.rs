//! What formats are called, here and in FFmpeg, ROS and jetson-utils.

use std::fmt;
use std::str::FromStr;

use hal::{Error, Result};

use super::ImageFormat::{self, *};

/// `rgb8`, `bgr8` and `rgb32` mean what they do in jetson-utils, and not what they do in FFmpeg.
const ALIASES: &[(ImageFormat, &[&str])] = &[
    (Rgb8, &["rgb24"]),
    (Rgba8, &["rgba"]),
    (Rgb32f, &["rgb32", "rgbf32", "rgbf32le"]),
    (Rgba32f, &["rgba32", "rgbaf32", "rgbaf32le"]),
    (Bgr8, &["bgr24"]),
    (Bgra8, &["bgra"]),
    (Yuyv, &["yuy2", "yuyv422", "yuv422_yuy2"]),
    (Yvyu, &["yvyu422"]),
    (Uyvy, &["uyvy422", "yuv422"]),
    (I420, &["yuv420p", "yuvj420p"]),
    (BayerBggr, &["bayer_bggr8"]),
    (BayerGbrg, &["bayer_gbrg8"]),
    (BayerGrbg, &["bayer_grbg8"]),
    (BayerRggb, &["bayer_rggb8"]),
    (Gray8, &["grey8", "gray", "mono8", "8UC1"]),
    (Gray32f, &["grey32f", "grayf32", "grayf32le", "32FC1"]),
    (P010, &["p010le"]),
    (Gray16, &["gray16le", "mono16", "16UC1"]),
    (Rgb565, &["rgb565le"]),
    (Rgbx8, &["rgbx", "rgb0"]),
    (Bgrx8, &["bgrx", "bgr0"]),
    (Rgb16f, &["rgbf16", "rgbf16le"]),
    (Rgba16f, &["rgbaf16", "rgbaf16le"]),
    (Gray16f, &["grayf16", "grayf16le"]),
    (BayerBggr16, &["bayer_bggr16", "bayer_bggr16le"]),
    (BayerGbrg16, &["bayer_gbrg16", "bayer_gbrg16le"]),
    (BayerGrbg16, &["bayer_grbg16", "bayer_grbg16le"]),
    (BayerRggb16, &["bayer_rggb16", "bayer_rggb16le"]),
];

impl fmt::Display for ImageFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Takes its own name, or its usual one in FFmpeg or ROS, in any letter case.
impl FromStr for ImageFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_meant = |name: &&str| name.eq_ignore_ascii_case(text);
        let by_name = Self::ALL.iter().find(|format| is_meant(&format.name()));
        let by_alias = || ALIASES.iter().find(|(_, names)| names.iter().any(is_meant));
        by_name.or_else(|| Some(&by_alias()?.0)).copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|format| format.name()).collect();
            Error::invalid(format!("{text:?} is not an image format; use {}", names.join(", ")))
        })
    }
}
