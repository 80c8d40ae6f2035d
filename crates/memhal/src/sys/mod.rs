//! Locks, threads, forks and the CPU's copy loops. Nothing here knows a device.

mod backoff;
pub(crate) mod cores;
pub(crate) mod exit;
pub(crate) mod file;
pub(crate) mod fork;
pub(crate) mod host_function;
pub(crate) mod jobs;
mod leak;
mod memcpy;
mod memset;
pub(crate) mod rank;
mod spin_lock;
pub(crate) mod sync;
mod task_queue;
pub(crate) mod thread_pool;
mod user_code;
mod wait_list;
mod worker;

pub(crate) use backoff::Backoff;
pub(crate) use leak::leak;
pub(crate) use memcpy::{Stores, prefetch};
pub(crate) use memset::{fault_in, fill};
pub(crate) use spin_lock::SpinLock;
pub(crate) use task_queue::TaskQueue;
pub(crate) use user_code::run_user_code;
pub(crate) use wait_list::{Position, WaitList};
pub(crate) use worker::{AtExit, Role, Step, Worker, run_in_background};
