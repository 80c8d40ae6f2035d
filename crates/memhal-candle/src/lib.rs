//! Loads safetensors checkpoints into [candle](https://docs.rs/candle-core), and moves its tensors to and
//! from slices, at memhal's speed.
//!
//! ```no_run
//! use candle_core::{DType, Device};
//!
//! let device = Device::cuda_if_available(0)?;
//! let weights = memhal_candle::var_builder("models/llama", DType::BF16, &device)?;
//! let norm = weights.get(4096, "model.norm.weight")?;
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! candle allocates and memhal fills, so the tensors are ordinary ones. Each call follows candle's earlier
//! work, and has ended when it returns. A CUDA device needs this crate's `cuda` feature, and other
//! accelerators are reached through the CPU.

#[cfg(feature = "cuda")]
mod cuda;
mod host;

use std::collections::HashMap;
use std::path::Path;

use bytemuck::Pod;
use candle_core::{DType, Device, Error, Result, Shape, Tensor, WithDType};
use candle_nn::VarBuilder;
pub use memhal_safetensors::{Checkpoint, Loader, Slice};

/// A type of element that candle has on every device.
pub trait Element: WithDType + Pod + sealed::OnDevice {}

impl<T: WithDType + Pod + sealed::OnDevice> Element for T {}

mod sealed {
    #[cfg(feature = "cuda")]
    use candle_core::cuda_backend::{CudaDType, cudarc::driver::DeviceRepr};

    #[cfg(feature = "cuda")]
    pub trait OnDevice: CudaDType + DeviceRepr {}
    #[cfg(feature = "cuda")]
    impl<T: CudaDType + DeviceRepr> OnDevice for T {}

    #[cfg(not(feature = "cuda"))]
    pub trait OnDevice {}
    #[cfg(not(feature = "cuda"))]
    impl<T> OnDevice for T {}
}

/// Loads every tensor of a safetensors file, a sharded checkpoint's index, or a model's folder.
///
/// # Errors
///
/// As for [`Checkpoint::open`] and [`load_with`].
pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<HashMap<String, Tensor>> {
    load_with(Checkpoint::open(path).map_err(Error::wrap)?.loader(), device)
}

/// Loads what `loader` has chosen, such as one rank's slice of each tensor.
///
/// # Errors
///
/// If a read fails, the device is full, or candle has no such type of element.
pub fn load_with(loader: Loader<'_>, device: &Device) -> Result<HashMap<String, Tensor>> {
    let names: Vec<_> = loader.tensors().map(|tensor| tensor.name().to_owned()).collect();
    let tensors = match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::load(loader, device)?,
        _ => host::load(loader, device)?,
    };
    Ok(names.into_iter().zip(tensors).collect())
}

/// Loads a checkpoint for a model's constructor, which gets each tensor as `dtype`.
///
/// # Errors
///
/// As for [`load`].
pub fn var_builder(
    path: impl AsRef<Path>,
    dtype: DType,
    device: &Device,
) -> Result<VarBuilder<'static>> {
    Ok(VarBuilder::from_tensors(load(path, device)?, dtype, device))
}

/// Makes a tensor of `values`, as [`Tensor::from_slice`] does.
///
/// # Errors
///
/// Unless the shape has that many elements, or if the device is full.
pub fn from_slice<T: Element>(
    values: &[T],
    shape: impl Into<Shape>,
    device: &Device,
) -> Result<Tensor> {
    let shape = shape.into();
    check_len(&shape, values.len())?;
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) if !values.is_empty() => cuda::from_slice(values, shape, device),
        _ => host::from_slice(values, shape, device),
    }
}

/// Copies the elements of `tensor`, in row-major order, into a slice of the same length.
///
/// # Errors
///
/// Unless the tensor has that many elements of that type.
pub fn to_slice<T: Element>(tensor: &Tensor, values: &mut [T]) -> Result<()> {
    check_len(tensor.shape(), values.len())?;
    let tensor = tensor.contiguous()?;
    match tensor.device() {
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => cuda::to_slice(&tensor, values),
        _ => host::to_slice(&tensor, values),
    }
}

fn check_len(shape: &Shape, len: usize) -> Result<()> {
    if shape.dims().iter().try_fold(1, |all, &dim| usize::checked_mul(all, dim)) != Some(len) {
        candle_core::bail!("a slice of {len} elements does not have the shape {shape:?}");
    }
    Ok(())
}

/// Evaluates `$typed` with `$T` as the Rust type of a safetensors type, or `$other` if candle has none.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $typed:expr, _ => $other:expr) => {
        $crate::with_element!(@ $dtype, $T, $typed, $other,
            U8 => u8, U32 => u32, I16 => i16, I32 => i32, I64 => i64, F32 => f32, F64 => f64,
            F16 => memhal_safetensors::f16, BF16 => memhal_safetensors::bf16, F8_E4M3 => float8::F8E4M3)
    };
    (@ $dtype:expr, $T:ident, $typed:expr, $other:expr, $($name:ident => $type:ty),*) => {
        match $dtype {
            $(safetensors::Dtype::$name => {
                type $T = $type;
                $typed
            })*
            _ => $other,
        }
    };
}
pub(crate) use with_element;
