//! What is peculiar to ACL.

use std::sync::mpsc;

use hal::{Place, Request, Support, Timing};
use memhal::{Capabilities, DeviceClass, ErrorKind, Kind, Route, Rows};
use sim_core::Fault;
use sim_core::launch::ACL;

use crate::rig::{Scenario, Setup, noise};
use crate::script::STEPS;

#[test]
fn each_machine_declares_only_what_it_has() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        let info = device.info();
        let abilities =
            [Capabilities::MAPPED, Capabilities::TIMED_EVENTS, Capabilities::HOST_FUNCTIONS];
        let found = (abilities.map(|ability| info.has(ability)), info.class);
        let expected = match &*sim.case {
            "a2" | "stop" => ([true, true, true], DeviceClass::Discrete),
            "inference" => ([false, true, true], DeviceClass::Discrete),
            "board" => ([true, true, true], DeviceClass::Integrated),
            _ => ([false, false, false], DeviceClass::Discrete),
        };
        assert_eq!(found, expected);
        assert_eq!(info.has(Capabilities::SHARES_HOST_MEMORY), sim.case == "board");
        let refusal = device.alloc::<u8>(1, Kind::Mapped).err().map(|error| error.kind());
        assert_eq!(refusal, (!expected.0[0]).then_some(ErrorKind::Unsupported));
        Ok(())
    })
    .passes_on(ACL.profiles.iter().map(|it| Setup::new(&ACL, it.name).case(it.name)));
}

#[test]
fn an_error_carries_acls_code_and_message() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        sim.arm(Fault::Always("aclrtMalloc".into()));
        let options = memhal::AllocOptions::new(Kind::Device).dedicated();
        let error = device.alloc::<u8>(64, options).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        let text = error.to_string();
        assert!(
            text.contains("EE9999: simulated aclrtMalloc: this call was made to fail"),
            "{text}"
        );
        assert_eq!((error.call(), error.code()), (Some("aclrtMalloc"), Some(207_001)));
        Ok(())
    })
    .passes_on([Setup::best(&ACL)]);
}

#[test]
fn a_copy_that_acl_cannot_queue_keeps_its_place_in_the_stream() {
    Scenario::new(|_| {
        let (npu, bytes) = (hal_ascend::open(0)?, noise(256));
        let queue = npu.create_queue()?;
        let [device, pinned, other] = [Kind::Device, Kind::Pinned, Kind::Pinned]
            .map(|kind| npu.allocate(Request::new(256, kind)).unwrap());
        let at = |buffer, offset| Place::Buffer(buffer, offset);
        let mut result = [0; 100];
        let [input, output] = [
            std::ptr::NonNull::from(&bytes[..]).cast(),
            std::ptr::NonNull::from(&mut result).cast(),
        ]
        .map(Place::Host);
        for (dst, src, size, support) in [
            (at(&*pinned, 0), input, 256, Support::Blocking),
            (at(&*device, 0), at(&*pinned, 64), 192, Support::Queued),
            (at(&*device, 129), at(&*device, 0), 100, Support::Blocking),
            (at(&*other, 64), at(&*device, 128), 128, Support::Queued),
            (at(&*pinned, 0), at(&*other, 64), 128, Support::Blocking),
            (at(&*device, 0), at(&*pinned, 0), 128, Support::Queued),
            (output, at(&*device, 1), 100, Support::Blocking),
        ] {
            assert_eq!(npu.copy_support(dst, src), support);
            // SAFETY: each range is within its buffer, and all outlive the wait below.
            unsafe { queue.copy(dst, src, size) }?;
        }
        queue.synchronize()?;
        assert_eq!(result, bytes[64..164]);
        Ok(())
    })
    .passes_on(["a2", "inference", "board", "old"].map(|name| Setup::new(&ACL, name).seed(0)));
}

#[test]
fn the_route_says_when_a_copy_would_block() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        let (stream, pinned) = (device.stream()?, device.alloc::<u8>(256, Kind::Pinned)?);
        let mem = device.alloc::<u8>(256, Kind::Device)?;
        assert_eq!(stream.route(mem.view(64..99)?, pinned.view(128..163)?)?, Route::Direct);
        // Of these machines only one has CANN 9.1, which queues a copy at any address.
        let unaligned = if sim.case == "stop" { Route::Direct } else { Route::Blocking };
        assert_eq!(stream.route(mem.view(64..99)?, pinned.view(32..67)?)?, unaligned);
        Ok(())
    })
    .passes_on(ACL.profiles.iter().map(|it| Setup::new(&ACL, it.name).case(it.name)));
}

