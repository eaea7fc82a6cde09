"""What SELinux lets containers do."""

from contextlib import suppress

_FOLDER = "/sys/fs/selinux"


def denies_devices() -> bool:
    """Whether a container with the usual label is kept from opening the host's device nodes."""
    return _first_word("enforce") == "1" and _first_word("booleans/container_use_devices") == "0"


def _first_word(name: str) -> str:
    with suppress(OSError), open(f"{_FOLDER}/{name}") as file:
        return file.read().strip().partition(" ")[0]
    return ""
