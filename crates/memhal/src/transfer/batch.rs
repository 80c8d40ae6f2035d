//! Many flat copies as one piece of work on a stream, with plain slices staged on the way.
//!
//! Most memory is a block of one of a few large buffers. So the copies are grouped by the two buffers
//! that they lie in, and each group is one batched copy for the backend.

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;

use hal::{Access, Piece, Result, Support};
use smallvec::SmallVec;

use super::cpu_access::end_cpu_access;
use super::executor::CANNOT_QUEUE;
use super::observe::Observation;
use super::slices::StagedSlices;
use super::{Op, Route, StreamContext, Submission, Target, execute, facts};
use crate::driver::RawBuffer;
use crate::order::{Queued, Use};
use crate::pool::Slab;
use crate::shape::{Bounds, Shape};
use crate::storage::Span;

const CANNOT_STAGE: &str = "the slice is over 4 MiB, staging is full, or the device cannot queue a copy into this memory; use Device::upload_async, or try again when earlier uploads have ended";

/// The addresses of a group's two buffers.
type Key = (usize, usize);

fn key(dst: &RawBuffer, src: &RawBuffer) -> Key {
    (ptr::from_ref(dst).addr(), ptr::from_ref(src).addr())
}

/// The buffer that a group reads.
enum Source<'a> {
    Memory(&'a RawBuffer),
    Staging(Arc<Slab>),
}

struct Group<'a> {
    dst: &'a RawBuffer,
    src: Source<'a>,
    route: Route,
    /// The ends of its first copy, which give it its label.
    first: [Span<'a>; 2],
    pieces: SmallVec<[Piece; 1]>,
}

#[derive(Default)]
struct Groups<'a> {
    all: SmallVec<[Group<'a>; 1]>,
    /// Finds the groups, once there are several. The last one used is tried first.
    index: HashMap<Key, usize>,
    last: usize,
}

/// Copies that are being gathered. None is queued before [`submit`](Self::submit).
pub(crate) struct Batch<'a> {
    stream: &'a StreamContext,
    is_capturing: bool,
    submission: Submission<'a>,
    groups: Groups<'a>,
    slices: StagedSlices<'a>,
    has_untracked: bool,
    /// The copies that the stream cannot queue.
    blocking: Vec<Op<'a>>,
}

impl<'a> Batch<'a> {
    #[inline]
    pub(crate) fn new(stream: &'a StreamContext) -> Result<Self> {
        Ok(Self {
            stream,
            is_capturing: stream.timeline.is_capturing()?,
            submission: Submission::begin(stream),
            groups: Groups::default(),
            slices: StagedSlices::default(),
            has_untracked: false,
            blocking: Vec::new(),
        })
    }

    /// After an error, the batch is only dropped.
    pub(crate) fn add<T>(&mut self, dst: Span<'a>, src: Span<'a>) -> Result<()> {
        if dst.size() != src.size() || dst.shares_region(src) {
            Op::flat::<T>(dst, src)?;
        }
        dst.check(Access::Write)?;
        src.check(Access::Read)?;
        let is_upload = src.region().is_none() && dst.region().is_some();
        let is_queued = match is_upload {
            _ if dst.size() == 0 => true,
            true => self.add_slice(dst, src)?,
            false => self.add_memory(dst, src)?,
        };
        if !is_queued {
            self.stream.timeline.check_not_capturing("make a blocking copy on a stream")?;
            self.stream.check_may_block(if is_upload { CANNOT_STAGE } else { CANNOT_QUEUE })?;
            self.blocking.push(Op::flat::<T>(dst, src)?);
        }
        Ok(())
    }

    /// Returns false if the stream cannot queue the copy.
    fn add_memory(&mut self, dst: Span<'a>, src: Span<'a>) -> Result<bool> {
        let device = self.stream.device();
        let (Some(to), Some(from)) = (dst.buffer_on(device), src.buffer_on(device)) else {
            return Ok(false);
        };
        let piece = Piece { dst: dst.offset(), src: src.offset(), len: dst.size() };
        // Between two buffers, whether a copy is queued depends only on its alignment.
        let is_aligned = (piece.dst | piece.src) & (device.info().copy_alignment - 1) == 0;
        let route = match self.groups.find(to, from) {
            Some(group) if is_aligned => Some(group.route),
            _ => facts::copy_reach(self.stream, dst, src, &Shape::Flat(piece.len)).queued_route(),
        };
        let Some(route) = route else { return Ok(false) };
        self.acquire(src, Use::Read)?;
        self.acquire(dst, dst.usage_writing(piece.len))?;
        self.groups.push(to, from, piece, || (Source::Memory(from), route, [dst, src]));
        Ok(true)
    }

