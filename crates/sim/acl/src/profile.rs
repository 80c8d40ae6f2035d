//! The machines that the simulator can be.

use std::ffi::CStr;

#[derive(Clone, Copy)]
pub(crate) struct Profile {
    pub(crate) soc: &'static CStr,
    /// The API's minor version: 17 is CANN 9.0.
    pub(crate) version: i32,
    /// CANN's own version, as `aclsysGetVersionNum` gives it.
    pub(crate) release: i32,
    pub(crate) devices: usize,
    pub(crate) has_peer_access: bool,
    /// Host registration, graph capture and 2D copies within a device.
    pub(crate) is_a2: bool,
    /// Run mode DEVICE: host and device memory are the same.
    pub(crate) is_board: bool,
    pub(crate) is_stub: bool,
    /// A stream halts at a failed task until the runtime has seen it. Older chips run on.
    pub(crate) halts_at_failures: bool,
    /// Every context is in stop-on-failure mode, as if torch_npu had set it.
    pub(crate) stops_on_failure: bool,
    pub(crate) streams: usize,
    pub(crate) events: usize,
}

/// A way in which a real machine might differ, which follows the profile's name after a `+`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Quirk {
    /// The library has the calls to register host memory, and the driver refuses them.
    NoRegistration,
    /// A queued copy of another device's pinned memory fails on the device.
    PrivatePinned,
    /// A queued peer copy fails on the device, and a blocking one is refused, as they might for
    /// memory that was allocated without a P2P policy.
    NeedsP2pPolicy,
    /// Enabling peer access a second time is refused.
    PeerOnce,
    /// From its second call on, `aclrtLaunchHostFunc` queues the function and then fails to queue
    /// what goes behind it.
    HostFunctionFailsLate,
}

impl Quirk {
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "no-registration" => Self::NoRegistration,
            "private-pinned" => Self::PrivatePinned,
            "needs-p2p-policy" => Self::NeedsP2pPolicy,
            "peer-once" => Self::PeerOnce,
            "host-function-fails-late" => Self::HostFunctionFailsLate,
            _ => return None,
        })
    }
}

impl Profile {
    /// Whether both ends of a queued copy must be multiples of 64, as they must before CANN 9.1.
    pub(crate) fn needs_aligned_copies(&self) -> bool {
        self.release < 90_100_000
    }

    /// Whether it has the event rules of the 2022 releases.
    pub(crate) fn has_early_events(&self) -> bool {
        self.version == 1
    }

    /// Beside the profiles that `sim-core` lists, `stub` and `empty` are machines that cannot work.
    pub(crate) fn named(name: &str) -> Option<Self> {
        let a2 = Self {
            soc: c"Ascend910B3 (simulated)",
            version: 17,
            release: 90_000_000,
            devices: 2,
            has_peer_access: true,
            is_a2: true,
            is_board: false,
            is_stub: false,
            halts_at_failures: true,
            stops_on_failure: false,
            streams: 1984,
            events: 65535,
        };
        let lesser = Self {
            version: 16,
            release: 80_500_000,
            has_peer_access: false,
            is_a2: false,
            halts_at_failures: false,
            ..a2
        };
        Some(match name {
            "a2" => a2,
            "stop" => Self { release: 90_100_000, stops_on_failure: true, ..a2 },
            "inference" => {
                Self { soc: c"Ascend310P3 (simulated)", streams: 1024, events: 1023, ..lesser }
            }
            "board" => Self {
                soc: c"Ascend310B4 (simulated)",
                devices: 1,
                is_board: true,
                halts_at_failures: true,
                streams: 512,
                ..lesser
            },
            "old" => Self {
                soc: c"Ascend910A (simulated)",
                version: 1,
                devices: 1,
                streams: 2048,
                ..lesser
            },
            "stub" => Self { is_stub: true, ..a2 },
            "empty" => Self { devices: 0, ..a2 },
            _ => return None,
        })
    }
}
