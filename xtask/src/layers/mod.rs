//! `cargo xtask layers`: fails if a module of `memhal` names one in a higher layer.

mod paths;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use self::paths::{Reference, Target};
use crate::project::Project;

const SOURCES: &str = "crates/memhal/src";

/// The top-level modules, from the bottom. Each may use the layers below its own. Only those of the
/// top layer may use each other, and then without a cycle.
const LAYERS: &[&[&str]] = &[
    &["sys", "shape"],
    &["driver"],
    &["order"],
    &["pool"],
    &["storage"],
    &["transfer"],
    &["api"],
    &["host", "image", "share", "interop", "android", "opencl", "ascend", "forbidden", "guide"],
];
const TOP: usize = LAYERS.len() - 1;

/// The text of each file, by its path below [`SOURCES`].
type Sources = BTreeMap<String, String>;

pub(crate) fn run(project: &Project) -> Result<()> {
    let mut sources = Sources::new();
    let root = project.sh.current_dir().join(SOURCES);
    read(&project.sh, &root, &root, &mut sources)?;
    let violations = violations(&sources)?;
    for violation in &violations {
        println!("{SOURCES}/{violation}");
    }
    ensure!(violations.is_empty(), "{} places break the layers", violations.len());
    println!("all {} files of {SOURCES} keep to the layers", sources.len());
    Ok(())
}

fn read(sh: &Shell, root: &Path, folder: &Path, sources: &mut Sources) -> Result<()> {
    for path in sh.read_dir(folder)? {
        if path.is_dir() {
            read(sh, root, &path, sources)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let name = path.strip_prefix(root)?.display().to_string().replace('\\', "/");
            sources.insert(name, sh.read_file(&path)?);
        }
    }
    Ok(())
}

/// One message for each place that breaks a rule, starting with its file and line.
fn violations(sources: &Sources) -> Result<Vec<String>> {
    let mut references = Vec::new();
    for (file, text) in sources {
        let found = paths::find(file, text).with_context(|| format!("cannot parse {file}"))?;
        references.extend(found.into_iter().map(|reference| (file, reference)));
    }
    let imports = references.iter().filter_map(|(_, reference)| match &reference.target {
        Target::Name(name) => Some((reference.from.as_deref()?, name.as_str())),
        _ => None,
    });
    let imports: BTreeSet<_> = imports.collect();
    let messages = references.iter().filter_map(|(file, reference)| {
        Some(format!("{file}:{}: {}", reference.line, objection(reference, &imports)?))
    });
    Ok(messages.collect())
}

/// The rule that `reference` breaks, if any. `imports` holds every pair of a module and one it uses.
fn objection(reference: &Reference, imports: &BTreeSet<(&str, &str)>) -> Option<String> {
    let (from, to) = match (&reference.target, reference.from.as_deref()) {
        (Target::Declaration(name), _) if layer(name).is_none() => {
            return Some(format!("the module `{name}` has no layer; add it to the table in xtask"));
        }
        (Target::PathAttribute, _) => {
            return Some("`#[path]` hides which layer a file is in; move the file".into());
        }
        (Target::Root, _) => {
            return Some("this imports the whole crate; name the module that is needed".into());
        }
        (Target::Name(to), Some(from)) if to != from => (from, to.as_str()),
        // The crate root is above every layer.
        _ => return None,
    };
    let Some(to_layer) = layer(to) else {
        return Some(format!(
            "`crate::{to}` is no module of a layer; use the module that defines it"
        ));
    };
    // A module without a layer has been reported where it is declared.
    let from_layer = layer(from)?;
    if to_layer < from_layer {
        None
    } else if to_layer > from_layer {
        Some(format!("`{from}` uses `{to}`, which is in a higher layer"))
    } else if from_layer != TOP {
        Some(format!("`{from}` uses `{to}`, which is beside it and not below"))
    } else {
        leads_to(to, from, imports).then(|| format!("`{from}` uses `{to}`, which makes a cycle"))
    }
}

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|modules| modules.contains(&module))
}

/// Whether a chain of imports within the top layer leads from `start` to `goal`.
fn leads_to(start: &str, goal: &str, imports: &BTreeSet<(&str, &str)>) -> bool {
    let (mut reached, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(module) = pending.pop() {
        for &(from, to) in imports {
            if from == module && layer(to) == Some(TOP) && reached.insert(to) {
                pending.push(to);
            }
        }
    }
    reached.contains(goal)
}
