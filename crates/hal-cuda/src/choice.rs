//! When the copy kernel beats the copy engine.
//!
//! The figures are the crossing points on an H100 behind PCIe 5. Within the device, the engine takes
//! 3 µs for each piece. Across the link it takes about 0.5 µs for each piece of a batch and 1.5 ns
//! for each row, while the kernel starts 2 µs later and reaches 92% of the engine's rate.

use hal::Rows;

/// The longest host-to-host copy that the CPU makes on an idle stream, sooner than a launch.
pub(crate) const LONGEST_CPU_COPY: usize = 128 << 10;

/// Which way bytes go, seen from the device that copies them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    WithinDevice,
    /// From the host or a peer.
    ToDevice,
    /// To the host or a peer.
    FromDevice,
    /// The driver would block, and copy with the CPU.
    WithinHost,
}

impl Direction {
    /// The longest piece that the kernel should take, in a batch of `count`. `driver_batches` says
    /// whether the rest would go in one call.
    pub(crate) fn longest_kernel_piece(self, count: usize, driver_batches: bool) -> usize {
        match (self, count, driver_batches) {
            (Direction::WithinHost, ..) => usize::MAX,
            (Direction::WithinDevice, ..) => 4 << 20,
            (_, 32.., false) => 512 << 10,
            (Direction::ToDevice, 32.., true) => 64 << 10,
            (Direction::FromDevice, 32.., true) => 32 << 10,
            (_, 4.., false) | (Direction::ToDevice, 8.., _) | (_, 16.., _) => 16 << 10,
            _ => 0,
        }
    }

    /// Whether the kernel should take `rows`.
    pub(crate) fn kernel_suits(self, rows: Rows) -> bool {
        let many = rows.height >= 4096;
        match self {
            Direction::WithinHost => true,
            // A few wide rows keep too few blocks busy.
            Direction::WithinDevice => {
                rows.width <= 16 << 10 || rows.width * rows.height >= 4 << 20
            }
            Direction::ToDevice => many && rows.width <= 32,
            // Only writes that touch each other merge into full packets on the link.
            Direction::FromDevice => many && rows.width <= 16 && rows.dst_pitch == rows.width,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Direction::*;
    use super::*;

    fn rows(width: usize, height: usize, dst_pitch: usize) -> Rows {
        Rows { width, height, dst_pitch, src_pitch: 2 * width }
    }

    #[test]
    fn the_kernel_takes_many_small_pieces_and_leaves_large_ones() {
        for direction in [WithinDevice, ToDevice, FromDevice] {
            for driver_batches in [false, true] {
                let longest = direction.longest_kernel_piece(4096, driver_batches);
                assert!((4096..16 << 20).contains(&longest), "{direction:?}: {longest}");
            }
        }
        assert_eq!(ToDevice.longest_kernel_piece(2, true), 0);
    }

    #[test]
    fn across_the_link_the_kernel_takes_only_narrow_rows_whose_writes_merge() {
        assert!(ToDevice.kernel_suits(rows(16, 1 << 20, 32)));
        assert!(!ToDevice.kernel_suits(rows(5760, 1 << 20, 5760)));
        assert!(FromDevice.kernel_suits(rows(16, 1 << 20, 16)));
        assert!(!FromDevice.kernel_suits(rows(16, 1 << 20, 32)));
    }

    /// The backend promises that such a copy is queued, and the driver's would block.
    #[test]
    fn within_the_host_the_kernel_takes_everything() {
        assert_eq!(WithinHost.longest_kernel_piece(2, true), usize::MAX);
        assert!(WithinHost.kernel_suits(rows(1 << 20, 2, 1 << 21)));
    }
}
