"""Run a line such as `docker ps` at once, before the rest of gpuwrap is loaded.

To keep that quick, this module and those that it uses import nothing that a bare interpreter has
not loaded. It only looks at words, so it leaves every doubtful line to `wrap`.
"""

import os

from gpuwrap.system import private_socket, programs

# A test checks these against the tables of runtimes and options.
PROGRAMS = (
    *("docker", "docker-compose", "docker.io", "nvidia-docker"),
    *("podman", "podman-remote", "apptainer", "singularity"),
)
GROUPS = "compose", "container", "instance", "kube", "play", "pod"
"""The subcommands that have subcommands of their own."""
SERVED = {
    *("clone", "create", "down", "exec", "kill", "play", "kube", "remove", "restart", "restore"),
    *("rm", "run", "runlabel", "scale", "shell", "start", "stop", "test", "up", "watch"),
}
"""Every subcommand with which any runtime may start or stop a container."""
EXEC_LAUNCHES = "apptainer", "singularity"
"""The programs whose `exec` starts a container."""
REQUEST_VARIABLES = (
    *("GPUWRAP_GPUS", "GPUWRAP_MEMORY", "GPUWRAP_MODEL"),
    *("GPUWRAP_COMPUTE_CAPABILITY", "GPUWRAP_CUDA_VERSION"),
)


def run_if_plain(words: list[str], environment: dict[str, str], *, serves_exec: bool) -> None:
    """Become the runtime if its line cannot concern a GPU. Otherwise return.

    `serves_exec` says that a `docker exec` with no request may get cards all the same, as it does
    with the prefix, and behind the shims of `gpuwrap exec`.
    """
    program = os.path.basename(words[0]) if words else ""
    if program not in PROGRAMS or environment.get("GPUWRAP_DRY_RUN"):
        return
    is_docker_exec = words[1:2] == ["exec"] and program not in EXEC_LAUNCHES
    if is_docker_exec:
        is_plain = not (serves_exec or _may_have_request(words, environment))
    else:
        is_plain = words[2:3] == ["--help"] or SERVED.isdisjoint(_possible_subcommands(words))
    if is_plain and programs.locate(words[0], environment):
        if "docker" in program:
            environment = private_socket.bypass(environment)
        path = programs.require(words[0], environment)
        programs.execute(path, words, programs.past_shims(path, environment, PROGRAMS))


def _possible_subcommands(words: list[str]) -> list[str]:
    """After an option or a group, any word may be the subcommand."""
    first = words[1:2]
    return words[1:] if first and (first[0].startswith("-") or first[0] in GROUPS) else first


def _may_have_request(words: list[str], environment: dict[str, str]) -> bool:
    is_on_line = any("GPUWRAP_" in word or word.startswith("--env-file") for word in words)
    return is_on_line or any(map(environment.get, REQUEST_VARIABLES))
