/* A job that puts a load on a card of the stand-in driver. rig/loads.py builds it and gives its command.
 *
 *     load [--card UUID] MIB BUSY SECONDS [MIB BUSY SECONDS]...
 *
 * Each three numbers are a phase: it holds that much memory, and keeps the card BUSY percent busy,
 * for that many seconds of work. With "hold" for the seconds, the phase lasts until a line of input
 * or the input's end. It prints the card's UUID as each phase begins.
 *
 * The card is the first in GPUWRAP_GRANTED, unless one is named. While a card's loads add up to over
 * 100%, all that compute are slower by that factor. A phase whose memory does not fit beside the
 * others' prints "out of memory", and exits with 1.
 *
 * It is static, and finds the driver's files in its own folder. So it runs in any container that has
 * that folder mounted for writing.
 */
#define _GNU_SOURCE
#include <libgen.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <time.h>

#include "loads.h"

enum { TICK_MS = 50 };

static struct load own;
static off_t own_place = -1;
static int table;

static void fail(int status, const char *why) {
    fprintf(stderr, "load: %s\n", why);
    exit(status);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* The card's memory, less what node.txt says is reserved or used. */
static long long capacity(void) {
    char line[4096], prefix[4096] = "";
    FILE *node = fopen("node.txt", "r");
    if (!node) fail(2, "there is no node.txt beside this program");
    while (!*prefix && fgets(line, sizeof line, node)) {
        char *key = strstr(line, "uuid=");
        if (key && !strcmp(strtok(key + strlen("uuid="), "\n"), own.card)) memcpy(prefix, line, key - line);
    }
    if (!*prefix) fail(2, "the node has no such card");
    long long bytes = 0, value;
    for (rewind(node); fgets(line, sizeof line, node);) {
        if (strncmp(line, prefix, strlen(prefix))) continue;
        const char *rest = line + strlen(prefix);
        if (sscanf(rest, "memory=%lld", &value) == 1) bytes += value;
        if (sscanf(rest, "reserved=%lld", &value) == 1 || sscanf(rest, "used=%lld", &value) == 1) bytes -= value;
    }
    fclose(node);
    return bytes;
}

static void publish(void) {
    if (pwrite(table, &own, sizeof own, own_place) != sizeof own) fail(2, "cannot write the table of loads");
}

static void begin_phase(double mib, int busy) {
    struct card_loads others;
    flock(table, LOCK_EX); /* Of two that fit only alone, exactly one fails. */
    read_loads(table, own.card, &others);
    own.memory = mib * (1 << 20);
    own.busy = busy;
    if ((long long)(others.memory + own.memory) > capacity()) fail(1, "out of memory");
    if (own_place < 0) {
        own_place = lseek(table, 0, SEEK_END);
        fcntl(table, F_SETLK, &(struct flock){.l_type = F_WRLCK, .l_start = own_place, .l_len = 1});
    }
    publish();
    flock(table, LOCK_UN);
    dprintf(STDOUT_FILENO, "%s\n", own.card);
}

/* Work for this long, and return the seconds of work that were done. */
static double work(double seconds) {
    struct card_loads others;
    read_loads(table, own.card, &others);
    unsigned long long total = others.busy + own.busy;
    double speed = own.busy && total > 100 ? 100.0 / total : 1, began = now();
    usleep(1e6 * (seconds / speed < TICK_MS / 1e3 ? seconds / speed : TICK_MS / 1e3));
    double done = (now() - began) * speed;
    own.work += done * 1e6 * own.busy;
    publish();
    return done;
}

static void hold(void) {
    char byte = 0;
    while (byte != '\n')
        if (!poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 0))
            work(1);
        else if (read(STDIN_FILENO, &byte, 1) != 1)
            return;
}

int main(int count, char **words) {
    char self[4096] = "";
    const char *card = getenv("GPUWRAP_GRANTED");
    if (count > 2 && !strcmp(words[1], "--card")) card = words[2], words += 2, count -= 2;
    if (count < 4 || count % 3 != 1) fail(2, "usage: load [--card UUID] MIB BUSY SECONDS...");
    if (!card || !*card) fail(2, "no card was granted");
    snprintf(own.card, sizeof own.card, "%.*s", (int)strcspn(card, ","), card);
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0 || chdir(dirname(self))) fail(2, "cannot find my folder");
    if ((table = open("loads", O_RDWR)) < 0) fail(2, "cannot open the table of loads");

    for (char **phase = words + 1; *phase; phase += 3) {
        begin_phase(atof(phase[0]), atoi(phase[1]));
        if (!strcmp(phase[2], "hold"))
            hold();
        else
            for (double left = atof(phase[2]); left > 0;) left -= work(left);
    }
    return 0;
}
