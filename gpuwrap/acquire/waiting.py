"""Who waits in one call of `acquire`, for how long, and what can cancel the wait."""

import os
import pwd
import re
import time
from contextlib import suppress
from functools import cached_property

from gpuwrap.acquire.cancel import Cancellation
from gpuwrap.acquire.job import Job
from gpuwrap.console import Console
from gpuwrap.ledger import folder
from gpuwrap.ledger.caller import Caller
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.settings.request import LONGEST_NAME
from gpuwrap.settings.values import Settings
from gpuwrap.system import descendants
from gpuwrap.system.processes import Process, this_boot


class Waiting:
    def __init__(
        self,
        caller: Caller,
        settings: Settings,
        console: Console,
        cancellation: Cancellation | None = None,
        job: Job | None = None,
    ) -> None:
        self.job = job or Job()
        self.caller = _with_user(caller, settings.environment)._replace(
            is_detached=self.job.is_detached
        )
        self.settings = settings
        self.console = console
        self.cancellation = cancellation or Cancellation()
        self.deadline = time.monotonic() + settings.timeout
        """On the monotonic clock."""
        self.state = folder.locate(settings.environment)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(folder.Folder(self.state, create=True))

    def listen(self) -> None:
        """Let `docker stop` cancel the wait, if there is a name by which it could."""
        if self.cancellation.names:
            self.cancellation.listen(self.ledger, self.caller.id, self.deadline, self.console)


def booked_user(environment: dict[str, str]) -> int:
    """Whom this process acts for: the caller of `sudo` if it is root's, or else its own user."""
    for name in ("SUDO_UID", "PKEXEC_UID") if os.geteuid() == 0 else ():
        if re.fullmatch("[0-9]{1,10}", text := environment.get(name, "")):
            return int(text)
    return os.geteuid()


def _with_user(caller: Caller, environment: dict[str, str]) -> Caller:
    """Add whom the job is booked to, and that user's groups."""
    if caller.sudo_uid is None and (user := booked_user(environment)) != caller.uid:
        caller = caller._replace(sudo_uid=user)
    groups = {os.getegid(), *os.getgroups()}
    if caller.user != caller.uid:
        with suppress(KeyError, OverflowError):
            account = pwd.getpwuid(caller.user)
            groups = set(os.getgrouplist(account.pw_name, account.pw_gid))
    return caller._replace(groups=tuple(sorted(groups)))


def new_caller(
    program: str,
    *,
    job_id: str = "",
    name: str = "",
    task: str = "",
    work_folder: str = "",
    by_variable: bool = False,
    pipeline: str = "",
) -> Caller:
    """This process, as the ledger records it."""
    return Caller(
        id=job_id or folder.new_id(),
        uid=os.geteuid(),
        program=program,
        boot=this_boot(),
        process=Process.current(),
        task=task[:LONGEST_NAME],
        folder=work_folder,
        by_variable=by_variable or not descendants.can_tag(),
        name=name[:LONGEST_NAME],
        pipeline=pipeline,
    )
