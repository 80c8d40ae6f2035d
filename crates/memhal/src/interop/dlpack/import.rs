//! From a tensor to a `Mem`.

use bytemuck::Pod;
use hal::{Access, Error, Kind, Native, Result};

use super::abi::{self, Description};
use super::{DataType, Elements, Tensor, element_count};
use crate::api::{Device, Mem, Refused, Stream};
use crate::order::Queued;
use crate::storage::Restriction;

/// What a tensor is in memhal's terms.
struct Source {
    device: Device,
    kind: Kind,
    address: u64,
    is_read_only: bool,
}

impl<T: Pod> Mem<T> {
    /// Takes over a DLPack tensor of `data_type` as flat memory, with no copy. Ask it for its
    /// [shape](Tensor::shape) first.
    /// One that is read-only, or [marked so](Tensor::into_read_only), gives a `Mem` that refuses writes.
    ///
    /// `producer` is the stream whose work so far makes the tensor ready: in Python, the one passed to
    /// `__dlpack__`. Work on the `Mem` waits for that. The deleter is called after the last work on
    /// the `Mem`, on a thread of memhal's; [`Device::trim`] waits for it. Python's deleters take the
    /// GIL, so call `trim`, with the GIL released, before the interpreter shuts down.
    ///
    /// # Errors
    ///
    /// If the tensor is of another type, is not dense and row-major, or is on a device that memhal cannot
    /// open; or if `producer` is capturing a graph. The tensor is given back.
    ///
    /// # Safety
    ///
    /// All work on the elements has ended or is queued on `producer`. From now on nothing else
    /// writes them, nor reads them while the `Mem` is written. Device memory is of its device's
    /// primary context.
    pub unsafe fn from_dlpack(
        tensor: Tensor,
        data_type: DataType,
        producer: Option<&Stream>,
    ) -> Result<Self, Refused<Tensor>> {
        match dense_len::<T>(&tensor, data_type) {
            // SAFETY: these are the tensor's elements, and the rest is the caller's promise.
            Ok(len) => unsafe { Self::adopt_tensor(tensor, len, producer) },
            Err(error) => Err(Refused::new(error.context("cannot import a tensor"), tensor)),
        }
    }

    /// Takes over `len` elements from the tensor's first.
    ///
    /// # Safety
    ///
    /// The tensor keeps them alive, and they meet the terms of [`from_dlpack`](Self::from_dlpack).
    pub(super) unsafe fn adopt_tensor(
        tensor: Tensor,
        len: usize,
        producer: Option<&Stream>,
    ) -> Result<Self, Refused<Tensor>> {
        let checked = Source::of(&tensor, len, producer).and_then(|source| {
            // This is refused while the stream captures a graph.
            Ok((source, producer.map(Stream::record).transpose()?))
        });
        let (Source { device, kind, address, is_read_only }, produced) = match checked {
            Ok(checked) => checked,
            Err(error) => {
                return Err(Refused::new(error.context("cannot import a tensor"), tensor));
            }
        };
        // SAFETY: the caller's terms. The producer's work becomes the last write before anything can use the `Mem`.
        let mut mem = unsafe { device.adopt(Native::Address(address), len, kind, tensor) }?;
        if is_read_only && let Ok(allocation) = mem.region.allocation_mut() {
            allocation.restriction = Some(Restriction::ReadOnlyTensor);
        }
        if let Some(event) = produced {
            mem.region.tracker.record(Access::Write, &event.fence, Queued::All);
        }
        Ok(mem)
    }
}

impl Source {
    fn of(tensor: &Tensor, len: usize, producer: Option<&Stream>) -> Result<Self> {
        let header = tensor.header()?;
        let Description { data, byte_offset, .. } = header.description;
        let address = match data.expose_provenance() as u64 {
            0 if len > 0 => return Err(Error::invalid("it has elements but no data")),
            data => data.checked_add(byte_offset),
        };
        let address = address.ok_or_else(|| Error::invalid("its byte offset overflows"))?;
        let (device, kind) = locate(&header.description, producer)?;
        Ok(Self { device, kind, address, is_read_only: header.flags & abi::READ_ONLY != 0 })
    }
}

/// The number of elements, if they are of type `expected`, and dense and row-major.
fn dense_len<T>(tensor: &Tensor, expected: DataType) -> Result<usize> {
    let data_type = tensor.data_type()?;
    if data_type != expected {
        return Err(Error::invalid(format!("its elements are {data_type}, not {expected}")));
    }
    let shape = tensor.shape()?;
    let len = element_count::<T>(data_type, &shape)?;
    let (dense, strides) = (Elements::dense(data_type, &shape), tensor.strides()?);
    if dense.has_strides(&strides) {
        return Ok(len);
    }
    Err(Error::unsupported(format!(
        "a Mem is dense and row-major, so shape {shape:?} needs strides {:?}, not {strides:?}; \
         make the tensor contiguous first, or use Image::from_dlpack",
        dense.strides
    )))
}

fn locate(description: &Description, producer: Option<&Stream>) -> Result<(Device, Kind)> {
    let named = || Device::open(&format!("cuda:{}", description.device_id));
    // Pinned and managed memory belong to no one device, so the stream's is the best guess.
    let in_use = producer.map(Stream::device).filter(|device| device.info().backend() == "cuda");
    let any = || in_use.cloned().map_or_else(named, Ok);
    Ok(match description.device_type {
        abi::CPU => (Device::host()?, Kind::Host),
        abi::CUDA => (named()?, Kind::Device),
        abi::CUDA_HOST => (any()?, Kind::Pinned),
        abi::CUDA_MANAGED => (any()?, Kind::Managed),
        other => {
            return Err(Error::unsupported(format!(
                "its device type is {other}, and only host and CUDA memory can be imported"
            )));
        }
    })
}
