//! A reference to a hardware buffer, and its lock.

use std::ffi::c_void;
use std::ptr::{NonNull, null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};

use hal::{Access, Buffer, BufferFlags, Error, ErrorKind, Native, Result};

use crate::abi::{Description, LockedPlanes};
use crate::library::{Library, check};
use crate::{Format, Geometry, Usage};

const NO_FENCE: i32 = -1;

/// An `AHardwareBuffer`, which the CPU uses between a lock and an unlock.
pub struct HardwareBuffer {
    reference: Reference,
    geometry: Geometry,
}

/// One count of a buffer.
struct Reference {
    library: &'static Library,
    raw: NonNull<c_void>,
    description: Description,
    is_locked: AtomicBool,
}

// SAFETY: a hardware buffer belongs to no thread, and its callers take turns to lock it.
unsafe impl Send for Reference {}
// SAFETY: as above.
unsafe impl Sync for Reference {}

impl HardwareBuffer {
    /// Allocates a buffer of any contents, which the CPU may also read and write.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](ErrorKind::Unavailable) off Android, [`InvalidArgument`](ErrorKind::InvalidArgument) for an empty
    /// or protected one, and the allocator's own refusal. Otherwise as for [`adopt`](Self::adopt).
    pub fn allocate(format: Format, width: u32, height: u32, usage: Usage) -> Result<Self> {
        let library = Library::get()?;
        if width == 0 || height == 0 || (format == Format::Blob && height != 1) {
            return Err(Error::invalid(
                "it needs at least one pixel, and a blob has a height of 1",
            ));
        }
        check_unprotected(usage)?;
        let usage = (usage | Usage::CPU_READ_RARELY | Usage::CPU_WRITE_RARELY).bits();
        let wanted = Description {
            width,
            height,
            layers: 1,
            format: format as u32,
            usage,
            ..Description::default()
        };
        let mut raw = null_mut();
        // SAFETY: it reads the description, and writes one pointer.
        check("AHardwareBuffer_allocate", unsafe { (library.allocate)(&wanted, &mut raw) })
            .map_err(|error| {
                error.context("the phone has no room for it, or lacks this format with this usage")
            })?;
        let raw = NonNull::new(raw).ok_or_else(|| null_answer("buffer"))?;
        // SAFETY: the new count is ours.
        Self::new(unsafe { Reference::new(library, raw) })
    }

    /// Takes a reference of its own to `buffer`. To find the planes of YUV, it locks them once for reading.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) for another format than a [`Format`], for several layers, for pixels that the
    /// CPU may not read, which may be tiled or compressed, and for planes in separate allocations.
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if it is protected.
    ///
    /// # Safety
    ///
    /// `buffer` is a live `AHardwareBuffer` that is not locked. Nothing else writes it while this one is in use, or reads
    /// it while this one is written.
    pub unsafe fn adopt(buffer: NonNull<c_void>) -> Result<Self> {
        let library = Library::get()?;
        // SAFETY: it is live, and the new count is ours.
        Self::new(unsafe {
            (library.acquire)(buffer.as_ptr());
            Reference::new(library, buffer)
        })
    }

    /// Returns the `AHardwareBuffer`, through which others can alias the memory.
    pub fn as_raw(&self) -> NonNull<c_void> {
        self.reference.raw
    }

    /// Returns where its pixels lie.
    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    fn new(reference: Reference) -> Result<Self> {
        let Description { format: code, layers, .. } = reference.description;
        check_unprotected(reference.usage())?;
        let format = Format::from_code(code).ok_or_else(|| {
            Error::unsupported(format!("its format is {code:#x}; make the AImageReader with AIMAGE_FORMAT_YUV_420_888 or RGBA_8888"))
        })?;
        if layers != 1 {
            return Err(Error::unsupported(format!(
                "it has {layers} layers, and memhal takes one"
            )));
        }
        if format != Format::Blob {
            reference
                .lock_usage(Access::Read)
                .map_err(|error| error.context("it may be tiled or compressed"))?;
        }
        let geometry = if format.is_yuv() {
            let planes = reference.lock_planes(Access::Read)?;
            reference.unlock()?;
            Geometry::yuv(format, &reference.description, &planes)?
        } else {
            Geometry::packed(format, &reference.description)?
        };
        Ok(Self { reference, geometry })
    }

    /// The address of the first plane, while the others keep their places.
    fn lock(&self, access: Access) -> Result<NonNull<c_void>> {
        let Self { reference, geometry } = self;
        if !geometry.format.is_yuv() {
            return NonNull::new(reference.lock(access)?).ok_or_else(|| null_answer("address"));
        }
        let locked = reference.lock_planes(access)?;
        if Geometry::yuv(geometry.format, &reference.description, &locked)? != *geometry {
            return Err(Error::new(
                ErrorKind::Driver,
                "its planes have moved since it was adopted",
            ));
        }
        NonNull::new(locked.planes[0].address).ok_or_else(|| null_answer("address"))
    }
}

