"""A real terminal, for what is drawn on a screen and typed at it."""

import shutil
import time

from rig import require
from rig.processes import PATIENCE


class Terminal:
    """One program in a private tmux, which `machine.close` ends."""

    def __init__(self, machine, words, size=(80, 24), env=None):
        require(shutil.which("tmux"), "tmux is absent")
        self._machine = machine
        socket = machine.folder / f"tmux-{time.monotonic_ns()}"
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", socket]
        machine.spawn([*self._tmux, "-D"], env=env)
        self._until(socket.exists, "tmux to start")
        self.tmux("new-session", "-d", "-x", size[0], "-y", size[1], *words, env=env)

    def tmux(self, *words, env=None):
        result = self._machine.command([*self._tmux, *words], env=env)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def type(self, text, *keys):
        self.tmux("send-keys", "-l", "--", text)
        self.press(*keys)

    def press(self, *keys):
        if keys:
            self.tmux("send-keys", *keys)

    def screen(self, *options):
        return self.tmux("capture-pane", "-p", *options)

    def shows(self, text):
        self._until(lambda: text in self.screen(), repr(text), self.screen)
        return self.screen()

    def has(self, setting):
        """Whether one of tmux's flags, such as alternate_on, is set."""
        return self.tmux("display-message", "-p", f"#{{{setting}}}").strip() == "1"

    def _until(self, condition, what, evidence=str):
        deadline = time.monotonic() + PATIENCE / 2
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what}\n{evidence()}"
            time.sleep(0.02)
