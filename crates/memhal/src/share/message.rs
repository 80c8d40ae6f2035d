//! The messages that processes exchange, as bytes. `docs/sharing.md` gives the format.

use hal::{Error, Kind, Result};

const MAGIC: [u8; 6] = *b"memhal";
const VERSION: u16 = 1;

pub(super) const HEADER_SIZE: usize = 16;
pub(super) const MAX_BODY_SIZE: usize = 1024;
pub(super) const MAX_SLOTS: usize = 64;
const MAX_TYPE_NAME: usize = 256;

/// What one process tells another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// It comes with the memory's descriptor.
    Frozen(Description),
    /// It comes with a descriptor for each slot.
    Channel { slots: u16, each: Description },
    /// The slot is now the receiver's.
    Slot { index: u16, note: Vec<u8> },
    /// The slot will never come back.
    Dropped { index: u16 },
}

/// What lies behind a descriptor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Description {
    /// The bytes of the whole allocation, which hold the elements.
    pub(super) size: usize,
    pub(super) len: usize,
    pub(super) element: Element,
    pub(super) kind: Kind,
    /// `None` for the host.
    pub(super) device: Option<[u8; 16]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Element {
    pub(super) name: String,
    pub(super) size: usize,
}

impl Element {
    /// The name leaves out all paths, which differ between programs and between versions of a crate.
    pub(super) fn of<T>() -> Self {
        let is_in_path = |c: char| c.is_alphanumeric() || matches!(c, '_' | ':');
        let paths = std::any::type_name::<T>().split_inclusive(|c| !is_in_path(c));
        let name = paths.filter_map(|path| path.rsplit("::").next()).flat_map(str::chars);
        Self { name: name.take(MAX_TYPE_NAME / 4).collect(), size: size_of::<T>() }
    }
}

/// The start of a message.
pub(super) struct Header {
    tag: u16,
    number: u16,
    pub(super) body_size: usize,
}

impl Header {
    pub(super) fn parse(mut bytes: &[u8]) -> Result<Self> {
        if take(&mut bytes)? != MAGIC {
            return Err(Error::invalid("what arrived is not a message of memhal's"));
        }
        let version = u16::from_le_bytes(take(&mut bytes)?);
        if version != VERSION {
            return Err(Error::unsupported(format!(
                "the message has format {version}, and this memhal reads format {VERSION}; update it"
            )));
        }
        let tag = u16::from_le_bytes(take(&mut bytes)?);
        let number = u16::from_le_bytes(take(&mut bytes)?);
        let body_size = u32::from_le_bytes(take(&mut bytes)?) as usize;
        if body_size > MAX_BODY_SIZE {
            return Err(Error::invalid(format!(
                "the message has {body_size} bytes, and the format allows {MAX_BODY_SIZE}"
            )));
        }
        Ok(Self { tag, number, body_size })
    }
}

impl Message {
    pub(super) fn parse(header: &Header, body: &[u8]) -> Result<Self> {
        Ok(match (header.tag, header.number) {
            (1, 0) => Self::Frozen(Description::parse(body)?),
            (2, slots) if (1..=MAX_SLOTS).contains(&slots.into()) => {
                Self::Channel { slots, each: Description::parse(body)? }
            }
            (3, index) => Self::Slot { index, note: body.to_vec() },
            (4, index) if body.is_empty() => Self::Dropped { index },
            (tag, number) => {
                return Err(Error::invalid(format!(
                    "no message has type {tag}, number {number} and {} bytes",
                    body.len()
                )));
            }
        })
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let (tag, number, body): (u16, u16, &[u8]) = match self {
            Self::Frozen(description) => (1, 0, &description.to_bytes()),
            Self::Channel { slots, each } => (2, *slots, &each.to_bytes()),
            Self::Slot { index, note } => (3, *index, note),
            Self::Dropped { index } => (4, *index, &[]),
        };
        let [version, tag, number] = [VERSION, tag, number].map(u16::to_le_bytes);
        [&MAGIC[..], &version, &tag, &number, &(body.len() as u32).to_le_bytes(), body].concat()
    }

    /// How many descriptors come with it.
    pub(super) fn descriptors(&self) -> usize {
        match self {
            Self::Frozen(_) => 1,
            Self::Channel { slots, .. } => (*slots).into(),
            Self::Slot { .. } | Self::Dropped { .. } => 0,
        }
    }

    /// The error for receiving it in the wrong place.
    pub(super) fn unexpected(&self) -> Error {
        Error::invalid(match self {
            Self::Frozen(_) => "the other side sent frozen memory, which Frozen::recv takes",
            Self::Channel { .. } => "the other side opened a channel, which Channel::accept takes",
            Self::Slot { .. } | Self::Dropped { .. } => {
                "the other side uses this socket for a channel"
            }
        })
    }
}

