//! What the planes of an image hold.

use std::any::TypeId;
use std::fmt;

use bytemuck::Pod;
use hal::{Error, Result};

use super::{ImageFormat, PixelBlock};

/// As many as DRM allows.
pub(super) const MAX_PLANES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pixels {
    Format(ImageFormat),
    /// One plane of a type that has no format.
    Plain {
        size: usize,
        alignment: usize,
    },
    /// The bytes, width and height of each plane's block. They are small, since layouts are copied.
    Custom([Option<[u16; 3]>; MAX_PLANES]),
}

impl Pixels {
    pub(super) fn of<P: Pod>() -> Self {
        let known = [
            (TypeId::of::<u8>(), ImageFormat::Gray8),
            (TypeId::of::<f32>(), ImageFormat::Gray32f),
            (TypeId::of::<[u8; 3]>(), ImageFormat::Rgb8),
            (TypeId::of::<[u8; 4]>(), ImageFormat::Rgba8),
            (TypeId::of::<[f32; 3]>(), ImageFormat::Rgb32f),
            (TypeId::of::<[f32; 4]>(), ImageFormat::Rgba32f),
        ];
        match known.into_iter().find(|&(id, _)| id == TypeId::of::<P>()) {
            Some((_, format)) => Self::Format(format),
            None => Self::Plain { size: size_of::<P>(), alignment: align_of::<P>() },
        }
    }

    pub(super) fn custom(blocks: &[PixelBlock]) -> Result<Self> {
        if !(1..=MAX_PLANES).contains(&blocks.len()) {
            return Err(Error::invalid(format!(
                "an image has from 1 to {MAX_PLANES} planes, not {}",
                blocks.len()
            )));
        }
        let mut planes = [None; MAX_PLANES];
        for (plane, block) in planes.iter_mut().zip(blocks) {
            let numbers =
                [block.bytes, block.width, block.height].map(|it| u16::try_from(it).unwrap_or(0));
            if numbers.contains(&0) {
                return Err(Error::invalid(format!(
                    "each field of {block:?} must be from 1 to {}",
                    u16::MAX
                )));
            }
            *plane = Some(numbers);
        }
        Ok(Self::Custom(planes))
    }

    /// The unit of each plane.
    pub(super) fn blocks(self) -> impl Iterator<Item = PixelBlock> {
        let block = |[bytes, width, height]: [usize; 3]| PixelBlock { bytes, width, height };
        let mut blocks = [None; MAX_PLANES];
        match self {
            Self::Format(format) => {
                blocks.iter_mut().zip(format.blocks()).for_each(|(to, it)| *to = Some(it))
            }
            Self::Plain { size, .. } => blocks[0] = Some(block([size, 1, 1])),
            Self::Custom(planes) => {
                blocks = planes.map(|plane| Some(block(plane?.map(usize::from))))
            }
        }
        blocks.into_iter().flatten()
    }

    /// What its offsets and pitches are multiples of.
    pub(super) fn alignment(self) -> usize {
        match self {
            Self::Format(format) => format.sample_size(),
            Self::Plain { alignment, .. } => alignment,
            Self::Custom(_) => 1,
        }
    }
}

impl fmt::Display for Pixels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Format(format) => write!(f, "{format}"),
            Self::Plain { size, .. } => write!(f, "pixels of {size} bytes"),
            Self::Custom(_) => {
                let describe =
                    |it: PixelBlock| format!("{} bytes for {}x{}", it.bytes, it.width, it.height);
                write!(
                    f,
                    "planes of {}",
                    self.blocks().map(describe).collect::<Vec<_>>().join(" and ")
                )
            }
        }
    }
}
