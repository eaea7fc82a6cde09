"""Read what a `run` or `create` of Docker or Podman asks for."""

import os

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.flags import Option
from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import NVIDIA, NVIDIA_LIST
from gpuwrap.runtimes import Command, env_files, gpu_flags
from gpuwrap.runtimes import spec as asked
from gpuwrap.runtimes.gpu_flags import TOOLKIT_LISTS, GpuFlag
from gpuwrap.runtimes.spec import CAPABILITIES, LISTS, GpuSpec


def read(command: Command, options: list[Option]) -> GpuSpec:
    is_podman = command.runtime.name == "podman"  # It takes `--gpus 0,1`, and `-e 'CUDA_*'`.
    given = _gpu_flags(options, is_podman)
    # `-e NAME` without a value copies the caller's pool, and so demands no card.
    toolkits = {name: value for name, _, value in env_pairs(options) if name in TOOLKIT_LISTS}
    lists = [gpu_flags.from_variable(name, text) for name, text in toolkits.items()]

    runtime = flags.last(options, "runtime")
    switches = [
        GpuFlag(f"--runtime {runtime}", vendor=vendor.name)
        for vendor in vendors.every()
        if vendor.is_runtime(runtime)
    ]
    if (by_node := _cards_by_node(list(nodes(options).values()))) and not by_node.names:
        switches.append(by_node)
    found = asked.combine(given, lists, switches)

    own = _gpu_variables(command, options, is_podman)
    has_list = any(gpu_flags.from_variable(name, own.get(name, "")) for name in toolkits)
    named_vendors = {found.vendor, *(each.vendor for each in (*switches, by_node) if each)}
    return found._replace(
        has_gpu_flag=found.has_gpu_flag or has_list or bool(by_node),
        vendor=found.vendor or (by_node.vendor if by_node else ""),
        nodes=by_node if by_node and by_node.names else None,
        lists={name: text for name, text in own.items() if name in LISTS},
        only_driver=named_vendors <= {"", NVIDIA}
        and _wants_only_driver(given, own, has_nodes=bool(by_node)),
    )


def _gpu_flags(options: list[Option], is_podman: bool) -> list[GpuFlag]:
    given: list[GpuFlag] = []
    for option in options:
        if option.name == "gpus":
            given.append(gpu_flags.from_gpus(option.value, bare_list_names_cards=is_podman))
        elif option.name == "device":
            flag = gpu_flags.from_cdi(f"--device {quoted(option.value)}", [option.value])
            given += [flag] if flag else []
    return given


def _cards_by_node(paths: list[str]) -> GpuFlag | None:
    # A control node, such as /dev/kfd, shows which vendor the other nodes are meant for.
    for vendor in sorted(vendors.every(), key=lambda each: not each.control_nodes):
        if names := sorted(set(vendor.cards_among(paths)), key=lambda name: (len(name), name)):
            words = gpu_flags.joined([f"--device {name}" for name in names])
            is_all = names == [vendor.node_folder]
            return GpuFlag(words, names=() if is_all else tuple(names), vendor=vendor.name)
    return None


def _gpu_variables(command: Command, options: list[Option], is_podman: bool) -> dict[str, str]:
    """The variables about GPUs that the command gives the container. Later sources win."""
    names, environment = (*LISTS, CAPABILITIES), command.environment
    callers = {name: environment[name] for name in names if name in environment}
    found = dict(callers) if flags.switched_on(options, "env-host") else {}
    merged = (each.partition("=") for each in flags.values(options, "env-merge"))
    found |= {name: value for name, _, value in merged}
    found = env_files.apply(found, flags.values(options, "env-file"), names, environment)
    if is_podman:
        starts = tuple(each[:-1] for each in flags.values(options, "env") if each.endswith("*"))
        found |= {name: value for name, value in callers.items() if name.startswith(starts)}
    return found | variables(command, options)


def _wants_only_driver(given: list[GpuFlag], own: dict[str, str], *, has_nodes: bool) -> bool:
    """Whether NVIDIA's toolkit is asked for no card, or for no capability but `utility`."""
    # Beside a GPU flag the toolkit's variable says nothing: Docker replaces it, and CDI ignores it.
    lists = [",".join(flag.names) or "all" for flag in given] or [own.get(NVIDIA_LIST, "all")]
    if not has_nodes and all(gpu_flags.is_no_card(each) for each in lists):
        return True
    fields = [dict(field.split("=", 1) for field in flag.settings) for flag in given] or [{}]
    by_variable = own.get(CAPABILITIES, "")
    return all(asked.is_only_utility(f"{f.get('capabilities', '')},{by_variable}") for f in fields)


def variables(command: Command, options: list[Option]) -> dict[str, str]:
    """The variables that --env sets. A name alone takes the caller's value."""
    return {
        name: value if equals else command.environment[name]
        for name, equals, value in env_pairs(options)
        if equals or name in command.environment
    }


def env_pairs(options: list[Option]) -> list[tuple[str, str, str]]:
    return [each.partition("=") for each in flags.values(options, "env")]


def nodes(options: list[Option]) -> dict[Option, str]:
    """The host's path in each --device."""
    return {
        option: os.path.normpath(option.value.partition(":")[0]).replace("//", "/")
        for option in options
        if option.name == "device"
    }
