"""The flag tables agree with the installed runtimes' own --help."""

import os
import re
import shutil
import subprocess

import pytest
from rig import require

from gpuwrap import runtimes
from gpuwrap.runtimes.apptainer import grammars as apptainer
from gpuwrap.runtimes.docker import launch as docker
from gpuwrap.runtimes.menu import OWN_OPTIONS
from gpuwrap.runtimes.oci import grammars as oci
from gpuwrap.runtimes.podman import grammars as podman
from gpuwrap.settings import options

ACTIONS = ["exec", "run", "shell", "test", "instance start", "instance run"]
SUBCOMMANDS = {
    "docker": {"run": docker.RUN, "create": docker.RUN, **oci.STARTS},
    "podman": {"run": podman.RUN, "create": podman.RUN}
    | {
        "container " * (name in ("clone", "restore")) + name: g for name, g in podman.STARTS.items()
    },
    "apptainer": dict.fromkeys(ACTIONS, apptainer.RUN),
    "singularity": dict.fromkeys(ACTIONS[:-1], apptainer.RUN),  # Older ones lack the last.
}
TABLES = {
    program: [("", runtimes.get(program).menu.grammar), *grammars.items()]
    for program, grammars in SUBCOMMANDS.items()
}
# One space after the name comes a value's type; a description is further off.
FLAG = re.compile(r"^ {2}(?:-(\w), | {4})--([\w-]+)( \S)?", re.MULTILINE)


def installations(program):
    folders = os.environ["PATH"].split(":")
    installed = {os.path.realpath(p) for f in folders if (p := shutil.which(program, path=f))}
    require(installed, f"{program} is absent")
    return installed


@pytest.mark.parametrize("program", TABLES)
def test_every_documented_flag_is_in_the_table(program):
    for path in installations(program):
        for verb, grammar in TABLES[program]:
            shown = subprocess.run([path, *verb.split(), "--help"], capture_output=True, check=True)
            documented = FLAG.findall((shown.stdout + shown.stderr).decode())
            assert documented, f"found no flags in `{path} {verb} --help`"
            for letter, name, value in documented:
                where = f"--{name} of `{path} {verb}`"
                assert grammar.takes_value.get(name) == bool(value), where
                if letter:
                    assert grammar.takes_value[grammar.short[letter]] == bool(value), where


def test_the_options_called_gpuwraps_own_are_its_own():
    names = {*options.GRAMMAR.takes_value, *options.GRAMMAR.short}
    assert {flag.lstrip("-") for flag in OWN_OPTIONS} <= names
