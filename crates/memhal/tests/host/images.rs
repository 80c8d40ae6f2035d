//! Images over memory, and copies between them.

use memhal::{ErrorKind, Image, ImageFormat, ImageLayout, ImageView, ImageViewMut, Kind};

use crate::{host, plane, random, rect, refused, stalled_stream};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

fn packed(format: ImageFormat, width: usize, height: usize) -> ImageLayout {
    ImageLayout::packed(format, width, height).unwrap()
}

/// What `bytes` would be after an image in `src` had been copied into them, row by row.
fn painted(mut bytes: Vec<u8>, to: ImageLayout, src: &[u8], from: ImageLayout) -> Vec<u8> {
    for (to, from) in to.planes().iter().zip(from.planes()) {
        for y in 0..to.rows() {
            let row = &src[from.offset() + y * from.pitch()..][..from.row_size()];
            bytes[to.offset() + y * to.pitch()..][..to.row_size()].copy_from_slice(row);
        }
    }
    bytes
}

/// An image of random bytes, padding included, and those bytes.
fn noise(layout: ImageLayout, kind: Kind) -> (Image, Vec<u8>) {
    let mut image = host().alloc_image(layout, kind).unwrap();
    let bytes = random(image.mem().len());
    image.mem_mut().copy_from_slice(&bytes).unwrap();
    (image, bytes)
}

#[test]
fn every_format_copies_between_pitches_and_kinds_and_leaves_padding_alone() {
    for (&format, &kind) in ImageFormat::ALL.iter().zip(Kind::ALL.iter().cycle()) {
        for (to, from) in [(1, 1), (1, 32), (64, 1), (16, 128)] {
            let [to, from] = [to, from].map(|pitch| packed(format, 7, 5).pitched(pitch).unwrap());
            let ((mut dst, before), (src, bytes)) = (noise(to, kind), noise(from, Kind::Device));
            dst.copy_from(&src).unwrap();
            assert_eq!(dst.mem().to_vec().unwrap(), painted(before, to, &bytes, from), "{to:?}");
        }
    }
}

#[test]
fn a_queued_copy_of_a_region_writes_only_that_region() {
    let (large, small) = (packed(ImageFormat::I420, 15, 9), packed(ImageFormat::I420, 9, 7));
    let ((mut dst, before), (src, bytes)) =
        (noise(large, Kind::Pinned), noise(small, Kind::Device));
    let (stream, gate) = stalled_stream(&host());
    stream
        .copy_image(
            dst.region_mut(rect(10, 6, 5, 3)).unwrap(),
            src.region(rect(4, 4, 5, 3)).unwrap(),
        )
        .unwrap();
    assert!(!dst.mem().is_ready(memhal::Access::Read).unwrap());
    drop(gate);
    let (to, from) =
        (large.region(rect(10, 6, 5, 3)).unwrap(), small.region(rect(4, 4, 5, 3)).unwrap());
    assert_eq!(dst.mem().to_vec().unwrap(), painted(before, to, &bytes, from));
}

#[test]
fn a_cameras_frame_lies_over_a_view_with_its_chroma_at_row_1088() {
    let plain = packed(ImageFormat::Nv12, 1920, 1080);
    let camera = plain.with_planes(&[(0, 2048), (1088 * 2048, 2048)].map(plane)).unwrap();
    let bytes = random(4096 + 1632 * 2048);
    let ring = host().upload(&bytes).unwrap().cast::<u32>().unwrap();
    let mut output = vec![0_u8; plain.size()];
    let frame = ImageView::new(ring.view(1024..).unwrap(), camera).unwrap();
    ImageViewMut::new(&mut output, plain).unwrap().copy_from(frame).unwrap();
    assert!(output[..1920] == bytes[4096..][..1920]);
    assert!(output[1920 * 1081..][..1920] == bytes[4096 + 1089 * 2048..][..1920]);
}

#[test]
fn a_new_image_is_zeroed_and_its_planes_have_aligned_addresses() {
    let layout = packed(ImageFormat::Nv12, 100, 10).pitched(1024).unwrap();
    let image = host().alloc_image(layout, Kind::Mapped).unwrap();
    assert_eq!(image.mem().to_vec().unwrap(), [0; 15 * 1024]);
    let (start, chroma) = (image.mem().device_ptr().unwrap().address(), image.plane(1).unwrap());
    assert_eq!((start % 1024, chroma.device_ptr().unwrap().address()), (0, start + 10 * 1024));
    assert_eq!(chroma.host_ptr().unwrap().addr().get() as u64, start + 10 * 1024);
}

#[test]
fn rows_are_typed_and_checked() {
    let layout = ImageLayout::of::<[f32; 3]>(3, 2).unwrap().pitched(64).unwrap();
    let mut image = host().alloc_image(layout, Kind::Host).unwrap();
    image.row_mut::<[f32; 3]>(0, 1).unwrap()[2] = [1.0, 2.0, 3.0];
    assert_eq!(image.region(rect(2, 1, 1, 1)).unwrap().row::<f32>(0, 0).unwrap(), [1.0, 2.0, 3.0]);
    assert_eq!(image.mem().read().unwrap()[64 + 24..][..4], 1.0_f32.to_ne_bytes());
    refused(image.row::<u8>(0, 2), INVALID, "no row 2");
    refused(image.row_mut::<u8>(1, 0), INVALID, "no plane 1");
    refused(image.row::<[f32; 4]>(0, 0), INVALID, "whole number");
    let on_device = host().alloc_image(layout, Kind::Device).unwrap();
    refused(on_device.row::<u8>(0, 0), INVALID, "cannot borrow device memory");
}

