//! Reading and writing a file at an offset, through the page cache or past it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hal::{Error, ErrorKind, Result};

/// Direct I/O needs addresses, offsets and lengths that are multiples of this.
pub(crate) const BLOCK: usize = 4096;
/// Shorter ranges are not worth a trip to the disk of their own.
const SHORTEST_DIRECT: usize = 128 << 10;

/// Whether a transfer to or from a file goes through the system's page cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Caching {
    /// Long ranges that are not in the page cache use direct I/O, where the file system has it. All
    /// others use the cache.
    #[default]
    Auto,
    /// Always through the page cache, which then holds the bytes for the next reader.
    Buffered,
    /// Always direct I/O, or else an error. The ends of a range that fill no whole 4 KiB block of the
    /// file still go through the cache.
    Direct,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// The caller's file, for the length of one transfer.
pub(crate) struct OpenFile<'a> {
    given: &'a File,
    direction: Direction,
    caching: Caching,
    /// The same file without `O_DIRECT`, if the given one has it.
    buffered: Option<File>,
    direct: OnceLock<io::Result<File>>,
    /// Some file systems open for direct I/O, and refuse only the reads.
    has_refused_direct: AtomicBool,
}

impl<'a> OpenFile<'a> {
    pub(crate) fn new(given: &'a File, direction: Direction, caching: Caching) -> Result<Self> {
        let file = Self {
            given,
            direction,
            caching,
            buffered: os::check_mode(given, direction)?,
            direct: OnceLock::new(),
            has_refused_direct: AtomicBool::new(false),
        };
        if caching == Caching::Direct
            && let Err(cause) = file.direct()
        {
            return Err(no_direct_io(cause));
        }
        Ok(file)
    }

    /// Fails if it is a regular file that ends before `end`.
    pub(crate) fn check_reaches(&self, end: u64) -> Result<()> {
        let metadata = self.given.metadata().map_err(|cause| self.error(0, cause))?;
        if metadata.is_file() && metadata.len() < end {
            let cause = io::Error::new(io::ErrorKind::UnexpectedEof, "the file ends there");
            let error = self.error(metadata.len(), cause);
            return Err(error.context(format_args!("bytes up to {end} were asked for")));
        }
        Ok(())
    }

    /// Returns true if a range of this length may be moved by direct I/O.
    pub(crate) fn may_be_direct(caching: Caching, len: usize) -> bool {
        caching == Caching::Direct || (caching == Caching::Auto && len >= SHORTEST_DIRECT)
    }

    /// Returns true if `range` should be moved by direct I/O.
    pub(crate) fn prefers_direct(&self, range: Range<u64>) -> bool {
        match self.caching {
            Caching::Auto => {
                Self::may_be_direct(self.caching, (range.end - range.start) as usize)
                    && !self.has_refused_direct.load(Relaxed)
                    && (self.direction == Direction::Write
                        || os::is_uncached(self.buffered(), range))
                    && self.direct().is_ok()
            }
            caching => caching == Caching::Direct,
        }
    }

    /// Moves `len` bytes between `address` and `position`. If `is_direct`, the two are equal modulo a block.
    ///
    /// # Safety
    ///
    /// The memory is valid for that, and nothing else uses it in a conflicting way.
    pub(crate) unsafe fn transfer(
        &self,
        address: *mut u8,
        position: u64,
        len: usize,
        is_direct: bool,
    ) -> Result<()> {
        let head = len.min(address.addr().wrapping_neg() % BLOCK);
        let mut blocks =
            if is_direct { head..head + (len - head) / BLOCK * BLOCK } else { len..len };
        let mut done = 0;
        while done < len {
            let direct = blocks.contains(&done).then(|| self.direct().as_ref().ok()).flatten();
            let end = match direct {
                Some(_) => blocks.end,
                None if done < blocks.start => blocks.start,
                None => len,
            };
            let (file, at) = (direct.unwrap_or(self.buffered()), position + done as u64);
            // SAFETY: the caller's terms cover these bytes.
            match unsafe { os::transfer(file, self.direction, address.add(done), end - done, at) } {
                Ok(0) => {
                    let cause = io::Error::new(io::ErrorKind::UnexpectedEof, "the file ends there");
                    return Err(self.error(at, cause));
                }
                Ok(moved) => {
                    done += moved;
                    if direct.is_some() && moved % BLOCK != 0 {
                        blocks = len..len;
                    }
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) if direct.is_some() && os::is_refusal_of_direct_io(&cause) => {
                    if self.caching == Caching::Direct {
                        return Err(no_direct_io(&cause).with_source(cause));
                    }
                    self.has_refused_direct.store(true, Relaxed);
                    blocks = len..len;
                }
                Err(cause) => return Err(self.error(at, cause)),
            }
        }
        Ok(())
    }

    fn buffered(&self) -> &File {
        self.buffered.as_ref().unwrap_or(self.given)
    }

    fn direct(&self) -> &io::Result<File> {
        self.direct.get_or_init(|| os::reopen_direct(self.given, self.direction))
    }

    fn error(&self, position: u64, cause: io::Error) -> Error {
        let verb = if self.direction == Direction::Read { "read" } else { "write" };
        Error::new(ErrorKind::Io, format!("cannot {verb} the file at byte {position}: {cause}"))
            .with_source(cause)
    }
}

