//! Device memory that has no address yet.

#[cfg(unix)]
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::CUmemGenericAllocationHandle;
use hal::Result;
#[cfg(unix)]
use hal::{Error, ErrorKind};

use crate::abi::AllocationProperties;
#[cfg(unix)]
use crate::abi::FILE_DESCRIPTOR;
use crate::driver::Driver;

/// A handle to memory, which lasts while it has a handle, a mapping or a descriptor in any process.
pub(crate) struct PhysicalMemory {
    pub(crate) driver: &'static Driver,
    pub(crate) handle: CUmemGenericAllocationHandle,
}

impl PhysicalMemory {
    pub(crate) fn create(
        driver: &'static Driver,
        size: usize,
        properties: &AllocationProperties,
    ) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: it reads the description, and writes one handle.
        unsafe { driver.cuMemCreate(&mut handle, size, properties, 0) }.check()?;
        Ok(Self { driver, handle })
    }

    #[cfg(unix)]
    pub(crate) fn import(driver: &'static Driver, descriptor: BorrowedFd<'_>) -> Result<Self> {
        let mut handle = 0;
        let number = std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
        // SAFETY: it takes the descriptor's number in place of a pointer, and writes one handle.
        unsafe { driver.cuMemImportFromShareableHandle(&mut handle, number, FILE_DESCRIPTOR) }
            .check()?;
        Ok(Self { driver, handle })
    }

    #[cfg(unix)]
    pub(crate) fn export(&self) -> Result<OwnedFd> {
        let Self { driver, handle } = *self;
        let mut number = -1;
        // SAFETY: it writes one descriptor.
        unsafe { driver.cuMemExportToShareableHandle(&mut number, handle, FILE_DESCRIPTOR, 0) }
            .check()?;
        if number < 0 {
            return Err(Error::new(
                ErrorKind::Driver,
                "the driver gave no descriptor and no error",
            ));
        }
        // SAFETY: the descriptor is new, and nobody else's.
        let exported = unsafe { OwnedFd::from_raw_fd(number) };
        // The driver does not promise that its own is closed on exec. A duplicate is.
        exported.try_clone().map_err(|error| {
            Error::new(ErrorKind::Io, format!("cannot keep a descriptor: {error}"))
                .with_source(error)
        })
    }
}

impl Drop for PhysicalMemory {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's own.
        unsafe { self.driver.cuMemRelease(self.handle) }.log();
    }
}
