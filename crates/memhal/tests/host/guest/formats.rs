//! The formats' sizes and byte orders, against a real V4L2 driver's.

use memhal::host::adopt_dma_buf;
use memhal::{ColorModel, Image, ImageFormat, ImageLayout, ImageView};

use super::drivers::vivid::{Camera, Memory};

#[test]
#[ignore = "needs cargo xtask vm"]
fn pitches_and_sizes_are_the_cameras_own() {
    let mut unknown = Vec::new();
    for (format, fourcc) in ImageFormat::ALL.iter().filter_map(|&it| Some((it, it.v4l2_fourcc()?)))
    {
        for size in [(320, 180), (66, 18), (67, 35)] {
            let (_, theirs) = Camera::open_as(Memory::UserPtr, fourcc, size);
            if theirs.fourcc != fourcc {
                unknown.push(format);
                break;
            }
            let ours = ImageLayout::packed(format, theirs.width, theirs.height).unwrap();
            let shares_chroma =
                format.color_model() == ColorModel::Yuv && format != ImageFormat::Nv24;
            if shares_chroma && theirs.width % 2 == 1 {
                // The camera has no room for the chroma of the last pixels, so such a frame must not fit.
                let frame = vec![0_u8; theirs.size];
                assert!(
                    ours.with_pitch(theirs.pitch)
                        .and_then(|it| ImageView::new(&frame, it))
                        .is_err(),
                    "{ours}: {theirs:?}"
                );
                continue;
            }
            assert_eq!(
                (ours.planes()[0].pitch(), ours.size()),
                (theirs.pitch, theirs.size),
                "{ours}: {theirs:?}"
            );
            assert_eq!(ours.with_pitch(theirs.pitch).unwrap(), ours);
        }
    }
    assert_eq!(unknown, [ImageFormat::P010]);
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn the_red_bar_is_where_each_format_says() {
    use ImageFormat::*;
    /// A plane, and a byte of a pair of pixels there.
    type Probe = (usize, usize);
    let red_over_blue: [(ImageFormat, Probe, Probe); 16] = [
        (Rgb8, (0, 0), (0, 2)),
        (Bgr8, (0, 2), (0, 0)),
        (Rgba8, (0, 0), (0, 2)),
        (Bgra8, (0, 2), (0, 0)),
        (Rgbx8, (0, 0), (0, 2)),
        (Bgrx8, (0, 2), (0, 0)),
        (Rgb565, (0, 1), (0, 0)),
        (Yuyv, (0, 3), (0, 1)),
        (Yvyu, (0, 1), (0, 3)),
        (Uyvy, (0, 2), (0, 0)),
        (I420, (2, 0), (1, 0)),
        (Yv12, (1, 0), (2, 0)),
        (Nv12, (1, 1), (1, 0)),
        (Nv21, (1, 0), (1, 1)),
        (Nv16, (1, 1), (1, 0)),
        (Nv24, (1, 1), (1, 0)),
    ];
    for (format, red, blue) in red_over_blue {
        let (camera, theirs) =
            Camera::open_as(Memory::Mmap, format.v4l2_fourcc().unwrap(), (320, 180));
        (0..2).for_each(|index| camera.queue_own(index));
        camera.start();
        // SAFETY: the frame is never queued again.
        let mem = unsafe { adopt_dma_buf(camera.export(camera.dequeue())) }.unwrap();
        let frame = Image::new(
            mem,
            ImageLayout::packed(format, 320, 180).unwrap().with_pitch(theirs.pitch).unwrap(),
        )
        .unwrap();
        // The sixth of eight bars.
        let bar = frame.region(crate::rect(220, 178, 2, 2)).unwrap();
        let [red, blue] = [red, blue].map(|(plane, byte)| bar.row::<u8>(plane, 0).unwrap()[byte]);
        assert!(red.saturating_sub(blue) > 80, "{format}: {red} and {blue}");
    }
}
