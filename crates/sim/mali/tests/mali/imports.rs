//! Host memory, imported through memhal.

use bytemuck::Pod;
use memhal::host::{Placement, Protection};
use memhal::{Access, Attached, Device, ErrorKind, Kind, Mem, Piece, Rows, Stream};

use crate::kernel::{Gate, Invert, inverted};
use crate::rig::{PROFILES, Rig, cl_device, count, page_size, random, warnings};

fn open() -> (Device, Stream) {
    let device = Device::open("opencl").unwrap();
    (device.clone(), device.stream().unwrap())
}

fn holding(device: &Device, kind: Kind, bytes: &[u8]) -> Mem<u8> {
    let mut mem = device.alloc(bytes.len(), kind).unwrap();
    mem.copy_from_slice(bytes).unwrap();
    mem
}

fn import(device: &Device, bytes: &[u8]) -> Mem<u8> {
    let mut mem = holding(device, Kind::Host, bytes);
    mem.attach(device).unwrap();
    mem
}

#[test]
fn a_kernel_writes_through_an_import_and_the_cpu_sees_it_with_no_copy() {
    for profile in PROFILES {
        Rig::mali(profile).run(|| {
            let ((device, stream), bytes) = (open(), random(5000));
            let (src, mut dst) = (import(&device, &bytes), import(&device, &[0; 5000]));
            let address = dst.host_ptr().unwrap();
            let before = count(sim_mali::TRANSFERS);

            let gate = Gate::close(&stream);
            Invert::new(&device).launch(&stream, &mut dst, &src).unwrap();
            assert!(!dst.is_ready(Access::Read).unwrap());
            drop(gate);

            assert_eq!(dst.read().unwrap(), inverted(&bytes));
            assert_eq!(dst.read().unwrap().as_ptr(), address.as_ptr());
            assert_eq!((count(sim_mali::TRANSFERS), count(sim_mali::IMPORTS_MADE)), (before, 2));
        });
    }
}

#[test]
fn host_memory_of_any_size_imports() {
    Rig::mali("2019").run(|| {
        let (device, _) = open();
        let sizes = [1, 63, 256, 256, page_size(), page_size() + 1, 3 << 20];
        let _imports = sizes.map(|size| import(&device, &vec![1; size]));
        assert_eq!(count(sim_mali::IMPORTS_ALIVE), sizes.len() as u64);
    });
}

#[test]
fn an_import_is_copied_to_and_from_every_kind_in_every_shape() {
    const LEN: usize = 3001;
    const ROWS: Rows = Rows { width: 33, height: 9, dst_pitch: 100, src_pitch: 37 };
    const PIECES: [Piece; 2] =
        [Piece { dst: 2000, src: 7, len: 500 }, Piece { dst: 1001, src: 2999, len: 2 }];

    fn exercise(stream: Option<&Stream>, dst: &mut Mem<u8>, src: &mut Mem<u8>) {
        let (mut expected, bytes) = (random(LEN), random(LEN));
        dst.copy_from_slice(&expected).unwrap();
        src.copy_from_slice(&bytes).unwrap();
        let (mut tail, head) = (dst.view_mut(2900..).unwrap(), src.view(3..104).unwrap());
        if let Some(stream) = stream {
            stream.copy(tail, head).unwrap();
            stream.copy_rows(&mut *dst, &*src, ROWS).unwrap();
            stream.copy_pieces(&mut *dst, &*src, &PIECES).unwrap();
            stream.copy_pieces_within(&mut *dst, &[Piece { dst: 2600, src: 1, len: 99 }]).unwrap();
        } else {
            tail.copy_from(head).unwrap();
            dst.copy_rows_from(&*src, ROWS).unwrap();
            dst.copy_pieces_from(&*src, &PIECES).unwrap();
            dst.copy_pieces_within(&[Piece { dst: 2600, src: 1, len: 99 }]).unwrap();
        }
        // It must wait for the copies, or the simulator stops the test.
        src.fill(0).unwrap();

        let rows = (0..9).map(|row| Piece { dst: row * 100, src: row * 37, len: 33 });
        for piece in rows.chain(PIECES).chain([Piece { dst: 2900, src: 3, len: 101 }]) {
            expected[piece.dst_range()].copy_from_slice(&bytes[piece.src_range()]);
        }
        expected.copy_within(1..100, 2600);
        assert!(dst.to_vec().unwrap() == expected, "{src:?} to {dst:?} on {stream:?}");
    }

    for profile in PROFILES {
        Rig::mali(profile).run(|| {
            let (device, stream) = open();
            let kinds = [Kind::Device, Kind::Pinned, Kind::Mapped, Kind::Host];
            let others = kinds.map(|kind| device.alloc(LEN, kind).unwrap());
            let mut imported = import(&device, &[0; LEN]);
            for mut other in others.into_iter().chain([import(&device, &[0; LEN])]) {
                for stream in [None, Some(&stream)] {
                    exercise(stream, &mut imported, &mut other);
                    exercise(stream, &mut other, &mut imported);
                }
            }
        });
    }
}

