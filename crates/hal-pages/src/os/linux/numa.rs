//! The memory-policy system calls, which neither libc nor rustix wraps.

use std::ffi::{c_long, c_ulong};
use std::ops::Range;

use hal::{Error, ErrorKind, Result};
use rustix::io::Errno;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::error::syscall_error;
use super::mapping::Mapping;
use crate::os::Policy;

const MPOL_PREFERRED: c_ulong = 1;
const MPOL_BIND: c_ulong = 2;
const MPOL_INTERLEAVE: c_ulong = 3;
/// `MPOL_MF_STRICT | MPOL_MF_MOVE`: move the pages that break the policy, or fail.
const MOVE_OR_FAIL: c_ulong = 1 | 2;

/// The most nodes that a kernel can be built for.
const MAX_NODES: usize = 1024;
const WORD: usize = c_ulong::BITS as usize;

impl Mapping {
    /// Sets the policy of the whole pages in `range`.
    pub(crate) fn set_policy(&self, range: Range<usize>, policy: Policy<'_>) -> Result<()> {
        let (mode, nodes, flags) = match &policy {
            Policy::Prefer(node) => (MPOL_PREFERRED, std::slice::from_ref(node), 0),
            Policy::Bind(node) => (MPOL_BIND, std::slice::from_ref(node), MOVE_OR_FAIL),
            Policy::Interleave(nodes) => (MPOL_INTERLEAVE, *nodes, 0),
            Policy::BindInterleaved(nodes) => (MPOL_INTERLEAVE, *nodes, MOVE_OR_FAIL),
        };
        let mut mask: [c_ulong; MAX_NODES / WORD] = [0; MAX_NODES / WORD];
        for &node in nodes {
            if let Some(word) = mask.get_mut(node as usize / WORD) {
                *word |= 1 << (node as usize % WORD);
            }
        }
        let (start, size) = (self.at(range.start), range.len());
        // SAFETY: the kernel reads one bit fewer than it is told, which is all of `mask`. A policy
        // changes neither contents nor access.
        numa_syscall("mbind", || unsafe {
            libc::syscall(libc::SYS_mbind, start, size, mode, mask.as_ptr(), MAX_NODES + 1, flags)
        })
    }
}

/// Writes the node of the page at each address, or a negative number for one that is not in RAM.
pub(crate) fn nodes_of(pages: &[usize], nodes: &mut [i32]) -> Result<()> {
    let count = pages.len().min(nodes.len());
    let (pages, nodes) = (pages.as_ptr(), nodes.as_mut_ptr());
    let this_process: c_long = 0;
    let targets: *const i32 = std::ptr::null();
    let flags: c_long = 0;
    // SAFETY: both arrays have `count` entries. With no targets, nothing moves or is touched.
    numa_syscall("move_pages", || unsafe {
        libc::syscall(libc::SYS_move_pages, this_process, count, pages, targets, nodes, flags)
    })
}

fn numa_syscall(name: &'static str, syscall: impl FnOnce() -> c_long) -> Result<()> {
    // Android's filter answers these calls by killing the application.
    if cfg!(target_os = "android") {
        return Err(Error::unsupported("Android has no NUMA placement"));
    }
    if syscall() >= 0 {
        return Ok(());
    }
    let errno = Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL);
    let error = match errno {
        Errno::NOSYS => Error::unsupported("this kernel has no NUMA placement"),
        Errno::PERM | Errno::ACCESS => Error::unsupported(
            "the system denies this process NUMA calls; in a container, grant CAP_SYS_NICE or \
             allow them in its seccomp profile",
        ),
        Errno::IO | Errno::NOMEM => Error::new(
            ErrorKind::OutOfMemory,
            "the node is full, or the pages are pinned elsewhere",
        ),
        _ => return Err(syscall_error(name, errno)),
    };
    Err(error.with_call(name, errno.raw_os_error()))
}

/// Keeps the calling thread on `cpus`.
pub(crate) fn set_affinity(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    for &cpu in cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU) {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|errno| match errno {
        Errno::INVAL => Error::unsupported("it has no processor that this process may use"),
        _ => syscall_error("sched_setaffinity", errno),
    })
}
