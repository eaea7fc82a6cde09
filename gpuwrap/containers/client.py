"""Put questions to `docker` or `podman` through its command line."""

import json
import os

from gpuwrap.containers.engine import Inspection, labels
from gpuwrap.flags import Option

# With these, Podman would send our answers elsewhere, or overwrite the user's file with them.
_OUTPUT_OPTIONS = "cpu-profile", "help", "memory-profile", "noout", "out"


class Client:
    def __init__(self, path: str, options: list[Option], environment: dict[str, str]) -> None:
        """`options` are the runtime's global ones."""
        self.options = [each for each in options if each.name not in _OUTPUT_OPTIONS]
        self.environment = environment
        self._path = os.path.abspath(path)
        self._folder = os.path.realpath("/proc/self/cwd")  # Its settings may hold relative paths.

    def ask(self, *words: str, seconds: float | None = None) -> tuple[bool, str]:
        """Whether a subcommand succeeded in time, and what it printed."""
        import subprocess

        try:
            answer = subprocess.run(
                [self._path, *(f"--{each.name}={each.value}" for each in self.options), *words],
                env=self.environment,
                cwd=self._folder if os.path.isdir(self._folder) else "/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=seconds,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired):
            return False, ""
        return answer.returncode == 0, answer.stdout

    def inspect(self, kind: str, *names: str, seconds: float | None = None) -> list[Inspection]:
        """Those of the named containers, images or pods that it can describe."""
        printed = self.ask(kind, "inspect", "--", *names, seconds=seconds)[1] if names else ""
        try:
            found = json.loads(printed) or []
        except ValueError:
            return []
        return found if isinstance(found, list) else [found]  # Podman 4 shows a lone pod bare.

    def image_labels(self, image_id: str, seconds: float | None = None) -> dict[str, str]:
        """Empty for a container made from a folder, or whose image is gone."""
        found = self.inspect("image", image_id, seconds=seconds) if image_id else []
        return labels(found[0]) if found else {}
