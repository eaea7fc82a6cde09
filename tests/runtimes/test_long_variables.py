"""A command in a running container holds its cards even where `ps` cuts its variables short."""

import pytest
from rig.processes import eventually

LONG = {"A": "x" * 70_000, "B": "x" * 70_000}
WORK = "tail", "-f", "/dev/null"


def as_options(variables):
    return [f"--env={name}={value}" for name, value in variables.items()]


def start_box(docker, *options):
    docker(*docker.launch("-d", "--name=box", "--gpus=device=0", *options)[1:], "sleep", "600")


@pytest.mark.parametrize("who", ["root", "member"])
@pytest.mark.parametrize(
    "source", ["options", "spaces", "file", "pipe", "passed", "container", "words"]
)
def test_it_is_held_until_it_ends(one_card, docker, user, who, source):
    start_box(docker, *(as_options(LONG) if source == "container" else []))
    lines = "".join(f"{name}={50_000 * 'x'}\n" for name in "ABC")  # Docker takes 64 kB a line.
    (one_card.folder / "long.env").write_text(lines)
    own, options, work = ["-n1"], [], WORK
    how = user(61001) | {"extra_groups": [docker.socket.stat().st_gid]} if who == "member" else {}
    if source == "options":
        options = as_options(LONG)
    elif source == "spaces":  # `docker top` shows these as one.
        options = as_options(dict.fromkeys(LONG, " " * 70_000))
    elif source == "file":
        options = ["--env-file=long.env"]
    elif source == "pipe":
        own_pipe = 'cat long.env | exec "$@"'
        one_card.program = ["sh", "-c", own_pipe, "sh", *one_card.program]
        options = ["--env-file=/dev/stdin"]
    elif source == "passed":
        own += ["--pass-env=A,B"]
        how["env"] = LONG
    elif source == "words":
        work = "sh", "-c", f"{' '.join(WORK)}; :", *LONG.values()
    one_card.output(*own, "docker", "exec", "-d", *options, "box", *work, **how)
    # The keeper has either found the command, or has given its card away.
    eventually(lambda: all(each["container"]["process"] for each in one_card.leases().values()))
    assert not one_card.is_free()
    docker("exec", "box", "killall", "tail")
    eventually(one_card.is_clean)


def test_a_neighbour_whose_variables_can_be_read_holds_nothing(one_card, docker):
    start_box(docker, *as_options(LONG))
    one_card.output("-n1", "docker", "exec", "-d", "box", *WORK)
    eventually(lambda: all(each["container"]["process"] for each in one_card.leases().values()))
    docker("exec", "-d", "box", "sleep", "600")
    assert not one_card.is_free()
    docker("exec", "box", "killall", "tail")
    eventually(one_card.is_clean)
