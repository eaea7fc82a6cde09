"""The settings of one call. `cli.settings` gathers them from options, variables and files."""

import math
from typing import NamedTuple

from gpuwrap.console import NORMAL
from gpuwrap.errors import OutOfTime
from gpuwrap.gpus.pool import PoolChoice
from gpuwrap.settings.config import Policy
from gpuwrap.settings.request import DEFAULT, NORMAL_PRIORITY, Capability, Request
from gpuwrap.settings.units import MIB, Version

DEFAULT_TOLERANCE = 128 * MIB


class Settings(NamedTuple):
    environment: dict[str, str]
    """Where the pool and the state folder come from. Behind a shim, the runtime gets another."""
    policy: Policy
    request: Request | None = None
    fallback: Request = DEFAULT
    """The request of a config file or a shim. The command's own GPU flags override it."""
    memory: int = 0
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
    ignore_type: bool = False
    cdi: bool = False
    patterns: tuple[str, ...] = ()
    dry_run: bool = False
    verbosity: int = NORMAL
    # No option sets these. They come from the job: see `Criteria` and `Need`.
    vendor: str = ""
    replaces: tuple[str, ...] = ()
    borrows: bool = False
    reach: tuple[str, tuple[str, ...]] | None = None
    """The name of the container that the job enters, and the cards that it has."""
