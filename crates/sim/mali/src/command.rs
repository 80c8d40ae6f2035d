//! What every command goes through: bans, mapped buffers, watched imports and made-up failures.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use opencl_sys::*;

use crate::buffer::{Buffer, Storage};
use crate::config::{Fault, Profile};
use crate::external::External;
use crate::import::Import;
use crate::layer::{Result, below, check, lock, require, violation};

pub(crate) static TRANSFERS: AtomicU64 = AtomicU64::new(0);

/// Whether the `lost-device` or the `unresponsive` fault has struck.
pub(crate) static IS_LOST: AtomicBool = AtomicBool::new(false);

/// Events that report a failure in place of completion. They are retained, so never reused.
static FAILED: Mutex<Vec<(usize, cl_int)>> = Mutex::new(Vec::new());

/// How a command uses a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    Write,
    /// A kernel may do either, so it is checked as a read.
    Kernel,
}

/// Refuses a command other than a kernel on an import, unless the extension is of version 1.1.0.
pub(crate) fn check_ban(buffer: &Buffer) -> Result {
    let allowed = buffer.storage.import.is_none() || Profile::get() == Profile::Version1_1;
    require(allowed, CL_INVALID_OPERATION)
}

/// The arguments that every enqueue call has.
#[derive(Clone, Copy)]
pub(crate) struct Command {
    pub(crate) queue: cl_command_queue,
    pub(crate) count: cl_uint,
    pub(crate) after: *const cl_event,
    pub(crate) event: *mut cl_event,
}

/// Calls an enqueue function of the driver below, with a [`Command`]'s queue and events.
macro_rules! enqueue {
    ($command:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let $crate::command::Command { queue, count, after, event } = $command;
        $crate::layer::check($crate::layer::below!($function(
            queue, $($argument,)* count, after, event
        )))
    }};
}

pub(crate) use enqueue;

impl Command {
    /// Checks the command's `uses`, and has `enqueue` pass it on.
    ///
    /// # Safety
    ///
    /// The fields are an application's arguments.
    pub(crate) unsafe fn submit(
        self,
        uses: &[(&Buffer, Use)],
        enqueue: impl FnOnce(Self) -> Result,
    ) -> Result {
        require(!IS_LOST.load(SeqCst), CL_INVALID_COMMAND_QUEUE)?;
        let mut imports: Vec<&Arc<Storage>> = Vec::new();
        for &(buffer, how) in uses {
            if how != Use::Kernel {
                check_ban(buffer)?;
            }
            if lock(&buffer.storage.mappings).iter().any(|it| it.writes || how == Use::Write) {
                violation("a command used a buffer that is mapped");
            }
            let storage = &buffer.storage;
            storage.external.iter().for_each(External::require_acquired);
            if storage.import.is_some() && !imports.iter().any(|it| Arc::ptr_eq(it, storage)) {
                imports.push(storage);
            }
        }
        if uses.iter().any(|&(_, how)| how != Use::Kernel) {
            TRANSFERS.fetch_add(1, SeqCst);
        }

        // SAFETY: the terms are the caller's.
        unsafe {
            if uses.iter().any(|(buffer, _)| buffer.storage.hollow) {
                return self.fail(CL_MEM_OBJECT_ALLOCATION_FAILURE);
            }
            let Some((last, others)) = imports.split_last() else { return enqueue(self) };
            let quiet = Self { event: null_mut(), ..self };
            for storage in &imports {
                storage.import.iter().for_each(Import::queue);
                quiet.call(storage, Import::start)?;
            }
            let queued = enqueue(quiet);
            for storage in others {
                quiet.call(storage, Import::finish)?;
            }
            // The application's event is the last one, so that it cannot act before the layer has.
            if queued.is_ok() { self } else { quiet }.call(last, Import::finish).and(queued)
        }
    }

    /// Has the queue call `step` on an import, as a native kernel.
    ///
    /// # Safety
    ///
    /// As for [`Self::submit`].
    unsafe fn call(self, storage: &Arc<Storage>, step: fn(&Import)) -> Result {
        type Call = (*const Storage, fn(&Import));

        unsafe extern "C" fn run(call: *mut c_void) {
            // SAFETY: it is the driver's copy of the `Call` below, which holds a count.
            let (storage, step) = unsafe {
                let (storage, step) = call.cast::<Call>().read_unaligned();
                (Arc::from_raw(storage), step)
            };
            storage.import.iter().for_each(step);
        }

        let mut call: Call = (Arc::into_raw(Arc::clone(storage)), step);
        let (call, size) = ((&raw mut call).cast(), size_of::<Call>());
        // SAFETY: the driver copies the arguments, and no buffer is among them.
        unsafe {
            enqueue!(self, clEnqueueNativeKernel(Some(run), call, size, 0, null(), null_mut()))
        }
    }

    /// Accepts the command, does nothing, and has its event end with `status`.
    ///
    /// # Safety
    ///
    /// As for [`Self::submit`].
    pub(crate) unsafe fn fail(self, status: cl_int) -> Result {
        // SAFETY: the terms are the caller's.
        unsafe {
            enqueue!(self, clEnqueueMarkerWithWaitList())?;
            let Some(&event) = self.event.as_ref() else { return Ok(()) };
            lock(&FAILED).push((event as usize, status));
            check(below!(clRetainEvent(event)))
        }
    }
}

fn failure(event: cl_event) -> Option<cl_int> {
    lock(&FAILED).iter().find(|&&(failed, _)| failed == event as usize).map(|&(_, status)| status)
}

fn is_unresponsive() -> bool {
    Fault::Unresponsive.is_on() && IS_LOST.load(SeqCst)
}

pub(crate) unsafe extern "C" fn marker(
    queue: cl_command_queue,
    count: cl_uint,
    after: *const cl_event,
    event: *mut cl_event,
) -> cl_int {
    if IS_LOST.load(SeqCst) {
        return CL_INVALID_COMMAND_QUEUE;
    }
    // SAFETY: the arguments are the application's.
    unsafe { below!(clEnqueueMarkerWithWaitList(queue, count, after, event)) }
}

pub(crate) unsafe extern "C" fn finish(queue: cl_command_queue) -> cl_int {
    if IS_LOST.load(SeqCst) {
        return CL_INVALID_COMMAND_QUEUE;
    }
    // SAFETY: the argument is the application's.
    unsafe { below!(clFinish(queue)) }
}

pub(crate) unsafe extern "C" fn event_info(
    event: cl_event,
    name: cl_event_info,
    room: usize,
    value: *mut c_void,
    needed: *mut usize,
) -> cl_int {
    if is_unresponsive() {
        return CL_OUT_OF_RESOURCES;
    }
    // SAFETY: the arguments are the application's, and the answer to this query is a `cl_int`.
    unsafe {
        let status = below!(clGetEventInfo(event, name, room, value, needed));
        if status == CL_SUCCESS
            && name == CL_EVENT_COMMAND_EXECUTION_STATUS
            && let Some(state @ &mut CL_COMPLETE) = value.cast::<cl_int>().as_mut()
        {
            *state = failure(event).unwrap_or(CL_COMPLETE);
        }
        status
    }
}

pub(crate) unsafe extern "C" fn wait(count: cl_uint, events: *const cl_event) -> cl_int {
    if is_unresponsive() {
        return CL_OUT_OF_RESOURCES;
    }
    // SAFETY: the arguments are the application's, and the list is read only once it is accepted.
    unsafe {
        match below!(clWaitForEvents(count, events)) {
            CL_SUCCESS if (0..count as usize).any(|i| failure(*events.add(i)).is_some()) => {
                CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
            }
            status => status,
        }
    }
}
