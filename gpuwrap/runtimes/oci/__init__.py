"""What Docker and Podman have in common: subcommands, the grammar of `run`, labels and inspect."""

from gpuwrap.runtimes.menu import Action

GPU_WORDS = "--gpus", "--runtime", "--requires", "container:"

CONTAINER_SUBCOMMANDS = {
    **dict.fromkeys(["create", "run"], Action.LAUNCH),
    "exec": Action.ENTER,
    **dict.fromkeys(["restart", "start"], Action.START),
    **dict.fromkeys(["kill", "remove", "rm", "stop"], Action.STOP),
}
COMPOSE_SWITCHES = "all-resources compatibility dry-run h,help no-ansi verbose v,version"
COMPOSE_VALUED = """
    ansi env-file f,file insecure-registry parallel profile progress project-directory
    p,project-name workdir
"""
COMPOSE_STARTS = "create", "restart", "run", "scale", "start", "up", "watch"
COMPOSE_STOPS = "down", "kill", "rm", "stop"

# Podman's global options, which may also follow a subcommand. The shared grammars have them, since
# a script named `docker` is not asked whether it is Podman before a `stop`.
LATE_SWITCHES = "help syslog trace transient-store"
LATE_VALUED = """
    cdi-spec-dir cgroup-manager conmon cpu-profile db-backend default-mounts-file events-backend
    hooks-dir imagestore log-level max-workers memory-profile namespace network-backend
    network-cmd-path network-config-dir pull-option registries-conf root runroot runtime
    runtime-flag storage-driver storage-opt tmpdir volumepath
"""
