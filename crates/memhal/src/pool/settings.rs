//! What the application has set on a device. It outlasts the pool, so that a device which is opened
//! again has it still.

use std::sync::Arc;

use hal::Result;

use super::log::Log;
use crate::sys::rank;
use crate::sys::sync::Mutex;

const MOST_IDLE_PINNED: usize = 1 << 30;
const DEFAULT_STAGING: usize = 64 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) budget: Option<usize>,
    pub(crate) pinned_budget: Option<usize>,
    pub(crate) idle_pinned: usize,
    pub(crate) staging: usize,
}

pub(crate) struct Settings {
    pub(super) limits: Mutex<Limits, { rank::SETTINGS }>,
    pub(super) log: Log,
}

impl Settings {
    pub(crate) fn from_environment() -> Result<Arc<Self>> {
        let host = hal_pages::total_memory().unwrap_or(usize::MAX);
        let limits = Limits {
            budget: None,
            pinned_budget: None,
            idle_pinned: MOST_IDLE_PINNED.min(host / 16),
            staging: DEFAULT_STAGING.min(host / 8),
        };
        Ok(Arc::new(Self { limits: Mutex::new(limits), log: Log::from_environment()? }))
    }
}
