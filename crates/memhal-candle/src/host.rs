//! Tensors in the host's memory.

use candle_core::safetensors::Load;
use candle_core::{Device, Error, Result, Shape, Storage, Tensor};
use memhal::{View, ViewMut};
use memhal_safetensors::{Loader, TensorInfo};
use safetensors::tensor::TensorView;

use crate::{Element, with_element};

/// Host memory that becomes a tensor once it has been filled.
pub(crate) trait Blank {
    fn bytes(&mut self) -> ViewMut<'_, u8>;

    fn into_tensor(self: Box<Self>, info: &TensorInfo, device: &Device) -> Result<Tensor>;
}

impl<T: Element> Blank for Vec<T> {
    fn bytes(&mut self) -> ViewMut<'_, u8> {
        bytemuck::cast_slice_mut::<T, u8>(self).into()
    }

    fn into_tensor(self: Box<Self>, info: &TensorInfo, device: &Device) -> Result<Tensor> {
        Tensor::from_vec(*self, info.shape(), device)
    }
}

/// A type that candle converts, or keeps as bytes.
struct Untyped(Vec<u8>);

impl Blank for Untyped {
    fn bytes(&mut self) -> ViewMut<'_, u8> {
        (&mut self.0).into()
    }

    fn into_tensor(self: Box<Self>, info: &TensorInfo, device: &Device) -> Result<Tensor> {
        TensorView::new(info.dtype(), info.shape().to_vec(), &self.0)?.load(device)
    }
}

pub(crate) fn blank(info: &TensorInfo) -> Result<Box<dyn Blank>> {
    let no_room = |()| Error::msg(format!("the host has no room for {:?}", info.name()));
    Ok(with_element!(info.dtype(),
        T => Box::new(bytemuck::try_zeroed_vec::<T>(info.size() / size_of::<T>()).map_err(no_room)?),
        _ => Box::new(Untyped(bytemuck::try_zeroed_vec(info.size()).map_err(no_room)?))
    ))
}

pub(crate) fn load(loader: Loader<'_>, device: &Device) -> Result<Vec<Tensor>> {
    let infos: Vec<_> = loader.tensors().cloned().collect();
    let mut blanks = infos.iter().map(blank).collect::<Result<Vec<_>>>()?;
    loader
        .load_into(blanks.iter_mut().map(|blank| blank.bytes()).collect())
        .map_err(Error::wrap)?;
    blanks.into_iter().zip(&infos).map(|(blank, info)| blank.into_tensor(info, device)).collect()
}

pub(crate) fn from_slice<T: Element>(
    values: &[T],
    shape: Shape,
    device: &Device,
) -> Result<Tensor> {
    Tensor::from_vec(View::from(values).to_vec().map_err(Error::wrap)?, shape, device)
}

/// The tensor is contiguous.
pub(crate) fn to_slice<T: Element>(tensor: &Tensor, values: &mut [T]) -> Result<()> {
    let tensor = tensor.to_device(&Device::Cpu)?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else {
        candle_core::bail!("the tensor is not on the CPU")
    };
    let elements = View::from(storage.as_slice::<T>()?);
    let start = layout.start_offset();
    elements
        .view(start..start + values.len())
        .and_then(|it| it.copy_to_slice(values))
        .map_err(Error::wrap)
}
