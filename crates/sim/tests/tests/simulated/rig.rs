//! Running a test's body on a simulated machine.
//!
//! [`Scenario::new`] takes the body. In the test's own process it only returns, and the test then
//! starts the binary again for each [`Setup`]; there the same test comes to the same call, which
//! runs the body and exits.

use std::ffi::{CString, OsString, c_char};
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt as _;
use std::process::{self, Command, ExitStatus};
use std::{env, fmt, ptr, thread};

use libloading::Library;
use memhal::{Device, Result};
use sim_core::launch::{ACL, CUDA, Driver, FAULT_VARIABLE, Profile, SEED_VARIABLE};
use sim_core::{FAILURE_STATUS, Fault};

const BACKEND_VARIABLE: &str = "MEMHAL_TEST_BACKEND";
const CASE_VARIABLE: &str = "MEMHAL_TEST_CASE";
const SECONDS_ALLOWED: u32 = 120;

pub(crate) const BOTH: [&Driver; 2] = [&ACL, &CUDA];

/// A simulated machine, and what the body is told.
#[derive(Clone)]
pub(crate) struct Setup {
    driver: &'static Driver,
    profile: Profile,
    variables: Vec<(&'static str, OsString)>,
}

impl Setup {
    pub(crate) fn new(driver: &'static Driver, name: &'static str) -> Self {
        let profile = driver.profile(name).unwrap_or(Profile { name, about: "", lacks: &[] });
        Self { driver, profile, variables: Vec::new() }
    }

    /// The most able machine of a driver.
    pub(crate) fn best(driver: &'static Driver) -> Self {
        Self::new(driver, driver.profiles[0].name)
    }

    pub(crate) fn every(driver: &'static Driver) -> impl Iterator<Item = Self> {
        driver.profiles.iter().map(move |profile| Self::new(driver, profile.name))
    }

    pub(crate) fn lacking(mut self, functions: &'static [&'static str]) -> Self {
        self.profile.lacks = functions;
        self
    }

    pub(crate) fn with(mut self, variable: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((variable, value.into()));
        self
    }

    pub(crate) fn case(self, case: impl fmt::Display) -> Self {
        self.with(CASE_VARIABLE, case.to_string())
    }

    pub(crate) fn seed(self, seed: u64) -> Self {
        self.with(SEED_VARIABLE, seed.to_string())
    }

    pub(crate) fn fault(self, fault: Fault) -> Self {
        self.with(FAULT_VARIABLE, fault.to_string())
    }

    /// Adds another driver's machine to the same process.
    pub(crate) fn beside(mut self, other: &Self) -> Self {
        self.variables.extend(other.environment());
        self
    }

    pub(crate) fn environment(&self) -> [(&'static str, OsString); 2] {
        let binary = env::current_exe().unwrap();
        self.driver.environment(&self.profile, binary.parent().unwrap()).unwrap()
    }
}

/// The body of the test that is running.
pub(crate) struct Scenario {
    test: String,
}

impl Scenario {
    pub(crate) fn new(body: impl FnOnce(&Sim) -> Result<()>) -> Self {
        let Ok(backend) = env::var(BACKEND_VARIABLE) else {
            return Self { test: thread::current().name().unwrap().to_owned() };
        };
        // SAFETY: it only sets a timer, which ends a process that hangs.
        unsafe { libc::alarm(SECONDS_ALLOWED) };
        let case = env::var(CASE_VARIABLE).unwrap_or_default();
        body(&Sim { driver: Driver::of(&backend).unwrap(), case }).unwrap();
        eprintln!("{FINISHED}");
        process::exit(0)
    }

    pub(crate) fn run(&self, setup: &Setup) -> Outcome {
        let mut words = emulator();
        words.push(env::current_exe().unwrap().into());
        let output = Command::new(&words[0])
            .args(&words[1..])
            .args(["--exact", &self.test, "--nocapture"])
            .env_remove(FAULT_VARIABLE)
            .env(BACKEND_VARIABLE, setup.driver.backend)
            .envs(setup.environment())
            .envs(setup.variables.iter().cloned())
            .output()
            .unwrap();
        let (driver, profile) = (setup.driver.name, setup.profile.name);
        Outcome {
            setup: format!("simulated {driver} {profile} {:?}", setup.variables),
            status: output.status,
            log: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    #[track_caller]
    pub(crate) fn passes_on(&self, setups: impl IntoIterator<Item = Setup>) {
        for setup in setups {
            self.run(&setup).assert_passed();
        }
    }

    #[track_caller]
    pub(crate) fn passes_on_both(&self) {
        self.passes_on(BOTH.map(Setup::best));
    }

    #[track_caller]
    pub(crate) fn passes_everywhere(&self) {
        self.passes_on(BOTH.into_iter().flat_map(Setup::every));
    }
}

/// The command through which cargo started this binary, if any. It must start it again too.
pub(crate) fn emulator() -> Vec<OsString> {
    let target = format!("{}_UNKNOWN_LINUX_GNU", env::consts::ARCH.to_uppercase());
    let runner = env::var(format!("CARGO_TARGET_{target}_RUNNER")).unwrap_or_default();
    runner.split_whitespace().map(OsString::from).collect()
}

const FINISHED: &str = "the body ran to its end";

/// How a process ended, and what it printed.
pub(crate) struct Outcome {
    setup: String,
    status: ExitStatus,
    pub(crate) log: String,
}

impl Outcome {
    /// The thread that frees memory outlives a panic in a destructor, so only the log shows one.
    pub(crate) fn has_passed(&self) -> bool {
        self.status.success() && self.log.contains(FINISHED) && !self.log.contains("panicked at")
    }

    #[track_caller]
    pub(crate) fn assert_passed(&self) {
        assert!(self.has_passed(), "{self}");
    }

    /// The simulator failed the run, and its reason has these words.
    #[track_caller]
    pub(crate) fn assert_caught(&self, words: &str) {
        let is_caught = self.status.code() == Some(FAILURE_STATUS) && self.log.contains(words);
        assert!(is_caught, "expected {words:?} from {self}");
    }

    pub(crate) fn has_faulted(&self) -> bool {
        self.status.signal() == Some(libc::SIGSEGV)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}\n{}", self.setup, self.status, self.log)
    }
}

/// The simulated driver in this process, as a test and as another library see it.
pub(crate) struct Sim {
    driver: &'static Driver,
    pub(crate) case: String,
}

impl Sim {
    pub(crate) fn backend(&self) -> &'static str {
        self.driver.backend
    }

