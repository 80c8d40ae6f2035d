//! Fences on a dma-buf, such as a GPU or a scaler leaves there while it works.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use libc::{_IOW, _IOWR};
use memhal::Access;

use super::{ioctl, open};

const DRM: u32 = b'd' as u32;

/// A pending fence, which signals when it is dropped.
pub(crate) struct Fence {
    device: File,
    id: u32,
}

impl Fence {
    /// Says that another device is reading or writing `dma_buf`.
    pub(crate) fn attach(dma_buf: BorrowedFd<'_>, access: Access) -> Self {
        let device = open("/dev/dri/card0");
        // A handle, flags and a descriptor.
        let mut import = [0, 0, dma_buf.as_raw_fd().cast_unsigned()];
        // SAFETY: this is the layout of `DRM_IOCTL_PRIME_FD_TO_HANDLE`.
        unsafe { ioctl(&device, _IOWR::<[u32; 3]>(DRM, 0x2e), &mut import) };
        // A handle, flags, the new fence and padding.
        let mut attach = [import[0], u32::from(access == Access::Write), 0, 0];
        // SAFETY: this is the layout of `DRM_IOCTL_VGEM_FENCE_ATTACH`.
        unsafe { ioctl(&device, _IOWR::<[u32; 4]>(DRM, 0x41), &mut attach) };
        Self { device, id: attach[2] }
    }

    /// A fence that is on no frame, and its sync file.
    pub(crate) fn explicit() -> (Self, OwnedFd) {
        const READERS_WAIT_FOR: u32 = 1;
        let carrier = memhal::host::dma_heap::<u8>("system", 1).unwrap();
        // SAFETY: nothing uses its bytes.
        let dma_buf = unsafe { carrier.dma_buf_fd() }.unwrap();
        let (fence, mut export) = (Self::attach(dma_buf, Access::Write), [READERS_WAIT_FOR, 0]);
        // SAFETY: flags and a new descriptor are the layout of `DMA_BUF_IOCTL_EXPORT_SYNC_FILE`.
        unsafe {
            ioctl(
                &dma_buf.try_clone_to_owned().unwrap().into(),
                _IOWR::<[u32; 2]>(b'b'.into(), 2),
                &mut export,
            );
            (fence, OwnedFd::from_raw_fd(export[1].cast_signed()))
        }
    }

    /// Checks that `call` waits for the fence. Once the kernel shows this thread asleep in a poll,
    /// another thread runs the producer's `last_work` and signals.
    #[track_caller]
    pub(crate) fn assert_awaited(self, last_work: impl FnOnce() + Send, call: impl FnOnce()) {
        // SAFETY: it only names the calling thread.
        let state = format!("/proc/self/task/{}/syscall", unsafe { libc::gettid() });
        let is_polling = || {
            let state = std::fs::read_to_string(&state).unwrap();
            state.starts_with(&format!("{} ", libc::SYS_ppoll))
        };
        let has_returned = AtomicBool::new(false);
        let has_waited = std::thread::scope(|scope| {
            let producer = scope.spawn(|| {
                while !is_polling() {
                    if has_returned.load(Ordering::Acquire) {
                        return false;
                    }
                    std::thread::yield_now();
                }
                last_work();
                drop(self);
                true
            });
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(call));
            has_returned.store(true, Ordering::Release);
            outcome.unwrap();
            producer.join().unwrap()
        });
        assert!(has_waited, "the call returned while the fence was pending");
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: a fence and flags are the layout of `DRM_IOCTL_VGEM_FENCE_SIGNAL`.
        unsafe { ioctl(&self.device, _IOW::<[u32; 2]>(DRM, 0x42), &mut [self.id, 0]) };
    }
}
