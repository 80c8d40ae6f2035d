// The copy kernel: scattered pieces and strided rows, at any alignment.
//
// `cargo xtask ptx` turns this into copy.ptx. It includes no header, so that clang compiles it
// without a CUDA toolkit. The structs mirror those in plan.rs.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef u64 u128 __attribute__((vector_size(16)));

// The tests run this file on the CPU, where emulate.cpp defines these.
#ifdef __CUDA__
#define KERNEL extern "C" __attribute__((global)) void
#define INLINE static __attribute__((device, always_inline)) inline
#define GLOBAL __attribute__((address_space(1)))
#define THREAD (u32) __nvvm_read_ptx_sreg_tid_x()
#define THREADS (u32) __nvvm_read_ptx_sreg_ntid_x()
#define BLOCK (u32) __nvvm_read_ptx_sreg_ctaid_x()
#define BLOCKS (u32) __nvvm_read_ptx_sreg_nctaid_x()
template <typename T> INLINE T load(u64 address) { return *(const GLOBAL T *)address; }
template <typename T> INLINE void store(u64 address, T value) { *(GLOBAL T *)address = value; }
#endif

// Up to 64 KiB, at offsets of 40 bits.
struct Segment {
    u32 dst_low, src_low;
    u8 dst_high, src_high;
    u16 last_byte;
};

// As many segments as fit the 4 KiB of parameters that every device takes.
struct Pieces {
    u64 dst, src;
    Segment segments[340];
};

// Each entry is a segment, padded to 16 bytes so that one load fetches it.
struct List {
    u64 dst, src, entries;
};

// Each row is shared by `1 << lane_bits` threads of a block.
struct Rows {
    u64 dst, src, dst_pitch, src_pitch, height;
    u32 width, lane_bits;
};

// One of the `count` threads that share a run of bytes.
struct Lane {
    u32 index, count;
};

// Both addresses and the size are multiples of T's size.
template <typename T> INLINE void copy_as(u64 dst, u64 src, u32 size, Lane lane) {
#pragma nounroll
    for (u32 at = lane.index * sizeof(T); at < size; at += lane.count * sizeof(T))
        store(dst + at, load<T>(src + at));
}

// As copy_as<u128>, with four loads in flight to hide the latency of the link.
INLINE void copy_vectors(u64 dst, u64 src, u32 size, Lane lane) {
    u32 step = lane.count * 16, done = 0;
#pragma nounroll
    for (; done + 4 * step <= size; done += 4 * step) {
        u32 at = done + lane.index * 16;
        u128 held[4];
        for (u32 i = 0; i < 4; i++) held[i] = load<u128>(src + at + i * step);
        for (u32 i = 0; i < 4; i++) store(dst + at + i * step, held[i]);
    }
    copy_as<u128>(dst + done, src + done, size - done, lane);
}

// The 64 bits that start `bits` into `low`, and go on in `high`.
INLINE u64 funnel(u64 low, u64 high, u32 bits) { return low >> bits | high << 1 << (63 - bits); }

// The destination and the size are multiples of 16, and the source is not. Each vector written is
// cut from the two aligned vectors that it straddles.
INLINE void copy_shifted(u64 dst, u64 src, u32 size, Lane lane) {
    u32 skew = src % 16, bits = skew % 8 * 8;
#pragma nounroll
    for (u32 at = lane.index * 16; at < size; at += lane.count * 16) {
        u128 a = load<u128>(src - skew + at), b = load<u128>(src - skew + at + 16);
        u64 low = skew < 8 ? a[0] : a[1], mid = skew < 8 ? a[1] : b[0], high = skew < 8 ? b[0] : b[1];
        store(dst + at, u128{funnel(low, mid, bits), funnel(mid, high, bits)});
    }
}

// Copies `size` bytes, and touches no other. `grain` has the low bits of both addresses and the size.
INLINE void copy_run(u64 dst, u64 src, u32 size, u32 grain, Lane lane) {
    if (grain % 16 == 0) return copy_vectors(dst, src, size, lane);
    if (size < 128) {
        if (grain % 8 == 0) return copy_as<u64>(dst, src, size, lane);
        if (grain % 4 == 0) return copy_as<u32>(dst, src, size, lane);
        if (grain % 2 == 0) return copy_as<u16>(dst, src, size, lane);
        return copy_as<u8>(dst, src, size, lane);
    }
    // The edges go byte by byte, and are wide enough that the body's loads stay within the source.
    u32 head = -dst % 16, skew = (src + head) % 16;
    if (head < skew) head += 16;
    u32 body = (size - head - -skew % 16) / 16 * 16;
    if (skew == 0) copy_vectors(dst + head, src + head, body, lane);
    else copy_shifted(dst + head, src + head, body, lane);
#pragma nounroll
    for (u32 edge = lane.index; edge < size - body; edge += lane.count) {
        u32 at = edge < head ? edge : edge + body;
        store(dst + at, load<u8>(src + at));
    }
}

INLINE void copy_segment(u64 dst, u64 src, Segment segment) {
    dst += (u64)segment.dst_high << 32 | segment.dst_low;
    src += (u64)segment.src_high << 32 | segment.src_low;
    u32 size = segment.last_byte + 1;
    copy_run(dst, src, size, dst | src | size, Lane{THREAD, THREADS});
}

// One block for each segment.
KERNEL memhal_copy_pieces(const Pieces pieces) {
    copy_segment(pieces.dst, pieces.src, pieces.segments[BLOCK]);
}

// The same, with the segments in memory.
KERNEL memhal_copy_list(const List list) {
    u128 entry = *(const GLOBAL u128 *)(list.entries + BLOCK * sizeof(u128));
    u64 low = entry[0], high = entry[1];
    copy_segment(list.dst, list.src, Segment{(u32)low, (u32)(low >> 32), (u8)high, (u8)(high >> 8), (u16)(high >> 16)});
}

KERNEL memhal_copy_rows(const Rows rows) {
    u32 grain = rows.dst | rows.src | rows.dst_pitch | rows.src_pitch | rows.width;
    u32 lanes = 1 << rows.lane_bits, rows_per_block = THREADS >> rows.lane_bits;
    u64 first = (u64)BLOCK * rows_per_block + (THREAD >> rows.lane_bits);
    for (u64 row = first; row < rows.height; row += (u64)BLOCKS * rows_per_block)
        copy_run(rows.dst + row * rows.dst_pitch, rows.src + row * rows.src_pitch, rows.width, grain,
                 Lane{THREAD & (lanes - 1), lanes});
}
