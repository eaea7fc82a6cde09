"""Run every check. One that fails stops only those that depend on it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from gpuwrap import runtimes
from gpuwrap.doctor import cards, hiding, launches, logout, shims, state, users
from gpuwrap.errors import Refusal
from gpuwrap.finding import Finding, Level, error, ok, refused, warning
from gpuwrap.gpus import pool, probe, vendors
from gpuwrap.gpus.device import NVIDIA, Device
from gpuwrap.gpus.grant import GrantedCards, cannot_hide
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.settings.values import Settings
from gpuwrap.system import programs


class Checks:
    def __init__(self) -> None:
        self.findings: dict[str, list[Finding]] = {}
        """By the name of the check."""
        self.excused: list[str] = []
        """The runtimes whose errors count as warnings, because another runtime works."""
        self._usable: tuple[Device, ...] = ()

    @property
    def passed(self) -> bool:
        return not any(map(self.failed, self.findings))

    def failed(self, check: str) -> bool:
        return any(each.level is Level.ERROR for each in self.findings.get(check, []))

    @contextmanager
    def step(self, check: str, remedy: str) -> Iterator[list[Finding]]:
        """Record any error as a finding. `remedy` is for an error that has none of its own."""
        found = self.findings.setdefault(check, [])
        try:
            yield found
        except Refusal as refusal:
            found.append(refused(refusal, remedy))
        except OSError as failure:
            found.append(error(str(failure), remedy))
        except Exception as failure:  # Doctor is run where things are odd, and must reach its end.
            found.append(error(f"this check could not be made: {failure!r}", remedy))

    def run(self, settings: Settings, runtime: str, *, may_launch: bool) -> None:
        """If a `runtime` is named, check only that one, and require that it works."""
        environment = settings.environment
        snapshot, node, grant = Snapshot.blank(), None, None
        with self.step("driver", "Check that `nvidia-smi` works here.") as found:
            node = probe.discover()
            found.extend(cards.driver(node))
            for vendor in node.vendors:
                for check, finding in vendors.get(vendor).diagnose(node.of(vendor), environment):
                    self.findings.setdefault(check, []).append(finding)
        with self.step("state", "End the process that holds the lock, or let it go on.") as found:
            path = folder.locate(environment)
            found.extend(state.folder(path, environment))
            snapshot = read_snapshot(path)
        if os.geteuid() == 0 and not self.failed("state"):
            with self.step("users", "Run `gpuwrap doctor` as one of them.") as found:
                found.extend(users.check(environment))
        with self.step("shims", "Run `gpuwrap shim` again.") as found:
            if lasting := shims.find(environment):
                found.extend(shims.check(lasting, environment))
            found.extend(shims.nextflow(lasting, environment))
        with self.step("logout", "See logind.conf(5).") as found:
            found.extend(logout.check())
        if node:
            with self.step("pool", "Correct the pool.") as found:
                allowed = pool.resolve(node, environment, settings.pool)
                self._usable = allowed.usable
                found.extend(cards.pool(allowed, snapshot, settings))
                if self._usable and not self.failed("state"):
                    found.extend(cards.request(settings))
            if nvidias := [card for card in self._usable if card.vendor == NVIDIA]:
                grant = GrantedCards(cards=(nvidias[0],)).on(node)
                self.findings["driver"].extend(hiding.video(grant, settings))

        installed = [name for name in runtimes.main_names() if programs.locate(name, environment)]
        for name in [runtime] if runtime else installed:
            with self.step(name, f"Install or repair {name}.") as found:
                found.extend(_check_runtime(name, self._usable, settings))
                if grant and not (settings.mask or self.failed(name) or self.failed("state")):
                    found.extend(hiding.trial(name, grant, settings, again=may_launch))
        if not runtime:
            self._weigh(installed)

    def launch(self, settings: Settings, image: str) -> None:
        """After `run`: launch on the host, and in each runtime that has passed."""
        self.findings["versions"] = [launches.versions()]
        if not self._usable or self.failed("state"):
            return
        checked = [name for name in runtimes.main_names() if name in self.findings]
        working = [name for name in checked if not (self.failed(name) or name in self.excused)]
        for name in launches.HOST, *working:
            with self.step(f"launch: {name}", launches.REPORT) as found:
                found.extend(launches.Launches(name, image, self._usable, settings).check())

    def _weigh(self, installed: list[str]) -> None:
        """Most machines have a runtime that nobody uses, so one that works is enough."""
        if not installed:
            self.findings["runtimes"] = [
                warning(
                    "no container runtime is on PATH, so only `gpuwrap exec` can launch",
                    f"Install one of {', '.join(runtimes.main_names())}.",
                )
            ]
        elif not all(map(self.failed, installed)):
            self.excused = list(filter(self.failed, installed))
            for name in self.excused:
                self.findings[name] = [each.excused() for each in self.findings[name]]


def _check_runtime(name: str, usable: tuple[Device, ...], settings: Settings) -> Iterator[Finding]:
    programs.require(name, settings.environment)
    # A script named `docker` is asked whether it is Podman only for a line that starts something.
    command = runtimes.read([name, "run"], settings.environment)
    by_toolkit = [card for card in usable if not vendors.get(card.vendor).attaches_by_nodes]
    yield from command.runtime.diagnose(command, by_toolkit, settings.cdi)
    if len(by_toolkit) > 1 and cannot_hide(by_toolkit):
        yield ok("this machine cannot hide GPUs from a container, so a variable masks the others")
