//! The batched and 2D rows, beside the CUDA driver's own calls on the same buffers.

use std::ffi::c_void;

use anyhow::{Result, ensure};
use cudarc::driver::{result, sys};
use memhal::{Device, Kind, Mem, Piece, Rows};

use super::race::{Bench, Case, Contender};
use super::{KIB, MIB, arena};

/// `cuMemcpyBatchAsync` as CUDA 13 has it. cudarc would panic on a driver that lacks it.
type BatchCall = unsafe extern "C" fn(
    *const u64,
    *const u64,
    *const usize,
    usize,
    *const BatchAttributes,
    *const usize,
    usize,
    sys::CUstream,
) -> u32;

#[repr(C)]
struct BatchAttributes {
    source_order: u32,
    hints_and_flags: [u32; 5],
}

const IN_STREAM_ORDER: BatchAttributes =
    BatchAttributes { source_order: 1, hints_and_flags: [0; 5] };

/// Pieces of one length, as the driver takes them.
pub(super) struct DriverBatch {
    dsts: Vec<u64>,
    srcs: Vec<u64>,
    sizes: Vec<usize>,
    call: Option<BatchCall>,
}

impl DriverBatch {
    pub(super) fn new(dst: u64, src: u64, pieces: &[Piece]) -> Self {
        let addresses = |piece: &Piece| (dst + piece.dst as u64, src + piece.src as u64, piece.len);
        let (dsts, srcs, sizes) = pieces.iter().map(addresses).collect();
        // SAFETY: the symbol's version fixes its signature, and cudarc keeps the driver loaded.
        let call = unsafe { sys::culib().get::<BatchCall>(b"cuMemcpyBatchAsync_v2\0") };
        Self { dsts, srcs, sizes, call: call.ok().map(|call| *call) }
    }

    /// The baselines that this driver has.
    pub(super) fn calls(&self) -> &'static [&'static str] {
        &["a loop of cuMemcpyAsync", "cuMemcpyBatchAsync"][..1 + usize::from(self.call.is_some())]
    }

    /// Copies by the baseline with this index, and waits.
    ///
    /// # Safety
    ///
    /// The pieces lie in buffers that nothing else uses.
    pub(super) unsafe fn copy(&self, baseline: usize, stream: sys::CUstream) -> Result<()> {
        let Self { dsts, srcs, sizes, call } = self;
        // SAFETY: the caller's terms, and the copies are waited for.
        unsafe {
            if let (1, Some(call)) = (baseline, call) {
                let (dsts, srcs, count) = (dsts.as_ptr(), srcs.as_ptr(), sizes.len());
                let code = call(dsts, srcs, sizes.as_ptr(), count, &IN_STREAM_ORDER, &0, 1, stream);
                ensure!(code == 0, "cuMemcpyBatchAsync returned {code}");
            } else {
                for ((&dst, &src), &size) in dsts.iter().zip(srcs).zip(sizes) {
                    sys::cuMemcpyAsync(dst, src, size, stream).result()?;
                }
            }
            Ok(result::stream::synchronize(stream)?)
        }
    }
}

/// `count` pieces that are scattered, in random order, over twice their size on both sides.
pub(super) fn scattered(count: usize, len: usize) -> Vec<Piece> {
    let starts = || {
        let mut starts: Vec<_> = (0..count).map(|slot| 2 * slot * len).collect();
        fastrand::shuffle(&mut starts);
        starts
    };
    starts().into_iter().zip(starts()).map(|(dst, src)| Piece { dst, src, len }).collect()
}

/// A row's name, the kinds of its destination and source, and the length of each piece or row.
type Shapes = [(&'static str, Kind, Kind, &'static [usize])];

const BATCHES: &Shapes = &[
    ("batch-upload", Kind::Device, Kind::Pinned, &[4 * KIB, 100, 64 * KIB, MIB]),
    ("batch-upload", Kind::Device, Kind::Host, &[4 * KIB, MIB]),
    ("batch-download", Kind::Pinned, Kind::Device, &[4 * KIB, 100, 64 * KIB, MIB]),
    ("batch-device", Kind::Device, Kind::Device, &[4 * KIB, 100, 64 * KIB, 16 * MIB]),
];
const RECTANGLES: &Shapes = &[
    ("rows-upload", Kind::Device, Kind::Host, &[5760, 64]),
    ("rows-upload", Kind::Device, Kind::Pinned, &[5760, 64]),
    ("rows-download", Kind::Host, Kind::Device, &[5760]),
    ("rows-download", Kind::Pinned, Kind::Device, &[5760, 64]),
    ("rows-device", Kind::Device, Kind::Device, &[16, 15, 256, 5760, MIB]),
];

