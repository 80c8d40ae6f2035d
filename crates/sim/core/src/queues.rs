//! Streams and events: what is queued, what must come before what, and what the host knows.
//!
//! Work is numbered from 1 on each stream. A [`Clock`] says how much of each stream is sure to be
//! over. An access is remembered until the host has *seen* it end, not merely until it has run, so
//! a missing wait is caught whatever order the work happens to take.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::pages::pointer;
use crate::{Area, Code, Refusal, Result, require};

/// A stream holds this much work before it starts some unasked, and remembers as many accesses.
const DEPTH: usize = 4096;

type Clock = BTreeMap<usize, u64>;

/// A place in a stream.
#[derive(Clone)]
pub struct Point {
    /// The stream.
    pub stream: usize,
    pub(crate) count: u64,
    /// What is over on other streams once it is reached.
    after: Clock,
}

/// Something that a stream does. Areas say where the bytes really are.
pub enum Work {
    /// Copies rows.
    Copy {
        /// Where to.
        dst: Area,
        /// Where from.
        src: Area,
    },
    /// Writes these bytes over and over along each row.
    Fill(Area, Vec<u8>),
    /// Waits for another stream.
    Wait(Point),
    /// Waits until the test passes on the 32 bits at an address, and this value.
    WaitValue(usize, u32, fn(u32, u32) -> bool),
    /// Calls a host function with its argument.
    Call(unsafe extern "C" fn(*mut c_void), usize),
    /// Notes the time.
    Mark(Arc<OnceLock<Instant>>),
    /// Fails.
    Fail,
}

impl Work {
    /// What it touches, and whether it writes there.
    pub(crate) fn accesses(&self) -> impl Iterator<Item = (Area, bool)> + use<> {
        let (written, read) = match *self {
            Work::Copy { dst, src } => (Some(dst), Some(src)),
            Work::Fill(dst, _) => (Some(dst), None),
            _ => (None, None),
        };
        written.map(|area| (area, true)).into_iter().chain(read.map(|area| (area, false)))
    }

    /// Moves the bytes, if it is a copy or a fill.
    pub(crate) fn perform(&self) {
        match self {
            Work::Copy { dst, src } => dst.rows().zip(src.rows()).for_each(|(to, from)| {
                // SAFETY: both were located, and freeing either before now breaks a rule and fails.
                unsafe { pointer(to).copy_from(pointer(from), dst.width) }
            }),
            Work::Fill(dst, pattern) => dst.rows().for_each(|row| {
                // SAFETY: as above.
                let row = unsafe { std::slice::from_raw_parts_mut(pointer(row), dst.width) };
                let mut filled = pattern.len();
                row[..filled].copy_from_slice(pattern);
                while filled < row.len() {
                    let more = filled.min(row.len() - filled);
                    row.copy_within(..more, filled);
                    filled += more;
                }
            }),
            _ => {}
        }
    }
}

/// An in-order queue.
#[derive(Default)]
pub struct Stream {
    /// The context that made it.
    pub context: usize,
    /// The vendor's flags.
    pub flags: u32,
    /// Whether work is being captured rather than queued.
    pub is_capturing: bool,
    /// Whether it belongs to its context, so that nobody has to destroy it.
    pub is_default: bool,
    pub(crate) is_destroyed: bool,
    /// Whether a thread is seeing to its host functions.
    pub(crate) has_worker: bool,
    /// The number of work that failed, until that is reported.
    pub(crate) failed: Option<u64>,
    /// The number of the last work that waits for the host.
    pub(crate) last_gate: u64,
    pub(crate) done: u64,
    pub(crate) pending: VecDeque<Work>,
    /// Where each pending host function stands.
    pub(crate) calls: VecDeque<Point>,
    after: Clock,
    unseen: VecDeque<(u64, Area, bool)>,
}

/// A marker that can be recorded in a stream.
#[derive(Default)]
pub struct Event {
    /// The context that made it.
    pub context: usize,
    /// The vendor's flags.
    pub flags: u32,
    /// Where it was last recorded.
    pub point: Option<Point>,
    /// Whether that was in a graph.
    pub is_captured: bool,
    /// When it was reached.
    pub time: Arc<OnceLock<Instant>>,
    pub(crate) polls: u32,
}

/// Work that failed on the device.
#[derive(Clone, Copy)]
pub struct Failure {
    /// The stream that ran it.
    pub stream: usize,
    /// That stream's context.
    pub context: usize,
}

