"""Narrow `gpuwrap status` to the jobs that IDs or --name select, and to their tasks."""

from collections import defaultdict

from gpuwrap.jobs.selection import Selection
from gpuwrap.ledger import ids
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.ledger import open_ledger
from gpuwrap.reports import history_rows
from gpuwrap.reports.history_rows import PastLease
from gpuwrap.reports.status_data import NodeStatus


def narrowed(now: NodeStatus, selection: Selection) -> NodeStatus:
    """A selection may also name jobs that have ended, and the report then says so."""
    snapshot = now.snapshot
    names = {each.id: each.caller.title() for each in snapshot.queue}
    names |= {each.id: each.name for each in (*snapshot.leases, *snapshot.planned)}
    tasks = defaultdict(set)
    for caller in [each.caller for each in snapshot.queue] + [e.caller for e in snapshot.leases]:
        for parent in filter(None, [caller.part_of, caller.pipeline]):
            tasks[parent].add(caller.id)

    ended: dict[str, PastLease] = {}
    with open_ledger(now.state) as ledger:
        if ledger:
            with ledger.folder.explained():
                ended = {each.id: each for each in _ended(ledger.folder, selection, names)}
    names |= {job_id: job.name for job_id, job in ended.items()}
    parents = {} if selection.pattern else dict.fromkeys(tasks, "")
    chosen = selection.choose(parents | names)

    selected, unvisited = set(chosen), list(chosen)
    while unvisited:
        more = tasks[unvisited.pop()] - selected
        selected |= more
        unvisited += more
    return now._replace(
        selected=frozenset(selected), ended=tuple(ended[each] for each in chosen if each in ended)
    )


def _ended(folder: Folder, selection: Selection, live: dict[str, str]) -> list[PastLease]:
    """The latest ended job for the pattern or for each ID, where no live job answers to it."""
    found = []
    if selection.pattern and not any(map(selection.matches, live.values())):
        past = history_rows.search_within(folder, selection.fixed_text)
        found.append(next((job for job in past if selection.matches(job.name)), None))
    for start in map(ids.prefix, selection.typed_ids):
        if len(start) >= ids.SHORTEST and not any(each.startswith(start) for each in live):
            past = history_rows.search(folder, start)
            found.append(next((job for job in past if job.id.startswith(start)), None))
    return [job for job in found if job]
