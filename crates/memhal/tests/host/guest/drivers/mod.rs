//! The guest kernel's own producers, driven without memhal. The simulated Mali's tests use them too.

pub(crate) mod vgem;
pub(crate) mod vivid;

use std::fs::File;
use std::os::fd::AsRawFd;

fn open(path: &str) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

/// Makes an ioctl that must succeed.
///
/// # Safety
///
/// `argument` is the structure that `request` takes, and any address in it is the kernel's to use.
#[track_caller]
unsafe fn ioctl<T>(device: &File, request: libc::Ioctl, argument: &mut T) {
    // SAFETY: the terms are the caller's.
    let status = unsafe { libc::ioctl(device.as_raw_fd(), request, std::ptr::from_mut(argument)) };
    assert_eq!(status, 0, "ioctl {request:#x}: {}", std::io::Error::last_os_error());
}
