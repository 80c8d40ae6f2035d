//! The frame around every call: counting it, failing it on request, and judging the run.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::io::Write as _;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{env, fmt, process};

use crate::launch::{Driver, FAULT_VARIABLE, SEED_VARIABLE};
use crate::{
    Code, FAILURE_STATUS, Fault, Machine, Memory, Queues, Refusal, Result, Session, require,
};

thread_local! {
    pub(crate) static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// What sets one simulated driver apart from another.
pub trait Vendor: Sized + Send + 'static {
    /// Its names and profiles.
    const DRIVER: &'static Driver;
    /// Whether failed work stops the devices for good, or later work still runs.
    const FAILURE_IS_STICKY: bool;

    /// The driver's state for a profile, if there is one of that name.
    fn new(profile: &str) -> Option<Self>;

    /// The number of devices, and the bytes that each has.
    fn memory(&self) -> (usize, usize);

    /// Fails a call that the driver's state does not allow, such as one before initialisation.
    fn admit(&self, function: &str) -> Result;

    /// The number to return for an error. It may keep the reason for the caller to ask about.
    fn report(code: Code, function: &str, why: &str) -> i32;

    /// What it holds beyond memory, streams and events that has not been given back.
    fn leaks(&self) -> Vec<String>;

    /// Whether it can no longer confirm that work has ended, so that a correct program must leak.
    fn forces_leaks(&self) -> bool {
        false
    }

    /// A figure of its own that tests can ask for by name.
    fn count(&self, _what: &str) -> Option<u64> {
        None
    }
}

/// How a call takes part in a fault.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It fails with an internal error, and on a lost device.
    Plain,
    /// It fails as out of memory.
    Allocates,
    /// It gives something back. If it is made to fail, that one thing may leak.
    Releases,
    /// It works on a lost device too, as setting the current context does.
    Steady,
}

/// What has happened so far.
#[derive(Default)]
pub(crate) struct Ledger {
    calls: BTreeMap<&'static str, u64>,
    fault: Option<Fault>,
    faults: u64,
    excused_leaks: usize,
    violations: u64,
    is_shut_down: bool,
}

impl Ledger {
    pub(crate) fn next_work_fails(&mut self) -> bool {
        let Some(Fault::Work(left)) = &mut self.fault else { return false };
        *left -= 1;
        *left == 0 && self.fire().is_some()
    }

    /// The fault that strikes this call, if one does.
    fn next_call(&mut self, function: &'static str, role: Role) -> Option<Fault> {
        *self.calls.entry(function).or_default() += 1;
        match self.fault.as_mut()? {
            Fault::Sticky(_) if role == Role::Steady => None,
            Fault::Call(left) | Fault::Sticky(left) | Fault::Shutdown(left) => {
                *left -= 1;
                if *left == 0 { self.fire() } else { None }
            }
            Fault::Always(name) | Fault::Skip(name) if name == function => {
                self.faults += 1;
                self.fault.clone()
            }
            _ => None,
        }
    }

    fn fire(&mut self) -> Option<Fault> {
        self.faults += 1;
        self.fault.take()
    }
}

/// A simulated driver. [`simulator!`](crate::simulator!) declares the one in each library.
pub struct Simulator<V>(OnceLock<(u32, Mutex<Machine<V>>)>);

