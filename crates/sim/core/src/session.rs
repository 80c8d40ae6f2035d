//! One call's hold on the simulated machine, and everything that may have to wait.

use std::ops::{Deref, DerefMut};
use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use crate::pages::pointer;
use crate::simulator::{IN_HOST_FUNCTION, Ledger};
use crate::{
    Area, Code, Memory, Point, Queues, Refusal, Registration, Result, Simulator, Space, Vendor,
    Work, require,
};

/// A wait that lasts this long is taken for a deadlock.
const PATIENCE: Duration = Duration::from_secs(60);
/// How often a held-up stream is looked at again.
const TICK: Duration = Duration::from_micros(500);
/// An event is reached on this poll, unless the seed is kinder.
const POLLS: u32 = 4;

/// Everything that a simulated driver knows.
pub struct Machine<V> {
    /// The memory of all the devices.
    pub memory: Memory,
    /// Their streams and events.
    pub queues: Queues,
    /// What is the vendor's own.
    pub vendor: V,
    pub(crate) ledger: Ledger,
    /// With none, nothing runs that need not.
    pub(crate) random: Option<fastrand::Rng>,
}

/// The machine, locked for one call. Other threads get in only while it waits.
pub struct Session<V: Vendor> {
    simulator: &'static Simulator<V>,
    guard: Option<MutexGuard<'static, Machine<V>>>,
}

impl<V: Vendor> Deref for Session<V> {
    type Target = Machine<V>;

    fn deref(&self) -> &Machine<V> {
        self.guard.as_ref().unwrap_or_else(|| unreachable!("only `unlocked` lets go"))
    }
}

impl<V: Vendor> DerefMut for Session<V> {
    fn deref_mut(&mut self) -> &mut Machine<V> {
        self.guard.as_mut().unwrap_or_else(|| unreachable!("only `unlocked` lets go"))
    }
}

impl<V: Vendor> Session<V> {
    pub(crate) fn new(simulator: &'static Simulator<V>) -> Self {
        Self { simulator, guard: Some(simulator.lock()) }
    }

    fn unlocked(&mut self, action: impl FnOnce()) {
        self.guard = None;
        action();
        self.guard = Some(self.simulator.lock());
    }

    /// Queues `work`, which must not race with any other.
    pub fn enqueue(&mut self, stream: usize, mut work: Work) -> Result {
        if let Work::Copy { dst, src } = &work {
            require!(!dst.overlaps(src), "the two ends of the copy overlap");
        }
        if work.accesses().next().is_some() && self.ledger.next_work_fails() {
            work = Work::Fail;
        }
        let is_call = matches!(work, Work::Call(..));
        self.queues.push(stream, work)?;
        if is_call && !std::mem::replace(&mut self.queues.stream(stream)?.has_worker, true) {
            let simulator = self.simulator;
            std::thread::spawn(move || Self::new(simulator).run_host_functions(stream));
        }
        Ok(())
    }

    /// Does a copy or fill at once, in no stream's order.
    pub fn perform(&mut self, work: Work) -> Result {
        if let Work::Copy { dst, src } = &work {
            require!(!dst.overlaps(src), "the two ends of the copy overlap");
        }
        work.accesses().try_for_each(|(area, writes)| self.queues.require_idle(area, writes))?;
        work.perform();
        Ok(())
    }

    /// Blocks until the work before `point` has run. The host learns nothing from it.
    pub fn run_until(&mut self, point: &Point) -> Result {
        self.run_to(point.stream, point.count)
    }

    /// Blocks until `point` is reached. It fails if the work before it in its stream did.
    pub fn reach(&mut self, point: &Point) -> Result {
        self.run_until(point)?;
        self.queues.observe(point);
        let failed = self.queues.streams.get(&point.stream).and_then(|stream| stream.failed);
        if self.queues.is_lost || failed.is_some_and(|number| number <= point.count) {
            return Err(Refusal::answer(Code::WorkFailed, "queued work failed"));
        }
        Ok(())
    }

