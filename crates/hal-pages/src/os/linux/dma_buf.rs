//! The kernel's interfaces for dma-bufs: dma-heap, udmabuf, cache maintenance and fences.

use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use hal::{Access, Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags, SeekFrom};
use rustix::io::{Errno, retry_on_intr};
use rustix::ioctl::{Ioctl, IoctlOutput, Opcode, Setter, Updater, ioctl, opcode};

use super::error::{allocation_error, syscall_error};
use super::mapping::Mapping;
use crate::system::read_number;

const HEAPS: &str = "/dev/dma_heap";

/// The file systems that dma-bufs belong to: their own, and before Linux 5.3 the anonymous one.
const FILE_SYSTEMS: [i128; 2] = [0x444d_4142, ANONYMOUS_FILES];
pub(super) const ANONYMOUS_FILES: i128 = 0x0904_1934;

/// `struct dma_heap_allocation_data`.
#[repr(C)]
struct HeapAllocation {
    len: u64,
    fd: i32,
    fd_flags: u32,
    heap_flags: u64,
}

/// `struct udmabuf_create`.
#[repr(C)]
struct Udmabuf {
    memfd: i32,
    flags: u32,
    offset: u64,
    size: u64,
}

// SAFETY: `UDMABUF_CREATE` only reads this structure, and returns a new descriptor.
unsafe impl Ioctl for Udmabuf {
    type Output = OwnedFd;
    const IS_MUTATING: bool = false;

    fn opcode(&self) -> Opcode {
        opcode::write::<Self>(b'u', 0x42)
    }

    fn as_ptr(&mut self) -> *mut c_void {
        std::ptr::from_mut(self).cast()
    }

