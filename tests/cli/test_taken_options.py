"""Each command takes the options that it lists, and refuses every other."""

import pytest

from gpuwrap.cli import dispatch
from gpuwrap.cli.commands import SUBCOMMANDS
from gpuwrap.errors import Refusal
from gpuwrap.settings.options import TABLE

EVERY = {entry.name: entry for entry in TABLE if entry.name not in ("help", "version")}
ASKING = "gpus memory model compute-capability cuda-version"
WAITING = "pool busy-above timeout no-wait timeout-status"
CONDITIONS = "limit after after-any"
START = f"{WAITING} {CONDITIONS} time priority name detach log dry-run"


def all_but(names):
    return " ".join(EVERY.keys() - set(names.split()))


TAKES = {
    "exec true": all_but("ignore-type"),
    "pipeline engine": all_but("dry-run"),
    "shim folder": all_but(f"detach log {CONDITIONS}"),
    "cancel --all": "dry-run name",
    "kill 1234": "dry-run name",
    "logs 1234": "name",
    "rerun 1234": "dry-run name",
    "wait 1234": "timeout no-wait name",
    "status": "pool busy-above name",
    "history": "name",
    "doctor": all_but(f"detach log dry-run {CONDITIONS}"),
    "reserve --for 1h": f"{ASKING} {WAITING} priority dry-run",
    "release": "dry-run",
    "drain 0": "dry-run",
    "resume 0": "dry-run",
    "help": "",
    "docker run image": all_but("ignore-type"),
    "podman run image": all_but("ignore-type"),
    "docker create image": all_but(f"ignore-type time priority name {CONDITIONS}"),
    "docker exec box true": all_but("ignore-type cdi mask"),
    "apptainer exec image true": all_but("ignore-type cdi"),
    "apptainer instance start image box": all_but("ignore-type cdi"),
    "apptainer pull image": all_but(f"ignore-type detach log {CONDITIONS}"),
    "docker compose up": all_but("ignore-type"),
    "docker compose create": all_but(f"ignore-type time priority name {CONDITIONS}"),
    "docker compose start": START,
    "docker start box": START,
    "podman container restart box": START,
    "docker stop box": "dry-run",
    "docker compose down": "dry-run",
    "docker ps": "dry-run",
}


def test_every_command_is_in_the_table():
    assert SUBCOMMANDS.keys() <= {line.split()[0] for line in TAKES}


@pytest.mark.parametrize("line", TAKES)
def test_a_command_refuses_each_option_that_it_does_not_take(line, monkeypatch):
    monkeypatch.setattr(dispatch, "_run_as_job", lambda *arguments: None)
    accepted = set()
    for name, entry in EVERY.items():
        try:
            dispatch.run([f"--{name}", *(["1"] if entry.value else []), *line.split()], {})
            accepted.add(name)
        except Refusal as refusal:
            assert "would be ignored" in refusal.fault or "cannot be detached" in refusal.fault
    assert accepted == {*TAKES[line].split(), "quiet", "verbose"}


def test_a_variable_is_only_a_default(machine):
    machine.environment |= {"GPUWRAP_NAME": "sweep", "GPUWRAP_GPUS": "2"}
    assert machine.status()["queue"] == []


def test_help_lists_what_a_command_takes(machine):
    assert "it takes --timeout, --no-wait" in " ".join(machine.output("help", "wait").split())


def test_exec_in_front_of_a_start_takes_no_request_either(machine):
    assert "would be ignored" in machine.refusal("-n2", "exec", "docker", "start", "box")
