// What Rust's Android build needs of bionic, over glibc.

#include <errno.h>
#include <stddef.h>
#include <unistd.h>

long __real_sysconf(int name);
int __xpg_strerror_r(int error, char *text, size_t room);

int *__errno(void) { return &errno; }

int __system_property_get(const char *name, char *value) { return *value = 0; }

void android_set_abort_message(const char *message) {}

// bionic's is the POSIX one, and glibc's returns a pointer.
int __wrap_strerror_r(int error, char *text, size_t room) { return __xpg_strerror_r(error, text, room); }

// The two number their settings differently.
long __wrap_sysconf(int name) {
    switch (name) {
    case 0x27:
    case 0x28: return __real_sysconf(_SC_PAGESIZE);
    case 0x60: return __real_sysconf(_SC_NPROCESSORS_CONF);
    case 0x61: return __real_sysconf(_SC_NPROCESSORS_ONLN);
    case 0x62: return __real_sysconf(_SC_PHYS_PAGES);
    case 0x63: return __real_sysconf(_SC_AVPHYS_PAGES);
    default: errno = EINVAL; return -1;
    }
}
