//! Streams and events.

use std::cell::Cell;
use std::ffi::c_void;

use sim_core::{Machine, Refusal, Result, Work, export, put, require};

use crate::abi::*;
use crate::context::{current, live};
use crate::failure::{check_running, wait_for_event, wait_for_stream};
use crate::profile::Quirk;
use crate::{SIMULATOR, Session};

/// A flag of the simulator's own, for an event from `aclrtCreateEventExWithFlag`.
const REUSABLE: u32 = 1 << 31;

thread_local! {
    pub(crate) static CAPTURE_MODE: Cell<aclmdlRICaptureMode> =
        const { Cell::new(ACL_MODEL_RI_CAPTURE_MODE_GLOBAL) };
}

/// A stream of any context. Null is the current context's default.
fn any_stream(acl: &mut Session, stream: aclrtStream) -> Result<aclrtStream> {
    let context = current(acl)?;
    let stream = if stream == 0 { context.default_stream } else { stream };
    acl.queues.stream(stream).map(|_| stream)
}

/// A stream that must belong to the current context.
pub(crate) fn own_stream(acl: &mut Session, stream: aclrtStream) -> Result<aclrtStream> {
    let stream = any_stream(acl, stream)?;
    let is_own = current(acl)?.handle == acl.queues.stream(stream)?.context;
    require!(is_own => ACL_ERROR_RT_STREAM_CONTEXT, "the stream belongs to another context");
    Ok(stream)
}

/// A stream of the current context that takes more work.
pub(crate) fn running_stream(acl: &mut Session, stream: aclrtStream) -> Result<aclrtStream> {
    let (stream, context) = (own_stream(acl, stream)?, current(acl)?.handle);
    check_running(acl, context)?;
    Ok(stream)
}

/// Whether an event has been reached. Only in stop-on-failure mode does this report failed work.
fn query(acl: &mut Session, event: aclrtEvent) -> Result<bool> {
    let context = acl.queues.event(event)?.context;
    check_running(acl, context)?;
    acl.poll(event)
}

/// The flags of an event, which must be of the current device.
fn own_event(acl: &mut Session, event: aclrtEvent) -> Result<u32> {
    let &mut sim_core::Event { context, flags, .. } = acl.queues.event(event)?;
    require!(live(acl, context)?.device == current(acl)?.device, "the event is another device's");
    Ok(flags)
}

fn has_place_for_an_event(acl: &mut Session, device: usize) -> bool {
    let Machine { vendor, queues, .. } = &mut **acl;
    let limit = vendor.profile.events;
    if vendor.event_places.len() + vendor.lingering.len() < limit {
        return true;
    }
    vendor.lingering.retain(|(_, point)| !queues.has_run(point));
    let holders = vendor.event_places.values().chain(vendor.lingering.iter().map(|it| &it.0));
    holders.filter(|&&holder| holder == device).count() < limit
}

fn create_event(acl: &mut Session, flags: u32) -> Result<aclrtEvent> {
    let context = current(acl)?;
    let known = ACL_EVENT_SYNC | ACL_EVENT_CAPTURE_STREAM_PROGRESS | ACL_EVENT_TIME_LINE | REUSABLE;
    require!(flags & !REUSABLE != 0 && flags & !known == 0, "the flags are {flags:#x}");
    Ok(acl.queues.create_event(context.handle, flags))
}

