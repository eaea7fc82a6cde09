"""A flag that gpuwrap's tables lack is looked up in the runtime's own --help."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from rig.driver import uuid
from rig.machine import SHOW
from test_flag_tables import TABLES, installations

from gpuwrap.flags import Grammar
from gpuwrap.runtimes.client import Client
from gpuwrap.runtimes.help_text import HelpText

NEW = """\
  -Y, --new-switch                  Like --new-value, but
                                    --new-switch string is not how to write it
  -Z, --new-value string            Some text
      --new-maybe string[="auto"]   Its value is optional
      --new-level count             More each time
      --new-file FILE               Read FILE
      --new-quoted fast             A switch that quotes the word fast
      --model string                Spelled as one of gpuwrap's own
"""
BANNER = "[site] Welcome. Try:\n      --new-switch VALUE   as you like\n"
# It reads options as the real one would, and passes on all but the new ones.
RELEASE = f"""#!{sys.executable} -IS
import os, sys
words, kept = sys.argv[1:], []
with open(os.path.join(os.path.dirname(__file__), "calls"), "a") as calls:
    print(*words, file=calls)
if words[-2:] == ["--help", "--new-file"]:
    sys.exit("flag needs an argument: --new-file")
if "--help" in words:
    asked = [REAL, *(w for w in words[: words.index("--help") + 1] if w[:6] != "--new-")]
    import subprocess
    shown = subprocess.check_output(asked, text=True)
    if (len(asked) == 2) == IS_GLOBAL:
        shown = shown.replace("Options:\\n", "Options:\\n" + {NEW!r}, 1)
    sys.exit(print({BANNER!r} + shown))
while words:
    word = words.pop(0)
    if word in ("--new-value", "--new-file", "--model", "-Z", "-YZ"):
        words.pop(0)
    elif word == "--new-maybe=true":
        sys.exit("invalid argument for --new-maybe")
    elif not word.startswith(("--new-", "-Y", "-Z")):
        kept.append(word)
os.execv(REAL, [REAL, *kept])
"""


def upgrade(machine, name, *, is_global=False):
    """Put a newer release first on PATH. Returns a function that lists its calls."""
    path = machine.folder / "newer" / name
    path.parent.mkdir()
    text = RELEASE.replace("REAL", repr(shutil.which(name)))
    path.write_text(text.replace("IS_GLOBAL", str(is_global)))
    path.chmod(0o755)
    machine.environment["PATH"] = f"{path.parent}:{os.environ['PATH']}"
    return lambda: path.with_name("calls").read_text().splitlines()


def launch(runtime, *options):
    return runtime.launch("--gpus=all", *options)


@pytest.mark.parametrize(
    "flags",
    [
        "--new-switch",
        "--new-value --gpus",
        "--new-maybe",
        "--new-level",
        "--new-file x",
        "--model x",
        "-Y",
        "-YZ x",
        "-Zx",
    ],
)
def test_the_image_is_found_after_a_new_flag(machine, docker, flags):
    upgrade(machine, "docker")
    assert machine.output("--pool=2", *launch(docker, *flags.split()), *SHOW) == uuid(2)


@pytest.mark.parametrize("is_global", [False, True])
def test_every_runtime_is_asked(machine, runtime, is_global):
    calls = upgrade(machine, runtime.name, is_global=is_global)
    flags = ["--new-value", "run", "--new-maybe", "-Y"]
    words = [runtime.name, *flags, *launch(runtime)[1:]] if is_global else launch(runtime, *flags)
    assert machine.output("--pool=2", *words, *SHOW) == uuid(2)
    assert any(shlex.join(flags) in call for call in calls())


def test_podmans_new_global_flag_may_follow_the_subcommand(machine, podman):
    calls = upgrade(machine, "podman", is_global=True)
    assert machine.output(*launch(podman, "--new-value", "x"), *SHOW) == uuid(0)
    assert any(call.startswith("--new-value=x ") for call in calls())


def test_start_waits_for_the_container_after_a_new_flag(one_card, oci_runtime):
    one_card.output(
        oci_runtime.name, "create", "--network=none", "--name=kept", oci_runtime.image, "true"
    )
    upgrade(one_card, oci_runtime.name)
    one_card.hold()
    one_card.refusal("--no-wait", oci_runtime.name, "start", "--new-switch", "kept", status=75)
    result = one_card.run("--no-wait", oci_runtime.name, "start", "--new-value", "kept", "absent")
    assert result.returncode != 75 and "absent" in result.stderr


def test_a_shim_asks_too(machine, docker):
    upgrade(machine, "docker")
    machine.output("--pool=2", "shim", "shims")
    words = ["shims/docker", *launch(docker, "--new-value", "x")[1:], *SHOW]
    assert machine.command(words).stdout.strip() == uuid(2)


@pytest.mark.parametrize("flag", ["--new-typo", "-X", "--new-quoted"])
def test_a_flag_that_the_help_does_not_settle_is_refused(machine, docker, flag):
    upgrade(machine, "docker")
    said = machine.refusal(*launch(docker, "--new-switch", flag), "true")
    assert f"cannot tell whether '{flag}'" in said and not docker.containers()


def test_known_flags_cost_no_question(machine, podman):
    calls = upgrade(machine, "podman")
    (machine.folder / "newer/docker").write_text('#!/bin/sh\nexec podman "$@"\n')
    (machine.folder / "newer/docker").chmod(0o755)
    machine.output("--dry-run", "docker", "--syslog", *launch(podman, "--replace")[1:])
    assert "--version" in calls() and set(calls()).isdisjoint(["--help", "run --help"])


@pytest.mark.parametrize("program", TABLES)
def test_the_help_of_each_installed_runtime_is_read_as_the_tables_have_it(program):
    for path in installations(program):
        for verb, table in TABLES[program]:
            help_text = HelpText(Client(path, [], dict(os.environ)))
            read = help_text.extend(Grammar(), tuple(verb.split()))
            shown = subprocess.check_output([path, *verb.split(), "--help"], text=True)
            lines = shown.partition("Options:\n")[2].partition("Examples:")[0].splitlines()
            listed = [line for line in lines if line.startswith(("  -", "      --"))]
            assert len(read.takes_value) == len(listed) > 0, (path, verb)
            assert read.takes_value.items() <= table.takes_value.items(), (path, verb)
            for letter, name in read.short.items():
                assert table.takes_value[table.short[letter]] == read.takes_value[name]
