//! From a `Mem` to a tensor.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;
use hal::{Access, BufferFlags, Error, Kind, Native, Result};

use super::abi::{self, Description, Versioned};
use super::{DataType, Elements, Tensor, TensorDevice, element_count};
use crate::api::{Device, Mem, Refused, Stream};
use crate::interop;
use crate::order::{ExternalWork, Fence, Queued, Timeline};
use crate::storage::Span;
use crate::transfer::{self, Target};

const CPU: TensorDevice = TensorDevice { device_type: abi::CPU, device_id: 0 };

/// Memory as its consumer will know it.
pub(super) struct Export {
    location: TensorDevice,
    data: *mut c_void,
    flags: u64,
}

/// A consumer calls the deleter with its work still queued, so its stream holds the memory to the end.
struct Consumer(Arc<Timeline>);

impl Consumer {
    fn new(stream: &Stream) -> Result<Self> {
        let (device, timeline) = (stream.device(), stream.timeline());
        if device.info().backend() != "cuda"
            || timeline.queue().native().addr() != interop::PER_THREAD
        {
            return Ok(Self(Arc::clone(timeline)));
        }
        // The deleter may run on any thread. The legacy stream follows the default streams of all.
        // SAFETY: null is that stream, which lives as long as the device's context.
        let legacy = unsafe { device.adopt_stream(ptr::null_mut(), ()) }?;
        Ok(Self(Arc::clone(legacy.timeline())))
    }
}

impl ExternalWork for Consumer {
    fn is_capturing(&self) -> bool {
        interop::is_capturing(&self.0)
    }

    fn fence(&self) -> Fence {
        self.0.fence()
    }

    fn try_fence(&self) -> Option<Fence> {
        self.0.try_fence()
    }
}

impl<T: Pod> Mem<T> {
    /// Turns it into a dense, row-major DLPack tensor of `shape`, with no copy. To export a range,
    /// [split](Self::split_off) it off first.
    ///
    /// `consumer` is the stream on which the tensor will be used. It is made to wait for the work on
    /// the memory, and after the deleter has run the memory is kept until that stream has caught up.
    /// With `None`, which suits a consumer on the CPU, this call does the waiting, and the consumer's
    /// own work must have ended when it calls the deleter.
    ///
    /// CUDA's pinned, mapped and managed memory get DLPack's own device types for them, which PyTorch
    /// refuses. [`into_dlpack_on`](Self::into_dlpack_on) exports them as CPU or CUDA tensors.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `data_type` or `shape` does not fit
    /// the memory, and [`Unsupported`](crate::ErrorKind::Unsupported) if the memory is neither CUDA's
    /// nor at a fixed CPU address. The memory is given back.
    pub fn into_dlpack(
        self,
        data_type: DataType,
        shape: &[usize],
        consumer: Option<&Stream>,
    ) -> Result<Tensor, Refused<Self>> {
        self.export(None, data_type, shape, consumer)
    }

    /// Turns the memory into a DLPack tensor of `device`: a CPU tensor for the host, or a CUDA tensor
    /// for a CUDA device. Nothing is copied.
    ///
    /// | `device` | Takes |
    /// |---|---|
    /// | The host | All that the CPU can borrow, dma-bufs and OpenCL's mapped memory included |
    /// | A CUDA device | Its device, pinned, mapped and managed memory, and host memory [attached](Self::attach) to it |
    ///
    /// The other arguments are those of [`into_dlpack`](Self::into_dlpack). A dma-buf or an OpenCL
    /// buffer is mapped for the CPU until the tensor is deleted; for those, this call waits for the work
    /// on the memory even if it is given a stream.
    ///
    /// ```
    /// use memhal::dlpack::DataType;
    /// use memhal::{Device, Kind};
    ///
    /// let frame = Device::best()?.alloc::<u8>(480 * 640, Kind::Pinned)?;
    /// let tensor = frame.into_dlpack_on(&Device::open("host")?, DataType::U8, &[480, 640], None)?;
    /// assert_eq!(tensor.device()?.device_type, 1); // kDLCPU
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `data_type` or `shape` does not fit
    /// the memory, or if `device` cannot reach it. [`Unsupported`](crate::ErrorKind::Unsupported) if
    /// `device` is of another backend. The memory is given back.
    #[doc(alias = "dl_device")]
    pub fn into_dlpack_on(
        self,
        device: &Device,
        data_type: DataType,
        shape: &[usize],
        consumer: Option<&Stream>,
    ) -> Result<Tensor, Refused<Self>> {
        self.export(Some(device), data_type, shape, consumer)
    }

    fn export(
        self,
        device: Option<&Device>,
        data_type: DataType,
        shape: &[usize],
        consumer: Option<&Stream>,
    ) -> Result<Tensor, Refused<Self>> {
        match self
            .check_shape(data_type, shape)
            .and_then(|()| self.prepare_export(device, consumer))
        {
            Ok(export) => Ok(self.into_tensor(export, &Elements::dense(data_type, shape))),
            Err(error) => Err(Refused::new(error.context("cannot export a tensor"), self)),
        }
    }

    /// Checks that the memory holds exactly `shape`.
    fn check_shape(&self, data_type: DataType, shape: &[usize]) -> Result<()> {
        let (count, len) = (element_count::<T>(data_type, shape)?, self.len());
        if count == len && i32::try_from(shape.len()).is_ok() {
            return Ok(());
        }
        Err(Error::invalid(format!("shape {shape:?} has {count} elements, and the memory {len}")))
    }

