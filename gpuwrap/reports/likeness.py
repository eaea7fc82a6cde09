"""What makes jobs alike, so that `gpuwrap status` can give them one row."""

from typing import NamedTuple

from gpuwrap import phrases
from gpuwrap.ledger.records import Caller
from gpuwrap.reports.history_rows import PastLease

FEWEST_FOLDED = 3


class Likeness(NamedTuple):
    user: int
    name: str
    """For a pipeline's task, the name of its process."""
    parent: str
    """The id of the job or the pipeline that started them, if any."""

    @classmethod
    def of(cls, caller: Caller, name: str) -> "Likeness":
        name = phrases.process_name(name) if caller.task else name
        return cls(user=caller.user, name=name, parent=caller.part_of or caller.pipeline)

    @classmethod
    def of_past(cls, job: PastLease) -> "Likeness":
        name = phrases.process_name(job.name) if job.task else job.name
        return cls(user=job.uid, name=name, parent=job.part_of or job.pipeline)
