"""A new runtime and a new vendor each take one module and one line in a table."""

import json
import sys
from pathlib import Path

import pytest
from rig.processes import eventually, kill
from rig.runtimes import script

REGISTER = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from gpuwrap import runtimes
from gpuwrap.gpus.table import VENDORS
runtimes.RUNTIMES["box"] = "toy_runtime"
VENDORS["Toy"] = "toy_vendor"
from gpuwrap import cli
sys.exit(cli.main())
"""
# `box run -d` leaves its command running, and notes the PID under the lease's id.
BOX = """
case "$1 $2" in
    "run -d") shift 2; "$@" </dev/null >/dev/null 2>&1 & echo $! | tee "$BOX_HOME/$GPUWRAP_LEASE" ;;
    "run "*) shift; exec "$@" ;;
    *) echo "box version 1.0 and GPUWRAP_COUNT is ${GPUWRAP_COUNT-unset}" ;;
esac
"""
SHOW = ["sh", "-c", 'echo "$GPUWRAP_GRANTED $TOY_MASK [${CUDA_VISIBLE_DEVICES-unset}]"']


@pytest.fixture
def toys(machine):
    """A node with NVIDIA's cards and the toy vendor's, and a pool of only the second toy."""
    (machine.folder / "bin").mkdir()
    script(machine.folder / "bin/box", BOX)
    machine.program = [sys.executable, "-c", REGISTER]
    machine.environment |= {"BOX_HOME": str(machine.folder), "TOY_MASK": "1"}
    machine.environment["PATH"] += f":{machine.folder}/bin"
    return machine


def test_a_launch_gets_its_card_by_the_vendors_own_variable(toys):
    assert toys.output("box", "run", *SHOW) == "TOY-1 1 []"
    assert toys.output("--pool", "toy:0", "exec", *SHOW) == "TOY-0 0 []"
    assert toys.output("--pool", "2", "box", "run", *SHOW).endswith("  [2]")
    assert "a pool of 1" in toys.refusal("-n", "2", "box", "run", "true")


def test_other_subcommands_pass_through(toys):
    assert toys.output("box", "ps").endswith("GPUWRAP_COUNT is unset")


def test_docker_attaches_the_new_vendors_nodes_and_reads_them_as_a_wish(toys, docker):
    line = "--dry-run", "--pool", "toy:0,toy:1", "docker", "run", "--device=/dev/full", "img"
    rewritten = toys.output(*line)
    assert "--device /dev/full" in rewritten and "/dev/zero" not in rewritten
    assert toys.output(*docker.launch(), *SHOW) == "TOY-1 0 []"


def test_an_absent_vendor_claims_no_device_node(toys, docker):
    line = "--dry-run", "docker", "run", "--device=/dev/full", "img"
    assert "--device=/dev/full" in toys.output(*line, env={"TOY_ABSENT": "1"}).split()


def test_apptainer_gets_the_node_in_a_minimal_dev(toys, apptainer):
    words = [*apptainer.launch("--contain"), "sh", "-c", "test -c /dev/full && echo $TOY_MASK"]
    assert toys.output(*words) == "1"
    assert toys.run("--pool", "toy:0", *words).returncode == 1


@pytest.mark.parametrize("keeper", ["lives", "is killed"])
def test_a_detached_container_holds_its_card_until_it_ends(toys, keeper):
    pid = int(toys.output("box", "run", "-d", "sleep", "600"))
    try:
        eventually(lambda: [e["container"]["process"] for e in toys.leases().values()] != [None])
        if keeper == "is killed":
            kill(toys.keeper())
        assert not toys.is_free()
        (lease,) = json.loads(toys.output("status", "--json"))["leases"]
        assert "TOY-1" in json.dumps(lease)
    finally:
        kill(pid)
    if keeper == "lives":
        eventually(lambda: not toys.leases())
    assert toys.is_free()


def test_doctor_reports_on_both(toys):
    findings = json.loads(toys.output("doctor", "box", "--json"))["findings"]
    said = {(each["check"], each["text"]) for each in findings}
    assert {("box", "this is box version 1.0"), ("driver", "2 abacuses are dusty")} <= said
    assert ("pool", "1 GPU (toy:1), from TOY_MASK='1'") in said
