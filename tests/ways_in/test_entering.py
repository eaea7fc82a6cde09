"""Whether `docker exec` asks for cards does not depend on the way in."""

import pytest
from rig.driver import uuid
from rig.machine import HOLD, SHOW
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


def test_a_config_file_does_not_behind_a_shim(machine):
    config = machine.folder / ".config/gpuwrap/config.toml"
    config.parent.mkdir(parents=True)
    lines = [f'{option.replace("-", "_")} = "{value}"\n' for option, value in REQUESTS.items()]
    config.write_text("".join(lines))
    assert machine.output(*ENTER) == uuid(0)
    assert printed(machine.command(ENTER, env=behind_shims(machine))) == ""


def test_the_prefix_alone_asks_for_a_card_as_it_does_for_run(machine):
    commands = [machine.start("docker", "exec", "-i", "box", *HOLD) for _ in range(2)]
    assert {each.line() for each in commands} == {uuid(0), uuid(1)}
    machine.refusal("--no-wait", "--pool=0,1", *ENTER, status=75)
    assert machine.output("--no-wait", "--pool=0,1", "-n0", *ENTER) == ""
    assert printed(machine.command(ENTER, env=behind_shims(machine))) == ""


def test_the_prefix_alone_takes_nothing_more_of_a_container_with_a_lease(one_card, docker):
    one_card.output(*docker.launch("-d", "--name=own"), "sleep", "600")
    commands = [one_card.start("docker", "exec", "-i", "own", *HOLD) for _ in range(2)]
    assert [each.line() for each in commands] == [uuid(0)] * 2
    assert len(one_card.leases()) == 1


def test_the_prefix_alone_leaves_the_runtime_its_own_answers(machine):
    assert "Usage" in machine.output("docker", "exec", "-i", "--help")
    absent = machine.run("docker", "exec", "absent", "true")
    assert absent.returncode == 1 and "gpuwrap" not in absent.stderr


def test_a_request_in_an_env_file_makes_it_a_launch(machine):
    (machine.folder / "job.env").write_text("GPUWRAP_GPUS=2\n")
    line = ["docker", "exec", "--env-file", "job.env", "box", *SHOW]
    assert printed(machine.command(line, env=behind_shims(machine))) == f"{uuid(0)},{uuid(1)}"
