//! Exits, forks, lost devices and stalled streams.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, mpsc};

use memhal::{Access, AllocOptions, Device, ErrorKind, Kind, Mem, Piece, Result, Stream};
use sim_core::Fault;
use sim_core::launch::CUDA;

use crate::rig::{BOTH, Scenario, Setup, noise};

/// A stream, and two buffers with a copy between them still queued.
type Busy = (Stream, Mem<u8>, Mem<u8>);

fn busy(device: &Device) -> Result<Busy> {
    let (stream, src) = (device.stream()?, device.upload(&[7; 4096])?);
    let mut dst = device.alloc(4096, Kind::Pinned)?;
    stream.copy(&mut dst, &src).map(|()| (stream, dst, src))
}

/// Memory that the driver frees or unpins when it is dropped, since no pool keeps it.
fn unpooled(device: &Device, len: usize) -> Result<[Mem<u8>; 3]> {
    let own = |kind| device.alloc(len, AllocOptions::new(kind).dedicated());
    let mut attached = device.alloc(len, Kind::Host)?;
    attached.attach(device)?;
    Ok([own(Kind::Device)?, own(Kind::Pinned)?, attached])
}

/// Holds the stream up until the result is dropped.
fn stall(stream: &Stream) -> Result<mpsc::Sender<()>> {
    let (gate, wait) = mpsc::channel();
    stream.launch(|launch| launch.call(move || _ = wait.recv())).map(|()| gate)
}

#[test]
fn a_thread_local_may_be_dropped_at_exit_even_after_the_driver_has_shut_down() {
    thread_local!(static KEPT: RefCell<Option<Busy>> = const { RefCell::new(None) });
    Scenario::new(|sim| {
        KEPT.set(Some(busy(&sim.open(0)?)?));
        sim.arm((sim.case == "shut down").then_some(Fault::Shutdown(1)));
        Ok(())
    })
    .passes_on(
        BOTH.map(|it| ["running", "shut down"].map(|case| Setup::best(it).case(case))).concat(),
    );
}

#[test]
fn an_exit_handler_that_runs_after_memhals_own_may_drop_memory() {
    static KEPT: Mutex<Option<(Busy, [Mem<u8>; 3])>> = Mutex::new(None);
    extern "C" fn drop_kept() {
        drop(KEPT.lock().unwrap().take().unwrap());
    }
    let scenario = Scenario::new(|sim| {
        // SAFETY: the handler takes no argument. Handlers run newest first.
        unsafe { libc::atexit(drop_kept) };
        let device = Device::open(&sim.case)?;
        *KEPT.lock().unwrap() = Some((busy(&device)?, unpooled(&device, 4096)?));
        sim.arm(Fault::Shutdown(1));
        // This call meets the fault, after which the simulator counts no leak.
        sim.current_context();
        Ok(())
    });
    // What is dropped so late is never freed, which a sanitizer would take for a leak.
    let setup =
        |driver, device| Setup::best(driver).case(device).with("LSAN_OPTIONS", "detect_leaks=0");
    scenario.passes_on(BOTH.map(|driver| setup(driver, driver.backend)));
    scenario.passes_on([setup(&CUDA, "host")]);
}

#[test]
fn a_process_exits_with_live_host_memory_in_a_thread_local_and_behind_a_stall() {
    thread_local!(static KEPT: RefCell<Option<Busy>> = const { RefCell::new(None) });
    Scenario::new(|_| {
        let device = Device::open("host")?;
        KEPT.set(Some(busy(&device)?));
        let (stream, mut dst, src) = busy(&device)?;
        let gate = stall(&stream)?;
        stream.copy(&mut dst, &src)?;
        std::mem::forget((gate, stream, dst, src));
        Ok(())
    })
    .passes_on([Setup::best(&CUDA).with("LSAN_OPTIONS", "detect_leaks=0")]);
}

