//! A V4L2 camera that films colour bars in 8-bit gray. The layouts are those of 64-bit Linux.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;

use libc::{_IOW, _IOWR};

use super::{ioctl, open};

const WIDTH: usize = 320;
const HEIGHT: usize = 180;
/// The bytes of one frame.
pub(crate) const FRAME: usize = WIDTH * HEIGHT;
/// The number of frames that the camera takes turns with.
pub(crate) const RING: u32 = 4;

const V4L2: u32 = b'V' as u32;
const CAPTURE: u32 = 1;

/// Whose memory the camera writes: `enum v4l2_memory`.
#[derive(Clone, Copy)]
pub(crate) enum Memory {
    /// Its own, which it can export.
    Mmap = 1,
    /// The caller's, by address.
    UserPtr = 2,
    /// The caller's, by descriptor.
    DmaBuf = 4,
}

/// `struct v4l2_buffer`.
#[derive(Default)]
#[repr(C)]
struct Buffer {
    index: u32,
    direction: u32,
    _state_and_time: [u32; 13],
    memory: u32,
    place: u64,
    length: u32,
    _reserved: [u32; 3],
}

/// The camera's answer.
#[derive(Debug)]
pub(crate) struct Format {
    pub(crate) fourcc: u32,
    pub(crate) width: usize,
    pub(crate) height: usize,
    pub(crate) pitch: usize,
    pub(crate) size: usize,
}

/// It stops, and lets go of all frames, when it is dropped.
pub(crate) struct Camera {
    device: File,
    memory: Memory,
}

impl Camera {
    pub(crate) fn open(memory: Memory) -> Self {
        let (camera, format) = Self::open_as(memory, u32::from_le_bytes(*b"GREY"), (WIDTH, HEIGHT));
        assert_eq!(format.size, FRAME, "the camera chose another size");
        camera
    }

    /// Asks for any format, and gives the nearest that the camera has.
    pub(crate) fn open_as(
        memory: Memory,
        fourcc: u32,
        (width, height): (usize, usize),
    ) -> (Self, Format) {
        let device = open("/dev/video0");
        let mut format = [0_u32; 52];
        format[..5].copy_from_slice(&[CAPTURE, 0, width as u32, height as u32, fourcc]);
        // SAFETY: this is the layout of `VIDIOC_S_FMT`.
        unsafe { ioctl(&device, _IOWR::<[u32; 52]>(V4L2, 5), &mut format) };

        // A smaller format shrinks the picture, and a larger one does not grow it again.
        const COMPOSE: u32 = 0x100;
        const CROP: u32 = 0;
        for (target, width, height) in
            [(COMPOSE, format[2], format[3]), (CROP, 4 * format[2], 4 * format[3])]
        {
            let mut selection = [0_u32; 16];
            selection[..7].copy_from_slice(&[CAPTURE, target, 0, 0, 0, width, height]);
            // SAFETY: this is the layout of `VIDIOC_S_SELECTION`.
            unsafe { ioctl(&device, _IOWR::<[u32; 16]>(V4L2, 95), &mut selection) };
        }

        let mut request = [RING, CAPTURE, memory as u32, 0, 0];
        // SAFETY: this is the layout of `VIDIOC_REQBUFS`.
        unsafe { ioctl(&device, _IOWR::<[u32; 5]>(V4L2, 8), &mut request) };
        let [width, height, pitch, size] = [2, 3, 6, 7].map(|word| format[word] as usize);
        (Self { device, memory }, Format { fourcc: format[4], width, height, pitch, size })
    }

    /// One of its own frames as a dma-buf that is open only for reading, which is the default.
    pub(crate) fn export(&self, index: u32) -> OwnedFd {
        let mut export = [0_u32; 16];
        export[..4].copy_from_slice(&[CAPTURE, index, 0, libc::O_CLOEXEC.cast_unsigned()]);
        // SAFETY: this is the layout of `VIDIOC_EXPBUF`, which makes a new descriptor.
        unsafe {
            ioctl(&self.device, _IOWR::<[u32; 16]>(V4L2, 16), &mut export);
            OwnedFd::from_raw_fd(export[4].cast_signed())
        }
    }

    pub(crate) fn queue_own(&self, index: u32) {
        // SAFETY: it names no memory of the process.
        unsafe { self.queue(index, 0) };
    }

    pub(crate) fn queue_dma_buf(&self, index: u32, dma_buf: BorrowedFd<'_>) {
        // SAFETY: the kernel checks the descriptor, and keeps the dma-buf.
        unsafe { self.queue(index, dma_buf.as_raw_fd() as u64) };
    }

    /// # Safety
    ///
    /// The [`FRAME`] bytes at `address` are the camera's until it gives them back or is dropped.
    pub(crate) unsafe fn queue_address(&self, index: u32, address: NonNull<u8>) {
        // SAFETY: the terms are the caller's.
        unsafe { self.queue(index, address.as_ptr().expose_provenance() as u64) };
    }

    pub(crate) fn start(&self) {
        // SAFETY: `VIDIOC_STREAMON` takes the direction.
        unsafe { ioctl(&self.device, _IOW::<u32>(V4L2, 18), &mut { CAPTURE }) };
    }

    /// Waits for the next picture, and says which frame holds it.
    pub(crate) fn dequeue(&self) -> u32 {
        let mut buffer = self.buffer(0, 0);
        // SAFETY: this is the layout of `VIDIOC_DQBUF`.
        unsafe { ioctl(&self.device, _IOWR::<Buffer>(V4L2, 17), &mut buffer) };
        buffer.index
    }

    unsafe fn queue(&self, index: u32, place: u64) {
        // SAFETY: this is the layout of `VIDIOC_QBUF`, and the callers vouch for the place.
        unsafe { ioctl(&self.device, _IOWR::<Buffer>(V4L2, 15), &mut self.buffer(index, place)) };
    }

    fn buffer(&self, index: u32, place: u64) -> Buffer {
        let (memory, length) = (self.memory as u32, FRAME as u32);
        Buffer { index, direction: CAPTURE, memory, place, length, ..Buffer::default() }
    }
}

/// The last row of a frame. The camera prints its counters over the first ones.
pub(crate) const LAST_ROW: std::ops::Range<usize> = FRAME - WIDTH..FRAME;

/// Checks that `row` crosses the eight bars, each darker than the one before.
#[track_caller]
pub(crate) fn assert_shows_bars(row: &[u8]) {
    let bars: Vec<u8> = row.chunks(WIDTH / 8).map(|bar| bar[bar.len() / 2]).collect();
    assert!(bars.len() == 8 && bars.is_sorted_by(|left, right| left > right), "{bars:?}");
}