/// Every stream and event.
#[derive(Default)]
pub struct Queues {
    pub(crate) streams: BTreeMap<usize, Stream>,
    events: BTreeMap<usize, Event>,
    handles: usize,
    /// Whether failed work stops every stream for good.
    pub(crate) failure_is_sticky: bool,
    /// Whether that has happened.
    pub is_lost: bool,
    /// Work that failed without stopping everything, for the vendor to act on and take away.
    pub failures: Vec<Failure>,
}

impl Queues {
    /// A handle that has never been given out, and that faults if it is dereferenced.
    pub fn new_handle(&mut self) -> usize {
        self.handles += 1;
        0x5151 << 48 | self.handles << 4
    }

    /// Adds a stream, and returns its handle.
    pub fn create_stream(&mut self, context: usize, flags: u32, is_default: bool) -> usize {
        let handle = self.new_handle();
        self.streams.insert(handle, Stream { context, flags, is_default, ..Stream::default() });
        handle
    }

    /// A stream that has not been destroyed.
    pub fn stream(&mut self, handle: usize) -> Result<&mut Stream> {
        let stream = self.streams.get_mut(&handle).filter(|stream| !stream.is_destroyed);
        stream.ok_or_else(|| Refusal::violation(Code::BadHandle, "it is not a live stream"))
    }

    /// The streams that pass `test`, with those that were destroyed with work to do.
    pub fn streams_where(&self, test: impl Fn(&Stream) -> bool) -> Vec<usize> {
        self.streams.iter().filter(|(_, stream)| test(stream)).map(|(&handle, _)| handle).collect()
    }

    /// Destroys a stream. Its work still runs.
    pub fn destroy_stream(&mut self, handle: usize) -> Result {
        self.stream(handle)?.is_destroyed = true;
        self.streams.retain(|_, it| {
            !(it.is_destroyed
                && it.pending.is_empty()
                && it.unseen.is_empty()
                && it.failed.is_none())
        });
        Ok(())
    }

    /// Adds an event, and returns its handle.
    pub fn create_event(&mut self, context: usize, flags: u32) -> usize {
        let handle = self.new_handle();
        self.events.insert(handle, Event { context, flags, ..Event::default() });
        handle
    }

    /// An event that has not been destroyed.
    pub fn event(&mut self, handle: usize) -> Result<&mut Event> {
        let event = self.events.get_mut(&handle);
        event.ok_or_else(|| Refusal::violation(Code::BadHandle, "it is not a live event"))
    }

    /// Destroys an event, and says where it was last recorded.
    pub fn destroy_event(&mut self, handle: usize) -> Result<Option<Point>> {
        self.event(handle)?;
        Ok(self.events.remove(&handle).and_then(|event| event.point))
    }

    /// Records an event behind all that a stream holds.
    pub fn record(&mut self, event: usize, stream: usize) -> Result {
        let (time, is_captured) = (Arc::new(OnceLock::new()), self.stream(stream)?.is_capturing);
        let &mut Event { context, flags, .. } = self.event(event)?;
        self.push(stream, Work::Mark(Arc::clone(&time)))?;
        let point = Some(self.tail(stream)).filter(|_| !is_captured);
        *self.event(event)? = Event { context, flags, point, is_captured, time, polls: 0 };
        Ok(())
    }

    /// The place behind all that a stream holds.
    pub fn tail(&self, stream: usize) -> Point {
        let (count, after) = self.streams.get(&stream).map_or_else(Default::default, |it| {
            (it.done + it.pending.len() as u64, it.after.clone())
        });
        Point { stream, count, after }
    }

    /// Whether the work before `point` has run, whether or not the host knows.
    pub fn has_run(&self, point: &Point) -> bool {
        self.streams.get(&point.stream).is_none_or(|stream| stream.done >= point.count)
    }

