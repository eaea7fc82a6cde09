"""Read a launch of Apptainer or Singularity, where a variable can stand in for any option."""

import csv
import re
from functools import partial

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.flags import Option
from gpuwrap.gpus.device import NVIDIA, NVIDIA_LIST
from gpuwrap.runtimes import env_files, gpu_flags
from gpuwrap.runtimes.apptainer.settings import PRODUCTS
from gpuwrap.runtimes.gpu_flags import GpuFlag
from gpuwrap.runtimes.runtime import Command
from gpuwrap.runtimes.spec import CAPABILITIES, LISTS, GpuSpec, combine, is_only_utility
from gpuwrap.runtimes.table import ENV_PREFIXES
from gpuwrap.settings.options import TABLE

SWITCHES = {"nv": NVIDIA, "nvccli": NVIDIA, "rocm": "AMD"}
"""The flags that turn a vendor's cards on."""


class Options:
    """A line's options, together with the variables that stand in for them."""

    def __init__(self, command: Command, options: list[Option]) -> None:
        self._command, self._options = command, options
        self.files = flags.values(options, "env-file") or self.from_environment("env-file")[:1]
        given = map(pairs, flags.values(options, "env"))
        self.variables = self._indirect_options()
        self.variables |= {name: text for each in given for name, text in each.items()}

    def is_on(self, *switches: str) -> bool:
        """Whether any of these is on."""
        chosen = (flags.values(self._options, s)[-1:] or self.from_environment(s) for s in switches)
        return any(values[0] in flags.TRUE for values in chosen if values)

    def values(self, *names: str) -> list[str]:
        """Every value of these options, from the line and from variables."""
        inherited = (value for name in names for value in self.from_environment(name))
        return [*flags.values(self._options, *names), *inherited]

    def from_environment(self, option: str) -> list[str]:
        """The values that variables give an option, strongest first."""
        names = [f"{product}_{option.upper().replace('-', '_')}" for product in PRODUCTS]
        return list(filter(None, (self._command.environment.get(n, "").strip() for n in names)))

    def spec(self) -> GpuSpec:
        devices = flags.values(self._options, "device")
        given = [gpu_flags.from_cdi(f"--device {quoted(d)}", d.split(",")) for d in devices]
        given += map(gpu_flags.from_gpus, flags.values(self._options, "gpus"))
        listed = gpu_flags.from_variable(NVIDIA_LIST, self.variables.get(NVIDIA_LIST, ""))
        on = [GpuFlag(self._spelling(s), vendor=SWITCHES[s]) for s in SWITCHES if self.is_on(s)]
        found = combine(list(filter(None, given)), [listed], on)
        # Only nvidia-container-cli knows capabilities, and it reads the caller's own variable.
        capabilities = self._command.environment.get(CAPABILITIES, "")
        is_monitor = self.is_on("nvccli") and is_only_utility(capabilities)
        return found._replace(
            lists=self._lists(), only_driver=is_monitor and found.vendor == NVIDIA
        )

    def _indirect_options(self) -> dict[str, str]:
        """gpuwrap's options that reach the container by a prefixed variable or an env file."""
        environment = self._command.environment
        prefixed = {
            entry.variable: environment[prefix + entry.variable]
            for prefix in reversed(ENV_PREFIXES)
            for entry in TABLE
            if entry.variable and prefix + entry.variable in environment
        }
        return prefixed | env_files.options(self.files, {})

    def _spelling(self, switch: str) -> str:
        """The option or the variable that has turned a switch on."""
        if flags.values(self._options, switch):
            return f"--{switch}"
        names = (f"{product}_{switch.upper()}" for product in PRODUCTS)
        return next(filter(self._command.environment.get, names))

    def _lists(self) -> dict[str, str]:
        """The lists of cards that reach the container. Later sources win."""
        environment = self._command.environment
        prefixes = [] if self.is_on("cleanenv", "containall", "compat", "oci") else [""]
        prefixes += reversed(ENV_PREFIXES)
        found = {n: environment[p + n] for p in prefixes for n in LISTS if p + n in environment}
        found = env_files.apply(found, self.files, LISTS, {}) | self.variables
        # A shell reads these values.
        expand = partial(re.sub, r"\$\{?(\w+)\}?", lambda name: environment.get(name[1], name[0]))
        return {name: expand(found[name]) for name in LISTS if name in found}


def pairs(value: str) -> dict[str, str]:
    """The variables in one --env: a single pair taken whole, or else a CSV record of pairs."""
    try:
        fields = [value.strip('"')] if value.count("=") <= 1 else next(csv.reader([value]))
    except csv.Error:  # A bare line break, where the runtime's reader stops too.
        fields = value.splitlines()[:1]
    return {name: text for name, _, text in (field.partition("=") for field in fields)}
