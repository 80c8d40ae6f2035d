//! The public types. They check their arguments, and forward to the layers below.

mod alloc;
mod arg;
mod attach;
mod device;
mod discovery;
mod event;
mod external;
mod future;
mod launch;
mod mem;
mod pointer;
mod pool;
mod refused;
mod stream;
mod threads;
mod untracked;
mod view;
mod view_mut;

pub use alloc::AllocOptions;
pub use arg::{Arg, ArgMut, BufferHandle};
pub use attach::Attached;
pub use device::Device;
pub use discovery::{BackendInfo, backends};
pub use event::Event;
pub use future::EventFuture;
pub use launch::Launch;
pub use mem::Mem;
pub use pointer::{DevicePtr, DevicePtrMut};
pub use refused::Refused;
pub use stream::Stream;
pub use threads::{assume_cores, set_copy_threads};
pub use untracked::Untracked;
pub use view::View;
pub use view_mut::ViewMut;
