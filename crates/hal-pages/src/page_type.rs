//! The sizes of page, and how to get each.

use std::sync::OnceLock;

use hal::{Error, ErrorKind, Result};

use crate::os::{self, Mapping, page_size};
use crate::system::{read_number, round_up};

/// The size of a transparent huge page over 4 KiB pages, and a multiple of every ordinary page.
pub(crate) const MIN_HUGE_PAGE: usize = 2 << 20;

const POOLS: &str = "/sys/kernel/mm/hugepages";

/// The pages behind host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PageType {
    /// Whatever the system gives a program that does not ask.
    #[default]
    Default,
    /// Ordinary pages, even where the system would use huge ones unasked.
    Small,
    /// Transparent huge pages as far as the kernel finds them, and ordinary pages for the rest.
    /// They need no setting up.
    TransparentHuge,
    /// Explicit huge pages of so many bytes, one of [`huge_page_sizes`]. They come from a pool that
    /// an administrator has reserved, and are never swapped.
    Huge(usize),
}

/// Lists the sizes of explicit huge page that the kernel offers, in bytes, from small to large.
pub fn huge_page_sizes() -> Vec<usize> {
    let pools = std::fs::read_dir(POOLS).into_iter().flatten().flatten();
    let mut sizes: Vec<usize> = pools
        .filter_map(|pool| {
            let name = pool.file_name().into_string().ok()?;
            name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()
        })
        .map(|kibibytes: usize| kibibytes.saturating_mul(1024))
        .collect();
    sizes.sort_unstable();
    sizes
}

/// The alignment at which `size` bytes hold as many transparent huge pages as they can.
///
/// Such a page has 32 MiB over ordinary pages of 16 KiB, and 512 MiB over pages of 64 KiB. Only the
/// address follows that: rounding lengths up to it would waste too much.
pub(crate) fn transparent_huge_alignment(size: usize) -> usize {
    static PAGE: OnceLock<usize> = OnceLock::new();
    let page = *PAGE.get_or_init(|| {
        let page = read_number("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        page.filter(|page| page.is_power_of_two()).unwrap_or(MIN_HUGE_PAGE)
    });
    if size >= page { page.max(MIN_HUGE_PAGE) } else { MIN_HUGE_PAGE }
}

/// The name of the sysfs folder for huge pages of `page` bytes.
pub(crate) fn pool_name(page: usize) -> String {
    format!("hugepages-{}kB", page / 1024)
}

impl PageType {
    /// The unit that lengths are rounded up to, and on which a run on one node ends.
    pub(crate) fn unit(self) -> usize {
        match self {
            PageType::Default | PageType::Small => page_size(),
            PageType::TransparentHuge => MIN_HUGE_PAGE,
            PageType::Huge(page) => page,
        }
    }

    /// Maps at least `size` untouched bytes, on a multiple of `alignment`.
    pub(crate) fn map(self, size: usize, alignment: usize) -> Result<Mapping> {
        let alignment = match self {
            PageType::TransparentHuge => alignment.max(transparent_huge_alignment(size)),
            _ => alignment.max(self.unit()),
        };
        if let PageType::Huge(page) = self {
            return map_explicit(size, alignment, page);
        }
        let mapping = Mapping::new(round_up(size, self.unit())?, alignment)?;
        match self {
            PageType::Small => mapping.advise_small(),
            PageType::TransparentHuge => os::advise_huge(mapping.address(), mapping.size()),
            _ => {}
        }
        Ok(mapping)
    }
}

fn map_explicit(size: usize, alignment: usize, page: usize) -> Result<Mapping> {
    let offered = huge_page_sizes();
    if !offered.contains(&page) {
        return Err(Error::unsupported(format!(
            "this system has no huge pages of {page} bytes; the sizes it offers are {offered:?}"
        )));
    }
    let size = round_up(size, page)?;
    Mapping::explicit_huge(size, alignment, page).map_err(|error| {
        if error.kind() != ErrorKind::OutOfMemory {
            return error;
        }
        let pool = format!("{POOLS}/{}", pool_name(page));
        let count = |file| read_number(format!("{pool}/{file}")).unwrap_or(0);
        let free = count("free_hugepages").saturating_sub(count("resv_hugepages"));
        too_few_huge_pages(size + (alignment - page), page, free, &pool)
    })
}

/// The error for `size` bytes from a `pool` that has only `free` pages.
pub(crate) fn too_few_huge_pages(size: usize, page: usize, free: usize, pool: &str) -> Error {
    let message = format!(
        "that takes {} huge pages of {page} bytes, and {free} are free; reserve more in \
         {pool}/nr_hugepages",
        size.div_ceil(page)
    );
    Error::new(ErrorKind::OutOfMemory, message)
        .with_requested(size)
        .with_limit(free.saturating_mul(page))
}
