//! The allocation log: RMM's CSV format, a row for each allocation and free of device memory.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use hal::{Error, Result};

use crate::sys::rank;
use crate::sys::sync::{Mutex, thread_number};

const VARIABLE: &str = "MEMHAL_ALLOC_LOG";
const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

/// What a row records.
#[derive(Clone, Copy)]
pub(super) enum Action {
    Allocate(u64),
    Free(u64),
    Fail,
}

/// An open log. It has no buffer, so that a process that crashes or is killed loses no row.
struct Sink {
    file: File,
    opened: Instant,
}

impl Sink {
    fn create(path: &Path) -> Result<Arc<Self>> {
        let file = File::create(path).and_then(|mut file| {
            file.write_all(HEADER.as_bytes())?;
            Ok(file)
        });
        let file = file.map_err(|error| {
            Error::invalid(format!("cannot write an allocation log to {}: {error}", path.display()))
                .with_source(error)
        })?;
        Ok(Arc::new(Self { file, opened: Instant::now() }))
    }
}

/// The logs that the environment asks for. They last as long as the process, so that a device which
/// is opened again goes on with its own.
struct Shared {
    path: PathBuf,
    /// The log at `path`, until the first device to allocate takes it.
    unclaimed: Option<Arc<Sink>>,
    devices: Vec<(String, Arc<Sink>)>,
}

static SHARED: LazyLock<Mutex<Option<Shared>, { rank::LOG_TABLE }>> = LazyLock::new(Mutex::default);

impl Shared {
    fn claim(&mut self, device: &str) -> Result<Arc<Sink>> {
        if let Some((_, sink)) = self.devices.iter().find(|(known, _)| known == device) {
            return Ok(Arc::clone(sink));
        }
        let sink = self.unclaimed.take();
        let sink = sink.map_or_else(|| Sink::create(&beside(&self.path, device)), Ok)?;
        self.devices.push((device.to_owned(), Arc::clone(&sink)));
        Ok(sink)
    }
}

/// `run.cuda1.csv`, for `run.csv` and `cuda:1`.
fn beside(path: &Path, device: &str) -> PathBuf {
    let mut ending = OsString::from(device.replace(|c: char| !c.is_alphanumeric(), ""));
    if let Some(extension) = path.extension() {
        ending.push(".");
        ending.push(extension);
    }
    path.with_extension(ending)
}

/// One device's log.
pub(super) struct Log {
    is_on: AtomicBool,
    /// `None` until the first row, where the environment turned it on.
    sink: Mutex<Option<Arc<Sink>>, { rank::LOG }>,
}

impl Log {
    pub(super) fn from_environment() -> Result<Self> {
        let mut shared = SHARED.lock();
        if shared.is_none()
            && let Some(path) = std::env::var_os(VARIABLE).filter(|path| !path.is_empty())
        {
            let sink = Sink::create(path.as_ref()).map_err(|error| error.context(VARIABLE))?;
            *shared =
                Some(Shared { path: path.into(), unclaimed: Some(sink), devices: Vec::new() });
        }
        Ok(Self { is_on: AtomicBool::new(shared.is_some()), sink: Mutex::new(None) })
    }

    pub(super) fn start(&self, path: &Path) -> Result<()> {
        *self.sink.lock() = Some(Sink::create(path)?);
        self.is_on.store(true, Ordering::Relaxed);
        Ok(())
    }

    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    /// Writes a row. A log that cannot be written ends, with an error in `tracing`.
    #[cold]
    pub(super) fn write(&self, device: &str, action: Action, size: usize, stream: usize) {
        if let Err(error) = self.try_write(device, action, size, stream) {
            self.is_on.store(false, Ordering::Relaxed);
            tracing::error!(device, %error, "the allocation log ends here");
        }
    }

    fn try_write(&self, device: &str, action: Action, size: usize, stream: usize) -> Result<()> {
        let mut sink = self.sink.lock();
        if sink.is_none() {
            *sink = SHARED.lock().as_mut().map(|shared| shared.claim(device)).transpose()?;
        }
        let Some(sink) = &*sink else { return Ok(()) };
        let (action, pointer) = match action {
            Action::Allocate(pointer) => ("allocate", pointer),
            Action::Free(pointer) => ("free", pointer),
            Action::Fail => ("allocate failure", 0),
        };
        let (thread, time) = (thread_number(), sink.opened.elapsed());
        let (seconds, micros) = (time.as_secs(), time.subsec_micros());
        let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
        let row = format!(
            "{thread},{hours:02}:{minutes:02}:{seconds:02}.{micros:06},{action},{pointer:#x},{size},{stream:#x}\n"
        );
        (&sink.file).write_all(row.as_bytes()).map_err(|error| Error::invalid(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::beside;

    #[test]
    fn a_second_devices_log_is_named_for_it() {
        assert_eq!(beside(Path::new("logs/run.csv"), "cuda:1"), Path::new("logs/run.cuda1.csv"));
        assert_eq!(beside(Path::new("run"), "host"), Path::new("run.host"));
    }
}
