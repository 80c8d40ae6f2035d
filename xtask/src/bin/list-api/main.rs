//! Lists the public items of some crates by their public paths, for `cargo xtask api`.
//!
//! `list-api LISTED FILE.json...` takes the folder with the present lists and rustdoc's JSON for each
//! crate. It prints a JSON object that gives each crate's lines.
//!
//! An item is listed once, with all its members, under one of its public paths. Each other path to it
//! is a line `pub use OTHER = LISTED`. Nothing shows where the item is defined, so it can move between
//! private modules, or into another of the crates behind a re-export, and lose no line.
//!
//! It is a program of its own so that no other task has to compile `public-api`.

mod exports;
mod names;

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::exports::Crate;
use crate::names::Names;

/// Auto traits that stable Rust cannot name.
const UNSTABLE: [&str; 2] = ["core::marker::Freeze for ", "core::marker::UnsafeUnpin for "];

fn main() -> Result<()> {
    let mut args = std::env::args_os().skip(1).map(PathBuf::from);
    let folder = args.next().context("usage: list-api LISTED FILE.json...")?;
    let crates = args.map(Crate::read).collect::<Result<Vec<_>>>()?;
    let mut listed = String::new();
    for entry in fs::read_dir(folder)? {
        listed += &fs::read_to_string(entry?.path())?;
    }
    let exports = exports::find(&crates);
    let names = Names::choose(&exports, &listed);

    let mut lists = BTreeMap::<String, Vec<String>>::new();
    let mut add = |path: &str, line| lists.entry(crate_of(path).to_owned()).or_default().push(line);
    for (path, name) in names.aliases() {
        add(path, format!("pub use {path} = {name}"));
    }
    for library in &crates {
        let builder = public_api::Builder::from_rustdoc_json(&library.file);
        let api = builder.omit_blanket_impls(true).build();
        let api = api.context("cannot read rustdoc's JSON; use the Rust that CI does")?;
        // The members and impls of an item follow it. All come again for each of its paths.
        let mut seen = HashSet::new();
        let mut owner = None;
        for item in api.items() {
            if let Some(name) =
                library.definition(item.id().0).and_then(|path| names.of_item(&path))
            {
                owner = seen.insert(name).then_some(name);
            }
            let line = item.to_string();
            let is_unstable = UNSTABLE.iter().any(|name| line.contains(name));
            if let Some(owner) = owner
                && !is_unstable
                && !line.starts_with("pub use ")
            {
                add(owner, names.rewrite(&line));
            }
        }
    }
    println!("{}", serde_json::to_string(&lists)?);
    Ok(())
}

fn crate_of(path: &str) -> &str {
    path.split_once("::").map_or(path, |(name, _)| name)
}
