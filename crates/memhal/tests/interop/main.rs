//! memhal's memory inside other libraries.
#![cfg(test)]

mod cudarc_019;
mod dlpack;
mod dlpack_images;
mod dlpack_mapped;
