//! Random growing, shrinking and sleeping.

use anyhow::{Result, ensure};
use fastrand::Rng;
use memhal::{Capabilities, DeviceClass, ErrorKind, Kind, SleepSet, Stream};

use super::slot::Slot;

/// Passes a buffer's bytes through growable memory whose length changes, with work queued on it.
pub(super) fn grow(slot: &mut Slot, stream: &Stream, rng: &mut Rng) -> Result<()> {
    let (device, len) = (stream.device(), slot.model.len());
    if !device.info().has(Capabilities::VIRTUAL_MEMORY) {
        return Ok(());
    }
    let mut growable = match device.alloc_growable(4 << 20, Kind::Device) {
        // An integrated GPU may have no addresses to spare.
        Err(error)
            if error.kind() == ErrorKind::OutOfMemory
                && device.info().class == DeviceClass::Integrated =>
        {
            return Ok(());
        }
        made => made?,
    };
    growable.resize(len)?;
    stream.copy(&mut growable, &slot.mem)?;
    let other_len = rng.usize(..=(2 * len).min(growable.max_len()));
    growable.resize(other_len)?;
    if rng.bool() {
        SleepSet::new().save(&mut growable).sleep()?;
        SleepSet::new().save(&mut growable).wake()?;
    }
    growable.resize(len)?;
    slot.model[other_len.min(len)..].fill(0);
    Ok(stream.copy(&mut slot.mem, &growable)?)
}

/// Puts a buffer to sleep and wakes it. One that cannot sleep keeps its bytes.
pub(super) fn sleep(slot: &mut Slot, rng: &mut Rng) -> Result<()> {
    let (is_saved, mut set) = (rng.bool(), SleepSet::new());
    if is_saved {
        set.save(&mut slot.mem)
    } else {
        set.discard(&mut slot.mem)
    };
    match set.sleep() {
        Err(error)
            if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidArgument) =>
        {
            return Ok(());
        }
        slept => slept?,
    }
    ensure!(slot.model.is_empty() || slot.mem.to_vec().is_err(), "{:?} was read asleep", slot.mem);
    if !is_saved {
        slot.model.fill(0);
    }
    Ok(SleepSet::new().save(&mut slot.mem).wake()?)
}
