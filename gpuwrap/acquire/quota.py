"""A waiter follows the administrator's `max_gpus_per_user`, which may change while it waits."""

from gpuwrap.errors import Refusal
from gpuwrap.placement.need import Need
from gpuwrap.settings import config
from gpuwrap.settings.request import WHOLE


def current(need: Need, last: int | None) -> int | None:
    """Today's limit. The `last` one stays if the file is invalid, or the need could never fit."""
    try:
        quota = config.policy(config.read(config.SYSTEM)).max_gpus_per_user
    except Refusal:
        return last
    return last if quota and need.smallest > quota * WHOLE else quota
