//! Finds every public path in rustdoc's JSON, and the item that it leads to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

/// The public paths of each item, by the path at which it is defined.
pub(crate) type Exports = BTreeMap<String, BTreeSet<String>>;

/// rustdoc's JSON for one crate.
pub(crate) struct Crate {
    pub(crate) file: PathBuf,
    json: Value,
}

impl Crate {
    pub(crate) fn read(file: PathBuf) -> Result<Self> {
        let bytes = std::fs::read(&file).with_context(|| file.display().to_string())?;
        Ok(Self { json: serde_json::from_slice(&bytes)?, file })
    }

    /// The path at which an item of this crate or another is defined, private modules included.
    pub(crate) fn definition(&self, id: impl ToString) -> Option<String> {
        let segments = self.json["paths"][id.to_string()]["path"].as_array()?;
        Some(Vec::from_iter(segments.iter().filter_map(Value::as_str)).join("::"))
    }

    /// What identifies a module. rustdoc gives no path for a private one, so it goes by its number.
    fn module_key(&self, id: impl ToString) -> String {
        let id = id.to_string();
        self.definition(&id).unwrap_or_else(|| format!("{}#{id}", self.file.display()))
    }

    fn item(&self, id: &Value) -> &Value {
        &self.json["index"][id.to_string()]
    }

    /// What each module holds, by its [key](Self::module_key).
    fn modules(&self) -> impl Iterator<Item = (String, Vec<Entry>)> {
        let items = self.json["index"].as_object().into_iter().flatten();
        items.filter_map(|(id, item)| {
            let children = item["inner"]["module"]["items"].as_array()?;
            Some((self.module_key(id), children.iter().filter_map(|id| self.entry(id)).collect()))
        })
    }

    fn entry(&self, id: &Value) -> Option<Entry> {
        let item = self.item(id);
        let import = &item["inner"]["use"];
        if import.is_null() {
            let name = item["name"].as_str()?.to_owned();
            return Some(Entry::Named { name, definition: self.definition(id)? });
        }
        if import["is_glob"] == true {
            return Some(Entry::Glob { definition: self.module_key(&import["id"]) });
        }
        // A trait's derive macro comes along under its name, if any crate of the build turns that on.
        if self.json["paths"][import["id"].to_string()]["kind"] == "proc_derive" {
            return None;
        }
        // An item that is hidden from the docs is known only as the source of its re-export.
        let definition = self.definition(&import["id"]);
        let definition = definition.or_else(|| import["source"].as_str().map(str::to_owned))?;
        Some(Entry::Named { name: import["name"].as_str()?.to_owned(), definition })
    }
}

/// An item or a re-export in a module.
enum Entry {
    Named { name: String, definition: String },
    Glob { definition: String },
}

/// Walks down from the root of each crate, through re-exports of the others too.
pub(crate) fn find(crates: &[Crate]) -> Exports {
    let modules: BTreeMap<_, _> = crates.iter().flat_map(Crate::modules).collect();
    let mut walk = Walk { modules: &modules, ancestors: Vec::new(), exports: Exports::new() };
    for root in crates.iter().filter_map(|library| library.definition(&library.json["root"])) {
        walk.export(&root, root.clone());
    }
    walk.exports
}

struct Walk<'a> {
    modules: &'a BTreeMap<String, Vec<Entry>>,
    /// The modules being walked, since one may re-export its own parent.
    ancestors: Vec<String>,
    exports: Exports,
}

impl Walk<'_> {
    fn export(&mut self, definition: &str, path: String) {
        self.export_contents(definition, &path);
        self.exports.entry(definition.to_owned()).or_default().insert(path);
    }

    fn export_contents(&mut self, module: &str, path: &str) {
        let Some(entries) = self.modules.get(module) else { return };
        if self.ancestors.iter().any(|ancestor| ancestor == module) {
            return;
        }
        self.ancestors.push(module.to_owned());
        for entry in entries {
            match entry {
                Entry::Named { name, definition } => {
                    self.export(definition, format!("{path}::{name}"));
                }
                Entry::Glob { definition } if self.modules.contains_key(definition) => {
                    self.export_contents(definition, path);
                }
                // An enum's variants, or a module of a crate that is not listed.
                Entry::Glob { definition } => {
                    self.export(&format!("{definition}::*"), format!("{path}::*"));
                }
            }
        }
        self.ancestors.pop();
    }
}
