//! Memory that only the CPU uses for now.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytemuck::Pod;
use hal::Kind;

use crate::api::{Mem, Refused, View, ViewMut};

/// A [`Mem`] that the CPU has to itself, and that therefore derefs to a slice.
///
/// Making one waits for the work on the memory; turning it back is free. Neither copies. Copies
/// treat it as the plain slice that it derefs to, so turn it back to queue work on it.
///
/// ```
/// use memhal::host::HostMem;
/// use memhal::{Device, Kind, Mem};
///
/// let device = Device::best()?;
/// let mut keys = HostMem::try_from(device.alloc::<u32>(3, Kind::Pinned)?)?;
/// keys[0] = 7;
/// keys.sort();
/// assert_eq!(Mem::from(keys).to_vec()?, [0, 0, 7]);
///
/// let refused = HostMem::try_from(device.upload(&[1u32])?).unwrap_err();
/// assert_eq!(refused.into_inner().to_vec()?, [1]); // device memory comes back unharmed
/// # Ok::<(), memhal::Error>(())
/// ```
#[doc(alias = "DerefMem")]
pub struct HostMem<T> {
    /// A borrow of `mem` for writing, which stays good because nothing else can use `mem`.
    elements: NonNull<[T]>,
    mem: Mem<T>,
}

// SAFETY: it owns its elements as a box does.
unsafe impl<T: Send> Send for HostMem<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for HostMem<T> {}

impl<T: Pod> HostMem<T> {
    /// The kind of memory: any but [`Kind::Device`].
    pub fn kind(&self) -> Kind {
        self.mem.kind()
    }
}

/// Refused wherever [`Mem::write`] is, as for [`Kind::Device`].
impl<T: Pod> TryFrom<Mem<T>> for HostMem<T> {
    type Error = Refused<Mem<T>>;

    fn try_from(mut mem: Mem<T>) -> Result<Self, Self::Error> {
        match mem.write().map(NonNull::from) {
            Ok(elements) => Ok(Self { elements, mem }),
            Err(error) => Err(Refused::new(error, mem)),
        }
    }
}

impl<T> From<HostMem<T>> for Mem<T> {
    fn from(host: HostMem<T>) -> Self {
        host.mem
    }
}

impl<T> Deref for HostMem<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: see the field. The elements lie outside the `Mem`, so moving it leaves them be.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> DerefMut for HostMem<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { self.elements.as_mut() }
    }
}

impl<T> AsRef<[T]> for HostMem<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for HostMem<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<'a, T: Pod> From<&'a HostMem<T>> for View<'a, T> {
    fn from(host: &'a HostMem<T>) -> Self {
        host.as_ref().into()
    }
}

impl<'a, T: Pod> From<&'a mut HostMem<T>> for ViewMut<'a, T> {
    fn from(host: &'a mut HostMem<T>) -> Self {
        host.as_mut().into()
    }
}

impl<T: Pod> fmt::Debug for HostMem<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostMem").field(&self.mem).finish()
    }
}
