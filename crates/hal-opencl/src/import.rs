//! Zero-copy import of host memory, dma-bufs and Android's hardware buffers, by Arm's `cl_arm_import_memory`.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use cl3::ext::{
    CL_IMPORT_TYPE_ANDROID_HARDWARE_BUFFER_ARM, CL_IMPORT_TYPE_ARM, CL_IMPORT_TYPE_DMA_BUF_ARM,
    CL_IMPORT_TYPE_HOST_ARM,
};
use hal::{Access, BufferFlags, Capabilities, Error, ErrorKind, HostMemory, Result};
use opencl3::device::{CL_DEVICE_EXTENSIONS_WITH_VERSION, CL_DEVICE_GLOBAL_MEM_CACHELINE_SIZE};
use opencl3::error_codes::error_text;
use opencl3::memory::{CL_MEM_READ_ONLY, CL_MEM_READ_WRITE, CL_MEM_SIZE};
use opencl3::types::{cl_device_id, cl_mem, cl_name_version, cl_platform_id};

use crate::driver::{self, Driver, call, lock, query};
use crate::handle::{ClContext, ClMem, Handle};
use crate::library::ImportMemoryArm;

const EXTENSION: &str = "cl_arm_import_memory";
const HOST_EXTENSION: &str = "cl_arm_import_memory_host";
const DMA_BUF_EXTENSION: &str = "cl_arm_import_memory_dma_buf";
const HARDWARE_BUFFER_EXTENSION: &str = "cl_arm_import_memory_android_hardware_buffer";

/// `CL_IMPORT_MEMORY_WHOLE_ALLOCATION_ARM`.
const WHOLE_ALLOCATION: usize = usize::MAX;

/// The version of the extension, 1.1.0, from which an import takes copy and fill commands.
const ALLOWS_COMMANDS_FROM: u32 = 1 << 22 | 1 << 12;

/// The kernel driver checks against the CPU's cache line too, which is never shorter.
const MIN_CACHE_LINE: usize = 64;

/// How long a dropped import waits for the driver to destroy its `cl_mem`.
const DESTROY_TIMEOUT: Duration = Duration::from_secs(1);

const HOST_ADVICE: &str = "allocate with Kind::Host, which is whole pages, or Kind::Mapped instead";

/// What the driver is given to import.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Pages,
    DmaBuf(c_int),
    HardwareBuffer(NonNull<c_void>),
}

impl Source {
    fn of(memory: HostMemory) -> Self {
        match (memory.dma_buf, memory.hardware_buffer) {
            (Some(descriptor), _) => Self::DmaBuf(descriptor),
            (_, Some(buffer)) => Self::HardwareBuffer(buffer),
            (None, None) => Self::Pages,
        }
    }
}

/// A device's `clImportMemoryARM`, and its limits.
#[derive(Clone)]
pub(crate) struct Importer {
    function: ImportMemoryArm,
    pub(crate) capabilities: Capabilities,
    cache_line: usize,
    /// The driver refuses every command on an import but kernels.
    pub(crate) allows_only_kernels: bool,
}

/// The types of import that a device's `extensions` offer.
fn capabilities(extensions: &[&str]) -> Capabilities {
    // Against the specification, older drivers import without naming a type. There the call decides.
    let names_no_type =
        extensions.iter().filter(|name| name.starts_with(EXTENSION)).eq([&EXTENSION]);
    let offers = |extension| names_no_type || extensions.contains(&extension);
    let mut capabilities = Capabilities::empty();
    capabilities
        .set(Capabilities::ATTACH_HOST | Capabilities::ATTACH_READ_ONLY, offers(HOST_EXTENSION));
    capabilities.set(
        Capabilities::ATTACH_DMA_BUF | Capabilities::ATTACH_UNMAPPED_DMA_BUF,
        offers(DMA_BUF_EXTENSION),
    );
    capabilities
        .set(Capabilities::ATTACH_HARDWARE_BUFFER, extensions.contains(&HARDWARE_BUFFER_EXTENSION));
    capabilities
}