    /// Copies the slice into staging. Returns false if the stream cannot queue it from there.
    fn add_slice(&mut self, dst: Span<'a>, src: Span<'a>) -> Result<bool> {
        let (device, size) = (self.stream.device(), src.size());
        // A graph would go on reading the staging after it had been reused.
        if self.is_capturing || !dst.is_on(device) || facts::refuses(self.stream, dst) {
            return Ok(false);
        }
        let staging = self.stream.pool.pool().staging();
        let (Some(to), Some(from), Some((slab, offset))) =
            (dst.buffer_on(device), src.slice_address(), self.slices.reserve(staging, size))
        else {
            return Ok(false);
        };
        let staged = slab.buffer();
        if device.copy_support(to.place(dst.offset()), staged.place(offset)) != Support::Queued {
            return Ok(false);
        }
        let piece = Piece { dst: dst.offset(), src: offset, len: size };
        let source = || (Source::Staging(Arc::clone(slab)), Route::Staged, [dst, src]);
        self.groups.push(to, staged, piece, source);
        // SAFETY: the offset is that of the reserved bytes, and the batch holds the slice's borrow.
        unsafe {
            let address = slab.address().add(offset);
            self.slices.add(address, from, size);
        }
        self.acquire(dst, dst.usage_writing(size)).map(|()| true)
    }

    #[inline]
    fn acquire(&mut self, span: Span<'a>, usage: Use) -> Result<()> {
        if self.is_capturing {
            Submission::check_capturable(span)?;
        }
        self.has_untracked |= span.tracked().is_none();
        self.submission.acquire(span, usage)?;
        end_cpu_access(span, usage.access())
    }

    /// Queues all that the stream can, and then makes the other copies.
    pub(crate) fn submit(&mut self) -> Result<()> {
        let Self { stream, groups: Groups { all: groups, .. }, .. } = self;
        if self.has_untracked {
            // Untracked memory can be named twice.
            let bounds = Bounds { dst: usize::MAX, src: usize::MAX, element: 1 };
            groups.iter().try_for_each(|group| Shape::pieces(&group.pieces, bounds).map(drop))?;
        }
        if !groups.is_empty() {
            self.slices.write();
            // SAFETY: the stream is ordered after the work on every end, and they and the staging get a
            // fence. In a graph there are only untracked ends.
            let queued = groups.iter().try_for_each(|group| unsafe { group.queue(stream) });
            if !self.is_capturing {
                let fence = self.submission.release(Queued::of(&queued));
                self.slices.release_after(&fence);
            }
            queued.and_then(|()| stream.device().check())?;
        }
        self.blocking.iter().try_for_each(|op| execute(op, Target::Stream(stream)))
    }
}

impl<'a> Groups<'a> {
    #[inline]
    fn find(&mut self, dst: &RawBuffer, src: &RawBuffer) -> Option<&mut Group<'a>> {
        if self.all.get(self.last)?.key() != key(dst, src) {
            self.last = *self.index.get(&key(dst, src))?;
        }
        self.all.get_mut(self.last)
    }

    /// Adds `piece` to the group of its buffers, which `describe` describes if it is new.
    #[inline]
    fn push(
        &mut self,
        dst: &'a RawBuffer,
        src: &RawBuffer,
        piece: Piece,
        describe: impl FnOnce() -> (Source<'a>, Route, [Span<'a>; 2]),
    ) {
        if let Some(group) = self.find(dst, src) {
            return group.push(piece);
        }
        if let Some(last) = self.all.get(self.last) {
            self.index.insert(last.key(), self.last);
            self.index.insert(key(dst, src), self.all.len());
        }
        let (src, route, first) = describe();
        self.last = self.all.len();
        self.all.push(Group { dst, src, route, first, pieces: [piece].into() });
    }
}

impl Group<'_> {
    #[inline]
    fn src(&self) -> &RawBuffer {
        match &self.src {
            Source::Memory(buffer) => buffer,
            Source::Staging(slab) => slab.buffer(),
        }
    }

    #[inline]
    fn key(&self) -> Key {
        key(self.dst, self.src())
    }

    #[inline]
    fn push(&mut self, piece: Piece) {
        match self.pieces.last_mut() {
            Some(last) if (last.dst + last.len, last.src + last.len) == (piece.dst, piece.src) => {
                last.len += piece.len;
            }
            _ => self.pieces.push(piece),
        }
    }

    /// # Safety
    ///
    /// The terms of use of [`hal::Memcpy`] hold for its pieces.
    unsafe fn queue(&self, stream: &StreamContext) -> Result<()> {
        let (origin, shape) = match *self.pieces {
            [piece] => (piece, Shape::Flat(piece.len)),
            ref pieces => (Piece { dst: 0, src: 0, len: 0 }, Shape::Pieces(pieces.into())),
        };
        let observation =
            Observation::begin(stream.pool.pool(), self.route, shape.size(), &self.first);
        let (dst, src) = (self.dst.place(origin.dst), self.src().place(origin.src));
        // SAFETY: the caller's terms.
        unsafe { stream.timeline.queue().copy(dst, src, &shape)? };
        observation.succeed();
        Ok(())
    }
}
