//! How the conformance suite opens each backend's devices, runs a kernel there and stalls a stream.

#[cfg(feature = "ascend")]
mod ascend;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "opencl")]
mod opencl;
#[cfg(any(feature = "ascend", feature = "cuda"))]
mod simulated;

use hal_conformance::{HostHooks, Subject};
use memhal::{Error, Result};

/// The device with this id, and its backend's hooks.
pub(crate) fn subject(id: &str) -> Result<Subject> {
    let numbered = id.split_once(':').and_then(|(name, n)| Some((name, n.parse::<usize>().ok()?)));
    match numbered.unwrap_or((id, 0)) {
        ("host", _) => Ok(Subject::new(|| Ok(hal_host::open()))?.with_hooks(HostHooks::for_device)),
        #[cfg(feature = "ascend")]
        ("ascend", ordinal) => Ok(Subject::new(move || hal_ascend::open(ordinal))?
            .with_hooks(ascend::AscendHooks::for_device)),
        #[cfg(feature = "cuda")]
        ("cuda", ordinal) => {
            Ok(Subject::new(move || hal_cuda::open(ordinal))?
                .with_hooks(cuda::CudaHooks::for_device))
        }
        #[cfg(feature = "opencl")]
        ("opencl", ordinal) => Ok(Subject::new(move || hal_opencl::open(ordinal))?
            .with_hooks(opencl::OpenClHooks::for_device)),
        _ => Err(Error::invalid("this build has no such backend")),
    }
}
