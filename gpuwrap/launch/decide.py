"""Decide whether a launch needs cards, and which. Every line and API request comes here."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from gpuwrap.acquire.want import Want, from_settings
from gpuwrap.console import quoted
from gpuwrap.errors import Cancelled
from gpuwrap.gpus import vendors
from gpuwrap.launch.context import Context
from gpuwrap.launch.task import Task
from gpuwrap.runtimes import monitors, wishes
from gpuwrap.runtimes.launch import Launch
from gpuwrap.runtimes.spec import GpuSpec
from gpuwrap.settings import sources
from gpuwrap.settings.request import DEFAULT, Request
from gpuwrap.settings.sources import PIPELINE_LIST, TASK_VARIABLE
from gpuwrap.settings.values import Settings

_MODEL = "GPUWRAP_MODEL"


class Pass(Enum):
    """The launch runs at once, and holds nothing."""

    UNCHANGED = auto()
    MASKED = auto()
    """It wants only the driver's tools, as a monitor does. Its programs get no card to compute."""


class Serve(NamedTuple):
    """The launch is rewritten for the cards that `want` gets. A request of size 0 gets none."""

    want: Want
    task: Task
    notes: tuple[str, ...] = ()
    """Lines for the user, where the launch gets more or less than its line suggests."""


def decide(launch: Launch[Any], context: Context) -> Pass | Serve:
    """With the prefix, every launch is served. In any other way, only one that asks for a GPU."""
    if launch.only_help:
        return Pass.UNCHANGED
    task, own = _task_and_options(launch, context.task)
    if launch.joins and not launch.inherits_variables:
        return _decide_exec(launch, context, task, own)
    is_asked = context.is_prefix or context.wants_cards or task.options or own
    if is_asked or _enters_leased_instance(launch, context):
        return _serve(launch, launch.spec, context, task, own)
    if launch.on_host:
        # An engine's task with no request is left to its GPU flags, and on the host it has none.
        return Pass.UNCHANGED if task.folder else _serve(launch, launch.spec, context, task, own)
    return _decide_by_flags(launch, context, task)


def without_cards(launch: Launch[Any], context: Context, why: str, *notes: str) -> Serve:
    """Drop the launch's GPU flags, so that nothing in it can undo an empty list and compute."""
    want = from_settings(context.sources.settings(), Request(why, size=0))
    return Serve(want._replace(name=launch.title), context.task, notes)


def _decide_by_flags(launch: Launch[Any], context: Context, task: Task) -> Pass | Serve:
    """Decide for a container about which neither gpuwrap's options nor an engine say anything."""
    implicit = None if launch.spec.has_gpu_flag else launch.implicit_request()
    if not (launch.spec.has_gpu_flag or implicit):
        return Pass.UNCHANGED
    spec = implicit.spec if implicit else launch.spec
    if spec.only_driver:
        return Pass.MASKED
    if wishes.hides_every_card(spec) and not monitors.is_known_image(launch.image):
        return without_cards(launch, context, "the container's empty list of GPUs")
    if not implicit:
        return _serve(launch, spec, context, task, {})
    served = _serve(launch, spec, context, task._replace(can_use_cpu=True), {})
    if served.want.request.is_monitor:
        return served
    note = (
        f"this launch counts as asking for a GPU, since {implicit.cause};"
        " for none, give it --env GPUWRAP_GPUS=0"
    )
    return served._replace(notes=(*served.notes, note))


def _decide_exec(
    launch: Launch[Any], context: Context, task: Task, own: Mapping[str, str]
) -> Pass | Serve:
    """Decide for `docker exec`. With no request, it may be only a look into a container."""
    caller_asks = context.sources.has_request and not context.borrows
    is_typed = context.wants_cards or (context.is_prefix and caller_asks)
    if is_typed or sources.has_request(own) or sources.has_request(task.options):
        return _serve(launch, launch.spec, context, task, own)
    if not (caller_asks or context.borrows or context.is_prefix):
        return Pass.UNCHANGED
    from gpuwrap.launch import enter  # It loads the ledger.

    # As for `run` behind a shim, what the caller has inherited applies only where there is a GPU.
    entered = enter.find_if_any(launch, context.sources.environment)
    if not entered or (entered.grant.lease and not caller_asks):
        return Pass.UNCHANGED
    # The container may have none of a job's cards. Then the command runs without any.
    return _serve(launch, launch.spec, context, task._replace(can_use_cpu=context.borrows), own)


