"""Give Snakemake a local executor that knows about GPUs."""

import os
import shutil
from pathlib import Path

from gpuwrap.engines.run import Run


def prepare(run: Run) -> None:
    # A plugin of this name stands in for the built-in executor wherever that would be used, also
    # inside a cluster's jobs. Naming another with --executor would overrule the user's profile.
    plugin = Path(run.folder, "python", "snakemake_executor_plugin_local")
    plugin.mkdir(parents=True)
    shutil.copyfile(Path(__file__).with_name("snakemake_executor.py"), plugin / "__init__.py")
    folders = str(plugin.parent), run.environment.get("PYTHONPATH")
    run.environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # For rules with no container, which would otherwise see the whole pool.
    run.environment["CUDA_VISIBLE_DEVICES"] = ""