    pub(crate) fn push(&mut self, handle: usize, work: Work) -> Result {
        if self.stream(handle)?.is_capturing {
            return Ok(());
        }
        let mut here = self.tail(handle);
        here.after.insert(handle, here.count);
        for (area, writes) in work.accesses() {
            self.require_ordered(area, writes, &here.after)?;
        }
        let number = here.count + 1;
        let stream = self.stream(handle)?;
        stream.unseen.extend(work.accesses().map(|(area, writes)| (number, area, writes)));
        stream.unseen.drain(..stream.unseen.len().saturating_sub(DEPTH));
        match &work {
            Work::Wait(point) => {
                for (&other, &count) in point.after.iter().chain([(&point.stream, &point.count)]) {
                    let known = stream.after.entry(other).or_default();
                    *known = count.max(*known);
                }
            }
            Work::WaitValue(..) => stream.last_gate = number,
            Work::Call(..) => {
                stream.last_gate = number;
                stream.calls.push_back(here);
            }
            _ => {}
        }
        stream.pending.push_back(work);
        let overflow = (stream.pending.len() > DEPTH).then_some(stream.done + 1);
        if let Some(count) = overflow {
            self.advance(handle, count);
        }
        Ok(())
    }

    /// Fails if `area` is in use by work that the host has not seen end.
    pub(crate) fn require_idle(&self, area: Area, writes: bool) -> Result {
        self.require_ordered(area, writes, &Clock::new())
    }

    fn require_ordered(&self, area: Area, writes: bool, after: &Clock) -> Result {
        for (handle, stream) in &self.streams {
            let over = after.get(handle).copied().unwrap_or(0);
            let mut unordered = stream.unseen.iter().rev().take_while(|access| access.0 > over);
            let clash = unordered.find(|access| (writes || access.2) && access.1.overlaps(&area));
            let verb = |writes| if writes { "writes" } else { "reads" };
            require!(
                clash.is_none(),
                "a race: it {} or frees memory that queued work {}, with no wait between them",
                verb(writes),
                verb(clash.is_some_and(|access| access.2))
            );
        }
        Ok(())
    }

    /// Runs a stream as far as `count`, with what that waits for. False if the host holds it up.
    pub(crate) fn advance(&mut self, handle: usize, count: u64) -> bool {
        while !self.is_lost {
            let Some(stream) = self.streams.get_mut(&handle).filter(|it| it.done < count) else {
                break;
            };
            match stream.pending.front() {
                None => break,
                Some(Work::Call(..)) => return false,
                Some(&Work::Wait(Point { stream: other, count, .. })) => {
                    if !self.advance(other, count) {
                        return false;
                    }
                }
                Some(&Work::WaitValue(address, value, test)) => {
                    // SAFETY: the address was located, and is aligned. The CPU may be writing it.
                    let word = unsafe { AtomicU32::from_ptr(pointer(address).cast()) };
                    if !test(word.load(Ordering::Acquire), value) {
                        return false;
                    }
                }
                Some(Work::Mark(time)) => drop(time.set(Instant::now())),
                Some(Work::Fail) if self.failure_is_sticky => self.lose(),
                Some(Work::Fail) => {
                    stream.failed = Some(stream.done + 1);
                    self.failures.push(Failure { stream: handle, context: stream.context });
                }
                Some(work) => work.perform(),
            }
            self.pop(handle);
        }
        true
    }

    pub(crate) fn pop(&mut self, handle: usize) {
        if let Some(stream) = self.streams.get_mut(&handle) {
            stream.done += u64::from(stream.pending.pop_front().is_some());
        }
    }

    /// The host has seen `point` reached, and so everything before it.
    pub fn observe(&mut self, point: &Point) {
        for (handle, &count) in point.after.iter().chain([(&point.stream, &point.count)]) {
            if let Some(stream) = self.streams.get_mut(handle) {
                stream.unseen.drain(..stream.unseen.partition_point(|access| access.0 <= count));
            }
        }
    }

    /// Abandons all queued work.
    pub(crate) fn lose(&mut self) {
        self.is_lost = true;
        for stream in self.streams.values_mut() {
            stream.pending.clear();
            stream.calls.clear();
            stream.unseen.clear();
        }
    }

    /// Destroys a context's streams and events, and says which their owners still held.
    pub fn reset(&mut self, context: usize) -> Vec<String> {
        let lost = self.describe(|of| of == context);
        self.streams.retain(|_, stream| stream.context != context);
        self.events.retain(|_, event| event.context != context);
        lost
    }

    pub(crate) fn leaks(&self) -> Vec<String> {
        self.describe(|_| true)
    }

    fn describe(&self, context: impl Fn(usize) -> bool) -> Vec<String> {
        let streams = self.streams.values().filter(|it| !it.is_destroyed && !it.is_default);
        let streams = streams.filter(|it| context(it.context)).map(|_| "a stream".into());
        let events = self.events.values().filter(|it| context(it.context));
        streams.chain(events.map(|_| "an event".into())).collect()
    }
}
