//! Finding, moving, locking and protecting the pages of host memory.

use bytemuck::Pod;
use hal::{Error, Kind, Result};
use hal_pages::{Pages, Protection, Residency};

use crate::api::{Mem, View};
use crate::storage::Restriction;
use crate::sys::fork;
use crate::transfer;

/// Asks the kernel on which NUMA nodes the pages behind any memory, view or slice are. It touches
/// none of them, and waits for no work.
///
/// # Errors
///
/// [`Unsupported`](crate::ErrorKind::Unsupported) for device and managed memory, whose pages a driver
/// keeps, and on a system with no NUMA calls.
pub fn residency<'a, T: Pod>(mem: impl Into<View<'a, T>>) -> Result<Residency> {
    fork::check()?;
    let span = mem.into().span;
    let is_the_kernels = span.kind().is_cpu_visible() && span.kind() != Kind::Managed;
    match span.direct_address() {
        _ if span.size() == 0 => Ok(Residency::default()),
        Some(address) if is_the_kernels => hal_pages::residency(address.addr().get(), span.size()),
        _ => Err(Error::unsupported("a driver keeps this memory's pages, and not the kernel")),
    }
    .map_err(|error| error.context(format_args!("cannot find {} bytes", span.size())))
}

/// These act on whole pages, so they take host memory that owns its pages: from
/// [`Placement::alloc`](super::Placement::alloc), or allocated as [`Kind::Host`]. Those that change
/// something wait for the work on it, and are refused while it is split. On empty memory they do
/// nothing.
impl<T: Pod> Mem<T> {
    /// Why it is not as its [preferred](super::Placement::preferred) placement asked, or `None` if
    /// it is.
    pub fn unbound_reason(&self) -> Option<Error> {
        self.pages()?.unbound_reason()
    }

    /// Moves its pages to NUMA node `node`. Its contents and address stay as they are.
    ///
    /// If the node fills up on the way, some pages have moved and [`unbound_reason`](Self::unbound_reason) says so.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if there is no such node. It is refused while
    /// the memory is attached, and as for [`lock_pages`](Self::lock_pages).
    pub fn move_to_node(&mut self, node: u32) -> Result<()> {
        self.check_detached("move")?;
        self.idle_pages("move")?.map_or(Ok(()), |pages| pages.move_to(node))
    }

    /// Keeps it in RAM until it is [unlocked](Self::unlock_pages) or dropped. Locks do not nest.
    ///
    /// # Errors
    ///
    /// Beyond `RLIMIT_MEMLOCK` or the cgroup's memory limit; the message has the size and the limit. It is
    /// refused while the memory is split, and unless the memory owns its pages, which a vector and a
    /// dma-buf do not.
    #[doc(alias = "mlock")]
    pub fn lock_pages(&mut self) -> Result<()> {
        self.idle_pages("lock")?.map_or(Ok(()), Pages::lock)
    }

    /// Lets it be swapped again.
    ///
    /// # Errors
    ///
    /// It is refused while the memory is split, and unless the memory owns its pages, which a vector and a
    /// dma-buf do not.
    #[doc(alias = "munlock")]
    pub fn unlock_pages(&mut self) -> Result<()> {
        self.idle_pages("unlock")?.map_or(Ok(()), Pages::unlock)
    }

    /// Whether its pages are [locked](Self::lock_pages).
    pub fn has_locked_pages(&self) -> bool {
        self.pages().is_some_and(Pages::is_locked)
    }

    /// Sets what may be done with it. A stray raw pointer that does more faults; a call of memhal's
    /// gets an error.
    ///
    /// ```
    /// # if cfg!(target_os = "linux") {
    /// use memhal::host::{Placement, Protection};
    ///
    /// let mut table = Placement::anywhere().alloc::<u32>(1024)?;
    /// table.protect(Protection::READ)?;
    /// assert_eq!(table.read()?[0], 0);
    /// assert!(table.write().is_err());
    /// # }
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// It is refused while the memory is attached to a device, and as for
    /// [`unlock_pages`](Self::unlock_pages).
    #[doc(alias = "mprotect")]
    pub fn protect(&mut self, protection: Protection) -> Result<()> {
        self.check_detached("protect")?;
        if self.idle_pages("protect")?.is_none() {
            return Ok(());
        }
        let allocation = transfer::acquire_whole(&mut self.region)?;
        let pages = allocation.buffer().and_then(|buffer| buffer.downcast_ref());
        let Some::<&Pages>(pages) = pages else { return Ok(()) };
        // SAFETY: no borrow, work, other part or attachment is left, and the restriction refuses every
        // later use that the pages do not allow.
        let result = unsafe { pages.protect(protection) };
        allocation.restriction = match pages.protection() {
            allowed if allowed.contains(Protection::WRITE) => None,
            allowed if allowed.contains(Protection::READ) => Some(Restriction::WriteProtected),
            _ => Some(Restriction::Protected),
        };
        result
    }

    /// What may be done with it: reading and writing, unless it has been [protected](Self::protect).
    pub fn protection(&self) -> Protection {
        self.pages().map_or(Protection::READ | Protection::WRITE, Pages::protection)
    }

    /// Their state is behind a lock, which a forked child must not take.
    fn pages(&self) -> Option<&Pages> {
        if fork::is_child() { None } else { self.buffer_as() }
    }

    /// Its pages, which nothing else uses now, or `None` if it is empty.
    fn idle_pages(&mut self, verb: &str) -> Result<Option<&Pages>> {
        fork::check()?;
        let (size, kind) = (self.region.size(), self.kind());
        let acquired = match self.pages() {
            _ if size == 0 => return Ok(None),
            Some(_) => self
                .check_not_released()
                .and_then(|()| transfer::acquire_whole(&mut self.region).map(drop)),
            None if kind == Kind::Host => Err(Error::invalid(
                "its pages are shared, as a vector's or a dma-buf's are; allocate with Placement",
            )),
            None => Err(Error::invalid(format!(
                "this is {kind} memory, whose pages are its driver's; allocate with Placement"
            ))),
        };
        acquired.map_err(|error| error.context(format_args!("cannot {verb} {size} bytes")))?;
        Ok(self.pages())
    }

    fn check_detached(&self, verb: &str) -> Result<()> {
        if self.region.allocation().has_attachments() {
            let size = self.region.size();
            return Err(Error::invalid(format!(
                "cannot {verb} {size} bytes that are attached to a device; detach them first"
            )));
        }
        Ok(())
    }
}
