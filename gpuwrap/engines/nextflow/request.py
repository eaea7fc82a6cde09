"""What a task asks for, given its `info`: the lines that GpuwrapTasks.groovy writes for it."""

from gpuwrap.console import quoted
from gpuwrap.engines import cluster_options
from gpuwrap.engines.gpu_options import GPU_OPTION
from gpuwrap.errors import Refusal

NO_CARD = {"GPUWRAP_GPUS": "0"}
DEFAULT = {"GPUWRAP_GPUS": ""}
"""Cards are wanted. The command's flags and gpuwrap's options say how many: by default, one."""


def read_info(folder: str) -> dict[str, str]:
    """Empty for a task that the hook never saw."""
    try:
        with open(f"{folder}/.command.gpuwrap", encoding="utf-8", errors="replace") as file:
            pairs = [line.partition("=") for line in file]
    except FileNotFoundError:
        return {}
    return {key: value.strip() for key, _, value in pairs}


def settings(info: dict[str, str], *, on_host: bool) -> dict[str, str]:
    """The task's request as GPUWRAP_* variables. Empty if its command's own flags decide."""
    cards = _cards(info, on_host=on_host)
    if (memory := info.get("gpu_memory")) and cards.get("GPUWRAP_GPUS") != "0":
        return cards | {"GPUWRAP_MEMORY": memory}
    return cards


def _cards(info: dict[str, str], *, on_host: bool) -> dict[str, str]:
    """The variables for how many cards the task gets, and of which model."""
    if count := info.get("accelerator"):
        return _variables(count, cluster_options.model_of(info.get("type", "")))
    if of_cluster := _from_cluster_options(info):
        return of_cluster
    # Unlike runOptions, which a profile puts on every task, these were chosen for the process.
    if GPU_OPTION.search(info.get("container_options", "")):
        return DEFAULT if on_host else {}
    if use_gpu := info.get("use_gpu", "").lower():
        return NO_CARD if use_gpu in ("false", "no", "off", "0") else DEFAULT
    if info.get("gpu_memory"):
        return DEFAULT
    # Only a gpuwrap.config of format 1 writes `labels`.
    if info.get("gpu_label") == "true" or "process_gpu" in info.get("labels", "").split():
        if info.get("has_directive") != "true":
            return DEFAULT
        # Without its gpu profile, nf-core keeps the label but sets `accelerator` to null.
        return NO_CARD if on_host else {}
    if info.get("marked") == "true":  # Some other process of the run is marked as using a GPU.
        return NO_CARD
    # No process is marked, so this task gets a card if it would have seen one without gpuwrap.
    return DEFAULT if on_host else {}


def needs_gpu(info: dict[str, str], *, on_host: bool) -> bool:
    """Whether the task must not run without a card. A label says only that it can use one."""
    options = "" if on_host and not info.get("runtime") else info.get("container_options", "")
    if any(map(info.get, ("accelerator", "gpu_memory", "use_gpu"))) or GPU_OPTION.search(options):
        return True
    return bool(_from_cluster_options(info))


def refusal(info: dict[str, str]) -> Refusal | None:
    """Why the task cannot run, if no one can tell how many GPUs it asks for."""
    if info.get("accelerator") or info.get("on_grid") == "true":
        return None
    try:
        cluster_options.from_options(info.get("cluster_options", ""))
    except cluster_options.Unreadable as error:
        return Refusal(
            f"cannot tell how many GPUs {quoted(str(error))} in clusterOptions asks for",
            "Give the count in a config, or 0 for none:"
            f" process {{ withName: '{info['process']}' {{ accelerator = 1 }} }}",
        )
    return None


def _from_cluster_options(info: dict[str, str]) -> dict[str, str]:
    """Empty if the task's clusterOptions ask for no GPU."""
    on_grid = info.get("on_grid") == "true"
    try:
        asked = cluster_options.from_options(info.get("cluster_options", ""))
    except cluster_options.Unreadable:
        # A scheduler has understood them. Without one, `refusal` stops the task.
        return {} if on_grid else DEFAULT
    if not asked.wants_gpu:
        return {}
    if not on_grid:
        return _variables(asked.amount, asked.model)
    # The scheduler has matched the model, by the site's own names. Its count may span nodes.
    return _variables(f"1-{asked.amount}" if asked.amount.isdigit() else asked.amount, "")


def _variables(count: str, model: str) -> dict[str, str]:
    return {"GPUWRAP_GPUS": count} | ({"GPUWRAP_MODEL": model} if model else {})
