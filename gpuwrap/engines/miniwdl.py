"""Refuse a miniwdl run whose containers would be started with no shim in front of them."""

import configparser
import os
from itertools import pairwise

from gpuwrap.engines.pipeline import Pipeline
from gpuwrap.errors import Refusal

_DEFAULT = "docker_swarm"


def prepare(pipeline: Pipeline) -> None:
    if pipeline.words[1:2] != ["run"] or {"-h", "--help"} & set(pipeline.words):
        return
    if (backend := _backend(pipeline.words, pipeline.environment)) in (_DEFAULT, "udocker"):
        raise Refusal(
            f"miniwdl's backend is {backend}, whose tasks gpuwrap cannot give GPUs to",
            "In miniwdl's config set container_backend = singularity under [scheduler], and\n"
            'exe = ["gpuwrap", "apptainer"] under [singularity]. Then run miniwdl by itself.',
        )


def _backend(words: list[str], environment: dict[str, str]) -> str:
    if chosen := environment.get("MINIWDL__SCHEDULER__CONTAINER_BACKEND"):
        return chosen
    config = configparser.ConfigParser(interpolation=None)
    path = next(filter(os.path.isfile, _config_files(words, environment)), os.devnull)
    try:
        config.read(path)
    except (configparser.Error, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise Refusal(f"cannot read miniwdl's config {path}: {cause}", "Correct it.") from None
    return config.get("scheduler", "container_backend", fallback=_DEFAULT).strip("\"'")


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
