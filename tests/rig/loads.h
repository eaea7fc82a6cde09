/* The table of loads, which load.c writes and nvml.c reads: the file "loads" beside node.txt.
 *
 * Each load appends one entry, and holds a lock on its first byte. So the kernel tells whether the
 * load still runs, and its PID as the reader knows it, even from outside a container.
 */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

struct load {
    char card[64];
    unsigned long long memory, busy; /* bytes, and percent of the card */
    unsigned long long work;         /* percent times microseconds, as done so far */
};

struct card_loads {
    unsigned count; /* of those that run */
    struct { unsigned pid; unsigned long long memory, busy; } each[256]; /* PID 0 is one unseen */
    unsigned long long memory, busy; /* the sums over those that run */
    unsigned long long work;         /* the sum over all that have ever run */
};

/* A process is never told of its own lock, so a load finds only the others. */
static inline void read_loads(int table, const char *card, struct card_loads *out) {
    struct load entries[64];
    out->count = out->memory = out->busy = out->work = 0;
    ssize_t size;
    for (off_t start = 0; (size = pread(table, entries, sizeof entries, start)) > 0; start += sizeof entries)
        for (unsigned i = 0; i < size / sizeof *entries; i++) {
            struct flock lock = {.l_type = F_WRLCK, .l_start = start + i * sizeof *entries, .l_len = 1};
            if (strcmp(entries[i].card, card)) continue;
            out->work += entries[i].work;
            if (fcntl(table, F_GETLK, &lock) || lock.l_type == F_UNLCK || out->count == 256) continue;
            out->each[out->count].pid = lock.l_pid;
            out->memory += out->each[out->count].memory = entries[i].memory;
            out->busy += out->each[out->count++].busy = entries[i].busy;
        }
}