fn no_direct_io(cause: &io::Error) -> Error {
    Error::unsupported(format!("this file takes no direct I/O ({cause}); use Caching::Auto"))
}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod os {
    use std::fs::File;
    use std::io;
    use std::mem::MaybeUninit;
    use std::ops::Range;
    use std::os::fd::AsRawFd;

    use hal::{Error, ErrorKind, Result};
    use rustix::fs::{Mode, OFlags};
    use rustix::io::Errno;

    use super::Direction;

    /// Fails unless `file` is open for `direction`. If it is open for direct I/O, opens it without.
    pub(super) fn check_mode(file: &File, direction: Direction) -> Result<Option<File>> {
        let explain = |cause: io::Error| {
            Error::new(ErrorKind::Io, format!("cannot use the file: {cause}")).with_source(cause)
        };
        let flags = rustix::fs::fcntl_getfl(file).map_err(|cause| explain(cause.into()))?;
        let access = flags & OFlags::RWMODE;
        let problem = match direction {
            _ if flags.contains(OFlags::PATH) => "it is open only as a path",
            Direction::Read if access == OFlags::WRONLY => "it is not open for reading",
            Direction::Write if access == OFlags::RDONLY => "it is not open for writing",
            Direction::Write if flags.contains(OFlags::APPEND) => {
                "it is open for appending, which ignores offsets"
            }
            _ if flags.contains(OFlags::DIRECT) => {
                return reopen(file, direction, OFlags::empty()).map(Some).map_err(explain);
            }
            _ => return Ok(None),
        };
        Err(Error::invalid(format!("cannot use the file: {problem}")))
    }

    pub(super) fn reopen_direct(file: &File, direction: Direction) -> io::Result<File> {
        reopen(file, direction, OFlags::DIRECT)
    }

    /// Changing the flags of the caller's own descriptor would affect its other users.
    fn reopen(file: &File, direction: Direction, flags: OFlags) -> io::Result<File> {
        let access = if direction == Direction::Read { OFlags::RDONLY } else { OFlags::WRONLY };
        let durability = rustix::fs::fcntl_getfl(file)? & OFlags::SYNC;
        // Opening a pipe would otherwise wait for its other end.
        let flags = flags | access | durability | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
    }

    pub(super) fn is_refusal_of_direct_io(error: &io::Error) -> bool {
        matches!(Errno::from_io_error(error), Some(Errno::INVAL | Errno::FAULT))
    }

    /// Returns true if a sample of `range` is known not to be in the page cache.
    ///
    /// Asking may bring that page in, so each call samples another.
    #[cfg(target_os = "linux")]
    pub(super) fn is_uncached(file: &File, range: Range<u64>) -> bool {
        use std::hash::BuildHasher;
        let sample =
            range.start + std::hash::RandomState::new().hash_one(()) % (range.end - range.start);
        let mut byte = [0];
        let flags = rustix::io::ReadWriteFlags::NOWAIT;
        rustix::io::preadv2(file, &mut [io::IoSliceMut::new(&mut byte)], sample, flags)
            == Err(Errno::AGAIN)
    }

    /// Older Androids kill an app that asks.
    #[cfg(target_os = "android")]
    pub(super) fn is_uncached(_: &File, _: Range<u64>) -> bool {
        false
    }

    pub(super) unsafe fn transfer(
        file: &File,
        direction: Direction,
        address: *mut u8,
        len: usize,
        position: u64,
    ) -> io::Result<usize> {
        // SAFETY: the terms of `OpenFile::transfer`. What is read into need not be initialised.
        unsafe {
            Ok(match direction {
                Direction::Read => {
                    let buffer =
                        std::slice::from_raw_parts_mut(address.cast::<MaybeUninit<u8>>(), len);
                    rustix::io::pread(file, buffer, position)?.0.len()
                }
                Direction::Write => {
                    rustix::io::pwrite(file, std::slice::from_raw_parts(address, len), position)?
                }
            })
        }
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod os {
    use std::fs::File;
    use std::io;
    use std::ops::Range;

    use super::Direction;

    pub(super) fn check_mode(_: &File, _: Direction) -> hal::Result<Option<File>> {
        Ok(None)
    }

    pub(super) fn reopen_direct(_: &File, _: Direction) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn is_refusal_of_direct_io(_: &io::Error) -> bool {
        false
    }

    pub(super) fn is_uncached(_: &File, _: Range<u64>) -> bool {
        false
    }

    pub(super) unsafe fn transfer(
        file: &File,
        direction: Direction,
        address: *mut u8,
        len: usize,
        position: u64,
    ) -> io::Result<usize> {
        #[cfg(unix)]
        use std::os::unix::fs::FileExt;
        #[cfg(windows)]
        use std::os::windows::fs::FileExt;

        #[cfg(unix)]
        let (read, write) = (File::read_at, File::write_at);
        #[cfg(windows)]
        let (read, write) = (File::seek_read, File::seek_write);
        // SAFETY: the terms of `OpenFile::transfer`. What is read into is initialised first.
        unsafe {
            if direction == Direction::Write {
                return write(file, std::slice::from_raw_parts(address, len), position);
            }
            address.write_bytes(0, len);
            read(file, std::slice::from_raw_parts_mut(address, len), position)
        }
    }
}
