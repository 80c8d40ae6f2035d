//! The frames of a V4L2 device, which are imported once and then change hands.

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::{Context, Result};
use memhal::{Access, Device, Image, ImageFormat, ImageLayout, PlaneLayout, host};

use crate::v4l2::{Direction, Video};

/// A frame that the device does not have.
pub(crate) struct Frame {
    index: u32,
    pub(crate) image: Image,
}

pub(crate) struct Ring {
    video: Video,
    layout: ImageLayout,
    /// An output's frames that have not been used yet.
    unused: RefCell<Vec<Frame>>,
    /// The frames that the device has.
    lent: RefCell<BTreeMap<u32, Image>>,
}

impl Ring {
    /// Asks for NV12 of `size`, and takes what the driver offers. A camera starts with all the frames.
    pub(crate) fn open(
        path: &str,
        direction: Direction,
        size: (usize, usize),
        device: &Device,
    ) -> Result<Self> {
        let video = Video::open(path, direction).with_context(|| format!("cannot open {path}"))?;
        let format = video.set_format(size)?;
        let layout = ImageLayout::packed(
            ImageFormat::from_v4l2_fourcc(format.fourcc)?,
            format.width,
            format.height,
        )?;
        let layout = match format.pitches[..] {
            [pitch] => layout.with_pitch(pitch)?,
            _ => layout.with_separate_planes(&Vec::from_iter(
                format.pitches.iter().map(|&pitch| PlaneLayout { offset: 0, pitch }),
            ))?,
        };
        let ring = Self { video, layout, unused: RefCell::default(), lent: RefCell::default() };
        for index in 0..ring.video.request_frames(4)? {
            let import = |buffer| {
                // SAFETY: the device is given a frame only once it is released, and gives it back before it is acquired.
                let mut mem = unsafe { host::adopt_dma_buf(ring.video.export(index, buffer)?) }?;
                mem.attach(device)?;
                anyhow::Ok(mem)
            };
            let buffers = (0..layout.buffer_count()).map(import).collect::<Result<_>>()?;
            let mut frame = Frame { index, image: Image::from_buffers(buffers, layout)? };
            if direction == Direction::Output {
                ring.unused.borrow_mut().push(frame);
            } else {
                frame.image.buffers_mut().iter_mut().try_for_each(|mem| mem.release_external())?;
                ring.video.queue(index)?;
                ring.keep(frame);
            }
        }
        Ok(ring)
    }

    pub(crate) fn layout(&self) -> ImageLayout {
        self.layout
    }

    pub(crate) fn start(&self) -> Result<()> {
        Ok(self.video.start()?)
    }

    /// The next picture of a camera, or the next free frame of an output, once a kernel can have it.
    pub(crate) async fn take(&self) -> Result<Frame> {
        if let Some(frame) = self.unused.borrow_mut().pop() {
            return Ok(frame);
        }
        let index = self.video.dequeue().await?;
        let mut image = self
            .lent
            .borrow_mut()
            .remove(&index)
            .context("the driver gave a frame that it did not have")?;
        for mem in image.buffers_mut() {
            // V4L2 has no sync files, but other drivers may have left fences on the dma-buf.
            mem.queue_acquire_external(None)?;
            mem.ready(Access::Write).await?;
        }
        Ok(Frame { index, image })
    }

    /// Queues a frame to the device, once the work that conflicts with `access` has ended.
    pub(crate) async fn lend(&self, frame: &mut Frame, access: Access) -> Result<()> {
        for mem in frame.image.buffers_mut() {
            mem.queue_release_external(access)?.await?;
        }
        Ok(self.video.queue(frame.index)?)
    }

    /// Holds a frame that has been lent, until the device gives it back.
    pub(crate) fn keep(&self, frame: Frame) {
        self.lent.borrow_mut().insert(frame.index, frame.image);
    }
}
