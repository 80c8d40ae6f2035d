//! Anonymous mappings.

use std::ffi::CString;
use std::fs::File;
use std::io::Write as _;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr;
use std::sync::OnceLock;

use crate::{Code, Refusal, Result};

/// What fresh memory holds. It is neither zero nor a byte that a test is likely to fill with.
const POISON: u8 = 0xD7;
const TILE: usize = 256 << 10;

/// Pages that are unmapped when dropped. They take memory only once they are written.
pub(crate) struct Pages {
    pub(crate) start: usize,
    len: usize,
}

impl Pages {
    pub(crate) fn accessible(len: usize) -> Result<Self> {
        Self::map(len, libc::PROT_READ | libc::PROT_WRITE)
    }

    /// Addresses that fault when the CPU touches them.
    pub(crate) fn forbidden(len: usize) -> Result<Self> {
        Self::map(len, libc::PROT_NONE)
    }

    fn map(len: usize, protection: i32) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping, wherever the kernel likes, disturbs nothing.
        match unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) } {
            libc::MAP_FAILED => Err(Refusal::answer(Code::OutOfMemory, "no addresses are left")),
            start => Ok(Self { start: start.expose_provenance(), len }),
        }
    }

    /// Gives the memory back but keeps the addresses, which fault from now on.
    pub(crate) fn forbid(&self) {
        // SAFETY: the pages are this value's own.
        unsafe {
            libc::madvise(pointer(self.start).cast(), self.len, libc::MADV_DONTNEED);
            libc::mprotect(pointer(self.start).cast(), self.len, libc::PROT_NONE);
        }
    }

    /// Puts `file` behind the `len` bytes at `address`, which are whole pages among these.
    pub(crate) fn map_file(
        &self,
        address: usize,
        len: usize,
        file: &File,
        is_writable: bool,
    ) -> Result {
        assert!(self.start <= address && address + len <= self.start + self.len);
        let access = libc::PROT_READ | if is_writable { libc::PROT_WRITE } else { 0 };
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: the pages are this value's own.
        match unsafe {
            libc::mmap(pointer(address).cast(), len, access, flags, file.as_raw_fd(), 0)
        } {
            libc::MAP_FAILED => Err(Refusal::answer(Code::Invalid, "the file cannot be mapped")),
            _ => Ok(()),
        }
    }

    /// Poisons `len` bytes at `address`, which are among these pages. Whole tiles are private views
    /// of one file, so a large buffer costs nothing until it is touched.
    pub(crate) fn poison(&self, address: usize, len: usize) {
        assert!(self.start <= address && address + len <= self.start + self.len);
        let (mut at, end) = (address, address + len);
        while at < end {
            let step = (TILE - (at - self.start) % TILE).min(end - at);
            let tile = if step == TILE { poisoned_tile() } else { None };
            let (access, flags) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_FIXED);
            // SAFETY: the bytes are this value's own, and a whole tile of them starts on a page.
            unsafe {
                let map = |tile: i32| libc::mmap(pointer(at).cast(), TILE, access, flags, tile, 0);
                if tile.is_none_or(|tile| map(tile.as_raw_fd()) == libc::MAP_FAILED) {
                    pointer(at).write_bytes(POISON, step);
                }
            }
            at += step;
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the pages are this value's own.
        unsafe { libc::munmap(pointer(self.start).cast(), self.len) };
    }
}

fn poisoned_tile() -> Option<&'static File> {
    static FILE: OnceLock<Option<File>> = OnceLock::new();
    FILE.get_or_init(|| poisoned_file("poison", TILE)).as_ref()
}

/// A memfd called `name`, with `len` poisoned bytes.
pub fn poisoned_file(name: &str, len: usize) -> Option<File> {
    let name = CString::new(name).ok()?;
    // SAFETY: the name is a C string, and a new descriptor has no other owner.
    let mut file = unsafe {
        let descriptor = libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC);
        (descriptor >= 0).then(|| File::from_raw_fd(descriptor))?
    };
    file.write_all(&vec![POISON; len]).ok().map(|()| file)
}

/// Whether the process has something mapped at every one of those addresses.
pub(crate) fn is_mapped(address: usize, len: usize) -> bool {
    let offset = address % page_size();
    // SAFETY: it changes no memory: an asynchronous `msync` only checks its range.
    unsafe { libc::msync(pointer(address - offset).cast(), len + offset, libc::MS_ASYNC) == 0 }
}

/// The bytes in one of the system's pages.
pub fn page_size() -> usize {
    // SAFETY: it only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub(crate) fn pointer(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}
