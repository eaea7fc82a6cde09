"""`gpuwrap doctor --launch`, with a stand-in for CUDA. tests/gpus/test_real_gpu.py has the real."""

import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from rig import CHECKOUT, driver, public, runtimes
from rig.machine import set_constants

pytestmark = pytest.mark.slow

IMAGE = "localhost/gpuwrap-python"
RUNTIMES = {"PATH": os.environ["PATH"], "APPTAINER_USERNS": "1", "SINGULARITY_USERNS": "1"}
FILES_OF_PYTHON = """
import ctypes, sys
print(*(getattr(each, "__file__", "") for each in sys.modules.values()))
print(open("/proc/self/maps").read())
"""


@pytest.fixture(scope="module")
def cuda(new_folder):
    library, cards = new_folder() / "libcuda.so.1", range(runtimes.CARDS)
    tables = {"UUIDS": map(driver.uuid, cards), "NODES": map(driver.node, cards)}
    options = [f"-D{name}={','.join(map(json.dumps, texts))}" for name, texts in tables.items()]
    source = CHECKOUT / "tests/rig/cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", *options, source, "-o", library], check=True)
    return library


@pytest.fixture(scope="module")
def python_root(new_folder, root_folder, cuda):
    """A root folder with as much of the system's Python as the program needs."""
    root = shutil.copytree(root_folder, new_folder() / "root", symlinks=True)
    used = subprocess.check_output([public.PYTHON, "-I", "-c", FILES_OF_PYTHON], text=True)
    extension = re.search(r"/\S+/_ctypes\S+", used)[0]
    linked = subprocess.check_output(["ldd", public.PYTHON, extension], text=True)
    for path in {public.PYTHON, *re.findall(r"(?<!\S)/[^\s:]+", used + linked)}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    shutil.copy(cuda, root / "usr/lib")
    with tarfile.open(f"{root}.tar", "w") as archive:
        archive.add(root, ".")
    return root


@pytest.fixture
def node(machine, cuda):
    """Two cards in the pool, and no runtime on PATH."""
    shutil.copy(cuda, machine.environment["LD_LIBRARY_PATH"])
    machine.environment |= {"CUDA_VISIBLE_DEVICES": "1,3", "PATH": str(machine.folder)}
    return machine


def findings(machine, check, *words, **more):
    result = machine.run("doctor", "--json", "--launch", *words, **more)
    document = json.loads(result.stdout)
    assert result.returncode == (0 if document["ok"] else 1)
    found = [each for each in document["findings"] if each["check"] == f"launch: {check}"]
    return [f"{each['level']}: {each['text']}" for each in found]


def assert_promises_hold(found):
    assert found == [
        "ok: with -n 0, CUDA saw no GPU",
        "ok: CUDA saw just the granted GPU, which a second launch could not get, and which was"
        " freed afterwards: GPUs 1,3",
        "ok: the same for GPUs 1,3 together",
    ]


def test_the_promises_hold_on_the_host(node):
    assert_promises_hold(findings(node, "exec"))
    assert not node.leases()


def test_the_promises_hold_in_each_runtime(node, runtime, python_root):
    image = python_root
    if isinstance(runtime, runtimes.OciRuntime):
        runtime("import", f"{python_root}.tar", image := IMAGE)
    assert_promises_hold(findings(node, runtime.name, runtime.name, "--image", image, env=RUNTIMES))


def test_a_card_in_use_is_left_alone(node):
    holder = node.start("--pool=1", "exec", "/bin/sh", "-c", "echo; read line")
    holder.line()
    *_, tried, skipped = findings(node, "exec")
    assert tried.endswith("afterwards: GPU 3") and skipped == "warning: GPU 1: not tried"
    assert "once that is free" in " ".join(node.run("doctor", "--launch").stdout.split())


