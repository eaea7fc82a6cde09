"""Refuse a miniwdl run whose containers would have no shim before them, or lack their GPUs."""

import configparser
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from gpuwrap.console import quoted
from gpuwrap.engines.gpu_options import GPU_OPTION, runtime_adds_gpus
from gpuwrap.engines.pipeline import Pipeline
from gpuwrap.errors import Refusal

_DEFAULT = "docker_swarm"
_ASKS_FOR_GPU = re.compile(
    r"(?m)^[^#\n]*?\b(gpu\s*:\s*(?!\s|false)|gpu_?[cC]ount\s*:\s*(?![\s0])|gpuType\s*:)"
)
_IMPORT = re.compile(r"""(?m)^\s*import\s+["']([^"']+)""")


def prepare(pipeline: Pipeline) -> None:
    words, environment = pipeline.words, pipeline.environment
    if words[1:2] != ["run"] or {"-h", "--help"} & set(words):
        return
    config = _read_config(words, environment)

    def setting(section: str, key: str) -> str:
        variable = environment.get(f"MINIWDL__{section}__{key}".upper())
        return variable or config.get(section, key, fallback="").strip("\"'")

    backend = setting("scheduler", "container_backend") or _DEFAULT
    if backend in (_DEFAULT, "udocker"):
        raise Refusal(
            f"miniwdl's backend is {backend}, whose tasks gpuwrap cannot give GPUs to",
            "In miniwdl's config set container_backend = singularity under [scheduler], and\n"
            'exe = ["gpuwrap", "apptainer"] under [singularity]. Then run miniwdl by itself.',
        )
    command = f"{setting(backend, 'exe')} {setting(backend, 'run_options')}"
    if "gpuwrap" in command or GPU_OPTION.search(command):
        return
    if backend == "podman" or (backend == "singularity" and not runtime_adds_gpus(environment)):
        for path in _files_that_ask([word for word in words if word.endswith(".wdl")]):
            raise Refusal(
                f"a task in {quoted(path)} asks for a GPU, which miniwdl does not pass on",
                f'In miniwdl\'s config set exe = ["gpuwrap", "{backend}"] under [{backend}].'
                " Then every task gets one.",
            )


def _files_that_ask(paths: list[str]) -> Iterator[str]:
    """Those of these WDL files, and of the local files that they import, that ask for a GPU."""
    pending, seen = list(paths), set()
    while pending:
        path = os.path.normpath(pending.pop())
        if path in seen or not (os.path.isfile(path) and os.access(path, os.R_OK)):
            continue
        seen.add(path)
        text = Path(path).read_text(errors="replace")
        if _ASKS_FOR_GPU.search(text):
            yield path
        pending += [os.path.join(os.path.dirname(path), each) for each in _IMPORT.findall(text)]


def _read_config(words: list[str], environment: dict[str, str]) -> configparser.ConfigParser:
    config = configparser.ConfigParser(interpolation=None)
    path = next(filter(os.path.isfile, _config_files(words, environment)), os.devnull)
    try:
        config.read(path)
    except (configparser.Error, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise Refusal(f"cannot read miniwdl's config {path}: {cause}", "Correct it.") from None
    return config


def _config_files(words: list[str], environment: dict[str, str]) -> list[str]:
    """miniwdl reads only the first of these that exists."""
    parts = []
    for word in words:
        parts += word.split("=", 1) if word.startswith("--cfg=") else [word]
    if named := [value for option, value in pairwise(parts) if option == "--cfg"]:
        return named[-1:]
    if "MINIWDL_CFG" in environment:
        return environment["MINIWDL_CFG"].split(":")
    own = environment.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    shared = (environment.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    return [os.path.join(folder, "miniwdl.cfg") for folder in (own, *reversed(shared))]
