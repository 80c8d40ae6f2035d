//! As much of V4L2 as the pipeline needs, for single-planar and multi-planar devices. It knows nothing of memhal.

use std::fs::File;
use std::io::{Error, Result};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::OnceLock;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const V4L2: u32 = b'V' as u32;
const MEMORY_MMAP: u32 = 1;
const FIELD_NONE: u32 = 1;
const MAX_PLANES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Capture,
    Output,
}

pub(crate) struct Format {
    pub(crate) fourcc: u32,
    pub(crate) width: usize,
    pub(crate) height: usize,
    /// One for each buffer of a frame.
    pub(crate) pitches: Vec<usize>,
}

/// `struct v4l2_format`.
#[repr(C)]
struct RawFormat {
    queue: u32,
    _pointer_aligned: [usize; 0],
    words: [u32; 50],
}

/// `struct v4l2_plane`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct RawPlane {
    bytes_used: u32,
    _length: u32,
    _place: usize,
    data_offset: u32,
    _reserved: [u32; 11],
}

/// `struct v4l2_buffer`.
#[derive(Default)]
#[repr(C)]
struct RawBuffer {
    index: u32,
    queue: u32,
    bytes_used: u32,
    _flags: u32,
    field: u32,
    _time: [libc::c_long; 2],
    _timecode_and_sequence: [u32; 5],
    memory: u32,
    planes: *mut RawPlane,
    plane_count: u32,
    _reserved: [u32; 2],
}

pub(crate) struct Video {
    file: File,
    direction: Direction,
    is_multi_planar: bool,
    /// The bytes of each buffer of a frame.
    sizes: OnceLock<Vec<u32>>,
}

impl Video {
    pub(crate) fn open(path: &str, direction: Direction) -> Result<Self> {
        let file =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let mut capability = [0_u32; 26];
        // SAFETY: this is the layout of `VIDIOC_QUERYCAP`.
        unsafe { ioctl(&file, libc::_IOR::<[u32; 26]>(V4L2, 0), &mut capability) }?;
        let multi_planar = if direction == Direction::Capture { 0x1000 } else { 0x2000 };
        Ok(Self {
            file,
            direction,
            is_multi_planar: capability[22] & multi_planar != 0,
            sizes: OnceLock::new(),
        })
    }

    /// Asks for NV12, in two buffers where the device is multi-planar, and returns the driver's choice.
    pub(crate) fn set_format(&self, (width, height): (usize, usize)) -> Result<Format> {
        let fourcc = u32::from_le_bytes(if self.is_multi_planar { *b"NM12" } else { *b"NV12" });
        let mut format =
            RawFormat { queue: self.queue_type(), _pointer_aligned: [], words: [0; 50] };
        format.words[..4].copy_from_slice(&[width as u32, height as u32, fourcc, FIELD_NONE]);
        // SAFETY: this is the layout of `VIDIOC_S_FMT`.
        unsafe { self.exchange(5, &mut format) }?;
        let words = format.words;
        let (pitches, sizes) = if self.is_multi_planar {
            let planes = words[5..45].chunks(5).take(words[45].to_ne_bytes()[0].into());
            planes.map(|plane| (plane[1] as usize, plane[0])).unzip()
        } else {
            (vec![words[4] as usize], vec![words[5]])
        };
        self.sizes.get_or_init(|| sizes);
        Ok(Format {
            fourcc: words[2],
            width: words[0] as usize,
            height: words[1] as usize,
            pitches,
        })
    }

    /// Has the driver allocate about `count` frames, and returns how many.
    pub(crate) fn request_frames(&self, count: u32) -> Result<u32> {
        let mut request = [count, self.queue_type(), MEMORY_MMAP, 0, 0];
        // SAFETY: this is the layout of `VIDIOC_REQBUFS`.
        unsafe { self.exchange(8, &mut request) }.map(|()| request[0])
    }