    /// Blocks until a stream is empty, and reports a failure of its work once.
    pub fn drain(&mut self, handle: usize) -> Result {
        let is_capturing = self.queues.streams.get(&handle).is_some_and(|it| it.is_capturing);
        require!(!is_capturing, "it waits for a stream that is being captured");
        let tail = self.queues.tail(handle);
        self.reach(&tail).inspect_err(|_| {
            self.queues.streams.entry(handle).and_modify(|stream| stream.failed = None);
        })
    }

    /// Whether an event has been reached. Asking often enough gets it there.
    pub fn poll(&mut self, event: usize) -> Result<bool> {
        let is_early = self.random.as_mut().is_some_and(|random| random.u8(..8) == 0);
        let event = self.queues.event(event)?;
        require!(!event.is_captured, "it queries an event that was captured into a graph");
        event.polls += 1;
        let is_due = is_early || event.polls >= POLLS;
        let Some(point) = event.point.clone() else { return Ok(true) };
        Ok(self.poll_point(&point, is_due))
    }

    /// Whether `point` has been reached, after running the work before it if that `is_due`.
    pub fn poll_point(&mut self, point: &Point, is_due: bool) -> bool {
        let reached = self.queues.has_run(point)
            || (is_due && self.queues.advance(point.stream, point.count));
        if reached {
            self.queues.observe(point);
        }
        reached
    }

    /// Blocks while any stream waits for the host, as a driver's free may. It is no fence: the host
    /// learns nothing from it.
    pub fn outwait_stalls(&mut self) -> Result {
        for handle in self.queues.streams_where(|stream| stream.last_gate > stream.done) {
            let gate = self.queues.streams.get(&handle).map_or(0, |stream| stream.last_gate);
            self.run_to(handle, gate)?;
        }
        Ok(())
    }

    /// Frees the allocation at `address`, which must be idle and in one of `spaces`.
    pub fn free(&mut self, address: usize, spaces: &[Space]) -> Result {
        self.queues.require_idle(self.memory.allocation(address, spaces)?, true)?;
        self.memory.remove(address);
        Ok(())
    }

    /// Ends a registration, whose memory must be idle.
    pub fn unregister(&mut self, registration: Registration) -> Result {
        self.queues.require_idle(registration.area, true)?;
        self.memory.unregister(registration)
    }

    /// Takes whole mappings, which must be idle, out of a reserved range.
    pub fn unmap(&mut self, address: usize, len: usize) -> Result {
        if let Some((start, range)) = self.memory.region_at(address) {
            self.queues.require_idle(Area::flat(range.backing + (address - start), len), true)?;
        }
        self.memory.unmap(address, len)
    }

    fn run_to(&mut self, stream: usize, count: u64) -> Result {
        self.run_ahead();
        let began = Instant::now();
        while !self.queues.advance(stream, count) {
            require!(began.elapsed() < PATIENCE, "a deadlock: it has waited for {PATIENCE:?}");
            self.unlocked(|| std::thread::sleep(TICK));
        }
        Ok(())
    }

    /// Lets some streams overtake the one that is waited for.
    fn run_ahead(&mut self) {
        let Machine { queues, random: Some(random), .. } = &mut **self else { return };
        let mut busy = queues.streams_where(|stream| !stream.pending.is_empty());
        random.shuffle(&mut busy);
        for handle in busy {
            if random.u8(..4) == 0 {
                let count = random.u64(..=queues.tail(handle).count);
                queues.advance(handle, count);
            }
        }
    }

    /// Drives a stream to each of its host functions and calls it, since a program may wait for
    /// one without calling the driver.
    fn run_host_functions(mut self, handle: usize) {
        IN_HOST_FUNCTION.set(true);
        while let Some(stream) = self.queues.streams.get_mut(&handle) {
            let Some(before) = stream.calls.pop_front() else {
                stream.has_worker = false;
                return;
            };
            while !self.queues.advance(handle, before.count) {
                self.unlocked(|| std::thread::sleep(TICK));
            }
            let next = self.queues.streams.get(&handle).and_then(|stream| stream.pending.front());
            if let Some(&Work::Call(function, argument)) = next {
                self.queues.observe(&before);
                // SAFETY: the caller of the driver vouched for the function and its argument.
                self.unlocked(|| unsafe { function(pointer(argument).cast()) });
                self.queues.pop(handle);
            }
        }
    }
}
