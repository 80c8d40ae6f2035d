//! What an open device shares with its queues and buffers.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use hal::Result;

use crate::context::Context;
use crate::driver::{Driver, code};
use crate::info::Properties;
use crate::kernel::CopyKernel;
use crate::sync::lock;

pub(crate) struct Gpu {
    pub(crate) context: Arc<Context>,
    pub(crate) properties: Properties,
    /// `None` if the driver does not load it.
    pub(crate) kernel: Option<CopyKernel>,
    /// The contexts whose memory this device reaches. Access lasts only as long as they do.
    peers: Mutex<Vec<Arc<Context>>>,
}

impl Gpu {
    pub(crate) fn open(driver: &'static Driver, ordinal: c_int) -> Result<Self> {
        let properties = Properties::query(driver, ordinal)?;
        let context = Context::retain(driver, properties.device)
            .map_err(|error| error.context(format_args!("cannot open cuda:{ordinal}")))?;
        let context = Arc::new(context);
        let kernel = CopyKernel::load(&context)
            .inspect_err(
                |error| tracing::info!(%error, "the driver's calls replace the copy kernel"),
            )
            .ok();
        Ok(Self { context, properties, kernel, peers: Mutex::default() })
    }

    pub(crate) fn has_peer(&self, context: &Arc<Context>) -> bool {
        lock(&self.peers).iter().any(|peer| Arc::ptr_eq(peer, context))
    }

    /// Enables access to the memory of `theirs`. Returns false if the hardware does not allow it.
    pub(crate) fn enable_peer(&self, theirs: &Arc<Context>) -> Result<bool> {
        let ours = &self.context;
        if ours.device == theirs.device || self.has_peer(theirs) {
            return Ok(true);
        }
        let driver = ours.enter()?;
        let mut possible = 0;
        // SAFETY: it writes one integer.
        unsafe { driver.cuDeviceCanAccessPeer(&mut possible, ours.device, theirs.device) }
            .check()?;
        if possible == 0 {
            return Ok(false);
        }
        // SAFETY: both contexts are retained. Access is never disabled: others may rely on it.
        let status = unsafe { driver.cuCtxEnablePeerAccess(theirs.handle(), 0) };
        if status.code != code::PEER_ACCESS_ALREADY_ENABLED {
            status.check()?;
        }
        theirs.mappings.grant_access(&*theirs.enter()?, ours.device)?;
        lock(&self.peers).push(Arc::clone(theirs));
        Ok(true)
    }
}