    /// One buffer of a frame, as a dma-buf. A camera's is read-only.
    pub(crate) fn export(&self, index: u32, buffer: usize) -> Result<OwnedFd> {
        let mode = if self.direction == Direction::Capture { libc::O_RDONLY } else { libc::O_RDWR };
        let mut export = [0_u32; 16];
        export[..4].copy_from_slice(&[
            self.queue_type(),
            index,
            buffer as u32,
            (mode | libc::O_CLOEXEC).cast_unsigned(),
        ]);
        // SAFETY: this is the layout of `VIDIOC_EXPBUF`, which makes a new descriptor.
        unsafe {
            self.exchange(16, &mut export).map(|()| OwnedFd::from_raw_fd(export[4].cast_signed()))
        }
    }

    pub(crate) fn start(&self) -> Result<()> {
        // SAFETY: `VIDIOC_STREAMON` takes the queue's type.
        unsafe { ioctl(&self.file, libc::_IOW::<u32>(V4L2, 18), &mut self.queue_type()) }
    }

    pub(crate) fn queue(&self, index: u32) -> Result<()> {
        self.move_frame(15, index).map(drop)
    }

    /// Resolves with the index of the next frame that the device has finished with.
    pub(crate) async fn dequeue(&self) -> Result<u32> {
        let interest = if self.direction == Direction::Capture {
            Interest::READABLE
        } else {
            Interest::WRITABLE
        };
        // A device that is polled before it streams answers with an error, or takes that for a wish to `read`.
        // SAFETY: the descriptor is borrowed for as long.
        let watched = unsafe { AsyncFd::register_with_interest(self.file.as_fd(), interest) }
            .map_err(|error| error.into_parts().1)?;
        watched.async_io(interest, |_| self.move_frame(17, 0)).await
    }

    /// `VIDIOC_QBUF` or `VIDIOC_DQBUF`.
    fn move_frame(&self, request: u32, index: u32) -> Result<u32> {
        let (sizes, mut planes) =
            (self.sizes.get().map_or(&[][..], Vec::as_slice), [RawPlane::default(); MAX_PLANES]);
        planes.iter_mut().zip(sizes).for_each(|(plane, &size)| plane.bytes_used = size);
        let mut buffer = RawBuffer {
            index,
            queue: self.queue_type(),
            field: FIELD_NONE,
            memory: MEMORY_MMAP,
            ..RawBuffer::default()
        };
        if self.is_multi_planar {
            (buffer.planes, buffer.plane_count) = (planes.as_mut_ptr(), sizes.len() as u32);
        } else {
            buffer.bytes_used = planes[0].bytes_used;
        }
        // SAFETY: this is the layout of both requests, and the planes outlive the call.
        unsafe { self.exchange(request, &mut buffer) }?;
        if planes.iter().any(|plane| plane.data_offset != 0) {
            return Err(Error::other("this driver puts a header before the pixels"));
        }
        Ok(buffer.index)
    }

    /// `enum v4l2_buf_type`.
    fn queue_type(&self) -> u32 {
        let single_planar = if self.direction == Direction::Capture { 1 } else { 2 };
        if self.is_multi_planar { single_planar + 8 } else { single_planar }
    }

    /// # Safety
    ///
    /// As for [`ioctl`].
    unsafe fn exchange<T>(&self, number: u32, argument: &mut T) -> Result<()> {
        // SAFETY: the terms are the caller's.
        unsafe { ioctl(&self.file, libc::_IOWR::<T>(V4L2, number), argument) }
    }
}

/// # Safety
///
/// `argument` is the structure that `request` takes.
unsafe fn ioctl<T>(file: &File, request: libc::Ioctl, argument: &mut T) -> Result<()> {
    // SAFETY: the terms are the caller's.
    match unsafe { libc::ioctl(file.as_raw_fd(), request, std::ptr::from_mut(argument)) } {
        0 => Ok(()),
        _ => Err(Error::last_os_error()),
    }
}
