//! Choosing cases, and running each where it can neither stop nor hold up the rest.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use crate::context::Context;
use crate::verdict::{Stop, Verdict};
use crate::{CaseResult, Outcome, Report, Subject, cases};

/// A run of the cases over some devices.
#[derive(Clone, Debug)]
#[must_use]
pub struct Suite {
    subjects: Vec<Subject>,
    filters: Vec<String>,
    exclusions: Vec<String>,
    seed: u64,
    timeout: Duration,
}

impl Suite {
    /// Every case on each of `subjects` and on each ordered pair of them, with a fresh seed.
    pub fn new(subjects: impl IntoIterator<Item = Subject>) -> Self {
        Self {
            subjects: subjects.into_iter().collect(),
            filters: Vec::new(),
            exclusions: Vec::new(),
            seed: fastrand::u32(..).into(),
            timeout: Duration::from_secs(120),
        }
    }

    /// Runs only the cases whose names contain `text`, or the text of another filter.
    pub fn filter(mut self, text: impl Into<String>) -> Self {
        self.filters.push(text.into());
        self
    }

    /// Leaves out the cases whose names contain `text`.
    pub fn exclude(mut self, text: impl Into<String>) -> Self {
        self.exclusions.push(text.into());
        self
    }

    /// Repeats the data of the run that reported `seed`, whichever cases are chosen.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How long a case may run before it fails as hung: two minutes by default. A call that
    /// must not wait for a stalled stream gets an eighth of that.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs the cases one at a time, and tells `observe` of each as it ends.
    ///
    /// The thread of a case that hangs is left behind.
    pub fn run(mut self, mut observe: impl FnMut(&CaseResult)) -> Report {
        let mut report = Report { seed: self.seed, cases: Vec::new() };
        let mut note = |result: Option<CaseResult>| {
            report.cases.extend(result.inspect(|result| observe(result)));
        };
        let count = self.subjects.len();
        for index in 0..count {
            for (name, case) in cases::of_one_device() {
                note(self.run_case(name, [index], move |[device]| case(device)));
            }
        }
        for from in 0..count {
            for to in (0..count).filter(|&to| to != from) {
                for (name, case) in cases::of_two_devices() {
                    note(self.run_case(name, [from, to], move |[from, to]| case(from, to)));
                }
            }
        }
        for index in 0..count {
            for (name, case) in cases::that_lose_devices() {
                note(self.run_case(name, [index], move |[device]| case(device)));
            }
        }
        report
    }

    fn is_chosen(&self, name: &str) -> bool {
        let any_of = |texts: &[String]| texts.iter().any(|text| name.contains(text));
        (self.filters.is_empty() || any_of(&self.filters)) && !any_of(&self.exclusions)
    }

    fn run_case<const N: usize>(
        &mut self,
        name: String,
        indices: [usize; N],
        case: impl FnOnce(&[Context; N]) -> Verdict + Send + 'static,
    ) -> Option<CaseResult> {
        if !self.is_chosen(&name) {
            return None;
        }
        let device = indices.map(|index| self.subjects[index].info().id.as_str()).join("->");
        let mut hasher = DefaultHasher::new();
        (self.seed, &name).hash(&mut hasher);
        let contexts = indices.map(|index| {
            self.subjects[index].info().id.hash(&mut hasher);
            Context::new(self.subjects[index].clone(), hasher.finish(), self.timeout / 8)
        });
        let start = Instant::now();
        let outcome = match within(self.timeout, move || case(&contexts)) {
            Some(Ok(())) => Outcome::Passed,
            Some(Err(Stop::Fail(reason))) => Outcome::Failed(reason),
            Some(Err(Stop::Skip(reason))) => Outcome::Skipped(reason),
            None => {
                indices.into_iter().for_each(|index| self.reopen(index));
                Outcome::Failed(format!("it hung: no end after {:?}", self.timeout))
            }
        };
        Some(CaseResult { device, name, outcome, elapsed: start.elapsed() })
    }

    /// If the device does not open again, later cases try their luck with the old one.
    fn reopen(&mut self, index: usize) {
        let stuck = self.subjects[index].clone();
        if let Some(Ok(fresh)) = within(self.timeout, move || Ok(stuck.on(stuck.open()?)?)) {
            self.subjects[index] = fresh;
        }
    }
}

/// Runs `work` on a thread of its own. `None` if it has not ended in time.
fn within<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce() -> Verdict<T> + Send + 'static,
) -> Option<Verdict<T>> {
    let (finish, finished) = mpsc::channel();
    let thread = std::thread::Builder::new().name("conformance".into()).spawn(move || {
        _ = finish.send(catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(Stop::panicked));
    });
    match thread {
        Ok(_) => finished.recv_timeout(timeout).ok(),
        Err(cause) => Some(Err(Stop::Fail(format!("its thread did not start: {cause}")))),
    }
}
