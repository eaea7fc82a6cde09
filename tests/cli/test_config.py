"""The config files."""

import json

import pytest
from rig.driver import uuid
from rig.machine import SHOW
from rig.processes import eventually

from gpuwrap.errors import Refusal
from gpuwrap.settings import config
from gpuwrap.settings.options import TABLE
from gpuwrap.settings.request import Capability
from gpuwrap.settings.sources import Sources


@pytest.fixture
def own(machine):
    path = machine.folder / ".config/gpuwrap/config.toml"
    path.parent.mkdir(parents=True)
    return path


def count(machine, line, **environment):
    shown = machine.output("--dry-run", *line.split(), env=environment)
    return int(shown.partition("GPUWRAP_COUNT=")[2].split()[0])


def test_config_is_weaker_than_all_but_the_default(machine, own, system_config):
    system_config("gpus = 4")
    assert count(machine, "docker run --gpus all img") == 4
    own.write_text("gpus = 3")
    assert count(machine, "docker run img") == 3
    assert count(machine, "docker run --gpus 2 img") == 2
    assert count(machine, "docker run img", GPUWRAP_GPUS="1") == 1
    assert count(machine, "docker run img", XDG_CONFIG_HOME="/nowhere") == 4


def test_a_configured_pool_never_widens_the_parents(machine, own):
    own.write_text("pool = [2, 3]")
    assert machine.output("exec", *SHOW) == uuid(2)
    assert machine.output("exec", *SHOW, env={"CUDA_VISIBLE_DEVICES": "1"}) == uuid(1)
    assert "allocated no GPU" in machine.refusal("exec", "true", env={"SLURM_JOB_ID": "7"})


