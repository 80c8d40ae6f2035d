//! Copying one run of bytes on the CPU.

/// How the destination is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    /// Through the cache, for bytes that this processor will soon read.
    Cached,
    /// Past the cache where the processor can, which saves reading each line before it is written.
    Streaming,
}

impl Stores {
    /// Copies `size` bytes. Another thread may rely on them only after [`flush`](Self::flush).
    ///
    /// # Safety
    ///
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub(crate) unsafe fn copy(self, dst: *mut u8, src: *const u8, size: usize) {
        #[cfg(target_arch = "x86_64")]
        if self == Stores::Streaming && size >= 1024 && is_x86_feature_detected!("avx") {
            // SAFETY: the caller's terms, and the processor has AVX.
            return unsafe { x86::stream(dst, src, size) };
        }
        // SAFETY: the caller's terms.
        unsafe { dst.copy_from_nonoverlapping(src, size) }
    }

    /// Orders this thread's copies before its later stores.
    #[inline]
    pub(crate) fn flush(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Stores::Streaming {
            // SAFETY: every x86-64 processor has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}

/// Starts bringing bytes into the cache to be written, where the processor can. Any address will do.
#[inline]
pub(crate) fn prefetch(_start: *const u8, _size: usize) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch(_start, _size);
}

/// The copy loop is assembly, so that it is as fast in an application's debug build.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;

    const LINE: usize = 64;
    const PAGE: usize = 4096;

    /// # Safety
    ///
    /// As for [`std::ptr::copy_nonoverlapping`], and `size` is at least a cache line.
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn stream(dst: *mut u8, src: *const u8, size: usize) {
        let head = dst.addr().wrapping_neg() % LINE;
        let pairs = (size - head) / (2 * PAGE);
        let lines = (size - head) % (2 * PAGE) / LINE;
        let tail = head + pairs * 2 * PAGE + lines * LINE;
        // SAFETY: the loops touch whole lines between the head and the tail, which are aligned in the
        // destination. A prefetch reads nothing, and never faults.
        unsafe {
            // The processor's prefetcher stops at each page's end. Reading two pages at once, and
            // asking for the next two, keeps more of the source on its way. The tail goes through
            // the cache, so its line is asked for first.
            asm!(
                "prefetcht0 [{last}]",
                "jmp 4f",
                "2:",
                "mov {rows:e}, {PAGE} / (2 * {LINE})",
                "3:",
                r".irp at, 0, {LINE}, {PAGE}, {PAGE}+{LINE}",
                r"prefetcht1 [{src} + \at + 2 * {PAGE}]",
                r"vmovdqu ymm0, [{src} + \at]",
                r"vmovdqu ymm1, [{src} + \at + 32]",
                r"vmovntdq [{dst} + \at], ymm0",
                r"vmovntdq [{dst} + \at + 32], ymm1",
                ".endr",
                "add {src}, 2 * {LINE}",
                "add {dst}, 2 * {LINE}",
                "dec {rows:e}",
                "jnz 3b",
                "add {src}, {PAGE}",
                "add {dst}, {PAGE}",
                "4:",
                "sub {pairs}, 1",
                "jnc 2b",
                "jmp 6f",
                "5:",
                "vmovdqu ymm0, [{src}]",
                "vmovdqu ymm1, [{src} + 32]",
                "vmovntdq [{dst}], ymm0",
                "vmovntdq [{dst} + 32], ymm1",
                "add {src}, {LINE}",
                "add {dst}, {LINE}",
                "6:",
                "sub {lines}, 1",
                "jnc 5b",
                "vzeroupper",
                dst = inout(reg) dst.add(head) => _,
                src = inout(reg) src.add(head) => _,
                pairs = inout(reg) pairs => _,
                lines = inout(reg) lines => _,
                last = in(reg) dst.add(size - 1),
                rows = out(reg) _,
                LINE = const LINE,
                PAGE = const PAGE,
                out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _,
                out("ymm4") _, out("ymm5") _, out("ymm6") _, out("ymm7") _,
                out("ymm8") _, out("ymm9") _, out("ymm10") _, out("ymm11") _,
                out("ymm12") _, out("ymm13") _, out("ymm14") _, out("ymm15") _,
                options(nostack),
            );
            dst.copy_from_nonoverlapping(src, head);
            dst.add(tail).copy_from_nonoverlapping(src.add(tail), size - tail);
        }
    }

    #[inline]
    pub(super) fn prefetch(start: *const u8, size: usize) {
        for line in 0..(start.addr() % LINE + size).div_ceil(LINE) {
            // SAFETY: a prefetch reads nothing, and never faults.
            unsafe {
                asm!("prefetchw [{}]", in(reg) start.wrapping_add(line * LINE), options(nostack, readonly, preserves_flags));
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::Stores;

    #[test]
    fn streaming_copies_exactly_its_bytes_at_every_alignment() {
        let src: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(1..)).take(1 << 15).collect();
        for (start, size) in (0..64).zip((1024..).step_by(401)) {
            let mut dst = vec![0u8; 1 << 15];
            // SAFETY: both ranges are within their vectors.
            unsafe {
                Stores::Streaming.copy(dst.as_mut_ptr().add(start), src.as_ptr().add(3), size)
            };
            Stores::Streaming.flush();
            assert_eq!(dst[start..start + size], src[3..3 + size]);
            assert!(dst[..start].iter().chain(&dst[start + size..]).all(|&byte| byte == 0));
        }
    }
}
