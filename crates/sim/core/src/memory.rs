//! Every address that a driver has given out or been told about.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;

use crate::pages::{Pages, is_mapped};
use crate::{Area, Code, Refusal, Result, require};

/// Freed addresses are not reused until this many more have been freed.
const QUARANTINE: usize = 256;

/// What lies at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// Device memory.
    Device,
    /// A range of device addresses, with memory behind only the parts that are mapped.
    Reserved,
    /// Memory that both the CPU and a device use.
    Shared,
    /// Page-locked host memory from the driver.
    Pinned,
    /// The device's address for some host memory.
    Alias,
    /// The caller's host memory, registered with the driver.
    Registered,
    /// Host memory that the driver does not know.
    Pageable,
    /// Host memory of which only part is registered.
    PartlyRegistered,
}

/// Addresses that the driver gave out.
pub struct Region {
    /// What they are.
    pub space: Space,
    /// The device that they came from.
    pub device: usize,
    /// How many there are.
    pub len: usize,
    /// Where the bytes really are.
    pub backing: usize,
    /// In a reserved range, each mapping by its address.
    mappings: BTreeMap<usize, Mapping>,
    addresses: Pages,
    /// The bytes, where they are neither at the addresses nor somebody else's.
    hidden: Option<Pages>,
}

struct Mapping {
    len: usize,
    /// A bit for each device that may use it.
    access: u64,
}

/// Host memory that the caller registered.
#[derive(Clone, Copy)]
pub struct Registration {
    /// The bytes.
    pub area: Area,
    /// The device that it was registered with.
    pub device: usize,
    /// Whether the pages are locked, or merely mapped.
    pub is_locked: bool,
    /// The device's address for it, where that differs.
    pub alias: Option<usize>,
}

/// One end of a copy, checked and found.
#[derive(Clone, Copy)]
pub struct Target {
    /// What it lies in.
    pub space: Space,
    /// The device that it came from or is registered with, unless it is pageable.
    pub device: Option<usize>,
    /// Where its bytes really are.
    pub bytes: Area,
    /// How far its allocation goes on from its first byte.
    pub capacity: usize,
}

/// The memory of all the devices.
pub struct Memory {
    regions: BTreeMap<usize, Region>,
    registrations: Vec<Registration>,
    freed: VecDeque<(Area, Pages)>,
    used: Vec<usize>,
    /// The bytes that each device has. The host can pin as many for each.
    pub total: usize,
    pinned: usize,
}

impl Memory {
    pub(crate) fn new(devices: usize, total: usize) -> Self {
        let (regions, registrations, freed) = Default::default();
        Self { regions, registrations, freed, used: vec![0; devices], total, pinned: 0 }
    }

    /// The bytes that `device` has left.
    pub fn free_bytes(&self, device: usize) -> usize {
        self.total - self.used[device]
    }

    /// Takes `len` bytes from what `device` has left.
    pub fn charge(&mut self, device: usize, len: usize) -> Result {
        let free = self.free_bytes(device);
        if len > free {
            let why = format!("{len} bytes were asked for, and {free} are free");
            return Err(Refusal::answer(Code::OutOfMemory, why));
        }
        self.used[device] += len;
        Ok(())
    }

    /// Gives back what [`charge`](Self::charge) took.
    pub fn refund(&mut self, device: usize, len: usize) {
        self.used[device] -= len;
    }

    /// Makes poisoned memory, or a range with nothing mapped, on an odd multiple of `align`.
    pub fn allocate(
        &mut self,
        space: Space,
        device: usize,
        len: usize,
        align: usize,
    ) -> Result<usize> {
        require!(len > 0, "the size is 0");
        let limit = match space {
            Space::Pinned => self.total * self.used.len() - self.pinned,
            Space::Reserved => 1 << 40,
            _ => self.total,
        };
        if len > limit {
            let why = format!("{len} bytes were asked for, and at most {limit} can be had");
            return Err(Refusal::answer(Code::OutOfMemory, why));
        }
        let (addresses, hidden) = match space {
            Space::Pinned | Space::Shared => (Pages::accessible(len + 3 * align)?, None),
            _ => (Pages::forbidden(len + 3 * align)?, Some(Pages::accessible(len)?)),
        };
        match space {
            Space::Pinned => self.pinned += len,
            Space::Reserved => {}
            _ => self.charge(device, len)?,
        }
        let start = addresses.start.next_multiple_of(2 * align) + align;
        let backing = hidden.as_ref().map_or(start, |pages| pages.start);
        if space != Space::Reserved {
            hidden.as_ref().unwrap_or(&addresses).poison(backing, len);
        }
        let mappings = BTreeMap::new();
        self.regions
            .insert(start, Region { space, device, len, backing, mappings, addresses, hidden });
        Ok(start)
    }

