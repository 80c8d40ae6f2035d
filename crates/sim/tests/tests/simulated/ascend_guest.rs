//! Sharing ACL with another library, such as torch_npu.

use std::ffi::{CString, c_void};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use hal::Request;
use memhal::{ErrorKind, Kind};
use sim_core::Fault;
use sim_core::launch::ACL;

use crate::rig::{Scenario, Setup, Sim, out};

/// A configuration that makes NPU 0 the default device, as torch_npu's does.
fn config() -> PathBuf {
    let name = format!("acl-{}.json", std::process::id());
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&path, r#"{"defaultDevice": {"default_device": "0"}}"#).unwrap();
    path
}

fn is_active(sim: &Sim, device: usize) -> bool {
    let (mut flags, mut active) = (0u32, 0i32);
    sim.call("aclrtGetPrimaryCtxState", [device, out(&mut flags), out(&mut active)]);
    active != 0
}

#[test]
fn using_one_card_does_not_open_the_default_one() {
    Scenario::new(|sim| {
        let path = config();
        let text = CString::new(path.to_str().unwrap()).unwrap();
        sim.call("aclInit", [text.as_ptr().expose_provenance()]);
        fs::remove_file(path).unwrap();
        let device = sim.open(1)?;
        thread::scope(|scope| scope.spawn(|| device.upload(&[1u8])?.to_vec()).join().unwrap())?;
        assert_eq!((is_active(sim, 0), is_active(sim, 1)), (false, true));
        Ok(())
    })
    .passes_on([Setup::best(&ACL)]);
}

#[test]
fn listing_devices_leaves_acl_for_another_library_to_initialise() {
    Scenario::new(|sim| {
        assert_eq!(hal_ascend::devices()?.len(), 2);
        sim.call("aclInit", [0]);
        Ok(())
    })
    .passes_on(["a2", "inference"].map(|name| Setup::new(&ACL, name)));
}

#[test]
fn a_configuration_is_read_only_before_acl_is_initialised() {
    Scenario::new(|sim| {
        let refusal = |path: &str| memhal::ascend::init_with_config(path).unwrap_err();
        for error in ["", "a\0b", "/nowhere/acl.json"].map(refusal) {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        }
        let path = config();
        memhal::ascend::init_with_config(&path)?;
        let again = memhal::ascend::init_with_config(&path).unwrap_err();
        assert!(again.to_string().contains("initialised already"), "{again}");
        fs::remove_file(path).unwrap();

        // Only with the file's default device does asking for a message open NPU 0.
        assert!(!is_active(sim, 0));
        sim.try_call("aclGetRecentErrMsg", []);
        assert!(is_active(sim, 0));
        Ok(())
    })
    .passes_on([Setup::best(&ACL)]);
}

#[test]
fn the_library_that_initialised_acl_can_finalise_it_and_memhal_works_on() {
    Scenario::new(|sim| {
        sim.call("aclInit", [0]);
        let mem = sim.open(0)?.upload(&[4u8])?;
        let mut left = u64::MAX;
        sim.call("aclFinalizeReference", [out(&mut left)]);
        assert_eq!((left, mem.to_vec()?), (0, vec![4]));
        Ok(())
    })
    .passes_on([Setup::best(&ACL)]);
}

#[test]
fn the_applications_failure_callback_and_memhals_both_hear() {
    static HEARD: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn hear(_: *mut c_void) {
        HEARD.fetch_add(1, Ordering::SeqCst);
    }

    let scenario = Scenario::new(|sim| {
        let set = || sim.call("aclrtSetExceptionInfoCallback", [(hear as *const ()).addr()]);
        sim.call("aclInit", [0]);
        if sim.case == "before" {
            set();
        }
        let device = sim.open(0)?;
        let (stream, mut mem) = (device.stream()?, device.upload(&[0u8; 64])?);
        if sim.case == "after" {
            set();
        }
        sim.arm(Fault::Work(1));
        stream.fill(&mut mem, 1)?;
        assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::DeviceLost);
        assert_eq!(HEARD.load(Ordering::SeqCst), 1);
        assert_eq!(sim.count("aclrtSetStreamFailureMode"), 0);
        Ok(())
    });
    for case in ["before", "after"] {
        scenario.passes_on(["a2", "inference"].map(|it| Setup::new(&ACL, it).case(case).seed(0)));
    }
}

#[test]
fn a_reset_loses_the_device_and_nothing_stale_is_given_back() {
    let scenario = Scenario::new(|sim| {
        let npu = hal_ascend::open(0)?;
        let (queue, buffer) = (npu.create_queue()?, npu.allocate(Request::new(64, Kind::Device))?);
        sim.call("aclrtResetDeviceForce", [0]);
        // The old context's handle then works again, though its memory and streams have gone.
        if sim.case == "set again" {
            sim.enter(0);
        }
        let errors =
            [npu.create_queue().err(), queue.synchronize().err(), queue.synchronize().err()];
        for error in errors.map(Option::unwrap) {
            assert_eq!(error.kind(), ErrorKind::DeviceLost, "{error}");
            assert!(error.to_string().contains("reset the device"), "{error}");
        }
        drop((queue, buffer));
        assert_eq!((sim.count("aclrtFree"), sim.count("aclrtDestroyStream")), (0, 0));
        Ok(())
    });
    scenario.passes_on([
        Setup::best(&ACL),
        Setup::best(&ACL).case("set again"),
        Setup::best(&ACL).lacking(&["aclrtRegDeviceStateCallback"]),
    ]);
}
