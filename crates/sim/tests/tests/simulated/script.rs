//! A script that uses every ability, in steps that stand alone.
//!
//! A step returns the first error that it meets. Whenever memhal reports success, the step checks
//! the bytes, and panics if they are wrong.

use futures_lite::future::block_on;
use memhal::{
    Access, Advice, AllocOptions, Capabilities, Device, ErrorKind, GrowableMem, Kind, Location,
    Mem, Native, Piece, Result, Rows, SleepSet,
};

use crate::rig::noise;

/// It is given a device, and that device's neighbour or else the same one again.
pub(crate) type Step = fn(&Device, &Device) -> Result<()>;

pub(crate) const STEPS: &[(&str, Step)] = &[
    ("kinds", kinds),
    ("streams", streams),
    ("staging", staging),
    ("shapes", shapes),
    ("uploads", uploads),
    ("awaits", awaits),
    ("files", files),
    ("fills", fills),
    ("attach", attach),
    ("launch", launch),
    ("events", events),
    ("neighbour", neighbour),
    ("reuse", reuse),
    ("growing", growing),
    ("sleeping", sleeping),
];

const LEN: usize = 4096;

#[track_caller]
fn expect(mem: &Mem<u8>, bytes: &[u8]) -> Result<()> {
    assert!(mem.to_vec()? == bytes, "the bytes of {mem:?} are wrong after a reported success");
    Ok(())
}

fn holding(device: &Device, kind: Kind, bytes: &[u8]) -> Result<Mem<u8>> {
    let mut mem = device.alloc(bytes.len(), kind)?;
    mem.copy_from_slice(bytes).map(|()| mem)
}

fn kinds(device: &Device, _: &Device) -> Result<()> {
    let (bytes, info) = (noise(LEN), device.info());
    let mut last = device.upload(&bytes)?;
    let kinds = Kind::ALL.iter().filter(|&&kind| info.supports(kind)).map(|&kind| kind.into());
    let combined = AllocOptions::new(Kind::Pinned).write_combined();
    for options in kinds.chain(info.has(Capabilities::WRITE_COMBINING).then_some(combined)) {
        let mut next = device.alloc(LEN, options)?;
        next.copy_from(&last)?;
        if next.kind() == Kind::Managed {
            next.advise(Advice::ReadMostly)?;
            device.stream()?.prefetch(&next, Location::Host)?;
        }
        last = next;
    }
    assert!(device.available_memory()? <= info.total_memory.unwrap());
    expect(&last, &bytes)
}

/// Each copy needs the one before it, on the other stream, and one source is dropped in flight.
pub(crate) fn streams(device: &Device, _: &Device) -> Result<()> {
    let (first, second, bytes) = (device.stream()?, device.stream()?, noise(LEN));
    let mut middle = first.alloc(LEN, Kind::Device)?;
    let mut end = second.alloc(LEN, Kind::Pinned)?;
    first.copy(&mut middle, &holding(device, Kind::Pinned, &bytes)?)?;
    second.copy(&mut end, &middle)?;
    first.fill(&mut middle, 9)?;
    expect(&end, &bytes)?;
    first.synchronize()?;
    expect(&middle, &[9; LEN])
}

fn staging(device: &Device, _: &Device) -> Result<()> {
    let bytes = noise((1 << 20) + 77);
    expect(&device.upload(&bytes)?, &bytes)
}

fn shapes(device: &Device, _: &Device) -> Result<()> {
    let (stream, bytes) = (device.stream()?, noise(LEN));
    let (source, mut model) = (holding(device, Kind::Pinned, &bytes)?, vec![0; LEN]);
    let mut mem = device.alloc(LEN, Kind::Device)?;
    // The first rows can be queued on every driver; ACL makes the second block.
    for (start, pitch) in [(0, 128), (1024, 100)] {
        let rows = Rows { width: 40, height: 3, dst_pitch: pitch, src_pitch: 64 };
        stream.copy_rows(mem.view_mut(start..)?, &source, rows)?;
        (0..3)
            .for_each(|y| model[start + y * pitch..][..40].copy_from_slice(&bytes[y * 64..][..40]));
    }
    let pieces = [Piece { dst: 2048, src: 640, len: 70 }, Piece { dst: 2304, src: 0, len: 9 }];
    stream.copy_pieces(&mut mem, &source, &pieces)?;
    pieces.iter().for_each(|it| model[it.dst_range()].copy_from_slice(&bytes[it.src_range()]));
    stream.copy_pieces_within(&mut mem, &[Piece { dst: 3001, src: 2049, len: 50 }])?;
    model.copy_within(2049..2099, 3001);
    expect(&mem, &model)
}

