//! What ACL's error codes mean to a caller.

use hal::{Error, ErrorKind};

use super::sys::*;

const TASK_FAILED: &str = "a task failed on the device";
pub(crate) const WAS_RESET: &str =
    "another library reset the device, which destroyed its memory and streams";

/// The error for `code`, with the message that ACL left for this thread.
#[cold]
pub(super) fn error(call: &'static str, code: aclError, recent: Option<String>) -> Error {
    let (kind, meaning) = match meaning(code) {
        (ErrorKind::Driver, _) if reports_a_task(call, code) => {
            (ErrorKind::DeviceLost, TASK_FAILED)
        }
        _ if call == "aclrtSetCurrentContext" && code == ACL_ERROR_RT_PARAM_INVALID => {
            (ErrorKind::DeviceLost, WAS_RESET)
        }
        known => known,
    };
    // ACL's messages run over several indented lines.
    let recent = recent.unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
    let error = if recent.is_empty() {
        Error::new(kind, meaning)
    } else {
        Error::new(kind, format!("{meaning}; ACL says \"{recent}\""))
    };
    error.with_call(call, code)
}

/// The error for a function that this release does not export.
#[cold]
pub(super) fn absent(call: &'static str) -> Error {
    Error::unsupported(format!("this release of CANN has no {call}; install a newer one"))
}

/// The error for a task that ACL's failure callback told of, with its code where ACL gives that.
#[cold]
pub(crate) fn failed_task(code: Option<aclError>) -> Error {
    let Some(code) = code else { return Error::new(ErrorKind::DeviceLost, TASK_FAILED) };
    let meaning = match meaning(code) {
        (ErrorKind::DeviceLost, meaning) => meaning,
        _ => TASK_FAILED,
    };
    Error::new(ErrorKind::DeviceLost, meaning).with_call("aclrtExceptionInfoCallback", code)
}

/// Whether the error shows that the device's default context has been destroyed.
pub(crate) fn is_reset(error: &Error) -> bool {
    let is_about_the_context =
        is(error, ACL_ERROR_RT_CONTEXT_NULL) || is(error, ACL_ERROR_RT_PARAM_INVALID);
    is_about_the_context && error.kind() == ErrorKind::DeviceLost
}

/// Whether ACL answered `code`.
pub(crate) fn is(error: &Error, code: aclError) -> bool {
    error.code() == Some(code.into())
}

/// Whether a wait gave one of the runtime's own errors. ACL may report a failed task only once, and
/// to any waiter, so one that is not understood must not be taken for a passing refusal.
fn reports_a_task(call: &str, code: aclError) -> bool {
    const OF_THE_RUNTIME: std::ops::Range<aclError> = 507_000..507_899;
    const HARMLESS: [aclError; 2] = [ACL_ERROR_RT_END_OF_SEQUENCE, ACL_ERROR_RT_MODEL_ABORT_NORMAL];
    call.starts_with("aclrtSynchronize")
        && OF_THE_RUNTIME.contains(&code)
        && !HARMLESS.contains(&code)
}

