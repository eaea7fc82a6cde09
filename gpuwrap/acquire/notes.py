"""Tell the user whatever is unexpected about the pool, or about the cards that a want gets."""

from gpuwrap.acquire.resolution import Resolution, Resolved
from gpuwrap.console import Console
from gpuwrap.gpus.device import labels
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.phrases import few, gpus
from gpuwrap.settings.request import WHOLE, Share


def describe_pool(resolution: Resolution, console: Console) -> None:
    _describe_sharing(resolution, console)
    for want, _, match, _ in resolution.parts:
        pool = match.pool
        for warning in pool.warnings:
            console.note_once(warning)
        stand_ins = "" if match.node.vendors else " (stand-ins: there is no GPU driver)"
        console.detail(f"the pool is {pool.source}: GPU {labels(pool.usable)}{stand_ins}")
        if want.note:
            console.note_once(want.note, about=want.about)
        elif want.for_all and len(pool.usable) > 1:
            console.note_once(
                f"{want.for_all} gets 1 of the pool's {gpus(len(pool.usable))};"
                " for more, use gpuwrap -n COUNT or -n all",
                about=want.about,
            )


def _describe_sharing(resolution: Resolution, console: Console) -> None:
    """Say which containers share cards for want of more. Those that name one card expect to."""
    if not (arrangement := resolution.arrangement):
        return
    pinned = [(resolution.parts[at].want, cards) for at, cards in arrangement.pinned.items()]
    sharing = [want for want, cards in pinned if arrangement.overfull & cards.keys()]
    if any(not want.request.named for want in sharing):
        cards = tuple(d for d in resolution.pool.devices if d.uuid in arrangement.overfull)
        names = few(want.about or want.name for want in sharing)
        crowd = max(sum(card in own for _, own in pinned) for card in arrangement.overfull)
        thousandths = max(1000 // (crowd + len(arrangement.overlaps)), 1)
        console.note_once(
            f"the pool has too few GPUs for each of the project's containers to have its own, so"
            f" GPU {labels(cards)} is shared ({names}); for exact parts,"
            f" set GPUWRAP_GPUS: {thousandths / 1000:g}"
        )


def describe_grant(
    part: Resolved, shares: dict[str, Share], console: Console, lease_id: str = ""
) -> GrantedCards:
    """Return the cards as a runtime needs them, after any notes about them."""
    match, about = part.match, part.want.about
    cards = match.pool.pick(tuple(shares))
    for warning in match.pool.warnings:  # A card may have failed during the wait.
        console.note_once(warning)
    for card in cards:
        if unreported := match.unreported(card):
            is_undivided = "memory" in unreported and shares[card.uuid] == WHOLE
            result = ", so this job gets all of it" if is_undivided else ""
            facts = " or ".join(unreported)
            console.note_once(f"GPU {card.label} does not report its {facts}{result}")
    if match.request.preferred_by and any(map(set(cards).isdisjoint, match.preferred)):
        console.note_once(
            f"this job gets GPU {labels(cards)}, though it has {match.request.preferred_by};"
            " to choose GPUs, use gpuwrap --pool LIST",
            about=about,
        )
    if len(cards) > 1 and any(card.parent for card in cards):
        slices = "this job gets several MIG slices, and most programs can use only one"
        console.note_once(slices, about=about)
    grant = GrantedCards(
        cards=cards,
        share=min(shares.values()),
        lease=lease_id,
        shares=tuple(shares.values()),
    ).on(match.node)
    if lease_id:
        console.detail(f"lease {lease_id} holds GPU {labels(cards)} ({grant.uuids})")
    return grant