impl Description {
    fn parse(mut bytes: &[u8]) -> Result<Self> {
        let mut number = || {
            let number = u64::from_le_bytes(take(&mut bytes)?);
            isize::try_from(number).map(isize::cast_unsigned).map_err(|_| {
                Error::invalid(format!("the message names a size of {number}, which overflows"))
            })
        };
        let (size, len, element_size) = (number()?, number()?, number()?);
        if !len.checked_mul(element_size).is_some_and(|bytes| (1..=size).contains(&bytes)) {
            return Err(Error::invalid(format!(
                "the message puts {len} elements of {element_size} bytes in {size} bytes"
            )));
        }
        let ([place], uuid) = (take(&mut bytes)?, take(&mut bytes)?);
        let (kind, device) = match (place, uuid == [0; 16]) {
            (0, true) => (Kind::Host, None),
            (1, true) => (Kind::Device, None),
            (2, _) => (Kind::Device, Some(uuid)),
            _ => return Err(Error::invalid("the message names no known place for the memory")),
        };
        let name = str::from_utf8(bytes).ok().filter(|name| name.len() <= MAX_TYPE_NAME);
        let name =
            name.ok_or_else(|| Error::invalid("the message's element type is not a name"))?;
        Ok(Self {
            size,
            len,
            element: Element { name: name.into(), size: element_size },
            kind,
            device,
        })
    }

    fn to_bytes(&self) -> Vec<u8> {
        let Self { size, len, element, kind, device } = self;
        let place = match (kind, device) {
            (Kind::Host, _) => 0,
            (_, None) => 1,
            (_, Some(_)) => 2,
        };
        let numbers = [*size, *len, element.size].map(|number| (number as u64).to_le_bytes());
        [numbers.as_flattened(), &[place], &device.unwrap_or_default(), element.name.as_bytes()]
            .concat()
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N]> {
    let (taken, rest) =
        bytes.split_first_chunk().ok_or_else(|| Error::invalid("the message is too short"))?;
    *bytes = rest;
    Ok(*taken)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(bytes: &[u8]) -> Result<Message> {
        let header = Header::parse(bytes)?;
        let body = bytes[HEADER_SIZE..].get(..header.body_size).ok_or(Error::invalid("cut"))?;
        Message::parse(&header, body)
    }

    /// Messages of format 1, which every later release must read.
    fn format_1() -> [(Vec<u8>, Message); 4] {
        let description = |kind, device| Description {
            size: 4096,
            len: 3,
            element: Element::of::<f32>(),
            kind,
            device,
        };
        let numbers = b"\0\x10\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0";
        [
            (
                [&b"memhal\x01\0\x01\0\0\0\x2c\0\0\0"[..], numbers, &[2], &[7; 16], b"f32"]
                    .concat(),
                Message::Frozen(description(Kind::Device, Some([7; 16]))),
            ),
            (
                [&b"memhal\x01\0\x02\0\x05\0\x2c\0\0\0"[..], numbers, &[0; 17], b"f32"].concat(),
                Message::Channel { slots: 5, each: description(Kind::Host, None) },
            ),
            (
                b"memhal\x01\0\x03\0\x04\0\x02\0\0\0hi".into(),
                Message::Slot { index: 4, note: b"hi".into() },
            ),
            (b"memhal\x01\0\x04\0\x01\0\0\0\0\0".into(), Message::Dropped { index: 1 }),
        ]
    }

    #[test]
    fn format_1_is_read_and_written() {
        for (bytes, message) in format_1() {
            assert_eq!(parse(&bytes).unwrap(), message);
            assert_eq!(message.to_bytes(), bytes);
        }
    }

    #[test]
    fn a_type_is_named_without_its_paths() {
        assert_eq!(Element::of::<[std::num::Wrapping<u8>; 3]>().name, "[Wrapping<u8>; 3]");
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn a_damaged_message_is_refused_or_means_exactly_its_bytes(
            which in 0..4usize,
            changes in prop::collection::vec((0..60usize, prop_oneof![0..5u8, any::<u8>()]), 0..4),
            tail in prop::collection::vec(any::<u8>(), 0..300),
            len in 0..400usize,
        ) {
            let mut bytes = [format_1()[which].0.clone(), tail].concat();
            for (at, byte) in changes {
                let at = at % bytes.len();
                bytes[at] = byte;
            }
            bytes.truncate(len);
            if let Ok(message) = parse(&bytes) {
                prop_assert!(bytes.starts_with(&message.to_bytes()));
                if let Message::Frozen(it) | Message::Channel { each: it, .. } = message {
                    prop_assert!(it.len * it.element.size <= it.size);
                }
            }
        }
    }
}
