/* The soak's workload. It finds out for itself whether its cards are shared.
 *
 *     workload FOLDER JOB QUARTERS MILLISECONDS ENDING
 *
 * FOLDER has a file for each card, of four slots. The workload takes a kernel lock on as many slots
 * as it asked for quarters, on each granted card, so the locks last exactly as long as it does.
 * It never reads the ledger. If FOLDER has a file JOB.gate, it works on while that is locked.
 * ENDING is an exit status, or "lend": give up the slots, for nested calls to take, and live on
 * until the input ends.
 */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { SLOTS = 4, MUTEX = SLOTS, MOST_CARDS = 64, BROKEN = 99 };

static int lock(int card, int command, short type, int slot) {
    struct flock range = {.l_type = type, .l_start = slot * sizeof(int), .l_len = sizeof(int)};
    return fcntl(card, command, &range) == 0;
}

static int must_open(const char *name, int flags) {
    int descriptor = open(name, flags);
    if (descriptor < 0) err(BROKEN, "%s", name);
    return descriptor;
}

/* Jobs take slots one at a time, under the lock on MUTEX. Otherwise two jobs that fit together
 * could each miss a slot and report a double booking. */
static int occupy(const char *name, int job, int quarters, int reports) {
    int card = must_open(name, O_RDWR), rival = 0;
    if (!lock(card, F_SETLKW, F_WRLCK, MUTEX)) err(BROKEN, "%s", name);
    for (int slot = 0; slot < SLOTS && quarters; slot++) {
        if (lock(card, F_SETLK, F_WRLCK, slot)) {
            pwrite(card, &job, sizeof job, slot * sizeof job);
            quarters--;
        } else {
            pread(card, &rival, sizeof rival, slot * sizeof rival);
        }
    }
    lock(card, F_SETLK, F_UNLCK, MUTEX);
    if (quarters) dprintf(reports, "%d shares %s %d\n", job, name, rival);
    return card;
}

int main(int argc, char **argv) {
    char *granted = getenv("GPUWRAP_GRANTED"), *lease = getenv("GPUWRAP_LEASE");
    if (argc != 6 || !granted || !lease || chdir(argv[1])) errx(BROKEN, "no job to do");
    int job = atoi(argv[2]), reports = must_open("reports", O_WRONLY), cards[MOST_CARDS], count = 0;

    for (char *name = strtok(strdup(granted), ","); name; name = strtok(NULL, ","))
        cards[count++] = occupy(name, job, atoi(argv[3]), reports);
    dprintf(reports, "%d starts %s %s\n", job, granted, lease);
    usleep(atoi(argv[4]) * 1000);
    char gate[32];
    snprintf(gate, sizeof gate, "%d.gate", job);
    flock(open(gate, O_RDONLY), LOCK_SH);

    int lends = !strcmp(argv[5], "lend");
    while (lends && count) close(cards[--count]);
    dprintf(reports, "%d ends\n", job);
    while (lends && getchar() != EOF) {}
    return atoi(argv[5]);
}