pub(super) fn rows(bench: &mut Bench, device: &Device, stream: sys::CUstream) -> Result<()> {
    for &(name, dst, src, lengths) in BATCHES {
        for &len in lengths {
            let count = (64 * MIB / len).min(4096);
            if bench.wants(name, device, count * len) {
                batch(
                    bench,
                    stream,
                    Ends::new(name, device, dst, src, 2 * count * len)?,
                    count,
                    len,
                )?;
            }
        }
    }
    for &(name, dst, src, widths) in RECTANGLES {
        for &width in widths {
            if bench.wants(name, device, 64 * MIB) {
                rectangle(bench, stream, Ends::new(name, device, dst, src, 128 * MIB)?, width)?;
            }
        }
    }
    Ok(())
}

/// A zeroed destination and a random source.
pub(super) struct Ends<'a> {
    name: &'static str,
    device: &'a Device,
    pub(super) dst: Mem<u8>,
    pub(super) src: Mem<u8>,
    data: Vec<u8>,
}

impl<'a> Ends<'a> {
    pub(super) fn new(
        name: &'static str,
        device: &'a Device,
        dst: Kind,
        src: Kind,
        size: usize,
    ) -> Result<Self> {
        let (dst, mut src, data) =
            (device.alloc(size, dst)?, device.alloc(size, src)?, arena::random(size));
        src.copy_from(&data)?;
        Ok(Self { name, device, dst, src, data })
    }

    /// The addresses of the destination and the source, as the driver takes them.
    pub(super) fn addresses(&self) -> Result<(u64, u64)> {
        let address = |mem: &Mem<u8>| match mem.kind() {
            Kind::Device => mem.device_ptr().map(|ptr| ptr.address()),
            _ => mem.host_ptr().map(|ptr| ptr.as_ptr().expose_provenance() as u64),
        };
        Ok((address(&self.dst)?, address(&self.src)?))
    }

    fn describe(&self, runs: &str) -> String {
        format!("{runs}, {} to {}", self.src.kind(), self.dst.kind())
    }

    /// Checks a destination that has had only these pieces since it was zeroed.
    pub(super) fn check(&self, pieces: impl Iterator<Item = Piece>) -> Result<()> {
        let mut expected = vec![0; self.data.len()];
        pieces.for_each(|piece| {
            expected[piece.dst_range()].copy_from_slice(&self.data[piece.src_range()])
        });
        arena::check(self.name, &self.dst.to_vec()?, &expected)
    }
}

/// Pieces that are scattered, in random order, on both sides.
fn batch(
    bench: &mut Bench,
    stream: sys::CUstream,
    mut ends: Ends<'_>,
    count: usize,
    len: usize,
) -> Result<()> {
    let pieces = scattered(count, len);
    let (dst, src) = ends.addresses()?;
    let driver = DriverBatch::new(dst, src, &pieces);
    let shape = ends.describe(&format!("{count} pieces of {len} B"));
    let case = Case::new(ends.name, ends.device, count * len, driver.calls());
    bench.race(Case { shape: Some(&shape), ..case }, |contender| match contender {
        // SAFETY: the pieces lie in the two buffers, which are idle.
        Contender::Baseline(index) => unsafe { driver.copy(index, stream) },
        _ => Ok(ends.dst.copy_pieces_from(&ends.src, &pieces)?),
    })?;
    ends.dst.fill(0)?;
    ends.dst.copy_pieces_from(&ends.src, &pieces)?;
    ends.check(pieces.into_iter())
}

/// 64 MiB of rows, from a pitch of twice their width to a packed destination.
fn rectangle(
    bench: &mut Bench,
    stream: sys::CUstream,
    mut ends: Ends<'_>,
    width: usize,
) -> Result<()> {
    let rows = Rows { width, height: 64 * MIB / width, dst_pitch: width, src_pitch: 2 * width };
    let (dst, src) = ends.addresses()?;
    let memory_type = |mem: &Mem<u8>| match mem.kind() {
        Kind::Device => sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        _ => sys::CUmemorytype::CU_MEMORYTYPE_HOST,
    };
    let copy = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: memory_type(&ends.src),
        srcHost: src as *const c_void,
        srcDevice: src,
        srcArray: std::ptr::null_mut(),
        srcPitch: rows.src_pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: memory_type(&ends.dst),
        dstHost: dst as *mut c_void,
        dstDevice: dst,
        dstArray: std::ptr::null_mut(),
        dstPitch: rows.dst_pitch,
        WidthInBytes: width,
        Height: rows.height,
    };
    let shape = ends.describe(&format!("rows of {width} B"));
    let case = Case::new(ends.name, ends.device, width * rows.height, &["cuMemcpy2DAsync"]);
    bench.race(Case { shape: Some(&shape), ..case }, |contender| {
        if contender == Contender::Memhal {
            return Ok(ends.dst.copy_rows_from(&ends.src, rows)?);
        }
        // SAFETY: the rows lie in the two buffers, which are idle, and the copy is waited for.
        unsafe {
            sys::cuMemcpy2DAsync_v2(&copy, stream).result()?;
            Ok(result::stream::synchronize(stream)?)
        }
    })?;
    ends.dst.fill(0)?;
    ends.dst.copy_rows_from(&ends.src, rows)?;
    ends.check((0..rows.height).map(|row| Piece {
        dst: row * width,
        src: row * rows.src_pitch,
        len: width,
    }))
}