impl Importer {
    /// Finds the importer of a device with these `extensions`, or says why it has none.
    ///
    /// # Safety
    ///
    /// `device` is a live device of `platform`, which is one of `driver`'s.
    pub(crate) unsafe fn find(
        driver: Driver,
        platform: cl_platform_id,
        device: cl_device_id,
        extensions: &[&str],
    ) -> Result<Self> {
        let capabilities = capabilities(extensions);
        if capabilities.is_empty() {
            return Err(Error::unsupported(format!(
                "its driver lacks {HOST_EXTENSION} and {DMA_BUF_EXTENSION}; allocate with \
                 Kind::Mapped instead"
            )));
        }

        // SAFETY: the platform is the driver's, and the extension gives the function this type.
        let function = unsafe {
            let address = driver.extension(platform, c"clImportMemoryARM");
            std::mem::transmute::<Option<NonNull<c_void>>, ImportMemoryArm>(address)
        };
        // A driver that is loaded without an ICD loader may only export it.
        let function = function.or(driver.functions.clImportMemoryARM);
        if function.is_none() {
            return Err(Error::unsupported(
                "its driver lists cl_arm_import_memory but has no clImportMemoryARM; allocate \
                 with Kind::Mapped instead",
            ));
        }

        // SAFETY: the device is live.
        let (line, versions): (Result<u32>, Result<Vec<u8>>) = unsafe {
            (
                query!(driver, clGetDeviceInfo(device, CL_DEVICE_GLOBAL_MEM_CACHELINE_SIZE)),
                query!(driver, clGetDeviceInfo(device, CL_DEVICE_EXTENSIONS_WITH_VERSION)),
            )
        };
        let version = version_of(EXTENSION, &versions.unwrap_or_default());
        Ok(Self {
            function,
            capabilities,
            cache_line: MIN_CACHE_LINE.max(line.unwrap_or(0) as usize),
            allows_only_kernels: version.is_none_or(|version| version < ALLOWS_COMMANDS_FROM),
        })
    }

    /// Refuses what the driver would. A driver gives no reason, and some give no error either.
    pub(crate) fn check(&self, memory: HostMemory) -> Result<()> {
        let source = Source::of(memory);
        let (needed, extension) = match source {
            Source::Pages => (Capabilities::ATTACH_HOST, HOST_EXTENSION),
            Source::DmaBuf(_) => (Capabilities::ATTACH_DMA_BUF, DMA_BUF_EXTENSION),
            Source::HardwareBuffer(_) => {
                (Capabilities::ATTACH_HARDWARE_BUFFER, HARDWARE_BUFFER_EXTENSION)
            }
        };
        if !self.capabilities.contains(needed) {
            let message =
                format!("its driver lacks {extension}; allocate with Kind::Mapped instead");
            return Err(Error::unsupported(message));
        }
        let HostMemory { address, size, .. } = memory;
        let line = self.cache_line;
        let aligned = address.addr().get().is_multiple_of(line) && size.is_multiple_of(line);
        if source == Source::Pages && !aligned {
            return Err(Error::invalid(format!(
                "the address, {address:p}, and the size must be multiples of {line}; {HOST_ADVICE}"
            )));
        }
        Ok(())
    }

    /// Imports `memory`. The handle must be dropped before the [`Import`].
    ///
    /// # Safety
    ///
    /// The terms of [`hal::Allocator::attach`], and `context` has this importer's device.
    pub(crate) unsafe fn import(
        &self,
        context: &Handle<ClContext>,
        memory: HostMemory,
    ) -> Result<(Handle<ClMem>, Import)> {
        let mut flags = BufferFlags::INDIVISIBLE;
        flags.set(BufferFlags::READ_ONLY, memory.access == Access::Read);
        let mut host_address = ptr::null_mut();
        let mut source = Source::of(memory);
        let (import_type, pointer, size) = match &mut source {
            Source::DmaBuf(descriptor) => {
                (CL_IMPORT_TYPE_DMA_BUF_ARM, ptr::from_mut(descriptor).cast(), memory.size)
            }
            Source::HardwareBuffer(buffer) => {
                (CL_IMPORT_TYPE_ANDROID_HARDWARE_BUFFER_ARM, buffer.as_ptr(), WHOLE_ALLOCATION)
            }
            Source::Pages => {
                // Arm promises nothing for host memory that a device outside the CPU's and the
                // GPU's coherence domain writes.
                flags |= BufferFlags::COHERENT_WITH_CPU_ONLY;
                host_address = memory.address.as_ptr();
                (CL_IMPORT_TYPE_HOST_ARM, host_address.cast(), memory.size)
            }
        };
        let access = if flags.contains(BufferFlags::READ_ONLY) {
            CL_MEM_READ_ONLY
        } else {
            CL_MEM_READ_WRITE
        };
        // No consistency key: memhal syncs a dma-buf itself, and older drivers refuse the key.
        let properties = [CL_IMPORT_TYPE_ARM, import_type, 0];
        let (driver, properties) = (context.driver, properties.as_ptr());
        // SAFETY: the list ends with zero, the memory outlives the import, and the new reference
        // is ours.
        let handle: Handle<ClMem> = unsafe {
            let raw = driver.create("clImportMemoryARM", |_, status| {
                Some(self.function?(context.raw(), access, properties, pointer, size, status))
            });
            Handle::new(driver, raw.map_err(|error| explain_refusal(error, source))?)
        };
        if size == WHOLE_ALLOCATION {
            // SAFETY: the buffer is live.
            let imported: usize =
                unsafe { query!(driver, clGetMemObjectInfo(handle.raw(), CL_MEM_SIZE)) }?;
            if imported < memory.size {
                return Err(Error::unsupported(format!(
                    "the driver imported only {imported} bytes; the planes may lie in separate allocations"
                )));
            }
        }
        let destroyed = DestroySignal::register(&handle)?;
        Ok((handle, Import { flags, address: AtomicPtr::new(host_address), destroyed }))
    }
}

