//! Formats and layouts.

use memhal::{ColorModel, ErrorKind, ImageFormat, ImageLayout, SampleType};
use proptest::prelude::*;

use crate::{plane, rect, refused};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

fn layout(name: &str, width: usize, height: usize) -> ImageLayout {
    ImageLayout::packed(name.parse().unwrap(), width, height).unwrap()
}

/// Offset, pitch, row size and rows.
fn planes(layout: ImageLayout) -> Vec<[usize; 4]> {
    let planes = layout.planes().iter();
    planes.map(|plane| [plane.offset(), plane.pitch(), plane.row_size(), plane.rows()]).collect()
}

#[test]
fn the_first_twenty_formats_have_their_names_depths_and_odd_sizes() {
    use ColorModel::{Bayer, Bgr, Gray, Rgb, Yuv};
    let expected = [
        ("rgb8", Rgb, 24, 3, 27),
        ("rgba8", Rgb, 32, 4, 36),
        ("rgb32f", Rgb, 96, 3, 108),
        ("rgba32f", Rgb, 128, 4, 144),
        ("bgr8", Bgr, 24, 3, 27),
        ("bgra8", Bgr, 32, 4, 36),
        ("bgr32f", Bgr, 96, 3, 108),
        ("bgra32f", Bgr, 128, 4, 144),
        ("yuyv", Yuv, 16, 3, 24),
        ("yvyu", Yuv, 16, 3, 24),
        ("uyvy", Yuv, 16, 3, 24),
        ("i420", Yuv, 12, 3, 17),
        ("yv12", Yuv, 12, 3, 17),
        ("nv12", Yuv, 12, 3, 17),
        ("bayer-bggr", Bayer, 8, 1, 9),
        ("bayer-gbrg", Bayer, 8, 1, 9),
        ("bayer-grbg", Bayer, 8, 1, 9),
        ("bayer-rggb", Bayer, 8, 1, 9),
        ("gray8", Gray, 8, 1, 9),
        ("gray32f", Gray, 32, 1, 36),
    ];
    for (&format, (name, model, bits, channels, size)) in ImageFormat::ALL.iter().zip(expected) {
        assert_eq!(format.to_string(), name);
        assert_eq!(name.to_uppercase().parse::<ImageFormat>().unwrap(), format);
        let facts = (format.color_model(), format.bits_per_pixel(), format.channels());
        assert_eq!(
            (facts, format.sample_type() == SampleType::F32),
            ((model, bits, channels), name.ends_with("32f"))
        );
        assert_eq!(format.size(3, 3).unwrap(), size, "{name}");
        assert_eq!(format.size(640, 480).unwrap(), 640 * 480 * bits / 8, "{name}");
        assert_eq!(format.size(0, usize::MAX).unwrap() + format.size(7, 0).unwrap(), 0);
    }
}

#[test]
fn aliases_parse_and_an_unknown_name_lists_the_formats() {
    let parsed = ["YUY2", "rgb32", "Rgba32", "grey8", "GREY32F"]
        .map(|alias| alias.parse::<ImageFormat>().unwrap().to_string());
    assert_eq!(parsed, ["yuyv", "rgb32f", "rgba32f", "gray8", "gray32f"]);
    let message = refused("nv99".parse::<ImageFormat>(), INVALID, "\"nv99\"").to_string();
    assert!(ImageFormat::ALL.iter().all(|format| message.contains(&format.to_string())));
}

#[test]
fn odd_planes_round_their_chroma_up() {
    assert_eq!(planes(layout("nv12", 5, 3)), [[0, 5, 5, 3], [15, 6, 6, 2]]);
    let pitched = layout("i420", 5, 3).pitched(4).unwrap();
    assert_eq!(planes(pitched), [[0, 8, 5, 3], [24, 4, 3, 2], [32, 4, 3, 2]]);
    assert_eq!(pitched.size(), 39);
    assert_eq!(["nv12", "i420"].map(|name| layout(name, 263, 264).size()), [104_280; 2]);
}

