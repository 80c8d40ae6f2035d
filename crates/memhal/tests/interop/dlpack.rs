//! DLPack on the host, against tensors laid out here by hand.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};

use memhal::dlpack::{DataType, Tensor};
use memhal::{Access, Device, ErrorKind, Kind, Mem, Stream};

/// `DLManagedTensorVersioned`, followed by what it points to.
#[repr(C)]
struct Raw {
    version: [u32; 2],
    manager: usize,
    deleter: Option<unsafe extern "C" fn(*mut Raw)>,
    flags: u64,
    data: *mut u32,
    device: [i32; 2],
    ndim: i32,
    data_type: [u8; 4],
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// A producer's 2 by 3 tensor of `uint32`, which starts at the third of 0 to 7.
struct Foreign {
    raw: Raw,
    deletions: &'static AtomicUsize,
}

impl Foreign {
    fn new() -> Self {
        unsafe extern "C" fn delete(raw: *mut Raw) {
            // SAFETY: the manager is the address of a leaked counter.
            unsafe { &*((*raw).manager as *const AtomicUsize) }.fetch_add(1, Ordering::SeqCst);
        }
        let deletions = &*Box::leak(Box::default());
        let raw = Raw {
            version: [1, 3],
            manager: std::ptr::from_ref::<AtomicUsize>(deletions) as usize,
            deleter: Some(delete),
            flags: 0,
            data: Vec::from_iter(0..8).leak().as_mut_ptr(),
            device: [1, 0],
            ndim: 2,
            data_type: [1, 32, 1, 0],
            shape: [2, 3].as_ptr(),
            strides: [3, 1].as_ptr(),
            byte_offset: 8,
        };
        Self { raw, deletions }
    }

    fn import(&mut self, producer: Option<&Stream>) -> Result<Mem<u32>, memhal::Refused<Tensor>> {
        let raw = Box::leak(Box::new(Raw { ..self.raw }));
        // SAFETY: the tensor is leaked, and only the `Mem` and the producer use its elements.
        unsafe {
            Mem::from_dlpack(Tensor::from_raw(NonNull::from(raw).cast()), DataType::U32, producer)
        }
    }

