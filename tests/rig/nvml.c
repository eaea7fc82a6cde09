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
 * The processes of load.c add to a card's "processes", "used", "utilisation" and power. A card draws
 * from "idle_watts" to "full_watts", has an energy counter if it has "energy", and tells each process's
 * utilisation if it has "process_utilisation".
 * A process named gpuwrap-sampler comes at no fixed time, so it leaves "then" and touched.txt alone.
 * It alone sees node.txt change during a session, and its calls are added to sampled.txt, if that exists.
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
#include <sys/prctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "loads.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { NODE = 0, SLOT = 1 << 16 };
typedef uintptr_t card; /* its index plus one, and for a slice SLOT times its slot plus one */
typedef unsigned long long bytes;

static char awake[SLOT];
static struct stat loaded;

static const char *beside(const char *name) {
    static char path[4096], *folder;
    Dl_info self;
    if (!folder && dladdr((void *)beside, &self)) folder = dirname(strdup(self.dli_fname));
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

static int is_sampler(void) {
    char name[16];
    return !prctl(PR_GET_NAME, name) && !strcmp(name, "gpuwrap-sampler");
}

static void load(void) {
    char *key, *value;
    FILE *file = fopen(beside("node.txt"), "r");
    if (!file) return;
    fstat(fileno(file), &loaded);
    hdestroy();
    hcreate(1 << 14);
    while (fscanf(file, " %m[^=]=%m[^\n]", &key, &value) == 2) hsearch((ENTRY){key, value}, ENTER);
    fclose(file);
    ENTRY *next = hsearch((ENTRY){"then", NULL}, FIND);
    if (next && !is_sampler()) rename(next->data, beside("node.txt"));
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

static void misbehave(void) {
    if (lookup(NODE, "crash")) abort();
    while (lookup(NODE, "hang")) pause();
    while (lookup(NODE, "stuck_while") && !access(lookup(NODE, "stuck_while"), F_OK)) usleep(20000);
}

/* Begin a call that a sampler makes. Returns the error of a card that has failed since. */
static int sampled(card which, const char *call) {
    struct stat now;
    if (!is_sampler()) return SUCCESS;
    if (!stat(beside("node.txt"), &now) && memcmp(&now.st_ctim, &loaded.st_ctim, sizeof now.st_ctim)) load();
    if (lookup(NODE, "hang")) call = "hang";
    int log = open(beside("sampled.txt"), O_WRONLY | O_APPEND);
    if (log >= 0) dprintf(log, "%d %s\n", (int)(which % SLOT) - 1, call), close(log);
    misbehave();
    return amount(which % SLOT, "error");
}

int nvmlInitWithFlags(unsigned flags) {
    load();
    memset(awake, 0, sizeof awake);
    misbehave();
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
    int log = open(beside("touched.txt"), O_WRONLY | O_APPEND);
    flock(log, LOCK_EX);
    if (!is_sampler()) dprintf(log, "%u\n", index);
    usleep(amount(NODE, "cost"));
    close(log);
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, card *out) {
    for (card which = 1; which <= index + 1 && which <= amount(NODE, "count"); which++)
        index += is_closed(which, "skipped");
    wake(index);
    *out = index + 1;
    sampled(*out, "handle");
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

struct process_sample { unsigned pid; bytes time; unsigned sm, memory, encoder, decoder; };

static struct card_loads *loads_on(card which) {
    static struct card_loads found;
    int table = open(beside("loads"), O_RDONLY);
    read_loads(table, lookup(which, "uuid") ?: "", &found);
    if (table >= 0) close(table);
    return &found;
}

#define NUMBER(call, key) int call(card which, unsigned *out) { return number(which, key, out); }
NUMBER(nvmlDeviceGetMinorNumber, "minor")
NUMBER(nvmlDeviceGetComputeMode, "mode")
NUMBER(nvmlDeviceGetPersistenceMode, "persistent")
NUMBER(nvmlDeviceGetDisplayActive, "display")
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
    int error = sampled(which, "memory");
    out->total = amount(which, "memory");
    out->used = amount(which, "used") + amount(which, "reserved") + loads_on(which)->memory;
    out->free = out->total - out->used;
    return error ?: status(lookup(which, "memory"));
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
    int error = sampled(which, key);
    const char *list = lookup(which, key);
    if (error || status(list)) return error ?: status(list);
    unsigned room = *count;
    struct process each = {0};
    int length;
    for (*count = 0; sscanf(list, "%u:%llu%n", &each.pid, &each.memory, &length) == 2; ++*count) {
        if (*count < room) out[*count] = each;
        list += length + (list[length] == ',');
    }
    struct card_loads *loads = strcmp(key, "processes") ? NULL : loads_on(which);
    for (unsigned i = 0; loads && i < loads->count; i++)
        if (loads->each[i].pid && ++*count <= room)
            out[*count - 1] = (struct process){loads->each[i].pid, loads->each[i].memory};
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

#define PROCESSES(call, key) \
    int call(card which, unsigned *count, struct process *out) { return processes(which, key, count, out); }
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v2, "processes")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v2, "graphics")
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v2, "mps")

static bytes percent_busy(card which) {
    bytes total = amount(which, "utilisation") + loads_on(which)->busy;
    return total < 100 ? total : 100;
}

static bytes microseconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000ULL + time.tv_nsec / 1000;
}

int nvmlDeviceGetUtilizationRates(card which, unsigned *out) {
    int error = sampled(which, "utilisation");
    *out = percent_busy(which);
    return error ?: status(lookup(which, "utilisation"));
}

/* As in the real call, an idle process has no sample, and no sample at all is an error. */
int nvmlDeviceGetProcessUtilization(card which, struct process_sample *out, unsigned *count, bytes since) {
    int error = sampled(which, "process_utilisation") ?: status(lookup(which, "utilisation"));
    if ((error = error ?: status(lookup(which, "process_utilisation")))) return error;
    struct card_loads *loads = loads_on(which);
    bytes time = microseconds(CLOCK_REALTIME), whole = loads->busy > 100 ? loads->busy : 100;
    unsigned room = out ? *count : 0;
    *count = 0;
    for (unsigned i = 0; i < loads->count && time > since; i++)
        if (loads->each[i].pid && loads->each[i].busy && ++*count <= room)
            out[*count - 1] = (struct process_sample){loads->each[i].pid, time, loads->each[i].busy * 100 / whole};
    return !*count ? NOT_FOUND : *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

static bytes watts_of_work(card which) { return amount(which, "full_watts") - amount(which, "idle_watts"); }

int nvmlDeviceGetPowerUsage(card which, unsigned *milliwatts) {
    int error = sampled(which, "power");
    *milliwatts = amount(which, "idle_watts") * 1000 + watts_of_work(which) * percent_busy(which) * 10;
    return error ?: status(lookup(which, "idle_watts"));
}

int nvmlDeviceGetTotalEnergyConsumption(card which, bytes *millijoules) {
    int error = sampled(which, "energy");
    bytes time = microseconds(CLOCK_MONOTONIC), work = amount(which, "utilisation") * time + loads_on(which)->work;
    *millijoules = (amount(which, "idle_watts") * time + watts_of_work(which) * (work / 100)) / 1000;
    return error ?: status(lookup(which, "idle_watts")) ?: status(lookup(which, "energy"));
}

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
    int error = sampled(which, "memory");
    out->total = amount(which, "memory");
    out->reserved = amount(which, "reserved");
    out->used = amount(which, "used") + loads_on(which)->memory;
    out->free = out->total - out->reserved - out->used;
    return error ?: status(lookup(which, "memory"));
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