#[test]
fn in_a_forked_child_calls_fail_and_drops_skip_the_driver() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        let (stream, dst, src) = busy(&device)?;
        let (event, unpooled) = (stream.record()?, unpooled(&device, 4096)?);
        // It leaves a staging ring, and threads that the child will not have.
        device.upload(&noise(1 << 20))?;
        // SAFETY: the child uses only memhal, which is what is being tested, and never returns.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: it only sets a timer, which ends a child that hangs.
            unsafe { libc::alarm(20) };
            let all_fail = device.alloc::<u8>(1, Kind::Device).is_err()
                && sim.open(0).is_err()
                && stream.synchronize().is_err()
                && event.is_complete().is_err()
                && dst.read().is_err()
                && src.to_vec().is_err();
            drop((event, stream, dst, src, unpooled, device));
            // SAFETY: it ends the child, by way of the exit handlers.
            unsafe { libc::exit((!all_fail).into()) };
        }
        let mut status = -1;
        // SAFETY: it writes one integer.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
        assert_eq!(dst.read()?, [7; 4096]);
        Ok(())
    })
    // The child forgets what it inherited, on purpose, which a sanitizer would take for a leak.
    .passes_on(BOTH.map(|it| Setup::best(it).with("LSAN_OPTIONS", "detect_leaks=0")));
}

#[test]
fn a_lost_device_gives_its_first_cause_and_drops_stay_quiet_while_unwinding() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        let (stream, mut dst, src) = busy(&device)?;
        let event = stream.record()?;
        sim.arm(Fault::Sticky(1));
        let first = stream.synchronize().unwrap_err();
        assert_eq!(first.code(), Some(sim.either(507_013, 700)));
        for later in [
            stream.copy(&mut dst, &src),
            stream.record().map(drop),
            event.synchronize(),
            dst.read().map(drop),
            src.to_vec().map(drop),
            device.upload(&[1u8]).map(drop),
        ] {
            let later = later.unwrap_err();
            assert_eq!((later.kind(), later.call()), (ErrorKind::DeviceLost, first.call()));
        }
        let values = AssertUnwindSafe((stream, dst, src, event, device));
        let unwind = move || std::panic::resume_unwind(Box::new(size_of_val(&{ values })));
        assert!(catch_unwind(unwind).is_err());
        Ok(())
    })
    .passes_everywhere();
}

#[test]
fn sources_dropped_behind_a_stalled_stream_live_until_they_are_read() {
    Scenario::new(|sim| {
        let (device, bytes) = (sim.open(0)?, noise(8192));
        let (stream, mut dst) = (device.stream()?, device.upload(&[0; 8192])?);
        let gate = stall(&stream)?;
        for half in [0..4096, 4096..8192] {
            let mut src = device.alloc(4096, Kind::Pinned)?;
            src.copy_from_slice(&bytes[half.clone()])?;
            stream.copy(dst.view_mut(half)?, &src)?;
        }
        device.alloc::<u8>(4096, Kind::Pinned)?.fill(0xEE)?;
        assert!(!dst.is_ready(Access::Read)?);
        drop(gate);
        assert!(dst.to_vec()? == bytes);
        Ok(())
    })
    .passes_on_both();
}

#[test]
fn unpooled_sources_of_a_copy_or_a_batch_outlive_it_though_everything_is_dropped() {
    Scenario::new(|sim| {
        let (device, bytes) = (sim.open(0)?, noise(3 * 4096));
        let (stream, mut dst) = (device.stream()?, device.upload(&[0; 3 * 4096])?);
        let (mut seen, mut sources) = (device.upload(&[0; 3 * 4096])?, unpooled(&device, 4096)?);
        for (src, part) in sources.iter_mut().zip(bytes.chunks(4096)) {
            src.copy_from_slice(part)?;
        }
        let gate = stall(&stream)?;
        for (src, at) in sources.into_iter().zip([0, 4096, 8192]) {
            let part = dst.view_mut(at..at + 4096)?;
            let pieces = [3, 1, 0, 2].map(|it| Piece { dst: it * 1024, src: it * 1024, len: 1024 });
            match &*sim.case {
                "batch" => stream.copy_pieces(part, &src, &pieces)?,
                _ => stream.copy(part, &src)?,
            }
        }
        stream.copy(&mut seen, &dst)?;
        drop((dst, stream, gate));
        // Whatever may be freed is, before anything has asked for the copies.
        device.trim()?;
        assert!(seen.to_vec()? == bytes);
        Ok(())
    })
    .passes_on(
        BOTH.map(|it| ["copy", "batch"].map(|case| Setup::best(it).seed(0).case(case))).concat(),
    );
}

