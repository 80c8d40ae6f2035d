//! Host memory that owns its pages.

use std::ptr::NonNull;
use std::sync::Mutex;

use hal::{Buffer, BufferFlags, Error, Native, Result};

use crate::os::{self, Mapping, Policy, page_size};
use crate::page_type::{MIN_HUGE_PAGE, PageType, transparent_huge_alignment};
use crate::placement::{self, Repeat};
use crate::protection::Protection;
use crate::request::{PageRequest, Spread};
use crate::sync::lock;
use crate::system::round_up;
use crate::topology::Node;

/// Zeroed host memory in whole pages, which it shares with nothing else.
///
/// ```
/// use hal::Buffer;
/// use hal_pages::{PageRequest, Pages, Spread};
///
/// let mut request = PageRequest::new(1 << 20);
/// request.spread = Spread::Interleaved(vec![0, 900]);
/// request.strict = false;
/// let pages = Pages::new(&request, |times, task| (0..times).for_each(|_| task()))?;
/// assert_eq!(pages.size(), 1 << 20);
/// assert!(pages.unbound_reason().is_some()); // there is no node 900
/// # Ok::<(), hal::Error>(())
/// ```
#[derive(Debug)]
pub struct Pages {
    mapping: Mapping,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    unbound_reason: Option<Error>,
    is_locked: bool,
    protection: Protection,
}

impl Pages {
    /// Allocates pages on the nodes and of the type that `request` gives.
    ///
    /// Pages that are bound to nodes, and explicit huge pages, are faulted in at once, so that a
    /// shortage is an error here and not a signal later. `repeat` shares those faults among the
    /// caller's threads.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](hal::ErrorKind::InvalidArgument) for a request that no system could meet.
    /// [`TooLarge`](hal::ErrorKind::TooLarge) or [`OutOfMemory`](hal::ErrorKind::OutOfMemory) if the host has no room.
    /// A strict request also fails if a node or the type of page is missing, denied or full.
    pub fn new(request: &PageRequest, repeat: Repeat) -> Result<Self> {
        let place = || {
            request.validate()?;
            match placement::place_strictly(request, repeat) {
                Ok(mapping) => Ok(Self::from_mapping(mapping, None)),
                Err(reason) if request.strict => Err(reason),
                Err(reason) => {
                    tracing::debug!(size = request.size, %reason, "host memory is left unbound");
                    Ok(Self::from_mapping(
                        placement::place_by_preference(request, repeat)?,
                        Some(reason),
                    ))
                }
            }
        };
        let verb = if request.spread == Spread::Anywhere { "allocate" } else { "place" };
        place().map_err(|error| {
            error.context(format_args!("cannot {verb} {} bytes of host memory", request.size))
        })
    }

    /// Allocates at least `size` bytes for pinning, in transparent huge pages where there are any.
    ///
    /// The pages are untouched, and start and end on multiples of 2 MiB. A forked child does not get
    /// them: a fork would copy them all or, on an older kernel, could leave the device with the
    /// child's pages.
    ///
    /// # Errors
    ///
    /// As for [`with_size`](Self::with_size).
    pub fn huge(size: usize) -> Result<Self> {
        let mapping = PageType::TransparentHuge.map(size, 1)?;
        mapping.keep_from_children();
        Ok(Self::from_mapping(mapping, None))
    }

    /// Asks that the pages which are still untouched come from NUMA node `node`, as far as it has room.
    ///
    /// It is a hint, and does nothing where the system refuses it.
    pub fn prefer_node(&self, node: u32) {
        let _ = self.mapping.set_policy(0..self.mapping.size(), Policy::Prefer(node));
    }

    /// Allocates `size` bytes on any node, rounded up to ordinary pages.
    ///
    /// The pages are untouched. They are transparent huge pages as far as whole ones fit.
    ///
    /// # Errors
    ///
    /// [`TooLarge`](hal::ErrorKind::TooLarge) beyond [`max_allocation`](crate::max_allocation), and
    /// [`OutOfMemory`](hal::ErrorKind::OutOfMemory) if the system refuses the mapping.
    pub fn with_size(size: usize) -> Result<Self> {
        let size = round_up(size, page_size())?;
        let alignment =
            if size < MIN_HUGE_PAGE { page_size() } else { transparent_huge_alignment(size) };
        let mapping = Mapping::new(size, alignment)?;
        advise_huge(mapping.address(), size);
        Ok(Self::from_mapping(mapping, None))
    }

