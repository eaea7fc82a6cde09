"""The real driver and real CUDA. These run wherever there is an NVIDIA GPU."""

import json
import os
import shutil
import subprocess

import pytest
from rig import require

from gpuwrap.gpus import probe
from gpuwrap.gpus.device import NVIDIA

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def listed():
    """Each card's index, UUID and name, according to nvidia-smi."""
    require(shutil.which("nvidia-smi"), "needs a real GPU: there is no nvidia-smi")
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    require(result.returncode == 0 and result.stdout, "needs a real GPU: nvidia-smi shows none")
    return [tuple(line.split(", ", 2)) for line in result.stdout.splitlines()]


@pytest.fixture
def real(bare_machine, listed):
    inherited = "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"
    bare_machine.environment |= {name: os.environ.get(name) for name in inherited}
    return bare_machine


def test_discovery_agrees_with_nvidia_smi(listed):
    found = [(each.label, each.uuid, each.model) for each in probe.discover().of(NVIDIA).devices]
    assert found == listed


def test_cuda_sees_just_the_grant(real):
    """With no runtime on PATH. `gpuwrap doctor --launch` by hand tries those too."""
    report = real.output("doctor", "--launch", "--json", env={"PATH": real.folder})
    found = [each for each in json.loads(report)["findings"] if each["check"] == "launch: exec"]
    assert len(found) > 1 and {each["level"] for each in found} == {"ok"}, found
