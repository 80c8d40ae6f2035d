//! The limits that Android puts on an app.

use hal_conformance::{HostHooks, Subject, Suite};
use memhal::{Device, opencl};

use crate::rig::{self, forked};
use crate::{as_app, assert_refused, phone, seccomp};

/// Kills the process at a NUMA call, or at one that is newer than Android 8.
pub(crate) fn forbid_system_calls() {
    use libc::*;
    const CACHESTAT: c_long = 451;
    let numa = [SYS_mbind, SYS_get_mempolicy, SYS_set_mempolicy, SYS_move_pages, SYS_migrate_pages];
    let newer = [
        SYS_statx,
        SYS_preadv2,
        SYS_pwritev2,
        SYS_mlock2,
        SYS_io_uring_setup,
        SYS_pidfd_open,
        CACHESTAT,
    ];
    seccomp::forbid(&[&numa[..], &newer].concat(), SECCOMP_RET_KILL_PROCESS);
}

#[test]
fn the_filter_kills_a_numa_call() {
    let status = forked(|| {
        forbid_system_calls();
        unsafe { libc::syscall(libc::SYS_mbind, 0, 0, 0, 0, 0, 0) };
        true
    });
    assert_eq!(libc::WTERMSIG(status), libc::SIGSYS);
}

#[test]
#[cfg_attr(not(target_os = "android"), ignore = "`memhal conformance` covers Linux")]
fn the_host_conforms() {
    as_app(phone("android"), || {
        let host = Subject::new(|| Ok(hal_host::open())).unwrap().with_hooks(HostHooks::for_device);
        assert!(host.info().driver.contains("android"), "{:?}", host.info());
        let report = Suite::new([host]).exclude("large/").run(|case| eprintln!("{case}"));
        assert!(report.failed() == 0 && report.passed() > 100, "seed {}", report.seed);
    });
}

#[test]
#[cfg(target_os = "android")]
fn errors_give_androids_advice() {
    use memhal::host::{Placement, udmabuf};

    as_app(phone("android").with("MEMHAL_OPENCL_LIBRARY", "libabsent.so"), || {
        assert_refused(Device::open("opencl"), "<uses-native-library>");
        assert_refused(Placement::interleaved([0]).alloc::<u8>(1), "Android");
        if !std::path::Path::new("/dev/udmabuf").exists() {
            assert_refused(udmabuf::<u8>(1), "use the dma-heap");
        }
    });
}

#[test]
fn an_app_names_its_library_whatever_the_environment_says() {
    as_app(
        phone("android").with("MEMHAL_OPENCL_LIBRARY", rig::scratch().join("absent.so")),
        || unsafe {
            opencl::set_library("libOpenCL.so.1").unwrap();
            assert!(Device::open("opencl").unwrap().info().name.contains("Mali"));
            assert_eq!(opencl::library().unwrap(), "libOpenCL.so.1");
            assert_refused(opencl::set_library("libGLES_mali.so"), "before any device");
        },
    );
}
