/* Say when it starts and ends. It lasts as many milliseconds as it is told, or until its input ends. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static void stamp(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    dprintf(1, "stamp %lld\n", now.tv_sec * 1000000000LL + now.tv_nsec);
}

int main(int count, char **words) {
    stamp();
    if (count > 1)
        usleep(atoi(words[1]) * 1000);
    else
        getchar();
    stamp();
}
