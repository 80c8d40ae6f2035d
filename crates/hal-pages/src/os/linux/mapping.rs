//! Pages from `mmap`.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};

use hal::{Access, Error, ErrorKind, Result};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::error::{allocation_error, syscall_error};
use crate::limits::{check_room, check_room_to_populate};
use crate::protection::Protection;
use crate::system::out_of_memory;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

fn protection(access: Access) -> ProtFlags {
    if access == Access::Write { READ_WRITE } else { ProtFlags::READ }
}

/// Asks for transparent huge pages behind whole pages, where the kernel has them.
pub(crate) fn advise_huge(address: NonNull<u8>, size: usize) {
    // SAFETY: this advice changes neither contents nor access, whatever lies in the range.
    let _ = unsafe { mm::madvise(address.as_ptr().cast(), size, Advice::LinuxHugepage) };
}

pub(crate) fn address_limit() -> Option<usize> {
    getrlimit(Resource::As).current?.try_into().ok()
}

/// How many of the `size` bytes at `address`, which starts a page, are in RAM.
pub(crate) fn resident_bytes(address: NonNull<u8>, size: usize) -> usize {
    let mut pages = vec![0u8; size.div_ceil(page_size())];
    // SAFETY: it writes a byte for each page, or fails and leaves them all counted as absent.
    unsafe { libc::mincore(address.as_ptr().cast(), size, pages.as_mut_ptr()) };
    pages.iter().filter(|&&page| page & 1 == 1).count() * page_size()
}

/// Whole pages, unmapped when dropped.
#[derive(Debug)]
pub(crate) struct Mapping {
    address: NonNull<u8>,
    size: usize,
}