    /// Gives the host memory in `area` a device address, which the CPU cannot use.
    pub fn alias(&mut self, area: Area, device: usize) -> Result<usize> {
        let (addresses, len) = (Pages::forbidden(area.width + 4096)?, area.width);
        let start = addresses.start + area.start % 4096;
        let (space, backing, mappings) = (Space::Alias, area.start, BTreeMap::new());
        let region = Region { space, device, len, backing, mappings, addresses, hidden: None };
        self.regions.insert(start, region);
        Ok(start)
    }

    /// The region that holds `address`, and its start.
    pub fn region_at(&self, address: usize) -> Option<(usize, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.len).then_some((start, region))
    }

    /// The bytes of the allocation that starts at `address`, which must be in one of `spaces`.
    pub(crate) fn allocation(&self, address: usize, spaces: &[Space]) -> Result<Area> {
        let region = self.regions.get(&address);
        let region = region.ok_or_else(|| {
            Refusal::violation(Code::Invalid, format!("{address:#x} is not a live allocation"))
        })?;
        require!(
            spaces.contains(&region.space),
            "it is the wrong call for {:?} memory",
            region.space
        );
        let area = Area::flat(region.backing, region.len);
        let is_registered = region.hidden.is_none() && self.registration_over(area, None).is_some();
        require!(!is_registered, "it is still registered");
        Ok(area)
    }

    /// Frees the region that starts at `address`, unchecked.
    pub fn remove(&mut self, address: usize) {
        let Some(region) = self.regions.remove(&address) else { return };
        match region.space {
            Space::Pinned => self.pinned -= region.len,
            Space::Device | Space::Shared => self.refund(region.device, region.len),
            _ => {}
        }
        region.addresses.forbid();
        self.freed.push_front((Area::flat(address, region.len), region.addresses));
        self.freed.truncate(QUARANTINE);
    }

    /// A registration that overlaps `area`, with `device` or with any.
    pub fn registration_over(&self, area: Area, device: Option<usize>) -> Option<Registration> {
        let mut all = self.registrations.iter().copied();
        all.find(|it| it.area.overlaps(&area) && device.is_none_or(|device| device == it.device))
    }

    /// Notes that host memory is registered.
    pub fn register(&mut self, registration: Registration) -> Result {
        let Area { start, width, .. } = registration.area;
        require!(width > 0 && is_mapped(start, width), "nothing is mapped at {start:#x}");
        self.registrations.push(registration);
        Ok(())
    }

    pub(crate) fn unregister(&mut self, registration: Registration) -> Result {
        let Registration { area, device, alias, .. } = registration;
        self.registrations.retain(|it| (it.area, it.device) != (area, device));
        if let Some(alias) = alias {
            self.remove(alias);
        }
        require!(is_mapped(area.start, area.width), "it was unmapped while it was registered");
        Ok(())
    }

    /// Puts poisoned memory, which no device may use yet, behind part of a reserved range.
    pub fn map(&mut self, address: usize, len: usize) -> Result {
        let (start, range) = self.reserved(address, len)?;
        let below = range.mappings.range(..address + len).next_back();
        require!(below.is_none_or(|(at, it)| at + it.len <= address), "part of it is mapped");
        if let Some(pages) = &range.hidden {
            pages.poison(range.backing + (address - start), len);
        }
        range.mappings.insert(address, Mapping { len, access: 0 });
        Ok(())
    }

    /// Makes a whole mapping show `file`, which other processes may map too. A write faults unless it is allowed.
    pub fn show_file(
        &mut self,
        address: usize,
        len: usize,
        file: &File,
        is_writable: bool,
    ) -> Result {
        let (start, range) = self.reserved(address, len)?;
        let at = range.backing + (address - start);
        range.hidden.iter().try_for_each(|pages| pages.map_file(at, len, file, is_writable))
    }

    /// Lets `device` use, or stops it using, whole mappings.
    pub fn set_access(&mut self, address: usize, len: usize, device: usize, may: bool) -> Result {
        for mapping in self.whole_mappings(address, len)?.range_mut(address..address + len) {
            mapping.1.access = mapping.1.access & !(1 << device) | u64::from(may) << device;
        }
        Ok(())
    }

    pub(crate) fn unmap(&mut self, address: usize, len: usize) -> Result {
        self.whole_mappings(address, len)?.retain(|at, _| !(address..address + len).contains(at));
        Ok(())
    }

    fn reserved(&mut self, address: usize, len: usize) -> Result<(usize, &mut Region)> {
        let found = self.regions.range_mut(..=address).next_back();
        let found = found.filter(|(start, it)| {
            it.space == Space::Reserved && len > 0 && address + len <= **start + it.len
        });
        found.map(|(&start, range)| (start, range)).ok_or_else(|| {
            Refusal::violation(Code::Invalid, format!("{address:#x} is not in a reserved range"))
        })
    }

    fn whole_mappings(
        &mut self,
        address: usize,
        len: usize,
    ) -> Result<&mut BTreeMap<usize, Mapping>> {
        let mappings = &mut self.reserved(address, len)?.1.mappings;
        let mut at = address;
        while let Some(mapping) = mappings.get(&at).filter(|_| at < address + len) {
            at += mapping.len;
        }
        require!(at == address + len, "the range is not made of whole mappings");
        Ok(mappings)
    }

    /// Finds `area`, for work on `device`. It must lie wholly within one thing.
    pub fn locate(&self, area: Area, device: usize) -> Result<Target> {
        let Area { start: address, .. } = area;
        require!(address != 0, "an address is null");
        let Some((start, region)) = self.region_at(address) else {
            return self.locate_on_host(area, device);
        };
        let capacity = region.len - (address - start);
        require!(area.end() - address <= capacity, "{area:x?} runs past the end of its allocation");
        let mut at = address;
        while region.space == Space::Reserved && at < area.end() {
            let mapping = region.mappings.range(..=at).next_back();
            let mapping = mapping.filter(|(start, it)| at < **start + it.len);
            let Some((start, mapping)) = mapping else {
                return Err(Refusal::violation(Code::Invalid, format!("{at:#x} is not mapped")));
            };
            require!(mapping.access >> device & 1 == 1, "device {device} has no access to {at:#x}");
            at = start + mapping.len;
        }
        let bytes = Area { start: region.backing + (address - start), ..area };
        Ok(Target { space: region.space, device: Some(region.device), bytes, capacity })
    }

    fn locate_on_host(&self, area: Area, device: usize) -> Result<Target> {
        let first = Area::flat(area.start, 1);
        require!(!self.freed.iter().any(|it| it.0.overlaps(&first)), "{:#x} was freed", area.start);
        let registration = self.registration_over(area, Some(device));
        let Some(found) = registration.or_else(|| self.registration_over(area, None)) else {
            return Ok(Target {
                space: Space::Pageable,
                device: None,
                bytes: area,
                capacity: usize::MAX,
            });
        };
        let is_within = found.area.start <= area.start && area.end() <= found.area.end();
        let (space, capacity) = match (is_within, found.is_locked) {
            (false, _) => (Space::PartlyRegistered, usize::MAX),
            (true, false) => (Space::Pageable, usize::MAX),
            (true, true) => (Space::Registered, found.area.end() - area.start),
        };
        Ok(Target { space, device: Some(found.device), bytes: area, capacity })
    }

    /// Destroys what `device`'s context holds, and says what that was. Ranges belong to none.
    pub fn reset(&mut self, device: usize) -> Vec<String> {
        let held = |it: &Region| it.device == device && it.space != Space::Reserved;
        let lost = self.describe(held, |it| it.device == device);
        self.registrations.retain(|it| it.device != device);
        let starts: Vec<_> = self.regions.iter().filter(|it| held(it.1)).map(|it| *it.0).collect();
        starts.into_iter().for_each(|start| self.remove(start));
        lost
    }

    pub(crate) fn leaks(&self) -> Vec<String> {
        self.describe(|_| true, |_| true)
    }

    /// A registration within an allocation is not listed apart.
    fn describe(
        &self,
        region: impl Fn(&Region) -> bool,
        registration: impl Fn(&Registration) -> bool,
    ) -> Vec<String> {
        let regions = self.regions.values().filter(|it| it.space != Space::Alias && region(it));
        let regions = regions.map(|it| format!("{} bytes of {:?} memory", it.len, it.space));
        let loose = self.registrations.iter().filter(|it| self.region_at(it.area.start).is_none());
        let loose = loose.filter(|it| registration(it));
        regions
            .chain(loose.map(|it| format!("a registration of {} bytes", it.area.width)))
            .collect()
    }
}
