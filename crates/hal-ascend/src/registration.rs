//! Which host memory ACL will register.

use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::sync::Mutex;

use hal::{Error, Result};

use crate::driver::lock;

/// Where each attached range starts.
static CLAIMED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// The driver registers memory from a multiple of this. It is 64 KiB on some Arm kernels.
pub(crate) fn page_size() -> usize {
    #[cfg(unix)]
    return rustix::param::page_size();
    #[cfg(not(unix))]
    return 4096;
}

/// The right to register the memory at an address, which only one buffer has at a time.
///
/// ACL keeps one table of registrations for the process. Its newer call refuses a second entry. The
/// older one overwrites the first, which then cannot be unregistered.
pub(crate) struct Claim(usize);

impl Claim {
    pub(crate) fn new(start: NonNull<u8>) -> Result<Self> {
        let (address, page) = (start.addr().get(), page_size());
        if !address.is_multiple_of(page) {
            return Err(Error::invalid(format!(
                "ACL registers only memory that starts on a multiple of {page}, and {start:p} does \
                 not; allocate with Kind::Mapped instead"
            )));
        }
        if !lock(&CLAIMED).insert(address) {
            return Err(Error::unsupported(
                "ACL registers memory with one device at a time; detach it from the other first, \
                 or use Kind::Pinned, which every Ascend device can copy",
            ));
        }
        Ok(Self(address))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&CLAIMED).remove(&self.0);
    }
}