/// Each of the simulated CUDA driver's frees waits for the stall, and in the end calls it a deadlock.
#[test]
fn a_drop_that_frees_memory_does_not_wait_for_another_stream() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        device.set_idle_pinned_limit(0)?;
        let (stream, pooled) = (device.stream()?, device.alloc::<u8>(4096, Kind::Pinned)?);
        let (unpooled, gate) = (unpooled(&device, 4096)?, stall(&stream)?);
        drop((pooled, unpooled));
        drop(gate);
        // Only then do the frees end, with no trim to ask for them.
        let frees = ["cuMemFree_v2", "cuMemFreeHost", "cuMemHostUnregister"];
        while frees.iter().map(|free| sim.count(free)).sum::<u64>() < 4 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Ok(())
    })
    .passes_on([Setup::best(&CUDA)]);
}

#[test]
fn empty_buffers_reach_no_driver() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        let stream = device.stream()?;
        let before = sim.count("calls");
        let mut empty = device.upload::<u8>(&[])?;
        for &kind in Kind::ALL.iter().filter(|&&kind| device.info().supports(kind)) {
            let mut other = device.alloc(0, kind)?;
            stream.copy(&mut empty, &other)?;
            stream.fill(&mut other, 1)?;
            other.copy_from(&empty)?;
            other.fill(2)?;
            if kind.is_cpu_visible() {
                assert!(other.write()?.is_empty() && other.read()?.is_empty());
            }
        }
        assert!(empty.to_vec()?.is_empty());
        drop(empty);
        assert_eq!(sim.count("calls"), before);
        Ok(())
    })
    .passes_on_both();
}

#[test]
fn a_full_device_says_so_and_recovers() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        let most = device.info().total_memory.unwrap() / 4 * 3;
        let held = device.alloc::<u8>(most, Kind::Device)?;
        let error = device.alloc::<u8>(most, Kind::Device).unwrap_err();
        assert_eq!((error.kind(), error.requested()), (ErrorKind::OutOfMemory, Some(most)));
        drop(held);
        assert_eq!(device.alloc::<u8>(most, Kind::Device)?.len(), most);
        Ok(())
    })
    .passes_everywhere();
}

#[test]
fn an_idle_slab_gives_way_to_a_request_for_the_whole_device() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        let total = device.info().total_memory.unwrap();
        drop(device.upload(&[1u8])?);
        assert!(device.stats(Kind::Device)?.reserved_bytes > 0, "the pool kept nothing");
        assert_eq!(device.alloc::<u8>(total, Kind::Device)?.len(), total);
        Ok(())
    })
    .passes_everywhere();
}

#[test]
fn a_process_exits_with_live_buffers_behind_a_stream_that_never_ends() {
    let scenario = Scenario::new(|sim| {
        let (stream, mut dst, src) = busy(&sim.open(0)?)?;
        std::mem::forget(stall(&stream)?);
        stream.copy(&mut dst, &src)?;
        drop((stream, src));
        std::process::exit(0)
    });
    // The simulator counts what is left last of all, so nothing before it hung or crashed.
    for driver in BOTH {
        scenario.run(&Setup::best(driver)).assert_caught("leaked at exit");
    }
}
