"""`gpuwrap resume GPU`."""

from gpuwrap import console
from gpuwrap.cli import drain, settings
from gpuwrap.cli.commands import Call
from gpuwrap.console import printable
from gpuwrap.devices.model import Device
from gpuwrap.ledger import folder
from gpuwrap.ledger.book import Ledger, peek


def run(call: Call) -> None:
    chosen = settings.gather(call.given, call.environment)
    drain.check_permission(chosen.policy)
    state, text = folder.locate(call.environment), call.operands[0]
    drained = peek(state, queue=False).drains
    # A card that has been taken out of the machine is known only to the ledger.
    recorded = tuple(Device(uuid) for uuid in drained if uuid.lower() == text.strip().lower())
    cards = recorded or drain.named_cards(text)

    resumed = [card.uuid for card in cards if card.uuid in drained]
    if resumed and not chosen.dry_run:
        Ledger(folder.Folder(state, create=False)).change_service([], resumed)
    done = "would be back in service" if chosen.dry_run else "is back in service"
    for card in cards:
        outcome = done if card.uuid in resumed else "was not drained"
        console.report(printable(f"GPU {card.label} {outcome}"))