    unsafe fn output_from_ptr(fd: IoctlOutput, _: *mut c_void) -> Result<OwnedFd, Errno> {
        // SAFETY: the call succeeded, so the descriptor is new and nobody else's.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

/// Opens an allocator's device. `missing` says what to do if there is none.
fn open(path: &str, missing: impl FnOnce() -> String) -> Result<OwnedFd> {
    fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).map_err(|errno| match errno {
        Errno::NOENT => Error::unsupported(format!("{path} does not exist; {}", missing())),
        Errno::ACCESS | Errno::PERM if cfg!(target_os = "android") => Error::unsupported(format!(
            "Android's SELinux policy keeps this process from {path}; as a rule, an app may open only \
             {HEAPS}/system"
        )),
        Errno::ACCESS | Errno::PERM => {
            Error::unsupported(format!("this user may not open {path}; grant access with udev"))
        }
        _ => syscall_error("open", errno).context(path),
    })
}

pub(crate) fn dma_heap(heap: &str, size: usize) -> Result<OwnedFd> {
    const ALLOCATE: Opcode = opcode::read_write::<HeapAllocation>(b'H', 0);
    let heap = open(&format!("{HEAPS}/{heap}"), || {
        let entries = std::fs::read_dir(HEAPS).into_iter().flatten().flatten();
        let names: Vec<_> = entries.map(|entry| entry.file_name().display().to_string()).collect();
        match names.as_slice() {
            [] => "this kernel has no dma-heap (CONFIG_DMABUF_HEAPS)".to_owned(),
            names => format!("the heaps here are {}", names.join(", ")),
        }
    })?;
    let fd_flags = (OFlags::RDWR | OFlags::CLOEXEC).bits();
    let mut request = HeapAllocation { len: size as u64, fd: 0, fd_flags, heap_flags: 0 };
    // SAFETY: this is the structure that the opcode takes.
    unsafe { ioctl(&heap, Updater::<ALLOCATE, _>::new(&mut request)) }
        .map_err(|errno| allocation_error("DMA_HEAP_IOCTL_ALLOC", errno, size))?;
    // SAFETY: the call succeeded, so the descriptor is new and nobody else's.
    Ok(unsafe { OwnedFd::from_raw_fd(request.fd) })
}

pub(crate) fn udmabuf(size: usize) -> Result<OwnedFd> {
    const CLOSE_ON_EXEC: u32 = 1;
    const LIMIT: &str = "/sys/module/udmabuf/parameters/size_limit_mb";
    let advice = if cfg!(target_os = "android") {
        "use the dma-heap \"system\""
    } else {
        "load the udmabuf module, or use a dma-heap"
    };
    let device = open("/dev/udmabuf", || advice.to_owned())?;
    let limit = read_number(LIMIT).map(|mebibytes| mebibytes.saturating_mul(1 << 20));
    if let Some(limit) = limit.filter(|&limit| size > limit) {
        let message = format!("a udmabuf holds at most {limit} bytes; raise {LIMIT}");
        return Err(Error::new(ErrorKind::TooLarge, message)
            .with_requested(size)
            .with_limit(limit));
    }
    let file = fs::memfd_create("memhal", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .map_err(|errno| syscall_error("memfd_create", errno))?;
    fs::ftruncate(&file, size as u64)
        .map_err(|errno| allocation_error("ftruncate", errno, size))?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK).map_err(|errno| syscall_error("fcntl", errno))?;
    let request =
        Udmabuf { memfd: file.as_raw_fd(), flags: CLOSE_ON_EXEC, offset: 0, size: size as u64 };
    // SAFETY: the device is udmabuf, whose request this is.
    unsafe { ioctl(&device, request) }
        .map_err(|errno| allocation_error("UDMABUF_CREATE", errno, size))
}

/// Checks that `descriptor` is a dma-buf, and returns its size and the access that its mode allows.
pub(crate) fn describe_dma_buf(descriptor: &OwnedFd) -> Result<(usize, Access)> {
    let file_system =
        fs::fstatfs(descriptor).map_err(|errno| syscall_error("fstatfs", errno))?.f_type;
    let mut size = 0;
    // Seeking would move the offset of an ordinary file.
    if FILE_SYSTEMS.contains(&file_system.into()) {
        let end = fs::seek(descriptor, SeekFrom::End(0)).unwrap_or(0);
        size = usize::try_from(end).unwrap_or(0);
    }
    if size == 0 {
        return Err(Error::invalid("the descriptor is not a dma-buf"));
    }
    let mode = fs::fcntl_getfl(descriptor).map_err(|errno| syscall_error("fcntl", errno))?;
    let access = match mode & OFlags::RWMODE {
        OFlags::RDONLY => Access::Read,
        OFlags::RDWR => Access::Write,
        _ => return Err(Error::invalid("the dma-buf is write-only; export it with O_RDWR")),
    };
    Ok((size, access))
}

/// The error is [`Unsupported`](ErrorKind::Unsupported) if the CPU may not map it.
pub(crate) fn map_dma_buf(descriptor: &OwnedFd, size: usize, access: Access) -> Result<Mapping> {
    Mapping::shared(descriptor.as_fd(), size, access).map_err(|errno| match errno {
        Errno::NOMEM => allocation_error("mmap", errno, size),
        _ => Error::unsupported("the dma-buf's exporter does not let the CPU map it; attach it to a device, and use it on a stream there")
            .with_call("mmap", errno.raw_os_error()),
    })
}

/// Returns true if the fences that conflict with `access` have all signalled.
pub(crate) fn poll_fences(descriptor: &OwnedFd, access: Access) -> Result<bool> {
    fences_signal_within(descriptor, access, Some(&Timespec::default()))
}

/// Blocks until the fences that conflict with `access` have all signalled.
pub(crate) fn wait_fences(descriptor: &OwnedFd, access: Access) -> Result<()> {
    fences_signal_within(descriptor, access, None).map(drop)
}

/// A dma-buf polls readable when its writers have finished, and writable when all users have. A sync file
/// polls readable.
fn fences_signal_within(
    descriptor: &OwnedFd,
    access: Access,
    timeout: Option<&Timespec>,
) -> Result<bool> {
    let wanted = match access {
        Access::Read => PollFlags::IN,
        Access::Write => PollFlags::OUT,
    };
    let mut polled = [PollFd::new(descriptor, wanted)];
    retry_on_intr(|| poll(&mut polled, timeout)).map_err(|errno| syscall_error("poll", errno))?;
    let events = polled[0].revents();
    if events.intersects(PollFlags::ERR | PollFlags::HUP | PollFlags::NVAL) {
        let message = format!("the kernel cannot report a descriptor's fences: {events:?}");
        return Err(Error::new(ErrorKind::Driver, message));
    }
    Ok(events.contains(wanted))
}

/// Makes the CPU's caches agree with what devices wrote.
pub(crate) fn begin_access(descriptor: &OwnedFd, access: Access) -> Result<()> {
    const START: u64 = 0;
    sync(descriptor, access, START)
}

/// Makes what the CPU wrote visible to devices.
pub(crate) fn end_access(descriptor: &OwnedFd, access: Access) -> Result<()> {
    const END: u64 = 4;
    sync(descriptor, access, END)
}

fn sync(descriptor: &OwnedFd, access: Access, start_or_end: u64) -> Result<()> {
    const SYNC: Opcode = opcode::write::<u64>(b'b', 0);
    const READ: u64 = 1;
    const WRITE: u64 = 2;
    let flags = start_or_end | if access == Access::Read { READ } else { READ | WRITE };
    loop {
        // SAFETY: `struct dma_buf_sync` is one 64-bit word of flags.
        match unsafe { ioctl(descriptor, Setter::<SYNC, u64>::new(flags)) } {
            Err(Errno::INTR | Errno::AGAIN) => {}
            result => return result.map_err(|errno| syscall_error("DMA_BUF_IOCTL_SYNC", errno)),
        }
    }
}
