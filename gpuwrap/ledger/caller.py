"""The gpuwrap call that a lease or a waiter belongs to."""

from typing import NamedTuple

from gpuwrap.system.processes import Boot, Life, Process


class Caller(NamedTuple):
    """The gpuwrap call behind a record. Its process becomes the runtime's."""

    id: str
    """Also the name of the record's file."""
    uid: int
    """Read from the file's owner, which cannot be faked."""
    program: str
    boot: Boot
    process: Process
    task: str = ""
    """What a workflow engine calls the job."""
    folder: str = ""
    """Where that engine runs it."""
    by_variable: bool = False
    """Whether its descendants are found by GPUWRAP_LEASE and not by a tag (see `descendants`)."""
    name: str = ""
    """What tells the job from others: its --name, its task, its container or its script."""
    has_left: bool = False
    """Whether the program has left its `with gpuwrap.lease()` block, and so counts as ended."""
    pipeline: str = ""
    """The id of the run of `gpuwrap pipeline` that made the call, if one did."""
    part_of: str = ""
    """The id of the job that started this one as its task. That job may have ended."""
    is_detached: bool = False
    kind: str = ""
    """Under `--memory auto`, what it has in common with the jobs from which it learns its size."""
    retry_key: str = ""
    """Under `--memory auto`, what it has in common with its own retry."""
    is_retry: bool = False
    """Whether its engine says that it repeats a task which failed while it was packed."""
    sudo_uid: int | None = None
    """The user for whom root acts: the caller of `sudo`, or the holder of a reservation."""
    groups: tuple[int, ...] = ()
    """Those of `user`, by which it may use a group's reservation."""

    @property
    def user(self) -> int:
        """Whom the job is booked to. Only root can book a job to someone else."""
        return self.sudo_uid if self.uid == 0 and self.sudo_uid is not None else self.uid

    def title(self, container: str = "") -> str:
        return self.name or self.task or container or self.program

    @property
    def is_gone(self) -> bool:
        """Whether the record alone shows that the process no longer uses the cards."""
        return self.has_left or self.boot.is_over

    def life(self) -> Life:
        return Life.DEAD if self.is_gone else self.process.life()