// SAFETY: a mapping belongs to the process, and no safe method touches its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `size` zeroed bytes on a multiple of `alignment`. Both are multiples of the page size.
    pub(crate) fn new(size: usize, alignment: usize) -> Result<Self> {
        check_room(size)?;
        Self::anonymous(size, alignment, page_size(), READ_WRITE, MapFlags::PRIVATE)
    }

    /// As [`Self::new`], from the kernel's pool of huge pages of `page` bytes, a power of two.
    pub(crate) fn explicit_huge(size: usize, alignment: usize, page: usize) -> Result<Self> {
        let huge = MapFlags::hugetlb_with_size_log2(page.trailing_zeros())
            .ok_or_else(|| Error::unsupported(format!("no page has {page} bytes")))?;
        Self::anonymous(size, alignment, page, READ_WRITE, MapFlags::PRIVATE | huge)
    }

    /// The kernel aligns a mapping only to its `page` size, so this maps more and trims both ends.
    pub(super) fn anonymous(
        size: usize,
        alignment: usize,
        page: usize,
        access: ProtFlags,
        flags: MapFlags,
    ) -> Result<Self> {
        let span = size.checked_add(alignment - page).ok_or_else(|| out_of_memory(size))?;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(null_mut(), span, access, flags) }
            .map_err(|errno| allocation_error("mmap", errno, size))?;
        let head = start.addr().wrapping_neg() % alignment;
        let address = start.wrapping_byte_add(head);
        // SAFETY: both ends lie in the new mapping, outside the part that is kept.
        unsafe {
            unmap(start, head);
            unmap(address.wrapping_byte_add(size), span - head - size);
        }
        Ok(Self { address: NonNull::new(address.cast()).ok_or_else(|| out_of_memory(size))?, size })
    }

    /// The first `size` bytes of a file, shared with its other users.
    pub(super) fn shared(file: BorrowedFd<'_>, size: usize, access: Access) -> Result<Self, Errno> {
        Self::of_file(file, size, access, MapFlags::SHARED)
    }

    pub(super) fn of_file(
        file: BorrowedFd<'_>,
        size: usize,
        access: Access,
        sharing: MapFlags,
    ) -> Result<Self, Errno> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let address = unsafe { mm::mmap(null_mut(), size, protection(access), sharing, file, 0) }?;
        Ok(Self { address: NonNull::new(address.cast()).ok_or(Errno::NOMEM)?, size })
    }

    /// Maps `file` over these pages.
    ///
    /// # Safety
    ///
    /// They map that file already, and nothing uses them meanwhile.
    pub(super) unsafe fn remap(
        &self,
        file: BorrowedFd<'_>,
        access: Access,
        sharing: MapFlags,
    ) -> Result<(), Errno> {
        let flags = sharing | MapFlags::FIXED;
        // SAFETY: the pages are this value's own; the rest is the caller's promise.
        unsafe { mm::mmap(self.at(0), self.size, protection(access), flags, file, 0) }.map(drop)
    }

    pub(crate) fn address(&self) -> NonNull<u8> {
        self.address
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn at(&self, offset: usize) -> *mut c_void {
        self.address.as_ptr().wrapping_add(offset).cast()
    }

    /// Turns transparent huge pages off. A kernel that refuses the advice has none anyway.
    pub(crate) fn advise_small(&self) {
        // SAFETY: this advice changes neither contents nor access.
        let _ = unsafe { mm::madvise(self.at(0), self.size, Advice::LinuxNoHugepage) };
    }

    /// Leaves the pages out of a forked child.
    pub(crate) fn keep_from_children(&self) {
        // SAFETY: this advice changes neither contents nor access in this process.
        let _ = unsafe { mm::madvise(self.at(0), self.size, Advice::LinuxDontFork) };
    }

    /// Faults whole pages in.
    ///
    /// # Safety
    ///
    /// They still hold only zeros, and nothing else uses them.
    pub(crate) unsafe fn populate(&self, range: Range<usize>) -> Result<()> {
        let range = range.start..range.end.min(self.size);
        // SAFETY: this advice changes neither contents nor access.
        match unsafe { mm::madvise(self.at(range.start), range.len(), Advice::LinuxPopulateWrite) }
        {
            Ok(()) => {}
            // Kernels before 5.14 do not know this advice.
            Err(Errno::INVAL) => {
                for offset in range.step_by(page_size()) {
                    // SAFETY: the byte is within the mapping; the rest is the caller's promise.
                    unsafe { self.address.add(offset).write_volatile(0) };
                }
            }
            Err(errno) => {
                return Err(out_of_memory(range.len()).with_call("madvise", errno.raw_os_error()));
            }
        }
        Ok(())
    }

    pub(crate) fn lock(&self) -> Result<()> {
        check_room_to_populate(self.address, self.size)?;
        // SAFETY: the pages are this value's own, and locking changes no contents.
        let Err(errno) = (unsafe { mm::mlock(self.at(0), self.size) }) else { return Ok(()) };
        // A call that fails part of the way leaves the range counted as locked.
        let _ = self.unlock();
        let size = self.size;
        let limit = getrlimit(Resource::Memlock).current.and_then(|limit| limit.try_into().ok());
        let error = match limit {
            Some(limit) if matches!(errno, Errno::NOMEM | Errno::PERM) => {
                let kind = if size > limit { ErrorKind::TooLarge } else { ErrorKind::OutOfMemory };
                let message = format!(
                    "this process may lock {limit} bytes in all; raise RLIMIT_MEMLOCK (ulimit -l)"
                );
                Error::new(kind, message).with_limit(limit).with_call("mlock", errno.raw_os_error())
            }
            _ => allocation_error("mlock", errno, size),
        };
        Err(error.with_requested(size).context(format_args!("cannot lock {size} bytes")))
    }

    pub(crate) fn unlock(&self) -> Result<()> {
        // SAFETY: the pages are this value's own, and unlocking changes no contents.
        unsafe { mm::munlock(self.at(0), self.size) }
            .map_err(|errno| syscall_error("munlock", errno))
    }

    /// # Safety
    ///
    /// Nothing uses the pages in a way that `protection` forbids.
    pub(crate) unsafe fn protect(&self, protection: Protection) -> Result<()> {
        let mut flags = MprotectFlags::empty();
        flags.set(MprotectFlags::READ, protection.contains(Protection::READ));
        flags.set(MprotectFlags::WRITE, protection.contains(Protection::WRITE));
        flags.set(MprotectFlags::EXEC, protection.contains(Protection::EXECUTE));
        // SAFETY: the pages are this value's own; the rest is the caller's promise.
        unsafe { mm::mprotect(self.at(0), self.size, flags) }
            .map_err(|errno| syscall_error("mprotect", errno))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: these pages are this value's own.
        unsafe { unmap(self.at(0), self.size) };
    }
}

/// # Safety
///
/// The pages are the caller's, and are never used again.
unsafe fn unmap(address: *mut c_void, size: usize) {
    if size > 0 {
        // SAFETY: the caller's promise. A failure only leaks the pages.
        let _ = unsafe { mm::munmap(address, size) };
    }
}
