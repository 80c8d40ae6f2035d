//! The kernels that stand for an application's, launched by the driver's bare call.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{CudaContext, result, sys};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

pub(super) struct Kernels {
    pub(super) context: Arc<CudaContext>,
    module: sys::CUmodule,
    empty: sys::CUfunction,
    spin: sys::CUfunction,
}

// SAFETY: the driver takes its handles on any thread.
unsafe impl Sync for Kernels {}

/// How much of the card a kernel takes.
#[derive(Clone, Copy)]
pub(super) enum Occupancy {
    OneThread,
    Full,
}

impl Kernels {
    pub(super) fn load(context: &Arc<CudaContext>) -> Result<Self> {
        // SAFETY: the text ends in a nul, and the module outlives its functions.
        unsafe {
            let module = result::module::load_data(PTX.as_ptr().cast())?;
            let empty = result::module::get_function(module, c"empty".into())?;
            let spin = result::module::get_function(module, c"spin".into())?;
            Ok(Self { context: Arc::clone(context), module, empty, spin })
        }
    }

    /// # Safety
    ///
    /// `stream` is a live stream of the current context.
    #[inline]
    pub(super) unsafe fn empty(&self, stream: sys::CUstream, mut buffers: [u64; 3]) -> Result<()> {
        let parameters = &mut buffers.each_mut().map(|it| std::ptr::from_mut(it).cast::<c_void>());
        // SAFETY: the kernel takes three addresses, and touches none.
        Ok(unsafe {
            result::launch_kernel(self.empty, (1, 1, 1), (1, 1, 1), 0, stream, parameters)
        }?)
    }

    /// # Safety
    ///
    /// As for [`empty`](Self::empty).
    pub(super) unsafe fn spin(
        &self,
        stream: sys::CUstream,
        time: Duration,
        occupancy: Occupancy,
    ) -> Result<()> {
        const THREADS: u32 = 512;
        let (blocks, threads) = match occupancy {
            Occupancy::OneThread => (1, 1),
            Occupancy::Full => {
                let units = self.context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
                let each =
                    self.context.attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
                (units as u32 * (each as u32 / THREADS), THREADS)
            }
        };
        let mut nanoseconds = time.as_nanos() as u64;
        let parameters = &mut [(&raw mut nanoseconds).cast::<c_void>()];
        // SAFETY: the kernel takes one number.
        Ok(unsafe {
            result::launch_kernel(self.spin, (blocks, 1, 1), (threads, 1, 1), 0, stream, parameters)
        }?)
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and the driver lets its launches finish.
        _ = unsafe { result::module::unload(self.module) };
    }
}
