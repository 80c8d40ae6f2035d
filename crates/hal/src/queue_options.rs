//! How a queue is to be made.

/// Which stream's kernels a device starts first when several are waiting to run.
///
/// A priority is a hint. It does not interrupt running work or order one stream against another, and
/// a device without priorities ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// The device's lowest priority. On CUDA that is also the default one.
    Low,
    /// The priority of a stream for which none was chosen.
    #[default]
    Normal,
    /// The device's highest priority.
    High,
}

/// Options for [`Allocator::create_queue_with`](crate::Allocator::create_queue_with).
///
/// ```
/// let mut options = hal::QueueOptions::default();
/// options.priority = hal::Priority::High;
/// assert!(options.copy_kernels);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct QueueOptions {
    /// The priority of the queue's work. The default is [`Priority::Normal`].
    pub priority: Priority,
    /// Whether the backend may copy and fill with kernels of its own, which take compute units from
    /// the application's kernels. The default is true.
    pub copy_kernels: bool,
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self { priority: Priority::Normal, copy_kernels: true }
    }
}
