"""The text of --help."""

import textwrap

from gpuwrap.cli.options import TABLE, Entry

_COLUMN = 26
_PAGE = """\
usage: gpuwrap [OPTIONS] docker|podman|apptainer|singularity ARGS...
       gpuwrap [OPTIONS] exec COMMAND...
       gpuwrap [OPTIONS] status

Wait for free GPUs, run a container or a program on just those, and release
them when it ends. Subcommands that launch nothing, such as `docker ps`, pass
through untouched. `status` lists the GPUs, who holds them and who waits.

options:
{options}

Each variable sets its option's default. Given to the container, as in
`docker run -e GPUWRAP_GPUS=2`, it beats the option. GPUWRAP_STATE_DIR names
the folder that all users share (default: /var/tmp/gpuwrap).

exit status: the command's own; 75 no GPU in time; 125 gpuwrap refused;
126 and 127 as in a shell."""


def text() -> str:
    return _PAGE.format(options="\n".join(map(_describe, TABLE)))


def _describe(entry: Entry) -> str:
    letter = f"-{entry.letter}, " if entry.letter else "    "
    names = f"  {letter}--{entry.name} {entry.value}"
    summary = f"{entry.summary} [{entry.variable}]" if entry.variable else entry.summary
    lines = textwrap.wrap(summary, 79 - _COLUMN, break_on_hyphens=False)
    first = [names] if len(names) > _COLUMN - 2 else [names.ljust(_COLUMN) + lines.pop(0)]
    return "\n".join([*first, *(" " * _COLUMN + line for line in lines)])
