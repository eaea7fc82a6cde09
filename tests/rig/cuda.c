/* A stand-in for libcuda, with the calls of gpuwrap/doctor/cuda_program.py.
 *
 * UUIDS and NODES list the node's cards. A container that has some of their nodes, or under Docker
 * a list in NVIDIA_VISIBLE_DEVICES, has just those cards. CUDA_VISIBLE_DEVICES then chooses
 * among them, unless CUDA_IGNORES_ITS_LIST is set.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *uuids[] = {UUIDS}, *nodes[] = {NODES};
enum { CARDS = sizeof uuids / sizeof *uuids, NOT_INITIALIZED = 3, NO_DEVICE = 100 };
static int visible[CARDS], count;

int cuInit(unsigned flags) {
    const char *by_hook = getpid() == 1 ? getenv("NVIDIA_VISIBLE_DEVICES") : NULL;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    int attached[CARDS], known = 0;
    for (int card = 0; card < CARDS; card++)
        if (!access(nodes[card], F_OK) || (by_hook && strstr(by_hook, uuids[card])))
            attached[known++] = card;
    if (!known)
        for (; known < CARDS; known++) attached[known] = known;

    count = 0;
    if (!list || getenv("CUDA_IGNORES_ITS_LIST"))
        for (; count < known; count++) visible[count] = attached[count];
    else
        for (char *name = strtok(strdup(list), ","); name; name = strtok(NULL, ","))
            for (int at = 0; at < known; at++)
                if (*name == 'G' ? !strcmp(name, uuids[attached[at]]) : atoi(name) == at)
                    visible[count++] = attached[at];
    return count ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *found) { return *found = count, count ? 0 : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { return *device = visible[ordinal], 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemAlloc_v2(void *memory, size_t size) { return 0; }

int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    for (const char *digits = uuids[device] + strlen("GPU"); *digits; digits += 2)
        sscanf(digits += *digits == '-', "%2hhx", bytes++);
    return 0;
}
