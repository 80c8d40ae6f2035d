//! Tensors in memory that candle has allocated on a CUDA device.

use std::sync::{Mutex, PoisonError};

use candle_core::cuda_backend::cudarc::driver::{CudaSlice, CudaViewMut};
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, Device, Error, Result, Shape, Storage, Tensor};
use memhal::cudarc_019::SharedStream;
use memhal_safetensors::{Loader, TensorInfo};

use crate::{Element, host, with_element};

/// Device memory that becomes a tensor once it has been filled.
trait Unfilled {
    fn bytes(&mut self) -> Option<CudaViewMut<'_, u8>>;

    fn into_tensor(self: Box<Self>, shape: Shape, device: &CudaDevice) -> Tensor;
}

impl<T: Element> Unfilled for CudaSlice<T> {
    fn bytes(&mut self) -> Option<CudaViewMut<'_, u8>> {
        // SAFETY: any bytes are a valid `Pod`.
        unsafe { self.transmute_mut(self.num_bytes()) }
    }

    fn into_tensor(self: Box<Self>, shape: Shape, device: &CudaDevice) -> Tensor {
        let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(*self, device.clone()));
        Tensor::from_storage(storage, shape, BackpropOp::none(), false)
    }
}

enum Destination {
    Device(Box<dyn Unfilled>),
    /// For an empty tensor, and a type that candle converts.
    Host(Box<dyn host::Blank>),
}

fn share(device: &CudaDevice) -> Result<SharedStream> {
    /// Each device stays open, so that its staging serves the next call too.
    static OPEN: Mutex<Vec<memhal::Device>> = Mutex::new(Vec::new());
    let shared = SharedStream::new(device.cuda_stream()).map_err(Error::wrap)?;
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if !open.contains(shared.device()) {
        open.push(shared.device().clone());
    }
    Ok(shared)
}

fn destination(info: &TensorInfo, device: &CudaDevice) -> Result<Destination> {
    let on_host = || host::blank(info).map(Destination::Host);
    if info.size() == 0 {
        return on_host();
    }
    with_element!(info.dtype(),
        T => {
            // SAFETY: it becomes a tensor only after all of it has been written.
            let slice = unsafe { device.alloc::<T>(info.size() / size_of::<T>())? };
            Ok(Destination::Device(Box::new(slice)))
        },
        _ => on_host()
    )
}

pub(crate) fn load(loader: Loader<'_>, device: &CudaDevice) -> Result<Vec<Tensor>> {
    let infos: Vec<_> = loader.tensors().cloned().collect();
    let mut all = infos.iter().map(|info| destination(info, device)).collect::<Result<Vec<_>>>()?;
    let (mut on_device, mut on_host) = (Vec::new(), Vec::new());
    for destination in &mut all {
        on_host.push(match destination {
            Destination::Device(slice) => {
                on_device.extend(slice.bytes());
                None
            }
            Destination::Host(blank) => Some(blank.bytes()),
        });
    }
    let loaded = share(device)?.borrow_mut(&mut on_device, |views| {
        let mut views = views.into_iter();
        loader.load_into(on_host.into_iter().filter_map(|it| it.or_else(|| views.next())).collect())
    });
    loaded.map_err(Error::wrap)?;
    let finish = |(destination, info): (Destination, &TensorInfo)| match destination {
        Destination::Device(slice) => Ok(slice.into_tensor(info.shape().into(), device)),
        Destination::Host(blank) => blank.into_tensor(info, &Device::Cuda(device.clone())),
    };
    all.into_iter().zip(&infos).map(finish).collect()
}

pub(crate) fn from_slice<T: Element>(
    values: &[T],
    shape: Shape,
    device: &CudaDevice,
) -> Result<Tensor> {
    // SAFETY: it becomes a tensor only after all of it has been written.
    let mut slice = unsafe { device.alloc::<T>(values.len())? };
    let copied = share(device)?
        .borrow_mut(&mut [slice.as_view_mut()], |mut views| views[0].copy_from(values));
    copied.map_err(Error::wrap)?;
    Ok(Box::new(slice).into_tensor(shape, device))
}

/// The tensor is contiguous.
pub(crate) fn to_slice<T: Element>(tensor: &Tensor, values: &mut [T]) -> Result<()> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { candle_core::bail!("the tensor is not on CUDA") };
    let range = layout.start_offset()..layout.start_offset() + values.len();
    let whole = [storage.as_cuda_slice::<T>()?.as_view()];
    share(&storage.device)?
        .borrow(&whole, |views| views[0].view(range)?.copy_to_slice(values))
        .map_err(Error::wrap)
}
