//! DLPack: handing memory to PyTorch, NumPy, JAX or CuPy and taking theirs, with no copy.
//!
//! It covers host memory, and CUDA's device, pinned and managed memory. Memory that both the CPU and
//! a GPU reach can be [exported as a tensor of either](crate::Mem::into_dlpack_on).
//!
//! ```
//! use memhal::dlpack::{DataType, Tensor};
//! use memhal::{Device, Kind, Mem};
//!
//! let mut mem = Device::open("host")?.alloc::<f32>(6, Kind::Host)?;
//! mem.fill(1.5)?;
//! let address = mem.host_ptr()?;
//! let raw = mem.into_dlpack(DataType::F32, &[2, 3], None)?.into_raw(); // for a Python capsule
//!
//! // SAFETY: it is a live tensor, which nothing else uses.
//! let back = unsafe { Mem::<f32>::from_dlpack(Tensor::from_raw(raw), DataType::F32, None)? };
//! assert_eq!((back.host_ptr()?, back.read()?), (address, &[1.5; 6][..]));
//! # Ok::<(), memhal::Error>(())
//! ```

mod abi;
mod data_type;
mod export;
mod image;
mod import;

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use hal::{Error, ErrorKind, Result};

use self::abi::{Description, Legacy, Versioned};
pub use self::data_type::DataType;
use crate::api::Refused;

/// DLPack's `DLDevice`: the pair that Python's `__dlpack_device__` returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorDevice {
    /// DLPack's code for the kind of memory, such as 1 for the CPU's and 2 for a CUDA device's.
    pub device_type: i32,
    /// The device's ordinal.
    pub device_id: i32,
}

/// An owned DLPack tensor. Dropping it calls its deleter.
pub struct Tensor(NonNull<Versioned>);

// SAFETY: DLPack lets any thread call a deleter, and the rest is only read.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// Takes over a `DLManagedTensorVersioned`: what a Python capsule named `dltensor_versioned` holds.
    ///
    /// # Safety
    ///
    /// `raw` is a live tensor that keeps DLPack's rules, and nothing else will call its deleter.
    pub unsafe fn from_raw(raw: NonNull<c_void>) -> Self {
        Self(raw.cast())
    }

    /// Takes over a `DLManagedTensor`, from before DLPack 1.0: what a capsule named `dltensor` holds.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw).
    pub unsafe fn from_raw_legacy(raw: NonNull<c_void>) -> Self {
        let legacy = OwnedLegacy(raw.cast());
        // SAFETY: the caller says that it is live.
        let description = unsafe { legacy.0.as_ref() }.description;
        Self::new(Versioned::owning(legacy, description, 0))
    }

    /// Gives it up as a `DLManagedTensorVersioned`. Its next owner calls its deleter, once.
    #[must_use = "the memory is leaked unless the deleter is called"]
    pub fn into_raw(self) -> NonNull<c_void> {
        ManuallyDrop::new(self).0.cast()
    }

    /// Gives it up as a `DLManagedTensor`, for a library from before DLPack 1.0.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if it is read-only, which that form cannot say. The
    /// tensor is given back.
    pub fn into_raw_legacy(self) -> Result<NonNull<c_void>, Refused<Self>> {
        let error = match self.header() {
            Ok(header) if header.flags & abi::READ_ONLY == 0 => {
                let description = header.description;
                return Ok(NonNull::from(Box::leak(Legacy::owning(self, description))).cast());
            }
            Ok(_) => Error::unsupported("a tensor from before DLPack 1.0 cannot be read-only"),
            Err(error) => error,
        };
        Err(Refused::new(error, self))
    }

    /// Marks the tensor read-only, so that importing it gives a `Mem` that refuses writes.
    ///
    /// Use it where the producer forbids writes and its tensor does not say so. JAX's arrays are
    /// immutable, for example, and come in the form from before DLPack 1.0, which has no such flag.
    ///
    /// ```
    /// use memhal::dlpack::DataType;
    /// use memhal::{Device, Mem};
    ///
    /// let tensor = Device::open("host")?.upload(&[1u8, 2])?.into_dlpack(DataType::U8, &[2], None)?;
    /// // SAFETY: nothing else uses its elements.
    /// let mut mem = unsafe { Mem::<u8>::from_dlpack(tensor.into_read_only()?, DataType::U8, None)? };
    /// assert!(mem.fill(0).is_err());
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if it is of an unknown major version of DLPack.
    pub fn into_read_only(self) -> Result<Self, Refused<Self>> {
        let &Versioned { version, flags, description, .. } = match self.header() {
            Ok(header) => header,
            Err(error) => return Err(Refused::new(error, self)),
        };
        // The header is the producer's, so the flag goes in a new one.
        let mut read_only = Versioned::owning(self, description, flags | abi::READ_ONLY);
        read_only.version = version;
        Ok(Self::new(read_only))
    }

    /// The type of its elements.
    ///
    /// # Errors
    ///
    /// If it is of an unknown major version of DLPack.
    pub fn data_type(&self) -> Result<DataType> {
        Ok(self.header()?.description.data_type)
    }

    /// Its length along each axis.
    ///
    /// # Errors
    ///
    /// If it is malformed, or of an unknown major version of DLPack.
    pub fn shape(&self) -> Result<Vec<usize>> {
        let Description { ndim, shape, .. } = self.header()?.description;
        let malformed = || Error::invalid("its shape is missing or negative");
        let lengths = self.axes(shape, ndim).ok_or_else(malformed)?;
        lengths.iter().map(|&length| usize::try_from(length).map_err(|_| malformed())).collect()
    }

    /// The elements from one index to the next, along each axis.
    ///
    /// # Errors
    ///
    /// As for [`shape`](Self::shape).
    pub fn strides(&self) -> Result<Vec<i64>> {
        let (Description { ndim, strides, data_type, .. }, shape) =
            (self.header()?.description, self.shape()?);
        match self.axes(strides, ndim) {
            Some(strides) => Ok(strides.into()),
            // Before DLPack 1.2, a dense tensor could leave its strides out.
            None => element_count::<u8>(DataType::U8, &shape)
                .map(|_| Elements::dense(data_type, &shape).strides),
        }
    }

    /// Where its elements are.
    ///
    /// # Errors
    ///
    /// If it is of an unknown major version of DLPack.
    pub fn device(&self) -> Result<TensorDevice> {
        let Description { device_type, device_id, .. } = self.header()?.description;
        Ok(TensorDevice { device_type, device_id })
    }

    fn new(tensor: Box<Versioned>) -> Self {
        Self(NonNull::from(Box::leak(tensor)))
    }

    fn header(&self) -> Result<&Versioned> {
        // SAFETY: every version starts with its number.
        let [major, minor] = unsafe { (*self.0.as_ptr()).version };
        if major != abi::VERSION[0] {
            let reason = format!("it is of DLPack {major}.{minor}; ask its producer for version 1");
            return Err(Error::unsupported(reason));
        }
        // SAFETY: it is live, and has the layout of this major version.
        Ok(unsafe { self.0.as_ref() })
    }

    /// Its own shape or strides, unless they are missing.
    fn axes(&self, values: *const i64, ndim: i32) -> Option<&[i64]> {
        match usize::try_from(ndim).ok()? {
            0 => Some(&[]),
            _ if values.is_null() => None,
            // SAFETY: a tensor's arrays have `ndim` entries, and live as long as it does.
            ndim => Some(unsafe { std::slice::from_raw_parts(values, ndim) }),
        }
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: it is live and ours to delete, and every version keeps its deleter there.
        unsafe { (*self.0.as_ptr()).deleter.inspect(|delete| delete(self.0.as_ptr())) };
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Tensor");
        if let (Ok(data_type), Ok(shape)) = (self.data_type(), self.shape()) {
            fields.field("data_type", &format_args!("{data_type}")).field("shape", &shape);
        }
        fields.finish_non_exhaustive()
    }
}

