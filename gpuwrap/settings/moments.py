"""The time at which a plan begins, as people write it and as messages show it."""

import re
import time
from datetime import date, datetime, timedelta

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.settings.units import YEAR

_HINT = "Give a local time such as '2027-03-02 14:00', or 14:00 for the next such."


def parse_start(text: str, origin: str) -> int:
    """Nanoseconds since the epoch, of a time within the coming year."""
    word = re.sub(r"(?<![0-9:])(?=[0-9]:)", "0", " ".join(text.upper().split()))
    is_time_of_day = re.fullmatch("[0-9]{2}(:[0-9]{2}){1,2}", word)
    try:
        start = datetime.fromisoformat(f"{date.today()} {word}" if is_time_of_day else word)
        if is_time_of_day and start.timestamp() < time.time():
            start += timedelta(days=1)
        seconds = start.timestamp()
    except (ValueError, OverflowError):
        raise Refusal(f"{origin}: {quoted(text)} is not a date and time", _HINT) from None
    if seconds < time.time():
        raise Refusal(f"{origin}: {quoted(text)} has passed", f"To begin now, leave {origin} out.")
    if seconds > time.time() + YEAR:
        raise Refusal(f"{origin}: {quoted(text)} is more than a year away", _HINT)
    return int(seconds * 10**9)


def show_moment(nanoseconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(nanoseconds / 10**9))