fn uploads(device: &Device, _: &Device) -> Result<()> {
    let options = memhal::StreamOptions::new().priority(memhal::Priority::High);
    let (stream, bytes) = (device.stream_with(options)?, noise(LEN));
    let blocks = stream.upload(&bytes)?.into_blocks(LEN / 2)?;
    let mut swapped = stream.alloc(LEN, Kind::Pinned)?.into_blocks(LEN / 2)?;
    stream.copy_batch(swapped.iter_mut().zip(blocks.iter().rev()))?;
    expect(&swapped[0], &bytes[LEN / 2..])?;
    expect(&swapped[1], &bytes[..LEN / 2])
}

fn awaits(device: &Device, other: &Device) -> Result<()> {
    let bytes = noise(LEN);
    let mut near = block_on(device.upload_async(bytes.clone()))?;
    device.stream()?.fill(near.view_mut(..64)?, 7)?;
    let mut far = other.alloc(LEN, Kind::Device)?;
    block_on(far.copy_from_async(&near))?;
    assert!(block_on(far.to_vec_async())? == [&[7; 64], &bytes[64..]].concat());
    Ok(())
}

fn files(device: &Device, _: &Device) -> Result<()> {
    let (file, bytes) = (tempfile::tempfile().unwrap(), noise(300 << 10));
    device.upload(&bytes)?.write_file(&file, 1)?;
    let mut mem = device.alloc(bytes.len(), Kind::Device)?;
    mem.read_file(&file, 1)?;
    expect(&mem, &bytes)
}

fn fills(device: &Device, _: &Device) -> Result<()> {
    let mut words = device.alloc::<u32>(40, Kind::Device)?;
    device.stream()?.fill(words.view_mut(..32)?, 0x0102_0304)?;
    assert_eq!(words.to_vec()?, [[0x0102_0304; 32].as_slice(), &[0; 8]].concat());
    let mut pixels = device.alloc(5, Kind::Device)?;
    pixels.fill([1u8, 2, 3])?;
    assert_eq!(pixels.to_vec()?, [[1, 2, 3]; 5]);
    Ok(())
}

fn attach(device: &Device, _: &Device) -> Result<()> {
    let (stream, bytes) = (device.stream()?, noise(LEN));
    let mut host = device.alloc(LEN, Kind::Host)?;
    host.attach_or_copy(device)?;
    stream.copy(&mut host, &device.upload(&bytes)?)?;
    host.detach(device)?;
    expect(&host, &bytes)
}

fn launch(device: &Device, _: &Device) -> Result<()> {
    let (stream, bytes) = (device.stream()?, noise(LEN));
    let (lent, mut pinned) = (device.upload(&bytes)?, device.alloc(LEN, Kind::Pinned)?);
    let address = stream.launch(|launch| launch.read(&lent)?.ptr())?.address();
    stream.synchronize()?;
    // SAFETY: the memory is idle, and each owner keeps what is adopted alive and uses it no more.
    let (adopted, wrapped) = unsafe {
        let adopted: Mem<u8> = device.adopt(Native::Address(address), LEN, Kind::Device, lent)?;
        (adopted, device.adopt_stream(stream.as_raw(), stream)?)
    };
    wrapped.copy(&mut pinned, &adopted)?;
    if device.info().has(Capabilities::HOST_FUNCTIONS) {
        let (sender, receiver) = std::sync::mpsc::channel();
        wrapped.launch(|launch| launch.call(move || _ = sender.send(())))?;
        wrapped.synchronize()?;
        assert!(receiver.try_recv().is_ok(), "a host function did not run");
    }
    expect(&pinned, &bytes)
}