#[test]
fn a_fill_with_words_is_queued_without_a_blocking_copy() {
    Scenario::new(|sim| {
        let stream = sim.open(0)?.stream()?;
        for len in [3, 1000] {
            let mut mem = stream.alloc(len, Kind::Device)?;
            let before = sim.count("aclrtMemcpy");
            stream.fill(&mut mem, 1.5f32)?;
            assert_eq!(sim.count("aclrtMemcpy"), before);
            assert_eq!(mem.to_vec()?, vec![1.5; len]);
        }
        Ok(())
    })
    .passes_on([Setup::best(&ACL)]);
}

#[test]
fn rows_go_in_one_call_where_the_chip_has_one() {
    Scenario::new(|sim| {
        let (device, bytes) = (sim.open(0)?, noise(1024));
        let (stream, src) = (device.stream()?, device.upload(&bytes)?);
        let rows = Rows { width: 10, height: 4, dst_pitch: 64, src_pitch: 256 };
        for kind in [Kind::Pinned, Kind::Device] {
            let mut dst = device.alloc::<u8>(256, kind)?;
            stream.copy_rows(&mut dst, &src, rows)?;
            assert_eq!(dst.view(192..202)?.to_vec()?, bytes[768..778]);
        }
        assert_eq!(sim.count("aclrtMemcpy2dAsync").to_string(), sim.case);
        Ok(())
    })
    .passes_on(
        [("a2", 2), ("inference", 1), ("board", 0)].map(|it| Setup::new(&ACL, it.0).case(it.1)),
    );
}

#[test]
fn rows_too_wide_for_acl_are_copied_one_by_one() {
    Scenario::new(|sim| {
        let (width, pitch) = (5_000_064, 5_000_128);
        let (device, bytes) = (sim.open(0)?, noise(2 * pitch));
        let (src, mut dst) = (device.upload(&bytes)?, device.alloc(2 * width, Kind::Pinned)?);
        let rows = Rows { width, height: 2, dst_pitch: width, src_pitch: pitch };
        device.stream()?.copy_rows(&mut dst, &src, rows)?;
        assert!(dst.read()?.chunks(width).eq(bytes.chunks(pitch).map(|row| &row[..width])));
        Ok(())
    })
    .passes_on([Setup::best(&ACL)]);
}

#[test]
fn recording_is_refused_before_the_driver_would_block() {
    Scenario::new(|_| {
        let npu = hal_ascend::open(0)?;
        let queue = npu.create_queue()?;
        let mut held = Vec::new();
        let error = loop {
            match queue.record(Timing::Untimed) {
                Ok(event) => held.push(event),
                Err(error) => break error,
            }
        };
        assert_eq!((error.kind(), held.len()), (ErrorKind::OutOfMemory, 768));
        // An event that is dropped while pending still holds its place.
        drop(held);
        for _ in 0..3000 {
            match queue.record(Timing::Untimed) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => queue.synchronize()?,
                recorded => drop(recorded?),
            }
        }
        Ok(())
    })
    .passes_on([
        Setup::new(&ACL, "inference").seed(0),
        // Without its version, the board's CANN counts as one from before its events grew.
        Setup::new(&ACL, "board").lacking(&["aclrtGetVersion"]).seed(0),
    ]);
}

#[test]
fn an_early_release_keeps_an_event_until_the_stream_that_waits_has_passed_it() {
    Scenario::new(|sim| {
        let npu = hal_ascend::open(0)?;
        let (first, second) = (npu.create_queue()?, npu.create_queue()?);
        let event = first.record(Timing::Untimed)?;
        second.wait(&*event)?;
        event.synchronize()?;
        drop((event, first));
        assert_eq!(sim.count("aclrtDestroyEvent"), 0);
        drop(second);
        assert_eq!(sim.count("aclrtDestroyEvent"), sim.count("aclrtCreateEvent"));
        Ok(())
    })
    .passes_on([Setup::new(&ACL, "old").seed(0)]);
}

#[test]
fn more_work_than_there_are_events_can_be_queued() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        let streams = (0..64).map(|_| device.stream()).collect::<Result<Vec<_>, _>>()?;
        let mut mems = Vec::new();
        for (index, stream) in streams.iter().cycle().take(2500).enumerate() {
            let mut mem = stream.alloc::<u8>(1, Kind::Device)?;
            stream.fill(&mut mem, index as u8)?;
            mems.push(mem);
        }
        for (index, mem) in mems.iter().enumerate() {
            assert_eq!(mem.to_vec()?, [index as u8]);
        }
        Ok(())
    })
    .passes_on([Setup::new(&ACL, "inference").seed(0)]);
}

