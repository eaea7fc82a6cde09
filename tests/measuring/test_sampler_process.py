"""When a sampler runs, what it asks the driver, and that no job depends on it."""

import shutil

from rig import driver
from rig.driver import GIB, card
from rig.loads import HOLD
from rig.machine import SAMPLER, set_intervals
from rig.processes import eventually, kill
from rig.sampling import await_samples, card_use, measured, rows, sample_quickly

CARD = driver.uuid(0)


def samplers(machine):
    return machine.keepers(SAMPLER)


def test_one_sampler_serves_a_card_until_its_last_job_ends(machine):
    sample_quickly(machine)
    folder = machine.folder / "driver"
    driver.sampled(folder)
    jobs = [machine.hold("--pool=2", "--memory=1G") for _ in range(3)]
    await_samples(machine, driver.uuid(2))
    (sampler,) = samplers(machine)
    for job in jobs[:2]:
        job.finish()
    await_samples(machine, driver.uuid(2))
    assert samplers(machine) == [sampler]
    jobs[2].finish()
    eventually(lambda: not machine.processes() and not list(machine.state.glob("*.sampler")))
    calls = driver.sampled(folder)
    assert {index for index, _ in calls} == {2} and calls.count((2, "handle")) == 1


def test_a_brief_job_has_no_sampler_and_no_figures(one_card):
    set_intervals(one_card, FIRST_SAMPLE=600)
    job = one_card.hold("--name=brief")
    one_card.keeper()
    assert not samplers(one_card)
    job.finish()
    assert not {"peak_memory_bytes", "energy_joules"} & rows(one_card)["brief"].keys()
    assert not list(one_card.state.glob("*.use"))


def test_the_calls_do_not_grow_with_the_jobs_on_a_card(one_card):
    sample_quickly(one_card)
    folder = one_card.folder / "driver"

    def calls_of_a_sample(new_jobs):
        for _ in range(new_jobs):
            one_card.start("--memory=1G", "exec", *one_card.load.command(512, 10, HOLD)).line()
        await_samples(one_card, CARD)
        driver.sampled(folder)
        await_samples(one_card, CARD, 3)
        return " ".join(kind for _, kind in driver.sampled(folder)).split("memory")[1]

    assert calls_of_a_sample(1) == calls_of_a_sample(5)


def test_a_killed_sampler_is_replaced_and_its_figures_are_kept(one_card):
    sample_quickly(one_card, RESTORE=0.1, KEEPER_RETRY=0.1)
    job = one_card.start("--name=job", "exec", *one_card.load.command(4096, 0, HOLD, 1, 0, HOLD))
    job.line()
    eventually(lambda: measured(one_card, "job").peak_memory)
    job.stdin.write(b"\n")
    job.line()
    kill(*samplers(one_card))
    await_samples(one_card, CARD)
    assert measured(one_card, "job").peak_memory == 4 * GIB


def test_sampling_goes_on_after_the_state_folder_is_deleted(one_card):
    sample_quickly(one_card, RESTORE=0.1, KEEPER_RETRY=0.1)
    one_card.hold()
    await_samples(one_card, CARD, 1)
    shutil.rmtree(one_card.state.rename(one_card.folder / "old"), ignore_errors=True)
    eventually(one_card.leases)
    await_samples(one_card, CARD)
    eventually(lambda: len(samplers(one_card)) == 1)


def test_a_hung_driver_delays_no_release(one_card):
    sample_quickly(one_card)
    job = one_card.start("--name=job", "exec", *one_card.load.command(4096, 50, HOLD))
    job.line()
    eventually(lambda: measured(one_card, "job").peak_memory)
    driver.sampled(one_card.folder / "driver")
    one_card.cards(1, hang=1)
    eventually(lambda: "hang" in (one_card.folder / "driver/sampled.txt").read_text())
    job.finish()
    eventually(one_card.is_clean)
    assert samplers(one_card)
    one_card.cards(1)
    assert rows(one_card)["job"]["peak_memory_bytes"] == 4 * GIB


def test_a_sampler_that_hangs_is_replaced(one_card):
    code = "import gpuwrap.gpus.probe as probe; probe.LIMIT_SECONDS = 3; "
    sample_quickly(one_card, RESTORE=0.1)
    one_card.program[-1] = code + one_card.program[-1]
    one_card.hold()
    await_samples(one_card, CARD, 1)
    (first,) = samplers(one_card)
    one_card.cards(4, hang=1)
    eventually(lambda: first not in samplers(one_card))
    one_card.cards(4)
    await_samples(one_card, CARD)


def test_cards_without_persistence_mode_are_not_looked_at(machine):
    machine.cards([card(0), card(1, persistent=0), card(2)])
    sample_quickly(machine, SURVEY=0.1)
    calls = driver.sampled(machine.folder / "driver")
    machine.hold("--pool=0")

    def has_looked_twice():
        calls.extend(driver.sampled(machine.folder / "driver"))
        return calls.count((2, "handle")) >= 2

    eventually(has_looked_twice)
    assert {index for index, _ in calls} == {0, 2}


def test_a_damaged_file_is_replaced(one_card):
    sample_quickly(one_card)
    job = one_card.hold()
    await_samples(one_card, CARD, 1)
    job.finish()
    eventually(lambda: not one_card.processes())
    (path,) = one_card.state.glob("*.use")
    for content in "[", "[]", '{"format":1,"card":{"sampled":-1}}', '{"format":1,"usages":[3]}':
        path.write_text(content)
        assert card_use(one_card, CARD).sampled is None
    one_card.hold()
    await_samples(one_card, CARD, 1)
