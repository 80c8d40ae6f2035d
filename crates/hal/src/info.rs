//! What a device is, and what it can do.

use std::fmt;

use crate::Kind;

bitflags::bitflags! {
    /// What a device can do beyond device memory, pinned memory, copies, fills, streams and events.
    ///
    /// A declared ability is a promise: the conformance suite does not skip it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Capabilities: u64 {
        /// It allocates [`Kind::Mapped`].
        const MAPPED = 1 << 0;
        /// It allocates [`Kind::Managed`], and takes prefetches and advice.
        const MANAGED = 1 << 1;
        /// Pinned and mapped memory can be write-combined.
        const WRITE_COMBINING = 1 << 2;
        /// Host memory can be attached in place, for its copies and its kernels.
        const ATTACH_HOST = 1 << 3;
        /// A dma-buf can be attached in place.
        const ATTACH_DMA_BUF = 1 << 4;
        /// Attaching huge pages makes the same pinned or mapped memory as allocating it, sooner.
        const PIN_BY_ATTACHING = 1 << 5;
        /// Kernels take addresses, which are fixed for life. Otherwise they take handles.
        const POINTERS = 1 << 6;
        /// It adopts device memory that another library allocated.
        const FOREIGN_MEMORY = 1 << 7;
        /// It wraps streams that another library made.
        const FOREIGN_STREAMS = 1 << 8;
        /// It reserves address ranges, and commits memory to parts of them.
        const VIRTUAL_MEMORY = 1 << 9;
        /// Its memory is the host's own, so staging a copy gains nothing.
        const SHARES_HOST_MEMORY = 1 << 10;
        /// Events can be timed.
        const TIMED_EVENTS = 1 << 11;
        /// Its streams run host functions in order.
        const HOST_FUNCTIONS = 1 << 12;
        /// The CPU does not cache pinned or mapped memory, so reading it is slow.
        const UNCACHED_PINNED = 1 << 13;
        /// It allocates device memory that other processes and APIs can import.
        const EXPORT_MEMORY = 1 << 14;
        /// It imports memory that was exported on a device with the same [UUID](DeviceInfo::uuid).
        const IMPORT_MEMORY = 1 << 15;
        /// Host memory that can only be read can be attached too.
        const ATTACH_READ_ONLY = 1 << 16;
        /// A dma-buf that the CPU cannot map can be attached too.
        const ATTACH_UNMAPPED_DMA_BUF = 1 << 17;
        /// Android's hardware buffers can be attached, for its kernels to use in place.
        const ATTACH_HARDWARE_BUFFER = 1 << 18;
    }
}

/// What sort of processor a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceClass {
    /// A driver that runs its kernels on the CPU.
    Software,
    /// The host itself.
    Host,
    /// An accelerator on the host's own memory.
    Integrated,
    /// An accelerator with memory of its own.
    Discrete,
}

impl fmt::Display for DeviceClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            DeviceClass::Software => "software",
            DeviceClass::Host => "host",
            DeviceClass::Integrated => "integrated",
            DeviceClass::Discrete => "discrete",
        })
    }
}

/// The facts about a device, which never change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name that opens it: `host`, or a backend and an ordinal such as `cuda:0`.
    pub id: String,
    /// The product, as its driver calls it.
    pub name: String,
    /// The driver and its version, for people to read.
    pub driver: String,
    /// What sort of processor it is.
    pub class: DeviceClass,
    /// What it can do.
    pub capabilities: Capabilities,
    /// Bytes of device memory, if the driver tells.
    pub total_memory: Option<usize>,
    /// The most bytes that one allocation of any kind may have.
    pub max_allocation: usize,
    /// A power of two. Every allocation starts on a multiple of it, and so should parts of one.
    pub alignment: usize,
    /// Bytes that must stay unused behind each part of an allocation, after rounding it up to 32.
    pub padding: usize,
    /// A power of two. A row or piece that starts off a multiple of it makes its copy block.
    pub copy_alignment: usize,
    /// The unit in which virtual memory is reserved and committed: a power of two.
    pub granularity: usize,
    /// The NUMA node nearest to it, if the system tells.
    pub numa_node: Option<u32>,
    /// What names the hardware in every process and API, if the driver tells. The host has none.
    pub uuid: Option<[u8; 16]>,
}

impl DeviceInfo {
    /// A device with no capability and no limit. A backend then sets what it knows.
    pub fn new(id: impl Into<String>, name: impl Into<String>, class: DeviceClass) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            driver: String::new(),
            class,
            capabilities: Capabilities::empty(),
            total_memory: None,
            max_allocation: isize::MAX as usize,
            alignment: 1,
            padding: 0,
            copy_alignment: 1,
            granularity: 1,
            numa_node: None,
            uuid: None,
        }
    }

    /// The backend's name: [`id`](Self::id) without the ordinal.
    pub fn backend(&self) -> &str {
        self.id.split_once(':').map_or(&self.id, |(backend, _)| backend)
    }

    /// Whether it declares all of `capabilities`.
    pub fn has(&self, capabilities: Capabilities) -> bool {
        self.capabilities.contains(capabilities)
    }

    /// Whether memory of `kind` can be allocated through it.
    pub fn supports(&self, kind: Kind) -> bool {
        match kind {
            Kind::Device | Kind::Pinned | Kind::Host => true,
            Kind::Mapped => self.has(Capabilities::MAPPED),
            Kind::Managed => self.has(Capabilities::MANAGED),
        }
    }

    /// The best kind for results that the CPU will read: one that the CPU caches.
    ///
    /// It is [`Kind::Mapped`] where kernels can write such memory in place and cross no link.
    /// Otherwise the results are to be copied into it, and it is [`Kind::Pinned`], or [`Kind::Host`]
    /// where pinned memory is [uncached](Capabilities::UNCACHED_PINNED).
    pub fn readback_kind(&self) -> Kind {
        if self.has(Capabilities::UNCACHED_PINNED) {
            Kind::Host
        } else if self.has(Capabilities::MAPPED | Capabilities::SHARES_HOST_MEMORY) {
            Kind::Mapped
        } else {
            Kind::Pinned
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_are_mapped_only_where_that_is_cached_and_crosses_no_link() {
        let kind = |capabilities| {
            DeviceInfo { capabilities, ..DeviceInfo::new("", "", DeviceClass::Integrated) }
                .readback_kind()
        };
        let shared = Capabilities::MAPPED | Capabilities::SHARES_HOST_MEMORY;
        assert_eq!(kind(shared), Kind::Mapped);
        assert_eq!(kind(Capabilities::MAPPED), Kind::Pinned);
        assert_eq!(kind(shared | Capabilities::UNCACHED_PINNED), Kind::Host);
    }
}