#[test]
fn a_long_fill_sends_only_its_start_over_the_bus() {
    Scenario::new(|sim| {
        let len = 32 << 20;
        let mut mem = sim.open(0)?.alloc::<u8>(len, Kind::Device)?;
        mem.view_mut(3..)?.fill(7)?;
        assert!(mem.to_vec()? == [vec![0; 3], vec![7; len - 3]].concat());
        // One fill zeroed it, and one wrote the sevens.
        assert!(sim.count("filled bytes") <= 2 * (257 << 10), "{}", sim.count("filled bytes"));
        Ok(())
    })
    .passes_on([Setup::best(&ACL)]);
}

#[test]
fn a_host_function_is_dropped_once_and_never_run_when_acl_fails_after_queueing_it() {
    Scenario::new(|_| {
        let queue = hal_ascend::open(0)?.create_queue()?;
        let (ran, results) = mpsc::channel();
        // The first function holds the stream, so that the second cannot start before its error.
        let (release, released) = mpsc::channel::<()>();
        queue.call(Box::new(move || _ = released.recv()))?;
        assert!(queue.call(Box::new(move || ran.send(()).unwrap())).is_err());
        assert_eq!(results.try_recv(), Err(mpsc::TryRecvError::Disconnected));
        drop(release);
        queue.synchronize()
    })
    .passes_on([Setup::new(&ACL, "a2+host-function-fails-late")]);
}

#[test]
fn a_driver_that_refuses_to_register_memory_declares_neither_way() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        let both = Capabilities::MAPPED | Capabilities::ATTACH_HOST;
        assert!(!device.info().capabilities.intersects(both));
        let mut mem = device.alloc::<u8>(4096, Kind::Host)?;
        mem.write()?.fill(5);
        mem.attach_or_copy(&device)?;
        assert_eq!((mem.kind(), mem.to_vec()?), (Kind::Device, vec![5; 4096]));
        Ok(())
    })
    .passes_on([Setup::new(&ACL, "a2+no-registration")]);
}

#[test]
fn memory_that_is_registered_already_is_refused_as_unsupported() {
    Scenario::new(|sim| {
        let (first, second) = (sim.open(0)?, sim.open(1)?);
        let mut mem = first.alloc::<u8>(1 << 16, Kind::Host)?;
        mem.attach(&first)?;
        let error = mem.attach(&second).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("one device at a time"), "{error}");
        mem.detach(&first)?;

        let address = mem.host_ptr()?.addr().get();
        sim.enter(0);
        sim.call("aclrtHostRegisterV2", [address, 1 << 16, 2]);
        assert_eq!(mem.attach(&second).unwrap_err().kind(), ErrorKind::Unsupported);
        sim.call("aclrtHostUnregister", [address]);
        mem.attach(&second)
    })
    .passes_on([Setup::best(&ACL)]);
}

#[test]
fn a_release_with_only_the_first_way_to_register_still_works() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        STEPS.iter().try_for_each(|(_, step)| step(&device, &device))?;
        assert!(sim.count("aclrtHostRegister") > 0);
        Ok(())
    })
    .passes_on([Setup::best(&ACL).lacking(&["aclrtHostGetDevicePointer", "aclrtHostRegisterV2"])]);
}

#[test]
fn a_registration_that_gives_no_address_is_an_error() {
    let scenario = Scenario::new(|sim| {
        let npu = hal_ascend::open(0)?;
        sim.arm(Fault::Skip("aclrtHostRegister".into()));
        let error = npu.allocate(Request::new(64, Kind::Mapped)).err().unwrap();
        eprintln!("{error}");
        Ok(())
    });
    // The simulator registered nothing, so it then objects to the backend's tidying up.
    scenario.run(&Setup::best(&ACL)).assert_caught("ACL reported success but returned null");
}

#[test]
fn calls_fail_and_drops_are_quiet_once_acl_has_shut_down() {
    Scenario::new(|sim| {
        let mem = sim.open(0)?.upload(&[1u8])?;
        sim.arm(Fault::Shutdown(1));
        let error = mem.to_vec().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceLost);
        assert!(error.to_string().contains("finalised"), "{error}");
        Ok(())
    })
    .passes_on([Setup::best(&ACL)]);
}
