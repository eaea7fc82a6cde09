"""`gpuwrap exec`: a job on the host, and what keeps the containers that it starts to its cards."""

import os
import re

from gpuwrap.console import quoted
from gpuwrap.docker_api import job_socket
from gpuwrap.errors import Refusal
from gpuwrap.launch import outer, run
from gpuwrap.launch.context import Context
from gpuwrap.launch.decide import Serve
from gpuwrap.runtimes import Command
from gpuwrap.runtimes.launch import Invocation, Launch
from gpuwrap.shims import for_exec

# These run their command with other variables, and with the limits of a new session. It would
# lose its mask, and the tag by which a job's processes hold its cards.
_OTHER_USER = "doas", "pkexec", "run0", "runuser", "su", "sudo"
# These run the rest of their line, after options of their own.
_WRAPPERS = (
    *("chrt", "env", "ionice", "nice", "nohup", "numactl", "setsid", "stdbuf", "taskset"),
    *("time", "timeout"),
)


def prepare(
    command: Command, launch: Launch[Invocation], decision: Serve, context: Context
) -> Invocation:
    """Like `run.prepare`, and give the job shims on its PATH and a socket for Docker's API."""
    shim = for_exec.shim_for(decision.want.settings)
    variables = for_exec.install(shim, command.environment)
    socket = job_socket.plan(shim, command.environment)
    prepared = run.prepare(launch, decision, context, beside=socket.listen if socket else None)
    if socket:
        if not prepared.held:
            socket.listen_without_keeper(prepared.grant)
        variables["DOCKER_HOST"] = socket.address
    invocation = prepared.rewritten
    changed = {**invocation.variables, **variables}
    undoing = outer.record(command.environment, changed, decision.want.settings.pool)
    return invocation._replace(variables={**changed, **undoing})


def check_user_switch(command: Command, decision: Serve, context: Context) -> Context:
    """Refuse a job that runs through `sudo` or its like, unless it can be followed there."""
    if decision.want.request.size == 0 or not (switch := _user_switch(command.words)):
        return context
    _check_keeps_variables(switch)
    return context._replace(loses_tag=True)


def _user_switch(words: list[str]) -> list[str]:
    """The part of the line from `sudo` or its like on, if the job runs through one."""
    is_wrapped = False
    for at, word in enumerate(words):
        program = os.path.basename(word)
        if program in _OTHER_USER:
            return words[at:]
        is_wrapped = is_wrapped or program in _WRAPPERS
        # A wrapper's own words are options, their values, numbers, masks and NAME=VALUE.
        is_value = words[at - 1].startswith("-") or re.fullmatch("[0-9a-fA-F,]+", word)
        is_wrappers_word = is_value or re.match(r"-|[0-9.]|\w+=", word)
        if not (is_wrapped and (program in _WRAPPERS or is_wrappers_word)):
            break
    return []


def _check_keeps_variables(switch: list[str]) -> None:
    """Only root's `su` and `runuser` can be followed, and only if they start no login shell."""
    program = os.path.basename(switch[0])
    own_words = switch[1 : switch.index("--")] if "--" in switch else switch[1:]
    is_login = any(
        re.fullmatch("-|-[fmpP]*l[a-zA-Z]*|--l(o(g(in?)?)?)?", word) for word in own_words
    )
    if program in ("runuser", "su") and os.geteuid() == 0 and not is_login:
        return
    raise Refusal(
        f"through {quoted(program)} the job would see every GPU, and could outlive its lease",
        f"Put it first. It drops your variables, so name the pool: "
        f"{program} ... gpuwrap --pool 0,1 exec COMMAND",
    )
