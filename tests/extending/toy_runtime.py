"""A whole container runtime in one module, for the `box` script in test_extending.py."""

from pathlib import Path

from gpuwrap.finding import ok
from gpuwrap.flags import Grammar
from gpuwrap.runtimes.container import Container, ContainerStatus, Phase, Tracker
from gpuwrap.runtimes.line import LineLaunch
from gpuwrap.runtimes.menu import Action, Menu
from gpuwrap.runtimes.runtime import Runtime
from gpuwrap.system.processes import Process


class BoxTracker(Tracker):
    def __init__(self, home):
        self._home = Path(home)

    def find(self, lease, container):
        file = self._home / lease
        process = file.exists() and Process.find(int(file.read_text()))
        if not (process and process.life().alive):
            return None
        return ContainerStatus(container._replace(process=process), Phase.ACTIVE)


class BoxLaunch(LineLaunch):
    def __init__(self, command):
        super().__init__(command)
        self.scan(Grammar("d,detach"))

    def rewrite(self, grant, patterns=(), cdi=False):
        variables = grant.masking(same_view=True) | grant.variables()
        return self.invocation(self.command.words, variables)

    def container(self):
        return Container("box", self.command.environment["BOX_HOME"])

    def tracker(self):
        return BoxTracker(self.command.environment["BOX_HOME"])


class Box(Runtime):
    name = "box"
    menu = Menu(Grammar("version"), {"run": Action.LAUNCH})

    def launch(self, command):
        return BoxLaunch(command)

    def diagnose(self, command, cards, cdi):
        yield ok(f"this is {command.client().version()}")

    def tracker(self, container, uid, environment):
        is_callers = container.place == environment.get("BOX_HOME")
        return BoxTracker(container.place) if is_callers else None


RUNTIME = Box()
