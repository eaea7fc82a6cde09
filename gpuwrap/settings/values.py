"""The settings of one call. `sources` works them out from options, variables and files."""

import math
from typing import Literal, NamedTuple

from gpuwrap.console import NORMAL
from gpuwrap.errors import OutOfTime
from gpuwrap.settings.config import Policy
from gpuwrap.settings.request import DEFAULT, NORMAL_PRIORITY, Capability, Criteria, Request
from gpuwrap.settings.units import MIB, Version

DEFAULT_TOLERANCE = 128 * MIB


class PoolChoice(NamedTuple):
    """A pool that is given to gpuwrap itself, with the option or variable that gave it."""

    text: str
    origin: str
    source: str = ""
    """If it is a copy of another pool, as in a shim: where that pool came from, for messages."""
    remedy: str = ""
    """How to widen that pool."""
    from_config: bool = False
    """Whether it only replaces the default, and so must not widen what the parent allows."""


class Settings(NamedTuple):
    environment: dict[str, str]
    """Where the pool and the state folder come from. Behind a shim, the runtime gets another."""
    policy: Policy
    request: Request | None = None
    fallback: Request = DEFAULT
    """The request of a config file or a shim. The command's own GPU flags override it."""
    memory: int | Literal["auto"] = 0
    models: tuple[str, ...] = ()
    capability: Capability | None = None
    cuda: Version | None = None
    optional: bool = False
    pool: PoolChoice | None = None
    tolerance: int | None = DEFAULT_TOLERANCE
    timeout: float = math.inf
    timeout_status: int = OutOfTime.status
    time: float = 0
    """The seconds that the job expects to run, or 0 if it does not say."""
    priority: int = NORMAL_PRIORITY
    name: str = ""
    limit: int = 0
    after: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    ignore_type: bool = False
    cdi: bool = False
    mask: bool = False
    patterns: tuple[str, ...] = ()
    dry_run: bool = False
    verbosity: int = NORMAL

    @property
    def criteria(self) -> Criteria:
        memory = 0 if self.memory == "auto" else self.memory
        return Criteria(
            models=self.models, capability=self.capability, cuda=self.cuda, memory=memory
        )

    @property
    def has_conditions(self) -> bool:
        return bool(self.limit or self.after or self.after_any)
