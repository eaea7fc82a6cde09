"""The cards that a job is granted, and the variables that tell the job about them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuwrap.gpus import vendors
from gpuwrap.gpus.device import NVIDIA, Device, Node
from gpuwrap.gpus.vendor import GrantView, View
from gpuwrap.settings.request import MONITOR, WHOLE, Share, show_share


class GrantedCards(NamedTuple):
    cards: tuple[Device, ...]
    share: Share = WHOLE
    """The smallest part that the job has of any of its cards."""
    vendors: tuple[str, ...] = (NVIDIA,)
    """The vendors whose cards the node may have."""
    lease: str = ""
    """Empty where nothing is held: in a dry run, or with no cards."""
    shares: tuple[Share, ...] = ()
    """The part of each card, where those may differ."""
    others: tuple[Device, ...] = ()
    """The vendor's other working cards that the caller can see, in its pool or not."""
    driver: str = ""
    """The version of the driver."""
    is_masked: bool = False
    """Whether a container gets the `others` too, with only a variable to mask them."""
    is_monitor: bool = False
    """Whether the job is only to see the cards. It holds none, so they are all masked."""

    @property
    def vendor(self) -> str:
        return self.cards[0].vendor if self.cards else ""

    @property
    def uuids(self) -> str:
        return ",".join(card.uuid for card in self.cards)

    @property
    def nodes(self) -> list[str]:
        """The device nodes that a container needs for these cards."""
        own = (card.node for card in self.cards if card.node)
        return list(dict.fromkeys([*vendors.get(self.vendor).control_nodes, *own]))

    def variables(self) -> dict[str, str]:
        """gpuwrap's own variables, which every job gets."""
        if self.is_monitor:
            return monitor_variables()
        told = {"GPUWRAP_GRANTED": self.uuids, "GPUWRAP_COUNT": str(len(self.cards))}
        if self.share < WHOLE:
            told["GPUWRAP_SHARE"] = show_share(self.share)
        if self.lease:
            told["GPUWRAP_LEASE"] = self.lease
        return told

    def on(self, node: Node) -> "GrantedCards":
        """The same grant, with what a launch must know about the rest of its node."""
        own = {card.uuid for card in self.cards}
        working = (card for card in node.of(self.vendor).devices if not card.fault)
        others = tuple(card for card in working if card.uuid not in own)
        return self._replace(vendors=node.vendors, others=others, driver=node.driver)

    def with_mask(self) -> "GrantedCards":
        """The same grant with `is_masked`, if there are cards of NVIDIA's that would be hidden."""
        would_hide = self.vendor == NVIDIA and bool(self.others) and not cannot_hide(self.cards)
        return self._replace(is_masked=would_hide)

    def reachable(self) -> "GrantedCards":
        """The cards to attach to a container: the granted ones, and any that are only masked."""
        return self._replace(cards=self.cards + self.others, others=()) if self.is_masked else self

    def renumbered(self) -> "GrantedCards":
        """The same cards, numbered from 0, for a job that can see no others."""
        cards = (card._replace(ordinal=index) for index, card in enumerate(self.cards))
        return self._replace(cards=tuple(cards))

    def attached(self, unremovable: Collection[str] | None = None) -> dict[str, str]:
        """The variables that select these cards in a container that was given no others.

        `unremovable` are the vendor's lists that the job will have in any case. None means all.
        """
        if cannot_hide(self.cards):
            return self.masking(same_view=True)
        return self._select([str(i) for i in range(len(self.cards))], View.ONLY_GRANT, unremovable)

    def masking(
        self, *, same_view: bool, unremovable: Collection[str] | None = None
    ) -> dict[str, str]:
        """The variables that select these cards for a job that can see other cards too.

        Many programs call int() on the entries, so indices are better than UUIDs. They are certain
        only if the job has the `same_view` of the node as this process.
        """
        if same_view and all(card.ordinal is not None for card in self.cards):
            indices = [str(card.ordinal) for card in self.cards]
            return self._select(indices, View.SAME_AS_CALLER, unremovable)
        uuids = [card.selector or card.uuid for card in self.cards]
        return self._select(uuids, View.UNKNOWN, unremovable)

    def conflicting(self, selection: Collection[str]) -> list[str]:
        """The vendor's other lists. The job must not have them, since they would apply too."""
        return [name for name in vendors.get(self.vendor).all_lists if name not in selection]

    def _select(
        self, names: list[str], view: View, unremovable: Collection[str] | None
    ) -> dict[str, str]:
        own = vendors.get(self.vendor)
        seen = GrantView(names=names, view=view, uuids=self.uuids, vendors=self.vendors)
        variables = own.select(seen, own.all_lists if unremovable is None else unremovable)
        for other in vendors.every():
            if other is not own:
                variables |= other.exclude(seen)
        return variables


def monitor_variables() -> dict[str, str]:
    """What every monitor gets: masks, and the request by which `start` and `exec` know it later."""
    return vendors.masks() | {"GPUWRAP_GPUS": MONITOR}


def cannot_hide(cards: Sequence[Device]) -> bool:
    """Whether a container that is given these cards gets all, as under WSL2 and on a Jetson."""
    return bool(cards) and not vendors.get(cards[0].vendor).can_hide(cards)
