"""Have a last word when a signal ends this process."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_FATAL = signal.SIGHUP, signal.SIGINT, signal.SIGTERM


@contextmanager
def before_dying(action: Callable[[int], None]) -> Iterator[None]:
    """Run `action` first. The process still dies of the signal, unless that is ignored."""
    pid = os.getpid()

    def handle(number: int, _frame: object) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, caught)  # A hang-up comes twice.
            restore()
            if os.getpid() == pid:  # A fork inherits this handler.
                action(number)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.raise_signal(number)

    def restore() -> None:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)

    caught = [number for number in _FATAL if signal.getsignal(number) is signal.SIG_DFL]
    for number in caught:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
