"""What is measured of real jobs on the stand-in driver, and whom it is booked to."""

import re
import shlex

import pytest
from rig import amd, driver
from rig.driver import GIB, card
from rig.loads import HOLD
from rig.machine import GPUWRAP, SAMPLER
from rig.processes import eventually, kill, stop
from rig.sampling import await_samples, card_use, measured, rows, sample_quickly

from gpuwrap.ledger import files

CARD, OTHER = driver.uuid(0), driver.uuid(1)


@pytest.fixture
def node(one_card):
    sample_quickly(one_card)
    return one_card


def start(machine, name, *phases, options=(), card=None, **more):
    words = machine.load.command(*phases, card=card)
    job = machine.start(f"--name={name}", *options, "exec", *words, **more)
    job.line()
    return job


def settles(machine, name, peak, percent):
    """Wait for the mean to come near `percent`. The job's idle start keeps it just below."""

    def is_near():
        found = measured(machine, name)
        return found.peak_memory == peak and percent * 0.7 <= (found.utilization or 0) <= percent

    eventually(is_near)


def test_a_job_of_three_seconds_has_its_figures_in_the_history(one_card):
    one_card.output("--name=short", "--time=1h", "exec", *one_card.load.command(4096, 40, 3))
    row = rows(one_card)["short"]
    seconds = (row["ended_ms"] - row["started_ms"]) / 1000
    assert row["peak_memory_bytes"] == 4 * GIB and 0 < row["mean_utilization_percent"] <= 40
    assert 50 * seconds < row["energy_joules"] < 160 * seconds  # It draws 150 W, or 50 W idle.
    assert row["started_ms"] < row["last_computed_ms"] <= row["ended_ms"]
    assert "9" in row["memory_trace"] and re.fullmatch("[0-4]+", row["utilization_trace"])
    assert row["time_ms"] == 3_600_000 and row["host"]
    assert not {"above_share", "other_cards", "card_fault"} & row.keys()


def test_jobs_that_share_a_card_are_told_apart(node, runtime):
    load, is_oci = node.load, runtime.name in ("docker", "podman")
    words = runtime.launch(*load.mount(runtime), *(["--rm", "-i"] if is_oci else []))
    node.start("--name=box", "--memory=10G", *words, *load.command(2048, 50, HOLD)).line()
    start(node, "host", 4096, 20, HOLD, options=["--memory=10G"])
    start(node, "idle", 1024, 0, HOLD, options=["--memory=10G"])
    settles(node, "box", 2 * GIB, 50)
    settles(node, "host", 4 * GIB, 20)
    settles(node, "idle", GIB, 0)
    idle = measured(node, "idle")
    assert (idle.utilization, idle.last_computed, idle.is_above_share) == (0, None, False)


def test_another_users_job_is_measured_by_the_same_sampler(node, user):
    options = ["--memory=10G"]
    start(node, "ada", 2048, 50, HOLD, options=options, **user(61001))
    await_samples(node, CARD, 1)
    start(node, "bob", 4096, 20, HOLD, options=options, **user(61002))
    eventually(lambda: measured(node, "bob").peak_memory == 4 * GIB)
    assert measured(node, "ada").peak_memory == 2 * GIB


def test_a_job_includes_the_jobs_inside_it(node):
    inner = shlex.join([GPUWRAP, "--name=inner", "--memory=10G", "exec"])
    script = f"{node.load.script(1024, 10, 600)} & {inner} {node.load.script(2048, 30, HOLD)}"
    job = node.start("--name=outer", "exec", "sh", "-c", script)
    assert [job.line(), job.line()] == [CARD, CARD]
    settles(node, "inner", 2 * GIB, 30)
    settles(node, "outer", 3 * GIB, 40)


def test_a_job_of_two_cards_has_the_larger_peak_and_the_mean(machine):
    sample_quickly(machine)
    load = machine.load
    script = f"{load.script(1024, 20, 600, card=CARD)} & {load.script(2048, 60, HOLD, card=OTHER)}"
    machine.start("--name=two", "--pool=0,1", "-n2", "exec", "sh", "-c", script).line()
    settles(machine, "two", 2 * GIB, 40)


def test_a_card_is_idle_from_its_first_idle_sample_until_it_computes(node):
    job = start(node, "notebook", 1024, 90, HOLD, 1024, 0, HOLD, 1024, 90, HOLD)
    await_samples(node, CARD)
    assert card_use(node, CARD).idle_since is None
    job.stdin.write(b"\n")
    since = eventually(lambda: card_use(node, CARD).idle_since)
    await_samples(node, CARD)
    assert card_use(node, CARD).idle_since == since > measured(node, "notebook").last_computed
    job.stdin.write(b"\n")
    eventually(lambda: card_use(node, CARD).idle_since is None)


def test_a_slice_has_a_peak_and_no_other_figure(machine):
    machine.cards([driver.sliced(0, {0: "3g.20gb", 1: "3g.20gb"})])
    sample_quickly(machine)
    job = start(machine, "slice", 2048, 50, HOLD)
    eventually(lambda: measured(machine, "slice").peak_memory)
    assert card_use(machine, driver.slice_uuid(0, 0)).idle_since is None
    job.finish()
    row = rows(machine)["slice"]
    assert row["peak_memory_bytes"] == 2 * GIB
    assert not {"mean_utilization_percent", "energy_joules", "utilization_trace"} & row.keys()