impl<V: Vendor> Simulator<V> {
    /// A driver that reads its settings from the environment when it is first called.
    #[expect(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    fn start() -> Machine<V> {
        let profile = env::var(V::DRIVER.profile_variable);
        let profile = profile.as_deref().unwrap_or(V::DRIVER.profiles[0].name);
        let vendor = V::new(profile);
        let vendor = vendor.unwrap_or_else(|| Self::quit(format_args!("no profile {profile:?}")));
        let seed = env::var(SEED_VARIABLE).map_or(Ok(1), |seed| seed.parse());
        let seed = seed.unwrap_or_else(|why| Self::quit(format_args!("{SEED_VARIABLE}: {why}")));
        let fault = env::var(FAULT_VARIABLE).ok().map(|fault| Self::parse(&fault));
        let (devices, total) = vendor.memory();
        let mut queues = Queues::default();
        queues.failure_is_sticky = V::FAILURE_IS_STICKY;
        Machine {
            memory: Memory::new(devices, total),
            queues,
            vendor,
            ledger: Ledger { fault, ..Ledger::default() },
            random: (seed != 0).then(|| fastrand::Rng::with_seed(seed)),
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Machine<V>> {
        let (owner, machine) = self.0.get_or_init(|| (process::id(), Mutex::new(Self::start())));
        if *owner != process::id() {
            Self::quit(format_args!("violation: a forked child called the driver"));
        }
        machine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the vendor's state, for a function that returns no code and so cannot fail.
    pub fn peek<T>(&self, read: impl FnOnce(&V) -> T) -> T {
        read(&self.lock().vendor)
    }

    /// Locks the machine for a function that returns no code, and so takes no part in a fault.
    pub fn session(&'static self) -> Session<V> {
        Session::new(self)
    }

    /// Runs one call of the driver, and returns its code.
    pub fn call(
        &'static self,
        function: &'static str,
        role: Role,
        body: impl FnOnce(&mut Session<V>) -> Result,
    ) -> i32 {
        let mut session = Session::new(self);
        let Err(refusal) = Self::attempt(&mut session, function, role, body) else { return 0 };
        if refusal.breaks_a_rule {
            session.ledger.violations += 1;
            Self::say(format_args!("violation in {function}: {}", refusal.why));
        }
        V::report(refusal.code, function, &refusal.why)
    }

    fn attempt(
        session: &mut Session<V>,
        function: &'static str,
        role: Role,
        body: impl FnOnce(&mut Session<V>) -> Result,
    ) -> Result {
        require!(!IN_HOST_FUNCTION.get(), "a host function called the driver");
        match session.ledger.next_call(function, role) {
            Some(Fault::Skip(_)) => return Ok(()),
            Some(Fault::Sticky(_)) => session.queues.lose(),
            Some(Fault::Shutdown(_)) => {
                session.ledger.is_shut_down = true;
                session.queues.lose();
            }
            Some(_) => {
                Self::say(format_args!("{function} is made to fail"));
                session.ledger.excused_leaks += usize::from(role == Role::Releases);
                let code = if role == Role::Allocates { Code::OutOfMemory } else { Code::Internal };
                return Err(Refusal::answer(code, "this call was made to fail"));
            }
            None => {}
        }
        if session.ledger.is_shut_down {
            return Err(Refusal::answer(Code::ShutDown, "the driver has shut down"));
        }
        session.vendor.admit(function)?;
        // A lost device still checks a release, so that freeing twice is caught.
        if !session.queues.is_lost || matches!(role, Role::Releases | Role::Steady) {
            body(session)?;
        }
        if session.queues.is_lost && role != Role::Steady {
            return Err(Refusal::answer(Code::WorkFailed, "the device was lost"));
        }
        Ok(())
    }

    /// Arms a [`Fault`], or none if the text is empty.
    ///
    /// # Safety
    ///
    /// `fault` is a C string.
    pub unsafe fn arm(&self, fault: *const c_char) {
        // SAFETY: the caller's terms.
        let fault = unsafe { CStr::from_ptr(fault) }.to_string_lossy();
        self.lock().ledger.fault = (!fault.is_empty()).then(|| Self::parse(&fault));
    }

    /// Counts the calls of a function, or all `calls`, `faults` acted out, `violations`, or `live`
    /// things that have not been given back, or gives a [figure of the vendor's](Vendor::count).
    ///
    /// # Safety
    ///
    /// `what` is a C string.
    pub unsafe fn count(&self, what: *const c_char) -> u64 {
        let machine = self.lock();
        // SAFETY: the caller's terms.
        match &*unsafe { CStr::from_ptr(what) }.to_string_lossy() {
            "calls" => machine.ledger.calls.values().sum(),
            "faults" => machine.ledger.faults,
            "violations" => machine.ledger.violations,
            "live" => Self::leaks(&machine).len() as u64,
            name => {
                let calls = machine.ledger.calls.get(name).copied();
                calls.or_else(|| machine.vendor.count(name)).unwrap_or(0)
            }
        }
    }

    /// Ends the process with [`FAILURE_STATUS`] if it broke a rule or leaked.
    pub fn judge(&self) {
        if self.0.get().is_none_or(|(owner, _)| *owner != process::id()) {
            return;
        }
        let machine = self.lock();
        let (leaks, violations) = (Self::leaks(&machine), machine.ledger.violations);
        // A lost device takes its memory with it.
        let may_leak = machine.queues.is_lost || machine.vendor.forces_leaks();
        if !may_leak && leaks.len() > machine.ledger.excused_leaks {
            let (count, some) = (leaks.len(), leaks[..leaks.len().min(8)].join(", "));
            Self::quit(format_args!("{count} leaked at exit, among them: {some}"));
        }
        if violations > 0 {
            Self::quit(format_args!("{violations} violations"));
        }
    }

    fn leaks(machine: &Machine<V>) -> Vec<String> {
        [machine.memory.leaks(), machine.queues.leaks(), machine.vendor.leaks()].concat()
    }

    fn parse(fault: &str) -> Fault {
        fault.parse().unwrap_or_else(|why| Self::quit(format_args!("{why}")))
    }

    fn say(message: fmt::Arguments<'_>) {
        let line = format!("simulated {}: {message}\n", V::DRIVER.name);
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    fn quit(message: fmt::Arguments<'_>) -> ! {
        Self::say(message);
        // SAFETY: it ends the process, and unlike `exit` may be called while that is under way.
        unsafe { libc::_exit(FAILURE_STATUS) }
    }
}

/// Writes a call's result through the pointer that the caller gave for it.
///
/// # Safety
///
/// `out` is null, or valid for a write.
pub unsafe fn put<T>(out: *mut T, value: T) -> Result {
    require!(!out.is_null(), "a pointer for a result is null");
    // SAFETY: the caller's terms.
    unsafe { out.write(value) };
    Ok(())
}

/// Declares a library's `SIMULATOR`, the functions through which a test controls it, and the
/// destructor that judges the run. That runs after every `atexit` handler.
#[macro_export]
macro_rules! simulator {
    ($vendor:ty) => {
        static SIMULATOR: $crate::Simulator<$vendor> = $crate::Simulator::new();

        #[used]
        #[unsafe(link_section = ".fini_array")]
        static JUDGE: extern "C" fn() = {
            extern "C" fn judge() {
                SIMULATOR.judge();
            }
            judge
        };

        #[unsafe(no_mangle)]
        unsafe extern "C" fn memhal_sim_arm(fault: *const std::ffi::c_char) {
            // SAFETY: a test passes a C string.
            unsafe { SIMULATOR.arm(fault) }
        }

        #[unsafe(no_mangle)]
        extern "C" fn memhal_sim_queue_failure(stream: usize) -> i32 {
            SIMULATOR.call("memhal_sim_queue_failure", $crate::Role::Plain, |session| {
                session.enqueue(stream, $crate::Work::Fail)
            })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn memhal_sim_count(what: *const std::ffi::c_char) -> u64 {
            // SAFETY: a test passes a C string.
            unsafe { SIMULATOR.count(what) }
        }
    };
}

/// Exports functions that return a code. Each runs in a [`Session`], in the [`Role`] named before
/// it, and its body may rely on the C caller for the validity of pointers.
#[macro_export]
macro_rules! export {
    ($(
        $role:ident fn $name:ident($session:ident $(, $arg:ident: $type:ty)* $(,)?) $body:block
    )*) => {$(
        #[unsafe(no_mangle)]
        #[allow(non_snake_case, unsafe_op_in_unsafe_fn)]
        unsafe extern "C" fn $name($($arg: $type),*) -> i32 {
            SIMULATOR.call(stringify!($name), $crate::Role::$role, |$session| $body)
        }
    )*};
}
