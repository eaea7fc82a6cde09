"""Where a path really leads, and whether it leads elsewhere for the rest of the machine."""

import os
import re
from typing import NamedTuple

from gpuwrap.system import processes

_NETWORK = (
    r"nfs4?|cifs|smb3|afs|9p|beegfs|ceph|gpfs|lustre|panfs|wekafs|virtiofs|gfs2|ocfs2"
    r"|fuse\.(ceph-fuse|glusterfs|rclone|s3fs|sshfs)"
)
_LOCAL = "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay", "tmpfs"


class Place(NamedTuple):
    """Where a path leads in one process's view of the mounts."""

    device: str
    path: str
    """From the top of its file system."""
    kind: str

    @property
    def is_on_a_network(self) -> bool:
        return bool(re.fullmatch(_NETWORK, self.kind))

    @property
    def is_local(self) -> bool:
        """Whether its file system is known to be one that only this machine has mounted."""
        return self.kind in _LOCAL


def table(entry: int | str) -> str:
    return os.fsdecode(processes.read(entry, "mountinfo"))


def place(path: str, mountinfo: str) -> Place | None:
    """A mount hides the earlier ones at and below its own point, so the last that fits counts."""
    found = None
    for line in filter(None, mountinfo.split("\n")):
        fields, _, rest = line.partition(" - ")
        device, root, point = map(_unescape, fields.split(" ")[2:5])
        # The root can be listed after what was mounted in it before a pivot, and hides nothing.
        if f"{path}/".startswith(f"{point.rstrip('/')}/") and not (found and point == "/"):
            inside = os.path.normpath(os.path.join(root, os.path.relpath(path, point)))
            found = Place(device, inside, rest.partition(" ")[0])
    return found


def is_private(path: str, environment: dict[str, str]) -> bool:
    """Whether a service or a batch job has been given a folder of its own in place of `path`.

    A container does not count. It has a root of its own too, and stands for a whole machine.
    """
    path = os.path.realpath(path)
    if not (ours := place(path, own := table("self"))):
        return False
    # These parts of a path give it away even where PID 1 is hidden, or is the job's own.
    signs = ["/systemd-private-"]
    if job := environment.get("SLURM_JOB_ID"):
        signs.append(f"/{job}/.{job}/")
    if scratch := environment.get("_CONDOR_SCRATCH_DIR", "").rstrip("/"):
        signs.append(f"/{os.path.basename(scratch)}{path}")
    if ours.path != path and any(sign in ours.path for sign in signs):
        return True
    init = table(1)
    if init in (own, ""):
        return False
    return place("/", init) == place("/", own) and place(path, init) != ours


def _unescape(field: str) -> str:
    if "\\" not in field:
        return field
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
