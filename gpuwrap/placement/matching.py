"""Which cards of a pool could ever serve a request, and why not the others."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuwrap.errors import Refusal
from gpuwrap.gpus import visibility
from gpuwrap.gpus.device import FAR, NVIDIA, Device, Node
from gpuwrap.gpus.pool import Pool
from gpuwrap.gpus.table import VENDORS
from gpuwrap.phrases import gpus
from gpuwrap.placement.need import MOST_CARDS, Candidate, LeaseSummary, Need
from gpuwrap.placement.packing import pack
from gpuwrap.settings.request import WHOLE, Criteria, Part, Request, Share, show_share, words_of
from gpuwrap.settings.units import GIB, show_size, show_version

_DISPLAY_CARD = 8 * GIB
"""The most memory that a card which only drives a display is taken to have."""


class Impossible(Refusal):
    """No amount of waiting could meet the request."""

    wrong_model = False
    """Whether a card was ruled out for its model."""

    def as_error(self) -> Refusal:
        """The same message, as an error that --optional does not excuse."""
        return Refusal(self.fault, self.remedy, self.details)


class EmptyPool(Impossible):
    """The pool has no card at all."""


class NeverTogether(Impossible):
    """Each of several requests could be met, but not all at once."""

    def __init__(self, cards: int) -> None:
        super().__init__(f"these containers can never fit all at once on {gpus(cards)}")
        self.cards = cards


class Match(NamedTuple):
    request: Request
    criteria: Criteria
    pool: Pool
    node: Node
    parent: LeaseSummary | None = None
    """The lease that encloses the caller."""

    def need(self) -> Need:
        devices = self._named() if self.request.named else self._eligible()
        if len(devices) > MOST_CARDS:
            raise Refusal(
                f"the request could use more than {MOST_CARDS} GPUs", "Narrow the pool with --pool."
            )
        least = len(devices) if self.request.named else self.request.size or len(devices)
        most = min(max(least, self.request.most), len(devices))
        # The job gets its cards in this order: first those that it names, as it names them.
        named = dict.fromkeys(device.uuid for devices in self.preferred for device in devices)
        if named and all(map(str.isdecimal, self.request.preferred)):
            # CUDA counts the fastest card first, so a bare 0 never meant a display card.
            for device in filter(lambda each: _is_minor(each, devices), devices):
                named.pop(device.uuid, None)
        rank = {uuid: at for at, uuid in enumerate(named)}
        devices.sort(key=lambda device: rank.get(device.uuid, len(rank)))
        candidates = tuple(
            self._candidate(device, devices)._replace(preferred=device.uuid in rank)
            for device in devices
        )
        return self._in_scope(Need(least, most, candidates))

    def of_parts(self, parts: tuple[Part, ...], *, may_overlap: bool = False) -> Need:
        """The need for several requests at once. Those that `may_overlap` borrow a job's cards."""
        devices = [d for d in self.pool.devices if any(d.uuid in part.shares for part in parts)]
        candidates = tuple(
            self._candidate(device, devices)._replace(
                share=min(part.shares.get(device.uuid, WHOLE) for part in parts)
            )
            for device in devices
        )
        amount = sum(part.least * min(part.shares.values()) for part in parts)
        least = max(-(-amount // WHOLE), *(part.least for part in parts))
        most = min(sum(part.most for part in parts), len(devices))
        need = Need(min(least, most), most, candidates, parts=parts)
        capacities = dict(enumerate(map(self._capacity, devices)))
        if not (may_overlap or pack(need, capacities, capacities)):
            raise NeverTogether(len(devices))
        return self._in_scope(need)

    @property
    def capacities(self) -> dict[str, Share]:
        """How much of each card of the pool there is to divide."""
        return {device.uuid: self._capacity(device) for device in self.pool.devices}

    def _in_scope(self, need: Need) -> Need:
        within = (*self.parent.within, self.parent.id) if self.parent else ()
        return need._replace(within=within, job=self.pool.sharing_job)

    @property
    def preferred(self) -> list[tuple[Device, ...]]:
        """For each name that the command gives without demanding it: a card, slices or nothing."""
        names = self.pool.as_seen_here(self.request.preferred)
        return [visibility.select([name], self.node).devices for name in names]

    def unreported(self, device: Device) -> list[str]:
        """The criteria that cannot be checked, because the driver reports no value. They pass."""
        criteria = self.criteria
        facts = {
            "model": (criteria.models or self.request.model, device.model),
            "compute capability": (criteria.capability, device.capability),
            "CUDA version": (criteria.cuda, self.node.cuda),
            "memory": (criteria.memory, device.memory),
        }
        return [name for name, (asked, known) in facts.items() if asked and not known]

    def _eligible(self) -> list[Device]:
        """The cards that fit, all of one vendor, since a program is built for one vendor."""
        least = self.request.size or 1
        fitting = [device for device in self.pool.devices if not self._objection(device)]
        majors = {device.vendor for device in fitting if not _is_minor(device, fitting)}
        for vendor in sorted(VENDORS, key=lambda vendor: vendor not in majors):
            devices = [device for device in fitting if device.vendor == vendor]
            # Few programs can use several slices, so those serve only where whole cards cannot.
            whole = [device for device in devices if not device.parent]
            if self.request.size and max(least, self.request.most) > 1 and len(whole) >= least:
                return whole
            if len(devices) >= least:
                return devices

        if self.pool.devices and all(device.is_broken for device in self.pool.devices):
            # Not `Impossible`, or --optional would hide a failure behind a slow run.
            raise self._never("every GPU in the pool has failed").as_error()
        if not self.pool.usable:
            raise self._never("the pool has no usable GPU")
        if not fitting:
            raise self._never(f"no GPU in the pool can ever meet {self._asked()}")
        if len(fitting) >= least:
            raise self._never(f"{self._asked()} would mix {_mixture(fitting)}")
        of = "a pool of" if len(fitting) == len(self.pool.usable) else "which the pool has"
        raise self._never(f"{self._asked()} asks for {gpus(least)} of {of} {len(fitting)}")

    def _named(self) -> list[Device]:
        origin = self.request.origin
        named, cut = visibility.select(self.pool.as_seen_here(self.request.named), self.node)
        if cut:
            raise self._never(f"{origin}: {cut}")
        allowed = {device.uuid for device in self.pool.devices}
        for device in named:
            if device.uuid not in allowed and not device.fault:
                raise self._never(f"{origin} names GPU {device.label}, which is outside the pool")
            if objection := self._objection(device):
                raise self._never(
                    f"{origin} names GPU {device.label}, which cannot serve: {objection}"
                )
        if len({device.vendor for device in named}) > 1:
            raise self._never(f"{origin} would mix {_mixture(named)}")
        return list(named)

    def _objection(self, device: Device) -> str:
        """Why this card can never serve the request. Empty if it can."""
        criteria = self.criteria
        if device.fault:
            return device.fault
        suggested = any(each.vendor == criteria.vendor for each in self.pool.usable)
        if suggested and device.vendor != criteria.vendor:
            return f"the command asks for {criteria.vendor}'s GPUs"
        if self._is_other_model(device):
            return "another model"
        if (criteria.capability or criteria.cuda) and device.vendor != NVIDIA:
            return "not a CUDA GPU"
        capability = device.capability
        if criteria.capability and capability and not criteria.capability.admits(capability):
            return f"compute capability {show_version(capability)}"
        if criteria.cuda and self.node.cuda and self.node.cuda < criteria.cuda:
            return f"its driver supports CUDA {show_version(self.node.cuda)}"
        if device.memory and criteria.memory > device.memory:
            return f"{show_size(device.memory)} of memory"
        if self._share(device) > self._capacity(device):
            return f"the enclosing lease has {show_share(self._capacity(device))} of it"
        return ""

    def _is_other_model(self, device: Device) -> bool:
        wanted = filter(any, (self.criteria.models, (self.request.model,)))
        return bool(device.model) and not all(
            any(is_model(device, each) for each in models) for models in wanted
        )

    def _capacity(self, device: Device) -> Share:
        return self.parent.cards.get(device.uuid, 0) if self.parent else WHOLE

    def _share(self, device: Device) -> Share:
        fraction, memory = self.request.share, self.criteria.memory
        if not device.shareable:
            return WHOLE
        if settled := dict(self.request.shares).get(device.uuid):
            return settled
        if memory and device.memory:
            # Beside --memory, a whole number only counts the cards.
            asked = max(memory * WHOLE // device.memory, (fraction or 0) % WHOLE)
        elif fraction and not memory:
            asked = fraction
        else:
            return self._capacity(device)
        if self.parent and self.parent.is_packed:
            # That job asked for a whole card, so its calls divide its share as if it were one.
            return max(asked * self._capacity(device) // WHOLE, 1)
        return asked

    def _candidate(self, device: Device, among: list[Device]) -> Candidate:
        known, ours = self.node.distances, device.uuid
        pairs = [(ours, other.uuid) for other in among] if known else []
        distances = "".join(str(known.get(pair, known.get(pair[::-1], FAR))) for pair in pairs)
        card = Candidate(ours, self._share(device), device.model, device.has_display, distances)
        memory = (device.shareable and device.memory) or 0
        return card._replace(is_minor=_is_minor(device, among), memory=memory)

    def _asked(self) -> str:
        criteria = self.criteria
        options = {
            "--model": ",".join(criteria.models),
            "--compute-capability": criteria.capability and criteria.capability.show(),
            "--cuda-version": criteria.cuda and show_version(criteria.cuda),
            "--memory": criteria.memory and show_size(criteria.memory),
        }
        words = [f"{name} {value}" for name, value in options.items() if value]
        is_default = self.request.share is None and self.request.size == 1
        return " ".join(words if words and is_default else [self.request.origin, *words])

    def _never(self, fault: str) -> Impossible:
        devices = self.pool.devices
        label, model = (
            max((len(getattr(d, f)) for d in devices), default=0) for f in ("label", "model")
        )
        cards = [
            f"  {d.label:{label}}  {d.model:{model}}  {self._objection(d) or 'would do'}"
            for d in devices
        ]
        cut = [f"{self.pool.cut}."] if self.pool.cut else []
        remedy = f"The pool is {self.pool.source}. {self.pool.remedy}"
        refusal = (Impossible if devices else EmptyPool)(fault, remedy, (*cards, *cut))
        refusal.wrong_model = any(map(self._is_other_model, devices))
        return refusal


def combine(matches: Sequence[Match], needs: Sequence[Need]) -> Match:
    """A match whose pool has every card that could serve one of `needs`, for `of_parts`."""
    devices = {
        device: None
        for match, need in zip(matches, needs, strict=True)
        for device in match.pool.pick(tuple(need.uuids))
    }
    # One grant is inside one lease. So if any part is inside a job, all must be.
    scope = next((match for match in matches if match.parent), matches[0])
    return scope._replace(pool=scope.pool._replace(devices=tuple(devices)))


def _mixture(devices: Sequence[Device]) -> str:
    first, second, *_ = (name for name in VENDORS if any(d.vendor == name for d in devices))
    return f"{first}'s GPUs with {second}'s"


def _is_minor(device: Device, among: list[Device]) -> bool:
    """Whether it is an integrated GPU, or a small display card beside larger ones. No slice is."""
    if device.parent or not device.memory or device.memory > _DISPLAY_CARD:
        return device.is_integrated
    larger = [each for each in among if (each.memory or 0) >= 2 * device.memory]
    return device.is_integrated or any(not each.is_integrated for each in larger)


def is_model(device: Device, model: str) -> bool:
    """Whether each word of `model` is a word of the card's name, or a few of them run together."""
    words = words_of(f"{device.vendor} {device.model}")
    runs = {"".join(words[at : at + n]) for at in range(len(words)) for n in (1, 2, 3)}
    wanted = words_of(model)
    # NVIDIA has dropped the brand, which clouds and clusters keep: nvidia-tesla-a100.
    if device.vendor == NVIDIA and set(wanted) - {"nvidia", "tesla"}:
        runs.add("tesla")
    return runs.issuperset(wanted)