    /// Does all of an export that can fail.
    pub(super) fn prepare_export(
        &self,
        device: Option<&Device>,
        consumer: Option<&Stream>,
    ) -> Result<Export> {
        Span::of(&self.region).check(Access::Read)?;
        let is_writable = self.region.allocation().check(Access::Write).is_ok();
        let access = if is_writable { Access::Write } else { Access::Read };
        let location = match device {
            Some(device) => self.location_on(device)?,
            None => self.own_location()?,
        };
        let data = self.address_at(location, device, access)?;
        self.hand_over(access, consumer)?;
        Ok(Export { location, data, flags: if is_writable { 0 } else { abi::READ_ONLY } })
    }

    /// `elements` lie within the memory.
    pub(super) fn into_tensor(self, export: Export, elements: &Elements) -> Tensor {
        let Export { location: TensorDevice { device_type, device_id }, data, flags } = export;
        let lengths: Vec<_> = elements.shape.iter().map(|&length| length as i64).collect();
        let strides = elements.strides.clone();
        let description = Description {
            // Some consumers ignore `byte_offset`, so the offset is in the address.
            data: data.wrapping_byte_add(elements.offset),
            device_type,
            device_id,
            ndim: lengths.len() as i32,
            data_type: elements.data_type,
            shape: lengths.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        };
        Tensor::new(Versioned::owning((self.region, lengths, strides), description, flags))
    }

    /// DLPack's device for this kind of memory, when the caller has chosen none.
    fn own_location(&self) -> Result<TensorDevice> {
        let (device, kind) = (self.device(), self.kind());
        let (device_type, device_id) = match (cuda_ordinal(device), kind) {
            (Some(ordinal), Kind::Device) => (abi::CUDA, ordinal),
            (Some(_), Kind::Managed) => (abi::CUDA_MANAGED, 0),
            (Some(_), _) => (abi::CUDA_HOST, 0),
            (None, _) if self.needs_mapping() && kind.is_cpu_visible() => {
                return Err(Error::unsupported(format!(
                    "this {kind} memory of {device} must be mapped for the CPU first; \
                     use into_dlpack_on with the host device"
                )));
            }
            (None, _) if kind.is_cpu_visible() || is_host(device) => return Ok(CPU),
            (None, _) => {
                return Err(Error::unsupported(format!(
                    "DLPack cannot name this {kind} memory of {device}; copy it to Kind::Host first"
                )));
            }
        };
        Ok(TensorDevice { device_type, device_id })
    }

    /// DLPack's name for `device`.
    fn location_on(&self, device: &Device) -> Result<TensorDevice> {
        if let Some(device_id) = cuda_ordinal(device) {
            return Ok(TensorDevice { device_type: abi::CUDA, device_id });
        }
        if !is_host(device) {
            let reason = format!("tensors are of the host or of a CUDA device, not of {device}");
            return Err(Error::unsupported(reason));
        }
        if !self.kind().is_cpu_visible() && !is_host(self.device()) {
            return Err(Error::invalid(format!(
                "the CPU cannot reach device memory of {}; copy it to Kind::Host first",
                self.device()
            )));
        }
        Ok(CPU)
    }

    /// The address of the first element, as seen from `location`.
    fn address_at(
        &self,
        location: TensorDevice,
        device: Option<&Device>,
        access: Access,
    ) -> Result<*mut c_void> {
        let span = Span::of(&self.region);
        if self.is_empty() {
            return Ok(ptr::null_mut());
        }
        if self.needs_mapping() && location == CPU {
            // The mapping stays until a device uses the memory, and none can while it is a tensor.
            return Ok(transfer::borrow::<T>(span, access)?.as_ptr().cast());
        }
        // A GPU may see host memory at another address than the CPU does.
        if location.device_type != abi::CUDA
            && let Some(base) = span.buffer().and_then(|buffer| buffer.direct_address())
        {
            return Ok(base.as_ptr().wrapping_add(span.offset()).cast());
        }
        match span.native_on(device.unwrap_or(self.device()).raw())? {
            Native::Address(base) => {
                Ok(ptr::with_exposed_provenance_mut(base as usize + span.offset()))
            }
            _ => Err(Error::unsupported("the memory has no address")),
        }
    }

    /// Whether the CPU may use the memory only between a map and an unmap.
    fn needs_mapping(&self) -> bool {
        Span::of(&self.region).buffer().is_some_and(|buffer| buffer.has(BufferFlags::BRACKETED))
    }

    /// Orders the consumer after the work on the memory, and the free after the consumer.
    fn hand_over(&self, access: Access, consumer: Option<&Stream>) -> Result<()> {
        let span = Span::of(&self.region);
        let Some(stream) = consumer else {
            return transfer::acquire(Target::Caller, span, access.into());
        };
        let consumer = Consumer::new(stream)?;
        transfer::submit(&stream.context, &[(span, access.into())], || Ok(()))?;
        self.region.tracker.record(
            Access::Write,
            &Fence::external(Arc::new(consumer), Access::Write),
            Queued::Part,
        );
        Ok(())
    }
}

fn cuda_ordinal(device: &Device) -> Option<i32> {
    device.info().id.strip_prefix("cuda:")?.parse().ok()
}

fn is_host(device: &Device) -> bool {
    device.info().id == "host"
}
