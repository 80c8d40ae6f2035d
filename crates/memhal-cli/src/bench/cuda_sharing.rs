//! The rows that share memory with a second process, beside the driver's legacy IPC.

use std::ffi::c_char;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::{CudaContext, sys};
use memhal::share::{Channel, Frozen};
use memhal::{AllocOptions, Capabilities, Device, Kind, Mem};

use super::race::{Bench, Case};
use super::samples::Samples;
use super::{GIB, MIB, report};

/// What the peer is asked, in one byte. It answers the first three with the nanoseconds that an opening took.
const OPEN_FROZEN: u8 = 0;
const OPEN_LEGACY: u8 = 1;
const NOTHING: u8 = 2;
/// It accepts a channel, and sends every slot back.
const RETURN_SLOTS: u8 = 3;

/// The last byte of all that is shared.
const MARK: u8 = 0xA5;

pub(super) fn rows(bench: &mut Bench, device: &Device) -> Result<()> {
    if !device.info().has(Capabilities::EXPORT_MEMORY) {
        return Ok(());
    }
    // It counts as the largest of the usual sizes, so that it runs unless a smaller limit is given.
    let has_room = device.info().total_memory.is_some_and(|total| total / 32 >= GIB);
    if bench.wants("share-open", device, GIB) && has_room {
        open(bench, device, GIB.saturating_mul(8))?;
    }
    for size in [8 * MIB, GIB] {
        if bench.wants("share-move", device, size) {
            round_trips(bench, device, size)?;
        }
    }
    Ok(device.trim()?)
}

fn open(bench: &mut Bench, device: &Device, size: usize) -> Result<()> {
    let mut mem = device.alloc(size, AllocOptions::new(Kind::Device).shareable())?;
    mem.fill(MARK)?;
    let (frozen, plain) = (Frozen::new(mem)?, plain_memory(device, size)?);
    let (mut peer, mut ours, mut theirs) =
        (Peer::start(device)?, Samples::default(), Samples::default());
    for _ in 0..15 {
        peer.socket.write_all(&[OPEN_FROZEN])?;
        frozen.send(&peer.socket)?;
        ours.push(peer.answer()?);
        theirs.push(peer.open_legacy(&plain)?);
    }
    bench.add(Case::new("share-open", device, size, &["cuIpcOpenMemHandle"]), &ours, &theirs);
    Ok(())
}

fn round_trips(bench: &mut Bench, device: &Device, size: usize) -> Result<()> {
    const TRIPS: usize = 201;
    let (plain, mut peer) = (plain_memory(device, size)?, Peer::start(device)?);
    let [mut ours, mut woken, mut theirs, mut bare] = std::array::from_fn(|_| Samples::default());
    for _ in 0..TRIPS {
        theirs.take(1, || peer.open_legacy(&plain).map(drop))?;
    }
    for _ in 0..TRIPS {
        bare.take(1, || {
            peer.socket.write_all(&[NOTHING])?;
            peer.answer().map(drop)
        })?;
    }

    peer.socket.write_all(&[RETURN_SLOTS])?;
    let (mut channel, mut slots) =
        Channel::create(peer.socket.try_clone()?, device, 1, size, Kind::Device)?;
    let mut trip = |message: &[u8], fill: Option<u8>| -> Result<Vec<u8>> {
        let mut slot = slots.pop().context("the slot is lost")?;
        fill.map_or(Ok(()), |value| slot.view_mut(..)?.fill(value))?;
        slot.send(message)?;
        let (slot, answer) = channel.recv()?;
        slots.push(slot);
        Ok(answer)
    };
    ensure!(trip(b"read", Some(MARK))? == [MARK], "share-move: the peer saw other bytes");
    for _ in 0..TRIPS {
        ours.take(1, || trip(&[], None).map(drop))?;
    }
    for _ in 0..TRIPS {
        std::thread::sleep(Duration::from_millis(1));
        woken.take(1, || trip(&[], None).map(drop))?;
    }
    let baseline = ["cuIpcGetMemHandle, then open and close"];
    let row = bench.add(Case::new("share-move", device, size, &baseline), &ours, &theirs);
    row.note = Some(format!(
        "{} if the peer is asleep; a bare message takes {}",
        report::time(woken.median()),
        report::time(bare.median())
    ));
    Ok(())
}

