"""gpuwrap's own options, and bad input."""

import hashlib
import json

import pytest
from rig import CHECKOUT
from rig.driver import uuid
from rig.runtimes import script

from gpuwrap import __version__
from gpuwrap.runtimes import pass_env
from gpuwrap.settings.options import TABLE
from gpuwrap.settings.request import parse_count
from gpuwrap.settings.units import parse_duration


@pytest.fixture
def tripwire(machine):
    """Runtimes that only log their arguments, to show that nothing was started."""
    mark = f'echo "$0" "$@" >> {machine.folder}/ran'
    for name in "podman", "apptainer", "sudo":
        script(machine.folder / "bin" / name, mark)
    # gpuwrap asks a `docker` that is a script for its version and its socket, which starts nothing.
    context = json.dumps([{"Endpoints": {"docker": {"Host": f"unix://{machine.folder}/sock"}}}])
    answers = f"case $1 in --version) ;; context) echo '{context}' ;; *) {mark} ;; esac"
    script(machine.folder / "bin/docker", answers)
    machine.environment["PATH"] = f"{machine.folder}/bin"
    return machine.folder / "ran"


@pytest.mark.parametrize(
    ("line", "environment", "message"),
    [
        ("", {}, "no command given"),
        ("--gpu 2 docker run img", {}, "unknown option '--gpu'\nDid you mean --gpus?"),
        ("--bogus=1 docker ps", {}, "unknown option '--bogus'"),
        ("-n", {}, "needs a value"),
        ("-n two docker run img", {}, "-n: 'two' is not"),
        ("-n -1 docker run img", {}, "-n: '-1' is not"),
        ("-n ² docker run img", {}, "is not"),
        (f"-n {'9' * 5000} docker run img", {}, "...' is not"),
        ("-n 0,1 docker run img", {}, "use --pool"),
        ("docker run img", {"GPUWRAP_GPUS": "lots"}, "GPUWRAP_GPUS: 'lots'"),
        ("docker run -e GPUWRAP_GPUS=lots img", {}, "-e GPUWRAP_GPUS: 'lots'"),
        ("docker run -e GPUWRAP_GPU=2 img", {}, "unknown setting -e 'GPUWRAP_GPU'"),
        ("docker run img", {"GPUWRAP_NO_WAIT": "perhaps"}, "neither true nor false"),
        ("--timeout soon docker run img", {}, "is not a duration"),
        ("--timeout -5 docker run img", {}, "is not a duration"),
        ("--timeout nan docker run img", {}, "is not a duration"),
        ("--pass-env A=secret docker run img", {}, "without values"),
        ("--pool 0,x docker run img", {}, "--pool: 'x' is neither"),
        ("--pool 0,7 docker run img", {}, "'7' is out of range"),
        ("--pool 0;1 docker run img", {}, "'0;1' is neither"),
        (f"--pool {'0,' * 2000} docker run img", {}, "more than 1024 entries"),
        ("--pool \x1b[2J docker run img", {}, r"'\x1b[2J'"),
        ("-n 5 docker run img", {}, "-n 5 asks for 5 GPUs of a pool of 4\n  0  NVIDIA A100"),
        ("--pool 1 docker run --gpus device=0 img", {}, "names GPU 0, which is outside the pool"),
        ("podman run --device nvidia.com/gpu=9 img", {}, "'9' is out of range"),
        ("python train.py", {}, "exec COMMAND"),
        ("sudo docker run img", {}, "sudo gpuwrap --pool"),
        ("status --promethues", {}, "See gpuwrap status --help"),
        ("exec", {}, "Write: gpuwrap exec COMMAND"),
        ("exec -n 9 /bin/true", {}, "asks for 9 GPUs"),
        ("resume 0 now", {}, "takes one argument"),
        ("podman compose up", {}, "`podman compose up` is not supported"),
        ("apptainer instance start img", {}, "needs a name after the image"),
        ("docker -H ssh://node run img", {}, "remote Docker daemon"),
        ("docker run img", {"DOCKER_HOST": "tcp://node:2375"}, "DOCKER_HOST selects the remote"),
        ("docker --context gone run img", {}, "context 'gone'"),
        ("podman --remote run img", {}, "remote mode"),
        ("podman -c node run img", {}, "remote mode"),
        ("podman run img", {"CONTAINER_HOST": "ssh://node"}, "remote mode"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_one_message_and_starts_nothing(
    machine, tripwire, line, environment, message
):
    assert message in machine.refusal(*line.split(), env=environment)
    assert not tripwire.exists() and machine.is_clean()


def test_a_missing_runtime_is_reported_before_any_wait(one_card):
    one_card.hold()
    for words in ["docker", "run", "img"], ["docker", "ps"], ["/no/podman", "run", "img"]:
        assert "command not found" in one_card.refusal(*words, status=127, env={"PATH": "/no"})


def test_the_daemon_is_chosen_as_the_client_chooses_it(machine, docker):
    docker_host = docker.environment["DOCKER_HOST"]
    config = machine.folder / ".docker"
    for name, host in {"near": docker_host, "far": "ssh://node"}.items():
        folder = config / "contexts/meta" / hashlib.sha256(name.encode()).hexdigest()
        folder.mkdir(parents=True)
        meta = {"Name": name, "Metadata": {}, "Endpoints": {"docker": {"Host": host}}}
        (folder / "meta.json").write_text(json.dumps(meta))
    (config / "config.json").write_text('{"currentContext": "far"}')
    launch = [*docker.launch("-d"), "sleep", "600"]

    assert "the context 'far'" in machine.refusal(*launch, env={"DOCKER_HOST": None})
    machine.output(*launch)
    machine.output(*launch, env={"DOCKER_HOST": None, "DOCKER_CONTEXT": "near"})
    machine.output("docker", "-c", "near", *launch[1:], env={"DOCKER_HOST": None})
    places = [lease["container"]["place"] for lease in machine.leases().values()]
    assert places == [str(docker.socket)] * 3


@pytest.mark.parametrize(
    "line",
    ["docker ps -a", "-q podman pull img", "docker run --rm --help", "apptainer --version"],
)
def test_other_subcommands_pass_through_with_no_driver_and_no_lock(machine, tripwire, line):
    machine.cards(4, crash=1)
    machine.output(*line.split())
    assert tripwire.read_text() == f"{machine.folder}/bin/{line.removeprefix('-q ')}\n"
    assert not machine.state.exists()


def test_a_dry_run_of_a_pass_through_runs_nothing(machine, tripwire):
    assert (
        machine.output("docker", "rm", "a b", env={"GPUWRAP_DRY_RUN": "Yes"}) == "docker rm 'a b'"
    )
    assert not tripwire.exists()


@pytest.mark.parametrize(
    ("line", "environment", "count"),
    [
        ("docker run img", {}, 1),
        ("docker run --gpus all img", {}, 1),
        ("docker run --gpus 2 img", {"GPUWRAP_GPUS": ""}, 2),
        ("docker run --gpus 2 img", {"GPUWRAP_GPUS": "3"}, 3),
        ("-n4 docker run --gpus device=0 img", {"GPUWRAP_GPUS": "3"}, 4),
        ("--gpus=4 docker run -ie GPUWRAP_GPUS=2 img", {}, 2),
        ("-qn 4 -- docker run -e GPUWRAP_GPUS img", {"GPUWRAP_GPUS": "3"}, 3),
        ("docker run -e GPUWRAP_GPUS=all -e GPUWRAP_POOL=1,2 img", {}, 2),
        ("apptainer run --env A=1,GPUWRAP_GPUS=0 img", {}, 0),
    ],
)
def test_the_strongest_request_wins(machine, line, environment, count):
    assert f"GPUWRAP_COUNT={count} " in machine.output("--dry-run", *line.split(), env=environment)


def test_an_option_beats_the_variable_of_its_opposite(one_card):
    holder = one_card.hold()
    one_card.refusal("exec", "true", env={"GPUWRAP_NO_WAIT": " TRUE\r"}, status=75)
    one_card.refusal("--no-wait", "exec", "true", env={"GPUWRAP_TIMEOUT": "1h"}, status=75)
    one_card.queue("--no-wait=false", env={"GPUWRAP_NO_WAIT": "1"}).kill()
    waiter = one_card.queue("-v", "--timeout=1h", env={"GPUWRAP_NO_WAIT": 1, "GPUWRAP_QUIET": 1})
    holder.finish()
    waiter.says(f"holds GPU 0 ({uuid(0)})")


@pytest.mark.parametrize(
    ("options", "noted"), [([], True), (["-q"], False), (["-n1"], False), (["--pool=2"], False)]
)
def test_a_narrowed_all_is_noted(machine, options, noted):
    message = machine.run(*options, "--dry-run", "docker", "run", "--gpus", "all", "img").stderr
    line = (
        "gpuwrap: --gpus all gets 1 of the pool's 4 GPUs; for more, use gpuwrap -n COUNT or -n all"
    )
    assert message == (f"{line}\n" if noted else "")


def test_exec_of_a_container_runtime_is_warned_about(machine, tripwire):
    assert "does not inherit" in machine.run("exec", "docker", "run", "img").stderr


def test_help_and_version(machine):
    assert machine.output("--version") == f"gpuwrap {__version__}"
    text = machine.output("-h")
    assert all(f"--{entry.name} " in text and entry.variable in text for entry in TABLE)
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(("text", "size"), [("2", 2), (" 02\r\n", 2), ("ALL", None), ("0", 0)])
def test_counts(text, size):
    assert parse_count(text, "-n").size == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), (".5", 0.5), ("250ms", 0.25), ("10 Min", 600), ("1h 30m", 5400), ("2d\r", 172800)],
)
def test_durations(text, seconds):
    assert parse_duration(text, "--timeout") == seconds