#[test]
fn memory_that_is_too_short_is_refused_and_given_back() {
    let (layout, short) = (packed(ImageFormat::Nv12, 3, 3), host().upload(&[9_u32; 4]).unwrap());
    refused(ImageView::new(&short, layout), INVALID, "needs 17 bytes, and the memory has 16");
    assert_eq!(Image::new(short, layout).unwrap_err().into_inner().to_vec().unwrap(), [9; 4]);
}

#[test]
fn a_refused_copy_writes_no_plane() {
    let layout = packed(ImageFormat::Nv12, 4, 4).pitched(8).unwrap();
    let (mut dst, before) = noise(layout, Kind::Device);
    let (other_format, _) = noise(packed(ImageFormat::I420, 4, 4), Kind::Device);
    refused(dst.copy_from(&other_format), INVALID, "4x4 i420 into 4x4 nv12");
    let (mut truncated, _) = noise(layout, Kind::Device);
    truncated.mem_mut().split_off(36).unwrap();
    refused(dst.copy_from(&truncated), INVALID, "out of bounds");
    assert_eq!(dst.mem().to_vec().unwrap(), before);
}

#[test]
fn a_rectangle_moves_within_an_image_unless_it_overlaps_itself() {
    let layout = packed(ImageFormat::Nv12, 8, 8);
    let (mut image, mut before) = noise(layout, Kind::Device);
    let mut plain = ImageViewMut::new(&mut before, layout).unwrap();
    refused(plain.copy_region_within(rect(2, 2, 4, 4), rect(0, 0, 4, 4)), INVALID, "overlap");
    refused(image.copy_region_within(rect(4, 2, 2, 2), rect(0, 0, 4, 4)), INVALID, "nor scales");
    image.copy_region_within(rect(4, 2, 4, 4), rect(0, 0, 4, 4)).unwrap();
    let (to, from) =
        (layout.region(rect(4, 2, 4, 4)).unwrap(), layout.region(rect(0, 0, 4, 4)).unwrap());
    assert_eq!(image.mem().to_vec().unwrap(), painted(before.clone(), to, &before, from));
}

#[test]
fn empty_images_are_allocated_and_copied() {
    for (width, height) in [(0, 0), (0, 4), (4, 0)] {
        let layout = packed(ImageFormat::Yv12, width, height);
        let mut image = host().alloc_image(layout.pitched(64).unwrap(), Kind::Mapped).unwrap();
        image.copy_from(&host().alloc_image(layout, Kind::Device).unwrap()).unwrap();
        assert!(image.plane(2).unwrap().is_empty());
    }
}

#[test]
fn planes_in_separate_buffers_copy_to_and_from_one() {
    let whole = packed(ImageFormat::I420, 7, 5);
    let apart = whole.with_separate_planes(&[(3, 8), (0, 4), (0, 16)].map(plane)).unwrap();
    let (src, bytes) = noise(whole, Kind::Device);
    let mut frame = host().alloc_image(apart, Kind::Pinned).unwrap();
    assert_eq!(Vec::from_iter(frame.buffers().iter().map(|it| it.len())), [43, 12, 48]);
    host().stream().unwrap().copy_image(&mut frame, &src).unwrap();
    assert_eq!(frame.row::<u8>(2, 1).unwrap(), &bytes[35 + 12 + 4..][..4]);
    assert_eq!(frame.region(rect(2, 2, 2, 2)).unwrap().row::<u8>(1, 0).unwrap(), [bytes[35 + 5]]);

    let mut buffers = frame.into_buffers();
    let mut back = vec![0_u8; whole.size()];
    ImageViewMut::new(&mut back, whole)
        .unwrap()
        .copy_from(ImageView::from_buffers(&buffers, apart).unwrap())
        .unwrap();
    assert_eq!(back, bytes);

    refused(ImageView::new(&back, apart), ErrorKind::InvalidArgument, "3 buffers, but 1");
    buffers.swap(1, 2);
    let (error, buffers) = Image::from_buffers(buffers, apart).unwrap_err().into_parts();
    assert!(error.to_string().contains("buffer 2 has 12") && buffers.len() == 3, "{error}");
}

#[test]
fn a_tiled_or_compressed_image_is_never_read_as_rows() {
    const AFBC: u64 = 8 << 56 | 1;
    let linear = packed(ImageFormat::Nv12, 8, 8);
    let (mut plain, bytes) = noise(linear, Kind::Host);
    for modifier in [AFBC, (1 << 56) - 1] {
        let layout = linear.with_modifier(modifier);
        let mut tiled = Image::new(host().upload(&[7_u8; 50]).unwrap(), layout).unwrap();
        for result in [
            tiled.row::<u8>(0, 0).map(drop),
            tiled.row_mut::<u8>(0, 0).map(drop),
            tiled.plane(1).map(drop),
            tiled.region(rect(0, 0, 2, 2)).map(drop),
            tiled.copy_from(&plain),
            plain.copy_from(&tiled),
            host().stream().unwrap().copy_image(&mut plain, &tiled),
            layout.pitched(64).map(drop),
            host().alloc_image(layout, Kind::Host).map(drop),
        ] {
            refused(result, ErrorKind::Unsupported, "tiled or compressed");
        }
        assert_eq!(tiled.mem().to_vec().unwrap(), [7; 50]);
    }
    assert_eq!((plain.mem().to_vec().unwrap(), linear.with_modifier(0)), (bytes, linear));
}
