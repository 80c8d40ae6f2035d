//! Puts new pages on their nodes.
//!
//! A page that is bound to a full node gets a process killed when it is first touched. So pages are
//! faulted in at once under a policy that may fall back, and only then bound, which moves any
//! page that fell back, or fails with an error.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use hal::{Error, ErrorKind, Result};

use crate::os::{Mapping, Policy};
use crate::page_type::PageType;
use crate::request::{PageRequest, Spread, divide};
use crate::topology::{Node, nodes};

/// A function that runs `task` `times` times, on any threads, and returns when every run has ended.
pub type Repeat = fn(times: usize, task: &(dyn Fn() + Sync));

/// The bytes that one thread faults in at a time.
const CHUNK: usize = 8 << 20;

/// Maps exactly what `request` asks for, or fails.
pub(crate) fn place_strictly(request: &PageRequest, repeat: Repeat) -> Result<Mapping> {
    let PageRequest { size, alignment, pages, .. } = *request;
    let new_pages = NewPages { mapping: pages.map(size, alignment)?, pages, repeat };
    let mapping = &new_pages.mapping;
    let all = 0..mapping.size();
    match request.spread {
        // A control group's limit on huge pages would otherwise show as SIGBUS on first touch.
        Spread::Anywhere if matches!(pages, PageType::Huge(_)) => new_pages.populate(all)?,
        Spread::Anywhere => {}
        Spread::Near(node) => {
            let node = Node::nearest_usable(node.map_or_else(only_node, Ok)?)?;
            node.check_capacity(all.end, pages)?;
            new_pages.bind(all, node.id())?;
        }
        Spread::Runs(ref weights) => {
            let runs = divide(size, pages.unit(), weights);
            let mut totals: BTreeMap<_, _> = weights.iter().map(|&(node, _)| (node, 0)).collect();
            for (node, range) in &runs {
                *totals.entry(*node).or_default() += range.len();
            }
            for (node, total) in totals {
                Node::usable(node)?.check_capacity(total, pages)?;
            }
            runs.into_iter().try_for_each(|(node, range)| new_pages.bind(range, node))?;
        }
        Spread::Interleaved(ref nodes) => {
            let mut nodes = nodes.clone();
            nodes.sort_unstable();
            nodes.dedup();
            let share = all.end / pages.unit() / nodes.len() * pages.unit();
            nodes.iter().try_for_each(|&node| Node::usable(node)?.check_capacity(share, pages))?;
            mapping.set_policy(all.clone(), Policy::Interleave(&nodes))?;
            new_pages.populate(all.clone())?;
            mapping.set_policy(all, Policy::BindInterleaved(&nodes))?;
        }
        Spread::Spill { first, then, limit } => {
            let mut share = first_node_share(&Node::usable(first)?, limit, all.end, pages);
            Node::usable(then)?.check_capacity(all.end - share, pages)?;
            // The free memory is an estimate, and others allocate meanwhile.
            while let Err(error) = new_pages.bind(0..share, first) {
                if error.kind() != ErrorKind::OutOfMemory {
                    return Err(error);
                }
                share = share / pages.unit() * 7 / 8 * pages.unit();
            }
            new_pages.bind(share..all.end, then)?;
        }
    }
    Ok(new_pages.mapping)
}

/// Maps pages as near to `request` as the system allows. Nodes are preferred, and never bound.
pub(crate) fn place_by_preference(request: &PageRequest, repeat: Repeat) -> Result<Mapping> {
    let PageRequest { size, alignment, pages, .. } = *request;
    if let PageType::Huge(_) = pages {
        let explicit = pages.map(size, alignment).and_then(|mapping| {
            set_preferences(&mapping, request);
            let new_pages = NewPages { mapping, pages, repeat };
            new_pages.populate(0..new_pages.mapping.size()).map(|()| new_pages.mapping)
        });
        let transparent = || PageRequest { pages: PageType::TransparentHuge, ..request.clone() };
        return explicit.or_else(|_| place_by_preference(&transparent(), repeat));
    }
    let mapping = pages.map(size, alignment)?;
    set_preferences(&mapping, request);
    Ok(mapping)
}

/// Sets whichever preferences the system accepts.
fn set_preferences(mapping: &Mapping, request: &PageRequest) {
    let (size, pages) = (mapping.size(), request.pages);
    let runs = match request.spread {
        Spread::Anywhere | Spread::Near(None) => Vec::new(),
        Spread::Near(Some(node)) => {
            vec![(Node::nearest_usable(node).map_or(node, |node| node.id()), 0..size)]
        }
        Spread::Runs(ref weights) => divide(request.size, pages.unit(), weights),
        Spread::Interleaved(ref nodes) => {
            let _ = mapping.set_policy(0..size, Policy::Interleave(nodes));
            Vec::new()
        }
        Spread::Spill { first, then, limit } => {
            let share =
                Node::usable(first).map_or(0, |first| first_node_share(&first, limit, size, pages));
            vec![(first, 0..share), (then, share..size)]
        }
    };
    for (node, range) in runs {
        let _ = mapping.set_policy(range, Policy::Prefer(node));
    }
}

fn only_node() -> Result<u32> {
    match nodes().as_slice() {
        [node] => Ok(node.id()),
        _ => Err(Error::unsupported(
            "the system does not report which node is nearest to the device",
        )),
    }
}

/// How many of `size` bytes the first node of a spill takes.
fn first_node_share(first: &Node, limit: usize, size: usize, pages: PageType) -> usize {
    first.usable_bytes(pages).min(limit).min(size) / pages.unit() * pages.unit()
}

/// Pages that have not been handed out, and so hold only zeros.
struct NewPages {
    mapping: Mapping,
    pages: PageType,
    repeat: Repeat,
}

impl NewPages {
    fn populate(&self, range: Range<usize>) -> Result<()> {
        let chunk = CHUNK.max(self.pages.unit());
        let failure = OnceLock::new();
        let next = AtomicUsize::new(range.start);
        (self.repeat)(range.len().div_ceil(chunk), &|| {
            let start = next.fetch_add(chunk, Ordering::Relaxed).min(range.end);
            let part = start..range.end.min(start + chunk);
            // SAFETY: the pages are new, and each call takes a different chunk.
            if let Err(error) = unsafe { self.mapping.populate(part) } {
                let _ = failure.set(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn bind(&self, range: Range<usize>, node: u32) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        self.mapping
            .set_policy(range.clone(), Policy::Prefer(node))
            .and_then(|()| self.populate(range.clone()))
            .and_then(|()| self.mapping.set_policy(range, Policy::Bind(node)))
            .map_err(|error| error.context(format_args!("node {node}")))
    }
}