def test_the_manual_has_every_option_and_whitelisted_variable():
    manual = "".join(page.read_text() for page in CHECKOUT.glob("docs/*.md"))
    words = [f"--{entry.name}" for entry in TABLE]
    assert [word for word in [*words, *pass_env.DEFAULT] if word not in manual] == []


@pytest.mark.parametrize(("typed", "meant"), [("stauts", "status"), ("Dokcer", "docker")])
def test_a_mistyped_command_gets_a_suggestion(machine, typed, meant):
    assert f"Did you mean {meant}?" in machine.refusal(typed)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("queue", "gpuwrap status"),
        ("ps", "gpuwrap status"),
        ("submit job.sh", "gpuwrap --detach"),
        ("run --gpus 1 -- train", "gpuwrap -n 1 exec"),
        ("--gres=gpu:2 exec train", "-n gpu:2"),
        ("--gpu-ids 1,3 exec train", "--pool 1,3"),
        ("docker -n 2 run image", "Put it before the runtime"),
        ("apptainer --gpus 2 exec image true", "Put it before the runtime"),
        ("-n 2 docker ps", "-n would be ignored"),
        ("--model a100 docker stop box", "--model would be ignored"),
        ("status -n 2", "-n would be ignored"),
        ("--log out exec true", "--detach"),
        ("wait 1234", "is not the id of one job"),
    ],
)
def test_a_first_guess_is_told_the_right_form(machine, line, hint):
    assert hint in machine.refusal(*line.split())


def test_help_is_a_command_too(machine):
    assert machine.output("help") == machine.output("--help")
    assert machine.output("help", "wait") == machine.output("wait", "--help")


def test_miniwdl_may_keep_its_request_before_a_version_check(machine, apptainer):
    assert "version" in machine.output("-n", "0.5", "apptainer", "--version")