#[test]
fn pixel_types_get_their_format_where_there_is_one() {
    assert_eq!(ImageLayout::of::<[f32; 4]>(3, 2).unwrap(), layout("rgba32f", 3, 2));
    let depth = ImageLayout::of::<u16>(3, 2).unwrap();
    assert_eq!((depth.format(), planes(depth)), (None, vec![[0, 6, 6, 2]]));
}

#[test]
fn every_overflow_is_an_error() {
    let half = usize::MAX / 2;
    for result in [
        ImageFormat::Rgb8.size(usize::MAX, 1),
        ImageFormat::Yuyv.size(usize::MAX, 1),
        ImageFormat::Gray8.size(1 << (usize::BITS / 2), 1 << (usize::BITS / 2)),
        ImageFormat::Nv12.size(2, half / 2),
        layout("gray8", half, 1).pitched(2).map(|_| 0),
        layout("gray8", 4, 4).with_planes(&[(usize::MAX, 4)].map(plane)).map(|_| 0),
        layout("gray8", 4, 4).with_planes(&[(0, half)].map(plane)).map(|_| 0),
    ] {
        refused(result, ErrorKind::TooLarge, "overflows");
    }
}

#[test]
fn a_wrong_layout_says_what_is_wrong() {
    let nv12 = layout("nv12", 8, 4);
    refused(nv12.with_planes(&[(0, 8)].map(plane)), INVALID, "it has 2 planes, but 1");
    refused(nv12.with_planes(&[(0, 0), (32, 8)].map(plane)), INVALID, "pitch of plane 0 is 0");
    refused(nv12.with_planes(&[(0, 8), (32, 7)].map(plane)), INVALID, "pitch of plane 1 is 7");
    refused(nv12.with_planes(&[(0, 8), (31, 8)].map(plane)), INVALID, "planes 0 and 1 overlap");
    refused(layout("gray32f", 2, 2).with_planes(&[(0, 10)].map(plane)), INVALID, "multiples of 4");
    refused(nv12.pitched(0), INVALID, "power of two");
}

#[test]
fn planes_may_be_in_any_order_or_side_by_side() {
    assert_eq!(layout("nv12", 8, 4).with_planes(&[(16, 8), (0, 8)].map(plane)).unwrap().size(), 48);
    assert_eq!(
        layout("i420", 8, 4).with_planes(&[(0, 8), (32, 8), (36, 8)].map(plane)).unwrap().size(),
        48
    );
}

#[test]
fn a_region_cuts_no_shared_chroma_and_shifts_no_mosaic() {
    let nv12 = layout("nv12", 7, 5);
    assert_eq!(planes(nv12.region(rect(4, 2, 3, 3)).unwrap()), [[18, 7, 3, 3], [47, 8, 4, 2]]);
    for (x, y, width, height) in [(1, 0, 2, 2), (0, 1, 2, 2), (0, 0, 3, 2), (0, 0, 2, 3)] {
        refused(nv12.region(rect(x, y, width, height)), INVALID, "must be even");
    }
    assert_eq!(planes(layout("yuyv", 4, 4).region(rect(2, 1, 2, 1)).unwrap()), [[12, 8, 4, 1]]);
    refused(layout("bayer-rggb", 4, 4).region(rect(1, 0, 2, 2)), INVALID, "order of its colours");
    refused(nv12.region(rect(2, 0, usize::MAX, 2)), INVALID, "outside");
}

