"""Start cwltool with gpuwrap's hooks, in the interpreter that it is installed for."""

import os
import re
import shlex
import shutil
from pathlib import Path

from gpuwrap.engines import query
from gpuwrap.engines.cwltool import without_hooks
from gpuwrap.engines.pipeline import Pipeline
from gpuwrap.system import programs

_NO_CUDA = 3  # The exit status of the hooks' check if cwltool is too old to know CUDARequirement.


def prepare(pipeline: Pipeline) -> None:
    program = programs.require(pipeline.words[0], pipeline.environment)
    if not (python := _interpreter(program)):
        without_hooks.prepare(pipeline, program, "it is not cwltool's own script")
        return
    hooks = pipeline.copy_hook(
        Path(__file__).with_name("hooks.py"),
        "cwltool_hooks.py",
        pool_size=len(pipeline.cards),
        shares=bool(pipeline.settings.memory),
        packs=pipeline.settings.memory == "auto",
        no_cuda_status=_NO_CUDA,
        gpu_hint=without_hooks.GPU_HINT.pattern,
    )
    check = query.ask([*python, str(hooks)], pipeline.environment)
    if check.returncode == 0:
        pipeline.words[:1] = [*python, str(hooks), program]
    elif check.returncode == _NO_CUDA:
        without_hooks.prepare(pipeline, program, "it lacks CUDARequirement", knows_cuda=False)
    else:
        without_hooks.prepare(pipeline, program, query.last_line(check))


def _interpreter(program: str) -> list[str]:
    """The Python command in cwltool's script. Empty for a site's wrapper, which has to be run."""
    try:
        with open(program, "rb") as file:
            text = os.fsdecode(file.read(4096))
    except OSError:
        return []
    # Where the path is long or has spaces, pip and uv have sh start Python.
    if found := re.match(r"#!/bin/sh\n'''exec' (.*) \"\$0\" \"\$@\"\n", text):
        words = shlex.split(found[1])
    else:
        words = text[2:].partition("\n")[0].split() if text.startswith("#!") else []
    is_python = any(re.match("python|pypy", os.path.basename(word)) for word in words)
    is_plain = re.search(r"from cwltool\.main import run\b|'console_scripts', 'cwltool'", text)
    return words if is_python and is_plain and shutil.which(words[0]) else []
