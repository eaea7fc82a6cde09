"""Read the value of --user."""

import pwd
import re
from contextlib import suppress

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal


def uid(text: str) -> int:
    name = text.strip()
    for spelling in name, name.lower():
        with suppress(KeyError):
            return pwd.getpwnam(spelling).pw_uid
    if found := re.fullmatch("(?:uid *)?([0-9]{1,10})", name.lower()):
        return int(found[1])
    raise Refusal(
        f"--user: this machine has no user {quoted(text)}",
        "Give a login name, or the number of an account that is gone.",
    )
