//! Moves blocks of a paged cache from one process to another with NIXL, over UCX on loopback.
//!
//! ```sh
//! pip install --no-deps --target nixl nixl-cu13
//! LD_LIBRARY_PATH=nixl/.nixl_cu13.mesonpy.libs UCX_NET_DEVICES=lo cargo run --release -- cuda:0
//! ```
//!
//! memhal does not see a network card's work, so each side keeps the order with a borrow. It waits for its own
//! work on a block, and then holds `&Mem` while the block is read from outside, or `&mut Mem` while it is written.

mod registered;

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_lite::future::block_on;
use memhal::{Access, Device};
use nixl_sys::{Agent, XferDescList, XferOp};

use crate::registered::{BLOCK, Cache};

const BLOCKS: usize = 16;
const ROUNDS: u32 = 3;
/// The blocks that are wanted, each with the place that it goes to.
const MOVES: [(usize, usize); 4] = [(1, 0), (6, 9), (7, 3), (15, 12)];

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let device = arguments.first().map_or_else(Device::best, |name| Device::open(name))?;
    if arguments.get(1).is_some_and(|role| role == "prefill") {
        return prefill(&device, Link::new(std::io::stdin().as_fd().try_clone_to_owned()?.into()));
    }
    let (socket, theirs) = UnixStream::pair()?;
    let mut peer = Command::new(std::env::current_exe()?)
        .args([&device.info().id, "prefill"])
        .stdin(OwnedFd::from(theirs))
        .spawn()?;
    let decoded = decode(&device, Link::new(socket));
    let status = peer.wait()?;
    decoded?;
    ensure!(status.success(), "the prefill process failed");
    Ok(())
}

/// What a block holds in a round.
fn value(round: u32, block: usize) -> u32 {
    round * 1000 + block as u32 + 1
}

/// Fills blocks, and lets the other process read them.
fn prefill(device: &Device, mut link: Link) -> Result<()> {
    let (agent, stream) = (agent("prefill")?, device.stream()?);
    let mut cache = Cache::new(&agent, device, BLOCKS)?;
    link.send(&serde_json::to_string(&(agent.get_local_md()?, cache.address))?)?;
    for round in 0..ROUNDS {
        for (index, block) in cache.blocks.iter_mut().enumerate() {
            stream.fill(block, value(round, index))?;
        }
        // While this borrow lasts, nothing can queue a write to the blocks.
        let blocks = &cache.blocks;
        MOVES.iter().try_for_each(|&(from, _)| block_on(blocks[from].ready(Access::Read)))?;
        link.send("ready")?;
        link.recv()?;
    }
    Ok(())
}

/// Reads blocks from the other process, and checks them.
fn decode(device: &Device, mut link: Link) -> Result<()> {
    let (agent, stream) = (agent("decode")?, device.stream()?);
    let mut cache = Cache::new(&agent, device, BLOCKS)?;
    let (metadata, their_address): (Vec<u8>, usize) = serde_json::from_str(&link.recv()?)?;
    let peer = agent.load_remote_md(&metadata)?;
    for round in 0..ROUNDS {
        link.recv()?;
        // Work that the transfer must not overtake.
        cache.blocks.iter_mut().try_for_each(|block| stream.fill(block, 0))?;
        let (mut ours, mut theirs) =
            (XferDescList::new(cache.mem_type)?, XferDescList::new(cache.mem_type)?);
        // While this borrow lasts, nothing can queue any work on the blocks.
        let blocks = &mut cache.blocks;
        for (from, to) in MOVES {
            block_on(blocks[to].ready(Access::Write))?;
            ours.add_desc(cache.address + to * BLOCK, BLOCK, cache.ordinal);
            theirs.add_desc(their_address + from * BLOCK, BLOCK, cache.ordinal);
        }
        let request = agent.create_xfer_req(XferOp::Read, &ours, &theirs, &peer, None)?;
        let start = Instant::now();
        agent.post_xfer_req(&request, None)?;
        while !agent.get_xfer_status(&request)?.is_success() {
            std::hint::spin_loop();
        }
        let time = start.elapsed();
        link.send("done")?;

        for (index, block) in blocks.iter().enumerate() {
            let source = MOVES.iter().find(|&&(_, to)| to == index);
            let expected = source.map_or(0, |&(from, _)| value(round, from));
            ensure!(block.to_vec()?.iter().all(|&it| it == expected), "block {index} is wrong");
        }
        println!(
            "{} blocks of {BLOCK} bytes arrived on {device} in {time:.1?}, and all is right",
            MOVES.len()
        );
    }
    Ok(())
}

fn agent(name: &str) -> Result<Agent> {
    let agent = Agent::new(name)?;
    agent.create_backend("UCX", &agent.get_plugin_params("UCX")?.1)?;
    Ok(agent)
}

/// Lines of text between the two processes. Between machines it would be a TCP stream.
struct Link(BufReader<UnixStream>);

impl Link {
    fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    fn send(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.0.get_mut(), "{line}")?)
    }

    fn recv(&mut self) -> Result<String> {
        Ok((&mut self.0).lines().next().context("the other process has ended")??)
    }
}
