"""The options of Podman's subcommands that start containers."""

from gpuwrap.flags import Grammar
from gpuwrap.runtimes.menu import LaunchGrammar
from gpuwrap.runtimes.oci import LATE_SWITCHES, LATE_VALUED
from gpuwrap.runtimes.oci import grammars as shared
from gpuwrap.runtimes.oci.grammars import RUN_SWITCHES, RUN_VALUED

RUN = LaunchGrammar(
    f"""{RUN_SWITCHES} {LATE_SWITCHES}
    env-host http-proxy no-hostname no-hosts passwd read-only-tmpfs replace rmi rootfs tls-verify
    unsetenv-all
    """,
    f"""{RUN_VALUED} {LATE_VALUED}
    arch authfile cert-dir cgroup-conf cgroups chrootdirs conmon-pidfile creds decryption-key
    env-merge gidmap group-entry health-log-destination health-max-log-count health-max-log-size
    health-on-failure health-startup-cmd health-startup-interval health-startup-retries
    health-startup-success health-startup-timeout healthcheck-command healthcheck-interval
    healthcheck-retries healthcheck-start-period healthcheck-timeout hosts-file hostuser
    image-volume init-ctr init-path os override-arch override-os override-variant passwd-entry
    personality pidfile pod pod-id-file preserve-fd preserve-fds rdt-class requires retry
    retry-delay sdnotify seccomp-policy secret shm-size-systemd signature-policy subgidname
    subuidname systemd timeout tz uidmap umask unsetenv variant
    """,
)

_POD_START = Grammar(f"{LATE_SWITCHES} a,all l,latest", f"{LATE_VALUED} pod-id-file")
_RESTORE = Grammar(
    f"""{LATE_SWITCHES}
    a,all file-locks ignore-rootfs ignore-static-ip ignore-static-mac ignore-volumes k,keep l,latest
    print-stats tcp-close tcp-established
    """,
    f"{LATE_VALUED} i,import import-previous n,name pod p,publish",
)
_CLONE_VALUED = f"""{LATE_VALUED}
    blkio-weight blkio-weight-device c,cpu-shares cpus cpuset-cpus cpuset-mems device-read-bps
    device-write-bps m,memory memory-swap
"""
_CLONE = Grammar(
    f"{LATE_SWITCHES} destroy f,force run",
    f"""{_CLONE_VALUED}
    cpu-period cpu-quota cpu-rt-period cpu-rt-runtime memory-reservation memory-swappiness name pod
    """,
)
_POD_CLONE = Grammar(
    f"{LATE_SWITCHES} destroy start",
    f"""{_CLONE_VALUED}
    cgroup-parent device gidmap gpus h,hostname infra-command infra-conmon-pidfile infra-name
    l,label label-file n,name pid restart security-opt shm-size shm-size-systemd subgidname
    subuidname sysctl uidmap userns uts v,volume volumes-from
    """,
)

STARTS = shared.STARTS | {
    "clone": _CLONE,
    "pod clone": _POD_CLONE,
    "pod restart": _POD_START,
    "pod start": _POD_START,
    "restore": _RESTORE,
}
