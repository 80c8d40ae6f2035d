//! Nodes 0 and 1 have 512 MiB and a processor each; node 2 has 2 GiB.

use memhal::host::{PageType, Placement, nodes, residency};
use memhal::{ErrorKind, Mem};

use super::touched;
use crate::kernel::{address, node_at, runs};
use crate::{MIB, host, random, refused};

#[test]
#[ignore = "needs cargo xtask vm"]
fn nodes_are_listed_with_their_processors_and_a_thread_can_run_on_one() {
    let nodes = nodes();
    let listed: Vec<_> = nodes.iter().map(|node| (node.id(), node.cpus())).collect();
    assert_eq!(listed, [(0, &[0][..]), (1, &[1]), (2, &[])]);
    assert!((400 * MIB..=512 * MIB).contains(&nodes[1].total_memory()));
    for node in &nodes[..2] {
        node.bind_current_thread().unwrap();
        assert_eq!(runs(&touched(Placement::anywhere(), 1)), [(node.id(), MIB)]);
    }
    refused(nodes[2].bind_current_thread(), ErrorKind::Unsupported, "no processor");
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn memory_is_on_its_node_and_says_so() {
    for node in 0..3 {
        let mut mem = Placement::node(node).preferred().alloc::<u32>(MIB).unwrap();
        assert_eq!(residency(&mem).unwrap().nodes().collect::<Vec<_>>(), [(node, 4 * MIB)]);
        mem.attach(&host()).unwrap();
        mem.fill(1).unwrap();
        assert_eq!((runs(&mem), mem.unbound_reason().is_none()), (vec![(node, 4 * MIB)], true));
    }
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn ratios_and_lengths_give_runs_in_order() {
    let by_ratio = touched(Placement::ratios([(2, 1), (0, 2), (1, 5)]), 8);
    assert_eq!(runs(&by_ratio), [(2, MIB), (0, 2 * MIB), (1, 5 * MIB)]);
    let by_length =
        Placement::lengths([(1, 1024), (2, 512), (1, 2048)]).alloc::<u64>(3584).unwrap();
    assert_eq!(runs(&by_length), [(1, 8192), (2, 4096), (1, 16384)]);
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn interleaved_pages_alternate() {
    let runs = runs(&touched(Placement::interleaved([2, 0]).pages(PageType::Small), 4));
    assert_eq!(runs.len(), 1024);
    assert!(runs.iter().all(|&(node, _)| node != 1));
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn residency_counts_the_bytes_of_a_view_and_touches_none() {
    let spread = touched(Placement::ratios([(0, 1), (2, 1)]), 2);
    let found = residency(spread.view(MIB - 10..MIB + 5000).unwrap()).unwrap();
    assert_eq!((found.bytes_on(0), found.bytes_on(2), found.absent()), (10, 5000, 0));

    let mut lazy = Placement::anywhere().pages(PageType::Small).alloc::<u8>(8 * MIB).unwrap();
    lazy.write().unwrap()[5 * MIB] = 1;
    assert_eq!(residency(&lazy).unwrap().absent(), 8 * MIB - 4096);
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_spill_fills_its_first_node_or_stops_at_its_limit() {
    let limited = touched(Placement::spill_after(2, 3 * MIB, 0), 4);
    assert_eq!(runs(&limited), [(2, 3 * MIB), (0, MIB)]);
    assert_eq!(runs(&touched(Placement::spill(1, 2), 4)), [(1, 4 * MIB)]);

    // Node 0 is the nearer, so the kernel's own fallback would not choose node 2.
    let available = nodes()[1].available_memory();
    let spilled = Placement::spill(1, 2).alloc::<u8>(520 * MIB).unwrap();
    let [(1, head), (2, _)] = runs(&spilled)[..] else { panic!("{:?}", residency(&spilled)) };
    assert!(head > available / 4 * 3, "{head} of {available} bytes");
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_full_node_is_an_error_and_never_a_kill() {
    let node = Placement::node(1);
    refused(node.alloc::<u8>(600 * MIB), ErrorKind::TooLarge, "node 1 is asked for 629145600");
    let _most = node.alloc::<u8>(nodes()[1].available_memory() - 64 * MIB).unwrap();
    refused(node.alloc::<u8>(128 * MIB), ErrorKind::OutOfMemory, "available");
    // This passes the estimate, and runs into the reserve that the kernel keeps. The estimate leaves
    // out the free pages that processors hold, which may make up for the reserve until they are used.
    let mut granted = Vec::new();
    let refusal = loop {
        match node.alloc::<u8>(nodes()[1].available_memory() - MIB) {
            Ok(mem) => granted.push(mem),
            refusal => break refusal,
        }
    };
    refused(refusal, ErrorKind::OutOfMemory, "the node is full");
    drop(granted);
    host().trim().unwrap();

    let preferred = touched(node.preferred(), 128);
    assert_eq!(preferred.unbound_reason().unwrap().kind(), ErrorKind::OutOfMemory);
    assert!((MIB..128 * MIB).contains(&residency(&preferred).unwrap().bytes_on(1)));
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn a_missing_node_is_named_with_those_that_exist() {
    let placement = Placement::ratios([(2, 1), (7, 1)]);
    let words = "there is no node 7; the nodes are [0, 1, 2]";
    refused(placement.alloc::<u8>(2 * MIB), ErrorKind::InvalidArgument, words);
    let preferred = touched(placement.preferred(), 2);
    assert!(preferred.unbound_reason().unwrap().to_string().contains(words));
    assert_eq!(runs(&preferred)[0], (2, MIB));
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn memory_near_a_device_is_on_its_node_if_that_is_known() {
    let card = crate::card::card(|info| info.numa_node = Some(2));
    assert_eq!(runs(&touched(Placement::near(&card), 1)), [(2, MIB)]);
    refused(Placement::near(&host()).alloc::<u8>(1), ErrorKind::Unsupported, "nearest");
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn pages_move_with_their_bytes_and_address() {
    let (bytes, mut mem): (_, Mem<u8>) = (random(MIB), Placement::node(0).alloc(MIB).unwrap());
    mem.copy_from_slice(&bytes).unwrap();
    let at = address(&mem);
    refused(mem.move_to_node(3), ErrorKind::InvalidArgument, "no node 3");
    assert_eq!(node_at(at), 0);
    mem.move_to_node(2).unwrap();
    assert_eq!((address(&mem), runs(&mem)), (at, vec![(2, MIB)]));
    assert!(mem.read().unwrap() == bytes);
}

/// A real one would change the numbers of the guest's other nodes, so node 0 pretends.
#[test]
#[ignore = "needs cargo xtask vm"]
fn near_a_node_with_no_memory_is_the_nearest_that_has_some() {
    const REPORT: &str = "/sys/devices/system/node/node0/meminfo";
    let run = |program, args: &[&str]| {
        assert!(std::process::Command::new(program).args(args).status().unwrap().success());
    };
    std::fs::write("/tmp/meminfo", "Node 0 MemTotal: 0 kB\n").unwrap();
    run("mount", &["--bind", "/tmp/meminfo", REPORT]);
    let placed =
        Placement::near(&crate::card::card(|info| info.numa_node = Some(0))).alloc::<u8>(MIB);
    run("umount", &[REPORT]);
    assert_eq!(runs(&placed.unwrap()), [(1, MIB)]);
}