#[test]
fn an_import_is_filled_with_elements_of_any_size() {
    fn fill<T: Pod>(device: &Device, stream: &Stream) {
        let (size, element) = (size_of::<T>(), random(size_of::<T>()));
        let mut expected = random(50 * size);
        let mut mem = import(device, &expected).cast::<T>().unwrap();
        let value = bytemuck::pod_read_unaligned(&element);
        stream.fill(mem.view_mut(1..20).unwrap(), value).unwrap();
        mem.view_mut(30..49).unwrap().fill(value).unwrap();
        for start in [size, 30 * size] {
            expected[start..][..19 * size].copy_from_slice(&element.repeat(19));
        }
        assert_eq!(bytemuck::cast_slice::<T, u8>(mem.read().unwrap()), expected);
    }

    for profile in PROFILES {
        Rig::mali(profile).run(|| {
            let (device, stream) = open();
            fill::<u8>(&device, &stream);
            fill::<[u8; 3]>(&device, &stream);
            fill::<u64>(&device, &stream);
            fill::<[u32; 8]>(&device, &stream);
            fill::<[u8; 96]>(&device, &stream);
        });
    }
}

#[test]
fn an_import_is_one_unit_until_it_is_detached() {
    Rig::mali("1.1.0").run(|| {
        let ((device, _), bytes) = (open(), random(2 * page_size()));
        let mut mem = import(&device, &bytes);
        assert!(mem.split_off(page_size()).is_err());
        mem.detach(&device).unwrap();
        assert_eq!(count(sim_mali::IMPORTS_ALIVE), 0);
        assert_eq!(mem.split_off(page_size()).unwrap().read().unwrap(), &bytes[page_size()..]);
    });
}

#[test]
fn a_dropped_import_keeps_its_memory_until_the_device_is_done_with_it() {
    Rig::faulty("slow-release").run(|| {
        let ((device, stream), bytes) = (open(), random(1 << 20));
        let (src, mut dst) = (import(&device, &bytes), holding(&device, Kind::Device, &bytes));
        let gate = Gate::close(&stream);
        Invert::new(&device).launch(&stream, &mut dst, &src).unwrap();
        drop(src);
        assert_eq!(count(sim_mali::IMPORTS_ALIVE), 1);
        drop(gate);
        assert!(dst.to_vec().unwrap() == inverted(&bytes));
        Device::open("host").unwrap().trim().unwrap();
        assert_eq!(count(sim_mali::IMPORTS_ALIVE), 0);
    });
}

/// `mem` is refused for `reason` and is none the worse, and its copy reaches a kernel.
fn is_refused_and_copied(mut mem: Mem<u8>, kind: ErrorKind, reason: &str) {
    let ((device, stream), bytes) = (open(), mem.to_vec().unwrap());
    let error = mem.attach(&device).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(reason), "{error}");
    assert!(error.to_string().contains("Kind::Mapped"), "{error}");
    assert!(!mem.is_attached(&device));
    assert_eq!(mem.read().unwrap(), bytes);

    let (invert, mut result) = (Invert::new(&device), holding(&device, Kind::Device, &bytes));
    let unreachable = invert.launch(&stream, &mut result, &mem).unwrap_err();
    assert!(unreachable.to_string().contains("until it is attached"), "{unreachable}");

    let Attached::Copied(why) = mem.attach_or_copy(&device).unwrap() else { panic!("not copied") };
    assert_eq!(why.to_string(), error.to_string());
    invert.launch(&stream, &mut result, &mem).unwrap();
    assert_eq!(result.to_vec().unwrap(), inverted(&bytes));
    assert_eq!(count(sim_mali::IMPORTS_MADE), 0);
}

