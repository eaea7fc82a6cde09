/* A stand-in for libnvidia-ml.so.1, for the real pynvml and NVIDIA's real container toolkit to load.
 *
 * It answers from node.txt in its own folder, which has one "key=value" a line. A card's keys
 * start with its index ("0.uuid=GPU-..."), and a MIG slice's with its slot too ("0.slices.2.uuid").
 * A missing key is answered with "not supported", and a value such as "!999" with that error.
 * "then" names a file that takes the place of node.txt once this one has been read.
 * "stuck_while" names a file whose existence holds up the initialisation.
 * "cost" is the microseconds that it takes to wake a card, which each session does on its first
 * handle for that card. One caller is served at a time, and each adds the index to touched.txt.
 * "closed" is what becomes of a card whose node cannot be opened: with "skipped" it is not counted,
 * and with "fails" it is counted but has no handle. Without that key, nodes are not looked at.
 * With -DOLD_DRIVER the optional calls are left out altogether, and with -DDRIVER_470 the newer ones.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <libgen.h>
#include <search.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { NODE = 0, SLOT = 1 << 16 };
typedef uintptr_t card; /* its index plus one, and for a slice SLOT times its slot plus one */
typedef unsigned long long bytes;

static char touched[4096], awake[SLOT];

static void load(void) {
    Dl_info self;
    char path[4096], *key, *value;
    dladdr((void *)load, &self);
    snprintf(path, sizeof path, "%s/node.txt", dirname(strdup(self.dli_fname)));
    snprintf(touched, sizeof touched, "%s/touched.txt", dirname(strdup(self.dli_fname)));
    memset(awake, 0, sizeof awake);
    FILE *file = fopen(path, "r");
    hdestroy();
    hcreate(1 << 14);
    while (fscanf(file, " %m[^=]=%m[^\n]", &key, &value) == 2) hsearch((ENTRY){key, value}, ENTER);
    fclose(file);
    ENTRY *next = hsearch((ENTRY){"then", NULL}, FIND);
    if (next) rename(next->data, path);
}

static const char *lookup(card which, const char *key) {
    char name[64];
    int index = which % SLOT - 1, slot = which / SLOT - 1;
    if (which == NODE)
        snprintf(name, sizeof name, "%s", key);
    else if (slot < 0)
        snprintf(name, sizeof name, "%d.%s", index, key);
    else
        snprintf(name, sizeof name, "%d.slices.%d.%s", index, slot, key);
    ENTRY *found = hsearch((ENTRY){name, NULL}, FIND);
    return found ? found->data : NULL;
}

static int status(const char *value) {
    return !value ? NOT_SUPPORTED : *value == '!' ? atoi(value + 1) : SUCCESS;
}

static bytes amount(card which, const char *key) {
    const char *value = lookup(which, key);
    return value ? strtoull(value, NULL, 10) : 0;
}

static int number(card which, const char *key, unsigned *out) {
    *out = amount(which, key);
    return status(lookup(which, key));
}

static int text(card which, const char *key, char *out, unsigned size) {
    const char *value = lookup(which, key);
    if (value) snprintf(out, size, "%s", value);
    return status(value);
}

int nvmlInitWithFlags(unsigned flags) {
    load();
    if (lookup(NODE, "crash")) abort();
    while (lookup(NODE, "hang")) pause();
    while (lookup(NODE, "stuck_while") && !access(lookup(NODE, "stuck_while"), F_OK)) usleep(20000);
    return amount(NODE, "error");
}

int nvmlShutdown(void) { return SUCCESS; }

static int is_closed(card which, const char *outcome) {
    char node[32];
    if (!lookup(NODE, "closed") || strcmp(lookup(NODE, "closed"), outcome)) return 0;
    snprintf(node, sizeof node, "/dev/nvidia%llu", amount(which, "minor"));
    int opened = open(node, O_RDWR);
    return opened < 0 || close(opened);
}

int nvmlDeviceGetCount_v2(unsigned *out) {
    int result = number(NODE, "count", out);
    for (card which = *out; which > 0; which--) *out -= is_closed(which, "skipped");
    return result;
}

static void wake(unsigned index) {
    if (!lookup(NODE, "cost") || awake[index]) return;
    awake[index] = 1;
    int log = open(touched, O_WRONLY | O_APPEND);
    flock(log, LOCK_EX);
    dprintf(log, "%u\n", index);
    usleep(amount(NODE, "cost"));
    close(log);
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, card *out) {
    for (card which = 1; which <= index + 1 && which <= amount(NODE, "count"); which++)
        index += is_closed(which, "skipped");
    wake(index);
    *out = index + 1;
    return is_closed(*out, "fails") ? NO_PERMISSION : amount(*out, "error");
}

int nvmlDeviceGetUUID(card which, char *out, unsigned size) {
    return text(which, "uuid", out, size);
}

int nvmlDeviceGetName(card which, char *out, unsigned size) {
    return text(which, "name", out, size);
}

#ifndef OLD_DRIVER
struct pci { char legacy_id[16]; unsigned domain, bus, device; };
struct memory { bytes total, free, used; };
struct process { unsigned pid; bytes memory; unsigned gi, ci; };
struct attributes { unsigned engines[6], gi_slices, ci_slices; bytes megabytes; };

#define NUMBER(call, key) int call(card which, unsigned *out) { return number(which, key, out); }
NUMBER(nvmlDeviceGetMinorNumber, "minor")
NUMBER(nvmlDeviceGetComputeMode, "mode")
NUMBER(nvmlDeviceGetPersistenceMode, "persistent")
NUMBER(nvmlDeviceGetDisplayActive, "display")
NUMBER(nvmlDeviceGetUtilizationRates, "utilisation")
NUMBER(nvmlDeviceGetMaxMigDeviceCount, "slots")
NUMBER(nvmlDeviceGetGpuInstanceId, "gi")
NUMBER(nvmlDeviceGetComputeInstanceId, "ci")