fn events(device: &Device, _: &Device) -> Result<()> {
    let (first, second) = (device.stream()?, device.stream()?);
    let mut mem = device.alloc(LEN, Kind::Device)?;
    let can_time = device.info().has(Capabilities::TIMED_EVENTS);
    let record = || if can_time { first.record_timed() } else { first.record() };
    let start = record()?;
    first.fill(&mut mem, 3)?;
    let end = record()?;
    second.wait(&end)?;
    let waited = second.record()?;
    while !waited.is_complete()? {}
    assert!(mem.is_ready(Access::Read)?, "a stream did not wait for an event");
    if can_time {
        end.elapsed_since(&start)?;
    }
    expect(&mem, &[3; LEN])
}

fn neighbour(device: &Device, other: &Device) -> Result<()> {
    let (here, there, bytes) = (device.stream()?, other.stream()?, noise(LEN));
    let (mut near, mut far) = (device.upload(&bytes)?, other.alloc(LEN, Kind::Device)?);
    here.copy(&mut far, &near)?;
    there.copy(near.view_mut(..LEN / 2)?, far.view(LEN / 2..)?)?;
    expect(&near, &bytes[LEN / 2..].repeat(2))
}

/// Memory that is dropped with work queued comes back zeroed, on another stream.
fn reuse(device: &Device, _: &Device) -> Result<()> {
    let (first, second) = (device.stream()?, device.stream()?);
    first.fill(&mut first.alloc::<u8>(LEN, Kind::Device)?, 5)?;
    let (fresh, mut pinned) =
        (second.alloc(LEN, Kind::Device)?, holding(device, Kind::Pinned, &[1; LEN])?);
    second.copy(&mut pinned, &fresh)?;
    expect(&pinned, &[0; LEN])?;
    drop((fresh, pinned));
    device.trim()
}

/// `None` on a device that has no virtual memory, or no addresses to spare.
fn growable(device: &Device) -> Result<Option<GrowableMem<u8>>> {
    match device.alloc_growable(4 << 20, Kind::Device) {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
        Err(error)
            if error.kind() == ErrorKind::OutOfMemory
                && error.call() == Some("cuMemAddressReserve") =>
        {
            Ok(None)
        }
        made => made.map(Some),
    }
}

fn growing(device: &Device, _: &Device) -> Result<()> {
    let Some(mut mem) = growable(device)? else { return Ok(()) };
    let bytes = noise(LEN);
    mem.resize(LEN)?;
    mem.view_mut(..)?.copy_from(&bytes)?;
    if let Err(error) = mem.resize(2 << 20 | LEN) {
        assert_eq!(mem.len(), LEN, "a refused growth changed the length");
        return expect(&mem, &bytes).and(Err(error));
    }
    mem.resize(LEN / 2)?;
    mem.resize(LEN)?;
    expect(&mem, &[&bytes[..LEN / 2], &[0; LEN / 2]].concat())
}

/// Whichever call fails, both buffers are asleep or neither is, and what was saved comes back.
fn sleeping(device: &Device, _: &Device) -> Result<()> {
    let Some(mut discarded) = growable(device)? else { return Ok(()) };
    let bytes = noise(LEN);
    let mut saved = device.upload(&bytes)?;
    discarded.resize(LEN)?;
    device.stream()?.fill(&mut discarded, 1)?;
    let mut outcome = SleepSet::new().save(&mut saved).discard(&mut discarded).sleep();
    if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
        // The pool was refused its range, and uses slabs.
        return expect(&saved, &bytes);
    }
    for _ in 0..2 {
        let is_asleep = |mem: &Mem<u8>| {
            mem.is_ready(Access::Read).is_err_and(|it| it.to_string().contains("asleep"))
        };
        assert_eq!(is_asleep(&saved), is_asleep(&discarded));
        outcome = outcome.and(SleepSet::new().save(&mut saved).discard(&mut discarded).wake());
    }
    expect(&saved, &bytes).and(outcome)?;
    expect(&discarded, &[0; LEN])
}