def _enters_leased_instance(launch: Launch[Any], context: Context) -> bool:
    if not launch.joins:
        return False
    from gpuwrap.launch import enter

    return enter.lease_of(launch, context.sources.environment) is not None


def _serve(
    launch: Launch[Any], spec: GpuSpec, context: Context, task: Task, own: Mapping[str, str]
) -> Serve:
    settings = _settings(context, task, own)
    spec = _as_meant(spec, context, task)
    notes: tuple[str, ...]
    if _is_monitor_by_name(launch, context, task, own):
        want = from_settings(settings, Request("its image's name", size=0, is_monitor=True))
        notes = (
            f"{quoted(launch.image)} counts as a monitor, so it holds no GPU and cannot compute;"
            " for a GPU, give it GPUWRAP_GPUS=1",
        )
    elif context.borrows and "GPUWRAP_GRANTED" in settings.environment:
        from gpuwrap.launch import borrowing

        want, notes = borrowing.want(launch, spec, settings)
    else:
        want, notes = _own_want(launch, spec, settings, task), ()
    want = want._replace(
        criteria=want.criteria._replace(vendor=spec.vendor),
        name=launch.title,
        stop_names=(launch.name,),
    )
    return Serve(want, task, notes)


def _is_monitor_by_name(
    launch: Launch[Any], context: Context, task: Task, own: Mapping[str, str]
) -> bool:
    """Any request of gpuwrap's own overrides the name. A default and a GPU flag do not."""
    caller_asks = context.sources.has_request and not context.borrows
    has_request = caller_asks or task.request or any(map(sources.has_request, (own, task.options)))
    return not (has_request or launch.joins) and monitors.is_known_image(launch.image)


def _own_want(launch: Launch[Any], spec: GpuSpec, settings: Settings, task: Task) -> Want:
    callers = settings.environment, launch.environment
    settled = wishes.settle(spec, task.request or settings.request, settings.fallback, callers)
    return from_settings(settings, settled.request)._replace(
        is_wish=settled.is_wished,
        note=settled.note,
        for_all=spec.for_all if settled.request is DEFAULT else "",
    )


def _task_and_options(launch: Launch[Any], task: Task) -> tuple[Task, dict[str, str]]:
    """Split the container's GPUWRAP_* variables into what its engine says, and its own options."""
    own = {name: text for name, text in launch.variables.items() if name.startswith("GPUWRAP_")}
    if TASK_VARIABLE not in own:
        return task, own
    options = dict(task.options)
    if _MODEL in own:  # An engine has put its request there, which --ignore-type can overrule.
        options[_MODEL] = own.pop(_MODEL)
    name, can_use_cpu = own.pop(TASK_VARIABLE), not sources.has_request(own | options)
    return task._replace(name=name, options=options, can_use_cpu=can_use_cpu), own


def _settings(context: Context, task: Task, own: Mapping[str, str]) -> Settings:
    of_task = sources.from_variables({"GPUWRAP_TIME": task.time, **task.options}, "the task's ")
    settings = context.sources.settings(of_task, sources.from_container(own))
    if task.is_orphan:  # It may start at once, as it would without gpuwrap, but not later.
        return settings._replace(timeout=0, timeout_status=Cancelled.status)
    return settings


def _as_meant(spec: GpuSpec, context: Context, task: Task) -> GpuSpec:
    """Leave out what only looks like a choice of cards."""
    lists = {name: text for name, text in spec.lists.items() if text not in context.pool_copies}
    named = spec.request.named if spec.request else ()
    if task.counts_by_naming and named and named == tuple(map(str, range(len(named)))):
        return spec._replace(lists=lists, request=Request("the step's CUDARequirement", len(named)))
    if spec.request and _is_pipelines_list(named, context.sources.environment):
        return spec._replace(lists=lists, request=None, for_all="a flag that names the whole pool")
    return spec._replace(lists=lists)


def _is_pipelines_list(named: tuple[str, ...], environment: Mapping[str, str]) -> bool:
    """Whether a line repeats the list that `pipeline` set, as "${CUDA_VISIBLE_DEVICES:-all}"."""
    listed = ",".join(name.rpartition("=")[2] for name in named)  # Without any CDI kind.
    is_still_set = any(environment.get(vendor.mask) == listed for vendor in vendors.every())
    return is_still_set and environment.get(PIPELINE_LIST) == listed
