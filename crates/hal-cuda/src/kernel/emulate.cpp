// Runs copy.cu on the CPU for tests.rs: one thread after another, with every access handed to the test.

typedef void Access(void *memory, unsigned long long address, void *bytes, unsigned size, bool write);

static thread_local Access *access;
static thread_local void *memory;
static thread_local unsigned THREAD, THREADS, BLOCK, BLOCKS;

#define KERNEL static void
#define INLINE static inline
#define GLOBAL

template <typename T> T load(unsigned long long address) {
    T value;
    access(memory, address, &value, sizeof value, false);
    return value;
}

template <typename T> void store(unsigned long long address, T value) {
    access(memory, address, &value, sizeof value, true);
}

#include "copy.cu"

#define EMULATE(name, Parameter)                                                                  \
    extern "C" void name(u32 blocks, u32 threads, const Parameter *parameter, Access *on, void *in) { \
        access = on, memory = in, BLOCKS = blocks, THREADS = threads;                             \
        for (BLOCK = 0; BLOCK < blocks; BLOCK++)                                                  \
            for (THREAD = 0; THREAD < threads; THREAD++) memhal_copy_##name(*parameter);          \
    }

EMULATE(pieces, Pieces)
EMULATE(list, List)
EMULATE(rows, Rows)
