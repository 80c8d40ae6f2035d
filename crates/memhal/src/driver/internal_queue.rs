//! The private queues that blocking operations run on.

use hal::{Memcpy, Priority, QueueOptions, Result};

use super::{Drained, Queue, RawDevice};
use crate::sys::{self, host_function};

/// Queues beyond this many are destroyed once idle.
const MOST_IDLE: usize = 16;

/// A queue that one blocking operation has to itself, so that it waits for no other work.
pub(crate) struct InternalQueue<'a> {
    device: &'a RawDevice,
    backend: Box<dyn Memcpy>,
}

impl RawDevice {
    /// Runs `work` on an internal queue, and [finishes](InternalQueue::finish) that.
    pub(crate) fn run(&self, work: impl FnOnce(Queue<'_>) -> Result<()>) -> Result<()> {
        let queue = InternalQueue::take(self)?;
        let queued = work(queue.get());
        let finished = queue.finish();
        // An error that has lost the device must not hide behind one that invites a retry.
        if self.unproven_work().is_some() { finished.and(queued) } else { queued.and(finished) }
    }
}

impl<'a> InternalQueue<'a> {
    pub(crate) fn take(device: &'a RawDevice) -> Result<Self> {
        host_function::check()?;
        device.frees().activity().note_use();
        let idle = device.idle_queues.lock().pop();
        let backend = match idle {
            Some(backend) => backend,
            None => {
                // A thread waits for this work, so a copy kernel should not queue behind others.
                let mut options = QueueOptions::default();
                options.priority = Priority::High;
                device.create_queue(options)?
            }
        };
        Ok(Self { device, backend })
    }

    pub(crate) fn get(&self) -> Queue<'_> {
        Queue { device: self.device, backend: &*self.backend }
    }

    /// Waits for all its work, and gives the queue back.
    ///
    /// After an error, that work has ended unless the device has [`RawDevice::unproven_work`].
    pub(crate) fn finish(self) -> Result<()> {
        let result = match self.get().drain() {
            Drained::Clean => Ok(()),
            Drained::AfterFailure(error) => Err(error),
            Drained::Unproven(error) => {
                sys::leak(self.backend);
                return Err(error);
            }
        };
        let mut idle = self.device.idle_queues.lock();
        if idle.len() < MOST_IDLE {
            idle.push(self.backend);
        }
        result
    }
}
