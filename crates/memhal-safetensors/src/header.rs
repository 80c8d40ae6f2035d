//! The start of a safetensors file: a length in 8 bytes, and that much JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::Path;

use memhal::Result;
use safetensors::tensor::TensorInfo;
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};

use crate::error::{failed, malformed};

/// The format's own limit.
pub(crate) const LONGEST: u64 = 100_000_000;
pub(crate) const PREFIX: usize = 8;

/// What a header says. The `safetensors` crate's own type takes several times as long to parse.
#[derive(Default)]
pub(crate) struct Header {
    pub(crate) metadata: BTreeMap<String, String>,
    /// In the order of their bytes.
    pub(crate) tensors: Vec<(String, TensorInfo)>,
}

impl Header {
    fn parse(json: &[u8]) -> serde_json::Result<Self> {
        let mut parser = serde_json::Deserializer::from_slice(json);
        let mut header = parser.deserialize_map(Self::default())?;
        parser.end()?;
        header.tensors.sort_by_key(|(_, tensor)| tensor.data_offsets);
        header.check_offsets().map_err(serde::de::Error::custom)?;
        Ok(header)
    }

    /// The format wants the tensors end to end from byte 0, each with the size of its shape.
    fn check_offsets(&self) -> Result<(), String> {
        let mut expected = 0;
        for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in &self.tensors {
            if *start != expected {
                return Err(format!("{name:?} starts at offset {start} instead of {expected}"));
            }
            let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &len| bits.checked_mul(len));
            let size = bits.filter(|bits| bits % 8 == 0).map(|bits| bits / 8);
            if size.is_none() || size != end.checked_sub(*start) {
                return Err(format!(
                    "{name:?} is {dtype} of shape {shape:?}, which does not fill offsets {start} to {end}"
                ));
            }
            expected = *end;
        }
        Ok(())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut entries: M) -> Result<Self, M::Error> {
        while let Some(name) = entries.next_key::<String>()? {
            if name == "__metadata__" {
                self.metadata = entries.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                self.tensors.push((name, entries.next_value()?));
            }
        }
        Ok(self)
    }
}

/// Reads the header of a file of `size` bytes, and returns it with the offset of the tensors' data.
pub(crate) fn read(mut file: impl Read, size: u64, path: &Path) -> Result<(Header, u64)> {
    let mut prefix = [0; PREFIX];
    if size < PREFIX as u64 {
        return Err(malformed(path, format_args!("it is truncated: it has only {size} bytes")));
    }
    file.read_exact(&mut prefix).map_err(failed("read", path))?;
    let len = u64::from_le_bytes(prefix);
    let explain =
        |problem: String| malformed(path, other_format(&prefix).map_or(problem, str::to_owned));
    if len > LONGEST {
        return Err(explain(format!(
            "it is no safetensors file: its header would have {len} bytes, and the format allows {LONGEST}"
        )));
    }
    let start = PREFIX as u64 + len;
    if start > size {
        return Err(explain(format!(
            "it is truncated: it ends at byte {size}, inside a header of {len}"
        )));
    }
    let mut json = vec![0; len as usize];
    file.read_exact(&mut json).map_err(failed("read", path))?;
    let header = Header::parse(&json)
        .map_err(|cause| explain(format!("its header is not valid: {cause}")).with_source(cause))?;
    let needed = header.tensors.last().map_or(0, |(_, last)| last.data_offsets.1 as u64);
    let present = size - start;
    if needed != present {
        let problem =
            if needed > present { "it is truncated" } else { "it has bytes that no tensor covers" };
        let counts =
            format!("its header describes {needed} bytes of tensors, and it holds {present}");
        return Err(malformed(path, format_args!("{problem}: {counts}")));
    }
    Ok((header, start))
}

/// What people are often given instead, by its first bytes.
fn other_format(prefix: &[u8; PREFIX]) -> Option<&'static str> {
    match prefix {
        b"version " => Some("it is a Git LFS pointer, not the file itself; run `git lfs pull`"),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, 1..=255, ..] => Some(
            "it is a PyTorch pickle, which can run code when loaded; convert it to safetensors",
        ),
        [b'G', b'G', b'U', b'F', ..] => Some("it is a GGUF file, not a safetensors one"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const JSON: &[u8] = br#"{"__metadata__":{"a":"b"},"x":{"dtype":"F16","shape":[2,3],"data_offsets":[0,12]},"y":{"dtype":"F4","shape":[2],"data_offsets":[12,13]}}"#;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(4096))]

        #[test]
        fn a_damaged_file_is_refused_or_keeps_its_tensors_inside_it(
            edits in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![any::<u8>(), b'0'..=b'9']), 0..3),
            cut in prop_oneof![Just(0), 0..200usize],
        ) {
            let mut bytes = [&(JSON.len() as u64).to_le_bytes(), JSON, &[0; 13]].concat();
            for (at, byte) in &edits {
                *at.get_mut(&mut bytes) = *byte;
            }
            bytes.truncate(bytes.len().saturating_sub(cut));
            match read(&bytes[..], bytes.len() as u64, Path::new("fuzzed")) {
                Ok((header, start)) => {
                    let is_inside = |end: usize| start as usize + end <= bytes.len();
                    prop_assert!(header.tensors.iter().all(|(_, tensor)| is_inside(tensor.data_offsets.1)));
                    prop_assert!(safetensors::tensor::Metadata::new(None, header.tensors).is_ok());
                }
                Err(error) => {
                    prop_assert!(cut > 0 || !edits.is_empty());
                    prop_assert!(error.to_string().starts_with("fuzzed: "));
                }
            }
        }
    }
}
