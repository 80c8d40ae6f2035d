//! The copy kernel, whose source is `copy.cu`.
//!
//! A short batch's list travels in its launch's parameter, which the driver copies before it returns.
//! A long one would take many such launches, and on a busy card each of them waits for a whole kernel of
//! the application's. So its list goes into pinned memory, for one launch, unless none is free or a graph
//! would have to keep it.

mod lists;
mod plan;
#[cfg(test)]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod tests;

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUfunc_st, CUmod_st};
use hal::{Piece, Result, Rows};

use self::lists::Lists;
pub(crate) use self::plan::can_address;
use self::plan::{Launch, ListParameter};
use crate::abi::Handle;
use crate::context::Context;
use crate::stream::BoundStream;

const PTX: &str = concat!(include_str!("copy.ptx"), "\0");

struct Module {
    context: Arc<Context>,
    handle: Handle<CUmod_st>,
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and the driver lets launches that are under way finish.
        self.context.clean_up(|driver| unsafe { driver.cuModuleUnload(self.handle.0) });
    }
}

pub(crate) struct CopyKernel {
    pieces: Handle<CUfunc_st>,
    list: Handle<CUfunc_st>,
    rows: Handle<CUfunc_st>,
    lists: Option<Lists>,
    _module: Module,
}

impl CopyKernel {
    /// Loads the module and its functions now. Lazy loading could make the first launch wait for
    /// running kernels.
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self> {
        let driver = context.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the text ends in a nul, and it writes one handle.
        unsafe { driver.cuModuleLoadData(&mut handle, PTX.as_ptr().cast()) }.check()?;
        let _module = Module { context: Arc::clone(context), handle: Handle(handle) };
        let function = |name: &CStr| {
            let mut function = ptr::null_mut();
            // SAFETY: the module is loaded, and it writes one handle.
            let status =
                unsafe { driver.cuModuleGetFunction(&mut function, handle, name.as_ptr()) };
            status.check().map(|()| Handle(function))
        };
        Ok(Self {
            pieces: function(c"memhal_copy_pieces")?,
            list: function(c"memhal_copy_list")?,
            rows: function(c"memhal_copy_rows")?,
            lists: Lists::allocate(context).ok(),
            _module,
        })
    }
}

/// The copy kernel, with the addresses at which it sees both ends of a copy.
#[derive(Clone, Copy)]
pub(crate) struct KernelCopy<'a> {
    pub(crate) kernel: &'a CopyKernel,
    pub(crate) dst: CUdeviceptr,
    pub(crate) src: CUdeviceptr,
}

/// These have the terms of use of [`hal::Memcpy`], and take a stream of the kernel's context.
impl KernelCopy<'_> {
    pub(crate) unsafe fn copy_rows(self, stream: BoundStream<'_>, rows: Rows) -> Result<()> {
        let Rows { width, height, dst_pitch, src_pitch } = rows;
        let piece = |row| Piece { dst: row * dst_pitch, src: row * src_pitch, len: width };
        // SAFETY: either way covers just the caller's rows, with that function's parameters.
        unsafe {
            if width > plan::MAX_ROW {
                return self.copy_pieces(stream, (0..height).map(piece));
            }
            plan::rows(self.dst, self.src, rows, |launch| run(stream, &self.kernel.rows, launch))
        }
    }

    pub(crate) unsafe fn copy_pieces(
        self,
        stream: BoundStream<'_>,
        pieces: impl Iterator<Item = Piece> + Clone,
    ) -> Result<()> {
        let Self { kernel, dst, src } = self;
        let mut segments = plan::segments(pieces);
        // SAFETY: each plan covers just the caller's pieces, with its own function's parameter.
        unsafe {
            while let Some(lists) = &kernel.lists
                && segments.clone().nth(plan::SEGMENTS).is_some()
                && !stream.is_capturing()?
                && let Some(launched) = lists.with_free(stream, |list, entries| {
                    let parameter = &ListParameter { dst, src, entries };
                    plan::list(parameter, list, &mut segments, |it| run(stream, &kernel.list, it))
                })
            {
                launched?;
            }
            plan::pieces(dst, src, segments, |launch| run(stream, &kernel.pieces, launch))
        }
    }
}

/// # Safety
///
/// `P` is the function's one parameter, and names memory that the stream may use.
unsafe fn run<P>(
    stream: BoundStream<'_>,
    function: &Handle<CUfunc_st>,
    launch: Launch<P>,
) -> Result<()> {
    let (BoundStream { driver, handle }, Launch { blocks, threads, parameter }) = (stream, launch);
    let list = &mut ptr::from_ref(parameter).cast_mut().cast::<c_void>();
    // SAFETY: the caller's terms. The driver only reads the parameter, and only during the call.
    let status = unsafe {
        let extra = ptr::null_mut();
        driver.cuLaunchKernel(function.0, blocks, 1, 1, threads, 1, 1, 0, handle, list, extra)
    };
    status.check()
}
