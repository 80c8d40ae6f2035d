//! The kinds of memory.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// Where memory lives, and who can reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// The device's own memory: the fastest for kernels. The CPU cannot borrow it.
    Device,
    /// Page-locked host memory, which the device copies to and from at the speed of the link.
    Pinned,
    /// Memory that the CPU and the device's kernels share, with no copy.
    Mapped,
    /// Memory whose pages the driver migrates to whichever processor touches them.
    Managed,
    /// Ordinary host memory, which no device knows until it is attached.
    Host,
}

impl Kind {
    /// Every kind.
    pub const ALL: &'static [Kind] =
        &[Kind::Device, Kind::Pinned, Kind::Mapped, Kind::Managed, Kind::Host];

    /// Whether the CPU may borrow memory of this kind as a slice.
    pub const fn is_cpu_visible(self) -> bool {
        !matches!(self, Kind::Device)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Kind::Device => "device",
            Kind::Pinned => "pinned",
            Kind::Mapped => "mapped",
            Kind::Managed => "managed",
            Kind::Host => "host",
        })
    }
}

/// Parses the names that `Display` prints.
///
/// ```
/// use hal::Kind;
///
/// assert_eq!("pinned".parse::<Kind>()?, Kind::Pinned);
/// assert_eq!(
///     "shared".parse::<Kind>().unwrap_err().to_string(),
///     r#""shared" is no kind of memory; use one of device, pinned, mapped, managed, host"#
/// );
/// # Ok::<(), hal::Error>(())
/// ```
impl FromStr for Kind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|kind| kind.to_string() == name).ok_or_else(|| {
            let known = Vec::from_iter(Self::ALL.iter().map(Self::to_string)).join(", ");
            Error::invalid(format!("{name:?} is no kind of memory; use one of {known}"))
        })
    }
}
