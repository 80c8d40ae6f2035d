//! Memory and streams that another library made. A raw buffer or queue plays that part.

use std::sync::Arc;

use hal::Request;
use memhal::{Access, Capabilities, ErrorKind, Kind, Mem, Native};

use crate::context::{Context, KIB};
use crate::hold::stays_pending;
use crate::verdict::{Stop, Verdict, ensure, refused, same};

cases!(OneDevice:
    adopted_memory_is_used_in_place_and_its_owner_dropped,
    an_owner_outlives_the_work_on_its_memory,
    adopted_memory_is_released_after_its_work_and_acquired,
    a_null_address_gives_the_owner_back,
    an_adopted_stream_is_ordered_and_its_owner_dropped,
);

const LEN: usize = 4 * KIB;

/// Adopted memory, on a device of its own.
struct Adoption {
    cx: Context,
    mem: Mem<u8>,
    native: Native,
    /// The owner has the only other reference.
    witness: Arc<()>,
}

fn adopt(cx: &Context) -> Verdict<Adoption> {
    cx.require(Capabilities::FOREIGN_MEMORY)?;
    let allocator = cx.subject.open()?;
    let buffer = allocator.allocate(Request::new(LEN, Kind::Device))?;
    let queue = allocator.create_queue()?;
    // SAFETY: the range is the whole buffer, and the work ends here.
    unsafe { queue.fill(&*buffer, 0..LEN, &[7]) }.and(queue.synchronize())?;
    let native = buffer.native().ok_or_else(|| Stop::fail("device memory has no address"))?;
    let (cx, witness) = (cx.on(allocator)?, Arc::new(()));
    // SAFETY: the buffer is of this device, filled and idle, and goes into the owner.
    let mem =
        unsafe { cx.device.adopt(native, LEN, Kind::Device, (buffer, Arc::clone(&witness)))? };
    Ok(Adoption { cx, mem, native, witness })
}

fn adopted_memory_is_used_in_place_and_its_owner_dropped(cx: &Context) -> Verdict {
    let Adoption { cx, mut mem, native, witness } = adopt(cx)?;
    same(&mem.to_vec()?, &[7; LEN])?;
    let (stream, data) = (cx.device.stream()?, cx.random(LEN));
    let arg = stream.launch(|launch| launch.read(&mem))?;
    let is_in_place = match native {
        Native::Address(address) => arg.ptr()?.address() == address,
        Native::Handle(handle) => {
            arg.handle().map(|at| (at.raw.addr(), at.byte_offset))? == (handle, 0)
        }
        _ => false,
    };
    ensure!(is_in_place, "kernels get {arg:?}, not {native:?}");
    stream.copy(&mut mem, &cx.holding(Kind::Pinned, &data)?)?;
    same(&mem.to_vec()?, &data)?;
    ensure!(Arc::strong_count(&witness) == 2, "the owner went before the memory");
    drop(mem);
    cx.device.trim()?;
    ensure!(Arc::strong_count(&witness) == 1, "the owner was not dropped");
    Ok(())
}

fn an_owner_outlives_the_work_on_its_memory(cx: &Context) -> Verdict {
    let Adoption { cx, mem, witness, .. } = adopt(cx)?;
    let (stream, mut dst) = (cx.device.stream()?, cx.device.upload(&[0; LEN])?);
    let hold = cx.stall(&stream)?;
    stream.copy(&mut dst, &mem)?;
    drop(mem);
    stays_pending(|| Ok(Arc::strong_count(&witness) == 1))?;
    hold.release()?;
    // Nothing prompts this: memory is released soon after its work has ended.
    cx.poll_until(|| Ok(Arc::strong_count(&witness) == 1))?;
    same(&dst.to_vec()?, &[7; LEN])
}

fn adopted_memory_is_released_after_its_work_and_acquired(cx: &Context) -> Verdict {
    let Adoption { cx, mut mem, .. } = adopt(cx)?;
    let (stream, mut dst) = (cx.device.stream()?, cx.device.upload(&[0; LEN])?);
    let hold = cx.stall(&stream)?;
    stream.copy(&mut dst, &mem)?;
    ensure!(
        mem.queue_release_external(Access::Read)?.is_complete()?,
        "a reader waited for a reader"
    );
    refused(stream.fill(&mut mem, 0), ErrorKind::InvalidArgument, "released")?;
    let released = mem.queue_release_external(Access::Write)?;
    refused(mem.to_vec(), ErrorKind::InvalidArgument, "released")?;
    stays_pending(|| released.is_complete())?;
    hold.release()?;
    released.synchronize()?;
    mem.acquire_external()?;
    mem.fill(1)?;
    same(&dst.to_vec()?, &[7; LEN])?;
    refused(dst.release_external(), ErrorKind::InvalidArgument, "not adopted").map(drop)
}

fn a_null_address_gives_the_owner_back(cx: &Context) -> Verdict {
    for null in [Native::Address(0), Native::Handle(0)] {
        // SAFETY: null is refused before anything uses it.
        let Err(refusal) = (unsafe { cx.device.adopt::<u8, _>(null, 1, Kind::Device, 42) }) else {
            return Err(Stop::fail("null was adopted"));
        };
        refused(Err::<(), _>(refusal.error().clone()), ErrorKind::InvalidArgument, "null")?;
        ensure!(refusal.into_inner() == 42, "another owner came back");
    }
    Ok(())
}

fn an_adopted_stream_is_ordered_and_its_owner_dropped(cx: &Context) -> Verdict {
    cx.require(Capabilities::FOREIGN_STREAMS)?;
    let allocator = cx.subject.open()?;
    let (queue, witness) = (allocator.create_queue()?, Arc::new(()));
    let (cx, raw) = (cx.on(allocator)?, queue.native());
    // SAFETY: the queue is of this device, and goes into the owner.
    let adopted = unsafe { cx.device.adopt_stream(raw, (queue, Arc::clone(&witness)))? };
    ensure!(adopted.as_raw() == raw, "its handle changed");

    let (own, data) = (cx.device.stream()?, cx.random(LEN));
    let (mut first, mut second) = (cx.device.upload(&[0; LEN])?, cx.device.upload(&[0; LEN])?);
    own.copy(&mut first, &cx.holding(Kind::Pinned, &data)?)?;
    adopted.copy(&mut second, &first)?;
    own.fill(&mut first, 0)?;
    drop(adopted);
    same(&second.to_vec()?, &data)?;
    drop((first, second));
    cx.device.trim()?;
    ensure!(Arc::strong_count(&witness) == 1, "the owner was not dropped");
    Ok(())
}
