//! The kernel's own source, compiled for the CPU and driven by the real plans.

use std::io::Write;
use std::process::Command;
use std::sync::LazyLock;

use hal::{Piece, Result, Rows};
use libloading::Library;

use super::plan::{self, Launch, ListEntry, ListParameter};

const DST: u64 = 1 << 44;
const SRC: u64 = 1 << 45;

static EMULATOR: LazyLock<Library> = LazyLock::new(|| {
    let library =
        std::env::current_exe().unwrap().with_extension(format!("{}.so", std::process::id()));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernel/emulate.cpp");
    let flags = ["-O1", "-shared", "-fPIC", source, "-o"];
    let status = Command::new("c++").args(flags).arg(&library).status();
    assert!(status.unwrap().success());
    // SAFETY: it has no initialisers.
    let loaded = unsafe { Library::new(&library) }.unwrap();
    std::fs::remove_file(library).unwrap();
    loaded
});

/// Without a compiler, a test fails in CI. Elsewhere it is skipped, with a note that bypasses the
/// harness's capture.
fn has_compiler() -> bool {
    let found = Command::new("c++").arg("--version").output().is_ok();
    if !found {
        assert!(
            std::env::var_os("CI").is_none(),
            "CI must test the kernel; install a C++ compiler"
        );
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        _ = writeln!(std::io::stderr(), "skipped {test}: there is no C++ compiler");
    }
    found
}

/// Memory in which only the pieces exist, and a source byte's value follows from its address.
struct Memory {
    /// In rising order on both sides.
    pieces: Vec<Piece>,
    written: Vec<Vec<Option<u8>>>,
    faults: Vec<String>,
}

fn source_byte(offset: usize) -> u8 {
    (offset.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

impl Memory {
    fn new(pieces: Vec<Piece>) -> Self {
        let written = pieces.iter().map(|piece| vec![None; piece.len]).collect();
        Self { pieces, written, faults: Vec::new() }
    }

    fn access(&mut self, address: u64, bytes: &mut [u8], write: bool) -> Option<()> {
        let range = |piece: &Piece| if write { piece.dst_range() } else { piece.src_range() };
        let offset = address.checked_sub(if write { DST } else { SRC })? as usize;
        let index = self.pieces.partition_point(|piece| range(piece).end < offset + bytes.len());
        let within = offset.checked_sub(range(self.pieces.get(index)?).start)?;
        for (at, byte) in bytes.iter_mut().enumerate() {
            if write {
                self.written[index][within + at] = Some(*byte);
            } else {
                *byte = source_byte(offset + at);
            }
        }
        offset.is_multiple_of(bytes.len()).then_some(())
    }

    fn run<P>(&mut self, name: &str, launch: Launch<'_, P>) -> Result<()> {
        type Access = unsafe extern "C" fn(&mut Memory, u64, *mut u8, u32, bool);
        unsafe extern "C" fn access(
            memory: &mut Memory,
            at: u64,
            bytes: *mut u8,
            size: u32,
            write: bool,
        ) {
            // SAFETY: the emulator passes one value of that size.
            let bytes = unsafe { std::slice::from_raw_parts_mut(bytes, size as usize) };
            if memory.access(at, bytes, write).is_none() {
                memory.faults.push(format!("{size} bytes at {at:#x} are stray or misaligned"));
            }
        }
        // SAFETY: that is the prototype in emulate.cpp, and `name` takes `P`.
        unsafe {
            let run = EMULATOR.get::<unsafe extern "C" fn(u32, u32, &P, Access, &mut Memory)>(name);
            run.unwrap()(launch.blocks, launch.threads, launch.parameter, access, self);
        }
        Ok(())
    }

    fn assert_copied(&self) {
        assert_eq!(self.faults.first(), None);
        for (piece, written) in self.pieces.iter().zip(&self.written) {
            let expected = piece.src_range().map(|offset| Some(source_byte(offset)));
            assert!(expected.eq(written.iter().copied()), "{piece:?} has wrong bytes");
        }
    }
}

fn assert_copies_pieces(pieces: Vec<Piece>) {
    let mut memory = Memory::new(pieces.clone());
    let mut segments = plan::segments(pieces.iter().copied());
    plan::pieces(DST, SRC, segments.clone(), |launch| memory.run("pieces", launch)).unwrap();
    memory.assert_copied();

    let mut memory = Memory::new(pieces.clone());
    let mut list = vec![ListEntry::default(); 1024];
    let entries = list.as_mut_ptr().expose_provenance() as u64;
    let parameter = &ListParameter { dst: DST, src: SRC, entries };
    plan::list(parameter, &mut list, &mut segments, |launch| memory.run("list", launch)).unwrap();
    memory.assert_copied();
}

#[test]
fn pieces_arrive_at_every_alignment_and_nothing_else_is_touched() {
    if !has_compiler() {
        return;
    }
    for len in [1, 2, 12, 16, 24, 127, 128, 129, 143, 160, 1001] {
        // Every pair of alignments twice over, which is more than one launch holds.
        let piece =
            |at: usize| Piece { dst: at * 2048 + at % 16, src: at * 2048 + at / 16 % 16, len };
        assert_copies_pieces((0..512).map(piece).collect());
    }
}

#[test]
fn long_pieces_arrive_from_beyond_four_gibibytes() {
    if !has_compiler() {
        return;
    }
    assert_copies_pieces(vec![
        Piece { dst: 0, src: 16, len: 1 << 16 },
        Piece { dst: (1 << 32) - 70_001, src: (5 << 32) + 15, len: 150_003 },
        Piece { dst: (1 << 39) + 7, src: (1 << 40) - 99_993, len: 40_000 },
    ]);
}

#[test]
fn rows_arrive_at_any_width_and_pitch_and_nothing_else_is_touched() {
    if !has_compiler() {
        return;
    }
    for width in [1, 3, 4, 16, 24, 100, 128, 131, 5760, plan::MAX_ROW] {
        for (start, dst_gap, src_gap) in [(0, 16, 0), (0, 0, 8), (4, 4, 12), (2, 6, 2), (3, 1, 2)] {
            let (dst_pitch, src_pitch) = (width + dst_gap, width + src_gap);
            let rows = Rows { width, height: (40_000 / width).min(300), dst_pitch, src_pitch };
            let piece =
                |row| Piece { dst: start + row * dst_pitch, src: row * src_pitch, len: width };
            let mut memory = Memory::new((0..rows.height).map(piece).collect());
            plan::rows(DST + start as u64, SRC, rows, |launch| memory.run("rows", launch)).unwrap();
            memory.assert_copied();
        }
    }
}

#[test]
fn a_grid_with_too_few_blocks_goes_round_again() {
    if !has_compiler() {
        return;
    }
    let rows = Rows { width: 16, height: 1000, dst_pitch: 32, src_pitch: 16 };
    let piece = |row| Piece { dst: row * 32, src: row * 16, len: 16 };
    let mut memory = Memory::new((0..rows.height).map(piece).collect());
    plan::rows(DST, SRC, rows, |launch| memory.run("rows", Launch { blocks: 2, ..launch }))
        .unwrap();
    memory.assert_copied();
}
