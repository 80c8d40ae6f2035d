//! The Rust half of a DLPack round trip: a C library that `round_trip.py` loads.
//!
//! ```sh
//! cargo build -p memhal --features cuda,dlpack --example dlpack_round_trip
//! python3 crates/memhal/examples/dlpack_round_trip/round_trip.py \
//!     target/debug/examples/libdlpack_round_trip.so numpy torch cupy jax
//! ```
//!
//! Its copies queue behind a pause, so a consumer that did not wait would see old values.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{self, NonNull};
use std::time::Duration;

use anyhow::Result;
use memhal::dlpack::{DataType, Tensor};
use memhal::{Device, Kind, Mem, Stream};

/// Memory on its way to Python, with its shape.
pub struct Array(Mem<f32>, Vec<usize>);

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    /// The devices that tensors were imported into.
    static DEVICES: RefCell<Vec<Device>> = RefCell::default();
}

/// Why the last call on this thread gave null.
#[unsafe(no_mangle)]
pub extern "C" fn last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|error| error.as_ptr())
}

/// A 3 by 4 array of 0 to 11, which starts `offset` elements into its allocation. Host memory is
/// attached to the device.
///
/// # Safety
///
/// `device` and `kind` are C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn count(
    device: *const c_char,
    kind: *const c_char,
    offset: usize,
) -> *mut Array {
    or_null(|| {
        // SAFETY: the caller's terms.
        let (device, kind) = unsafe { (open(device)?, CStr::from_ptr(kind)) };
        let kind: Kind = kind.to_str()?.parse()?;
        let mut mem = device.alloc(offset + 12, kind)?;
        if kind == Kind::Host {
            mem.attach(&device)?;
        }
        let mut mem = mem.split_off(offset)?;
        write_late(&device, &mut mem, &std::array::from_fn::<_, 12, _>(|index| index as f32))?;
        Ok(Box::into_raw(Box::new(Array(mem, vec![3, 4]))))
    })
}

/// Turns a tensor into an array.
///
/// # Safety
///
/// `raw` is a live tensor, which becomes ours. `stream` is null, or the CUDA stream that was given to
/// its producer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn import_tensor(
    raw: NonNull<c_void>,
    is_legacy: bool,
    is_read_only: bool,
    stream: *mut c_void,
) -> *mut Array {
    // SAFETY: the caller's terms. The script leaves the elements alone until it has them back.
    or_null(|| unsafe {
        let tensor = if is_legacy { Tensor::from_raw_legacy(raw) } else { Tensor::from_raw(raw) };
        let tensor = if is_read_only { tensor.into_read_only()? } else { tensor };
        let shape = tensor.shape()?;
        let mem = Mem::from_dlpack(tensor, DataType::F32, adopt(stream)?.as_ref())?;
        DEVICES.with_borrow_mut(|devices| {
            devices.retain(|device| device != mem.device());
            devices.push(mem.device().clone());
        });
        Ok(Box::into_raw(Box::new(Array(mem, shape))))
    })
}

/// Reverses the array's elements in place, and returns it.
#[unsafe(no_mangle)]
pub extern "C" fn reverse(mut array: Box<Array>) -> *mut Array {
    or_null(|| {
        let mut values = array.0.to_vec()?;
        values.reverse();
        write_late(&array.0.device().clone(), &mut array.0, &values)?;
        Ok(Box::into_raw(array))
    })
}

/// The sum of the array's elements, or NaN if they cannot be read.
#[unsafe(no_mangle)]
pub extern "C" fn sum(Array(mem, _): &Array) -> f32 {
    mem.to_vec().map_or(f32::NAN, |values| values.iter().sum())
}

/// The array's address: the device's for device memory, and otherwise the CPU's.
#[unsafe(no_mangle)]
pub extern "C" fn address(Array(mem, _): &Array) -> *mut f32 {
    or_null(|| match mem.kind() {
        Kind::Device => Ok(mem.device_ptr()?.cast_mut().as_ptr()),
        _ => Ok(mem.host_ptr()?.as_ptr()),
    })
}

/// The address at which the kernels of `cuda:0` see the array.
#[unsafe(no_mangle)]
pub extern "C" fn address_on_gpu(Array(mem, _): &Array) -> *mut f32 {
    or_null(|| {
        let stream = Device::open("cuda:0")?.stream()?;
        Ok(stream.launch(|launch| launch.read(mem)?.ptr())?.cast_mut().as_ptr())
    })
}

/// Turns the array into a tensor of `device`, or with null into one of its own device type.
///
/// # Safety
///
/// `device` is null or a C string. `stream` is null, or the consumer's CUDA stream, which outlives the
/// tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn export_tensor(
    array: Box<Array>,
    device: *const c_char,
    is_legacy: bool,
    stream: *mut c_void,
) -> *mut c_void {
    // SAFETY: the caller's terms.
    or_null(|| unsafe {
        let (Array(mem, shape), stream) = (*array, adopt(stream)?);
        let tensor = if device.is_null() {
            mem.into_dlpack(DataType::F32, &shape, stream.as_ref())?
        } else {
            mem.into_dlpack_on(&open(device)?, DataType::F32, &shape, stream.as_ref())?
        };
        Ok(if is_legacy { tensor.into_raw_legacy()? } else { tensor.into_raw() }.as_ptr())
    })
}

/// Waits until the deleters of all imported tensors that were dropped have run.
#[unsafe(no_mangle)]
pub extern "C" fn trim() {
    DEVICES.with_borrow(|devices| devices.iter().for_each(|device| _ = device.trim()));
}

fn write_late(device: &Device, mem: &mut Mem<f32>, values: &[f32]) -> Result<()> {
    let stream = device.stream()?;
    let mut pinned = stream.alloc(values.len(), Kind::Pinned)?;
    pinned.copy_from_slice(values)?;
    stream.fill(&mut *mem, -1.0)?;
    stream.launch(|launch| launch.call(|| std::thread::sleep(Duration::from_millis(100))))?;
    Ok(stream.copy(mem, &pinned)?)
}

/// # Safety
///
/// `id` is a C string.
unsafe fn open(id: *const c_char) -> Result<Device> {
    // SAFETY: the caller's terms.
    Ok(Device::open(unsafe { CStr::from_ptr(id) }.to_str()?)?)
}

/// # Safety
///
/// `stream` is null, or a stream of `cuda:0` that outlives its use.
unsafe fn adopt(stream: *mut c_void) -> Result<Option<Stream>> {
    if stream.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's terms.
    Ok(Some(unsafe { Device::open("cuda:0")?.adopt_stream(stream, ()) }?))
}

fn or_null<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    body().unwrap_or_else(|error| {
        LAST_ERROR.set(CString::new(format!("{error:#}")).unwrap_or_default());
        ptr::null_mut()
    })
}
