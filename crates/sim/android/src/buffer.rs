//! One hardware buffer.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ndk_sys::{
    AHardwareBuffer_Desc, AHardwareBuffer_Format as Format, AHardwareBuffer_Plane,
    AHardwareBuffer_UsageFlags as Usage,
};

use crate::{YUV, is_set, violation};

const READS: u64 = Usage::AHARDWAREBUFFER_USAGE_CPU_READ_MASK.0;
const WRITES: u64 = Usage::AHARDWAREBUFFER_USAGE_CPU_WRITE_MASK.0;
/// The offset of planes that are `apart`.
const FAR: usize = 1 << 30;

/// `native_handle_t` with one descriptor, which is how a GPU's driver finds the memory.
#[repr(C)]
pub(crate) struct NativeHandle {
    version: c_int,
    descriptor_count: c_int,
    integer_count: c_int,
    descriptor: c_int,
}

pub(crate) struct Buffer {
    pub(crate) description: AHardwareBuffer_Desc,
    pub(crate) handle: NativeHandle,
    /// The offset, the bytes from sample to sample, and the pitch of each plane.
    planes: Vec<[u32; 3]>,
    memory: Mapping,
    /// The locked copy, and whether it is to be written back.
    lock: Mutex<Option<(Mapping, bool)>>,
    _file: File,
}

impl Buffer {
    pub(crate) fn new(mut description: AHardwareBuffer_Desc) -> io::Result<Self> {
        let AHardwareBuffer_Desc { width, height, .. } = description;
        if u64::from(width) * u64::from(height) > 1 << 26 {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let (stride, rows) = (width.next_multiple_of(64), height.next_multiple_of(16));
        description.stride = stride;
        let packed = |bytes| (vec![[0, bytes, stride * bytes]], stride * bytes * height);
        let luma = stride * rows;
        let (planes, size) = match Format(description.format) {
            Format::AHARDWAREBUFFER_FORMAT_BLOB => (vec![[0, 1, width]], width),
            Format::AHARDWAREBUFFER_FORMAT_R8_UNORM => packed(1),
            Format::AHARDWAREBUFFER_FORMAT_R5G6B5_UNORM
            | Format::AHARDWAREBUFFER_FORMAT_R16_UINT => packed(2),
            Format::AHARDWAREBUFFER_FORMAT_R8G8B8_UNORM => packed(3),
            Format::AHARDWAREBUFFER_FORMAT_R16G16B16A16_FLOAT => packed(8),
            Format::AHARDWAREBUFFER_FORMAT_YCbCr_P010 => (
                vec![[0, 2, 2 * stride], [2 * luma, 4, 2 * stride], [2 * luma + 2, 4, 2 * stride]],
                3 * luma,
            ),
            Format::AHARDWAREBUFFER_FORMAT_Y8Cb8Cr8_420 => {
                let [blue, red] = if is_set(YUV, "yv12") {
                    [luma + luma / 4, luma].map(|offset| [offset, 1, stride / 2])
                } else {
                    let blue = u32::from(!is_set(YUV, "nv12"));
                    [luma + blue, luma + 1 - blue].map(|offset| [offset, 2, stride])
                };
                (vec![[0, 1, stride], blue, red], luma + luma / 2)
            }
            _ => packed(4),
        };
        let file = allocate(size as usize)?;
        let memory = Mapping::new(size as usize, libc::MAP_SHARED, file.as_raw_fd())?;
        // SAFETY: the mapping is new, and has this size.
        unsafe { memory.address.write_bytes(0xA5, memory.size) };
        let handle = NativeHandle {
            version: 12,
            descriptor_count: 1,
            integer_count: 0,
            descriptor: file.as_raw_fd(),
        };
        Ok(Self { description, handle, planes, memory, lock: Mutex::new(None), _file: file })
    }

    pub(crate) fn lock(&self, usage: u64) -> io::Result<Vec<AHardwareBuffer_Plane>> {
        let is_allowed = |mask| usage & mask == 0 || self.description.usage & mask != 0;
        if usage == 0 || usage & !(READS | WRITES) != 0 || !is_allowed(READS) || !is_allowed(WRITES)
        {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        let copy = Mapping::new(self.memory.size, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)?;
        if usage & READS != 0 {
            copy.copy_from(&self.memory);
        }
        let planes = self.planes.iter().map(|&[offset, step, pitch]| {
            let offset = offset as usize + if offset > 0 && is_set(YUV, "apart") { FAR } else { 0 };
            AHardwareBuffer_Plane {
                data: copy.address.wrapping_add(offset).cast(),
                pixelStride: step,
                rowStride: pitch,
            }
        });
        let planes = planes.collect();
        if self.locked().replace((copy, usage & WRITES != 0)).is_some() {
            violation("a buffer was locked twice");
        }
        Ok(planes)
    }

    pub(crate) fn unlock(&self) {
        match self.locked().take() {
            Some((copy, true)) => self.memory.copy_from(&copy),
            Some(_) => {}
            None => violation("a buffer that is not locked was unlocked"),
        }
    }

    fn locked(&self) -> MutexGuard<'_, Option<(Mapping, bool)>> {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.locked().is_some() {
            violation("a locked buffer lost its last reference");
        }
    }
}

fn allocate(size: usize) -> io::Result<File> {
    let owned = |descriptor: c_int| match descriptor {
        // SAFETY: both calls below make a new descriptor.
        0.. => Ok(unsafe { File::from_raw_fd(descriptor) }),
        _ => Err(io::Error::last_os_error()),
    };
    let Ok(heap) = File::open("/dev/dma_heap/system") else {
        // SAFETY: the name is a C string.
        let file = owned(unsafe {
            libc::syscall(libc::SYS_memfd_create, c"hardware-buffer".as_ptr(), libc::MFD_CLOEXEC)
        } as c_int)?;
        return file.set_len(size as u64).map(|()| file);
    };
    // The length in two words, the new descriptor, its flags, and the heap's flags.
    let mut request = [size as c_int, 0, 0, libc::O_RDWR | libc::O_CLOEXEC, 0, 0];
    // SAFETY: this is the layout of `DMA_HEAP_IOCTL_ALLOC` on a little-endian machine.
    let status = unsafe {
        libc::ioctl(
            heap.as_raw_fd(),
            libc::_IOWR::<[c_int; 6]>(b'H'.into(), 0),
            request.as_mut_ptr(),
        )
    };
    owned(if status == 0 { request[2] } else { status })
}

/// Once dropped it faults, and its addresses are never used again.
struct Mapping {
    address: *mut u8,
    size: usize,
}

// SAFETY: it owns its pages.
unsafe impl Send for Mapping {}
// SAFETY: they are reached only under the buffer's lock, or by the one who holds that.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(size: usize, flags: c_int, descriptor: c_int) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        match unsafe {
            libc::mmap(null_mut(), size, libc::PROT_READ | libc::PROT_WRITE, flags, descriptor, 0)
        } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            address => Ok(Self { address: address.cast(), size }),
        }
    }

    fn copy_from(&self, other: &Self) {
        // SAFETY: both are mapped, and have the buffer's size.
        unsafe { self.address.copy_from_nonoverlapping(other.address, self.size) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: it replaces only our own pages.
        unsafe {
            libc::mmap(self.address.cast::<c_void>(), self.size, libc::PROT_NONE, flags, -1, 0)
        };
    }
}
