"""Why a first word is no runtime of gpuwrap's, and what to write instead."""

from difflib import get_close_matches

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal

_MASKED = (
    "Write gpuwrap exec SCRIPT, and have the script give it just the GPUs in $GPUWRAP_GRANTED."
)
# Programs that start containers, with options or a store that differ from those of the runtimes.
_OTHERS = {
    "podman-compose": "Launch each container with `run`, or use gpuwrap docker compose.",
    **dict.fromkeys(
        ["ch-run", "ctr", "enroot", "nerdctl", "podman-hpc", "sarus", "shifter", "udocker"], _MASKED
    ),
    **dict.fromkeys(
        ["docker.exe", "podman.exe"],
        "It is Windows's client, whose containers gpuwrap cannot follow. Use the one for Linux.",
    ),
    "run-singularity": "Write gpuwrap singularity run ...",
}


# What people type who know Slurm, task-spooler, canhazgpu or Docker.
_COMMANDS = {
    **dict.fromkeys(
        ["jobs", "list", "ls", "ps", "qstat", "queue", "sinfo", "squeue", "top"],
        "To see the jobs and the queue: gpuwrap status",
    ),
    **dict.fromkeys(
        ["batch", "qsub", "sbatch", "submit"], "To queue a job: gpuwrap --detach exec COMMAND"
    ),
    **dict.fromkeys(
        ["run", "srun", "start"],
        "Write gpuwrap -n 1 exec COMMAND for a program, or gpuwrap -n 1 docker run ...",
    ),
    **dict.fromkeys(["kill", "qdel", "scancel"], "For a job that waits: gpuwrap cancel ID"),
    **dict.fromkeys(["report", "sacct"], "To see the jobs that have ended: gpuwrap history"),
    **dict.fromkeys(["log", "logs"], "A detached job's output is in the file gpuwrap-ID.out."),
}


def refusal(program: str, known: list[str]) -> Refusal:
    if remedy := _COMMANDS.get(program.lower()):
        return Refusal(f"{quoted(program)} is not a gpuwrap command", remedy)
    if program in ("sudo", "doas"):
        return Refusal(
            f"`{program}` would start the container out of gpuwrap's sight",
            f"Put it first. It drops your variables, so name the pool: "
            f"{program} gpuwrap --pool 0,1 docker ...",
        )
    if program in _OTHERS:
        return Refusal(f"`{program}` is not supported as a runtime", _OTHERS[program])
    close = get_close_matches(program[:40].lower(), known, n=1, cutoff=0.75)
    return Refusal(
        f"{quoted(program)} is neither a container runtime nor a gpuwrap command",
        "".join(f"Did you mean {name}?\n" for name in close)
        + "For another program, write gpuwrap exec COMMAND. See gpuwrap --help.",
    )
