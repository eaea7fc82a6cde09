"""`doctor --launch`: check the promises with real launches of a CUDA program."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuwrap import __version__, phrases
from gpuwrap.errors import OutOfTime, Refusal
from gpuwrap.finding import Finding, ok, warning
from gpuwrap.gpus.device import NVIDIA, Device
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.settings.units import MIB
from gpuwrap.settings.values import Settings
from gpuwrap.system import programs, selinux

HOST = "exec"
REPORT = "Please send this output with a bug report."

_GPUWRAP = "gpuwrap.cli"
_DEFAULT_IMAGE = "python:3-slim"
_PROGRAM = Path(__file__).with_name("cuda_program.py").read_text()
_RELEASE_SECONDS = 15


def versions() -> Finding:
    system = f"Linux {platform.release()} on {platform.machine()}"
    return ok(f"gpuwrap {__version__}, Python {platform.python_version()}, {system}")


class Launches:
    """The launches of one runtime, or on the `HOST`. None of them waits for a card."""

    def __init__(self, runtime: str, image: str, cards: Sequence[Device], settings: Settings):
        self._runtime, self._settings, self._pool = runtime, settings, cards
        self._command = _command(runtime, image or _DEFAULT_IMAGE)

    def check(self) -> Iterator[Finding]:
        """Raises `Refusal` at the first broken promise."""
        cards = [card for card in self._pool if card.vendor == NVIDIA and card.number is not None]
        if others := [card for card in self._pool if card not in cards]:
            why = "Only GPUs that NVIDIA's driver shows can be checked."
            yield warning(f"{_named(others)}: not tried", why)
        if not cards:
            return
        self._launch([])
        yield ok("with -n 0, CUDA saw no GPU")

        tried, skipped = list[Device](), dict[str, list[Device]]()
        for card in cards:
            if why := self._try([card]):
                skipped.setdefault(why, []).append(card)
            else:
                tried.append(card)
        if tried:
            yield ok(
                f"CUDA saw just the granted GPU, which a second launch could not get, and which was"
                f" freed afterwards: {_named(tried)}"
            )
        whole = [card for card in tried if not card.parent]  # CUDA uses at most one MIG slice.
        if len(whole) > 1 and (why := self._try(whole)):
            yield warning(f"{_named(whole)}: not tried together", why)
        elif len(whole) > 1:
            yield ok(f"the same for {_named(whole)} together")
        for why, some in skipped.items():
            yield warning(f"{_named(some)}: not tried", why)

    def _try(self, cards: list[Device]) -> str:
        """Launch, or say why not: the cards are taken, or the user's settings rule them out."""
        if (dry_run := self._run_nothing(cards, "--dry-run")).returncode:
            return dry_run.stderr.strip() or f"A dry run ended with status {dry_run.returncode}."
        return "" if self._launch(cards) else "Try again once that is free."

    def _launch(self, cards: list[Device]) -> bool:
        """Run the program on these cards. Returns whether they were free."""
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            with subprocess.Popen(
                [*self._gpuwrap(cards), *self._command],
                env=self._settings.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                errors="replace",
            ) as process:
                assert process.stdout
                said = next(
                    (line.split() for line in process.stdout if line.startswith("sees ")), None
                )
                is_shared = bool(said and cards) and self._is_free(cards[0])
            errors.seek(0)
            last_words = errors.read().strip().splitlines()[-3:]

        what = f"the launch on {_named(cards)}" if cards else "the launch with -n 0"
        if not said and process.returncode == OutOfTime.status:
            return False
        if not said:
            hint = "" if self._runtime == HOST else "Its --image needs python3 and glibc."
            remedy = "\n".join([*last_words, hint or REPORT])
            raise Refusal(f"{what} ended with status {process.returncode}", remedy)
        _, lease, *seen = said
        if sorted(seen) != sorted(map(_hexadecimal, cards)):
            by_uuid = {_hexadecimal(card): f"GPU {card.label}" for card in self._pool}
            names = ", ".join(by_uuid.get(uuid, uuid) for uuid in seen) or "no GPU"
            raise Refusal(f"in {what}, CUDA saw {names}", "\n".join([*last_words, REPORT]))
        if is_shared:
            raise Refusal(f"during {what}, a second launch got the same GPU", REPORT)
        if not self._is_released(lease):
            raise Refusal(f"{what} has ended, but its lease {lease} has not", REPORT)
        return True

    def _is_free(self, card: Device) -> bool:
        """Ignore who computes there, so that only the lease can keep a launch from the card."""
        options = ["--busy-above=off"]
        if self._settings.memory and card.memory:  # Two shares would rightly fit.
            options.append(f"--memory={card.memory // MIB}M")
        done = self._run_nothing([card], *options)
        if done.returncode not in (0, OutOfTime.status):
            remedy = f"{done.stderr.strip()}\n{REPORT}"
            raise Refusal(f"a second launch ended with status {done.returncode}", remedy)
        return done.returncode == 0

    def _run_nothing(self, cards: list[Device], *options: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self._gpuwrap(cards), *options, HOST, sys.executable, "-c", ""],
            env=self._settings.environment,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )

    def _is_released(self, lease: str) -> bool:
        state = folder.locate(self._settings.environment)
        deadline = time.monotonic() + _RELEASE_SECONDS
        enclosing = self._settings.environment.get("GPUWRAP_LEASE")
        while lease != enclosing and any(
            each.caller.id == lease for each in read_snapshot(state, queue=False).leases
        ):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def _gpuwrap(self, cards: list[Device]) -> list[str]:
        options = ["--no-wait", f"--timeout-status={OutOfTime.status}", "--name=gpuwrap doctor"]
        options += ["--optional=false", "--dry-run=false"]
        options += ["--cdi"] if self._settings.cdi and self._runtime == "docker" else []
        options += ["--mask"] if self._settings.mask and self._runtime != HOST else []
        options += [f"--pool={','.join(card.uuid for card in cards)}"] if cards else []
        return [*programs.own_python(_GPUWRAP), *options, f"--gpus={len(cards)}"]


def _command(runtime: str, image: str) -> list[str]:
    if runtime == HOST:
        return [HOST, sys.executable, "-I", "-c", _PROGRAM]
    if runtime in ("docker", "podman"):
        options = ["--rm", "--interactive", "--network=none", "--entrypoint=python3"]
        options += ["--security-opt=label=disable"] if selinux.denies_devices() else []
        return [runtime, "run", *options, "--", image, "-I", "-c", _PROGRAM]
    source = image if "://" in image or os.path.exists(image) else f"docker://{image}"
    return [runtime, "exec", source, "python3", "-I", "-c", _PROGRAM]


def _hexadecimal(card: Device) -> str:
    """Its UUID as the program prints it: without `GPU-` or `MIG-`, and without dashes."""
    return card.uuid.partition("-")[2].replace("-", "")


def _named(cards: Sequence[Device]) -> str:
    return f"GPU{'s' * (len(cards) > 1)} {phrases.runs(card.label for card in cards)}"
