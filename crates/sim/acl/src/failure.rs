//! Who hears of a failed task, and when.
//!
//! By default the stream runs on. Its next synchronise returns the error, once, and no call on an
//! event ever does. The runtime calls the failure callbacks when it collects the task: an A2 does
//! that before the stream goes on, and an older chip only in a wait for that stream or for a timed
//! event on it.
//!
//! In stop-on-failure mode, every later wait, query and submission in the context returns the
//! error at once, while the context's other streams run on.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char};

use sim_core::{Code, Failure, Point, Refusal, Result, export, require};

use crate::abi::*;
use crate::context::{current, live};
use crate::stream::own_stream;
use crate::{SIMULATOR, Session};

#[derive(Default)]
pub(crate) struct State {
    /// One for each name. Registering under a name again replaces its callback.
    callbacks: BTreeMap<CString, aclrtExceptionInfoCallback>,
    /// Failed tasks that the callbacks have not heard of.
    uncollected: Vec<Failure>,
    in_stop_mode: BTreeSet<aclrtContext>,
    stopped: BTreeSet<aclrtContext>,
}

impl State {
    pub(crate) fn has_stopped_a_context(&self) -> bool {
        !self.stopped.is_empty()
    }

    fn notify(&self, device: usize, code: aclError) {
        for callback in self.callbacks.values() {
            let mut info = aclrtExceptionInfo { device: device as u32, code: code as u32 };
            // SAFETY: whoever registered the callback vouched for it.
            unsafe { callback(&mut info) }
        }
    }
}

/// Fails if a task has failed in `context`, and it is in stop-on-failure mode.
pub(crate) fn check_running(acl: &mut Session, context: aclrtContext) -> Result {
    for failure in std::mem::take(&mut acl.queues.failures) {
        let always_stops = acl.vendor.profile.stops_on_failure;
        let state = &mut acl.vendor.failures;
        state.uncollected.push(failure);
        if always_stops || state.in_stop_mode.contains(&failure.context) {
            state.stopped.insert(failure.context);
        }
    }
    if acl.vendor.profile.halts_at_failures {
        collect(acl, |_| true);
    }
    if acl.vendor.failures.stopped.contains(&context) {
        return Err(Refusal::answer(Code::WorkFailed, "a failed task has stopped the context"));
    }
    Ok(())
}

fn collect(acl: &mut Session, is_due: impl Fn(&Failure) -> bool) {
    let uncollected = &mut acl.vendor.failures.uncollected;
    for failure in uncollected.extract_if(.., |it| is_due(it)).collect::<Vec<_>>() {
        if let Ok(context) = live(acl, failure.context) {
            acl.vendor.failures.notify(context.device, ACL_ERROR_RT_SYS_DMA);
        }
    }
}

/// Runs the work before `point`, unless its context has stopped or stops on the way.
fn run_until(acl: &mut Session, context: aclrtContext, point: &Point) -> Result {
    check_running(acl, context)?;
    acl.run_until(point)?;
    check_running(acl, context)
}

pub(crate) fn wait_for_stream(acl: &mut Session, stream: aclrtStream) -> Result {
    let context = acl.queues.stream(stream)?.context;
    let tail = acl.queues.tail(stream);
    run_until(acl, context, &tail)?;
    collect(acl, |failure| failure.stream == stream);
    acl.drain(stream)
}

pub(crate) fn wait_for_event(acl: &mut Session, event: aclrtEvent) -> Result {
    let event = acl.queues.event(event)?;
    require!(!event.is_captured, "it waits for an event that was captured into a graph");
    let Some(point) = event.point.clone() else { return Ok(()) };
    let (context, is_timed) = (event.context, event.flags & ACL_EVENT_TIME_LINE != 0);
    if is_timed && !acl.vendor.profile.halts_at_failures && !acl.queues.has_run(&point) {
        // The real wait soon gives up polling, and waits behind all that the stream holds.
        let tail = acl.queues.tail(point.stream);
        run_until(acl, context, &tail)?;
    }
    run_until(acl, context, &point)?;
    if is_timed {
        collect(acl, |failure| failure.stream == point.stream);
    }
    acl.queues.observe(&point);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aclrtGetDeviceIdFromExceptionInfo(info: *const aclrtExceptionInfo) -> u32 {
    // SAFETY: the caller passes on what its callback was given.
    unsafe { (*info).device }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aclrtGetErrorCodeFromExceptionInfo(info: *const aclrtExceptionInfo) -> u32 {
    // SAFETY: as above.
    unsafe { (*info).code }
}

export! {
    Plain fn rtRegTaskFailCallbackByModule(
        acl, module: *const c_char, callback: aclrtExceptionInfoCallback,
    ) {
        acl.vendor.failures.callbacks.insert(CStr::from_ptr(module).into(), callback);
        Ok(())
    }

    // The whole process has this one slot.
    Plain fn aclrtSetExceptionInfoCallback(acl, callback: aclrtExceptionInfoCallback) {
        acl.vendor.failures.callbacks.insert(c"ASCENDCL".into(), callback);
        Ok(())
    }

    Plain fn aclrtExceptionInfoCallbackRegister(acl, callback: aclrtExceptionInfoCallback) {
        let name = CString::new(format!("{callback:p}")).unwrap_or_default();
        acl.vendor.failures.callbacks.insert(name, callback);
        Ok(())
    }

    // It changes the stream's whole context, for good.
    Plain fn aclrtSetStreamFailureMode(acl, stream: aclrtStream, mode: u64) {
        own_stream(acl, stream)?;
        if mode == ACL_STOP_ON_FAILURE {
            let context = current(acl)?.handle;
            acl.vendor.failures.in_stop_mode.insert(context);
        }
        Ok(())
    }

    // The runtime's monitor thread warns of low memory through the failure callbacks too.
    Plain fn memhal_sim_warn_of_low_memory(acl, device: usize) {
        acl.vendor.failures.notify(device, ACL_ERROR_RT_DEVICE_OOM);
        Ok(())
    }
}