def test_a_slice_with_no_process_is_idle(machine):
    machine.cards([driver.sliced(0, {0: "3g.20gb"})])
    sample_quickly(machine)
    machine.hold()
    eventually(lambda: card_use(machine, driver.slice_uuid(0, 0)).idle_since)


def test_a_driver_that_tells_nothing_gives_no_zeros(node, new_folder):
    node.cards(1, library=driver.build(new_folder(), "-DOLD_DRIVER"))
    node.hold("--name=old")
    await_samples(node, CARD)
    assert measured(node, "old")[:4] == (None, None, None, None)
    assert card_use(node, CARD).idle_since is None


def test_without_figures_by_process_a_shared_cards_utilisation_is_unknown(node):
    node.cards([card(0, process_utilisation=None, energy=None)])
    start(node, "first", 1024, 30, HOLD, options=["--memory=10G"])
    settles(node, "first", GIB, 30)
    start(node, "second", 2048, 30, HOLD, options=["--memory=10G"])
    await_samples(node, CARD, 4)
    second = measured(node, "second")
    assert (second.peak_memory, second.utilization) == (2 * GIB, None) and second.energy


def test_a_sole_holder_gets_what_the_driver_does_not_list(node):
    node.hold("--name=hidden")
    node.cards([card(0, used=5 * GIB, utilisation=60)])
    settles(node, "hidden", 5 * GIB, 60)


def test_a_strangers_use_is_not_the_holders(node):
    start(node, "holder", 1024, 10, HOLD)
    node.spawn(node.load.command(8192, 80, HOLD, card=CARD)).line()
    await_samples(node, CARD, 3)
    settles(node, "holder", GIB, 10)


def test_a_job_above_its_share_is_noted(node):
    job = start(node, "greedy", 4096, 0, HOLD, 4200, 0, HOLD, options=["--memory=4G"])
    eventually(lambda: measured(node, "greedy").peak_memory)
    assert not measured(node, "greedy").is_above_share
    job.stdin.write(b"\n")
    eventually(lambda: measured(node, "greedy").is_above_share)
    job.finish()
    assert rows(node)["greedy"]["above_share"] is True


@pytest.mark.parametrize("is_leased", [True, False])
def test_a_job_that_computes_on_another_card_is_noted(node, is_leased):
    sample_quickly(node, SURVEY=600 if is_leased else 0.2)
    jobs = [node.hold("--pool=1", "--name=victim")] if is_leased else []
    jobs.append(start(node, "stray", 1024, 50, HOLD, card=OTHER))
    eventually(lambda: measured(node, "stray").other_cards == (OTHER,))
    for job in jobs:  # The note outlasts the sampler that made it.
        job.finish()
    found = rows(node)
    assert found["stray"]["other_cards"] == [OTHER]
    assert not found.get("victim", {}).get("peak_memory_bytes")


def test_a_card_that_fails_under_a_job_is_noted(node):
    job = start(node, "unlucky", 1024, 50, HOLD)
    eventually(lambda: measured(node, "unlucky").peak_memory)
    node.cards([card(0, error=15), card(1)])
    assert "lost" in eventually(lambda: card_use(node, CARD).fault)
    job.finish()
    node.environment["CUDA_VISIBLE_DEVICES"] = OTHER
    row = rows(node)["unlucky"]
    assert "lost" in row["card_fault"] and row["peak_memory_bytes"] == GIB


def test_a_card_that_fails_before_a_sampler_has_opened_it(node):
    sample_quickly(node, RESTORE=0.1, KEEPER_RETRY=0.1)
    node.hold("--name=unlucky")
    await_samples(node, CARD, 1)
    (sampler,) = node.keepers(SAMPLER)
    stop(sampler)
    node.cards([card(0, error=15), card(1)])
    node.status()  # This finds the saved cards outdated.
    kill(sampler)
    assert "lost" in eventually(lambda: measured(node, "unlucky").card_fault)


def test_a_stand_in_card_has_not_failed(driverless):
    sample_quickly(driverless, RESTORE=0.1, KEEPER_RETRY=0.1)
    job = driverless.hold("--pool=0", "--name=pretend")
    its_fifo = driverless.state / files.sampler_fifo("0")
    its_fifo.touch()  # The sampler replaces this, and removes its own when it ends.
    eventually(lambda: not its_fifo.exists())
    job.finish()
    driverless.environment["GPUWRAP_POOL"] = "0"
    assert "card_fault" not in rows(driverless)["pretend"]


def test_jobs_on_an_amd_card(driverless, new_folder, unshare, request):
    machine, namespace = driverless, amd.Namespace(new_folder())
    request.addfinalizer(namespace.close)
    namespace.cards(1)
    sample_quickly(machine)
    machine.prefix = [*namespace.enter, "env", "-C", machine.folder]
    one, other = (machine.hold(f"--name={name}", "--memory=10G").pid for name in ("one", "other"))
    processes, occupancy = [(one, GIB), (other, 3 * GIB)], [(one, 30), (other, 10)]
    namespace.use(0, processes=processes, occupancy=occupancy, utilisation=80, used=4 * GIB)
    settles(machine, "one", GIB, 60)
    settles(machine, "other", 3 * GIB, 20)
    assert measured(machine, "one").energy > measured(machine, "other").energy > 0
