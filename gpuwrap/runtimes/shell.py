"""Write a rewritten command as a line for a shell, as a dry run prints it."""

import os
import shlex

from gpuwrap.runtimes.launch import Invocation


def shell_line(invocation: Invocation) -> str:
    """A variable that copies one of the caller's is written as "$NAME": it may be a secret."""
    removals, assignments = [], []
    for name, value in invocation.variables.items():
        if value is None:
            removals.append(f"-u {name}")
        elif name in invocation.copies:
            assignments.append(f'{name}="${invocation.copies[name]}"')
        else:
            assignments.append(f"{name}={_quote(value)}")
    start = ["env", *removals] if removals else []
    return " ".join([*start, *assignments, *map(_quote, invocation.words)])


def _quote(word: str) -> str:
    """Quote a word for a shell, and escape any character that a terminal would act on."""
    if word.replace("\n", "").replace("\t", "").isprintable():
        return shlex.quote(word)
    plain = {byte for byte in range(32, 127) if byte not in b"\\'"}
    return "$'" + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in os.fsencode(word)) + "'"
