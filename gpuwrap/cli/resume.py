"""`gpuwrap resume GPU`: put drained cards back in service."""

from contextlib import suppress

from gpuwrap import console
from gpuwrap.cli import drain
from gpuwrap.cli.commands import Call
from gpuwrap.errors import Refusal
from gpuwrap.gpus.device import Device
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import Ledger, read_snapshot
from gpuwrap.ledger.snapshot import Snapshot


def run(call: Call) -> None:
    chosen = call.sources.settings()
    drain.check_permission(chosen.policy)
    state = folder.locate(call.environment)
    snapshot = read_snapshot(state, queue=False)
    drained = sorted({each.card for each in snapshot.all_drains})
    cards = _named_cards(call.operands[0], drained, snapshot)
    if not cards:
        console.report("no GPU is drained")

    resumed = [card for card in cards if card.uuid in drained]
    if resumed and not chosen.dry_run:
        Ledger(folder.Folder(state, create=False)).change_service([], [c.uuid for c in resumed])
    drain.report(resumed, "would be back in service" if chosen.dry_run else "is back in service")
    drain.report([card for card in cards if card not in resumed], "was not drained")


def _named_cards(text: str, drained: list[str], snapshot: Snapshot) -> list[Device]:
    """Also match the `drained` UUIDs, since the driver cannot name a failed or removed card."""
    if not drain.is_all(text):
        recorded = [Device(uuid) for uuid in drained if uuid.lower() == text.strip().lower()]
        return recorded or drain.named_cards(text, snapshot)
    present = {}
    with suppress(Refusal):
        present = {
            card.uuid: card for card in drain.named_cards(text, snapshot) if card.uuid in drained
        }
    return [*present.values(), *(Device(uuid) for uuid in drained if uuid not in present)]
