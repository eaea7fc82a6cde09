"""The name of a detached job's log, in which `%j`, `%x` and `%%` mean what they do to Slurm."""

import os
import re

DEFAULT = "gpuwrap-%j.out"

_LONGEST_NAME = 200
"""In bytes. A file's whole name may have 255."""


def expand(template: str, job_id: str, name: str) -> str:
    """Fill in a job's id and name. Any other `%` stays as it is."""
    values = {"%j": job_id, "%x": _as_file_name(name), "%%": "%"}
    return re.sub("%[jx%]", lambda found: values[found[0]], template)


def _as_file_name(name: str) -> str:
    """A job's name, changed so that it cannot lead to another folder."""
    plain = "".join(each if each.isprintable() and each != "/" else "_" for each in name)
    short = os.fsencode(plain)[:_LONGEST_NAME].decode(errors="ignore")
    return short if short.strip(".") else "_" * max(len(short), 1)
