//! Ascend's hooks: a stall in a host function. A kernel would need the vendor's compiler.

use hal_conformance::{Hooks, Stall};
use libloading::Library;
use memhal::{Device, Launch, Result};

use super::simulated;

pub(super) struct AscendHooks;

impl AscendHooks {
    pub(super) fn for_device(_: &Device) -> Result<Box<dyn Hooks>> {
        Ok(Box::new(Self))
    }
}

impl Hooks for AscendHooks {
    fn stall(&self, launch: &Launch<'_>) -> Result<Stall> {
        Stall::in_host_function(launch).map_err(|error| error.context("cannot stall a stream"))
    }

    fn fail(&self, launch: &Launch<'_>) -> Result<()> {
        let path = std::env::var_os("MEMHAL_ASCEND_LIBRARY");
        // SAFETY: the backend has loaded this library already.
        let library = path.and_then(|path| unsafe { Library::new(path) }.ok());
        simulated::fail(&library.ok_or_else(simulated::not_simulated)?, launch)
    }
}
