//! `list-api` on real rustdoc output: which edits to a pair of small crates lose a released line.
#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use xshell::{Shell, cmd};

const LOW: &str = "mod error { pub struct Error; } pub use error::Error;";
const NODE: &str = "
    #[derive(Clone)] pub struct Node { pub id: u32 }
    impl Node { pub fn bind(&self) -> Result<(), low::Error> { Ok(()) } }
    pub fn nodes() -> Vec<Node> { Vec::new() }";
const ROOT: &str = "pub use low::Error; pub fn pick<T: Copy>(_: T) -> Option<Node> { None }";

/// Each line with the name of its crate.
type Lines = BTreeSet<(String, String)>;

static RELEASED: LazyLock<Lines> =
    LazyLock::new(|| list(&[("low", LOW), ("high", &high())], &Lines::new()));

/// The crate `high` as it was released.
fn high() -> String {
    format!("mod topology {{ {NODE} }} pub use topology::{{Node, nodes}}; {ROOT}")
}

/// Lists crates, given by name and source. A crate may use those before it.
fn list(crates: &[(&str, &str)], listed: &Lines) -> Lines {
    let sh = Shell::new().unwrap();
    let folder = sh.create_temp_dir().unwrap();
    sh.change_dir(folder.path());
    sh.set_var("RUSTC_BOOTSTRAP", "1");
    let lines = listed.iter().map(|(_, line)| format!("{line}\n"));
    sh.write_file("listed/all.txt", String::from_iter(lines)).unwrap();
    let mut options = vec!["--edition=2024".to_owned(), "--crate-type=lib".into(), "-L.".into()];
    for (name, source) in crates {
        sh.write_file(format!("{name}.rs"), source).unwrap();
        let flags = &options;
        cmd!(sh, "rustc {flags...} --emit=metadata {name}.rs").quiet().run().unwrap();
        let json = ["-Zunstable-options", "--output-format=json", "--out-dir=."];
        cmd!(sh, "rustdoc {flags...} {json...} {name}.rs").quiet().run().unwrap();
        options.push(format!("--extern={name}=lib{name}.rmeta"));
    }
    let lister = env!("CARGO_BIN_EXE_list-api");
    let files = crates.iter().map(|(name, _)| format!("{name}.json"));
    let output = cmd!(sh, "{lister} listed {files...}").read().unwrap();
    let lists: BTreeMap<String, Vec<String>> = serde_json::from_str(&output).unwrap();
    let pairs = lists.iter().flat_map(|(name, lines)| lines.iter().map(move |line| (name, line)));
    pairs.map(|(name, line)| (name.clone(), line.clone())).collect()
}

/// The released lines that `crates` no longer have.
fn gone(crates: &[(&str, &str)]) -> Vec<String> {
    RELEASED.difference(&list(crates, &RELEASED)).map(|(_, line)| line.clone()).collect()
}

fn assert_lost(gone: &[String], parts: &[&str]) {
    for part in parts {
        assert!(gone.iter().any(|line| line.contains(part)), "{part} is not in {gone:#?}");
    }
}

#[test]
fn items_are_named_by_their_public_paths() {
    for line in [
        "pub use high::Error = low::Error",
        "pub fn high::Node::bind(&self) -> core::result::Result<(), low::Error>",
        "pub high::Node::id: u32",
    ] {
        assert!(RELEASED.contains(&("high".into(), line.into())), "{line} is not in {RELEASED:#?}");
    }
}

#[test]
fn moving_between_private_modules_and_adding_paths_loses_nothing() {
    let low = LOW.replace("error", "failure");
    let more = "pub use low; pub use core::marker::Copy; pub use a::b::Node as N;";
    let high = format!("mod a {{ pub mod b {{ {NODE} }} }} pub use a::b::*; {ROOT} {more}");
    assert_eq!(gone(&[("low", &low), ("high", &high)]), [""; 0]);
}

#[test]
fn moving_into_another_crate_behind_a_re_export_loses_nothing() {
    let pages = format!("mod numa {{ {NODE} }} pub use numa::*;");
    for exports in ["pub use pages::{Node, nodes};", "pub use pages::*;"] {
        let high = format!("{exports} {ROOT}");
        assert_eq!(gone(&[("low", LOW), ("pages", &pages), ("high", &high)]), [""; 0]);
    }
}

#[test]
fn a_change_to_an_item_that_has_moved_is_seen() {
    let pages = NODE
        .replace("pub fn bind", "pub fn pin")
        .replace("#[derive(Clone)]", "")
        .replace("id: u32", "id: u64, _raw: *const u8");
    let high = format!("pub use pages::*; {ROOT}");
    let gone = gone(&[("low", LOW), ("pages", &pages), ("high", &high)]);
    assert_lost(&gone, &["Node::bind", "Clone for high::Node", "Node::id", "Send for high::Node"]);
    assert!(!gone.contains(&"pub struct high::Node".to_owned()));
}

#[test]
fn a_path_that_has_gone_or_leads_elsewhere_is_seen() {
    let low = format!("{LOW} pub struct Other;");
    let root = ROOT.replace("low::Error", "low::Other as Error");
    // `Node` is still public, but only in the crate that it has moved to.
    let high = format!("use pages::Node; pub use pages::nodes as all; {root}");
    let gone = gone(&[("low", &low), ("pages", NODE), ("high", &high)]);
    assert_lost(&gone, &["pub use high::Error", "pub struct high::Node", "pub fn high::nodes"]);
}