int nvmlSystemGetCudaDriverVersion(unsigned *out) { return number(NODE, "cuda", out); }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(NODE, "driver", out, size); }
int nvmlDeviceGetPciInfo_v3(card which, struct pci *out) { return number(which, "bus", &out->bus); }

int nvmlDeviceGetCudaComputeCapability(card which, int *major, int *minor) {
    const char *value = lookup(which, "capability");
    if (value) sscanf(value, "%d.%d", major, minor);
    return status(value);
}

/* This first version counts the driver's own reserve as used. */
int nvmlDeviceGetMemoryInfo(card which, struct memory *out) {
    out->total = amount(which, "memory");
    out->used = amount(which, "used") + amount(which, "reserved");
    out->free = out->total - out->used;
    return status(lookup(which, "memory"));
}

int nvmlDeviceGetMigMode(card which, unsigned *current, unsigned *pending) {
    return number(which, "mig", current);
}

int nvmlDeviceGetMigDeviceHandleByIndex(card which, unsigned slot, card *out) {
    *out = which + SLOT * (slot + 1);
    return lookup(*out, "uuid") ? amount(*out, "error") : NOT_FOUND;
}

int nvmlDeviceGetAttributes_v2(card which, struct attributes *out) {
    out->megabytes = amount(which, "memory") >> 20;
    return number(which, "sevenths", &out->gi_slices);
}

/* A list is "pid:bytes,pid:bytes", with -1 for a size that is not known, or "none". */
static int processes(card which, const char *key, unsigned *count, struct process *out) {
    const char *list = lookup(which, key);
    if (status(list)) return status(list);
    unsigned room = *count;
    struct process each = {0};
    int length;
    for (*count = 0; sscanf(list, "%u:%llu%n", &each.pid, &each.memory, &length) == 2; ++*count) {
        if (*count < room) out[*count] = each;
        list += length + (list[length] == ',');
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

#define PROCESSES(call, key) \
    int call(card which, unsigned *count, struct process *out) { return processes(which, key, count, out); }
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v2, "processes")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v2, "graphics")
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v2, "mps")

static int together(card one, card other, const char *key) {
    return lookup(one, key) && lookup(other, key) && amount(one, key) == amount(other, key);
}

int nvmlDeviceGetP2PStatus(card one, card other, unsigned capability, unsigned *out) {
    enum { NVLINK = 2, OK = 0, UNSUPPORTED = 5 };
    *out = capability != NVLINK || together(one, other, "nvlink") ? OK : UNSUPPORTED;
    return SUCCESS;
}

int nvmlDeviceGetTopologyCommonAncestor(card one, card other, unsigned *out) {
    enum { ONE_SWITCH = 10, ONE_SOCKET = 40, SYSTEM = 50 };
    *out = together(one, other, "switch") ? ONE_SWITCH
         : together(one, other, "socket") ? ONE_SOCKET : SYSTEM;
    return status(lookup(one, "socket"));
}

#ifndef DRIVER_470
struct memory_v2 { unsigned version; bytes total, reserved, free, used; };

NUMBER(nvmlDeviceGetNumaNodeId, "numa")
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, "processes")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3, "graphics")
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v3, "mps")

int nvmlDeviceGetMemoryInfo_v2(card which, struct memory_v2 *out) {
    out->total = amount(which, "memory");
    out->reserved = amount(which, "reserved");
    out->used = amount(which, "used");
    out->free = out->total - out->reserved - out->used;
    return status(lookup(which, "memory"));
}

/* Only the toolkit makes the calls from here on. */

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
const char *nvmlErrorString(int error) { return error == NOT_FOUND ? "Not Found" : "Unknown Error"; }
int nvmlDeviceGetCount(unsigned *out) { return nvmlDeviceGetCount_v2(out); }
int nvmlDeviceIsMigDeviceHandle(card which, unsigned *out) { return *out = which >= SLOT, SUCCESS; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(card which, card *out) { return *out = which % SLOT, SUCCESS; }

int nvmlDeviceGetIndex(card which, unsigned *out) {
    *out = (which < SLOT ? which : which / SLOT) - 1;
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, card *out) {
    for (card whole = 1; whole <= amount(NODE, "count"); whole++)
        for (unsigned part = 0; part <= amount(whole, "slots"); part++) {
            *out = whole + SLOT * part;
            if (lookup(*out, "uuid") && !strcmp(lookup(*out, "uuid"), uuid)) return SUCCESS;
        }
    return NOT_FOUND;
}

/* The toolkit reads a slice's profile only to learn whether it can draw. The answers are left as
 * the caller's zeroes, which name the smallest profile, and that one cannot. */
int nvmlDeviceGetGpuInstanceById(card which, unsigned id, card *out) { return *out = which, SUCCESS; }
int nvmlGpuInstanceGetComputeInstanceById(card which, unsigned id, card *out) { return *out = which, SUCCESS; }
int nvmlGpuInstanceGetInfo(card which, void *out) { return SUCCESS; }
int nvmlComputeInstanceGetInfo_v2(card which, void *out) { return SUCCESS; }
int nvmlDeviceGetGpuInstanceProfileInfo(card which, unsigned profile, void *out) { return SUCCESS; }
int nvmlGpuInstanceGetComputeInstanceProfileInfo(card which, unsigned profile, unsigned engines, void *out) {
    return SUCCESS;
}
#endif
#endif
