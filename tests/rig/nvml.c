/* A stand-in for libnvidia-ml.so.1, for the real pynvml to load.
 *
 * It answers from node.txt in its own folder, which has one "key=value" a line. A card's keys
 * start with its index: "0.uuid=GPU-...". A missing key is answered with "not supported".
 * With -DOLD_DRIVER the optional calls are left out altogether.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };
typedef uintptr_t card; /* its index, plus one */

static char node[1 << 20];

static void load(void) {
    Dl_info self;
    char path[4096];
    dladdr((void *)load, &self);
    snprintf(path, sizeof path, "%s/node.txt", dirname(strdup(self.dli_fname)));
    FILE *file = fopen(path, "r");
    node[0] = '\n';
    node[1 + fread(node + 1, 1, sizeof node - 2, file)] = '\0';
    fclose(file);
}

static const char *lookup(card which, const char *key) {
    char start[64];
    if (which)
        snprintf(start, sizeof start, "\n%d.%s=", (int)which - 1, key);
    else
        snprintf(start, sizeof start, "\n%s=", key);
    const char *line = strstr(node, start);
    return line ? line + strlen(start) : NULL;
}

static int code(card which, const char *key) {
    const char *value = lookup(which, key);
    return value ? atoi(value) : SUCCESS;
}

static int number(card which, const char *key, unsigned *out) {
    if (!lookup(which, key)) return NOT_SUPPORTED;
    *out = code(which, key);
    return SUCCESS;
}

static int text(card which, const char *key, char *out, unsigned size) {
    const char *value = lookup(which, key);
    if (!value) return NOT_SUPPORTED;
    snprintf(out, size, "%.*s", (int)strcspn(value, "\n"), value);
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    load();
    if (lookup(0, "crash")) abort();
    while (lookup(0, "hang")) pause();
    return code(0, "error");
}

int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(0, "count", out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, card *out) {
    *out = index + 1;
    return code(*out, "error");
}

int nvmlDeviceGetUUID(card which, char *out, unsigned size) {
    return text(which, "uuid", out, size);
}

int nvmlDeviceGetName(card which, char *out, unsigned size) {
    return text(which, "name", out, size);
}

#ifndef OLD_DRIVER
struct pci { char legacy_id[16]; unsigned domain, bus, device; };

int nvmlDeviceGetPciInfo_v3(card which, struct pci *out) { return number(which, "bus", &out->bus); }
int nvmlDeviceGetMinorNumber(card which, unsigned *out) { return number(which, "minor", out); }

int nvmlDeviceGetMigMode(card which, unsigned *current, unsigned *pending) {
    return number(which, "mig", current);
}
#endif
