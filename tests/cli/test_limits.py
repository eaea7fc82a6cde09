"""Input at a stated limit is taken, and input past it is refused, in little memory."""

import json
import os
import resource

import pytest
from rig.planting import LAUNCH, REPORTS

KIB, MIB = 1 << 10, 1 << 20
LONGEST_WORD = 128 * KIB - 1  # Linux's own limit, on an argument and on a variable.


def _cap():
    resource.setrlimit(resource.RLIMIT_AS, (256 * MIB, 256 * MIB))


CAPPED = {"preexec_fn": _cap}


def longest(piece, start=""):
    return start + piece * ((LONGEST_WORD - len(start) - 30) // len(piece))


def dry(*options):
    return "--dry-run", "docker", "run", *options, "img"


@pytest.fixture(autouse=True)
def no_daemon(bare_machine):
    bare_machine.environment["DOCKER_HOST"] = f"unix://{bare_machine.folder}/no-daemon"


@pytest.mark.parametrize(
    ("words", "limit", "message"),
    [
        (lambda n: dry(*["-eA"] * n), 50_000, "more than 50,000 options"),
        (lambda n: dry("-" + "i" * n), 50_000, "more than 50,000 options"),
        (lambda n: (*["-q"] * (n - 1), *dry()), 50_000, "more than 50,000 options"),
        (lambda n: ("--pool", "0," * n, *dry()), 1024, "more than 1024 entries"),
        (lambda n: dry("--gpus", "device=" + ",".join("0" * n)), 1024, "more than 1024"),
        (lambda n: dry(*["--device=nvidia.com/gpu=0"] * n), 1024, "more than 1024"),
        (lambda n: ("--model", "a100,".ljust(n, "x"), *dry()), 500, "longer than 500"),
        (lambda n: ("--compute-capability", "8.0,".ljust(n - 3) + "9.0", *dry()), 500, "than 500"),
        (lambda n: ("drain", "0," * n), 1024, "more than 1024 entries"),
        (lambda n: ("drain", "0", "--reason", "x" * n), 500, "longer than 500"),
        (lambda n: ("reserve", f"--for={n}d"), 366, "a year"),
    ],
)
def test_a_command_line(machine, words, limit, message):
    assert message in machine.refusal(*words(limit + 1), **CAPPED)
    machine.output(*words(limit), **CAPPED)


def test_the_cards_that_one_request_could_use(driverless):
    names = [f"card{at}" for at in range(257)]
    assert "more than 256 GPUs" in driverless.refusal("--pool", ",".join(names), *dry(), **CAPPED)
    assert "COUNT=256" in driverless.output(
        "-nall", "--pool", ",".join(names[1:]), *dry(), **CAPPED
    )


def test_the_programs_own_arguments_have_no_limit(machine):
    words = "sh", "-c", "echo $# ${#1}", "sh", "x" * LONGEST_WORD, *["-i"] * 99_999
    assert machine.output("exec", *words, **CAPPED) == f"100000 {LONGEST_WORD}"


HUGE_VALUES = {
    "count": ("-n", longest("(")),
    "memory": ("--memory", longest(" ", "1") + "x"),
    "duration": ("--timeout", longest("1s ") + "!"),
    "model": ("--model", longest("a.")),
    "pattern": ("--pass-env", longest("*a") + "="),
}
HUGE_LISTS = {
    "gpus": ["--gpus", longest(",0", "device=0")],
    "quotes": ["--gpus", longest('"')],
    "ranges": ["-e", longest("0-999,", "AMD_VISIBLE_DEVICES=")],
    "many ranges": ["--device=amd.com/gpu=0-999"] * 40_000,
}


@pytest.mark.parametrize(
    "words",
    [*((*each, *dry()) for each in HUGE_VALUES.values()), *(dry(*w) for w in HUGE_LISTS.values())],
    ids=[*HUGE_VALUES, *HUGE_LISTS],
)
def test_a_huge_value_gets_a_short_refusal(machine, words):
    assert len(machine.refusal(*words, **CAPPED)) < 1000


def test_a_config_file(machine):
    (path := machine.folder / ".config/gpuwrap/config.toml").parent.mkdir(parents=True)
    path.write_text("gpus = 2".ljust(64 * KIB))
    assert "COUNT=2" in machine.output(*dry(), **CAPPED)
    for size in 64 * KIB + 1, 1 << 40:
        os.truncate(path, size)
        assert "at most 64 KiB" in machine.refusal(*dry(), **CAPPED)
    for text in "a." * 32_000 + "a = 1", "[" + "a." * 32_000 + "a]", "gpus = " + "9" * 64_000:
        path.write_text(text)
        assert str(path) in machine.refusal(*dry(), **CAPPED)


def test_an_env_file_past_its_limit_is_left_to_the_runtime(machine):
    def passed(*files):
        options = [f"--env-file={file}" for file in files]
        words = machine.output(*dry(*options), env={"NCCL_A": "1", "NCCL_B": "1"}, **CAPPED).split()
        assert set(options) <= set(words)
        return [word for word in words if word.startswith("NCCL_")]

    path = machine.folder / "job.env"
    lines = "".join(map("{:05x}\n".format, range(16 * MIB // 7)))
    path.write_text(f"{lines}NCCL_A=file".ljust(16 * MIB))
    assert passed(path) == passed(*[path] * 999) == ["NCCL_B"]
    for size in 16 * MIB + 1, 1 << 40:
        os.truncate(path, size)
        assert passed(path) == []


def test_a_record(untrusted_folder):
    path = untrusted_folder.record("lease", untrusted_folder.live(untrusted_folder.lease))
    path.write_text(path.read_text().ljust(MIB))
    assert untrusted_folder.survives(LAUNCH, **CAPPED)[LAUNCH].stdout == "ran\n"
    path.write_text(path.read_text() + " ")
    assert "at most 1 MiB" in untrusted_folder.survives(*REPORTS, LAUNCH, **CAPPED)[LAUNCH].stderr


@pytest.mark.parametrize("filling", [" ", "[],"], ids=["space", "costly to parse"])
def test_the_records_together(untrusted_folder, filling):
    start = json.dumps(untrusted_folder.live(untrusted_folder.lease))[:-1] + ', "more": ['
    text = (start + filling * ((MIB - len(start) - 3) // len(filling)) + "0]}").ljust(MIB)
    for _ in range(31):
        untrusted_folder.path("lease").write_text(text)
    assert untrusted_folder.survives(LAUNCH, **CAPPED)[LAUNCH].stdout == "ran\n"
    for _ in range(2):
        untrusted_folder.path("lease").write_text(text)
    results = untrusted_folder.survives(*REPORTS, LAUNCH, **CAPPED)
    assert "more than 32 MiB of records" in results[LAUNCH].stderr


def test_the_files_in_the_state_folder(untrusted_folder):
    state = untrusted_folder.machine.state
    for at in range(49_990):
        os.mknod(state / str(at))
    assert untrusted_folder.survives(LAUNCH, **CAPPED)[LAUNCH].stdout == "ran\n"
    for at in range(49_990, 50_000):
        os.mknod(state / str(at))
    results = untrusted_folder.survives(*REPORTS, LAUNCH, **CAPPED)
    assert "more than 50,000 files" in results[LAUNCH].stderr


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 6000), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_long_queue_leaves_the_last_of_the_memory(many_descriptors, untrusted_folder, unshare):
    machine, waiter = untrusted_folder.machine, untrusted_folder.live(untrusted_folder.waiter)
    untrusted_folder.record("lease", untrusted_folder.live(untrusted_folder.lease))
    for _ in range(99):
        untrusted_folder.record("wait", waiter)
    (machine.folder / "meminfo").write_text("MemTotal: 1000 kB\nMemAvailable: 99 kB\n")
    mount = '/bin/mount --bind meminfo /proc/meminfo && exec "$@"'
    machine.prefix = ["/usr/bin/unshare", "--mount", "/bin/sh", "-c", mount, "sh"]
    launch = "-n", "all", "exec", "/bin/true"
    machine.start(*launch).queued()
    assert "100 launches wait already, and memory is short" in machine.refusal(*launch)
    machine.prefix = []
    machine.start(*launch).queued()


def test_the_queue(many_descriptors, untrusted_folder):
    machine, waiter = untrusted_folder.machine, untrusted_folder.live(untrusted_folder.waiter)
    untrusted_folder.record("lease", untrusted_folder.live(untrusted_folder.lease))
    for _ in range(4999):
        untrusted_folder.record("wait", waiter)
    launch = "-n", "all", "exec", "/bin/true"
    last = machine.start(*launch, **CAPPED).queued()
    assert "the queue is full: 5,000" in machine.refusal(*launch, **CAPPED)
    status = untrusted_folder.survives(*REPORTS, **CAPPED)["status", "--json"]
    assert len(json.loads(status.stdout)["queue"]) == 5000
    last.end()
    assert "in time" in machine.refusal("-q", "--timeout=0.5", *launch, status=75, **CAPPED)
