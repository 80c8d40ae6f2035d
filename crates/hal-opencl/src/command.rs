//! One enqueued command, and its `cl_event`.

use std::ptr::{self, NonNull};

use hal::Result;
use opencl3::event::{CL_COMPLETE, CL_EVENT_COMMAND_EXECUTION_STATUS, CL_PROFILING_COMMAND_END};
use opencl3::types::{cl_event, cl_int};

use crate::driver::{self, Driver, call, query};
use crate::handle::{ClEvent, Handle};
use crate::library::Functions;

/// Calls a `clEnqueue…` function and returns a [`Command`]. Leave out the queue and event arguments.
macro_rules! enqueue {
    ($queue:expr, $function:ident($($argument:expr),* $(,)?)) => {
        enqueue!($queue, $function($($argument),*), after 0, std::ptr::null())
    };
    ($queue:expr, $function:ident($($argument:expr),*), after $count:expr, $events:expr) => {
        $crate::command::Command::new($queue.driver, stringify!($function), |functions, event| {
            Some(functions.$function?($queue.raw(), $($argument,)* $count, $events, event))
        })
    };
}

pub(crate) use enqueue;

/// A command that the driver has accepted.
pub(crate) struct Command {
    event: Handle<ClEvent>,
    call: &'static str,
}

/// What the driver says of a command.
pub(crate) enum Status {
    Running,
    /// It has completed or failed, and no longer uses any memory.
    Ended(Result<()>),
}

impl Command {
    /// The body of [`enqueue!`].
    ///
    /// # Safety
    ///
    /// As for [`Driver::call`], and `enqueue` passes the event pointer on to the driver.
    pub(crate) unsafe fn new(
        driver: Driver,
        call: &'static str,
        enqueue: impl FnOnce(&Functions, *mut cl_event) -> Option<cl_int>,
    ) -> Result<Self> {
        let mut event = ptr::null_mut();
        // SAFETY: the terms are the caller's, and the reference to the new event is ours.
        unsafe {
            driver.call(call, |functions| enqueue(functions, &raw mut event))?;
            let event = NonNull::new(event).ok_or_else(|| driver::null_handle_error(call))?;
            Ok(Self { event: Handle::new(driver, event), call })
        }
    }

    /// The event to put in a wait list, or `None` if the command has ended. Some drivers never start
    /// a command that waits for one that has already failed.
    pub(crate) fn event_to_wait_for(&self) -> Option<cl_event> {
        match self.status() {
            Ok(Status::Ended(_)) => None,
            Ok(Status::Running) | Err(_) => Some(self.event.raw()),
        }
    }

    /// Asks the driver. After an error it is unknown whether the command still runs.
    pub(crate) fn status(&self) -> Result<Status> {
        let (driver, event) = (self.event.driver, self.event.raw());
        // SAFETY: the event is live.
        let status: cl_int =
            unsafe { query!(driver, clGetEventInfo(event, CL_EVENT_COMMAND_EXECUTION_STATUS)) }?;
        Ok(match status {
            CL_COMPLETE => Status::Ended(Ok(())),
            1.. => Status::Running,
            failure => Status::Ended(Err(driver::error(self.call, failure))),
        })
    }

    /// Blocks until the command has ended, and returns its result.
    pub(crate) fn wait(&self) -> Result<()> {
        loop {
            // SAFETY: the list is one live event.
            let waited = unsafe { call!(self.event.driver, clWaitForEvents(1, &self.event.raw())) };
            // The command's own status names the cause, where the wait says only that there is one.
            match self.status()? {
                Status::Ended(result) => return result,
                Status::Running => waited?,
            }
            std::thread::yield_now();
        }
    }

    /// Waits for a command of a profiling queue, and returns when it ended: nanoseconds on the
    /// device's clock.
    pub(crate) fn end_time(&self) -> Result<u64> {
        self.wait()?;
        let (driver, event) = (self.event.driver, self.event.raw());
        // SAFETY: the event is live.
        unsafe { query!(driver, clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_END)) }
    }
}
