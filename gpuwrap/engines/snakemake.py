"""Give Snakemake a local executor that knows about GPUs."""

import os
import shutil
import time
from pathlib import Path

from gpuwrap.console import say
from gpuwrap.engines.run import Run
from gpuwrap.runtimes.grant import CUDA_LIST, ROCR_LIST

_START_SECONDS = 60


def prepare(run: Run) -> None:
    # A plugin of this name stands in for the built-in executor wherever that would be used, also
    # inside a cluster's jobs. Naming another with --executor would overrule the user's profile.
    plugin = Path(run.folder, "python", "snakemake_executor_plugin_local")
    plugin.mkdir(parents=True)
    shutil.copyfile(Path(__file__).with_name("snakemake_executor.py"), plugin / "__init__.py")
    folders = str(plugin.parent), run.environment.get("PYTHONPATH")
    run.environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # For rules with no container, which would otherwise see the whole pool.
    run.environment |= {CUDA_LIST: "", ROCR_LIST: ""}

    loaded, deadline = plugin / "loaded", time.monotonic() + _START_SECONDS
    run.checks.append(lambda: _insist(loaded) if time.monotonic() > deadline else None)
    run.at_end.append(lambda: _insist(loaded))


def _insist(loaded: Path) -> None:
    """The executor leaves this file when it is imported."""
    if not loaded.exists():
        loaded.touch()
        say(
            "WARNING: Snakemake has not loaded gpuwrap's executor, so no rule's `gpu` is honoured",
            "That needs Snakemake 9, started by nothing that clears PYTHONPATH.",
        )
