"""The options that Docker's and Podman's subcommands share."""

from gpuwrap.flags import Grammar
from gpuwrap.runtimes.menu import LaunchGrammar
from gpuwrap.runtimes.oci import LATE_SWITCHES, LATE_VALUED

RUN_SWITCHES = """
    d,detach disable-content-trust help init i,interactive no-healthcheck oom-kill-disable
    privileged P,publish-all q,quiet read-only rm sig-proxy t,tty
"""
RUN_VALUED = """
    add-host annotation a,attach blkio-weight blkio-weight-device cap-add cap-drop cgroup-parent
    cgroupns cidfile cpu-period cpu-quota cpu-rt-period cpu-rt-runtime c,cpu-shares cpus cpuset-cpus
    cpuset-mems detach-keys device device-cgroup-rule device-read-bps device-read-iops
    device-write-bps device-write-iops dns dns-opt dns-option dns-search entrypoint e,env env-file
    expose gpus group-add health-cmd health-interval health-retries health-start-period
    health-timeout h,hostname ip ip6 ipc kernel-memory l,label label-file log-driver log-opt
    mac-address m,memory memory-reservation memory-swap memory-swappiness mount name net network
    network-alias oom-score-adj pid pids-limit platform p,publish pull restart runtime security-opt
    shm-size stop-signal stop-timeout storage-opt sysctl tmpfs ulimit u,user userns uts v,volume
    volumes-from w,workdir
"""

EXEC = LaunchGrammar(
    f"{LATE_SWITCHES} d,detach i,interactive l,latest no-session privileged t,tty",
    f"""{LATE_VALUED}
    cidfile detach-keys e,env env-file preserve-fd preserve-fds u,user wait w,workdir
    """,
)

# Their -a differ in meaning, but neither takes a value.
STARTS: dict[str, Grammar] = {
    "start": LaunchGrammar(
        f"{LATE_SWITCHES} all a,attach i,interactive l,latest sig-proxy",
        f"{LATE_VALUED} checkpoint checkpoint-dir detach-keys f,filter",
    ),
    "restart": LaunchGrammar(
        f"{LATE_SWITCHES} a,all l,latest running",
        f"{LATE_VALUED} cidfile f,filter s,signal time t,timeout",
    ),
}


class _Stopping(Grammar):
    def unknown(self, flag: str, command: str, *, has_value: bool) -> None:
        """Assume that it is a switch. The line goes to the runtime as it is, so that is safe."""
        name = flag.lstrip("-")
        self.takes_value[name] = False
        if len(name) == 1:
            self.short[name] = name


# Only the options that take a value. KILL is for both `kill` and `rm`, whose -f is a switch.
STOP = _Stopping("h,help", f"{LATE_VALUED} cidfile f,filter s,signal time t,timeout")
KILL = _Stopping("h,help", f"{LATE_VALUED} cidfile filter s,signal t,time")
