//! What the environment asks the layer to be.

use std::sync::LazyLock;

use crate::layer::violation;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Profile {
    Bare,
    Of2019,
    Version1_0,
    Version1_1,
    Android,
    Khronos,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    NullImport,
    RefusedImport,
    NoFunction,
    LateAllocation,
    FailedCopy,
    LostDevice,
    Unresponsive,
    SlowRelease,
}

impl Profile {
    pub(crate) fn get() -> Self {
        static CHOSEN: LazyLock<Option<Profile>> = LazyLock::new(|| {
            use Profile::*;
            choose(
                crate::PROFILE,
                &[
                    ("bare", Bare),
                    ("2019", Of2019),
                    ("1.0.0", Version1_0),
                    ("1.1.0", Version1_1),
                    ("android", Android),
                    ("khronos", Khronos),
                ],
            )
        });
        CHOSEN.unwrap_or(Self::Version1_0)
    }

    /// Whether it is from before sub-buffers of imports and the consistency key.
    pub(crate) fn is_old(self) -> bool {
        matches!(self, Self::Bare | Self::Of2019 | Self::Android)
    }
}

impl Fault {
    pub(crate) fn is_on(self) -> bool {
        static CHOSEN: LazyLock<Option<Fault>> = LazyLock::new(|| {
            let faults = [
                ("null-import", Fault::NullImport),
                ("refused-import", Fault::RefusedImport),
                ("no-function", Fault::NoFunction),
                ("late-allocation", Fault::LateAllocation),
                ("failed-copy", Fault::FailedCopy),
                ("lost-device", Fault::LostDevice),
                ("unresponsive", Fault::Unresponsive),
                ("slow-release", Fault::SlowRelease),
            ];
            choose(crate::FAULT, &faults)
        });
        *CHOSEN == Some(self)
    }
}

/// The choice that `variable` names. A misspelt one must not pass for a test that ran.
fn choose<T: Copy>(variable: &str, choices: &[(&str, T)]) -> Option<T> {
    let value = std::env::var(variable).ok().filter(|value| !value.is_empty())?;
    match choices.iter().find(|(name, _)| *name == value) {
        Some(&(_, choice)) => Some(choice),
        None => {
            let names: Vec<_> = choices.iter().map(|(name, _)| name).collect();
            violation(format_args!("{variable} is {value:?}, which is not one of {names:?}"))
        }
    }
}
