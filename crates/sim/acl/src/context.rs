//! Devices, contexts and peers.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::ptr;

use sim_core::{Refusal, Result, export, put, require};

use crate::abi::*;
use crate::failure::wait_for_stream;
use crate::profile::Quirk;
use crate::{RECENT_ERROR, SIMULATOR, Session};

thread_local! {
    /// Zero for none, as on every new thread.
    static CURRENT: Cell<aclrtContext> = const { Cell::new(0) };
    static LAST_READ_ERROR: Cell<[u8; 256]> = const { Cell::new([0; 256]) };
}

#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub(crate) handle: aclrtContext,
    pub(crate) device: usize,
    pub(crate) default_stream: aclrtStream,
    /// How often the device has been set, if this is its default context.
    references: Option<usize>,
}

/// This thread's context, which the call needs.
pub(crate) fn current(acl: &Session) -> Result<Context> {
    require!(CURRENT.get() != 0 => ACL_ERROR_RT_CONTEXT_NULL, "this thread has no context");
    live(acl, CURRENT.get())
}

pub(crate) fn live(acl: &Session, handle: aclrtContext) -> Result<Context> {
    // Before CANN 8.5 a program cannot know of another library's reset until it asks.
    let refusal = if acl.vendor.was_reset_by_force { Refusal::answer } else { Refusal::violation };
    let gone = || refusal(ACL_ERROR_RT_CONTEXT_NULL, "the context is not a live one");
    acl.vendor.contexts.get(&handle).copied().ok_or_else(gone)
}

fn device(acl: &Session, id: i32) -> Result<usize> {
    let exists = (id as usize) < acl.vendor.profile.devices;
    require!(exists => ACL_ERROR_RT_INVALID_DEVICEID, "there is no device {id}");
    Ok(id as usize)
}

fn default_context(acl: &mut Session, device: usize) -> Option<(aclrtContext, &mut usize)> {
    let mut contexts = acl.vendor.contexts.values_mut().filter(|it| it.device == device);
    contexts.find_map(|context| Some((context.handle, context.references.as_mut()?)))
}

fn create(acl: &mut Session, device: usize, references: Option<usize>) -> aclrtContext {
    let mut handle = acl.queues.new_handle();
    if references.is_some() {
        handle = *acl.vendor.default_handles.entry(device).or_insert(handle);
    }
    let default_stream = acl.queues.create_stream(handle, 0, true);
    acl.vendor.contexts.insert(handle, Context { handle, device, default_stream, references });
    CURRENT.set(handle);
    handle
}

fn set_device(acl: &mut Session, device: usize) {
    match default_context(acl, device) {
        Some((handle, references)) => {
            *references += 1;
            CURRENT.set(handle);
        }
        None => drop(create(acl, device, Some(1))),
    }
    announce(acl, device, ACL_RT_DEVICE_STATE_SET_POST);
}

fn announce(acl: &Session, device: usize, state: aclrtDeviceState) {
    for &(callback, args) in &acl.vendor.state_callbacks {
        // SAFETY: whoever registered the callback vouched for it and for its argument.
        unsafe { callback(device as i32, state, ptr::with_exposed_provenance_mut(args)) }
    }
}

fn destroy(acl: &mut Session, handle: aclrtContext) {
    let lost = acl.queues.reset(handle);
    acl.vendor.lost_to_resets.extend(lost);
    acl.vendor.contexts.remove(&handle);
    if CURRENT.get() == handle {
        CURRENT.set(0);
    }
}

/// The direction from the current device to `peer`.
fn towards(acl: &Session, peer: i32) -> Result<(usize, usize)> {
    let (from, to) = (current(acl)?.device, device(acl, peer)?);
    require!(from != to, "a device is not its own peer");
    require!(acl.vendor.profile.has_peer_access, "these devices have no peer access");
    Ok((from, to))
}

/// The message is cleared by reading it. It asks the device too, and for that sets the configured
/// default device if the thread has no context.
#[unsafe(no_mangle)]
extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    let mut acl = SIMULATOR.session();
    if let (0, Some(device)) = (CURRENT.get(), acl.vendor.init.default_device) {
        set_device(&mut acl, device);
    }
    let text = RECENT_ERROR.replace([0; 256]);
    LAST_READ_ERROR.set(text);
    if text[0] == 0 { ptr::null() } else { LAST_READ_ERROR.with(|text| text.as_ptr().cast()) }
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetSocName() -> *const c_char {
    SIMULATOR.peek(|acl| acl.profile.soc.as_ptr())
}

