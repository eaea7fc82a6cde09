/* The calls of a driver that can limit a cgroup's memory. Built together with nvml.c.
 *
 * Each limit is added to /run/limits.txt as "UUID BYTES CGROUP". While /run/limits.unsupported
 * exists, the cards lack the feature.
 */
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, OPERATING_SYSTEM = 17 };
typedef struct {
    const char *cgroup;
    unsigned long long soft, hard;
} limits;

int nvmlDeviceGetUUID(uintptr_t card, char *out, unsigned size);

static int check(const limits *asked) {
    if (!access("/run/limits.unsupported", F_OK)) return NOT_SUPPORTED;
    return access(asked->cgroup, F_OK) ? OPERATING_SYSTEM : SUCCESS;
}

int nvmlDeviceGetMemoryLimits_v1(uintptr_t card, limits *asked) {
    return check(asked) ?: NOT_FOUND;
}

int nvmlDeviceSetMemoryLimits_v1(uintptr_t card, limits *asked) {
    char uuid[96];
    if (check(asked)) return check(asked);
    if (geteuid()) return NO_PERMISSION;
    nvmlDeviceGetUUID(card, uuid, sizeof uuid);
    FILE *log = fopen("/run/limits.txt", "a");
    fprintf(log, "%s %llu %s\n", uuid, asked->hard, asked->cgroup);
    fclose(log);
    return SUCCESS;
}
