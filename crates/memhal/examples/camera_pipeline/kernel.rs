//! The kernel, which inverts each byte of each plane.

use std::mem::ManuallyDrop;

use anyhow::{Error, Result};
use memhal::{Device, Image, Stream};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::program::Program;

const SOURCE: &str = "
kernel void negative(global uchar *dst, ulong dst_offset, ulong dst_pitch,
                     global const uchar *src, ulong src_offset, ulong src_pitch) {
    size_t x = get_global_id(0), y = get_global_id(1);
    dst[dst_offset + y * dst_pitch + x] = ~src[src_offset + y * src_pitch + x];
}";

pub(crate) struct Negative(Kernel);

impl Negative {
    pub(crate) fn build(device: &Device) -> Result<Self> {
        // The context is memhal's, so opencl3 must not release it.
        let context = ManuallyDrop::new(Context::new(
            device.raw_context(),
            &[memhal::opencl::device_id(device)?],
        ));
        let program =
            Program::create_and_build_from_source(&context, SOURCE, "").map_err(Error::msg)?;
        Ok(Self(Kernel::create(&program, "negative")?))
    }

    /// The two images have one format and size.
    pub(crate) fn launch(&self, stream: &Stream, dst: &mut Image, src: &Image) -> Result<()> {
        let layout = *dst.layout();
        for (index, (to, from)) in layout.planes().iter().zip(src.layout().planes()).enumerate() {
            stream.launch(|launch| {
                let (dst, src) = (
                    launch.write(dst.plane_mut(index)?)?.handle()?,
                    launch.read(src.plane(index)?)?.handle()?,
                );
                let queue = ManuallyDrop::new(CommandQueue::new(launch.raw_stream(), 3));
                let mut call = ExecuteKernel::new(&self.0);
                // SAFETY: these are the kernel's parameters, and it stays within the two planes.
                Ok(unsafe {
                    for (buffer, pitch) in [(dst, to.pitch()), (src, from.pitch())] {
                        call.set_arg(&buffer.raw)
                            .set_arg(&buffer.byte_offset)
                            .set_arg(&(pitch as u64));
                    }
                    call.set_global_work_sizes(&[to.row_size(), to.rows()]).enqueue_nd_range(&queue)
                })
            })??;
        }
        Ok(())
    }
}
