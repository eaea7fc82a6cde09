"""Give Snakemake a local executor that knows about GPUs."""

import os
import shutil
from pathlib import Path

from gpuwrap.engines import cluster_options, query
from gpuwrap.engines.gpu_options import GPU_OPTION, runtime_adds_gpus
from gpuwrap.engines.pipeline import Pipeline
from gpuwrap.errors import Refusal
from gpuwrap.gpus import vendors
from gpuwrap.system import programs

# A plugin of this name replaces the built-in executor wherever that would be used, even inside a
# cluster's jobs. Choosing another with --executor would overrule the user's profile.
_PLUGIN = "python/snakemake_executor_plugin_local/__init__.py"


def prepare(pipeline: Pipeline) -> None:
    environment = pipeline.environment
    executor = Path(__file__).with_name("executor.py")
    plugin = pipeline.copy_hook(
        executor,
        _PLUGIN,
        gpu_option=GPU_OPTION.pattern,
        runtime_adds_gpus=runtime_adds_gpus(environment),
        explains=bool(pipeline.cards) and pipeline.console.live,
    ).parent
    shutil.copyfile(cluster_options.__file__, plugin.with_name("gpuwrap_cluster_options.py"))
    folders = str(plugin.parent), environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # Otherwise a CPU rule with no container would see the whole pool.
    environment |= vendors.no_cards()

    # Snakemake loads its plugins even for --version. This one then writes what it finds missing.
    program = programs.require(pipeline.words[0], environment)
    result, faults = query.ask([program, "--version"], environment), plugin / "faults"
    if result.returncode != 0:
        cause = f"`--version` fails: {query.last_line(result)}"
    elif not faults.exists():
        cause = "it does not load gpuwrap's plugin: it is too old, or PYTHONPATH does not reach it"
    elif not (cause := faults.read_text()):
        return
    version = "".join(result.stdout.split()[-1:]) if result.returncode == 0 else ""
    raise Refusal(
        f"cannot give GPUs to the rules of {program}" + (f", version {version}" if version else ""),
        "Snakemake 8.0 to 9.27 is known to work. Give the path of its own bin/snakemake."
        "\nOr hold GPUs for the whole run: gpuwrap -n COUNT exec snakemake ...",
        details=(cause[0].upper() + cause[1:] + ".",),
    )