#[test]
fn a_null_handle_never_escapes_and_no_refusal_passes_for_a_lack_of_memory() {
    for (fault, kind, reason) in [
        ("null-import", ErrorKind::Driver, "a null handle and no error"),
        ("refused-import", ErrorKind::Driver, "CL_OUT_OF_HOST_MEMORY"),
        ("no-function", ErrorKind::Unsupported, "has no clImportMemoryARM"),
    ] {
        Rig::faulty(fault).run(|| {
            is_refused_and_copied(holding(&open().0, Kind::Host, &random(256)), kind, reason);
        });
    }
}

#[test]
fn a_small_misaligned_heap_array_is_refused_with_the_alignment_and_given_back() {
    Rig::mali("2019").run(|| {
        let mut arrays: Vec<_> = (0..16).map(|_| random(256)).collect();
        arrays.retain(|array| array.as_ptr().addr() % 64 != 0);
        let array = arrays.pop().unwrap();
        let address = array.as_ptr();

        let mut mem = Mem::try_from(array).unwrap();
        let error = mem.attach(&open().0).unwrap_err();
        assert!(error.to_string().contains(&format!("{address:p}")), "{error}");
        assert_eq!(error.call(), None, "the driver was asked");
        let array = Vec::try_from(mem).unwrap();
        assert_eq!(array.as_ptr(), address);

        let mem = Mem::try_from(array).unwrap();
        is_refused_and_copied(mem, ErrorKind::InvalidArgument, "multiples of 64");
    });
}

#[test]
fn read_only_pages_are_uploaded_but_never_imported_or_written() {
    Rig::mali("1.1.0").run(|| {
        let ((device, stream), bytes) = (open(), random(page_size()));
        let mut on_device = device.alloc(bytes.len(), Kind::Device).unwrap();
        let mut pages = Placement::anywhere().alloc(bytes.len()).unwrap();
        pages.copy_from(&bytes).unwrap();
        pages.protect(Protection::READ).unwrap();
        for refused in [pages.attach(&device), stream.copy(&mut pages, &on_device)] {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
        stream.copy(&mut on_device, &pages).unwrap();
        assert_eq!((on_device.to_vec().unwrap(), count(sim_mali::IMPORTS_MADE)), (bytes, 0));
    });
}

#[test]
fn import_or_copy_imports_when_it_can() {
    Rig::mali("1.0.0").run(|| {
        let (device, _) = open();
        let mut mem = holding(&device, Kind::Host, &random(256));
        assert!(matches!(mem.attach_or_copy(&device).unwrap(), Attached::InPlace));
        assert_eq!(count(sim_mali::IMPORTS_MADE), 1);
    });
}

#[test]
fn a_driver_that_lists_only_the_bare_extension_imports() {
    Rig::mali("bare").run(|| {
        let extensions = opencl3::device::Device::new(cl_device()).extensions().unwrap();
        assert!(extensions.ends_with("cl_arm_import_memory"), "{extensions}");
        let ((device, stream), bytes) = (open(), random(5000));
        let (src, mut dst) = (import(&device, &bytes), import(&device, &[0; 5000]));
        Invert::new(&device).launch(&stream, &mut dst, &src).unwrap();
        assert_eq!(dst.read().unwrap(), inverted(&bytes));
    });
}

#[test]
fn releasing_imported_host_memory_warns_once_and_points_to_dma_bufs() {
    Rig::mali("1.0.0").run(|| {
        let (device, _) = open();
        let mut frame = holding(&device, Kind::Host, &[0; 64]);
        let lend_twice = |frame: &mut Mem<u8>| {
            for _ in 0..2 {
                frame.release_external().unwrap();
                frame.acquire_external().unwrap();
            }
        };
        assert_eq!(warnings(|| lend_twice(&mut frame)), [""; 0]);
        frame.attach(&device).unwrap();
        let said = warnings(|| lend_twice(&mut frame));
        assert!(said.len() == 1 && said[0].contains("share a dma-buf"), "{said:?}");
    });
}
