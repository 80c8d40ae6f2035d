//! An application's own `cl_mem`, of every sort that a Mali has.

use std::ptr::null_mut;

use memhal::{Device, ErrorKind, Kind, Mem, Native, Piece, Rows};
use opencl_sys::*;
use opencl3::memory::{Buffer, ClMem};

use crate::kernel::{Invert, inverted};
use crate::layer::Raw;
use crate::rig::{PROFILES, Rig, cl_device, page_size, pages, random};

fn open() -> (Raw, Device) {
    let raw = Raw::new();
    let device = unsafe { memhal::opencl::from_context(raw.context.get(), cl_device()) }.unwrap();
    (raw, device)
}

fn adopt(device: &Device, buffer: Buffer<u8>) -> memhal::Result<Mem<u8>> {
    let (handle, len) = (Native::Handle(buffer.get().expose_provenance()), buffer.size().unwrap());
    Ok(unsafe { device.adopt(handle, len, Kind::Device, buffer) }?)
}

/// Copies in every shape, to and from slices and memory of every kind, and fills.
fn exercise(mem: &mut Mem<u8>) {
    let (device, len) = (mem.device().clone(), mem.len());
    let (stream, mut expected) = (device.stream().unwrap(), random(len));
    mem.copy_from_slice(&expected).unwrap();
    assert!(mem.to_vec().unwrap() == expected);

    let rows = Rows { width: 3, height: 9, dst_pitch: 11, src_pitch: 5 };
    let pieces = [Piece { dst: 200, src: 7, len: 50 }, Piece { dst: 101, src: 0, len: 2 }];
    for kind in [Kind::Host, Kind::Pinned, Kind::Mapped, Kind::Device] {
        let (bytes, mut other) = (random(256), device.alloc::<u8>(256, kind).unwrap());
        other.copy_from_slice(&bytes).unwrap();
        stream.copy_rows(&mut *mem, &other, rows).unwrap();
        stream.copy_pieces(&mut *mem, &other, &pieces).unwrap();
        let each_row = (0..9).map(|row| Piece { dst: row * 11, src: row * 5, len: 3 });
        for piece in each_row.chain(pieces) {
            expected[piece.dst_range()].copy_from_slice(&bytes[piece.src_range()]);
        }
        stream.copy(&mut other, mem.view(..256).unwrap()).unwrap();
        assert_eq!(other.to_vec().unwrap(), expected[..256], "{kind}");
    }

    mem.view_mut(3..40).unwrap().fill(7).unwrap();
    stream.fill(mem.view_mut(12..36).unwrap().cast().unwrap(), [1_u8, 2, 3]).unwrap();
    expected[3..40].fill(7);
    expected[12..36].copy_from_slice(&[1, 2, 3].repeat(8));
    assert!(mem.to_vec().unwrap() == expected);
}

#[test]
fn an_applications_import_is_copied_filled_and_launched_but_never_split() {
    for profile in PROFILES {
        Rig::mali(profile).run(|| {
            // Longer than the staging buffer.
            let ((raw, device), count) = (open(), (5 << 20) / page_size());
            let start = pages(count).as_ptr();
            let mut mem = adopt(&device, raw.import(start, count * page_size()).unwrap()).unwrap();
            exercise(&mut mem);
            assert_eq!(mem.split_off(page_size()).unwrap_err().kind(), ErrorKind::Unsupported);

            let (stream, bytes) = (device.stream().unwrap(), random(100));
            let src = device.upload(&bytes).unwrap();
            Invert::new(&device).launch(&stream, &mut mem, &src).unwrap();
            stream.synchronize().unwrap();
            assert_eq!(unsafe { std::slice::from_raw_parts(start, 100) }, inverted(&bytes));
        });
    }
}

#[test]
fn a_buffer_that_is_closed_to_the_host_or_to_kernels_reads_is_still_copied() {
    Rig::mali("1.0.0").run(|| {
        let (raw, device) = open();
        for flags in [
            CL_MEM_HOST_NO_ACCESS,
            CL_MEM_HOST_READ_ONLY,
            CL_MEM_HOST_WRITE_ONLY,
            CL_MEM_WRITE_ONLY,
        ] {
            exercise(&mut adopt(&device, raw.buffer(flags, null_mut())).unwrap());
        }
    });
}

#[test]
fn an_import_that_nothing_can_read_is_refused() {
    Rig::mali("1.0.0").run(|| {
        let ((raw, device), page) = (open(), pages(1).as_ptr().cast());
        let import = raw.import_as(CL_MEM_WRITE_ONLY, &[0], page, page_size()).unwrap();
        let error = adopt(&device, import).unwrap_err();
        assert!(error.to_string().contains("CL_MEM_WRITE_ONLY"), "{error}");
    });
}

#[test]
fn a_read_only_buffer_is_read_and_refuses_every_write() {
    Rig::mali("1.0.0").run(|| {
        let ((raw, device), mut bytes) = (open(), random(256));
        let buffer = raw.buffer(CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR, bytes.as_mut_ptr());
        let (mut mem, mut result) =
            (adopt(&device, buffer).unwrap(), device.upload(&bytes).unwrap());
        let (stream, invert) = (device.stream().unwrap(), Invert::new(&device));
        for write in
            [invert.launch(&stream, &mut mem, &result), mem.fill(1), mem.copy_from(&result)]
        {
            let error = write.unwrap_err();
            assert!(error.to_string().contains("read-only"), "{error}");
        }
        invert.launch(&stream, &mut result, &mem).unwrap();
        assert_eq!(
            (mem.to_vec().unwrap(), result.to_vec().unwrap()),
            (bytes.clone(), inverted(&bytes))
        );
    });
}

#[test]
fn a_buffer_that_is_known_to_be_no_import_can_be_split() {
    for (profile, flags) in [("1.0.0", 0), ("1.1.0", CL_MEM_ALLOC_HOST_PTR)] {
        Rig::mali(profile).run(|| {
            let (raw, device) = open();
            let mut mem = adopt(&device, raw.buffer(flags, null_mut())).unwrap();
            assert_eq!(mem.split_off(128).unwrap().len(), 128);
        });
    }
}
