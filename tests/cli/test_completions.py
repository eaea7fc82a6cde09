"""--help, the man page and the completions, which all come from the same two tables."""

import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from rig import CHECKOUT, require
from rig.runtimes import script
from rig.tmux import Terminal

from gpuwrap.cli.commands import SUBCOMMANDS
from gpuwrap.settings.options import TABLE

COMPLETIONS = CHECKOUT / "completions"
BASH_COMPLETION = "/usr/share/bash-completion/bash_completion"

# Each loads our script as an installed file is loaded, and gives `podman` a completion that
# offers "after-" and the word before, so that the line shows what that completion was given.
SETUP = {
    "bash": f"""
        mkdir -p own/completions; cp {COMPLETIONS}/gpuwrap.bash own/completions/gpuwrap
        BASH_COMPLETION_USER_DIR=$PWD/own; . {BASH_COMPLETION}
        _podman() {{ COMPREPLY=("after-${{COMP_WORDS[COMP_CWORD - 1]##*/}}-$COMP_CWORD"); }}
        complete -F _podman podman
    """,
    "zsh": f"""
        mkdir own; cp {COMPLETIONS}/_gpuwrap own; fpath=($PWD/own $fpath)
        autoload -U compinit; compinit -u -D; bindkey -e
        _podman() {{ compadd after-${{words[CURRENT - 1]:t}}-$((CURRENT - 1)); }}
        compdef _podman podman
    """,
    "fish": f"""
        set fish_complete_path {COMPLETIONS}; set fish_autosuggestion_enabled 0
        function offer
            set -l words (commandline -opc); echo after-(basename $words[-1])-(count $words)
        end
        complete -c podman -f -a '(offer)'
    """,
}
OPTIONS = {"bash": ["--norc"], "zsh": ["-f"], "fish": ["--no-config"]}
LINES = {
    "stat": "status",
    "--compute": "--compute-capability",
    "-n 2 pod": "podman",
    "--gpus=a100:2 hist": "history",
    "status --prom": "--prometheus",
    "--pool 0 history --si": "--since",
    "doctor appt": "apptainer",
    "shim some-fo": "some-folder/",
    "podman ": "after-podman-1",
    "-n 2 podman run ": "after-run-2",
    "-n gpu:p100:1 --pool=0,1 -q podman run --rm x ": "after-x-4",
    "--model status bin/podman run ": "after-run-2",
    "exec podman ps ": "after-ps-2",
    "exec -n 2 podman ps ": "after-ps-2",
    "pipeline some-eng": "some-engine",
    "--model stat": "stat",
}


def test_the_files_are_what_the_tables_give():
    generated = runpy.run_path(str(CHECKOUT / "tools/generate.py"))["files"]()
    for name, content in generated.items():
        assert (CHECKOUT / name).read_text() == content, "run tools/generate.py"


@pytest.mark.parametrize("shell", SETUP)
def test_completion_in_a_real_shell(bare_machine, shell):
    require(shutil.which(shell), f"{shell} is absent")
    require(shell != "bash" or os.path.exists(BASH_COMPLETION), "bash-completion is absent")
    folder = bare_machine.folder
    (folder / "some-folder").mkdir()
    for name in "podman", "some-engine":
        script(folder / "bin" / name, "true")
    (folder / "setup").write_text(SETUP[shell])
    path = f"{folder}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    terminal = Terminal(bare_machine, [shell, *OPTIONS[shell]], (160, 50), {"PATH": path})
    terminal.type("source setup; echo is-$status$HOME'ready'", "Enter")
    terminal.shows(f"{folder}ready")

    completed = {}
    for number, line in enumerate(LINES):
        terminal.type(f"gpuwrap {line}", "Tab")
        terminal.type(f" end{number}.")
        before = terminal.shows(f" end{number}.").partition(f" end{number}.")[0]
        completed[line] = before.split()[-1]
        terminal.press("C-u", "C-l")
    expected = LINES | ({"shim some-fo": "some-folder"} if shell == "zsh" else {})
    assert completed == expected


def test_the_man_page_has_every_option_and_command(bare_machine):
    require(shutil.which("man"), "man is absent")
    result = bare_machine.command(["man", "--warnings", "-l", CHECKOUT / "man/gpuwrap.1"])
    assert (result.returncode, result.stderr) == (0, "")
    own = [entry for command in SUBCOMMANDS.values() for entry in command.options]
    for entry in [entry for entry in (*TABLE, *own) if entry.name != "help"]:
        assert f"--{entry.name}" in result.stdout and entry.variable in result.stdout
    assert all(f"gpuwrap {name}" in result.stdout for name in SUBCOMMANDS)


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_each_command_has_its_own_help(bare_machine, name):
    text = bare_machine.output(name, "--help")
    assert text.startswith(f"usage: gpuwrap [OPTIONS] {name}")
    assert all(f"--{entry.name} " in text for entry in SUBCOMMANDS[name].options)
    assert max(map(len, text.splitlines())) < 80


def test_the_wheel_ships_completions_and_the_man_page_where_the_system_looks(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        shipped = {name.partition(".data/data/")[2] for name in wheel.namelist()}
    assert shipped - {""} == {
        "lib/tmpfiles.d/gpuwrap.conf",
        "share/bash-completion/completions/gpuwrap",
        "share/fish/vendor_completions.d/gpuwrap.fish",
        "share/man/man1/gpuwrap.1",
        "share/zsh/site-functions/_gpuwrap",
    }
