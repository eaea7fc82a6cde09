"""When the hooks cannot be used: run cwltool unchanged, if the shims can serve every GPU step.

Shims see a step's count for Docker and Podman, `--nv` for Singularity, and no step on the host.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpuwrap.console import quoted
from gpuwrap.engines import query
from gpuwrap.engines.pipeline import Pipeline
from gpuwrap.errors import Refusal

GPU_HINT = re.compile(r"(?i)(gpu|cuda|rocm)[^#:/]*$")
"""Finds the classes of requirements and hints that are about GPUs, in any namespace."""

_REMEDY = "The hooks work with cwltool 3.1.20220224 to 3.3. Give the path of its own bin/cwltool."
_CUDA, _DOCKER = "CUDARequirement", "DockerRequirement"
_CWLTOOLS_OWN = _CUDA, f"http://commonwl.org/cwltool#{_CUDA}"
_COUNTS = "cudaDeviceCountMin", "cudaDeviceCountMax", "deviceCountMin", "deviceCountMax"
_RUNTIMES = "docker", "podman", "singularity"
# cwltool accepts any unambiguous abbreviation of an option. These are the shortest.
_SHORTEST = {
    "--default-container": "--default-",
    "--no-container": "--no-con",
    "--podman": "--po",
    "--singularity": "--singu",
    "--udocker": "--ud",
    "--user-space-docker-cmd": "--user",
}
# No image can have this name, so nothing is pulled or run even by a real runtime.
_DUMMY_TOOL = {
    "cwlVersion": "v1.0",
    "class": "CommandLineTool",
    "hints": {_DOCKER: {"dockerPull": "NO/SUCH/IMAGE"}},
    "baseCommand": "true",
    "inputs": [],
    "outputs": [],
}


def prepare(pipeline: Pipeline, program: str, reason: str, *, knows_cuda: bool = True) -> None:
    summary = f"cannot use gpuwrap's hooks in {program}: {reason}"
    if fault := next(_faults(pipeline, program, knows_cuda), ""):
        raise Refusal(summary, _REMEDY, (f"Without them, {fault}.",))
    loss = "Each GPU step still gets its own GPUs, but cudaComputeCapability is ignored."
    pipeline.console.note(summary, loss, _REMEDY)


def _faults(pipeline: Pipeline, program: str, knows_cuda: bool) -> Iterator[str]:
    """The reasons why the shims alone could not serve this workflow."""
    words = [*pipeline.environment.get("CWLTOOL_OPTIONS", "").split(), *pipeline.words[1:]]
    packed = query.ask([program, "--pack", *pipeline.words[1:]], pipeline.environment)
    if packed.stdout.startswith("usage:") or re.search("not allowed with .*--pack", packed.stderr):
        return  # --help, --version, --validate and their like, which run no step.
    try:
        # A wrapper script may print a banner first.
        document = json.JSONDecoder().raw_decode("{" + f"\n{packed.stdout}".partition("\n{")[2])[0]
    except ValueError:
        yield f"gpuwrap must read the steps, and `--pack` fails: {query.last_line(packed)}"
        return
    for path in filter(_adds_requirement, (word.rpartition("=")[2] for word in words)):
        yield f"gpuwrap cannot tell which steps get the {_CUDA} in {quoted(path)}"

    processes = {each.get("id"): each for each in document.get("$graph", [document])}
    main = processes.get("#main", document)
    every_step = list(_steps(main, processes, [], ""))
    for name, requirements in every_step:
        classes = [entry.get("class", "") for each in requirements.values() for entry in each]
        about_gpus = list(filter(GPU_HINT.search, classes))
        if about_gpus and set(about_gpus).isdisjoint(_CWLTOOLS_OWN):
            yield f"{name} would get no GPU, since cwltool ignores the hint {about_gpus[0]}"
    if not (steps := [step for step in every_step if _CUDA in step[1]]):
        return
    if not knows_cuda:
        yield f"{steps[0][0]} would get no GPU"
    runtime = _runtime(pipeline, program)
    if not runtime or _has_option(words, "--no-container", "--udocker", "--user-space-docker-cmd"):
        yield f"{steps[0][0]} would run with no shim before it, on GPUs that it does not hold"
    for name, requirements in steps:
        if _DOCKER not in requirements and not _has_option(words, "--default-container"):
            yield f"{name} has no container, and would run on GPUs that it does not hold"
        counts = [cuda.get(key, 1) for cuda in requirements[_CUDA] for key in _COUNTS]
        if runtime == "singularity" and (other := [count for count in counts if count != 1]):
            yield f"{name} would get 1 GPU under Singularity, though it asks for {other[0]}"


def _steps(
    process: dict[str, Any], processes: dict[str, Any], inherited: list[dict[str, Any]], name: str
) -> Iterator[tuple[str, dict[str, list[dict[str, Any]]]]]:
    """For each CommandLineTool: a name for messages, and its requirements and hints by class."""
    entries = [*inherited, *process.get("requirements", []), *process.get("hints", [])]
    if process.get("class") == "CommandLineTool":
        found: dict[str, list[dict[str, Any]]] = {}
        for entry in entries:
            found.setdefault(re.split("[#:]", entry.get("class", ""))[-1], []).append(entry)
        yield name or "the tool", found
    for step in process.get("steps", []):
        label = "step " + quoted(step["id"].rpartition("/")[2].lstrip("#"))
        yield from _steps(step, processes, entries, label)
    if inner := process.get("run"):
        inner = processes[inner] if isinstance(inner, str) else inner
        yield from _steps(inner, processes, entries, name)


def _adds_requirement(path: str) -> bool:
    """Whether this is a file of inputs or overrides with a requirement that --pack leaves out."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        text = file.read(2**24)
    return _CUDA.encode() in text and bool(re.search(rb"(cwl[:#]requirements|overrides)\W*:", text))


def _has_option(words: list[str], *options: str) -> bool:
    names = [word.partition("=")[0] for word in words]
    return any(
        option.startswith(name) and name.startswith(_SHORTEST[option])
        for option in options
        for name in names
    )


def _runtime(pipeline: Pipeline, program: str) -> str:
    """The name of the shim that this cwltool would call for a container, if any.

    A wrapper script may add options, or put the real runtimes first on PATH. So run it on a dummy
    tool, with scripts in place of the shims that only record that they were called.
    """
    folder = Path(pipeline.folder, "dummy")
    folder.mkdir()
    (folder / "tool.cwl").write_text(json.dumps(_DUMMY_TOOL))
    for name in _RUNTIMES:
        (folder / name).write_text('#!/bin/sh\n: >"$0.called"\nexit 1\n')
        (folder / name).chmod(0o755)
    environment = {**pipeline.environment, "PATH": f"{folder}:{pipeline.environment['PATH']}"}
    # Test the runtime that the user chose, since a wrapper may bypass only that one's shim.
    chosen = [each for each in ("--podman", "--singularity") if _has_option(pipeline.words, each)]
    query.ask([program, *chosen, "--disable-pull", str(folder / "tool.cwl")], environment)
    return next((name for name in _RUNTIMES if (folder / f"{name}.called").exists()), "")
