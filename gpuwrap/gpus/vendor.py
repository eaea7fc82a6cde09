"""What gpuwrap needs from a GPU vendor.

The defaults suit cards that are plain device nodes, selected by one environment variable. Such a
vendor sets `name`, `mask` and `node_pattern`, and writes `may_be_present` and `discover`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from gpuwrap.finding import Finding
from gpuwrap.gpus.device import Device, Node
from gpuwrap.gpus.visibility import Listed, from_variable

if TYPE_CHECKING:
    from gpuwrap.gpus.meter import Meter

Progress = Callable[[], object]
"""Called whenever a driver has answered about a card, to show that it has not hung."""


class View(Enum):
    """Which cards a job can see, which decides what its own are called."""

    ONLY_GRANT = auto()
    """The other cards are hidden, so the job's are numbered from 0."""
    SAME_AS_CALLER = auto()
    """The other cards are only masked, and gpuwrap's indices are right for the job too."""
    UNKNOWN = auto()
    """The other cards are only masked, and only a UUID is certain."""


class GrantView(NamedTuple):
    """A grant as its job will see it."""

    names: list[str]
    """What the job calls its cards."""
    view: View
    uuids: str
    vendors: tuple[str, ...]
    """The vendors whose cards the node may have."""


class Vendor(ABC):
    name: str
    mask: str
    """The variable that limits every program to a list of cards."""
    no_cards = ""
    """The value of `mask` that hides them all."""
    node_pattern: str
    """A regular expression for a card's device node, or its folder, relative to /dev."""
    node_folder = "/dev"
    major = 0
    """The major number of those nodes, if it is fixed."""
    control_nodes: tuple[str, ...] = ()
    """The device nodes that a container needs beside those of its cards."""
    attaches_by_nodes = True
    """Whether device nodes are all that a container needs. If not, it needs NVIDIA's toolkit."""
    toolkit_list = ""
    """The variable from which the vendor's container runtime takes the cards to attach."""
    cdi_kind = ""
    uuid_pattern = ""
    """A regular expression for the UUIDs that `discover` gives, if they start with GPU-."""
    unread_lists: tuple[str, ...] = ()
    """Lists of cards that gpuwrap sets or removes for a job, but never reads."""

    @property
    def lists(self) -> tuple[str, ...]:
        """The variables with which users choose cards."""
        return (self.mask,)

    @property
    def all_lists(self) -> tuple[str, ...]:
        return *self.lists, *self.unread_lists

    @property
    def mount_pattern(self) -> str:
        """A regular expression for any path whose mount brings a card's node with it."""
        return f"/+dev(/+{self.node_pattern}|/*)"

    # Finding the cards. `discover` and `recheck` run only in the child process of `gpus.probe`.

    @abstractmethod
    def may_be_present(self) -> bool:
        """Whether the machine may have such cards. This must be quick, and call no driver."""

    @abstractmethod
    def discover(self, progress: Progress, *, topology: bool, activity: bool) -> Node:
        """Read every card. Returns `NO_DRIVER` if the vendor's driver is absent."""

    def recheck(self, progress: Progress, known: Node, cards: Collection[Device]) -> Node | None:
        """Read at least `cards` again. A slow driver may return None for "`known` is outdated"."""
        return self.discover(progress, topology=True, activity=False)

    def load(self) -> None:  # noqa: B027 (most vendors have nothing to load)
        """Import whatever `discover` would import, without opening the driver."""

    def device_files(self) -> dict[str, bool]:
        """If `recheck` trusts earlier readings: each card's node, and whether it can be opened."""
        return {}

    def diagnose(self, node: Node, environment: dict[str, str]) -> Iterable[tuple[str, Finding]]:
        """What `gpuwrap doctor` should say about these cards, each with the name of its check."""
        return ()

    def meter(self, card: Device) -> "Meter":
        """Open a card for its sampler. With this default, what its jobs use is unknown."""
        from gpuwrap.gpus.meter import Meter

        return Meter()

    # Reading which cards a caller or a command line has chosen.

    def is_restricted(self, environment: dict[str, str]) -> bool:
        return any(name in environment for name in self.lists)

    def allowed(self, node: Node, environment: dict[str, str]) -> Listed | None:
        """The cards that the caller's variables allow. None if no variable is set."""
        text = environment.get(self.mask)
        return None if text is None else from_variable(node, self.mask, text)

    def obeyed_lists(self, lists: Mapping[str, tuple[str, ...]]) -> list[str]:
        """Which of a container's lists its programs obey, in the order in which they apply."""
        return [self.mask]

    def is_runtime(self, name: str) -> bool:
        """Whether `--runtime NAME` selects the vendor's container runtime."""
        return name == self.name.lower()

    def owns_node(self, path: str) -> bool:
        return path in self.control_nodes or bool(re.fullmatch(f"/dev/{self.node_pattern}", path))

    def cards_among(self, paths: list[str]) -> list[str]:
        """The cards that a container's device nodes ask for. `[node_folder]` means all cards."""
        own = filter(self.owns_node, paths if self.may_be_present() else ())  # /dev/dri is shared.
        return [path for path in own if path not in self.control_nodes]

    # Selecting a job's cards.

    def select(self, grant: GrantView, unremovable: Collection[str]) -> dict[str, str]:
        """The variables for a job on this vendor's cards.

        `unremovable` are those of `all_lists` that the job will have in any case.
        """
        return {self.mask: ",".join(grant.names)}

    def exclude(self, grant: GrantView) -> dict[str, str]:
        """The variables that keep another vendor's job off this vendor's cards."""
        return {self.mask: self.no_cards} if self.name in grant.vendors else {}

    def preferred_lists(self, variables: Mapping[str, str]) -> set[str]:
        """The lists that a job should keep, because its caller's `variables` select with them."""
        return set()

    def can_hide(self, cards: Collection[Device]) -> bool:
        """Whether a container can be given these cards without all the others."""
        return True

    def sees_every_card(self) -> bool:
        """Whether this process is certain to number the cards as a privileged container does."""
        return False
