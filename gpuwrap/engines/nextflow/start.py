"""Set up `gpuwrap pipeline nextflow ...`."""

import os
import shutil
import signal
from pathlib import Path

from gpuwrap.engines import shim
from gpuwrap.engines.nextflow import write_config
from gpuwrap.engines.nextflow.escapes import Lookout
from gpuwrap.engines.run import Run
from gpuwrap.errors import Refusal
from gpuwrap.runtimes import RUNTIMES

# The options before the subcommand that take a value.
_WITH_VALUE = "-C", "-c", "-config", "-debug", "-log", "-trace"


def prepare(run: Run) -> None:
    if not runs_tasks(run.words):
        return
    home = Path(run.folder, "nextflow")
    (home / "shims").mkdir(parents=True)
    # All of them, since a task's modules may bring one that is not on PATH now.
    for name in *RUNTIMES, shim.HOST:
        run.write_shim(name, str(home / "shims"))
    shutil.copyfile(Path(__file__).with_name("hook.bash"), home / "hook.bash")
    (home / "tasks").touch()

    # Nextflow splits this at commas, which the launch folder's path may hold.
    run.words[:] = with_config(run.words, os.path.relpath(write_config(home)))
    run.environment["GPUWRAP_NEXTFLOW"] = str(home.absolute())
    # Bash expands BASH_ENV, so a path cannot be put there as it is.
    hook = "${GPUWRAP_NEXTFLOW}/hook.bash"
    if run.environment.get("BASH_ENV") != hook:
        run.environment["GPUWRAP_NEXTFLOW_BASH_ENV"] = run.environment.get("BASH_ENV", "")
    run.environment["BASH_ENV"] = hook

    lookout = Lookout(home / "tasks")
    run.checks.append(lookout.check)
    run.at_end.append(lookout.finish)
    if "-bg" in run.words:
        _go_to_background(run)


def runs_tasks(words: list[str]) -> bool:
    rest = words[_subcommand(words) :]
    if rest[:1] == ["run"] or rest[:2] == ["module", "run"]:
        return True
    return words[1:] == rest != [] and rest[0].endswith(".nf")  # Short for `run SCRIPT`.


def with_config(words: list[str], config: str) -> list[str]:
    """Add our config after all others, so that its selector is the last to apply."""
    at = _subcommand(words)
    if "-C" in words[:at]:  # It makes Nextflow ignore every -c.
        return [*words[:at], "-C", config, *words[at:]]
    if words[at] == "module":
        return [*words[:at], "-c", config, *words[at:]]
    return [*words, "-c", config]


def _subcommand(words: list[str]) -> int:
    at = 1
    while at < len(words) and words[at].startswith("-"):
        has_host = words[at] == "-syslog" and words[at + 1 : at + 2] not in (["run"], ["module"])
        at += 2 if words[at] in _WITH_VALUE or has_host else 1
    return at


def _go_to_background(run: Run) -> None:
    """Do what -bg does. Nextflow's own way would look like the run's end, and lose the shims."""
    run.words[:] = [word for word in run.words if word != "-bg"]
    run.environment["NXF_ANSI_LOG"] = "false"
    path = run.environment.get("NXF_PID_FILE") or ".nextflow.pid"
    try:
        with open(path, "w") as file:
            if child := os.fork():
                print(child, file=file, flush=True)
                os._exit(0)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}", "Set NXF_PID_FILE.") from None
    for number in signal.SIGINT, signal.SIGQUIT:
        signal.signal(number, signal.SIG_IGN)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
