"""A job that starts its successor in the background must not keep its card from the queue."""

import shlex

from rig.driver import uuid
from rig.machine import SHOW
from rig.processes import eventually
from rig.runtimes import script

# Each step stays until its successor has either begun or said that it waits.
STEP = """
echo step >> order
step=$(wc -l < order)
until [ -e go ]; do sleep 0.05; done
[ "$step" -lt 8 ] || exit 0
GPUWRAP exec ./step.sh 2> "said$step" &
until [ "$(wc -l < order)" -gt "$step" ] || [ -s "said$step" ]; do sleep 0.05; done
"""


def test_a_chain_of_nested_calls_lets_a_waiter_in(one_card):
    order = one_card.folder / "order"
    script(one_card.folder / "step.sh", STEP.replace("GPUWRAP", one_card.program[0]))
    one_card.start("exec", "./step.sh")
    eventually(order.exists)
    one_card.start("exec", "sh", "-c", "echo neighbour >> order").queued()
    (one_card.folder / "go").touch()
    eventually(lambda: len(order.read_text().split()) == 8)
    assert order.read_text().split().index("neighbour") <= 3


def test_a_job_that_was_left_running_still_divides_its_card(one_card):
    gpuwrap = one_card.program[0]
    nested = shlex.join([gpuwrap, "exec", *SHOW])
    inner = f"touch begun; until [ -e go ]; do sleep 0.05; done; {nested}"
    script(one_card.folder / "inner.sh", inner)
    outer = f"{gpuwrap} exec ./inner.sh & until [ -e begun ]; do sleep 0.05; done"
    job = one_card.start("exec", "sh", "-c", outer)
    assert job.wait() == 0
    one_card.queue()
    (one_card.folder / "go").touch()
    assert job.line() == uuid(0)


def test_a_job_that_replaces_itself_with_the_next_lets_a_waiter_in(one_card):
    order = one_card.folder / "order"
    step = f"""
        echo step >> order
        until [ -e go ]; do sleep 0.05; done
        [ "$(wc -l < order)" -ge 6 ] || exec {one_card.program[0]} exec ./step.sh
    """
    script(one_card.folder / "step.sh", step)
    chain = one_card.start("exec", "./step.sh")
    eventually(order.exists)
    one_card.start("exec", "sh", "-c", "echo neighbour >> order").queued()
    (one_card.folder / "go").touch()
    assert chain.finish() == 0
    assert order.read_text().split() == ["step", "step", "neighbour", "step", "step", "step"]
    eventually(one_card.is_clean)
