"""`gpuwrap.lease`."""

import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import docker as sdk
import pytest
from rig import CHECKOUT
from rig.driver import card, uuid
from rig.machine import SHOW
from rig.processes import PATIENCE, eventually, kill
from rig.runtimes import script

import gpuwrap


@pytest.fixture
def here(machine, monkeypatch):
    """Make the test's own process a program on the machine."""

    def enter():
        monkeypatch.setattr(os, "environ", dict(machine.environment))
        return machine

    return enter


def program(machine, body):
    return machine.spawn([sys.executable, "-uc", f"import gpuwrap, os, sys\n{body}"])


def children():
    with open(f"/proc/self/task/{os.getpid()}/children") as file:
        return set(map(int, file.read().split()))


def test_the_block_holds_the_cards_that_it_asks_for(machine, here):
    machine.cards([card(0, name="Tesla K80"), card(1), card(2), card(3)])
    here()
    with gpuwrap.lease(gpus=2, model="a100", pool=[0, 2, 3], name="fold 1") as grant:
        assert [(each.uuid, each.label) for each in grant.cards] == [(uuid(2), "2"), (uuid(3), "3")]
        assert (grant.share, grant.environment["CUDA_VISIBLE_DEVICES"]) == (1, "2,3")
        (lease,) = machine.leases().values()
        assert (lease["caller"]["process"]["pid"], lease["caller"]["task"]) == (
            os.getpid(),
            "fold 1",
        )
        assert not machine.is_free("--pool=2,3")
        assert machine.output("exec", *SHOW, env=grant.environment) == uuid(2)
    assert machine.is_clean()


def test_floats_mean_what_was_typed_unless_that_is_lost(here):
    here()
    with gpuwrap.lease(gpus=0.1, compute_capability=7.5, timeout=1e-5) as grant:
        assert grant.environment["GPUWRAP_SHARE"] == "0.1"
    with pytest.raises(gpuwrap.Refusal, match="a string"), gpuwrap.lease(cuda_version=12.10):
        pass


def test_it_shares_the_commands_queue(one_card, here):
    holder = here().hold()
    with pytest.raises(gpuwrap.OutOfTime, match="held by"), gpuwrap.lease(timeout=0):
        pass
    first = program(one_card, "with gpuwrap.lease(): print('in'); input()").queued()
    second = one_card.queue()
    holder.finish()
    assert first.line() == "in" and not second.has_printed()
    first.stdin.write(b"\n")
    assert second.line() == uuid(0)


def test_threads_never_share_a_card(here):
    machine, in_use, all_busy = here(), {}, threading.Barrier(4, timeout=PATIENCE)

    def work(number):
        with gpuwrap.lease(quiet=True) as grant:
            assert in_use.setdefault(grant.cards[0].uuid, number) == number
            all_busy.wait()
            del in_use[grant.cards[0].uuid]

    before = os.listdir("/proc/self/fd")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert machine.is_clean() and os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize(
    "options", [{"gpus": 9}, {"gpus": 0}, {"gpus": "x"}, {"memory": 20}], ids=str
)
def test_a_bad_request_is_a_refusal(here, options):
    machine = here()
    with pytest.raises(gpuwrap.Refusal), gpuwrap.lease(**options):
        pass
    assert machine.is_clean()


def test_an_error_in_the_block_releases(here):
    machine = here()
    with pytest.raises(KeyError), gpuwrap.lease(0.25) as grant:
        raise KeyError
    assert grant.share == 0.25 and machine.is_clean()


def test_a_grant_hands_out_nothing_after_its_block(here):
    here()
    with gpuwrap.lease() as grant:
        pass
    for name in "environment", "container_environment", "device_request", "labels":
        with pytest.raises(gpuwrap.Refusal, match="has ended"):
            getattr(grant, name)


def test_the_lease_is_the_programs_whatever_happens_to_its_agent(one_card, here):
    here()
    before = children()
    with gpuwrap.lease():
        kill(*children() - before)
        assert not one_card.is_free()
    assert one_card.is_free()


def test_a_forked_child_does_not_end_the_lease(one_card):
    body = "with gpuwrap.lease():\n os.fork() or sys.exit(); os.wait(); print('in'); input()"
    parent = program(one_card, body)
    assert parent.line() == "in" and not one_card.is_free()
    kill(parent.pid)
    eventually(one_card.is_clean)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda n: n.name)
def test_an_interrupted_program_leaves_the_queue(one_card, number):
    one_card.hold()
    waiter = program(one_card, "with gpuwrap.lease(): print('in')").queued()
    waiter.send_signal(number)
    assert waiter.wait() == -number
    eventually(lambda: not list(one_card.state.glob("*.wait")))


def test_labelled_containers_keep_the_card_past_the_block(one_card, docker, here):
    here()
    client = sdk.DockerClient(docker.environment["DOCKER_HOST"])
    with gpuwrap.lease(pool="2") as grant:
        started = [
            client.containers.run(
                docker.image,
                ["sleep", "600"],
                detach=True,
                network_mode="none",
                device_requests=[grant.device_request],
                labels=grant.labels,
                environment=grant.container_environment,
            )
            for _ in range(2)
        ]
    seen = docker("exec", started[0].id, "env").splitlines()
    assert {f"NVIDIA_VISIBLE_DEVICES={uuid(2)}", "CUDA_VISIBLE_DEVICES=0"} <= set(seen)
    for container in reversed(started):
        assert not one_card.is_free("--pool=2")
        container.remove(force=True)
    eventually(one_card.is_clean)
    client.close()


def test_mask_attaches_every_card_and_holds_one(machine, here):
    here()
    with gpuwrap.lease(pool="2", mask=True) as grant:
        assert sorted(grant.device_request.device_ids) == sorted(map(uuid, range(4)))
        assert grant.container_environment["CUDA_VISIBLE_DEVICES"] == uuid(2)
        assert machine.is_free("-n3")


def test_a_program_that_uses_it_passes_a_type_check(tmp_path):
    pytest.importorskip("mypy")
    text = "import gpuwrap\nwith gpuwrap.lease(2) as grant:\n    wrong: int = grant.cards[0].uuid\n"
    (tmp_path / "use.py").write_text(text)
    words = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "use.py"]
    report = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert 'has type "str"' in report and "Found 1 error" in report


def example(number):
    page = (CHECKOUT / "docs/python.md").read_text()
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)[number]


@pytest.mark.parametrize(("number", "runs", "cards"), [(0, 1, 2), (2, 10, 1)])
def test_the_manuals_examples_on_the_host(machine, number, runs, cards):
    script(machine.folder / "bin/python", 'echo "trained on $GPUWRAP_GRANTED"')
    result = machine.command([sys.executable, "-c", example(number)], env={"PATH": "bin"})
    assert result.returncode == 0, result.stderr
    trained = [line for line in result.stdout.splitlines() if line.startswith("trained")]
    assert [line.count("GPU-") for line in trained] == [cards] * runs


def test_the_manuals_example_with_docker(one_card, docker):
    job = f'"{docker.image}", "sleep 600", name="job", network_mode="none"'
    one_card.command([sys.executable, "-c", example(1).replace('"IMAGE"', job)]).check_returncode()
    assert not one_card.is_free()
    docker("rm", "-f", "job")
    eventually(one_card.is_clean)


def test_variables_may_be_larger_than_a_pipe(machine, here):
    machine.environment |= {f"MODULE_TABLE_{number}": str(number) * 50_000 for number in range(4)}
    here()
    with gpuwrap.lease() as grant:
        assert grant.cards[0].uuid == uuid(0)
