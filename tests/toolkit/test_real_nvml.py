"""NVIDIA's real library on a machine with no GPU, as on a login node or in a CUDA image."""

import json
import os
import shutil
from contextlib import closing

import pytest
from rig import toolkit
from rig.machine import SHOW
from rig.namespace import Namespace

CONTROL = "dev/nvidiactl"


@pytest.fixture
def namespace(new_folder, unshare):
    """Started by root, the library makes a node, which must never be in this machine's own /dev."""
    with closing(Namespace(new_folder())) as made:
        yield made


@pytest.fixture
def machine(driverless, namespace):
    # A copy, since other users may be unable to reach the original.
    shutil.copy(toolkit.find("nvml/libnvidia-ml.so.1"), driverless.folder)
    driverless.environment["LD_LIBRARY_PATH"] = driverless.folder
    namespace.admit(driverless)
    yield driverless
    assert not os.path.exists(f"/{CONTROL}")


@pytest.fixture(params=["user", "root"])
def caller(request, user):
    return user(4001) if request.param == "user" else {}


def test_optional_runs_without_a_gpu(machine, namespace, caller):
    result = machine.run("--optional", "exec", "echo", "ran", **caller)
    assert (result.returncode, result.stdout) == (0, "ran\n"), result.stderr
    assert "running without a GPU" in result.stderr
    assert (namespace.root / CONTROL).exists() == (not caller)


def test_the_node_that_root_has_left_stops_nobody(machine, namespace, user):
    machine.output("status")
    assert (namespace.root / CONTROL).is_char_device()
    for caller in {}, user(4001):
        assert machine.output("--optional", "exec", "echo", "ran", **caller) == "ran"
    without_library = {"env": {"LD_LIBRARY_PATH": None}}
    assert machine.output("--optional", "exec", "echo", "ran", **without_library) == "ran"


def test_a_launch_is_refused_and_stand_ins_work(machine, caller):
    said = machine.refusal("exec", "true", **caller)
    assert "this machine has no GPU driver" in said and "--pool 0,1" in said
    assert machine.output("--pool=left", "exec", *SHOW, **caller) == "left"


def test_status_and_doctor_report_no_driver(machine, caller):
    assert machine.status(**caller)["devices"] == []
    for name in "env", "setpriv":  # So that PATH has no runtime for `doctor` to try.
        (machine.folder / name).symlink_to(shutil.which(name))
    result = machine.run("doctor", "--json", env={"PATH": machine.folder}, **caller)
    texts = [each["text"] for each in json.loads(result.stdout)["findings"]]
    assert any("no GPU driver" in text for text in texts), texts


def test_a_node_that_has_a_driver_is_a_fault_that_optional_does_not_excuse(
    machine, namespace, user
):
    namespace.add_device(CONTROL)
    said = machine.refusal("--optional", "exec", "true", **user(4001))
    assert "the NVIDIA driver is present but unusable" in said