fn meaning(code: aclError) -> (ErrorKind, &'static str) {
    use ErrorKind::*;
    match code {
        ACL_ERROR_BAD_ALLOC | ACL_ERROR_RT_MEMORY_ALLOCATION | ACL_ERROR_RT_DEVICE_OOM => {
            (OutOfMemory, "out of memory")
        }
        ACL_ERROR_RT_NO_EVENT_RESOURCE => (OutOfMemory, "the device has no event left"),
        ACL_ERROR_RT_NO_STREAM_RESOURCE => {
            (OutOfMemory, "the device has no stream left; drop some, or share them")
        }
        ACL_ERROR_API_NOT_SUPPORT
        | ACL_ERROR_FEATURE_UNSUPPORTED
        | ACL_ERROR_RT_FEATURE_NOT_SUPPORT => (Unsupported, "this chip or its driver cannot do it"),
        ACL_ERROR_COMPILING_STUB_MODE => (
            Unavailable,
            "it is a link stub, not the runtime; take CANN's devlib and stub folders off the \
             library path",
        ),
        ACL_ERROR_RT_NO_DEVICE => (Unavailable, super::NO_DEVICE),
        ACL_ERROR_RT_DEV_SETUP_ERROR => {
            (Unavailable, "the device did not start; see whether another container holds it")
        }
        ACL_ERROR_UNINITIALIZE => (DeviceLost, "ACL has been finalised"),
        // Every call that needs a context is made with the device's bound.
        ACL_ERROR_RT_CONTEXT_NULL => (DeviceLost, WAS_RESET),
        ACL_ERROR_RT_LOST_HEARTBEAT | ACL_ERROR_RT_SOCKET_CLOSE => {
            (DeviceLost, "the device has stopped answering")
        }
        ACL_ERROR_RT_DEVICE_TASK_ABORT | ACL_ERROR_RT_STREAM_ABORT => {
            (DeviceLost, "another library aborted the queued work")
        }
        ACL_ERROR_RT_DEVICE_MEM_ERROR..=ACL_ERROR_RT_LINK_ERROR | ACL_ERROR_RT_L3_PORT_ERROR => {
            (DeviceLost, "the device's memory or link has a fault")
        }
        // ACL runs on after a failed task and does not say what it damaged, so nothing is trusted.
        ACL_ERROR_RT_SYS_DMA => (DeviceLost, "a copy failed on the device"),
        ACL_ERROR_RT_TASK_TIMEOUT
        | ACL_ERROR_RT_MODEL_EXECUTE
        | ACL_ERROR_RT_AICPU_INTERNAL_ERROR
        | ACL_ERROR_RT_CCU_TIMEOUT
        | ACL_ERROR_RT_CCU_EXCEPTION
        | ACL_ERROR_RT_AICORE_TIMEOUT..=ACL_ERROR_RT_AICPU_EXCEPTION
        | ACL_ERROR_RT_VECTOR_CORE_TIMEOUT..=ACL_ERROR_RT_VECTOR_CORE_TRAP_EXCEPTION => {
            (DeviceLost, "a kernel failed or timed out on the device")
        }
        ACL_ERROR_RT_END_OF_SEQUENCE | ACL_ERROR_RT_MODEL_ABORT_NORMAL => (
            Driver,
            "a model on the stream stopped early, without a fault; the call can be repeated",
        ),
        ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED => (
            Unsupported,
            "the memory is registered with ACL already, which allows that once in a process",
        ),
        ACL_ERROR_INVALID_FILE | ACL_ERROR_PARSE_FILE => {
            (InvalidArgument, "ACL cannot read the file as a configuration in JSON")
        }
        ACL_ERROR_RT_STREAM_CONTEXT => {
            (InvalidArgument, "the stream does not belong to the device's default context")
        }
        ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT => {
            (Driver, "ACL does not allow it while a graph is being captured")
        }
        _ => (Driver, "ACL refused"),
    }
}

#[cfg(test)]
mod tests {
    use hal::ErrorKind::{self, DeviceLost, Driver};

    fn kind(call: &'static str, code: i32) -> ErrorKind {
        super::error(call, code, None).kind()
    }

    #[test]
    fn an_unknown_runtime_error_loses_the_device_only_when_a_wait_gives_it() {
        assert_eq!(kind("aclrtSynchronizeEvent", 507_001), DeviceLost);
        assert_eq!(kind("aclrtMemcpyAsync", 507_001), Driver);
        assert_eq!(kind("aclrtSynchronizeStream", 100_000), Driver);
    }

    #[test]
    fn a_model_that_stops_early_does_not_lose_the_device() {
        for code in [507_005, 507_023] {
            assert_eq!(kind("aclrtSynchronizeStream", code), Driver, "{code}");
        }
    }

    #[test]
    fn aborts_and_faults_lose_the_device_whichever_call_gives_them() {
        for code in [107_022, 107_023, 507_900, 507_901, 507_914, 507_915, 507_916] {
            assert_eq!(kind("aclrtMemcpyAsync", code), DeviceLost, "{code}");
        }
    }

    #[test]
    fn a_bad_parameter_shows_a_reset_only_when_it_is_the_context() {
        let is_reset = |call, code| super::is_reset(&super::error(call, code, None));
        assert!(is_reset("aclrtSetCurrentContext", 107_000));
        assert!(is_reset("aclrtMalloc", 107_002));
        assert!(!is_reset("aclrtMemcpyAsync", 107_000));
    }
}
