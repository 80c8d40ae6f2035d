//! Page permissions.

bitflags::bitflags! {
    /// What the CPU may do with pages. The empty set allows nothing.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Protection: u8 {
        /// The pages may be read.
        const READ = 1 << 0;
        /// The pages may be written. It needs [`READ`](Self::READ) as well.
        const WRITE = 1 << 1;
        /// The pages may be run as code.
        const EXECUTE = 1 << 2;
    }
}
