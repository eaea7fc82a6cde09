"""An interactive bash on a real pseudo-terminal."""

import fcntl
import os
import shlex
import termios

from rig.machine import GPUWRAP
from rig.processes import read_until


class Terminal:
    def __init__(self, machine):
        self._ours, theirs = os.openpty()
        self.resize(31, 101)

        def attach():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        shell = ["env", "--default-signal", "bash", "--norc", "--noediting", "-i"]
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        self.shell = machine.spawn(shell, env={"PS1": "prompt> "}, preexec_fn=attach, **streams)
        os.close(theirs)
        self.expect("prompt> ")

    def type(self, text):
        os.write(self._ours, text.encode())

    def gpuwrap(self, *words):
        self.type(shlex.join([GPUWRAP, *words]) + "\n")

    def expect(self, text):
        return read_until(self._ours, text.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._ours, (rows, columns))

    def status(self):
        self.expect("prompt> ")
        self.type('echo "status $?"x\n')
        self.expect("$?")
        self.expect("status ")
        return int(self.expect("x")[:-1])

    @property
    def foreground(self):
        return os.tcgetpgrp(self._ours)

    def hang_up(self):
        if self._ours is not None:
            os.close(self._ours)
        self._ours = None
