"""The options of the subcommands that gpuwrap has to read, old and hidden ones included.

tests/test_flag_tables.py checks them against the installed runtimes' own --help.
"""

from gpuwrap.flags import Grammar
from gpuwrap.runtimes.verbs import PODMAN_SWITCHES, PODMAN_VALUED

_RUN_SWITCHES = """
    d,detach disable-content-trust help init i,interactive no-healthcheck oom-kill-disable
    privileged P,publish-all q,quiet read-only rm sig-proxy t,tty
"""
_RUN_VALUED = """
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

DOCKER_RUN = Grammar(
    f"{_RUN_SWITCHES} use-api-socket",
    f"""{_RUN_VALUED}
    cpu-count cpu-percent domainname health-start-interval io-maxbandwidth io-maxiops isolation link
    link-local-ip net-alias volume-driver
    """,
)

PODMAN_RUN = Grammar(
    f"""{_RUN_SWITCHES} {PODMAN_SWITCHES}
    env-host http-proxy no-hostname no-hosts passwd read-only-tmpfs replace rmi rootfs tls-verify
    unsetenv-all
    """,
    f"""{_RUN_VALUED} {PODMAN_VALUED}
    arch authfile cert-dir cgroup-conf cgroups chrootdirs conmon-pidfile creds decryption-key
    env-merge gidmap group-entry health-log-destination health-max-log-count health-max-log-size
    health-on-failure health-startup-cmd health-startup-interval health-startup-retries
    health-startup-success health-startup-timeout healthcheck-command healthcheck-interval
    healthcheck-retries healthcheck-start-period healthcheck-timeout hosts-file hostuser
    image-volume init-path os override-arch override-os override-variant passwd-entry personality
    pidfile pod pod-id-file preserve-fd preserve-fds rdt-class requires retry retry-delay sdnotify
    seccomp-policy secret shm-size-systemd signature-policy subgidname subuidname systemd timeout tz
    uidmap umask unsetenv variant
    """,
)

# Docker's and Podman's together. Their -a differ in meaning, but neither takes a value.
START = Grammar(
    f"{PODMAN_SWITCHES} all a,attach i,interactive l,latest sig-proxy",
    f"{PODMAN_VALUED} checkpoint checkpoint-dir detach-keys f,filter",
)
RESTART = Grammar(
    f"{PODMAN_SWITCHES} a,all l,latest running",
    f"{PODMAN_VALUED} cidfile f,filter s,signal time t,timeout",
)

# For exec, run, shell and test, in Apptainer and in SingularityCE. Neither has --gpus, but
# gpuwrap takes it on every runtime.
APPTAINER_ACTION = Grammar(
    """
    allow-setuid boot e,cleanenv compat compat32 c,contain C,containall disable-cache docker-login
    f,fakeroot h,help ignore-fakeroot-command ignore-subuid ignore-userns intel-hpu i,ipc
    keep-layers keep-privs n,net no-compat no-eval no-home no-https no-init no-nv no-oci no-pid
    no-privs no-rocm no-setgroups no-tmp-sandbox no-umask nohttps nonet nv nvccli oci
    oom-kill-disable passphrase p,pid rocm sharens sif-fuse syos tmp-sandbox underlay unsquash
    u,userns uts vm vm-err w,writable writable-tmpfs
    """,
    """
    add-caps app apply-cgroups authfile B,bind blkio-weight blkio-weight-device cdi-dirs containlibs
    cpu-shares cpus cpuset-cpus cpuset-mems cwd data device dmtcp-launch dmtcp-restart dns
    docker-host docker-password docker-username drop-caps env env-file fusemount gpus H,home
    hostname memory memory-reservation memory-swap mount netns-path network network-args no-env
    no-mount o,overlay pem-path pid-file pids-limit proot pwd runscript-timeout S,scratch security
    s,shell tmpdir vm-cpu vm-ip vm-ram W,workdir
    """,
)
