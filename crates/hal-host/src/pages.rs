//! Host memory that owns its pages.

use std::ptr::NonNull;
use std::sync::Mutex;

use hal::{Buffer, BufferFlags, Error, Native, Result};

use crate::event::lock;
use crate::os::{self, Mapping, Policy};
use crate::page_type::{HUGE, transparent_huge_alignment};
use crate::placement::{self, Repeat};
use crate::request::{PageRequest, Spread};
use crate::system::{page_size, round_up};
use crate::{Node, PageType};

bitflags::bitflags! {
    /// What the CPU may do with pages. The empty set allows nothing.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Protection: u8 {
        /// Read them.
        const READ = 1 << 0;
        /// Write them. It needs [`READ`](Self::READ) as well.
        const WRITE = 1 << 1;
        /// Run them as code.
        const EXECUTE = 1 << 2;
    }
}

/// Zeroed host memory in whole pages, which it shares with nothing else.
///
/// ```
/// use hal::Buffer;
/// use hal_host::internal::{PageRequest, Pages, Spread};
///
/// let mut request = PageRequest::new(1 << 20);
/// request.spread = Spread::Interleaved(vec![0, 900]);
/// request.strict = false;
/// let pages = Pages::new(&request, |times, task| (0..times).for_each(|_| task()))?;
/// assert_eq!(pages.size(), 1 << 20);
/// assert!(pages.unbound().is_some()); // there is no node 900
/// # Ok::<(), hal::Error>(())
/// ```
#[derive(Debug)]
pub struct Pages {
    mapping: Mapping,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    unbound: Option<Error>,
    locked: bool,
    protection: Protection,
}

impl Pages {
    /// Allocates as `request` says. Pages that are bound to nodes, and explicit huge pages, are
    /// faulted in at once, so that a shortage is an error here and not a signal later. `repeat`
    /// shares those faults among the caller's threads.
    pub fn new(request: &PageRequest, repeat: Repeat) -> Result<Self> {
        let place = || {
            request.validate()?;
            match placement::strict(request, repeat) {
                Ok(mapping) => Ok(Self::over(mapping, None)),
                Err(reason) if request.strict => Err(reason),
                Err(reason) => {
                    tracing::debug!(size = request.size, %reason, "host memory is left unbound");
                    Ok(Self::over(placement::loose(request, repeat)?, Some(reason)))
                }
            }
        };
        let verb = if request.spread == Spread::Anywhere { "allocate" } else { "place" };
        place().map_err(|error| {
            error.context(format_args!("cannot {verb} {} bytes of host memory", request.size))
        })
    }

    /// At least `size` untouched bytes that start and end on multiples of 2 MiB, in transparent
    /// huge pages where the kernel has them.
    ///
    /// They are meant for pinning, so a forked child does not get them. Otherwise a fork would copy
    /// them all or, on an older kernel, could leave the device with the child's pages.
    pub fn huge(size: usize) -> Result<Self> {
        let mapping = PageType::TransparentHuge.map(size, 1)?;
        mapping.keep_from_children();
        Ok(Self::over(mapping, None))
    }

    /// Untouched pages that waste less than a small one, and are huge as far as those fit.
    pub(crate) fn fitted(size: usize) -> Result<Self> {
        let size = round_up(size, page_size())?;
        let alignment = if size < HUGE { page_size() } else { transparent_huge_alignment(size) };
        let mapping = Mapping::new(size, alignment)?;
        advise_huge(mapping.address(), size);
        Ok(Self::over(mapping, None))
    }

    fn over(mapping: Mapping, unbound: Option<Error>) -> Self {
        let protection = Protection::READ | Protection::WRITE;
        Self { mapping, state: Mutex::new(State { unbound, locked: false, protection }) }
    }

    /// Its first byte.
    pub fn address(&self) -> NonNull<u8> {
        self.mapping.address()
    }

    /// Why it is not as it was asked for, where a request that was not strict fell back or a
    /// [move](Self::move_to) failed part of the way.
    pub fn unbound(&self) -> Option<Error> {
        lock(&self.state).unbound.clone()
    }

    /// Moves the pages to `node` with their contents and address. After an error some may have
    /// moved, and [`unbound`](Self::unbound) then says so.
    pub fn move_to(&self, node: u32) -> Result<()> {
        let size = self.size();
        let context =
            |error: Error| error.context(format!("cannot move {size} bytes to node {node}"));
        Node::usable(node).map_err(context)?;
        let mut state = lock(&self.state);
        let moved = self.mapping.set_policy(0..size, Policy::Bind(node)).map_err(context);
        // Left bound, a page that is still untouched could get a process killed on a full node.
        let _ = self.mapping.set_policy(0..size, Policy::Prefer(node));
        state.unbound = moved.clone().err();
        moved
    }

    /// Keeps the pages in RAM until [`unlock`](Self::unlock) or drop. Locks do not nest.
    pub fn lock(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if state.locked {
            return Ok(());
        }
        if !state.protection.contains(Protection::READ) {
            return Err(Error::invalid("cannot lock pages that may not be read; lock them first"));
        }
        self.mapping.lock().map(|()| state.locked = true)
    }

    /// Lets the pages be swapped again.
    pub fn unlock(&self) -> Result<()> {
        let mut state = lock(&self.state);
        self.mapping.unlock().map(|()| state.locked = false)
    }

    /// Whether they are [locked](Self::lock).
    pub fn is_locked(&self) -> bool {
        lock(&self.state).locked
    }

    /// Sets what the CPU may do with the pages. After an error, [`protection`](Self::protection)
    /// says what is still allowed on all of them.
    ///
    /// # Safety
    ///
    /// From now on nothing uses them in a way that is not allowed: no borrow, no queued work and no
    /// device that they are attached to.
    pub unsafe fn protect(&self, protection: Protection) -> Result<()> {
        if protection & (Protection::READ | Protection::WRITE) == Protection::WRITE {
            return Err(Error::invalid("pages cannot be write-only; add Protection::READ"));
        }
        let mut state = lock(&self.state);
        // SAFETY: the caller's promise.
        let result = unsafe { self.mapping.protect(protection) };
        if result.is_ok() {
            state.protection = protection;
        } else if result.as_ref().is_err_and(|error| error.call().is_some())
            // SAFETY: the kernel may have stopped part of the way; this undoes what it did.
            && unsafe { self.mapping.protect(state.protection) }.is_err()
        {
            state.protection &= protection;
        }
        result.map_err(|error| error.context(format_args!("cannot protect {} bytes", self.size())))
    }

    /// What the CPU may do with the pages.
    pub fn protection(&self) -> Protection {
        lock(&self.state).protection
    }
}

// SAFETY: the mapping is private, zeroed when made, and lives as long as this value.
unsafe impl Buffer for Pages {
    fn size(&self) -> usize {
        self.mapping.size()
    }

    fn flags(&self) -> BufferFlags {
        BufferFlags::ZEROED | BufferFlags::QUICK_FREE
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        Some(self.address())
    }

    fn native(&self) -> Option<Native> {
        None
    }
}

/// Asks for transparent huge pages behind the whole pages within `size` bytes at `address`, which
/// makes touching them for the first time several times quicker. It changes no contents, and does
/// nothing where the kernel has none.
pub fn advise_huge(address: NonNull<u8>, size: usize) {
    let page = page_size();
    let head = address.addr().get().wrapping_neg() % page;
    let whole = size.saturating_sub(head) / page * page;
    if whole >= HUGE {
        os::advise_huge(address.map_addr(|address| address.saturating_add(head)), whole);
    }
}
