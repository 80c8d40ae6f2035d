//! Sharing memory with other processes, and between CUDA and OpenCL, with no copy.
//!
//! | To | Use |
//! |---|---|
//! | Give many workers one read-only copy, such as a model's weights | [`Frozen`] |
//! | Pass frames back and forth, each with one owner at a time | [`Channel`] and its [`Slot`]s |
//!
//! Both take [`Kind::Device`](crate::Kind::Device) memory of a device with
//! [`EXPORT_MEMORY`](crate::Capabilities::EXPORT_MEMORY), or [`Kind::Host`](crate::Kind::Host) memory.
//!
//! The memory travels as file descriptors over a Unix socket that the application connects, so the
//! application decides who may reach it. Either process may die at any time: the other's mappings stay
//! valid, and the memory is freed when its last user has gone.
//!
//! Both sides must call the element type by the same name, such as `f32` or `bf16`. Where they cannot,
//! share bytes and [cast](crate::View::cast) them.

mod channel;
mod frozen;
mod memory;
mod message;
mod slot;
mod socket;
mod watcher;

pub use channel::Channel;
pub use frozen::Frozen;
pub use slot::Slot;
