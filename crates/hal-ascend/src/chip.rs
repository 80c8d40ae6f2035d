//! What each family of chips can do. A symbol may exist on a chip that refuses it, so both count.

use hal::{Capabilities, DeviceClass, DeviceInfo, Result};

use crate::driver::Driver;
use crate::driver::sys::{ACL_DEVICE, ACL_HOST};

/// Allocations start on a multiple of this. Before CANN 9.1, both ends of a queued copy must too.
pub(crate) const ALIGNMENT: usize = 64;
/// Kernels may touch this much behind a buffer, after rounding its length up to the same.
pub(crate) const PADDING: usize = 32;

/// The versions of the API that came with these releases of CANN.
const CANN_8_5: Option<(i32, i32)> = Some((1, 16));
const CANN_9_0: Option<(i32, i32)> = Some((1, 17));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    /// Atlas A2 and A3, and the Ascend 950.
    Modern,
    /// The first Atlas training cards.
    Training,
    /// The Atlas 200I and 500 A2.
    Edge,
    /// The Atlas inference cards, whose limits are the tightest, and so any unknown chip too.
    Inference,
}

impl Family {
    fn of(soc: &str) -> Self {
        let model = soc.strip_prefix("Ascend").unwrap_or_default();
        // A plain 910B is a first-generation chip; the A2 ones are 910B1, 910B2 and so on.
        let is_a2 = model
            .strip_prefix("910B")
            .is_some_and(|rest| rest.starts_with(|next: char| next.is_ascii_digit()));
        if is_a2 || model.starts_with("910_9") || model.starts_with("950") {
            Self::Modern
        } else if model.starts_with("910") {
            Self::Training
        } else if model.starts_with("310B") {
            Self::Edge
        } else {
            Self::Inference
        }
    }
}

/// The chip in this machine, with the installed release of CANN. ACL names only one.
pub(crate) struct Chip {
    name: String,
    version: Option<(i32, i32)>,
    family: Family,
    /// The program runs on the chip's own CPU, so host and device memory are one.
    pub(crate) is_board: bool,
    /// Both ends of a queued copy start on a multiple of this.
    pub(crate) copy_alignment: usize,
    capabilities: Capabilities,
}

impl Chip {
    pub(crate) fn detect(driver: &Driver) -> Result<Self> {
        let mut mode = ACL_HOST;
        // SAFETY: it writes one enum.
        driver.query(|| unsafe { driver.aclrtGetRunMode(&mut mode) })?;
        let is_board = mode == ACL_DEVICE;
        let name = driver.aclrtGetSocName().unwrap_or_else(|| "Ascend".into());
        let family = Family::of(&name);
        let registers = family == Family::Modern
            && driver.aclrtHostRegister.is_some()
            && driver.aclrtHostUnregister.is_some();

        let mut can =
            Capabilities::POINTERS | Capabilities::FOREIGN_MEMORY | Capabilities::FOREIGN_STREAMS;
        can.set(Capabilities::MAPPED, registers || is_board);
        can.set(Capabilities::ATTACH_HOST, registers && kernel_registers_any_memory());
        can.set(Capabilities::SHARES_HOST_MEMORY, is_board);
        can.set(Capabilities::TIMED_EVENTS, driver.aclrtEventElapsedTime.is_some());
        can.set(Capabilities::HOST_FUNCTIONS, driver.aclrtLaunchHostFunc.is_some());
        let version = driver.version();
        let copy_alignment = if driver.cann_version() >= Some((9, 1)) { 1 } else { ALIGNMENT };
        Ok(Self { name, version, family, is_board, copy_alignment, capabilities: can })
    }

    pub(crate) fn describe(&self, ordinal: i32) -> DeviceInfo {
        let class = if self.is_board { DeviceClass::Integrated } else { DeviceClass::Discrete };
        let mut info = DeviceInfo::new(format!("ascend:{ordinal}"), &self.name, class);
        info.driver = match self.version {
            Some((major, minor)) => format!("AscendCL {major}.{minor}"),
            None => "AscendCL".into(),
        };
        info.capabilities = self.capabilities;
        info.alignment = ALIGNMENT;
        info.copy_alignment = self.copy_alignment;
        info.padding = PADDING;
        info
    }

    /// How many events this crate may hold on one device. A quarter is left to other libraries.
    pub(crate) fn event_budget(&self) -> usize {
        let limit = match self.family {
            Family::Inference => 1023,
            Family::Edge if self.version < CANN_8_5 => 1023,
            _ => 65535,
        };
        limit - limit / 4
    }

    /// Whether to ask for peer access. The inference cards' is avoided by other clients too.
    pub(crate) fn may_have_peers(&self) -> bool {
        matches!(self.family, Family::Modern | Family::Training)
    }

    /// Whether a queued 2D copy may stay on the device, as it may from CANN 9.0 on.
    pub(crate) fn copies_rows_on_device(&self) -> bool {
        self.family == Family::Modern && self.version >= CANN_9_0
    }

    /// Whether ACL fills device memory without uploading every byte from the host.
    pub(crate) fn fills_on_device(&self) -> bool {
        self.name.starts_with("Ascend950")
    }

    /// Whether a stream halts at a failed task until ACL has called the failure callback. On older
    /// chips it runs on, and ACL looks for failures only in a wait for a stream or a timed event.
    pub(crate) fn halts_at_failures(&self) -> bool {
        matches!(self.family, Family::Modern | Family::Edge)
    }

    /// Whether the failure callback is known to number the devices as every other call does, even
    /// with `ASCEND_RT_VISIBLE_DEVICES` set.
    pub(crate) fn names_the_failed_device(&self) -> bool {
        self.version >= CANN_8_5
    }
}

/// Up to Linux 5.10, registering memory that ACL did not allocate misbehaves rather than fails.
fn kernel_registers_any_memory() -> bool {
    std::fs::read_to_string("/proc/sys/kernel/osrelease").is_ok_and(|text| is_after_5_10(&text))
}

fn is_after_5_10(release: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
    matches!((numbers.next(), numbers.next()), (Some(Ok(a)), Some(Ok(b))) if (a, b) > (5, 10))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_910b_is_not_taken_for_an_a2() {
        assert_eq!(Family::of("Ascend910B"), Family::Training);
        assert_eq!(Family::of("Ascend910ProB"), Family::Training);
        assert_eq!(Family::of("Ascend910B4-1"), Family::Modern);
        assert_eq!(Family::of("Ascend910_9391"), Family::Modern);
    }

    #[test]
    fn an_unknown_chip_gets_the_tightest_limits() {
        assert_eq!(Family::of("Ascend310P3"), Family::Inference);
        assert_eq!(Family::of(""), Family::Inference);
    }

    #[test]
    fn kernel_releases_compare_as_numbers() {
        assert!(is_after_5_10("5.15.0-91-generic\n"));
        assert!(is_after_5_10("6.1.0"));
        assert!(!is_after_5_10("5.10.0-60.18.0.50.oe2203.aarch64"));
        assert!(!is_after_5_10("5.4.0"));
        assert!(!is_after_5_10("unknown"));
    }
}
