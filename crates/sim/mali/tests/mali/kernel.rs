//! An application's kernel, written with opencl3.

use std::mem::ManuallyDrop;

use memhal::{Device, Stream, View, ViewMut};
use opencl3::command_queue::{CommandQueue, enqueue_barrier_with_wait_list};
use opencl3::context::Context;
use opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::program::Program;

const SOURCE: &str = "
kernel void invert(global uchar *dst, ulong dst_offset, global const uchar *src, ulong src_offset) {
    dst[dst_offset + get_global_id(0)] = ~src[src_offset + get_global_id(0)];
}";

/// Writes the complement of each byte.
pub(crate) struct Invert(Kernel);

impl Invert {
    pub(crate) fn new(device: &Device) -> Self {
        let id = memhal::opencl::device_id(device).unwrap();
        let context = ManuallyDrop::new(Context::new(device.raw_context(), &[id]));
        let program = Program::create_and_build_from_source(&context, SOURCE, "").unwrap();
        Self(Kernel::create(&program, "invert").unwrap())
    }

    pub(crate) fn launch<'a>(
        &self,
        stream: &'a Stream,
        dst: impl Into<ViewMut<'a, u8>>,
        src: impl Into<View<'a, u8>>,
    ) -> memhal::Result<()> {
        self.launch_after(|| (), stream, dst, src)
    }

    /// Calls `first` once the launch has its arguments, and then queues the kernel.
    pub(crate) fn launch_after<'a>(
        &self,
        first: impl FnOnce(),
        stream: &'a Stream,
        dst: impl Into<ViewMut<'a, u8>>,
        src: impl Into<View<'a, u8>>,
    ) -> memhal::Result<()> {
        stream.launch(|launch| unsafe {
            let (dst, src) = (launch.write(dst)?, launch.read(src)?);
            first();
            let mut call = ExecuteKernel::new(&self.0);
            for buffer in [dst.handle()?, src.handle()?] {
                call.set_arg(&buffer.raw).set_arg(&buffer.byte_offset);
            }
            let queue = ManuallyDrop::new(CommandQueue::new(launch.raw_stream(), 3));
            call.set_global_work_size(src.len()).enqueue_nd_range(&queue).unwrap();
            Ok(())
        })
    }
}

pub(crate) fn inverted(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().map(|byte| !byte).collect()
}

/// Holds a stream until it is dropped.
pub(crate) struct Gate(Event);

impl Gate {
    pub(crate) fn close(stream: &Stream) -> Self {
        let gate = create_user_event(stream.device().raw_context()).unwrap();
        Event::new(unsafe { enqueue_barrier_with_wait_list(stream.as_raw(), 1, &gate) }.unwrap());
        Self(Event::new(gate))
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        set_user_event_status(self.0.get(), CL_COMPLETE).unwrap();
    }
}
