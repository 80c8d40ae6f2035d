//! Finds the places in a file that name something through the crate's root.

use proc_macro2::{Ident, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{ItemExternCrate, ItemMod, ItemUse, UseTree};

pub(super) struct Reference {
    /// The top-level module that it is in, or `None` in the crate root.
    pub(super) from: Option<String>,
    pub(super) line: usize,
    pub(super) target: Target,
}

pub(super) enum Target {
    /// A path through `crate::NAME`, however it is spelled.
    Name(String),
    /// The root itself, imported by a glob or under another name.
    Root,
    /// The declaration of a top-level module.
    Declaration(String),
    /// A module whose file is not where its name says.
    PathAttribute,
}

/// `file` is the path below `src`. Comments, doc links and strings do not count.
pub(super) fn find(file: &str, text: &str) -> syn::Result<Vec<Reference>> {
    let mut module: Vec<_> = file.trim_end_matches(".rs").split('/').map(String::from).collect();
    if file == "lib.rs" || file.ends_with("/mod.rs") {
        module.pop();
    }
    let mut finder = Finder { module, references: Vec::new() };
    finder.visit_file(&syn::parse_file(text)?);
    Ok(finder.references)
}

struct Finder {
    /// The path of the module being visited.
    module: Vec<String>,
    references: Vec<Reference>,
}

impl Finder {
    fn add(&mut self, at: &Ident, target: Target) {
        let from = self.module.first().cloned();
        self.references.push(Reference { from, line: at.span().start().line, target });
    }

    /// Records a path if it passes through the root. No other path can leave a top-level module.
    fn path(&mut self, segments: &[&Ident]) {
        let mut depth = self.module.len();
        for &segment in segments {
            match segment.to_string().as_str() {
                "crate" => depth = 0,
                "super" => depth = depth.saturating_sub(1),
                "self" => {}
                name if depth == 0 => return self.add(segment, Target::Name(name.into())),
                _ => return,
            }
        }
        if depth == 0
            && !self.module.is_empty()
            && let Some(last) = segments.last()
        {
            self.add(last, Target::Root);
        }
    }

    fn use_tree(&mut self, prefix: &[&Ident], tree: &UseTree) {
        match tree {
            UseTree::Path(path) => self.use_tree(&[prefix, &[&path.ident]].concat(), &path.tree),
            UseTree::Name(name) => self.path(&[prefix, &[&name.ident]].concat()),
            UseTree::Rename(rename) => self.path(&[prefix, &[&rename.ident]].concat()),
            UseTree::Glob(_) => self.path(prefix),
            UseTree::Group(group) => group.items.iter().for_each(|it| self.use_tree(prefix, it)),
        }
    }
}

impl<'ast> Visit<'ast> for Finder {
    fn visit_item_mod(&mut self, item: &'ast ItemMod) {
        if self.module.is_empty() {
            self.add(&item.ident, Target::Declaration(item.ident.to_string()));
        }
        if item.attrs.iter().any(|attribute| attribute.path().is_ident("path")) {
            self.add(&item.ident, Target::PathAttribute);
        }
        self.module.push(item.ident.to_string());
        visit::visit_item_mod(self, item);
        self.module.pop();
    }

    fn visit_item_extern_crate(&mut self, item: &'ast ItemExternCrate) {
        if item.ident == "self" {
            self.add(&item.ident, Target::Root);
        }
    }

    fn visit_item_use(&mut self, item: &'ast ItemUse) {
        self.use_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        self.path(&Vec::from_iter(path.segments.iter().map(|segment| &segment.ident)));
        visit::visit_path(self, path);
    }

    /// `pub(crate)` and `pub(in crate::pool)` use nothing.
    fn visit_visibility(&mut self, _: &'ast syn::Visibility) {}

    /// The inside of a macro or an attribute, which has no syntax tree.
    fn visit_token_stream(&mut self, tokens: &'ast TokenStream) {
        let tokens = Vec::from_iter(tokens.clone());
        let mut rest = tokens.as_slice();
        while let [first, after @ ..] = rest {
            let mut segments = Vec::new();
            while let [TokenTree::Ident(name), TokenTree::Punct(a), TokenTree::Punct(b), more @ ..] =
                rest
                && [a.as_char(), b.as_char()] == [':', ':']
            {
                segments.push(name);
                rest = more;
            }
            if segments.is_empty() {
                if let TokenTree::Group(group) = first {
                    self.visit_token_stream(&group.stream());
                }
                rest = after;
                continue;
            }
            // What ends the path is a name, a glob or a group, as in a `use`.
            match rest.first().map(|last| syn::parse2(last.clone().into())) {
                Some(Ok(tree)) => self.use_tree(&segments, &tree),
                _ => self.path(&segments),
            }
        }
    }
}
