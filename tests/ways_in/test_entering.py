"""Whether `docker exec` asks for cards does not depend on the way in."""

import pytest
from rig.driver import uuid
from rig.machine import SHOW
from rig.ways_in import behind_shims, in_script

ENTER = ["docker", "exec", "box", *SHOW]
REQUESTS = {
    "gpus": "1",
    "memory": "10G",
    "model": "a100",
    "compute-capability": "8.0",
    "cuda-version": "12",
}


@pytest.fixture(autouse=True)
def box(docker):
    docker(*docker.launch("-d", "--name=box", "--gpus=all")[1:], "sleep", "600")


def variable(option):
    return "GPUWRAP_" + option.upper().replace("-", "_")


def printed(result):
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def by_option(machine, option, value):
    return machine.run(f"--{option}={value}", *ENTER)


def by_variable(machine, option, value):
    return machine.run(*ENTER, env={variable(option): value})


def by_variable_behind_a_shim(machine, option, value):
    return machine.command(ENTER, env=behind_shims(machine) | {variable(option): value})


def by_variable_in_a_pipeline(machine, option, value):
    return machine.run("pipeline", *in_script("env", f"{variable(option)}={value}", *ENTER))


@pytest.mark.parametrize(
    "ask", [by_option, by_variable, by_variable_behind_a_shim, by_variable_in_a_pipeline]
)
def test_the_callers_own_request_makes_it_a_launch(one_card, ask):
    granted = {option: printed(ask(one_card, option, value)) for option, value in REQUESTS.items()}
    assert granted == dict.fromkeys(REQUESTS, uuid(0))


def test_the_options_that_a_shim_has_stored_do_not(machine):
    options = [f"--{option}={value}" for option, value in REQUESTS.items()]
    variables = {variable(option): value for option, value in REQUESTS.items()}
    assert printed(machine.command(ENTER, env=behind_shims(machine, *options))) == ""
    assert machine.output(*options, "pipeline", *in_script(*ENTER)) == ""
    assert machine.output("pipeline", *in_script(*ENTER), env=variables) == ""


def test_a_config_file_does_not(machine):
    config = machine.folder / ".config/gpuwrap/config.toml"
    config.parent.mkdir(parents=True)
    lines = [f'{option.replace("-", "_")} = "{value}"\n' for option, value in REQUESTS.items()]
    config.write_text("".join(lines))
    assert machine.output(*ENTER) == ""
    assert printed(machine.command(ENTER, env=behind_shims(machine))) == ""
