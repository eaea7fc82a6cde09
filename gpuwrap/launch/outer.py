"""The variables that `gpuwrap exec` has changed for its job, and how to undo that.

A detached job is a job of its own. It starts from what the enclosing job's caller had: the whole
pool, and neither the lease, the shims nor the socket of a job that may soon be over.
"""

import json
from collections.abc import Mapping

from gpuwrap.gpus import vendors
from gpuwrap.ledger.codec import Decoder
from gpuwrap.runtimes import limits
from gpuwrap.settings.values import PoolChoice

RECORD = "GPUWRAP_OUTER"
_POOL = "GPUWRAP_POOL"
_OF_GRANT = "GPUWRAP_LEASE", "GPUWRAP_GRANTED", "GPUWRAP_COUNT", "GPUWRAP_WAITS"

_Changes = dict[str, tuple[str | None, str | None]]
"""By variable: its value outside the job, and inside. None means that it is not set."""


def record(
    environment: dict[str, str], changed: Mapping[str, str | None], pool: PoolChoice | None
) -> dict[str, str]:
    """The variable that lets `restore` undo these changes. `pool` is the job's own --pool."""
    before, after = restore(environment), {**environment, **changed}
    if pool and not pool.from_config:
        before[_POOL] = pool.text
    names = (before.keys() | after.keys()) - {RECORD, *_OF_GRANT}
    changes = {name: (before.get(name), after.get(name)) for name in sorted(names)}
    differing = {name: pair for name, pair in changes.items() if pair[0] != pair[1]}
    return {RECORD: json.dumps(differing, separators=(",", ":"))}


def restore(environment: dict[str, str]) -> dict[str, str]:
    """The variables as they would be outside any `exec`. What the job itself has set stays."""
    changes = _read(environment)
    lists = {_POOL, *(name for vendor in vendors.every() for name in vendor.all_lists)}
    own = {name for name, (_, inside) in changes.items() if environment.get(name) != inside}
    if own & lists:  # The job has chosen among its cards, and that choice is the pool.
        own |= lists
    outside = {name: value for name, (value, _) in changes.items() if name not in own}
    dropped = dict.fromkeys([RECORD, *_OF_GRANT, *limits.inherited(environment)])
    restored = {**environment, **dropped, **outside}
    return {name: value for name, value in restored.items() if value is not None}


def _read(environment: dict[str, str]) -> _Changes:
    try:
        return Decoder().decode(_Changes, json.loads(environment.get(RECORD, "{}")))
    except (ValueError, RecursionError):
        return {}
