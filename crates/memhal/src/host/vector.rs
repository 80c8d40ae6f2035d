//! Vectors and boxed slices as host memory, and back.

use std::alloc::Layout;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::Pod;
use hal::{Buffer, BufferFlags, Error, Kind, Native, Result};

use super::{host, raw_buffer, wrap};
use crate::api::{Mem, Refused};
use crate::storage::{Region, layout_of};
use crate::transfer;

/// The heap block of a vector that was not empty.
struct VectorBlock {
    address: NonNull<u8>,
    /// The bytes of its elements.
    size: usize,
    /// Its whole capacity, as the global allocator knows it.
    layout: Layout,
    is_given_back: AtomicBool,
}

// SAFETY: it owns a block of plain bytes, which any thread may free.
unsafe impl Send for VectorBlock {}
// SAFETY: it only hands out the address.
unsafe impl Sync for VectorBlock {}

// SAFETY: it owns the block, which never moves, until it gives the block back and is dropped.
unsafe impl Buffer for VectorBlock {
    fn size(&self) -> usize {
        self.size
    }

    fn flags(&self) -> BufferFlags {
        BufferFlags::QUICK_FREE
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        Some(self.address)
    }

    fn native(&self) -> Option<Native> {
        None
    }
}

impl Drop for VectorBlock {
    fn drop(&mut self) {
        if !*self.is_given_back.get_mut() {
            // SAFETY: a vector allocated it with this layout, and its elements have no destructor.
            unsafe { std::alloc::dealloc(self.address.as_ptr(), self.layout) };
        }
    }
}

/// Takes the vector over as [`Kind::Host`] memory, with no copy.
///
/// ```
/// use memhal::Mem;
///
/// let mut mem = Mem::try_from(vec![1u32, 2, 3])?;
/// mem.view_mut(1..)?.fill(9)?;
/// assert_eq!(Vec::try_from(mem)?, [1, 9, 9]);
/// # Ok::<(), memhal::Error>(())
/// ```
impl<T: Pod> TryFrom<Vec<T>> for Mem<T> {
    type Error = Refused<Vec<T>>;

    fn try_from(vector: Vec<T>) -> Result<Self, Self::Error> {
        let (host, layout) =
            match host().and_then(|host| Ok((host, layout_of::<T>(vector.capacity())?))) {
                Ok(both) => both,
                Err(error) => return Err(Refused::new(error, vector)),
            };
        let size = size_of_val(vector.as_slice());
        if size == 0 {
            return Ok(Mem::new(Region::empty(host.handle(), Kind::Host)));
        }
        // SAFETY: a vector's pointer is never null. Unlike a slice's, it reaches the whole capacity.
        let address =
            unsafe { NonNull::new_unchecked(ManuallyDrop::new(vector).as_mut_ptr()) }.cast();
        let block = VectorBlock { address, size, layout, is_given_back: AtomicBool::new(false) };
        Ok(wrap(&host, raw_buffer(&host, block), size))
    }
}

/// Takes the slice over as [`Kind::Host`] memory, with no copy.
impl<T: Pod> TryFrom<Box<[T]>> for Mem<T> {
    type Error = Refused<Box<[T]>>;

    fn try_from(slice: Box<[T]>) -> Result<Self, Self::Error> {
        Mem::try_from(slice.into_vec()).map_err(|refused| {
            let (error, vector) = refused.into_parts();
            Refused::new(error, vector.into_boxed_slice())
        })
    }
}

/// Gives back the vector or boxed slice that the memory was made from, with no copy. It waits for
/// the work on the memory, and detaches it from every device.
///
/// Refused for any other memory, which [`Mem::to_vec`] copies.
impl<T: Pod> TryFrom<Mem<T>> for Vec<T> {
    type Error = Refused<Mem<T>>;

    fn try_from(mut mem: Mem<T>) -> Result<Self, Self::Error> {
        take_vector(&mut mem).map_err(|error| {
            Refused::new(error.context("cannot turn memory into a vector without a copy"), mem)
        })
    }
}

/// As for a vector, and refused too where that would have spare capacity.
impl<T: Pod> TryFrom<Mem<T>> for Box<[T]> {
    type Error = Refused<Mem<T>>;

    fn try_from(mem: Mem<T>) -> Result<Self, Self::Error> {
        let has_spare = |block: &VectorBlock| block.layout.size() != mem.region.size();
        if !mem.is_empty() && mem.buffer_as().is_some_and(has_spare) {
            let reason = "cannot box memory that has spare capacity without a copy; make it a Vec";
            return Err(Refused::new(Error::invalid(reason), mem));
        }
        Vec::try_from(mem).map(Vec::into_boxed_slice)
    }
}

/// On success `mem` is left without storage, fit only to be dropped.
fn take_vector<T: Pod>(mem: &mut Mem<T>) -> Result<Vec<T>> {
    mem.check_not_released()?;
    let len = mem.len();
    if len == 0 {
        return Ok(Vec::new());
    }
    let &VectorBlock { address, layout, .. } =
        mem.buffer_as().ok_or_else(|| Error::invalid("it was not made from one; use to_vec"))?;
    if layout.align() != align_of::<T>() || layout.size() % size_of::<T>() != 0 {
        return Err(Error::invalid("its vector had elements of another shape; cast it back first"));
    }
    if mem.region.offset() != 0 {
        return Err(Error::invalid("it is a later part of its vector; join the parts first"));
    }
    let allocation = transfer::acquire_whole(&mut mem.region)?;
    if let Some(block) = allocation.buffer().and_then(|buffer| buffer.downcast_ref::<VectorBlock>())
    {
        block.is_given_back.store(true, Ordering::Relaxed);
    }
    // Here, so that no device knows the block any more by the time that the vector may free it.
    allocation.free_foreign_now();
    // SAFETY: the global allocator made the block with the layout of this capacity of `T`. Its first
    // `len` elements are initialised, no work on them is left, and nothing else will free it.
    Ok(unsafe { Vec::from_raw_parts(address.cast().as_ptr(), len, layout.size() / size_of::<T>()) })
}
