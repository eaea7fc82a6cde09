"""`start` and `restart`: find the containers that gpuwrap once gave cards, and those cards."""

import os
from collections.abc import Callable, Iterable
from copy import copy

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.flags import Grammar, Option
from gpuwrap.runtimes.client import Inspection
from gpuwrap.runtimes.container import CARDS_LABEL, LABEL, Container, Target, Targets
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.runtimes.oci.inspection import Images, Ownership, can_compute, name_of, ownership
from gpuwrap.runtimes.oci.tracker import OciTracker
from gpuwrap.runtimes.runtime import Command


def targets(
    started: Iterable[Inspection],
    *,
    images: Images,
    config_of: Callable[[Inspection], Config],
    find_tracker: Callable[[], OciTracker],
    is_restart: bool,
) -> Targets:
    """Sort the containers that a command would start. Only gpuwrap's own need a tracker."""
    owned, foreign = [], []
    for found in {each["Id"]: each for each in started}.values():
        if its := ownership(found, images):
            owned.append((found, its))
        elif not found["State"]["Running"] and can_compute(found, config_of):
            foreign.append(name_of(found))
    if not owned:
        return Targets(ours=[], foreign=foreign)
    tracker = find_tracker()
    ours = [_as_target(found, its, copy(tracker), is_restart) for found, its in owned]
    return Targets(ours=ours, foreign=foreign)


def _as_target(found: Inspection, its: Ownership, tracker: OciTracker, is_restart: bool) -> Target:
    if not its.cards:
        raise Refusal(
            f"{quoted(name_of(found))} has the label {LABEL}, but no valid {CARDS_LABEL}",
            "gpuwrap cannot tell which GPUs it would use. Remove it, and make it again.",
        )
    unseen = Container(runtime=tracker.runtime, place=tracker.place, mark=its.mark)
    status = tracker.status_of(found, unseen)
    container, policy = status.container, tracker.policy_to_restore(found, its.mark)
    if is_restart:
        tracker.outgoing = container.process
    if policy or tracker.outgoing:
        container = container._replace(restarts=True)
    return Target(
        container=container,
        phase=status.phase,
        cards=its.cards,
        tracker=tracker,
        project=tracker.project_of(found),
        policy=policy,
    )


def is_ending_signal(name: str) -> bool:
    """For the --signal of `kill`. Others tell a program something, such as to read its settings."""
    return name.upper().removeprefix("SIG") in (
        "",
        "INT",
        "2",
        "QUIT",
        "3",
        "KILL",
        "9",
        "TERM",
        "15",
    )


def read_id(path: str) -> str:
    """The id in a --cidfile or --pod-id-file."""
    if not os.path.isfile(path):  # A pipe can be read only once.
        raise Refusal(f"{quoted(path)} is not a regular file", "Give the id that it holds instead.")
    with open(path, errors="replace") as file:
        return file.readline(200).strip()


def split(command: Command, grammar: Grammar) -> tuple[list[Option], list[str]]:
    """The options and the names, which these subcommands take in any order."""
    options: list[Option] = []
    names: list[str] = []
    rest = command.rest
    while rest and rest[0] != "--":
        found, rest = command.scan(grammar, rest)
        options += found
        if rest and rest[0] != "--":
            names.append(rest[0])
            rest = rest[1:]
    return options, [*names, *rest[1:]]