export! {
    Plain fn aclrtCreateStream(acl, stream: *mut aclrtStream) {
        let context = current(acl)?.handle;
        if acl.queues.streams_where(|it| it.context == context).len() >= acl.vendor.profile.streams {
            return Err(Refusal::answer(ACL_ERROR_RT_NO_STREAM_RESOURCE, "no stream is left"));
        }
        put(stream, acl.queues.create_stream(context, 0, false))
    }

    Releases fn aclrtDestroyStream(acl, stream: aclrtStream) {
        require!(stream != 0, "the stream is null");
        own_stream(acl, stream)?;
        let drained = wait_for_stream(acl, stream);
        acl.queues.destroy_stream(stream).and(drained)
    }

    Plain fn aclrtSynchronizeStream(acl, stream: aclrtStream) {
        let stream = any_stream(acl, stream)?;
        wait_for_stream(acl, stream)
    }

    Plain fn aclrtStreamWaitEvent(acl, stream: aclrtStream, event: aclrtEvent) {
        let (stream, flags) = (running_stream(acl, stream)?, own_event(acl, event)?);
        require!(flags & ACL_EVENT_SYNC != 0, "the event was not created with ACL_EVENT_SYNC");
        require!(!acl.queues.stream(stream)?.is_capturing, "a graph waits for an outside event");
        let point = acl.queues.event(event)?.point.clone();
        require!(point.is_some() || flags & REUSABLE != 0, "the event has not been recorded");
        point.map_or(Ok(()), |point| acl.enqueue(stream, Work::Wait(point)))?;
        if acl.vendor.profile.has_early_events() {
            let after = acl.queues.tail(stream);
            acl.vendor.waits.push((event, after));
        }
        Ok(())
    }

    Plain fn aclrtLaunchHostFunc(
        acl, stream: aclrtStream, function: aclrtHostFunc, argument: *mut c_void,
    ) {
        let stream = running_stream(acl, stream)?;
        acl.enqueue(stream, Work::Call(function, argument.expose_provenance()))?;
        acl.vendor.host_functions += 1;
        if acl.vendor.quirk == Some(Quirk::HostFunctionFailsLate) && acl.vendor.host_functions > 1 {
            return Err(Refusal::answer(ACL_ERROR_RT_DRV_INTERNAL_ERROR, "its wait was not queued"));
        }
        Ok(())
    }

    Plain fn aclrtCreateEvent(acl, event: *mut aclrtEvent) {
        put(event, create_event(acl, ACL_EVENT_SYNC | ACL_EVENT_TIME_LINE)?)
    }

    Plain fn aclrtCreateEventWithFlag(acl, event: *mut aclrtEvent, flags: u32) {
        let is_known = flags == ACL_EVENT_TIME_LINE || !acl.vendor.profile.has_early_events();
        require!(is_known, "this release has no flag but ACL_EVENT_TIME_LINE");
        put(event, create_event(acl, flags)?)
    }

    Plain fn aclrtCreateEventExWithFlag(acl, event: *mut aclrtEvent, flags: u32) {
        put(event, create_event(acl, flags | REUSABLE)?)
    }

    Releases fn aclrtDestroyEvent(acl, event: aclrtEvent) {
        own_event(acl, event)?;
        let Machine { vendor, queues, .. } = &mut **acl;
        vendor.waits.retain(|(_, after)| !queues.is_lost && !queues.has_run(after));
        let is_awaited = vendor.waits.iter().any(|&(awaited, _)| awaited == event);
        require!(!is_awaited, "a stream has yet to get past its wait for the event");
        let point = acl.queues.destroy_event(event)?.filter(|point| !acl.queues.has_run(point));
        let place = acl.vendor.event_places.remove(&event);
        acl.vendor.lingering.extend(place.zip(point));
        Ok(())
    }

    Plain fn aclrtRecordEvent(acl, event: aclrtEvent, stream: aclrtStream) {
        let (stream, flags) = (running_stream(acl, stream)?, own_event(acl, event)?);
        if acl.vendor.event_places.contains_key(&event) {
            require!(flags & REUSABLE != 0, "only an Ex event may be recorded again");
        } else {
            let device = current(acl)?.device;
            require!(
                has_place_for_an_event(acl, device) => ACL_ERROR_RT_NO_EVENT_RESOURCE,
                "the device has no event left, so the real call would block"
            );
            acl.vendor.event_places.insert(event, device);
        }
        acl.queues.record(event, stream)
    }

    Plain fn aclrtSynchronizeEvent(acl, event: aclrtEvent) {
        own_event(acl, event)?;
        wait_for_event(acl, event)
    }

    Plain fn aclrtQueryEventStatus(acl, event: aclrtEvent, status: *mut aclrtEventRecordedStatus) {
        own_event(acl, event)?;
        put(status, match query(acl, event)? {
            true => ACL_EVENT_RECORDED_STATUS_COMPLETE,
            false => ACL_EVENT_RECORDED_STATUS_NOT_READY,
        })
    }

    Plain fn aclrtQueryEvent(acl, event: aclrtEvent, status: *mut aclrtEventStatus) {
        require!(own_event(acl, event)? & REUSABLE == 0, "it does not take an Ex event");
        put(status, match query(acl, event)? {
            true => ACL_EVENT_STATUS_COMPLETE,
            false => ACL_EVENT_STATUS_NOT_READY,
        })
    }

    Plain fn aclrtEventElapsedTime(acl, ms: *mut f32, start: aclrtEvent, end: aclrtEvent) {
        let mut time = |event| {
            let is_timed = own_event(acl, event)? & ACL_EVENT_TIME_LINE != 0;
            acl.queues.event(event)?.time.get().copied().filter(|_| is_timed).ok_or_else(|| {
                Refusal::violation(ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID, "an event has no time")
            })
        };
        let (start, end) = (time(start)?, time(end)?);
        put(ms, end.saturating_duration_since(start).as_secs_f32() * 1000.0)
    }

    // What is captured is checked and then thrown away: there is no graph to replay.
    Plain fn aclmdlRICaptureBegin(acl, stream: aclrtStream, mode: aclmdlRICaptureMode) {
        acl.vendor.offer(acl.vendor.profile.is_a2)?;
        own_stream(acl, stream)?;
        acl.queues.stream(stream)?.is_capturing = true;
        if mode == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL {
            acl.vendor.global_captures.insert(stream);
        }
        Ok(())
    }

    Plain fn aclmdlRICaptureEnd(acl, stream: aclrtStream, graph: *mut aclmdlRI) {
        let was_capturing = std::mem::take(&mut acl.queues.stream(stream)?.is_capturing);
        require!(was_capturing, "the stream is not being captured");
        acl.vendor.global_captures.remove(&stream);
        put(graph, 0)
    }

    Steady fn aclmdlRICaptureThreadExchangeMode(acl, mode: *mut aclmdlRICaptureMode) {
        acl.vendor.offer(acl.vendor.profile.is_a2)?;
        require!(!mode.is_null() && *mode <= ACL_MODEL_RI_CAPTURE_MODE_RELAXED, "it is not a mode");
        put(mode, CAPTURE_MODE.replace(*mode))
    }

    Plain fn aclmdlRICaptureGetInfo(
        acl, stream: aclrtStream, status: *mut aclmdlRICaptureStatus, _graph: *mut aclmdlRI,
    ) {
        acl.vendor.offer(acl.vendor.profile.is_a2)?;
        let stream = own_stream(acl, stream)?;
        put(status, match acl.queues.stream(stream)?.is_capturing {
            true => ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE,
            false => ACL_MODEL_RI_CAPTURE_STATUS_NONE,
        })
    }
}
