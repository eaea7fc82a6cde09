"""The recipes of docs/guide.md. Tests take their commands from the page, so neither drifts."""

import re

from rig import CHECKOUT

PAGE = CHECKOUT / "docs/guide.md"


def steps(title):
    """The shell blocks under a heading of the guide, in order."""
    (section,) = re.findall(rf"(?ms)^## {re.escape(title)}\n(.*?)(?=^## |\Z)", PAGE.read_text())
    return re.findall(r"(?ms)^```sh\n(.*?)^```", section)


def filled(step, **placeholders):
    """The step with a value for each of the page's placeholders, such as IMAGE or ID."""
    for name, value in placeholders.items():
        step, count = re.subn(rf"\b{name}\b", value, step)
        assert count, f"no {name} in {step}"
    return step


def in_bash(step):
    """The words that run a step, and stop at its first failure."""
    return ["bash", "-e", "-c", step]
