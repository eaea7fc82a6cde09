"""`start` and `restart`: find the containers that gpuwrap once gave cards, and those cards."""

import os
from abc import ABC, abstractmethod
from copy import copy
from functools import cache

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.flags import Grammar, Option
from gpuwrap.runtimes import Command
from gpuwrap.runtimes.client import Inspection, labels
from gpuwrap.runtimes.container import CARDS_LABEL, LABEL, Container, Target, labelled_cards
from gpuwrap.runtimes.oci.tracker import OciTracker, name_of


class StartCommand(ABC):
    grammars: dict[str, Grammar]
    """For each subcommand."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.options, self.names = split(command, self.grammars[command.subcommand])
        self.client = command.client(self.options)
        self._image_labels = cache(self.client.image_labels)

    def targets(self) -> list[Target]:
        """A container that does not exist is left out. The command itself will report that."""
        if flags.switched_on(self.options, "help") or not (ours := self.labelled()):
            return []
        tracker, runtime = self.tracker(), self.command.runtime.name
        return [as_target(each, copy(tracker), runtime, self.command.subcommand) for each in ours]

    def labelled(self) -> list[Inspection]:
        """Those of the `started` containers that gpuwrap gave cards."""
        # A label that came with the image, through `commit`, says nothing about this container.
        return [
            found
            for found in self.started()
            if (mark := labels(found).get(LABEL))
            and self._image_labels(found["Image"]).get(LABEL) != mark
        ]

    def started(self) -> list[Inspection]:
        """Every container that the command would start, once each."""
        found = self.client.inspect("container", *self.names)
        return list({each["Id"]: each for each in found}.values())

    @abstractmethod
    def tracker(self) -> OciTracker:
        """Refuses a runtime that is remote or cannot be reached."""


def as_target(found: Inspection, tracker: OciTracker, runtime: str, subcommand: str) -> Target:
    """For a container that has gpuwrap's label. The tracker must not be shared with another."""
    if not (cards := labelled_cards(labels(found).get(CARDS_LABEL, ""))):
        raise Refusal(
            f"{quoted(name_of(found))} has the label {LABEL}, but no valid {CARDS_LABEL}",
            "gpuwrap cannot tell which GPUs it would use. Remove it, and make it again.",
        )
    status = tracker.status_of(found, Container(runtime, tracker.place, mark=labels(found)[LABEL]))
    container = status.container
    if subcommand.endswith("restart") and container.process:
        tracker.outgoing, container = container.process, container._replace(restarts=True)
    return Target(container, status.phase, cards, tracker)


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
