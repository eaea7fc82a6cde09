"""Counts, sizes, versions and models as people type them: each works, or gets an example."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwrap.errors import Refusal
from gpuwrap.gpus.device import Device
from gpuwrap.gpus.vendors.amd.kfd import AMD
from gpuwrap.placement.matching import is_model
from gpuwrap.settings import request, units
from gpuwrap.settings.request import WHOLE
from gpuwrap.settings.units import GIB, MIB

PARSERS = {
    request.parse_count: "a range (1-4), a share (0.25 or 250m)",
    request.parse_models: "a100,h100",
    request.parse_capability: "7.0,8.6",
    request.parse_cuda_version: "12.2",
    units.parse_size: "20G",
}


def rows(table):
    return [(text, meaning) for meaning, texts in table.items() for text in texts]


@pytest.mark.parametrize(
    ("text", "expected"),
    rows(
        {
            # The least, the most, the share and the model.
            (2, 0, WHOLE, ""): ["2", " 2\r\n", "02", "+2", "2.", "2.0", "1.5", "1001m", "gpu:2"],
            (1, 0, WHOLE, ""): ["1", "1.0", "1000m", "gpu", "GPU=1", "lscratch:50,gpu"],
            (0, 0, WHOLE, ""): ["0", "0.0", "None", "gpu:0"],
            (None, 0, None, ""): ["all", "ALL", "gpu:all"],
            (1, 4, WHOLE, ""): ["1-4", "1 - 4", "gpu:1-4"],
            (1, 0, WHOLE // 4, ""): ["0.25", ".25", "0.250", "250m", "250 M", "gpu:0.25"],
            (1, 0, WHOLE // 1000, ""): ["0.001", "1m"],
            (1, 0, WHOLE, "p100"): ["p100:1", "gpu:p100", "GPU:P100:1", "gpu: p100 :1"],
            (2, 0, WHOLE, "p100"): [
                "gpu:p100:2,lscratch:50",
                "lscratch:50, gpu:p100:2,",
                "gres:gpu:p100:2",
                "gres/gpu:p100=2",
                "gpu:p100:2(IDX:0,2)",
                "cpu=4,mem=8G,gres/gpu=2,gres/gpu:p100=2",
            ],
            (1, 0, WHOLE // 2, "p100"): ["p100:0.5"],
            (1, 0, WHOLE, "2080"): ["2080:1"],
            (1, 0, WHOLE, "nvidia_a100_3g.20gb"): ["gpu:nvidia_a100_3g.20gb:1"],
        }
    ),
)
def test_counts(text, expected):
    read = request.parse_count(text, "-n")
    assert (read.size, read.most, read.share, read.model) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    rows(
        {
            20 * GIB: ["20G", "20g", "20GB", "20GiB", "20Gi", " 20 gb\r", "20.GB", "20480M"],
            512 * MIB: ["512m", "512 MiB", "0.5G", ".5g", "524288K"],
            1024 * GIB: ["1T"],
        }
    ),
)
def test_sizes(text, expected):
    assert units.parse_size(text, "--memory") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    rows({(12, 2): ["12.2", " v12.2\n", "12.2.140"], (12, 0): ["12"], (12, 10): ["12.10"]}),
)
def test_cuda_versions(text, expected):
    assert request.parse_cuda_version(text, "--cuda-version") == expected


@pytest.mark.parametrize(
    ("text", "admitted"),
    [
        ("8.6", [(8, 6), (10, 0)]),
        (" 8\n", [(8, 0), (8, 6), (10, 0)]),
        ("10.0", [(10, 0)]),
        ("8.6, 7.0", [(7, 0), (8, 6)]),
        ("8.0,", [(8, 0)]),
    ],
)
def test_one_capability_is_a_minimum_and_a_list_is_exact(text, admitted):
    capability = request.parse_capability(text, "--compute-capability")
    assert list(filter(capability.admits, [(7, 0), (8, 0), (8, 6), (10, 0)])) == admitted


@pytest.mark.parametrize(
    ("name", "matching", "others"),
    [
        ("NVIDIA A10", "a10|A10|nvidia-a10", "a100|a1|10|tesla"),
        ("NVIDIA A100-SXM4-80GB", "a100|A100 80GB|a100_80gb|nvidia-tesla-a100", "a10|a100-40gb"),
        ("NVIDIA L40S", "l40s|nvidia", "l4|l40|amd"),
        ("Tesla V100-PCIE-32GB", "v100|tesla|nvidia-tesla-v100|v100-32gb", "p100"),
        ("NVIDIA GeForce RTX 2080 Ti", "2080|2080ti|rtx2080ti|geforce_rtx_2080_ti", "208|gtx2080"),
        ("NVIDIA A100 80GB PCIe MIG 3g.40gb", "3g.40gb|a100_3g.40gb|mig-3g.40gb", "40gb|3g.20gb"),
        ("NVIDIA A100 80GB PCIe MIG 1c.3g.40gb", "1c.3g.40gb", "3g.40gb"),
        ("AMD Instinct MI250X gfx90a", "mi250x|amd|GFX90A", "mi250|nvidia|tesla mi250x"),
    ],
)
def test_a_model_is_whole_words_of_the_name(name, matching, others):
    device = Device("id", model=name, vendor=AMD) if "AMD" in name else Device("id", model=name)
    tried = f"{matching}|{others}".split("|")
    assert [model for model in tried if is_model(device, model)] == matching.split("|")


def test_commas_separate_models():
    assert request.parse_models(" a100 80gb, H100,\r\n", "--model") == ("a100 80gb", "H100")


@pytest.mark.parametrize(
    ("text", "parse"),
    rows(
        {
            request.parse_count: [
                *["", "-1", "two", "p100", "1e3", "50%", "1/2", "0,5", "2 gpus", "20G", "inf", "٢"],
                *["4-1", "0-2", "1-", "1..4", "0.5-2", "0.0001", "0.5m", "9" * 10, "0:1", ":1"],
                *["gpu:", "gpu:p100:", "gpu:p100:1:1", "gpu:k80:1,gpu:p100:1", "gpu:-:1"],
            ],
            units.parse_size: ["", "20", "20B", "G", "-1G", "0G", "1k", "1,5G", "20 gigs", "50%"],
            request.parse_capability: ["", "80", "sm_80", "8,6", "8.60", ">=8.0", "8.0+", "7 8"],
            request.parse_cuda_version: ["", "12,2", "cu121", "12020", "12.x", ">=12", "535.161"],
            request.parse_models: ["", ",", "a100,,h100", "*"],
        }
    ),
)
def test_anything_else_gets_an_example(text, parse):
    with pytest.raises(Refusal) as refused:
        parse(text, "--option")
    fault, example, *_ = refused.value.lines
    assert fault.startswith(f"--option: '{text[:100]}")
    assert PARSERS[parse] in example


def test_a_list_of_cards_is_pointed_to_the_pool():
    with pytest.raises(Refusal) as refused:
        request.parse_count("0,1", "-n")
    assert "--pool" in refused.value.lines[-1]


PIECES = st.sampled_from([*"0159.,:=-+ ()/m²\n", "gpu", "gres", "all", "p100", "gb", "9" * 5000])


@given(st.lists(PIECES, max_size=8).map("".join))
def test_no_text_gives_anything_but_a_value_or_a_refusal(text):
    for parse in PARSERS:
        try:
            assert parse(text, "--option")
        except Refusal as refusal:
            assert len(refusal.lines[0]) < 200