struct OwnedLegacy(NonNull<Legacy>);

// SAFETY: as for `Tensor`.
unsafe impl Send for OwnedLegacy {}

impl Drop for OwnedLegacy {
    fn drop(&mut self) {
        // SAFETY: it is live, and ours to delete.
        unsafe { (*self.0.as_ptr()).deleter.inspect(|delete| delete(self.0.as_ptr())) };
    }
}

/// Where a tensor's elements lie in its memory.
struct Elements {
    data_type: DataType,
    shape: Vec<usize>,
    /// In elements.
    strides: Vec<i64>,
    /// The bytes before the first.
    offset: usize,
}

impl Elements {
    /// Row-major, for a `shape` that `element_count` has accepted.
    fn dense(data_type: DataType, shape: &[usize]) -> Self {
        let mut strides = vec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis].max(1) as i64;
        }
        Self { data_type, shape: shape.into(), strides, offset: 0 }
    }

    /// Returns true if `strides` reach the same elements as its own.
    fn has_strides(&self, strides: &[i64]) -> bool {
        let mut axes = self.shape.iter().zip(self.strides.iter().zip(strides));
        self.shape.contains(&0)
            || axes.all(|(&length, (ours, theirs))| length == 1 || ours == theirs)
    }
}

/// The number of elements in `shape`, each of which is one `T` of `data_type`.
fn element_count<T>(data_type: DataType, shape: &[usize]) -> Result<usize> {
    if data_type.size() != Some(size_of::<T>()) {
        let (name, size) = (std::any::type_name::<T>(), size_of::<T>());
        return Err(Error::invalid(format!("{data_type} is not {size} bytes long, as {name} is")));
    }
    let mut lengths = shape.iter().filter(|&&length| length > 0);
    match lengths.try_fold(1usize, |count, &length| count.checked_mul(length)) {
        Some(count) if isize::try_from(count).is_ok() => {
            Ok(if shape.contains(&0) { 0 } else { count })
        }
        _ => Err(Error::new(ErrorKind::TooLarge, format!("shape {shape:?} overflows a size"))),
    }
}