    pub(crate) fn open(&self, ordinal: usize) -> Result<Device> {
        Device::open(&format!("{}:{ordinal}", self.backend()))
    }

    /// Starts the same body in a second process, as `case` on the machine `profile`. That process has the
    /// other end of the socket as its standard input.
    pub(crate) fn start_peer(&self, case: &str, profile: &str) -> (process::Child, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut words = emulator();
        words.extend(env::args_os());
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .env(CASE_VARIABLE, case)
            .env(self.driver.profile_variable, profile);
        (command.stdin(OwnedFd::from(theirs)).spawn().unwrap(), ours)
    }

    /// The backend's own device, whose values are dropped at once and on the calling thread.
    pub(crate) fn open_raw(&self, ordinal: usize) -> Result<Box<dyn hal::Allocator>> {
        if self.backend() == ACL.backend {
            hal_ascend::open(ordinal)
        } else {
            hal_cuda::open(ordinal)
        }
    }

    /// Whichever of the two belongs to this driver.
    pub(crate) fn either<T>(&self, on_acl: T, on_cuda: T) -> T {
        if self.backend() == ACL.backend { on_acl } else { on_cuda }
    }

    /// # Safety
    ///
    /// `F` is the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: it is the simulator, which is kept loaded; the caller knows the type.
        unsafe {
            let path = env::var_os(self.driver.library_variable).unwrap();
            let library = ManuallyDrop::new(Library::new(path).unwrap());
            *library.get::<F>(name).unwrap()
        }
    }

    pub(crate) fn arm(&self, fault: impl Into<Option<Fault>>) {
        let text = CString::new(fault.into().map(|it| it.to_string()).unwrap_or_default()).unwrap();
        // SAFETY: that is its type, and it only reads the string.
        unsafe {
            self.function::<unsafe extern "C" fn(*const c_char)>("memhal_sim_arm")(text.as_ptr())
        }
    }

    /// See `sim_core::Simulator::count`.
    pub(crate) fn count(&self, what: &str) -> u64 {
        type Count = unsafe extern "C" fn(*const c_char) -> u64;
        let what = CString::new(what).unwrap();
        // SAFETY: that is its type, and it only reads the string.
        unsafe { self.function::<Count>("memhal_sim_count")(what.as_ptr()) }
    }

    /// Calls the driver directly, and returns its code. The arguments must suit the function.
    pub(crate) fn try_call<const N: usize>(&self, name: &str, arguments: [usize; N]) -> i32 {
        type Call = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> i32;
        let [a, b, c, d, e, f] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
        // SAFETY: both of Linux's 64-bit ABIs pass six integers or pointers in registers, and a
        // function ignores the registers, and the upper halves, that it does not take.
        unsafe { self.function::<Call>(name)(a, b, c, d, e, f) }
    }

    #[track_caller]
    pub(crate) fn call<const N: usize>(&self, name: &str, arguments: [usize; N]) {
        assert_eq!(self.try_call(name, arguments), 0, "{name}");
    }

    /// Calls a function that writes a handle or an address through its first argument.
    #[track_caller]
    pub(crate) fn create(&self, name: &str, [second, third]: [usize; 2]) -> usize {
        let mut handle = 0;
        self.call(name, [out(&mut handle), second, third]);
        handle
    }

    /// Starts the driver and makes a device current, as another library would.
    pub(crate) fn enter(&self, device: usize) -> usize {
        if self.backend() == ACL.backend {
            self.try_call("aclInit", [0]);
            self.call("aclrtSetDevice", [device]);
        } else {
            self.call("cuInit", [0]);
            self.call("cuCtxSetCurrent", [self.create("cuDevicePrimaryCtxRetain", [device, 0])]);
        }
        self.current_context()
    }

    /// Undoes one [`enter`](Self::enter).
    pub(crate) fn leave(&self, device: usize) {
        self.call(self.either("aclrtResetDevice", "cuDevicePrimaryCtxRelease"), [device]);
    }

    /// Zero if this thread has none.
    pub(crate) fn current_context(&self) -> usize {
        let mut context = 0;
        self.try_call(
            self.either("aclrtGetCurrentContext", "cuCtxGetCurrent"),
            [out(&mut context)],
        );
        context
    }
}

/// An argument through which the driver may write to `place`.
pub(crate) fn out<T: ?Sized>(place: &mut T) -> usize {
    ptr::from_mut(place).expose_provenance()
}

/// Bytes that differ from call to call.
pub(crate) fn noise(len: usize) -> Vec<u8> {
    // A prime period is as good as fresh bytes throughout, and quick in a debug build.
    let mut period = [0; 1021];
    fastrand::fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}
