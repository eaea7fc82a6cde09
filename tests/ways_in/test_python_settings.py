"""A job's Python settings reach the job, and never gpuwrap's own processes."""

import sys

import pytest
from rig import ways_in
from rig.compose import attached
from rig.machine import SHOW
from rig.processes import eventually
from rig.runtimes import IMAGE
from rig.ways_in import NAME, Request, behind_shims

SETTINGS = ["docker/__init__.py", "json.py", "PYTHONWARNINGS=error", "PYTHONINSPECT=1"]
"""Each is a module of the project's, on PYTHONPATH, or a variable."""


def add_module(machine, name):
    """Write a module into the working folder. It leaves a trace if it is imported."""
    path = machine.folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"open('{machine.folder}/imported', 'w').close()\n")


def was_imported(machine):
    return (machine.folder / "imported").exists()


def apply(machine, setting):
    """Give the machine's later calls one of SETTINGS. Return the variable that does so."""
    if setting.endswith(".py"):
        add_module(machine, setting)
        setting = f"PYTHONPATH={machine.folder}"
    name, value = setting.split("=")
    machine.environment[name] = value
    return {name: value}


def assert_held_and_then_released(machine, docker):
    assert attached(docker.inspect(NAME)) == [0]
    assert not machine.is_free("--pool=0")
    docker("kill", NAME)
    eventually(lambda: machine.is_clean() or was_imported(machine))
    assert not was_imported(machine)


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_job_gets_its_settings_unchanged(machine, setting):
    variables = apply(machine, setting)
    seen = machine.variables("exec")
    assert {name: value for name, value in seen.items() if name.startswith("PYTHON")} == variables
    machine.refusal("-n9", "exec", "true")
    assert machine.run("status").stderr == "" and not was_imported(machine)


@pytest.mark.parametrize(
    ("setting", "way"),
    [
        *((setting, ways_in.prefix) for setting in SETTINGS),
        *((setting, ways_in.compose) for setting in SETTINGS[:2]),
        ("docker/__init__.py", ways_in.shim),
        ("docker/__init__.py", ways_in.script),
        ("docker/__init__.py", ways_in.detach),
    ],
)
def test_a_container_is_launched_and_released(machine, compose, setting, way):
    apply(machine, setting)
    status, said = way(machine, compose, Request()).result()
    assert status == 0 and "Traceback" not in said, said
    assert_held_and_then_released(machine, compose)


@pytest.mark.parametrize("module", SETTINGS[:2])
def test_python_m_gpuwrap_ignores_the_working_folder(machine, docker, module):
    add_module(machine, module)
    machine.program = [sys.executable, "-m", "gpuwrap"]
    status, said = ways_in.prefix(machine, docker, Request()).result()
    assert status == 0, said
    assert_held_and_then_released(machine, docker)


# It has no use for the SDK, whose name its own package has taken.
PROGRAM = f"""
import os, subprocess
import gpuwrap

with gpuwrap.lease() as grant:
    words = ["docker", "run", "-d", "--network=none", "--name={NAME}"]
    words += ["--gpus", "device=" + grant.cards[0].uuid]
    words += [f"--label={{name}}={{value}}" for name, value in grant.labels.items()]
    words += [f"--env={{name}}={{value}}" for name, value in grant.container_environment.items()]
    subprocess.run([*words, "{IMAGE}", "sleep", "600"], check=True)
"""


@pytest.mark.parametrize("setting", [None, "docker/__init__.py", *SETTINGS[2:]])
def test_a_program_that_takes_a_lease_beside_its_own_docker_package(machine, docker, setting):
    add_module(machine, "docker/__init__.py")
    (machine.folder / "train.py").write_text(PROGRAM)
    variables = apply(machine, setting) if setting else {}
    result = machine.command([sys.executable, "train.py"])
    assert (result.returncode, result.stderr) == (0, "")
    for name in variables:  # From here on, only the program's helper can have them.
        del machine.environment[name]
    assert_held_and_then_released(machine, docker)


def test_a_lasting_shim_does_not_keep_its_writers_import_path(machine, docker):
    machine.environment["PYTHONPATH"] = "."
    variables = behind_shims(machine)
    del machine.environment["PYTHONPATH"]
    add_module(machine, "json.py")
    result = machine.command([*docker.launch("--rm", "--gpus=all"), *SHOW], env=variables, cwd="/")
    assert not was_imported(machine)
    assert result.stdout.startswith("GPU-"), result.stderr
