/* The soak's workload. It reports its cards, and which other workloads run at the same instant.
 *
 *     workload FOLDER NUMBER MIB MILLISECONDS ENDING
 *
 * It holds a kernel lock on byte NUMBER of the file FOLDER/running, so the locks there show exactly
 * which workloads are alive. It never reads the ledger. Unless MIB is 0, the stand-in driver shows
 * that much memory as its own. If FOLDER has a file NUMBER.gate, it works on while that is locked.
 * ENDING is an exit status, or "lend": give up the lock, as its cards are now for nested calls, and
 * live on until the input ends.
 */
#include <err.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>

#include "../rig/loads.h"

enum { MUTEX = 0, BROKEN = 99 };

static void lock(int file, short type, off_t byte) {
    struct flock range = {.l_type = type, .l_start = byte, .l_len = 1};
    if (fcntl(file, F_SETLKW, &range)) err(BROKEN, "cannot lock");
}

static int must_open(const char *name, int flags) {
    int descriptor = open(name, flags);
    if (descriptor < 0) err(BROKEN, "%s", name);
    return descriptor;
}

/* Append the locked bytes from `start` up to `end`. The kernel tells of one, in no fixed order. */
static void list_locks(int file, off_t start, off_t end, char *list) {
    struct flock found = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
    if (start >= end) return;
    if (fcntl(file, F_GETLK, &found)) err(BROKEN, "cannot list the locks");
    if (found.l_type == F_UNLCK) return;
    sprintf(list + strlen(list), " %d", (int)found.l_start);
    list_locks(file, start, found.l_start, list);
    list_locks(file, found.l_start + 1, end, list);
}

static void use_memory(const char *card, int mib) {
    struct load own = {.memory = (unsigned long long)mib << 20};
    snprintf(own.card, sizeof own.card, "%s", card);
    int table = must_open("loads", O_WRONLY | O_APPEND);
    write(table, &own, sizeof own);
    lock(table, F_WRLCK, lseek(table, 0, SEEK_CUR) - sizeof own);
}

int main(int argc, char **argv) {
    char *granted = getenv("GPUWRAP_GRANTED"), *lease = getenv("GPUWRAP_LEASE");
    if (argc != 6 || !granted || !lease || chdir(argv[1])) errx(BROKEN, "no job to do");
    int number = atoi(argv[2]), mib = atoi(argv[3]);
    int reports = must_open("reports", O_WRONLY), running = must_open("running", O_RDWR);

    /* Workloads arrive one at a time, so all that one lists ran at once, and have reported. */
    char others[PIPE_BUF] = "", gate[32];
    lock(running, F_WRLCK, MUTEX);
    list_locks(running, MUTEX + 1, INT_MAX, others);
    dprintf(reports, "%d starts %s %s%s\n", number, granted, lease, others);
    lock(running, F_WRLCK, number);
    lock(running, F_UNLCK, MUTEX);

    if (mib) use_memory(granted, mib);
    usleep(atoi(argv[4]) * 1000);
    snprintf(gate, sizeof gate, "%d.gate", number);
    flock(open(gate, O_RDONLY), LOCK_SH);

    int lends = !strcmp(argv[5], "lend");
    if (lends) close(running);
    dprintf(reports, "%d ends\n", number);
    while (lends && getchar() != EOF) {}
    return atoi(argv[5]);
}