export! {
    Plain fn aclrtGetRunMode(acl, mode: *mut aclrtRunMode) {
        put(mode, if acl.vendor.profile.is_board { ACL_DEVICE } else { ACL_HOST })
    }

    Plain fn aclrtGetDeviceCount(acl, count: *mut u32) {
        put(count, acl.vendor.profile.devices as u32)
    }

    Plain fn aclrtSetDevice(acl, id: i32) {
        let device = device(acl, id)?;
        set_device(acl, device);
        Ok(())
    }

    Plain fn aclrtGetPrimaryCtxState(acl, id: i32, flags: *mut u32, active: *mut i32) {
        let device = device(acl, id)?;
        put(flags, 0).and(put(active, default_context(acl, device).is_some().into()))
    }

    Plain fn aclrtRegDeviceStateCallback(
        acl, _name: *const c_char, callback: aclrtDeviceStateCallback, args: *mut c_void,
    ) {
        acl.vendor.state_callbacks.push((callback, args.expose_provenance()));
        Ok(())
    }

    // It destroys all that the device holds, whoever still has the device set.
    Plain fn aclrtResetDeviceForce(acl, id: i32) {
        let device = device(acl, id)?;
        if let Some((handle, _)) = default_context(acl, device) {
            announce(acl, device, ACL_RT_DEVICE_STATE_RESET_PRE);
            acl.queues.reset(handle);
            acl.memory.reset(device);
            destroy(acl, handle);
            acl.vendor.was_reset_by_force = true;
        }
        Ok(())
    }

    Releases fn aclrtResetDevice(acl, id: i32) {
        let device = device(acl, id)?;
        let Some((handle, references)) = default_context(acl, device) else {
            return Err(Refusal::violation(ACL_ERROR_INVALID_PARAM, "more resets than sets"));
        };
        *references -= 1;
        if *references == 0 {
            announce(acl, device, ACL_RT_DEVICE_STATE_RESET_PRE);
            destroy(acl, handle);
            acl.vendor.peers.retain(|&(from, to)| from != device && to != device);
        }
        Ok(())
    }

    Steady fn aclrtGetDevice(acl, id: *mut i32) {
        put(id, current(acl)?.device as i32)
    }

    Plain fn aclrtCreateContext(acl, context: *mut aclrtContext, id: i32) {
        let device = device(acl, id)?;
        put(context, create(acl, device, None))
    }

    Releases fn aclrtDestroyContext(acl, context: aclrtContext) {
        require!(live(acl, context)?.references.is_none(), "it destroys a default context");
        destroy(acl, context);
        Ok(())
    }

    Steady fn aclrtSetCurrentContext(acl, context: aclrtContext) {
        require!(context != 0, "the context is null");
        CURRENT.set(live(acl, context)?.handle);
        Ok(())
    }

    Steady fn aclrtGetCurrentContext(acl, context: *mut aclrtContext) {
        if !acl.vendor.contexts.contains_key(&CURRENT.get()) {
            return Err(Refusal::answer(ACL_ERROR_RT_CONTEXT_NULL, "this thread has no context"));
        }
        put(context, CURRENT.get())
    }

    Plain fn aclrtSynchronizeDevice(acl) {
        let context = current(acl)?.handle;
        let streams = acl.queues.streams_where(|stream| stream.context == context);
        let outcomes: Vec<_> = streams.into_iter().map(|it| wait_for_stream(acl, it)).collect();
        outcomes.into_iter().collect()
    }

    Plain fn aclrtDeviceCanAccessPeer(acl, can: *mut i32, id: i32, peer: i32) {
        require!(device(acl, id)? != device(acl, peer)?, "a device is not its own peer");
        put(can, acl.vendor.profile.has_peer_access.into())
    }

    Plain fn aclrtDeviceEnablePeerAccess(acl, peer: i32, flags: u32) {
        require!(flags == 0, "the flags must be 0");
        let direction = towards(acl, peer)?;
        if !acl.vendor.peers.insert(direction) && acl.vendor.quirk == Some(Quirk::PeerOnce) {
            return Err(Refusal::answer(ACL_ERROR_RT_DRV_INTERNAL_ERROR, "it is enabled already"));
        }
        Ok(())
    }

    Plain fn aclrtDeviceDisablePeerAccess(acl, peer: i32) {
        let direction = towards(acl, peer)?;
        require!(acl.vendor.peers.remove(&direction), "access to that peer is not enabled");
        Ok(())
    }
}