@pytest.mark.parametrize("setting", ["MEMORY=4G", "GPUS=0.5", "DRY_RUN=1", "TIMEOUT_STATUS=175"])
def test_the_users_settings_raise_no_false_alarm(node, setting):
    assert_promises_hold(findings(node, "exec", env=dict([f"GPUWRAP_{setting}".split("=")])))


@pytest.mark.parametrize("optional", ["0", "1"])
def test_a_card_that_the_settings_rule_out_is_skipped(node, optional):
    node.cards([driver.card(0), driver.card(1, name="Tesla P100"), driver.card(2), driver.card(3)])
    found = findings(node, "exec", env={"GPUWRAP_MODEL": "a100", "GPUWRAP_OPTIONAL": optional})
    assert found[1].endswith("afterwards: GPU 3") and found[2:] == ["warning: GPU 1: not tried"]


def test_a_reservation_raises_no_false_alarm(node):
    node.output("reserve", "--for=1h")
    assert findings(node, "exec")[-1] == "ok: the same for GPUs 1,3 together"


def test_cards_beyond_the_quota_are_tried_only_one_by_one(node, system_config):
    for tool in "unshare", "sh", "mount":  # They put the config file in place.
        (node.folder / tool).symlink_to(shutil.which(tool))
    system_config("[policy]\nmax_gpus_per_user = 1\n")
    *_, singly, together = findings(node, "exec")
    assert singly.endswith("afterwards: GPUs 1,3")
    assert together == "warning: GPUs 1,3: not tried together"


def test_mere_names_are_not_tried(bare_machine):
    assert findings(bare_machine, "exec", "--pool=0,1") == ["warning: GPUs 0,1: not tried"]


def with_a_fault(node, code):
    """Have doctor, and each gpuwrap that it launches, run this code first."""
    folder = node.folder / "site-packages"
    folder.mkdir()
    (folder / "faulty.py").write_text(f"from gpuwrap.cli import main\n{code}")
    node.environment["PYTHONPATH"] = folder
    set_constants(node, "gpuwrap.doctor.launches", _GPUWRAP="faulty")
    node.program[-1] = f"import faulty; {node.program[-1]}"


def test_a_python_setting_does_not_stop_the_launches(node):
    assert_promises_hold(findings(node, "exec", env={"PYTHONUNBUFFERED": "1"}))


def test_a_second_launch_that_fails_proves_nothing(node):
    with_a_fault(node, "import os, sys\nif '--busy-above=off' in sys.argv: os._exit(1)\n")
    found = findings(node, "exec")
    assert found[-1] == "error: a second launch ended with status 1"


def test_a_program_that_sees_other_cards_is_an_error(node):
    (found,) = findings(node, "exec", env={"CUDA_IGNORES_ITS_LIST": "1"})
    assert found.startswith("error: in the launch with -n 0, CUDA saw ") and "GPU 3" in found


def test_a_program_that_sees_no_card_is_an_error(node):
    Path(node.environment["LD_LIBRARY_PATH"], "libcuda.so.1").write_text("")
    assert findings(node, "exec")[-1] == "error: in the launch on GPU 1, CUDA saw no GPU"


@pytest.mark.parametrize(
    ("verdict", "error"),
    [("ENDED", "a second launch got the same GPU"), ("BUSY", "has ended, but its lease")],
)
def test_a_shared_or_leaked_card_is_an_error(node, verdict, error):
    with_a_fault(
        node,
        "from gpuwrap.ledger import keeper, liveness, work\n"
        "keeper.start = lambda *_: None\n"
        f"work.Processes.from_kernel = lambda *_, **__: liveness.{verdict}\n",
    )
    assert error in findings(node, "exec")[-1]


def test_an_image_without_python_is_named_as_the_cause(node, docker):
    result = node.run("doctor", "docker", "--launch", "--image", docker.image, env=RUNTIMES)
    assert result.returncode == 1 and "needs python3" in " ".join(result.stdout.split())


def test_an_image_is_refused_without_launch(node):
    assert "--image is for --launch" in node.refusal("doctor", "--image", IMAGE)
