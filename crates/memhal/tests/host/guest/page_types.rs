//! Transparent huge pages are on by default. Nodes 0 and 2 have eight explicit pages of 2 MiB, node
//! 1 has none, and node 2 has one of 1 GiB.

use std::process::Command;

use memhal::host::{PageType, Placement, Protection, huge_page_sizes};
use memhal::{ErrorKind, Kind};

use super::touched;
use crate::kernel::{address, entry, figure, node_at, runs};
use crate::{MIB, host, refused};

const HUGE: PageType = PageType::Huge(2 * MIB);

#[test]
#[ignore = "needs cargo xtask vm"]
fn small_pages_stay_small_where_the_system_would_make_them_huge() {
    let huge_bytes = |pages| {
        let mem = touched(Placement::node(2).aligned(2 * MIB).pages(pages), 4);
        figure(address(&mem), "AnonHugePages")
    };
    assert_eq!([PageType::Default, PageType::Small].map(huge_bytes), [4 * MIB, 0]);

    let setting = "/sys/kernel/mm/transparent_hugepage/enabled";
    std::fs::write(setting, "madvise").unwrap();
    let on_request = [PageType::Default, PageType::TransparentHuge].map(huge_bytes);
    std::fs::write(setting, "always").unwrap();
    assert_eq!(on_request, [0, 4 * MIB]);
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn explicit_huge_pages_come_in_every_size_offered() {
    assert_eq!(huge_page_sizes(), [2 * MIB, 1024 * MIB]);
    for page in huge_page_sizes() {
        let mem = Placement::node(2).pages(PageType::Huge(page)).alloc::<u8>(100).unwrap();
        assert_eq!((figure(address(&mem), "KernelPageSize"), node_at(address(&mem))), (page, 2));
    }
    let unknown = Placement::anywhere().pages(PageType::Huge(16 * MIB)).alloc::<u8>(1);
    refused(unknown, ErrorKind::Unsupported, "[2097152, 1073741824]");
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn explicit_huge_pages_spread_over_nodes_and_return_to_their_pool() {
    let by_ratio = Placement::ratios([(2, 1), (0, 2)]);
    assert_eq!(runs(&touched(by_ratio.pages(HUGE), 7)), [(2, 2 * MIB), (0, 5 * MIB)]);
    assert_eq!(runs(&touched(Placement::interleaved([0, 2]).pages(HUGE), 32)).len(), 16);
    let spilled = touched(Placement::spill(2, 0).pages(HUGE), 20);
    assert_eq!(runs(&spilled), [(2, 16 * MIB), (0, 4 * MIB)]);
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn too_few_huge_pages_say_where_to_reserve_more() {
    let too_many = Placement::anywhere().pages(HUGE);
    let words = "17 huge pages of 2097152 bytes, and 16 are free; reserve more in /sys/kernel/mm";
    refused(too_many.alloc::<u8>(33 * MIB), ErrorKind::OutOfMemory, words);
    let fallback = touched(too_many.preferred(), 34);
    assert!(fallback.unbound_reason().unwrap().to_string().contains(words));
    assert_eq!(figure(address(&fallback), "KernelPageSize"), 4096);

    let elsewhere = Placement::node(1).pages(HUGE).alloc::<u8>(1);
    refused(elsewhere, ErrorKind::OutOfMemory, "node1/hugepages/hugepages-2048kB/nr_hugepages");
}

#[test]
#[ignore = "needs cargo xtask vm"]
fn protection_covers_a_whole_huge_page_and_every_run() {
    let mut mem = touched(Placement::ratios([(0, 1), (2, 1)]).pages(HUGE), 3);
    mem.protect(Protection::READ | Protection::EXECUTE).unwrap();
    for at in [address(&mem), address(&mem) + 4 * MIB - 1] {
        assert!(entry(at).unwrap().contains(" r-xp "));
    }
}

/// Only the figure in sysfs is changed, to that of an Arm kernel with pages of 16 KiB.
#[test]
#[ignore = "needs cargo xtask vm"]
fn memory_is_aligned_for_the_kernels_own_size_of_transparent_huge_page() {
    const SIZE: &str = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size";
    if std::fs::read_to_string(SIZE).unwrap() != "33554432\n" {
        // A process reads the figure once, so the test runs again in one that sees the new figure.
        let script =
            format!("echo 33554432 > /tmp/size && mount --bind /tmp/size {SIZE} && \"$@\"");
        let mut child = Command::new("unshare");
        child.args(["-m", "sh", "-c", &script, "sh"]).arg(std::env::current_exe().unwrap());
        child.args([std::thread::current().name().unwrap(), "--exact", "--ignored"]);
        let said = String::from_utf8(child.output().unwrap().stdout).unwrap();
        return assert!(said.contains("ok. 1 passed"), "{said}");
    }
    let placed = Placement::anywhere().pages(PageType::TransparentHuge);
    // Each is 2 MiB over, so that neighbours cannot all be aligned by chance.
    let large = [placed.alloc::<u8>(34 * MIB), host().alloc(34 * MIB, Kind::Host)];
    for mem in large {
        assert_eq!(address(&mem.unwrap()) % (32 * MIB), 0);
    }
    let small = placed.alloc::<u8>(1).unwrap();
    assert_eq!(figure(address(&small), "Size"), 2 * MIB);
}
