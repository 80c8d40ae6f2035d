//! Running a blocking operation on another thread, for an async task.
//!
//! The task first awaits the work that stands in the way, so that no thread is held meanwhile. It then
//! hands the job an [`Alias`] of each end, and leaves a host fence in each end's own tracker. From there
//! on the job is like any queued work: if the future is dropped or forgotten, the fence orders the
//! memory's next use and its release, and carries any failure. A task that does see the job end takes
//! the alias's state back instead, so that the memory is just as a blocking call would have left it.
//!
//! No device's queue waits for a job. A stream that needs its memory makes its own caller wait.

use futures_channel::oneshot;
use hal::{Access, Error, ErrorKind, Result};

use super::{Target, acquire};
use crate::order::{self, Fences, Hazards, Queued, Signal, Use, Zeroing};
use crate::storage::{Alias, Region, Span};
use crate::sys::{fork, jobs};

/// Resolves when all work that conflicts with `usage` has ended, with what is then known of it.
pub(crate) async fn ready(region: &Region, usage: Use) -> Result<Hazards> {
    let (allocation, access) = (region.allocation(), usage.access());
    loop {
        let hazards = region.tracker.hazards(access);
        for fence in hazards.fences() {
            order::ended(fence, allocation.device()).await?;
        }
        hazards.check_contents(usage)?;
        if let Some(fence) = allocation.implicit_fence(access)? {
            order::ended(&fence, allocation.device()).await?;
        }
        // Another reader may have begun the zeros meanwhile, or queued them.
        let zeroing = hazards.zeroing;
        if zeroing != Zeroing::Running && region.tracker.hazards(access).zeroing == zeroing {
            return Ok(hazards);
        }
    }
}

/// One end of a job.
struct Loan {
    alias: Alias,
    usage: Use,
    /// Whether the job writes the first zeros for other readers too.
    zeroes_for_readers: bool,
    signal: Signal,
}

impl Loan {
    /// Lends `region`, whose `hazards` have ended. Returns `None` if another reader has taken on the zeros.
    fn new(region: &Region, usage: Use, hazards: Hazards) -> Option<Self> {
        let signal = Signal::default();
        let zeroes_for_readers = usage == Use::Read && hazards.zeroing == Zeroing::Needed;
        if zeroes_for_readers {
            region.tracker.begin_zeroing()?.finish(Fences::from(signal.fence()));
        } else {
            region.tracker.record(usage.access(), &signal.fence(), Queued::All);
        }
        Some(Self { alias: Alias::new(region, hazards), usage, zeroes_for_readers, signal })
    }

    /// Signals how the job went for this end, and returns what its tracker is to know.
    fn end(self, failure: Option<&Error>) -> Hazards {
        let Self { alias, usage, zeroes_for_readers, signal } = self;
        let hazards = alias.tracker().hazards(Access::Write);
        drop(alias);
        let left_bad_bytes =
            usage != Use::Read || (zeroes_for_readers && hazards.zeroing != Zeroing::Done);
        match (hazards.unproven_work(), failure) {
            (Some(error), _) => signal.abandon(error),
            (None, Some(error)) if left_bad_bytes => signal.fail(error.clone()),
            _ => drop(signal),
        }
        hazards
    }
}

/// Runs `job` on the whole of each end, once the work in its way has ended. A writer's end comes last.
///
/// The caller holds borrows that allow those uses, and has made the checks that need no device.
pub(crate) async fn offload<const N: usize, R: Send + 'static>(
    ends: [(&Region, Use); N],
    job: impl FnOnce([Span<'_>; N]) -> Result<R> + Send + 'static,
) -> Result<R> {
    fork::check()?;
    let loans = loop {
        let mut ended = Vec::with_capacity(N);
        for (region, usage) in ends {
            ended.push(ready(region, usage).await?);
        }
        // Only the first end can be a reader's, so a refusal leaves no other lent.
        let lend = |((region, usage), hazards)| Loan::new(region, usage, hazards);
        if let Some(loans) = ends.into_iter().zip(ended).map(lend).collect::<Option<Vec<_>>>() {
            break loans;
        }
    };
    let (sender, receiver) = oneshot::channel();
    let span = tracing::Span::current();
    jobs::spawn(move || {
        let _entered = span.enter();
        // The ends' own trackers take it that the zeros are written here, whatever the job does.
        let result = loans
            .iter()
            .try_for_each(|loan| acquire(Target::Caller, loan.alias.span(), loan.usage))
            .and_then(|()| catch_panic(|| job(std::array::from_fn(|at| loans[at].alias.span()))));
        let states: Vec<_> =
            loans.into_iter().map(|loan| loan.end(result.as_ref().err())).collect();
        _ = sender.send((result, states));
    });
    let (result, states) = receiver.await.map_err(|_| panicked("its thread ended"))?;
    for ((region, usage), state) in ends.into_iter().zip(states) {
        if usage != Use::Read {
            region.tracker.replace(state);
        }
    }
    result
}

/// A job may run the application's code, such as `as_ref` on the owner of a slice.
fn catch_panic<R>(job: impl FnOnce() -> Result<R>) -> Result<R> {
    let mut result = None;
    let message = crate::sys::run_user_code(|| result = Some(job()));
    result.unwrap_or_else(|| Err(panicked(&message.unwrap_or_default())))
}

fn panicked(message: &str) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("an async transfer panicked: {message}"))
}