def test_a_file_as_people_save_it(machine, own):
    text = "\ufeffCUDA-Version = 12.10\r\n compute_capability=['8.0'] # exact\r\nQuiet = true\r\n"
    own.write_text(
        text + 'pass_env = ["A_*", "B"]\r\ntimeout = " 10 Min "\r\nmodel = ""', newline=""
    )
    found = Sources(machine.environment).settings()
    assert (found.cuda, found.capability) == ((12, 10), Capability(((8, 0),), exact=True))
    assert (found.patterns, found.timeout, found.verbosity) == (("A_*", "B"), 600, -1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"gpu = 2", "unknown key 'gpu' in FILE\nDid you mean gpus?"),
        (b"[defaults]\nzzz = 1", "unknown key 'defaults.zzz' in FILE"),
        (b"gpus = 'lots'", "gpus in FILE: 'lots' is not"),
        (b"optional = 'maybe'", "optional in FILE: 'maybe' is neither"),
        (b"timeout = 1979-05-27", "timeout in FILE is not a string"),
        (b"timeout = 10m", "cannot read FILE: "),
        (b"no-wait = true\nno_wait = false", "FILE sets 'no_wait' twice"),
        (b"state_dir = '/mine'", "FILE cannot set state_dir"),
        (b"[policy]\nmax_gpus_per_user = 99", "FILE cannot set policy.max_gpus_per_user"),
        ("gpus = 2".encode("utf-16"), "FILE: it is not UTF-8"),
        (b"gpus = " + b"[" * 9999, "cannot read FILE"),
        (b"#" * 99999, "at most 64 KiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_key(machine, own, content, message):
    own.write_bytes(content)
    assert message.replace("FILE", str(own)) in machine.refusal("exec", "true")


def test_the_system_file_names_the_state_folder(machine, system_config):
    system_config(f'\ufeffState-Dir="{machine.folder}/ours/ "\r\n')
    machine.hold(env={"GPUWRAP_STATE_DIR": None})
    assert list((machine.folder / "ours").glob("*.lease")) and not machine.state.exists()


@pytest.mark.parametrize(
    "text",
    [
        "state_dir = /srv",
        "state_dir = 3",
        "statedir = '/srv'",
        "max_gpus_per_user = 2",
        "[policy]\nmax_gpus_per_user = 0",
        "[policy]\nmax_reservation = 'long'",
    ],
)
def test_a_bad_system_file_stops_every_launch(machine, system_config, text):
    system_config(text)
    assert config.SYSTEM in machine.refusal("exec", "true", env={"GPUWRAP_STATE_DIR": None})


@pytest.mark.parametrize(
    "typo", ["timeuot = 5", "timeout = 10m", "timeout = 'soon'", "[policy]\nmax_gpus_per_user = 0"]
)
def test_a_typo_stops_launches_but_not_seeing_or_stopping_them(
    one_card, docker, system_config, typo
):
    del one_card.environment["GPUWRAP_STATE_DIR"]
    sound = f'state_dir = "{one_card.state}"  # ours\n'
    system_config(sound)
    running = one_card.output(*docker.launch("-d", "--name=first"), "sleep", "600")
    named = one_card.start(*docker.launch("--name=second"), "true").queued()
    cancelled, killed = (
        one_card.output("--detach", "--name", name, "exec", "true") for name in ("a", "b")
    )
    system_config(sound + typo)
    assert config.SYSTEM in one_card.refusal("exec", "true")

    def despite_it(*words):
        result = one_card.run(*words)
        (line,) = result.stderr.splitlines()
        assert result.returncode == 0 and config.SYSTEM in line, result.stderr
        return result.stdout

    assert len(json.loads(despite_it("status", "--json"))["queue"]) == 3
    assert cancelled in despite_it("cancel", cancelled)
    despite_it("kill", killed)
    assert despite_it("docker", "stop", "second") == "second\n" and named.finish() == 143
    despite_it("docker", "stop", "-t0", running)
    assert one_card.run("wait", cancelled).returncode == 143
    assert "never ran" in despite_it("logs", cancelled)
    eventually(lambda: "first" in despite_it("history", "--csv"))


def test_the_other_keys_of_a_file_with_a_typo_still_count(machine, own):
    own.write_text("pool = [2]\ngpu = 2")
    assert [each["in_pool"] for each in machine.status()["devices"]] == [False, False, True, False]
    assert "'lots' is not" in machine.run("status", env={"GPUWRAP_GPUS": "lots"}).stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("state_dir = /srv/gpu", "/srv/gpu"),
        ('State-Dir: "/srv/gpu', "/srv/gpu"),
        ("# state_dir = '/old'\ntimeout = 10m", None),
        ("state_dir = srv", Refusal),
        ("state_dir = '/a'\nstate_dir = '/b'", Refusal),
    ],
)
def test_an_invalid_file_names_the_state_folder_only_beyond_doubt(
    tmp_path, monkeypatch, text, expected
):
    (tmp_path / "system.toml").write_text(text)
    monkeypatch.setattr(config, "SYSTEM", str(tmp_path / "system.toml"))
    if expected is Refusal:
        with pytest.raises(Refusal, match="cannot read"):
            config.state_dir()
    else:
        assert config.state_dir() == expected


@pytest.mark.parametrize("text", ["timeout = 0", "no_wait = true"])
def test_a_configured_timeout_drops_no_detached_job(one_card, own, text):
    holder = one_card.hold()
    own.write_text(text)
    assert one_card.run("exec", "true").returncode == 75
    patient = one_card.start("--timeout= Never", "exec", "true").queued()
    job = one_card.output("--detach", "exec", "true")
    pipeline = one_card.output("--detach", "pipeline", "sh", "-c", "gpuwrap-exec true")
    eventually(lambda: len(one_card.waiters()) == 3)
    for options, variables in (["--timeout=0"], {}), ([], {"GPUWRAP_NO_WAIT": "1"}):
        assert one_card.run("--detach", *options, "exec", "true", env=variables).returncode == 75
    holder.finish()
    assert patient.finish() == 0
    one_card.output("wait", job, pipeline)


def test_every_option_has_a_key(machine, own):
    keys = [entry.key for entry in TABLE if entry.variable]
    own.write_text("".join(f"{key} = ''\n" for key in keys))
    assert len(keys) == len(TABLE) - 4  # All but --help, --version, --detach and --log.
    assert machine.output("exec", *SHOW) == uuid(0)
