//! Filters on the system calls of this thread, and of those that it starts. The simulators' tests use them too.

use libc::{SECCOMP_RET_ALLOW, c_long, sock_filter, sock_fprog};

// Classic BPF, which libc does not name on Android.
pub(crate) const LOAD: u16 = 0x20;
pub(crate) const SKIP_UNLESS: u16 = 0x15;
pub(crate) const RETURN: u16 = 0x06;

/// An instruction, its operand, and how many of the next ones it skips.
pub(crate) type Step = (u16, u32, u8);

pub(crate) const LOAD_CALL: Step = (LOAD, 0, 0);
pub(crate) const ALLOW: Step = (RETURN, SECCOMP_RET_ALLOW, 0);

/// Gives each of `calls` the `verdict`, and allows all others.
pub(crate) fn forbid(calls: &[c_long], verdict: u32) {
    let checks =
        calls.iter().flat_map(|&call| [(SKIP_UNLESS, call as u32, 1), (RETURN, verdict, 0)]);
    install([LOAD_CALL].into_iter().chain(checks).chain([ALLOW]));
}

pub(crate) fn install(steps: impl IntoIterator<Item = Step>) {
    let mut filter: Vec<_> =
        steps.into_iter().map(|(code, k, jf)| sock_filter { code, jt: 0, jf, k }).collect();
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which outlives the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}
