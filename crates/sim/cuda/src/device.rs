//! What can be asked without a context.

use std::ffi::{c_char, c_void};

use sim_core::{Refusal, Result, export, put, require};

use crate::abi::*;
use crate::context::current;
use crate::{SIMULATOR, Session};

pub(crate) fn device(cuda: &Session, id: CUdevice) -> Result<usize> {
    require!((id as usize) < cuda.vendor.profile.devices => INVALID_DEVICE, "there is no device {id}");
    Ok(id as usize)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(code: i32, text: *mut *const c_char) -> i32 {
    let words = match code {
        OUT_OF_MEMORY => c"out of memory (simulated)",
        ILLEGAL_ADDRESS => c"an illegal memory access was met (simulated)",
        _ => c"the simulated driver refused",
    };
    // SAFETY: the caller gives a place for the result.
    unsafe { put(text, words.as_ptr()) }.map_or(INVALID_VALUE, |()| 0)
}

export! {
    Steady fn cuInit(cuda, flags: u32) {
        require!(flags == 0, "the flags must be 0");
        if cuda.vendor.profile.devices == 0 {
            return Err(Refusal::answer(NO_DEVICE, "there is no device"));
        }
        cuda.vendor.is_initialised = true;
        Ok(())
    }

    Plain fn cuDriverGetVersion(cuda, version: *mut i32) {
        put(version, cuda.vendor.profile.version)
    }

    Plain fn cuDeviceGetCount(cuda, count: *mut i32) {
        put(count, cuda.vendor.profile.devices as i32)
    }

    Plain fn cuDeviceGet(cuda, out: *mut CUdevice, ordinal: i32) {
        device(cuda, ordinal).and(put(out, ordinal))
    }

    Plain fn cuDeviceGetName(cuda, name: *mut u8, capacity: i32, id: CUdevice) {
        device(cuda, id)?;
        require!(capacity > 0, "there is no room for the name");
        let text = cuda.vendor.profile.name.bytes().take(capacity as usize - 1).chain([0]);
        text.enumerate().try_for_each(|(index, byte)| put(name.wrapping_add(index), byte))
    }

    Plain fn cuDeviceGetUuid(cuda, uuid: *mut [u8; 16], id: CUdevice) {
        put(uuid, [cuda.vendor.profile.uuid_byte(device(cuda, id)?); 16])
    }

    Plain fn cuDeviceGetAttribute(cuda, value: *mut i32, which: u32, id: CUdevice) {
        device(cuda, id)?;
        let unknown = || Refusal::answer(INVALID_VALUE, "the attribute is newer than the driver");
        put(value, cuda.vendor.profile.attribute(which).ok_or_else(unknown)?)
    }

    Plain fn cuDeviceTotalMem_v2(cuda, bytes: *mut usize, id: CUdevice) {
        device(cuda, id).and(put(bytes, cuda.memory.total))
    }

    Plain fn cuDeviceCanAccessPeer(cuda, can: *mut i32, id: CUdevice, peer: CUdevice) {
        let differ = device(cuda, id)? != device(cuda, peer)?;
        put(can, (differ && cuda.vendor.profile.has_peer_access).into())
    }

    Plain fn cuModuleLoadData(cuda, _module: *mut usize, _image: *const c_void) {
        current(cuda)?;
        Err(Refusal::answer(JIT_COMPILER_NOT_FOUND, "the simulator runs no kernels"))
    }
}
