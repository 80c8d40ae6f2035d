//! Real dma-bufs, from the system heap and from udmabuf.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::sync::Once;

use hal::Buffer;
use hal_pages::DmaBuf;
use memhal::host::{adopt_dma_buf, dma_heap, udmabuf};
use memhal::{Access, ErrorKind, Kind, Mem};
use memmap2::{MmapMut, MmapOptions};

use super::limits::{deny, on_own_thread};
use super::{duplicate, importing_card};
use crate::{MIB, host, opening_late, random, refused, stalled_stream};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

/// The flags of `DMA_BUF_IOCTL_SYNC`.
const READ: u64 = 1;
const READ_WRITE: u64 = 3;
const END: u64 = 4;

fn of_both_sources(len: usize) -> [Mem<u8>; 2] {
    [dma_heap("system", len).unwrap(), udmabuf(len).unwrap()]
}

/// An outside device: a mapping that memhal knows nothing about.
fn camera(mem: &Mem<u8>) -> MmapMut {
    // SAFETY: as for the duplicate.
    unsafe { MmapOptions::new().len(mem.len()).map_mut(&duplicate(mem)) }.unwrap()
}

/// The flags of each `DMA_BUF_IOCTL_SYNC` that the calling thread makes in `body`, as a probe in the
/// kernel sees them.
fn sync_calls(body: impl FnOnce()) -> Vec<u64> {
    const TRACING: &str = "/sys/kernel/tracing";
    static PROBE: Once = Once::new();
    let set = |file, value: &str| std::fs::write(format!("{TRACING}/{file}"), value).unwrap();
    PROBE.call_once(|| {
        set("kprobe_events", "p:dma_buf/ioctl dma_buf_ioctl flags=+u0($arg3):u64");
        set("events/dma_buf/ioctl/enable", "1");
    });
    set("trace", "");
    body();
    let trace = std::fs::read_to_string(format!("{TRACING}/trace")).unwrap();
    let thread = format!("-{} ", rustix::thread::gettid().as_raw_nonzero());
    let events = trace.lines().filter(|line| line.contains(&thread));
    events.map(|line| line.split_once("flags=").unwrap().1.parse().unwrap()).collect()
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_new_dma_buf_is_zeroed_host_memory_that_copies_take() {
    for mut mem in of_both_sources(5000) {
        assert_eq!((mem.kind(), mem.read().unwrap()), (Kind::Host, &[0; 5000][..]));
        let (bytes, stream) = (random(5000), host().stream().unwrap());
        stream.copy(&mut mem, &host().upload(&bytes).unwrap()).unwrap();
        assert_eq!(mem.to_vec().unwrap(), bytes);
        refused(mem.split_off(4096), ErrorKind::Unsupported, "one unit");
    }
    assert!(of_both_sources(0).iter().all(Mem::is_empty));
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_released_frame_is_the_cameras_until_it_is_acquired() {
    for mut frame in of_both_sources(8192) {
        let mut camera = camera(&frame);
        for _ in 0..2 {
            let (ours, theirs) = (random(8192), random(8192));
            frame.write().unwrap().copy_from_slice(&ours);
            frame.release_external().unwrap();
            assert!(frame.is_released() && camera[..] == ours);
            refused(frame.read(), INVALID, "Mem::acquire_external");
            refused(frame.fill(0), INVALID, "Mem::acquire_external");
            refused(
                host().upload(&ours).unwrap().copy_from(&frame),
                INVALID,
                "Mem::acquire_external",
            );
            camera.copy_from_slice(&theirs);
            frame.acquire_external().unwrap();
            assert!(!frame.is_released() && frame.read().unwrap() == theirs);
        }
    }
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn the_cpus_accesses_are_bracketed_by_the_sync_call() {
    on_own_thread(|| {
        let [mut written, unread] = of_both_sources(64);
        written.fill(1).unwrap();
        deny(&[libc::SYS_ioctl]);
        refused(unread.read(), ErrorKind::Driver, "DMA_BUF_IOCTL_SYNC");
        refused(written.release_external(), ErrorKind::Driver, "DMA_BUF_IOCTL_SYNC");
        assert!(!written.is_released());
    });
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn the_thread_that_drops_a_dma_buf_ends_the_cpus_access_once() {
    type Use = fn(&mut Mem<u8>);
    let uses: [(Use, u64); 4] = [
        (|frame| frame.write().unwrap()[0] = 1, READ_WRITE),
        (|frame| frame.copy_from_slice(&[1; 64]).unwrap(), READ_WRITE),
        (|frame| assert_eq!(frame.read().unwrap()[0], 0), READ),
        (|frame| frame.fill(1).and_then(|()| frame.release_external()).unwrap(), READ_WRITE),
    ];
    for (use_it, access) in uses {
        let [plain, mut attached] = of_both_sources(64);
        // Another thread frees attached memory.
        attached.attach(&importing_card()).unwrap();
        for mut frame in [plain, attached] {
            let calls = sync_calls(move || use_it(&mut frame));
            assert_eq!(calls, [access, access | END]);
        }
    }
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_bare_buffer_ends_an_open_access_when_it_is_dropped() {
    let buffer = DmaBuf::from_heap("system", 64).unwrap();
    // SAFETY: nothing else has the buffer.
    let calls = sync_calls(move || _ = unsafe { buffer.begin_cpu_access(Access::Write) }.unwrap());
    assert_eq!(calls, [READ_WRITE, READ_WRITE | END]);
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn release_waits_for_a_kernel_that_uses_the_frame() {
    let card = importing_card();
    let mut frame = dma_heap::<u8>("system", 64).unwrap();
    let camera = camera(&frame);
    frame.attach(&card).unwrap();
    let (stream, gate) = stalled_stream(&card);
    let kernel = stream.launch(|launch| {
        let first = launch.write(&mut frame)?.ptr()?;
        // SAFETY: this card's pointers are the CPU's, and the frame has been declared.
        launch.call(move || unsafe { *first.as_ptr() = 42 })
    });
    kernel.unwrap();
    opening_late(gate, || frame.release_external()).unwrap();
    assert_eq!(camera[0], 42);
    refused(stream.launch(|launch| launch.read(&frame)), INVALID, "Mem::acquire_external");
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn an_adopted_descriptor_keeps_its_bytes_and_is_closed_with_the_memory() {
    let before = open_descriptors();
    for mut original in of_both_sources(5000) {
        original.fill(3).unwrap();
        let descriptor = duplicate(&original);
        drop(original);
        // SAFETY: nothing else has the dma-buf any more.
        let adopted = unsafe { adopt_dma_buf(descriptor) }.unwrap();
        assert_eq!((adopted.len(), adopted.read().unwrap()[4999]), (8192, 3));
    }
    assert_eq!(open_descriptors(), before);
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn what_cannot_be_had_is_explained() {
    refused(dma_heap::<u8>("cma", 1), ErrorKind::Unsupported, "the heaps here are system");
    refused(dma_heap::<u8>("system", 2800 * MIB), ErrorKind::OutOfMemory, "no room");
    let error = refused(udmabuf::<u8>(65 * MIB), ErrorKind::TooLarge, "size_limit_mb");
    assert_eq!(error.limit(), Some(64 * MIB));
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_vendors_system_heap_is_held_to_the_free_ram_too() {
    let alias = "/dev/dma_heap/system-uncached";
    std::os::unix::fs::symlink("system", alias).unwrap();
    let [small, large] = [1, 2800].map(|size| dma_heap::<u8>("system-uncached", size * MIB));
    std::fs::remove_file(alias).unwrap();
    assert!(small.unwrap().read().unwrap() == vec![0; MIB]);
    assert_eq!(refused(large, ErrorKind::OutOfMemory, "no room").call(), None);
}

#[test]
fn other_descriptors_are_given_back_as_they_were() {
    let file = File::open(std::env::current_exe().unwrap()).unwrap();
    let number = file.as_raw_fd();
    // SAFETY: it is refused, and so never used.
    let refusal = unsafe { adopt_dma_buf(file.into()) }.unwrap_err();
    assert!(refusal.to_string().contains("not a dma-buf"), "{refusal}");
    let (mut file, mut magic) = (File::from(refusal.into_inner()), [0; 4]);
    file.read_exact(&mut magic).unwrap();
    assert_eq!((file.as_raw_fd(), &magic), (number, b"\x7fELF"));
}

#[test]
fn a_heap_is_a_name_and_only_a_dma_buf_has_a_descriptor() {
    refused(dma_heap::<u8>("/dev/dma_heap/system", 1), INVALID, "not the name of a dma-heap");
    let plain = host().alloc::<u8>(1, Kind::Host).unwrap();
    // SAFETY: there is no descriptor to share.
    refused(unsafe { plain.dma_buf_fd() }, INVALID, "not a dma-buf");
}
