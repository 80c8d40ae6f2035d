//! What a container or an unprivileged user is denied. Each test limits only itself.

use std::fs::{create_dir, write};

use memhal::ErrorKind;
use memhal::host::{Placement, residency};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::{seccomp, touched};
use crate::kernel::{address, figure};
use crate::{MIB, refused};

/// Filters and capabilities belong to a thread, and so end with this one.
pub(super) fn on_own_thread(test: fn()) {
    std::thread::spawn(test).join().unwrap();
}

/// Makes these system calls fail on the calling thread, as a container's profile does.
pub(super) fn deny(calls: &[libc::c_long]) {
    seccomp::forbid(calls, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn denied_policy_calls_fail_strict_placement_and_leave_preferred_unbound() {
    on_own_thread(|| {
        deny(&[libc::SYS_mbind, libc::SYS_move_pages]);
        let strict = Placement::node(1).alloc::<u8>(MIB);
        assert_eq!(refused(strict, ErrorKind::Unsupported, "in a container").call(), Some("mbind"));
        let preferred = touched(Placement::node(1).preferred(), 1);
        assert_eq!(preferred.unbound_reason().unwrap().code(), Some(libc::EPERM.into()));
        refused(residency(&preferred), ErrorKind::Unsupported, "in a container");
    });
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_node_outside_the_cpuset_is_refused_rather_than_left_out() {
    write("/sys/fs/cgroup/cgroup.subtree_control", "+cpuset").unwrap();
    create_dir("/sys/fs/cgroup/narrow").unwrap();
    write("/sys/fs/cgroup/narrow/cpuset.mems", "0-1").unwrap();
    write("/sys/fs/cgroup/narrow/cgroup.procs", "0").unwrap();
    let result = Placement::interleaved([1, 2]).alloc::<u8>(MIB);
    write("/sys/fs/cgroup/cgroup.procs", "0").unwrap();
    refused(result, ErrorKind::Unsupported, "cpuset denies it node 2; it allows 0-1");
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn locks_come_and_go_within_the_limit_and_the_error_gives_size_and_limit() {
    on_own_thread(|| {
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, sets).unwrap();
        let limit = Some(3 * MIB as u64);
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
        let [mut first, mut second, mut large] =
            [2, 2, 4].map(|size| Placement::anywhere().alloc::<u8>(size * MIB).unwrap());
        let locked =
            |mem: &memhal::Mem<u8>| (mem.has_locked_pages(), figure(address(mem), "Locked"));

        let words = "cannot lock 4194304 bytes: this process may lock 3145728 bytes";
        let error = refused(large.lock_pages(), ErrorKind::TooLarge, words);
        assert_eq!((error.requested(), error.limit()), (Some(4 * MIB), Some(3 * MIB)));
        assert_eq!(locked(&large), (false, 0));
        for _ in 0..2 {
            first.lock_pages().unwrap();
            assert_eq!(locked(&first), (true, 2 * MIB));
            refused(second.lock_pages(), ErrorKind::OutOfMemory, "ulimit -l");
            first.unlock_pages().unwrap();
            assert_eq!(locked(&first), (false, 0));
        }
        first.lock_pages().unwrap();
        drop(first);
        second.lock_pages().unwrap();
    });
}
