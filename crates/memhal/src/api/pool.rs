//! What callers can ask of a device's pool.

use std::path::Path;

#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Kind, Result};

use super::Device;
use crate::driver::Owners;
use crate::pool::{LiveAllocations, MemoryStats};

/// # The pool
///
/// The settings of a device that is opened by name last for the process, whether or not it stays open.
impl Device {
    /// Bounds the [`Kind::Device`] memory that this device holds from its driver, pooled or not.
    ///
    /// `None`, the default, leaves that to the driver.
    ///
    /// An allocation that does not fit first reclaims idle memory, then waits for the work on dropped
    /// memory, and only then fails. Set it early: the pool then grows in steps that it can give back
    /// more finely. A budget below what is live takes nothing away, but stops all growth.
    ///
    /// ```
    /// use memhal::{Device, ErrorKind, Kind};
    ///
    /// let device = Device::open("host")?;
    /// device.set_budget(Some(64 << 20))?;
    /// let first = device.alloc::<u8>(48 << 20, Kind::Device)?;
    /// let refused = device.alloc::<u8>(48 << 20, Kind::Device).unwrap_err();
    /// assert_eq!(refused.kind(), ErrorKind::OutOfMemory);
    /// drop(first);
    /// device.alloc::<u8>(64 << 20, Kind::Device)?;
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Only [those of any call](crate#errors).
    pub fn set_budget(&self, bytes: Option<usize>) -> Result<()> {
        self.pool().set_limits(|limits| limits.budget = bytes)
    }

    /// Returns the [budget](Self::set_budget), or `None` if there is none.
    pub fn budget(&self) -> Option<usize> {
        self.pool().limits().budget
    }

    /// Bounds the [`Kind::Pinned`] memory that this device holds, as [`set_budget`](Self::set_budget) does
    /// device memory. The same bound holds for [`Kind::Mapped`] memory. Staging is not counted.
    ///
    /// Within the bound, the pool grows sooner than hand out a block that queued work still uses.
    /// [`alloc_async`](Self::alloc_async) waits for room in it.
    ///
    /// # Errors
    ///
    /// Only [those of any call](crate#errors).
    pub fn set_pinned_budget(&self, bytes: Option<usize>) -> Result<()> {
        self.pool().set_limits(|limits| limits.pinned_budget = bytes)
    }

    /// Returns the [budget](Self::set_pinned_budget) for pinned memory, or `None` if there is none.
    pub fn pinned_budget(&self) -> Option<usize> {
        self.pool().limits().pinned_budget
    }

    /// Bounds the idle [`Kind::Pinned`] memory that the pool keeps.
    ///
    /// The same limit holds for idle [`Kind::Mapped`] memory. The default is a sixteenth of the host's
    /// memory, and at most 1 GiB.
    ///
    /// # Errors
    ///
    /// Only [those of any call](crate#errors).
    pub fn set_idle_pinned_limit(&self, bytes: usize) -> Result<()> {
        self.pool().set_limits(|limits| limits.idle_pinned = bytes)
    }

    /// Returns the [limit](Self::set_idle_pinned_limit) on idle pinned memory.
    pub fn idle_pinned_limit(&self) -> usize {
        self.pool().limits().idle_pinned
    }

    /// Bounds the pinned memory through which ordinary memory is copied. The default is 64 MiB, or an
    /// eighth of the host's memory if that is less.
    ///
    /// It is allocated on first need, or [beforehand](Self::reserve_staging). Copies that find none to
    /// spare are left to the driver.
    ///
    /// # Errors
    ///
    /// Only [those of any call](crate#errors).
    pub fn set_staging_limit(&self, bytes: usize) -> Result<()> {
        self.pool().set_limits(|limits| limits.staging = bytes)
    }

    /// Returns the [limit](Self::set_staging_limit) on staging memory.
    pub fn staging_limit(&self) -> usize {
        self.pool().limits().staging
    }

    /// Allocates all the staging that the [limit](Self::set_staging_limit) allows, now.
    ///
    /// A server calls this as it starts: pinning memory beside running copies can take tens of
    /// milliseconds. [`trim`](Self::trim) and a new limit give it back.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`] if the driver cannot pin that much. What it did pin is kept.
    pub fn reserve_staging(&self) -> Result<()> {
        self.raw().check()?;
        self.pool().staging().reserve()
    }

    /// Gives the driver back all memory that nothing uses, staging included.
    ///
    /// It waits for the work on the memory and the streams that have been dropped, and for no other.
    /// It also waits for the owners of what was [adopted](Self::adopt) to be dropped, and may drop them.
    ///
    /// # Errors
    ///
    /// Only [those of any call](crate#errors). A lost device is still trimmed, as far as is safe.
    #[doc(alias = "cudaMemPoolTrimTo", alias = "empty_cache")]
    pub fn trim(&self) -> Result<()> {
        self.pool().trim(Owners::Drop)
    }

    /// Returns how much memory of `kind` has been allocated here, and what that has cost.
    ///
    /// Adopted memory and staging are not counted.
    ///
    /// ```
    /// use memhal::{Device, Kind};
    ///
    /// let device = Device::open("host")?;
    /// let _weights = device.upload(&[0f32; 250])?;
    /// assert_eq!(device.stats(Kind::Device)?.live_bytes, 1000);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`DeviceLost`] in a forked child. A lost device still answers.
    pub fn stats(&self, kind: Kind) -> Result<MemoryStats> {
        self.pool().stats(kind)
    }

    /// Sets the peaks in every kind's [`stats`](Self::stats) to the present figures.
    ///
    /// # Errors
    ///
    /// As for [`stats`](Self::stats).
    #[doc(alias = "reset_peak_memory_stats")]
    pub fn reset_peaks(&self) -> Result<()> {
        self.pool().reset_peaks()
    }

    /// Lists what is still allocated, by kind and [label](crate::AllocOptions::label), the largest first.
    ///
    /// ```
    /// use memhal::{AllocOptions, Device, Kind};
    ///
    /// let device = Device::open("host")?;
    /// let _cache = device.alloc::<u8>(4096, AllocOptions::new(Kind::Device).label("kv cache"))?;
    /// let report = device.live_allocations()?;
    /// assert_eq!((report[0].label.as_str(), report[0].bytes), ("kv cache", 4096));
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`stats`](Self::stats).
    pub fn live_allocations(&self) -> Result<Vec<LiveAllocations>> {
        self.pool().live_allocations()
    }

    /// From now on, writes each allocation and free of [`Kind::Device`] memory to `path`.
    ///
    /// Any file there is replaced. The format is RMM's CSV, which `memhal replay` reads.
    /// `MEMHAL_ALLOC_LOG=FILE` does the same with no change of code.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the file cannot be written, with the system's error as its source.
    pub fn log_allocations(&self, path: impl AsRef<Path>) -> Result<()> {
        self.pool().log_to(path.as_ref())
    }
}
