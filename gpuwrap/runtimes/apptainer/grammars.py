"""The options of exec, run, shell, test and instances, in Apptainer and in SingularityCE."""

from gpuwrap.runtimes.menu import LaunchGrammar

# Neither has --gpus, but gpuwrap takes it on every runtime.
RUN = LaunchGrammar(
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
