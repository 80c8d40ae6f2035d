//! The lock order.
//!
//! A thread may take a lock only if its rank is higher than the rank of every lock that the thread
//! holds. Debug builds check this on each acquisition, so a wrong order fails the first test that
//! takes that path, even if no other thread contends.
//!
//! Only the locks up to [`CPU_MAPPING`] are held across a driver call. None is held while memhal
//! logs, wakes a task, or runs a destructor or a closure of the application's.

/// The table of open devices, and the list of backends with an exit handler.
pub(crate) const DEVICE_TABLE: u8 = 0;
/// The cudarc work on one lent buffer.
#[cfg(feature = "cudarc-019")]
pub(crate) const CUDARC_USES: u8 = 1;
/// One device's limits, held while they are applied to its pool.
pub(crate) const SETTINGS: u8 = 2;
/// Held while a heap reserves or commits addresses.
pub(crate) const HEAP_GROWTH: u8 = 3;
/// Held while a heap gives idle memory back.
pub(crate) const HEAP_RELEASE: u8 = 4;
/// Whether one buffer is mapped for the CPU, or has been handed to its device.
pub(crate) const CPU_MAPPING: u8 = 5;
/// One device's allocation log.
pub(crate) const LOG: u8 = 6;
/// The allocation logs that the environment asked for.
pub(crate) const LOG_TABLE: u8 = 7;
/// One heap's free lists and statistics.
pub(crate) const ARENA: u8 = 8;
/// One stream's cached blocks.
pub(crate) const BLOCK_CACHE: u8 = 9;
/// The fences of one buffer.
pub(crate) const TRACKER: u8 = 10;
/// One stream's pending events.
pub(crate) const TIMELINE: u8 = 11;
/// A list, a queue or a flag whose holder takes no other lock.
pub(crate) const LEAF: u8 = 12;

#[cfg(all(debug_assertions, not(loom)))]
thread_local! {
    /// A bit for the rank of each lock that this thread holds.
    static HELD: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
}

/// Records, until it is dropped, that this thread holds a lock of rank `RANK`.
pub(super) struct Held<const RANK: u8>(());

impl<const RANK: u8> Held<RANK> {
    #[inline]
    pub(super) fn new() -> Self {
        #[cfg(all(debug_assertions, not(loom)))]
        {
            let held = HELD.get();
            assert!(held >> RANK == 0, "lock order: rank {RANK} taken while holding {held:#b}");
            HELD.set(held | 1 << RANK);
        }
        Self(())
    }
}

impl<const RANK: u8> Drop for Held<RANK> {
    #[inline]
    fn drop(&mut self) {
        #[cfg(all(debug_assertions, not(loom)))]
        HELD.set(HELD.get() & !(1 << RANK));
    }
}

/// Checks, in a debug build, that this thread holds no lock of `rank` or above.
#[inline]
pub(crate) fn assert_none_from(_rank: u8) {
    #[cfg(all(debug_assertions, not(loom)))]
    assert!(HELD.get() >> _rank == 0, "lock order: this call is made with no lock held");
}

#[cfg(all(test, debug_assertions, not(loom)))]
mod tests {
    use super::*;
    use crate::sys::sync::Mutex;

    #[test]
    fn locks_nest_in_rising_order_and_may_be_released_in_any() {
        let (arena, leaf) = (Mutex::<u8, ARENA>::new(1), Mutex::<u8, LEAF>::new(2));
        let (outer, inner) = (arena.lock(), leaf.lock());
        assert_eq!(HELD.get(), 1 << ARENA | 1 << LEAF);
        drop(outer);
        drop(inner);
        assert_eq!(HELD.get(), 0);
    }

    #[test]
    #[should_panic(expected = "lock order")]
    fn taking_a_lower_rank_is_caught_without_contention() {
        let (arena, leaf) = (Mutex::<u8, ARENA>::new(1), Mutex::<u8, LEAF>::new(2));
        let _inner = leaf.lock();
        let _outer = arena.lock();
    }

    #[test]
    #[should_panic(expected = "lock order")]
    fn running_user_code_under_a_lock_is_caught() {
        let table = Mutex::<u8, DEVICE_TABLE>::new(1);
        let _held = table.lock();
        crate::sys::run_user_code(|| ());
    }
}