/// Memory from `cuMemAlloc`, which legacy IPC exports.
fn plain_memory(device: &Device, size: usize) -> Result<Mem<u8>> {
    let mut mem = device.alloc(size, AllocOptions::new(Kind::Device).dedicated())?;
    mem.fill(MARK)?;
    Ok(mem)
}

/// The second process.
struct Peer {
    process: Child,
    socket: UnixStream,
}

impl Peer {
    fn start(device: &Device) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["bench-peer", &device.info().id]).stdin(OwnedFd::from(theirs));
        // It would overwrite this process's log.
        Ok(Self { process: command.env_remove("MEMHAL_ALLOC_LOG").spawn()?, socket })
    }

    fn open_legacy(&mut self, mem: &Mem<u8>) -> Result<Duration> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the address starts an allocation of `cuMemAlloc`, which outlives the peer's use of it.
        unsafe { sys::cuIpcGetMemHandle(&mut handle, mem.device_ptr()?.address()) }.result()?;
        self.socket.write_all(
            &[&[OPEN_LEGACY], bytemuck::cast_slice::<_, u8>(&handle.reserved)].concat(),
        )?;
        self.answer()
    }

    fn answer(&mut self) -> Result<Duration> {
        let mut nanoseconds = [0; 8];
        self.socket.read_exact(&mut nanoseconds).context("the second process has ended")?;
        Ok(Duration::from_nanos(u64::from_le_bytes(nanoseconds)))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.socket.shutdown(std::net::Shutdown::Both);
        _ = self.process.wait();
    }
}

/// What the second process does, until the first hangs up.
pub(crate) fn serve(device: &str) -> Result<()> {
    let (device, mut request) = (Device::open(device)?, [0]);
    let context = CudaContext::new(super::ordinal(&device))?;
    context.bind_to_thread()?;
    let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    while socket.read(&mut request)? > 0 {
        let time = match request[0] {
            OPEN_FROZEN => open_frozen(&socket, &device)?,
            OPEN_LEGACY => open_legacy(&mut socket)?,
            NOTHING => Duration::ZERO,
            RETURN_SLOTS => return return_slots(socket),
            other => bail!("there is no request {other}"),
        };
        socket.write_all(&(time.as_nanos() as u64).to_le_bytes())?;
    }
    Ok(())
}

fn last_byte(mem: &Mem<u8>) -> Result<Vec<u8>> {
    Ok(mem.view(mem.len() - 1..)?.to_vec()?)
}

fn open_frozen(socket: &UnixStream, device: &Device) -> Result<Duration> {
    let (frozen, start) = (Frozen::<u8>::recv(socket)?, Instant::now());
    let mem = frozen.open()?;
    let time = start.elapsed();
    ensure!(last_byte(&mem)? == [MARK], "share-open: the memory holds other bytes");
    drop(mem);
    device.trim()?;
    Ok(time)
}

fn open_legacy(socket: &mut UnixStream) -> Result<Duration> {
    const LAZY_PEER_ACCESS: u32 = 1;
    let (mut reserved, mut address) = ([0 as c_char; 64], 0);
    socket.read_exact(bytemuck::cast_slice_mut(&mut reserved))?;
    let start = Instant::now();
    // SAFETY: the exporter keeps the memory until it has this process's answer.
    unsafe {
        sys::cuIpcOpenMemHandle_v2(
            &mut address,
            sys::CUipcMemHandle { reserved },
            LAZY_PEER_ACCESS,
        )
        .result()?;
        let time = start.elapsed();
        sys::cuIpcCloseMemHandle(address).result()?;
        Ok(time)
    }
}

fn return_slots(socket: UnixStream) -> Result<()> {
    let mut channel = Channel::<u8>::accept(socket)?;
    while let Ok((slot, message)) = channel.recv() {
        let answer = if message.is_empty() { message } else { last_byte(&slot)? };
        slot.send(&answer)?;
    }
    Ok(())
}
