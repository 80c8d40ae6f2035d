//! CUDA's hooks: a kernel in PTX, and a stream that waits for a word in pinned memory.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use hal_conformance::{Hooks, Stall};
use libloading::Library;
use memhal::{Arg, ArgMut, Device, Error, ErrorKind, Launch, Result, Stream};

const PTX: &str = concat!(include_str!("cuda.ptx"), "\0");
const THREADS: usize = 256;
const MAX_BLOCKS: usize = 4096;
/// How many streams can be stalled at once.
const WORDS: usize = 1024;
const PORTABLE_AND_MAPPED: u32 = 3;
/// Waits until the word has reached the value, counting round.
const AT_LEAST: u32 = 0;

/// Calls the driver, with each argument's type. cudarc would load a driver of its own choosing.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        let name = stringify!($name);
        match $library.get::<unsafe extern "system" fn($($type),*) -> c_int>(name) {
            Ok(function) => match function($($value),*) {
                0 => Ok(()),
                code => Err(Error::new(ErrorKind::Driver, "the driver refused").with_call(name, code)),
            },
            Err(_) => Err(Error::unsupported(format!("the driver lacks {name}"))),
        }
    }};
}

pub(super) struct CudaHooks(Arc<Resources>);

/// What the hooks hold of the driver. Handles and addresses are kept as integers.
struct Resources {
    library: Library,
    /// Its launches make the context current.
    stream: Stream,
    module: Result<usize>,
    words: usize,
    /// The words that no stall holds. A word only counts up, so late waiters still get through.
    idle: Mutex<Vec<usize>>,
}

impl CudaHooks {
    pub(super) fn for_device(device: &Device) -> Result<Box<dyn Hooks>> {
        let usual = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        let path = std::env::var_os("MEMHAL_CUDA_LIBRARY").filter(|path| !path.is_empty());
        // SAFETY: the backend has loaded this library already.
        let library = unsafe { Library::new(path.unwrap_or_else(|| usual.into())) }
            .map_err(|error| Error::unsupported(format!("the hooks find no driver: {error}")))?;
        let (stream, mut module, mut words) = (device.stream()?, 0, 0);
        // SAFETY: those are the prototypes. The text ends in a nul, and the words are ours to clear.
        let loaded = stream.launch(|_| unsafe {
            call!(library, cuMemHostAlloc(
                &mut words => *mut usize, 4 * WORDS => usize, PORTABLE_AND_MAPPED => u32))?;
            ptr::with_exposed_provenance_mut::<u32>(words).write_bytes(0, WORDS);
            Ok(call!(library, cuModuleLoadData(&mut module => *mut usize, PTX.as_ptr() => *const u8)))
        })?;
        let module = loaded.map(|()| module).map_err(|error| {
            Error::unsupported(format!("this driver does not load the kernel hook: {error}"))
        });
        let idle = Mutex::new((0..WORDS).map(|index| words + 4 * index).collect());
        Ok(Box::new(Self(Arc::new(Resources { library, stream, module, words, idle }))))
    }
}

impl Hooks for CudaHooks {
    unsafe fn add(
        &self,
        launch: &Launch<'_>,
        dst: ArgMut<u8>,
        src: Arg<u8>,
        addend: u8,
    ) -> Result<()> {
        let (library, module, mut kernel) = (&self.0.library, self.0.module.clone()?, 0);
        let values = [dst.ptr()?.address(), src.ptr()?.address(), dst.len() as u64, addend.into()];
        let parameters = values.each_ref();
        let blocks = dst.len().div_ceil(THREADS).min(MAX_BLOCKS) as u32;
        // SAFETY: those are the prototypes, and the kernel touches just what the launch granted.
        unsafe {
            call!(library, cuModuleGetFunction(
                &mut kernel => *mut usize, module => usize, c"add_bytes".as_ptr() => *const c_char))?;
            call!(library, cuLaunchKernel(
                kernel => usize, blocks => u32, 1 => u32, 1 => u32,
                THREADS as u32 => u32, 1 => u32, 1 => u32, 0 => u32, launch.raw_stream() => *mut c_void,
                parameters.as_ptr() => *const &u64, ptr::null() => *const c_void))
        }
    }

    fn stall(&self, launch: &Launch<'_>) -> Result<Stall> {
        let resources = Arc::clone(&self.0);
        let address = resources.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let address = address.ok_or_else(|| Error::invalid("too many streams are stalled"))?;
        // SAFETY: the word lives as long as `resources`, which the stall holds.
        let word =
            move || unsafe { AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(address)) };
        let value = word().load(Ordering::Relaxed).wrapping_add(1);
        let stall = Stall::new(move || {
            word().store(value, Ordering::SeqCst);
            resources.idle.lock().unwrap_or_else(PoisonError::into_inner).push(address);
        });
        // SAFETY: that is the prototype, and the words are freed only once the context is idle.
        let queued = unsafe {
            call!(self.0.library, cuStreamWaitValue32_v2(
                launch.raw_stream() => *mut c_void, address as u64 => u64, value => u32, AT_LEAST => u32))
        };
        queued.map(|()| stall)
    }

    fn fail(&self, launch: &Launch<'_>) -> Result<()> {
        super::simulated::fail(&self.0.library, launch)
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        // SAFETY: those are the prototypes. Once the context is idle, nothing uses either.
        _ = self.stream.launch(|_| unsafe {
            call!(self.library, cuCtxSynchronize())?;
            call!(self.library, cuMemFreeHost(self.words => usize))?;
            call!(self.library, cuModuleUnload(self.module.clone()? => usize))
        });
    }
}
