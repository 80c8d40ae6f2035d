//! What other projects call the formats, checked against their own tables.

use drm_fourcc::DrmFourcc;
use memhal::ErrorKind;
use memhal::ImageFormat::{self, *};

use crate::refused;

#[test]
fn drm_codes_name_the_channels_from_the_last_byte() {
    use DrmFourcc as D;
    let expected = [
        (Rgb8, D::Bgr888),
        (Rgba8, D::Abgr8888),
        (Bgr8, D::Rgb888),
        (Bgra8, D::Argb8888),
        (Yuyv, D::Yuyv),
        (Yvyu, D::Yvyu),
        (Uyvy, D::Uyvy),
        (I420, D::Yuv420),
        (Yv12, D::Yvu420),
        (Nv12, D::Nv12),
        (Gray8, D::R8),
        (Nv21, D::Nv21),
        (Nv16, D::Nv16),
        (Nv24, D::Nv24),
        (P010, D::P010),
        (Gray16, D::R16),
        (Rgb565, D::Rgb565),
        (Rgbx8, D::Xbgr8888),
        (Bgrx8, D::Xrgb8888),
        (Rgba16f, D::Abgr16161616f),
    ];
    let found = ImageFormat::ALL
        .iter()
        .filter_map(|&it| Some((it, D::try_from(it.drm_fourcc()?).unwrap())));
    assert_eq!(Vec::from_iter(found), expected);
    for (format, code) in expected {
        assert_eq!(ImageFormat::from_drm_fourcc(code as u32).unwrap(), format);
    }
    refused(
        ImageFormat::from_drm_fourcc(D::Yuv420_8bit as u32),
        ErrorKind::Unsupported,
        "\"YU08\"",
    );
}

#[test]
fn v4l2_codes_go_both_ways_and_tiled_ones_are_refused() {
    let from = |code: &[u8; 4]| ImageFormat::from_v4l2_fourcc(u32::from_le_bytes(*code));
    let known: Vec<_> =
        ImageFormat::ALL.iter().filter_map(|&it| Some((it, it.v4l2_fourcc()?))).collect();
    assert_eq!(known.len(), 35);
    assert!(known.iter().all(|(format, code)| from(&code.to_le_bytes()).unwrap() == *format));
    assert_eq!(
        [b"RG16", b"NM12", b"YM21"].map(|code| from(code).unwrap()),
        [BayerRggb16, Nv12, Yv12]
    );
    for code in [b"TM12", b"MJPG", b"\xff\0\0\0"] {
        refused(from(code), ErrorKind::Unsupported, "has no ImageFormat");
    }
}

#[test]
fn the_names_of_ros_parse() {
    let names = [
        "mono8",
        "mono16",
        "16UC1",
        "32FC1",
        "bayer_grbg8",
        "bayer_rggb16",
        "yuv422",
        "yuv422_yuy2",
    ];
    assert_eq!(
        names.map(|name| name.parse::<ImageFormat>().unwrap()),
        [Gray8, Gray16, Gray16, Gray32f, BayerGrbg, BayerRggb16, Uyvy, Yuyv]
    );
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn pitches_and_sizes_are_ffmpegs_at_odd_sizes_too() {
    use std::ffi::{CString, c_char};
    use std::io::Write;

    // SAFETY: it is FFmpeg 5's library.
    let Ok(ffmpeg) = (unsafe { libloading::Library::new("libavutil.so.57") }) else {
        assert!(
            std::env::var_os("CI").is_none(),
            "CI must skip no test, and libavutil57 is missing"
        );
        _ = writeln!(std::io::stderr(), "skipped the check against FFmpeg: libavutil57 is missing");
        return;
    };
    let theirs = |name: &str, width: usize, height: usize| {
        let (name, width, mut pitches) = (CString::new(name).unwrap(), width as i32, [0; 4]);
        // SAFETY: these are the functions' types, and a list of pitches has four.
        let size = unsafe {
            let format = ffmpeg
                .get::<unsafe extern "C" fn(*const c_char) -> i32>(c"av_get_pix_fmt")
                .unwrap()(name.as_ptr());
            ffmpeg
                .get::<unsafe extern "C" fn(&mut [i32; 4], i32, i32) -> i32>(
                    c"av_image_fill_linesizes",
                )
                .unwrap()(&mut pitches, format, width);
            ffmpeg
                .get::<unsafe extern "C" fn(i32, i32, i32, i32) -> i32>(c"av_image_get_buffer_size")
                .unwrap()(format, width, height as i32, 1)
        };
        (Vec::from_iter(pitches.into_iter().filter(|&pitch| pitch > 0)), size)
    };
    let names = "rgb24 bgr24 rgba bgra rgb0 bgr0 rgb565le yuyv422 yvyu422 uyvy422 yuv420p yuvj420p nv12 nv21 nv16 nv24 p010le gray gray16le grayf32le bayer_bggr8 bayer_gbrg8 bayer_grbg8 bayer_rggb8 bayer_bggr16le bayer_gbrg16le bayer_grbg16le bayer_rggb16le";
    // These differ from FFmpeg's only in the order of their planes, or in the meaning of their bits.
    let alike = [
        ("gbrp", Rgb8Planar),
        ("gbrp16le", Rgb16fPlanar),
        ("gbrpf32le", Rgb32fPlanar),
        ("rgb48le", Rgb16f),
        ("rgba64le", Rgba16f),
    ];
    for (name, format) in
        names.split_whitespace().map(|name| (name, name.parse().unwrap())).chain(alike)
    {
        for (width, height) in [(1, 1), (3, 3), (6, 5), (263, 264), (1919, 1079), (1920, 1080)] {
            let layout = memhal::ImageLayout::packed(format, width, height).unwrap();
            let pitches = layout.planes().iter().map(|plane| plane.pitch() as i32).collect();
            assert_eq!((pitches, layout.size() as i32), theirs(name, width, height), "{layout}");
        }
    }
}
