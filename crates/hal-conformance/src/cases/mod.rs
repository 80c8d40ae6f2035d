//! The cases, one group a file. A case is a function named for the behaviour that it pins.

use crate::context::Context;
use crate::verdict::Verdict;

type OneDevice = fn(&Context) -> Verdict;
type TwoDevices = fn(&Context, &Context) -> Verdict;

/// Lists a group's cases under the names of their functions.
macro_rules! cases {
    ($kind:ident: $($case:ident),+ $(,)?) => {
        pub(in crate::cases) const CASES: &[(&str, crate::cases::$kind)] =
            &[$((stringify!($case), $case)),+];
    };
}

mod asynchronous;
mod attach;
mod bad_input;
mod basics;
mod copy;
mod engine;
mod events;
mod failure;
mod files;
mod fill;
mod fixed_address;
mod foreign;
mod large;
mod launch;
mod lifetime;
mod managed;
mod memory;
mod order;
mod overlap;
mod pairs;
mod parts;
mod pool;
mod raw;
#[cfg(any(target_os = "linux", target_os = "android"))]
mod sharing;
mod uploads;
mod zero_copy;
mod zeroing;

/// From the ground up, so that the first failure is the one to read.
const GROUPS: &[(&str, &[(&str, OneDevice)])] = &[
    ("raw", raw::buffer::CASES),
    ("raw", raw::memcpy::CASES),
    ("raw", raw::event::CASES),
    ("basics", basics::CASES),
    ("copy", copy::CASES),
    ("engine", engine::CASES),
    ("fill", fill::CASES),
    ("zeroing", zeroing::CASES),
    ("parts", parts::CASES),
    ("attach", attach::CASES),
    ("foreign", foreign::CASES),
    ("managed", managed::CASES),
    ("events", events::CASES),
    ("launch", launch::CASES),
    ("zero_copy", zero_copy::CASES),
    ("order", order::CASES),
    ("overlap", overlap::CASES),
    ("uploads", uploads::CASES),
    ("async", asynchronous::CASES),
    ("files", files::CASES),
    #[cfg(any(target_os = "linux", target_os = "android"))]
    ("sharing", sharing::CASES),
    ("lifetime", lifetime::CASES),
    ("pool", pool::CASES),
    ("fixed_address", fixed_address::CASES),
    ("bad_input", bad_input::CASES),
    ("memory", memory::CASES),
    ("large", large::CASES),
];

pub(crate) fn of_one_device() -> impl Iterator<Item = (String, OneDevice)> {
    GROUPS.iter().copied().flat_map(named)
}

pub(crate) fn of_two_devices() -> impl Iterator<Item = (String, TwoDevices)> {
    let cases = named(("pairs", pairs::CASES));
    #[cfg(any(target_os = "linux", target_os = "android"))]
    let cases = cases.chain(named(("pairs", sharing::pairs::CASES)));
    cases
}

/// The cases that may lose a device, and so come after all the others.
pub(crate) fn that_lose_devices() -> impl Iterator<Item = (String, OneDevice)> {
    named(("failure", failure::CASES))
}

fn named<F: Copy>((group, cases): (&str, &[(&str, F)])) -> impl Iterator<Item = (String, F)> {
    cases.iter().map(move |&(name, case)| (format!("{group}/{name}"), case))
}