proptest! {
    #[test]
    fn accepted_planes_share_no_byte(
        (width, height) in (1..6_usize, 1..6_usize),
        placed in prop::array::uniform3((0..60_usize, 5..9_usize)),
    ) {
        if let Ok(layout) = layout("i420", width, height).with_planes(&placed.map(plane)) {
            let mut is_used = vec![false; layout.size()];
            for [offset, pitch, row_size, rows] in planes(layout) {
                for at in (0..rows).flat_map(|y| (0..row_size).map(move |x| offset + y * pitch + x)) {
                    prop_assert!(!std::mem::replace(&mut is_used[at], true));
                }
            }
            prop_assert_eq!(is_used.last(), Some(&true));
        }
    }
}

#[test]
fn the_later_formats_have_their_samples_and_odd_sizes() {
    use SampleType::{F16, F32, U8, U16};
    let named = [
        ("nv21", U8, 17),
        ("nv16", U8, 21),
        ("nv24", U8, 27),
        ("p010", U16, 34),
        ("gray16", U16, 18),
        ("rgb565", U16, 18),
        ("rgbx8", U8, 36),
        ("bgrx8", U8, 36),
        ("rgb16f", F16, 54),
        ("rgba16f", F16, 72),
        ("gray16f", F16, 18),
        ("rgb8-planar", U8, 27),
        ("rgb16f-planar", F16, 54),
        ("rgb32f-planar", F32, 108),
    ];
    let bayer = [10, 12, 16].map(|bits| {
        ["bggr", "gbrg", "grbg", "rggb"].map(|order| (format!("bayer-{order}{bits}"), U16, 18))
    });
    let expected = named.map(|(name, sample, size)| (name.to_owned(), sample, size));
    let found = ImageFormat::ALL[20..]
        .iter()
        .map(|it| (it.to_string(), it.sample_type(), it.size(3, 3).unwrap()));
    assert_eq!(Vec::from_iter(found), [&expected, bayer.as_flattened()].concat());
    assert_eq!(planes(layout("rgb16f-planar", 3, 2)), [[0, 6, 6, 2], [12, 6, 6, 2], [24, 6, 6, 2]]);
    refused(layout("bayer-rggb12", 8, 8).region(rect(1, 0, 2, 2)), INVALID, "odd corner");
}

#[test]
fn one_pitch_places_every_plane_as_v4l2_does() {
    let pitched = |name, width, pitch| planes(layout(name, width, 2).with_pitch(pitch).unwrap());
    assert_eq!(pitched("nv12", 6, 16), [[0, 16, 6, 2], [32, 16, 6, 1]]);
    assert_eq!(pitched("nv12", 5, 5), [[0, 5, 5, 2], [10, 6, 6, 1]]);
    assert_eq!(pitched("i420", 6, 16), [[0, 16, 6, 2], [32, 8, 3, 1], [40, 8, 3, 1]]);
    assert_eq!(pitched("nv24", 6, 16), [[0, 16, 6, 2], [32, 32, 12, 2]]);
    refused(layout("nv12", 6, 2).with_pitch(5), INVALID, "pitch of plane 0 is 5");
    refused(layout("nv24", 6, 2).with_pitch(usize::MAX), ErrorKind::TooLarge, "overflows");
}

#[test]
fn custom_planes_round_up_to_their_blocks_and_are_never_cut() {
    let block = |bytes, width, height| memhal::PixelBlock { bytes, width, height };
    let nv15 = ImageLayout::custom(&[block(5, 4, 1), block(5, 4, 2)], 10, 3).unwrap();
    assert_eq!((nv15.format(), planes(nv15)), (None, vec![[0, 15, 15, 3], [45, 15, 15, 2]]));
    assert_eq!(planes(nv15.region(rect(4, 2, 6, 1)).unwrap()), [[35, 15, 10, 1], [65, 15, 10, 1]]);
    refused(nv15.region(rect(2, 0, 4, 2)), INVALID, "cut through the blocks");
    for blocks in [&[][..], &[block(1, 1, 1); 5], &[block(1, 0, 1)], &[block(1 << 16, 1, 1)]] {
        refused(ImageLayout::custom(blocks, 4, 4), INVALID, "from 1 to");
    }
}
