//! Addresses as kernels take them.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

/// The address of elements that a kernel reads: 64 bits of plain data, to pass alone or in a struct.
/// It keeps nothing alive. The default is null.
#[repr(transparent)]
pub struct DevicePtr<T>(u64, PhantomData<fn() -> T>);

/// The address of elements that a kernel writes. Otherwise it is like a [`DevicePtr`].
///
/// A struct of arguments that asks for one cannot be given
/// memory that was [granted](crate::Launch) only for reading.
#[repr(transparent)]
pub struct DevicePtrMut<T>(u64, PhantomData<fn() -> T>);

impl<T> DevicePtr<T> {
    /// Returns the same address, for work that writes.
    ///
    /// That work must be ordered as a write by other means, as it is
    /// on [untracked](crate::Untracked) memory.
    pub fn cast_mut(self) -> DevicePtrMut<T> {
        DevicePtrMut::new(self.0)
    }
}

impl<T> From<DevicePtrMut<T>> for DevicePtr<T> {
    fn from(pointer: DevicePtrMut<T>) -> Self {
        Self::new(pointer.0)
    }
}

macro_rules! pointer {
    ($name:ident, $raw:ty) => {
        impl<T> $name<T> {
            pub(crate) fn new(address: u64) -> Self {
                Self(address, PhantomData)
            }

            /// Returns the address as an integer, such as a `CUdeviceptr`.
            pub fn address(self) -> u64 {
                self.0
            }

            /// Returns the address as a pointer, for C APIs.
            ///
            /// Only the host device's pointers are sure to be valid on the CPU.
            pub fn as_ptr(self) -> $raw {
                std::ptr::with_exposed_provenance_mut(self.0 as usize)
            }
        }

        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $name<T> {}

        impl<T> Default for $name<T> {
            fn default() -> Self {
                Self::new(0)
            }
        }

        impl<T> PartialEq for $name<T> {
            fn eq(&self, other: &Self) -> bool {
                self.0 == other.0
            }
        }

        impl<T> Eq for $name<T> {}

        impl<T> Hash for $name<T> {
            fn hash<H: Hasher>(&self, state: &mut H) {
                self.0.hash(state);
            }
        }

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({:#x})", stringify!($name), self.0)
            }
        }

        // SAFETY: it is a transparent `u64`.
        unsafe impl<T> Zeroable for $name<T> {}
        // SAFETY: as above.
        unsafe impl<T: 'static> Pod for $name<T> {}
    };
}

pointer!(DevicePtr, *const T);
pointer!(DevicePtrMut, *mut T);
