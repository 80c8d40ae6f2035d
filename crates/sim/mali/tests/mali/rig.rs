//! Runs a test in a child process, since the loader reads its environment once.

use std::ffi::OsStr;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::ptr::{NonNull, null_mut};
use std::sync::mpsc::{Sender, channel};

use opencl3::device::{CL_DEVICE_TYPE_ALL, get_all_devices, get_device_data};
use opencl3::types::cl_device_id;

pub(crate) const PROFILES: [&str; 3] = ["2019", "1.0.0", "1.1.0"];
const POCL: &str = "/etc/OpenCL/vendors/pocl.icd";
/// Names the `.icd` file of a driver to use in place of PoCL.
const OTHER_DRIVER: &str = "SIM_MALI_TEST_DRIVER";
const CHILD: &str = "SIM_MALI_TEST_CHILD";
const RAN: &str = "the test's body ran to its end";

/// The simulator's library, which cargo builds beside the test.
pub(crate) fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libsim_mali.so")
}

/// A folder for the running test's own files.
pub(crate) fn scratch() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test_name().replace("::", "-"));
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// Whether this is the process that runs a test's body.
pub(crate) fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

fn driver() -> PathBuf {
    std::env::var_os(OTHER_DRIVER).map_or_else(|| POCL.into(), PathBuf::from)
}

fn test_name() -> String {
    std::thread::current().name().unwrap().to_owned()
}

/// Says that a test did not run. It goes past the harness, which hides what passing tests print.
/// In CI, where every tool is installed, the test fails instead.
pub(crate) fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI must skip no test, and {reason}");
    _ = writeln!(std::io::stderr(), "skipped {}: {reason}", test_name());
}

/// The environment of a child process.
pub(crate) struct Rig(Command);

impl Rig {
    /// Plain PoCL.
    pub(crate) fn pocl() -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([&test_name(), "--exact", "--nocapture", "--include-ignored"]).env(CHILD, "1");
        for variable in ["OPENCL_LAYERS", "OPENCL_DYLIB_PATH", "MEMHAL_OPENCL_LIBRARY"] {
            command.env_remove(variable);
        }
        Self(command).with("OCL_ICD_VENDORS", driver())
    }

    pub(crate) fn mali(profile: &str) -> Self {
        Self::pocl().with("OPENCL_LAYERS", library()).with(sim_mali::PROFILE, profile)
    }

    pub(crate) fn faulty(fault: &str) -> Self {
        Self::mali("1.0.0").with(sim_mali::FAULT, fault)
    }

    pub(crate) fn with(mut self, variable: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(variable, value);
        self
    }

    /// Runs `test`, which must pass.
    pub(crate) fn run(self, test: impl FnOnce()) {
        if let Some(output) = self.spawn(test) {
            let said = String::from_utf8_lossy(&output.stderr);
            let ran = String::from_utf8_lossy(&output.stdout).contains(RAN);
            // The thread that frees memory outlives a panic in a destructor.
            let is_quiet = !said.contains("panicked at");
            assert!(output.status.success() && ran && is_quiet, "{}: {said}", output.status);
        }
    }

    /// Runs `test`, which the simulator must stop with `message`.
    pub(crate) fn stops_with(self, message: &str, test: impl FnOnce()) {
        if let Some(output) = self.spawn(test) {
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(
                !output.status.success() && said.contains(message),
                "{}: {said}",
                output.status
            );
        }
    }

    fn spawn(mut self, test: impl FnOnce()) -> Option<Output> {
        if is_child() {
            // A test may have several rigs, and the child is that of one.
            let mine = |(name, value): (&OsStr, Option<&OsStr>)| {
                std::env::var_os(name).as_deref() == value
            };
            if self.0.get_envs().all(mine) {
                test();
                println!("{RAN}");
            }
            return None;
        }
        if !driver().exists() {
            skip("PoCL is not installed; `cargo xtask test --install` installs it");
            return None;
        }
        Some(self.0.output().unwrap())
    }
}

/// Ends a test that has passed so far by exiting from its own thread, with its values alive.
pub(crate) fn exit() -> ! {
    println!("{RAN}");
    std::process::exit(0)
}

/// Runs `body` in a forked child, and gives the child's wait status: 0 if `body` returned true.
pub(crate) fn forked(body: impl FnOnce() -> bool) -> i32 {
    let mut status = -1;
    match unsafe { libc::fork() } {
        0 => unsafe {
            libc::alarm(20);
            let has_passed = catch_unwind(AssertUnwindSafe(body)).unwrap_or(false);
            libc::_exit((!has_passed).into())
        },
        child => assert_eq!(unsafe { libc::waitpid(child, &raw mut status, 0) }, child),
    }
    status
}

pub(crate) fn cl_device() -> cl_device_id {
    get_all_devices(CL_DEVICE_TYPE_ALL).unwrap()[0]
}

/// One of the simulator's counters.
pub(crate) fn count(counter: u32) -> u64 {
    u64::from_ne_bytes(get_device_data(cl_device(), counter).unwrap().try_into().unwrap())
}

pub(crate) fn random(len: usize) -> Vec<u8> {
    std::iter::repeat_with(|| fastrand::u8(..)).take(len).collect()
}

pub(crate) fn page_size() -> usize {
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Fresh pages, which the process keeps until it ends.
pub(crate) fn pages(count: usize) -> NonNull<u8> {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    let address = unsafe { libc::mmap(null_mut(), count * page_size(), access, flags, -1, 0) };
    assert_ne!(address, libc::MAP_FAILED);
    NonNull::new(address.cast()).unwrap()
}

/// The warnings that `body` logs on this thread.
pub(crate) fn warnings(body: impl FnOnce()) -> Vec<String> {
    use tracing::span::{Attributes, Id, Record};

    struct Collector(Sender<String>);

    impl tracing::Subscriber for Collector {
        fn enabled(&self, metadata: &tracing::Metadata<'_>) -> bool {
            *metadata.level() == tracing::Level::WARN
        }

        fn event(&self, event: &tracing::Event<'_>) {
            self.0.send(format!("{event:?}")).unwrap();
        }

        fn new_span(&self, _: &Attributes<'_>) -> Id {
            Id::from_u64(1)
        }

        fn record(&self, _: &Id, _: &Record<'_>) {}
        fn record_follows_from(&self, _: &Id, _: &Id) {}
        fn enter(&self, _: &Id) {}
        fn exit(&self, _: &Id) {}
    }

    let (sender, receiver) = channel();
    tracing::subscriber::with_default(Collector(sender), body);
    receiver.try_iter().collect()
}
