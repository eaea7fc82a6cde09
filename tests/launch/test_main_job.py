"""Six tasks, two cards, every runtime."""

from rig.driver import uuid
from rig.machine import HOLD
from rig.processes import eventually, pop_first_to_print

# The tasks detect a shared card by themselves: only one can make a folder of a given name.
TASK = """
    mkdir "/shared/$GPUWRAP_GRANTED" || exit 99
    echo "$GPUWRAP_GRANTED"
    read line
    rmdir "/shared/$GPUWRAP_GRANTED"
"""


def test_six_tasks_run_two_at_a_time_each_on_its_own_card(machine, runtime):
    shared = machine.folder / "shared"
    shared.mkdir()
    machine.environment["CUDA_VISIBLE_DEVICES"] = "1,3"
    waiting = [machine.start(*runtime.gpu_launch(shared), "sh", "-c", TASK) for _ in range(6)]

    while waiting:
        pair = [pop_first_to_print(waiting) for _ in range(2)]
        assert {task.line() for task in pair} == {uuid(1), uuid(3)}
        eventually(lambda: len(list(machine.state.glob("*.wait"))) == len(waiting))
        assert not any(task.has_printed() for task in waiting)
        assert [task.finish() for task in pair] == [0, 0]

    eventually(machine.is_clean)
    eventually(lambda: not machine.keepers())


def test_a_card_is_free_straight_after_its_command_returns(one_card, runtime):
    for _ in range(3):
        one_card.output("--no-wait", *runtime.launch(), "true")
        assert one_card.is_free()


def test_runtimes_and_the_host_share_one_ledger(machine, docker, podman, apptainer):
    launches = [docker.launch("-i"), podman.launch("-i"), apptainer.launch(), ["exec"]]
    jobs = [machine.start(*launch, *HOLD) for launch in launches]
    assert {job.line() for job in jobs} == set(map(uuid, range(4)))
    assert not machine.is_free()


def test_a_burst_never_shares_a_card(machine):
    task = (
        'for c in $(echo $GPUWRAP_GRANTED | tr , " "); do mkdir $c || exit 99; done; sleep 0.02; '
    )
    task += 'rmdir $(echo $GPUWRAP_GRANTED | tr , " ")'
    jobs = [machine.start("-q", "-n", 1 + i % 3, "exec", "sh", "-c", task) for i in range(40)]
    assert [job.finish() for job in jobs] == [0] * 40
    eventually(machine.is_clean)
