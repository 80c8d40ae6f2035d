//! Chooses the one public path by which the lists name each item.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::crate_of;
use crate::exports::Exports;

pub(crate) struct Names {
    /// The name of each item, by the path at which it is defined.
    by_definition: HashMap<String, String>,
    /// The name of each item, by each of its public paths.
    by_public_path: BTreeMap<String, String>,
}

impl Names {
    /// An item keeps the name that it has in `listed`, for as long as that path leads to it. A new
    /// item gets its shortest path, in its own crate if it has one there. An item of a crate that is
    /// not listed keeps the path at which it is defined, which is all that rustdoc gives for it.
    pub(crate) fn choose(exports: &Exports, listed: &str) -> Self {
        let declarations = listed.lines().filter(|line| !line.starts_with("pub use "));
        let in_use: HashSet<_> = declarations.flat_map(words).collect();
        let mut names = Self { by_definition: HashMap::new(), by_public_path: BTreeMap::new() };
        for (definition, paths) in exports {
            let own_crate = crate_of(definition);
            let rank = |path: &&String| {
                (!in_use.contains(path.as_str()), crate_of(path) != own_crate, path.len())
            };
            let is_listed_crate = exports.get(own_crate).is_some_and(|it| it.contains(own_crate));
            let name = match paths.iter().min_by_key(rank) {
                Some(path) if is_listed_crate => path,
                _ => definition,
            };
            names.by_definition.insert(definition.clone(), name.clone());
            names.by_public_path.extend(paths.iter().map(|path| (path.clone(), name.clone())));
        }
        names
    }

    pub(crate) fn of_item(&self, definition: &str) -> Option<&str> {
        self.by_definition.get(definition).map(String::as_str)
    }

    /// Each public path that is not its item's name, with that name.
    pub(crate) fn aliases(&self) -> impl Iterator<Item = (&String, &String)> {
        self.by_public_path.iter().filter(|(path, name)| path != name)
    }

    /// Replaces each path in `line` by the name of the item that it leads to.
    pub(crate) fn rewrite(&self, line: &str) -> String {
        words(line).map(|word| self.rewrite_path(word)).collect()
    }

    fn rewrite_path(&self, path: &str) -> String {
        // A member's path starts with its item's, so the longest known start is the item.
        let ends = path.rmatch_indices("::").map(|(end, _)| end);
        for end in [path.len()].into_iter().chain(ends) {
            let (item, member) = path.split_at(end);
            if let Some(name) = self.by_public_path.get(item).or(self.by_definition.get(item)) {
                return format!("{name}{member}");
            }
        }
        path.to_owned()
    }
}

/// Cuts a line into paths and the text between them.
fn words(mut line: &str) -> impl Iterator<Item = &str> {
    let is_in_path = |letter: char| letter.is_alphanumeric() || matches!(letter, '_' | ':');
    std::iter::from_fn(move || {
        let first = line.chars().next()?;
        let run = line.split(|letter| !is_in_path(letter)).next()?.trim_end_matches(':');
        let (word, rest) = line.split_at(run.len().max(first.len_utf8()));
        line = rest;
        Some(word)
    })
}
