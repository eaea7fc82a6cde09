"""Start Nextflow with gpuwrap.config, which loads the hook."""

import os
import shutil
import signal
from pathlib import Path

from gpuwrap.engines.gpu_options import GPU_OPTION
from gpuwrap.engines.pipeline import Pipeline
from gpuwrap.errors import Refusal
from gpuwrap.runtimes import OTHER_NAMES, RUNTIMES
from gpuwrap.shims import script
from gpuwrap.shims.stored import Shim

# The options before the subcommand that take a value.
_WITH_VALUE = "-C", "-c", "-config", "-debug", "-log", "-trace"
# The strict config syntax allows only assignments and includes, so the hook runs in an include.
_CONFIG = """\
// Tells gpuwrap what each task asks for. It changes no setting.
includeConfig new groovy.lang.GroovyShell().evaluate(new java.net.URI('{uri}'))
"""


def prepare(pipeline: Pipeline) -> None:
    if not runs_tasks(pipeline.words):
        return
    config = write_config(pipeline.folder, pipeline.shim, pipeline.environment)
    # Nextflow splits the option at commas, which an absolute path might contain.
    pipeline.words = with_config(pipeline.words, os.path.relpath(config))
    if "-bg" in pipeline.words:
        _go_to_background(pipeline)


def write_config(folder: str, shim: Shim, environment: dict[str, str]) -> Path:
    """Write gpuwrap.config, the hook, and the shims that the hook uses. Return the config."""
    hook = Path(folder, ".gpuwrap-nextflow").absolute()
    # Runtimes that are not installed get a shim too, since a task may load one as a module.
    names = RUNTIMES.keys() - OTHER_NAMES | set(script.installed_runtimes(environment))
    script.save(str(hook), script.texts([*names, script.HOST_SHIM], shim, environment))
    for file in Path(__file__).with_name("hook").iterdir():
        shutil.copyfile(file, hook / file.name)
    (hook / "gpu-option.regex").write_text(GPU_OPTION.pattern)
    config = Path(folder, "gpuwrap.config")
    config.write_text(_CONFIG.format(uri=(hook / "install.groovy").as_uri()))
    return config


def runs_tasks(words: list[str]) -> bool:
    rest = words[_subcommand_index(words) :]
    if rest[:1] == ["run"] or rest[:2] == ["module", "run"]:
        return True
    is_first_word = len(rest) == len(words) - 1
    return bool(rest) and is_first_word and rest[0].endswith(".nf")  # Short for `run SCRIPT`.


def with_config(words: list[str], config: str) -> list[str]:
    at = _subcommand_index(words)
    if "-C" in words[:at]:  # -C makes Nextflow ignore every -c.
        return [*words[:at], "-C", config, *words[at:]]
    if words[at] == "module":
        return [*words[:at], "-c", config, *words[at:]]
    return [*words, "-c", config]


def _subcommand_index(words: list[str]) -> int:
    at = 1
    while at < len(words) and words[at].startswith("-"):
        has_host = words[at] == "-syslog" and words[at + 1 : at + 2] not in (["run"], ["module"])
        at += 2 if words[at] in _WITH_VALUE or has_host else 1
    return at


def _go_to_background(pipeline: Pipeline) -> None:
    """Do what -bg does. With -bg Nextflow's launcher would exit, and the shims would be deleted."""
    pipeline.words = [word for word in pipeline.words if word != "-bg"]
    pipeline.environment["NXF_ANSI_LOG"] = "false"
    path = pipeline.environment.get("NXF_PID_FILE") or ".nextflow.pid"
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
