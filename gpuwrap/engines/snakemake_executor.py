"""Snakemake's local executor, with each job's `gpu` resource handed to gpuwrap's shims.

This is an executor plugin. It runs in Snakemake's interpreter, which has no gpuwrap.
"""

# mypy: disable-error-code="import-not-found, misc"

import inspect
import re
import shlex
from pathlib import Path
from typing import Any

from snakemake.executors import local

HOST_SHIM = "gpuwrap-exec"

common_settings = local.common_settings
Path(__file__).with_name("loaded").touch()


class Executor(local.Executor):
    def job_args_and_prepare(self, job: Any) -> tuple[Any, ...]:
        call = inspect.signature(local.run_wrapper).bind(*super().job_args_and_prepare(job))
        # Jobs are threads with one environment, so the request goes on the command line.
        # The inner quotes keep Singularity before 3.10 from splitting a list at its commas.
        pairs = [f'"{pair}"' if "," in pair else pair for pair in self._request(job)]
        options = shlex.join(word for pair in pairs for word in ("--env", pair))
        call.arguments["singularity_args"] = f"{call.arguments['singularity_args']} {options}"
        return call.args

    def run_single_job(self, job: Any) -> Any:
        if self._needs_host_shim(job):
            if job.pipe_group is None:
                return self.pool.submit(self.cached_or_run, job, self.spawn_job, job)
            self.logger.warning(
                f"gpuwrap: rule {job.name} gets no GPU, because it has a pipe or a service"
                " and no container. Give it a container."
            )
        return super().run_single_job(job)

    def format_job_exec(self, job: Any) -> str:
        command: str = super().format_job_exec(job)
        if not self._needs_host_shim(job):
            return command
        return shlex.join(["env", *self._request(job), HOST_SHIM, "sh", "-c", command])

    def _needs_host_shim(self, job: Any) -> bool:
        """Any other Snakemake process is inside that shim already, or in a scheduler's job."""
        methods = {method.name for method in self.workflow.deployment_settings.deployment_method}
        is_contained = "APPTAINER" in methods and job.container_img_url and not job.is_run
        return self.workflow.is_main_process and _count(job) != "0" and not is_contained

    def _request(self, job: Any) -> list[str]:
        resources = job.resources
        name = ":".join([job.name, *map(str, job.wildcards or ())])
        request = {"TASK": name, "GPUS": _count(job)}
        if not self.workflow.remote_exec:  # A scheduler has matched it, by the site's own names.
            request["MODEL"] = resources.get("gpu_model") or resources.get("gpu_manufacturer")
        elif request["GPUS"] == "0" and re.search("gpu|-G", _slurm_options(resources)):
            request |= {"GPUS": "all", "OPTIONAL": "1"}
        return [f"GPUWRAP_{key}={_plain(value)}" for key, value in request.items() if value]


def _count(job: Any) -> str:
    """A model alone asks for one card, as it does of Snakemake's Slurm executor."""
    resources = job.resources
    implied = resources.get("nvidia_gpu", 1 if resources.get("gpu_model") else 0)
    return str(resources.get("gpu", implied) or 0)


def _slurm_options(resources: Any) -> str:
    return f"{resources.get('gres')} {resources.get('slurm_extra')}"


def _plain(value: object) -> str:
    """Apptainer has a shell evaluate what --env gives it."""
    return re.sub(r"[^\w .,:/+-]", "_", str(value))
