//! Two loops on one thread. One queues a kernel for each frame, and the other hands on what the kernels have done.

use anyhow::{Context, Result, bail, ensure};
use futures_lite::future::try_zip;
use memhal::{Access, Device, Image, StreamOptions};
use tokio::sync::mpsc::unbounded_channel;

use crate::kernel::Negative;
use crate::ring::Ring;
use crate::v4l2::Direction;

const FRAMES: usize = 10;

pub(crate) async fn run() -> Result<()> {
    let [_, camera, output, size] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: camera_pipeline CAMERA OUTPUT WIDTHxHEIGHT");
    };
    let (width, height) = size.split_once('x').context("give the size as in 1920x1080")?;
    let device = Device::open("opencl")?;
    let camera =
        Ring::open(camera, Direction::Capture, (width.parse()?, height.parse()?), &device)?;
    let output = Ring::open(
        output,
        Direction::Output,
        (camera.layout().width(), camera.layout().height()),
        &device,
    )?;
    let (from, to) = (camera.layout(), output.layout());
    ensure!(
        from.to_string() == to.to_string(),
        "the camera gives {from}, and the output takes {to}"
    );

    // On this stream, a launch that would hold up the thread is an error.
    let stream = device.stream_with(StreamOptions::new().never_block())?;
    let (kernel, (sender, mut in_flight)) = (Negative::build(&device)?, unbounded_channel());
    camera.start()?;
    output.start()?;
    let process = async {
        for _ in 0..FRAMES {
            let (picture, mut negative) = (camera.take().await?, output.take().await?);
            kernel.launch(&stream, &mut negative.image, &picture.image)?;
            sender.send((picture, negative))?;
        }
        anyhow::Ok(())
    };
    let deliver = async {
        for number in 0..FRAMES {
            let (mut picture, mut negative) =
                in_flight.recv().await.context("the frames have ended")?;
            // The output and the check read the result together.
            output.lend(&mut negative, Access::Read).await?;
            check(&negative.image, &picture.image)
                .with_context(|| format!("frame {number} is wrong"))?;
            output.keep(negative);
            camera.lend(&mut picture, Access::Write).await?;
            camera.keep(picture);
        }
        Ok(())
    };
    try_zip(process, deliver).await?;

    for device in [&device, &Device::open("host")?] {
        let stats = device.transfer_stats();
        let copied = stats.direct_bytes + stats.blocking_bytes + stats.staged_bytes;
        ensure!(copied == 0 && stats.blocked.is_zero(), "{device} copied or waited: {stats:?}");
    }
    println!(
        "{FRAMES} frames of {from} (buffers a frame: {}) went through {} with no copy and no wait, and every pixel is right",
        from.buffer_count(),
        device.info().name
    );
    Ok(())
}

fn check(negative: &Image, picture: &Image) -> Result<()> {
    for (index, plane) in picture.layout().planes().iter().enumerate() {
        for y in 0..plane.rows() {
            let expected = picture.row::<u8>(index, y)?.iter().map(|sample| !sample);
            ensure!(
                negative.row::<u8>(index, y)?.iter().copied().eq(expected),
                "row {y} of plane {index} differs"
            );
        }
    }
    Ok(())
}
