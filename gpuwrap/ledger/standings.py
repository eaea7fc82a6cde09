"""The file that keeps what each user has lately had, so that no launch has to read the history.

It only orders the queue. If it is lost or damaged, the count starts again from the running jobs.
"""

import json
from collections.abc import Collection
from contextlib import suppress

from gpuwrap.ledger import codec, files
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.records import Lease
from gpuwrap.placement.standing import Member, Standing, Standings

MOST_MEMBERS = 500
_LARGEST_USE = 2**62
_DECODER = codec.Decoder()


def read(folder: Folder) -> Standings:
    with suppress(OSError, ValueError, RecursionError):
        fields = json.loads(folder.read(files.STANDINGS, listed=False)[0])
        stored = _DECODER.decode(Standings, fields)
        if len(stored.members) <= MOST_MEMBERS:
            return stored
    return Standings()


def encode(standings: Standings) -> bytes:
    """Of too many users, this keeps those who were active last."""
    recent = sorted(standings.members.items(), key=lambda item: -item[1].active)[:MOST_MEMBERS]
    members: dict[Member, Standing] = {
        member: each._replace(use=min(each.use, _LARGEST_USE)) for member, each in recent
    }
    return json.dumps(codec.to_json(standings._replace(members=members))).encode()


def after_ends(
    standings: Standings, ended: Collection[Lease], running: Collection[Lease], now: int
) -> Standings:
    """Count all use up to `now`, when the `ended` leases are found to be over."""
    # Nobody knows when a reboot ended a job, and the machine may have been off for days.
    ending = [each for each in ended if each.is_reservation or not each.caller.boot.is_over]
    begun = [each.summary for each in (*running, *ending) if each.since <= now]
    return standings.at(now, begun, ending={each.id for each in ending})