impl Reference {
    /// # Safety
    ///
    /// `raw` is a live buffer, and one of its counts is the caller's to give.
    unsafe fn new(library: &'static Library, raw: NonNull<c_void>) -> Self {
        let mut description = Description::default();
        // SAFETY: it writes one description.
        unsafe { (library.describe)(raw.as_ptr(), &mut description) };
        Self { library, raw, description, is_locked: false.into() }
    }

    fn usage(&self) -> Usage {
        Usage::from_bits_retain(self.description.usage)
    }

    /// A lock may ask only for what the buffer was made for. A writer reads too, to keep the other bytes.
    fn lock_usage(&self, access: Access) -> Result<u64> {
        let needed = match access {
            Access::Read => &[Usage::CPU_READ_OFTEN][..],
            Access::Write => &[Usage::CPU_READ_OFTEN, Usage::CPU_WRITE_OFTEN],
        };
        needed.iter().try_fold(0, |bits, &often| match self.usage() & often {
            granted if granted.is_empty() => {
                let name = if often == Usage::CPU_READ_OFTEN { "READ" } else { "WRITE" };
                Err(Error::unsupported(format!("the hardware buffer was made without AHARDWAREBUFFER_USAGE_CPU_{name}_OFTEN; ask its producer for that")))
            }
            granted => Ok(bits | granted.bits()),
        })
    }

    fn lock(&self, access: Access) -> Result<*mut c_void> {
        let (usage, mut address) = (self.lock_usage(access)?, null_mut());
        // SAFETY: the buffer is live, and the call writes one address.
        check("AHardwareBuffer_lock", unsafe {
            (self.library.lock)(self.raw.as_ptr(), usage, NO_FENCE, null(), &mut address)
        })?;
        self.is_locked.store(true, Ordering::Relaxed);
        Ok(address)
    }

    fn lock_planes(&self, access: Access) -> Result<LockedPlanes> {
        let lock = self
            .library
            .lock_planes
            .ok_or_else(|| Error::unsupported("YUV needs Android 10 or later"))?;
        let (usage, mut planes) = (self.lock_usage(access)?, LockedPlanes::default());
        // SAFETY: the buffer is live, and the call writes one list of planes.
        check("AHardwareBuffer_lockPlanes", unsafe {
            lock(self.raw.as_ptr(), usage, NO_FENCE, null(), &mut planes)
        })?;
        self.is_locked.store(true, Ordering::Relaxed);
        Ok(planes)
    }

    /// It does nothing unless the buffer is locked.
    fn unlock(&self) -> Result<()> {
        if self.is_locked.load(Ordering::Relaxed) {
            // SAFETY: the buffer is live. With no place for a fence, the call waits for its own work.
            check("AHardwareBuffer_unlock", unsafe {
                (self.library.unlock)(self.raw.as_ptr(), null_mut())
            })?;
            self.is_locked.store(false, Ordering::Relaxed);
        }
        Ok(())
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        if let Err(error) = self.unlock() {
            tracing::warn!(%error, "cannot unlock a dropped hardware buffer");
        }
        // SAFETY: the count is this value's own.
        unsafe { (self.library.release)(self.raw.as_ptr()) };
    }
}

// SAFETY: the size ends with the last pixel that Android describes, and each lock checks that the planes are
// where they were. Whoever adopts or shares the buffer answers for its other users.
unsafe impl Buffer for HardwareBuffer {
    fn size(&self) -> usize {
        self.geometry.size
    }

    fn flags(&self) -> BufferFlags {
        let writers = Usage::CPU_WRITE_OFTEN | Usage::GPU_FRAMEBUFFER | Usage::GPU_DATA_BUFFER;
        let mut flags = BufferFlags::BRACKETED | BufferFlags::INDIVISIBLE | BufferFlags::QUICK_FREE;
        flags.set(BufferFlags::READ_ONLY, !self.reference.usage().intersects(writers));
        flags
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        None
    }

    fn native(&self) -> Option<Native> {
        None
    }

    unsafe fn begin_cpu_access(&self, access: Access) -> Result<NonNull<u8>> {
        self.lock(access).map(NonNull::cast).inspect_err(|_| _ = self.reference.unlock())
    }

    unsafe fn end_cpu_access(&self, _: Access) -> Result<()> {
        self.reference.unlock()
    }
}

fn check_unprotected(usage: Usage) -> Result<()> {
    if usage.contains(Usage::PROTECTED_CONTENT) {
        return Err(Error::invalid(
            "it is protected content, which only protected hardware may see",
        ));
    }
    Ok(())
}

fn null_answer(what: &str) -> Error {
    Error::new(ErrorKind::Driver, format!("Android gave no {what} and no error"))
}