    fn deletions(&self) -> usize {
        host().trim().unwrap();
        self.deletions.load(Ordering::SeqCst)
    }
}

fn host() -> Device {
    Device::open("host").unwrap()
}

/// Holds `stream` until the sender is dropped.
fn stall(stream: &Stream) -> Sender<()> {
    let (release, released) = mpsc::channel();
    stream.launch(|launch| launch.call(move || _ = released.recv())).unwrap();
    release
}

fn peek(raw: NonNull<c_void>) -> Raw {
    // SAFETY: it is a live tensor.
    unsafe { raw.cast().read() }
}

#[test]
fn an_offset_survives_import_and_export_and_the_deleter_runs_once() {
    let (_host, mut foreign) = (host(), Foreign::new());
    let mem = foreign.import(None).unwrap();
    assert_eq!(mem.read().unwrap(), [2, 3, 4, 5, 6, 7]);
    let raw = mem.into_dlpack(DataType::U32, &[3, 1, 2], None).unwrap().into_raw();
    let exported = peek(raw);
    let start = exported.data.wrapping_byte_add(exported.byte_offset as usize);
    assert_eq!(start, foreign.raw.data.wrapping_add(2));
    assert_eq!(
        (exported.version[0], exported.device, exported.data_type),
        (1, [1, 0], [1, 32, 1, 0])
    );
    // SAFETY: it has three axes.
    let axes =
        [exported.shape, exported.strides].map(|axes| unsafe { axes.cast::<[i64; 3]>().read() });
    assert_eq!((exported.ndim, axes), (3, [[3, 1, 2], [2, 2, 1]]));
    assert_eq!(foreign.deletions(), 0);
    // SAFETY: the tensor is ours to delete.
    unsafe { exported.deleter.unwrap()(raw.cast().as_ptr()) };
    assert_eq!(foreign.deletions(), 1);
}

#[test]
fn the_legacy_form_carries_the_same_memory_and_deleter() {
    let (_host, mut foreign) = (host(), Foreign::new());
    let tensor = foreign.import(None).unwrap().into_dlpack(DataType::U32, &[6], None).unwrap();
    // SAFETY: it is live, and nothing else has it.
    let tensor = unsafe { Tensor::from_raw_legacy(tensor.into_raw_legacy().unwrap()) };
    assert_eq!((tensor.shape().unwrap(), foreign.deletions()), (vec![6], 0));
    drop(tensor);
    assert_eq!(foreign.deletions(), 1);
}

#[test]
fn what_a_mem_cannot_represent_is_refused_with_the_reason_and_given_back() {
    type Damage = fn(&mut Raw);
    let cases: [(Damage, &str); 12] = [
        (|raw| raw.strides = [1, 2].as_ptr(), "contiguous"),
        (|raw| raw.strides = [4, 1].as_ptr(), "contiguous"),
        (|raw| raw.strides = [0, 1].as_ptr(), "contiguous"),
        (|raw| raw.shape = [2, -3].as_ptr(), "negative"),
        (|raw| raw.ndim = -1, "negative"),
        (|raw| raw.shape = [i64::MAX, 4].as_ptr(), "overflows"),
        (|raw| raw.byte_offset = u64::MAX, "overflows"),
        (|raw| raw.byte_offset = 2, "multiple of 4"),
        (|raw| raw.data = std::ptr::null_mut(), "no data"),
        (|raw| raw.data_type = [2, 32, 1, 0], "float32, not uint32"),
        (|raw| raw.device = [7, 0], "device type is 7"),
        (|raw| raw.version = [2, 0], "DLPack 2.0"),
    ];
    for (damage, reason) in cases {
        let mut foreign = Foreign::new();
        damage(&mut foreign.raw);
        let refused = foreign.import(None).unwrap_err();
        assert!(refused.to_string().contains(reason), "{refused} lacks {reason:?}");
        let tensor = refused.into_inner();
        assert_eq!(foreign.deletions(), 0);
        drop(tensor);
        assert_eq!(foreign.deletions(), 1);
    }
}

#[test]
fn strides_that_never_apply_are_ignored() {
    let mut foreign = Foreign::new();
    foreign.raw.strides = std::ptr::null();
    assert_eq!(foreign.import(None).unwrap().len(), 6);
    (foreign.raw.shape, foreign.raw.strides) = ([1, 3].as_ptr(), [99, 1].as_ptr());
    assert_eq!(foreign.import(None).unwrap().len(), 3);
    foreign.raw.ndim = 0;
    assert_eq!(foreign.import(None).unwrap().to_vec().unwrap(), [2]);
    (foreign.raw.ndim, foreign.raw.shape) = (2, [4, 0].as_ptr());
    foreign.raw.data = std::ptr::null_mut();
    let empty = foreign.import(None).unwrap().into_dlpack(DataType::U32, &[0, 9], None).unwrap();
    assert_eq!(empty.shape().unwrap(), [0, 9]);
}

#[test]
fn a_read_only_tensor_stays_read_only() {
    let mut foreign = Foreign::new();
    foreign.raw.flags = 1;
    let mut mem = foreign.import(None).unwrap();
    assert_eq!(mem.fill(0).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(mem.to_vec().unwrap()[0], 2);
    let tensor = mem.into_dlpack(DataType::U32, &[6], None).unwrap();
    assert_eq!(peek(tensor.into_raw_legacy().unwrap_err().into_inner().into_raw()).flags, 1);
}

#[test]
fn any_tensor_can_be_imported_read_only() {
    let (_host, mut foreign) = (host(), Foreign::new());
    let mut export =
        || foreign.import(None).unwrap().into_dlpack(DataType::U32, &[6], None).unwrap();
    let versioned = export();
    // SAFETY: it is live, and nothing else has it.
    let legacy = unsafe { Tensor::from_raw_legacy(export().into_raw_legacy().unwrap()) };
    for (deleted, tensor) in [versioned, legacy].into_iter().enumerate() {
        let tensor = tensor.into_read_only().unwrap();
        // SAFETY: nothing writes the elements.
        let mut mem = unsafe { Mem::<u32>::from_dlpack(tensor, DataType::U32, None) }.unwrap();
        assert_eq!(mem.fill(0).unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(mem.write().unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(mem.read().unwrap(), [2, 3, 4, 5, 6, 7]);
        assert_eq!(foreign.deletions(), deleted);
        drop(mem);
        assert_eq!(foreign.deletions(), deleted + 1);
    }
}

#[test]
fn a_tensor_of_an_unknown_version_cannot_be_marked_read_only() {
    let mut foreign = Foreign::new();
    foreign.raw.version = [2, 0];
    let tensor = foreign.import(None).unwrap_err().into_inner();
    let refused = tensor.into_read_only().unwrap_err();
    assert!(refused.to_string().contains("DLPack 2.0"), "{refused}");
    assert_eq!(foreign.deletions(), 0);
}

#[test]
fn every_kind_of_the_host_is_a_cpu_tensor() {
    let host = host();
    for &kind in Kind::ALL.iter().filter(|&&kind| host.info().supports(kind)) {
        let mut mem = host.alloc::<u32>(4, kind).unwrap();
        mem.copy_from_slice(&[1, 2, 3, 4]).unwrap();
        let part = mem.split_off(2).unwrap();
        let raw = part.into_dlpack_on(&host, DataType::U32, &[2], None).unwrap().into_raw();
        // SAFETY: the tensor is live and ours, and its work has ended.
        let (first, _tensor) = unsafe { (peek(raw).data.read(), Tensor::from_raw(raw)) };
        assert_eq!((peek(raw).device, first), ([1, 0], 3), "{kind}");
    }
}

#[test]
fn an_export_that_does_not_fit_gives_the_memory_back() {
    let mut mem = host().upload(&[1u32, 2]).unwrap();
    for (data_type, shape) in [
        (DataType::U32, &[3][..]),
        (DataType::U16, &[2]),
        (DataType::new(17, 4, 1), &[2]),
        (DataType::U32, &[usize::MAX, 2]),
    ] {
        mem = mem.into_dlpack(data_type, shape, None).unwrap_err().into_inner();
    }
    assert_eq!(mem.to_vec().unwrap(), [1, 2]);
    let device = mem.into_dlpack(DataType::U32, &[2], None).unwrap().device().unwrap();
    assert_eq!((device.device_type, device.device_id), (1, 0));
}

#[test]
fn imported_memory_waits_for_its_producer() {
    let stream = host().stream().unwrap();
    let release = stall(&stream);
    let mem = Foreign::new().import(Some(&stream)).unwrap();
    assert!(!mem.is_ready(Access::Read).unwrap());
    drop(release);
    assert_eq!(mem.read().unwrap()[0], 2);
}

#[test]
fn the_consumer_waits_for_work_on_exported_memory() {
    let (writer, consumer) = (host().stream().unwrap(), host().stream().unwrap());
    let mut mem = host().alloc::<u32>(4, Kind::Host).unwrap();
    let release = stall(&writer);
    writer.fill(&mut mem, 7).unwrap();
    let raw = mem.into_dlpack(DataType::U32, &[4], Some(&consumer)).unwrap().into_raw();
    let ready = consumer.record().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(20));
    assert!(!ready.is_complete().unwrap());
    drop(release);
    ready.synchronize().unwrap();
    // SAFETY: the tensor is live and ours, and its work has ended.
    let (first, _tensor) = unsafe { (peek(raw).data.read(), Tensor::from_raw(raw)) };
    assert_eq!(first, 7);
}

#[test]
fn exported_memory_outlives_what_its_consumer_queued_before_deleting_it() {
    let (consumer, mut foreign) = (host().stream().unwrap(), Foreign::new());
    let mem = foreign.import(None).unwrap();
    let tensor = mem.into_dlpack(DataType::U32, &[6], Some(&consumer)).unwrap();
    let release = stall(&consumer);
    drop(tensor);
    std::thread::sleep(std::time::Duration::from_millis(50));
    assert_eq!(foreign.deletions.load(Ordering::SeqCst), 0);
    drop(release);
    assert_eq!(foreign.deletions(), 1);
}