/// Mali's kernel driver calls every refusal "out of memory", so the status says little.
fn explain_refusal(error: Error, source: Source) -> Error {
    let (Some(call), Some(code)) = (error.call(), error.code()) else { return error };
    let answer = match code.try_into() {
        Ok(0) | Err(_) => "a null handle and no error",
        Ok(status) => error_text(status),
    };
    let advice = match source {
        Source::DmaBuf(_) => "the dma-buf must come from a heap or a device that the GPU can reach",
        Source::HardwareBuffer(_) => {
            "the hardware buffer needs a usage for the GPU, and all its planes in one allocation"
        }
        Source::Pages => {
            &format!("it takes ordinary pages that no other import shares; {HOST_ADVICE}")
        }
    };
    let message = format!("the driver answered with {answer}: {advice}");
    Error::new(ErrorKind::Driver, message).with_call(call, code)
}

/// The version of `extension` in a list of `cl_name_version`.
fn version_of(extension: &str, list: &[u8]) -> Option<u32> {
    list.chunks_exact(size_of::<cl_name_version>()).find_map(|entry| {
        let (version, name) = entry.split_first_chunk()?;
        (driver::text(name) == extension).then(|| u32::from_ne_bytes(*version))
    })
}

/// The state of an imported buffer. It is dropped after the `cl_mem` is released.
pub(crate) struct Import {
    pub(crate) flags: BufferFlags,
    /// Null for a dma-buf or a hardware buffer, which the CPU may use only through the buffer that maps it.
    address: AtomicPtr<u8>,
    destroyed: Arc<DestroySignal>,
}

impl Import {
    pub(crate) fn host_address(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.address.load(Ordering::Relaxed))
    }
}

impl Drop for Import {
    /// The owner frees the memory next, and a release only drops a count: the driver unpins the
    /// pages when it destroys the object. No work uses them, so the wait can be bounded.
    fn drop(&mut self) {
        let DestroySignal { is_set, changed } = &*self.destroyed;
        let waited = changed.wait_timeout_while(lock(is_set), DESTROY_TIMEOUT, |is_set| !*is_set);
        if waited.is_ok_and(|(_, waited)| waited.timed_out()) {
            tracing::warn!("something still retains the cl_mem of an import that was dropped");
        }
    }
}

/// Set, on any thread, when the driver has destroyed a `cl_mem`.
#[derive(Default)]
struct DestroySignal {
    is_set: Mutex<bool>,
    changed: Condvar,
}

impl DestroySignal {
    fn register(memory: &Handle<ClMem>) -> Result<Arc<Self>> {
        unsafe extern "C" fn set(_: cl_mem, signal: *mut c_void) {
            // SAFETY: this is the count that `register` made for it, and the driver calls it once.
            let signal = unsafe { Arc::from_raw(signal.cast_const().cast::<DestroySignal>()) };
            *lock(&signal.is_set) = true;
            signal.changed.notify_all();
        }

        let signal = Arc::new(Self::default());
        let count = Arc::into_raw(Arc::clone(&signal));
        let (driver, data) = (memory.driver, count.cast_mut().cast());
        // SAFETY: the buffer is live. If the driver refuses the callback, its count is ours again.
        unsafe {
            call!(driver, clSetMemObjectDestructorCallback(memory.raw(), Some(set), data))
                .inspect_err(|_| Arc::decrement_strong_count(count))?;
        }
        Ok(signal)
    }
}

#[cfg(test)]
mod tests {
    use hal::Capabilities;

    use super::{DMA_BUF_EXTENSION, EXTENSION, HARDWARE_BUFFER_EXTENSION, capabilities};

    #[test]
    fn the_bare_name_offers_both_types_only_if_no_type_is_named() {
        let dma_buf = Capabilities::ATTACH_DMA_BUF | Capabilities::ATTACH_UNMAPPED_DMA_BUF;
        let both = Capabilities::ATTACH_HOST | Capabilities::ATTACH_READ_ONLY | dma_buf;
        assert_eq!(capabilities(&["cl_khr_icd", EXTENSION]), both);
        assert_eq!(capabilities(&[EXTENSION, DMA_BUF_EXTENSION]), dma_buf);
        assert_eq!(
            capabilities(&[EXTENSION, HARDWARE_BUFFER_EXTENSION]),
            Capabilities::ATTACH_HARDWARE_BUFFER
        );
        assert!(capabilities(&["cl_khr_icd"]).is_empty());
    }
}
