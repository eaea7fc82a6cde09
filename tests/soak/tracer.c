/* Freeze a launch at one of its steps, with ptrace and no help from its code.
 *
 *     tracer PID STEP launch|keeper
 *
 * A step is a system call that can change what other processes see. "launch" counts those of PID,
 * of which the last is the job's exec. "keeper" counts those of the forks that have the keeper's
 * name. It prints a line once attached, and the PID of the process that it has frozen just before
 * that step, if there were so many. It lets go when its input ends.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/ptrace.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct ptrace_syscall_info call;

static long trace(long request, pid_t pid, long address, long data) {
    return syscall(SYS_ptrace, request, pid, address, data);
}

static int is_writable(pid_t pid, int descriptor) {
    char path[64];
    struct stat link;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, descriptor);
    return lstat(path, &link) == 0 && link.st_mode & S_IWUSR;
}

static int is_keeper(pid_t pid) {
    char path[64], name[32] = "";
    snprintf(path, sizeof path, "/proc/%d/comm", pid);
    int file = open(path, O_RDONLY);
    read(file, name, sizeof name - 1);
    close(file);
    return !strcmp(name, "gpuwrap-keeper\n");
}

/* The calls left out change nothing that others see: a kill there equals one at the next step. */
static int is_step(pid_t pid, call *made) {
    switch (made->entry.nr) {
    case SYS_openat: return (made->entry.args[2] & O_ACCMODE) != O_RDONLY;
    case SYS_close: return is_writable(pid, made->entry.args[0]);
    case SYS_fcntl: return made->entry.args[1] == F_SETLK || made->entry.args[1] == F_OFD_SETLK;
    case SYS_prlimit64: return made->entry.args[2] != 0;
#ifdef SYS_poll /* Newer architectures lack these. */
    case SYS_poll: case SYS_access: case SYS_readlink: case SYS_arch_prctl:
#endif
    case SYS_read: case SYS_pread64: case SYS_lseek: case SYS_getdents64: case SYS_ioctl:
    case SYS_fstat: case SYS_newfstatat: case SYS_statx: case SYS_getcwd: case SYS_readlinkat:
    case SYS_faccessat: case SYS_faccessat2: case SYS_fstatfs: case SYS_uname: case SYS_sysinfo:
    case SYS_getpid: case SYS_getppid: case SYS_gettid: case SYS_getuid: case SYS_geteuid:
    case SYS_getgid: case SYS_getegid: case SYS_getrandom: case SYS_clock_gettime:
    case SYS_rt_sigaction: case SYS_rt_sigprocmask: case SYS_set_robust_list: case SYS_rseq:
    case SYS_set_tid_address: case SYS_ppoll: case SYS_clock_nanosleep: case SYS_recvfrom:
    case SYS_brk: case SYS_mmap: case SYS_munmap: case SYS_mprotect: case SYS_futex: return 0;
    }
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 4) errx(2, "usage: tracer PID STEP launch|keeper");
    pid_t launch = atoi(argv[1]), pid;
    int left = atoi(argv[2]), keeper = !strcmp(argv[3], "keeper"), status;
    long options = PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC | (keeper ? PTRACE_O_TRACEFORK : 0);
    if (trace(PTRACE_SEIZE, launch, 0, options) || trace(PTRACE_INTERRUPT, launch, 0, 0))
        err(1, "cannot trace %d", launch);
    dprintf(STDOUT_FILENO, "attached\n");

    /* Before the launch has taken the lock, an exec only leads from the shell to Python. */
    for (int has_locked = 0, has_begun = 0; (pid = waitpid(-1, &status, __WALL)) > 0;) {
        if (!WIFSTOPPED(status)) continue;
        int event = status >> 16, at_call = WSTOPSIG(status) == (SIGTRAP | 0x80);
        if (event == PTRACE_EVENT_EXEC && (pid != launch || has_locked)) {
            trace(PTRACE_DETACH, pid, 0, 0);
            continue;
        }
        has_begun |= event == PTRACE_EVENT_EXEC;
        call made;
        if (at_call && trace(PTRACE_GET_SYSCALL_INFO, pid, sizeof made, (long)&made) > 0 &&
            made.op == PTRACE_SYSCALL_INFO_ENTRY) {
            has_locked |= pid == launch && made.entry.nr == SYS_flock;
            if (has_begun && is_step(pid, &made) && (!keeper || is_keeper(pid)) && --left == 0) {
                dprintf(STDOUT_FILENO, "%d\n", pid);
                while (getchar() != EOF) {}
                return 0;
            }
        }
        trace(PTRACE_SYSCALL, pid, 0, at_call || event ? 0 : WSTOPSIG(status));
    }
    return 0;
}