    fn from_mapping(mapping: Mapping, unbound_reason: Option<Error>) -> Self {
        let protection = Protection::READ | Protection::WRITE;
        Self { mapping, state: Mutex::new(State { unbound_reason, is_locked: false, protection }) }
    }

    /// Returns the address of the first page.
    pub fn address(&self) -> NonNull<u8> {
        self.mapping.address()
    }

    /// Returns the reason the requested placement was not met, or `None` if it was met.
    ///
    /// There is one if a request that was not strict fell back, or a [move](Self::move_to) failed.
    pub fn unbound_reason(&self) -> Option<Error> {
        lock(&self.state).unbound_reason.clone()
    }

    /// Moves the pages to NUMA node `node`. Their contents and address stay as they are.
    ///
    /// # Errors
    ///
    /// If the node is missing, denied or full. Some pages may have moved by then, and
    /// [`unbound_reason`](Self::unbound_reason) says so.
    pub fn move_to(&self, node: u32) -> Result<()> {
        let size = self.size();
        let context =
            |error: Error| error.context(format!("cannot move {size} bytes to node {node}"));
        Node::usable(node).map_err(context)?;
        let mut state = lock(&self.state);
        let moved = self.mapping.set_policy(0..size, Policy::Bind(node)).map_err(context);
        // Left bound, a page that is still untouched could get a process killed on a full node.
        let _ = self.mapping.set_policy(0..size, Policy::Prefer(node));
        state.unbound_reason = moved.clone().err();
        moved
    }

    /// Keeps the pages in RAM until [`unlock`](Self::unlock) or drop. Locks do not nest.
    ///
    /// # Errors
    ///
    /// [`TooLarge`](hal::ErrorKind::TooLarge) or [`OutOfMemory`](hal::ErrorKind::OutOfMemory) beyond
    /// `RLIMIT_MEMLOCK`, and [`InvalidArgument`](hal::ErrorKind::InvalidArgument) if the pages may not be read.
    pub fn lock(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if state.is_locked {
            return Ok(());
        }
        if !state.protection.contains(Protection::READ) {
            return Err(Error::invalid("cannot lock pages that may not be read; lock them first"));
        }
        self.mapping.lock()?;
        state.is_locked = true;
        Ok(())
    }

    /// Lets the pages be swapped again.
    ///
    /// # Errors
    ///
    /// If the system refuses, or is not Linux.
    pub fn unlock(&self) -> Result<()> {
        let mut state = lock(&self.state);
        self.mapping.unlock()?;
        state.is_locked = false;
        Ok(())
    }

    /// Returns true if the pages are [locked](Self::lock).
    pub fn is_locked(&self) -> bool {
        lock(&self.state).is_locked
    }

    /// Sets what the CPU may do with the pages.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](hal::ErrorKind::InvalidArgument) for writing without reading, or the system's
    /// refusal. [`protection`](Self::protection) then says what is still allowed on all the pages.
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
        let Err(error) = (unsafe { self.mapping.protect(protection) }) else {
            state.protection = protection;
            return Ok(());
        };
        let reached_kernel = error.call().is_some();
        // SAFETY: the kernel may have stopped part of the way; this undoes what it did.
        if reached_kernel && unsafe { self.mapping.protect(state.protection) }.is_err() {
            state.protection &= protection;
        }
        Err(error.context(format_args!("cannot protect {} bytes", self.size())))
    }

    /// Returns what the CPU may do with the pages.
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

/// Asks for transparent huge pages behind the whole pages within `size` bytes at `address`.
///
/// That makes touching them for the first time several times quicker. It changes no contents, and
/// does nothing where the kernel has no such pages.
pub fn advise_huge(address: NonNull<u8>, size: usize) {
    let (start, whole) = whole_pages(address, size);
    if whole >= MIN_HUGE_PAGE {
        os::advise_huge(start, whole);
    }
}

/// Returns true if the system says that the whole pages within `size` bytes at `address` are all in RAM.
pub fn is_resident(address: NonNull<u8>, size: usize) -> bool {
    let (start, whole) = whole_pages(address, size);
    os::resident_bytes(start, whole) == whole
}

/// The start and the size of the whole pages within a range.
fn whole_pages(address: NonNull<u8>, size: usize) -> (NonNull<u8>, usize) {
    let page = page_size();
    let head = address.addr().get().wrapping_neg() % page;
    (
        address.map_addr(|address| address.saturating_add(head)),
        size.saturating_sub(head) / page * page,
    )
}
