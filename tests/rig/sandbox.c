/* Preloaded, this refuses to set RLIMIT_LOCKS, as gVisor does. The limit still reads as unlimited. */
#define _GNU_SOURCE
#include <errno.h>
#include <stddef.h>
#include <sys/resource.h>

int setrlimit64(__rlimit_resource_t which, const struct rlimit64 *limit) {
    if (which != RLIMIT_LOCKS) return prlimit64(0, which, limit, NULL);
    errno = EPERM;
    return -1;
}
