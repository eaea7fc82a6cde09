"""`podman run --replace` can have the cards of the container that it removes."""

import json
import signal

import pytest
from rig.driver import uuid
from rig.processes import PATIENCE, eventually

from gpuwrap.placement import planner
from gpuwrap.placement.need import Candidate, LeaseSummary, Need, WaiterSummary
from gpuwrap.settings.request import WHOLE

SERVE = ["sh", "-c", "trap exit TERM; sleep 600 & wait"]


def service(podman, name="svc"):
    return [*podman.launch("-d", "--replace", "--name", name), *SERVE]


def running(podman):
    return podman("ps", "--quiet", "--no-trunc").split()


def test_it_passes_those_who_wait_for_its_card_and_keeps_it_held(one_card, podman):
    one_card.output("--no-wait", *service(podman))
    waiter = one_card.queue()
    for _ in range(2):
        newest = one_card.output("--no-wait", *service(podman))
    assert running(podman) == [newest]
    eventually(lambda: len(one_card.leases()) == 1)
    assert not one_card.is_free() and not waiter.has_printed()
    podman("stop", "svc")
    assert waiter.line() == uuid(0)


def test_after_a_restart_and_at_the_quota(machine, podman, system_config):
    system_config("policy.max_gpus_per_user = 1")
    machine.output(*service(podman))
    machine.output("podman", "restart", "svc")
    machine.queue()
    newest = machine.output("--no-wait", *service(podman))
    assert running(podman) == [newest]


def test_a_replacement_that_fails_frees_nothing(one_card, podman):
    old = one_card.output(*service(podman))
    words = "--no-wait", "podman", "run", "--replace", "--name=svc", "--pull=never", "absent"
    assert "image not known" in one_card.run(*words).stderr
    assert running(podman) == [old] and not one_card.is_free()


def test_it_gets_no_other_containers_card(one_card, podman):
    old = one_card.output(*service(podman))
    podman("container", "clone", "svc", "copy")
    plain = [word for word in service(podman) if word != "--replace"]
    for words in plain, *(service(podman, name) for name in ("other", old[:12], "copy")):
        one_card.refusal("--no-wait", *words, status=75)


def test_a_container_that_is_renamed_during_the_wait_keeps_its_card(machine, podman):
    machine.environment["CUDA_VISIBLE_DEVICES"] = "0,1"
    old = machine.output("--pool=0", *service(podman))
    holder = machine.hold()
    waiter = machine.start("-n2", *service(podman)).queued()
    assert json.loads(machine.output("status", "--json"))["queue"]
    podman("rename", "svc", "spared")
    holder.finish()
    waiter.queued()
    assert running(podman) == [old]
    podman("stop", "spared")
    assert waiter.finish() == 0


def test_one_that_must_queue_again_stays_cancelled(machine, podman):
    machine.environment["CUDA_VISIBLE_DEVICES"] = "0,1"
    machine.output("--pool=0", *service(podman))
    machine.hold()
    waiter = machine.start("-n2", *service(podman)).queued()
    machine.stop(waiter.pid)
    podman("rename", "svc", "spared")
    machine.output("cancel", "--all")
    waiter.send_signal(signal.SIGCONT)
    assert waiter.wait(PATIENCE) == 143


def test_two_that_wait_do_not_wait_for_each_other(one_card, podman):
    holder = one_card.hold()
    waiters = [one_card.start(*service(podman)).queued() for _ in range(2)]
    holder.finish()
    waiters[0].finish()  # Its container may be replaced before it has started.
    assert waiters[1].finish() == 0 and running(podman) == [waiters[1].line()]


@pytest.mark.parametrize(
    ("user", "share", "ahead", "served"),
    [
        (1, WHOLE, False, True),
        (2, WHOLE, False, False),
        (1, WHOLE // 2, True, True),
        (1, WHOLE, True, False),
    ],
)
def test_it_inherits_only_its_users_share(user, share, ahead, served):
    whole = WaiterSummary("first", Need(1, 1, (Candidate("a"),)), 3)
    mine = WaiterSummary("me", Need(1, 1, (Candidate("a", share),), replaces=("old", "old")), user)
    plan = planner.Plan(
        [LeaseSummary("old", {"a": WHOLE // 2}, user=1, due=9)], [whole] * ahead + [mine], {}
    )
    assert list(plan.grants) == ["me"] * served
