"""Read the --at and --for of `reserve` and `drain`."""

from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.settings import moments, units


def start(call: Call) -> int | None:
    return moments.parse_start(call.options["at"], "--at") if "at" in call.options else None


def seconds(call: Call) -> float | None:
    if "for" not in call.options:
        return None
    if not 1 <= (length := units.parse_duration(call.options["for"], "--for")) <= units.YEAR:
        raise Refusal("--for must be between a second and a year", "Give one such as 2h or 1d.")
    return length
