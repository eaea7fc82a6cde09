"""What real Nextflow and the hook make of each way to mark a GPU task."""

import pytest
from rig import nextflow
from rig.driver import uuid

from gpuwrap.engines.cluster_options import model_of
from gpuwrap.engines.nextflow import request, start
from gpuwrap.gpus.device import Device
from gpuwrap.gpus.vendors.amd.kfd import AMD
from gpuwrap.placement.matching import is_model

NONE, ONE, FLAGS = {"GPUWRAP_GPUS": "0"}, {"GPUWRAP_GPUS": "1"}, {}
DEFAULT = {"GPUWRAP_GPUS": ""}
LABEL = "label 'process_gpu'"
NAME = 'it\'s "$HOME" é'

CASES = {
    "PLAIN": ([], NONE),
    "COUNT": (["accelerator 2", "clusterOptions '-pe gpu 1'"], {"GPUWRAP_GPUS": "2"}),
    "ZERO": (["accelerator 0", LABEL], NONE),
    "TYPED": (["accelerator 1, type: 'nvidia-tesla-v100'"], ONE | {"GPUWRAP_MODEL": "nvidia v100"}),
    "RANGE": (["accelerator request: 2, limit: 4"], {"GPUWRAP_GPUS": "2"}),
    "ONLY_LIMIT": (["accelerator request: 0, limit: 1"], ONE),
    "CLUSTER": ([LABEL, "containerOptions '--gpus all'", "clusterOptions '-gpu num=1'"], ONE),
    "DYNAMIC": (["accelerator = { task.process.size() - 4 }"], {"GPUWRAP_GPUS": "3"}),
    "LABEL": (["label 'process_high'", LABEL], DEFAULT),
    "OTHER_LABEL": (["label 'GPU_large'"], DEFAULT),
    "NO_PROFILE": ([LABEL, "accelerator = { null }"], FLAGS),
    "USE_GPU": (["ext use_gpu: { true }"], DEFAULT),
    "DECLINED": ([LABEL, "ext use_gpu: false"], NONE),
    "OWN_FLAG": (["containerOptions '--shm-size 1g --gpus 2'"], FLAGS),
    "OWN_LIST": (["containerOptions '-e NVIDIA_VISIBLE_DEVICES=1'"], FLAGS),
    "OWN_SHARE": (["containerOptions '-e GPUWRAP_MEMORY=10G'"], FLAGS),
    "OTHER_OPTIONS": (["containerOptions '-e A=\"\\naccelerator=3\"'"], NONE),
    "HAS_LABELS": (["accelerator 1", "resourceLabels team: 'a'"], ONE),
    "NAMED": (["tag '" + NAME.replace("'", "\\'") + "'"], NONE),
}


@pytest.mark.parametrize("version", [nextflow.OLDEST, nextflow.NEWEST])
def test_each_mark_becomes_a_request(machine, docker, root, version):
    pipeline = nextflow.Pipeline(machine, version)
    pipeline.config = nextflow.site_config(docker, root)
    for name, (directives, _) in CASES.items():
        pipeline.process(name, *directives)
    pipeline.run("--ignore-type")

    written = [request.read_info(work) for work in machine.folder.glob("work/??/*")]
    found = {each["process"]: request.settings(each, on_host=False) for each in written}
    assert found == {name: expected for name, (_, expected) in CASES.items()}
    assert f"NAMED ({NAME})" in [each["name"] for each in written]


@pytest.mark.parametrize(
    "mark",
    [
        "accelerator 1",
        "accelerator = { null }",
        "label 'geno_gpu'",
        "ext use_gpu: true",
        """containerOptions "${task.ext.other ? '--nv' : '--gpus 1'}" """,
    ],
)
def test_one_marked_process_leaves_the_others_without_a_card(pipeline, mark):
    pipeline.process("MARKED", mark)
    pipeline.process("CPU")
    pipeline.run()
    assert pipeline.counts() == {"MARKED": int("null" not in mark), "CPU": 0}


@pytest.mark.parametrize("version", [nextflow.OLDEST, nextflow.NEWEST])
def test_a_clusters_options_are_a_request_and_a_mark(machine, version):
    pipeline = nextflow.Pipeline(machine, version)
    pipeline.config = "process.errorStrategy = 'ignore'"
    pipeline.process("GRES", "clusterOptions '-p gpu --gres=gpu:a100:2'")
    pipeline.process("LISTED", "clusterOptions = ['--time=5', '-G', '2']")
    pipeline.process("CLOSURE", 'clusterOptions = { "-l select=1:ngpus=${task.attempt + 2}" }')
    pipeline.process("FAILING", 'clusterOptions = { "-l gpu=1,mem=${task.memory.toGiga()}" }')
    pipeline.process("QUEUE", "clusterOptions '--partition=gpu --gres=gpu:0'")
    pipeline.process("MODEL", "clusterOptions '--gpus=k80:1'")
    pipeline.process("ODD", "clusterOptions '-pe gpu-a100 2'")
    said = pipeline.run()
    counts = {name: len(pipeline.cards(name)) for name in pipeline.names[:-2]}
    assert counts == {"GRES": 2, "LISTED": 2, "CLOSURE": 3, "FAILING": 1, "QUEUE": 0}
    assert said.count("the clusterOptions of FAILING fail here") == 1
    assert "MODEL (1): no GPU in the pool can ever meet" in said and "--ignore-type" in said
    assert "ODD (1): cannot tell how many GPUs" in said and "withName: 'ODD'" in said
    assert not pipeline.has_run("MODEL") and not pipeline.has_run("ODD")


def test_tasks_with_a_fraction_of_an_accelerator_share_a_card(pipeline):
    pipeline.process("QUARTER", "accelerator 0.25", script=nextflow.HOLD)
    pipeline.process("HALF", "accelerator = { [request: 1 / 2, limit: 1] }", script=nextflow.HOLD)
    pipeline.process("CPU", "accelerator 0.0")
    run = pipeline.start("--pool=1")
    for name, share in ("QUARTER", "0.25"), ("HALF", "0.5"):
        assert (pipeline.cards(name), pipeline.seen(name)["GPUWRAP_SHARE"]) == ({uuid(1)}, share)
    assert pipeline.cards("CPU") == set()
    pipeline.release("QUARTER")
    pipeline.release("HALF")
    assert run.finish() == 0


def test_a_script_keeps_its_resource_labels_and_its_request(machine, pipeline):
    pipeline.process("TRAIN", "accelerator 2", "resourceLabels team: 'a'", script="SCRIPT")
    words, main = pipeline.write(), machine.folder / "main.nf"
    body = f'"LABELS=${{task.resourceLabels.team}} {nextflow.REPORT}"'
    main.write_text(main.read_text().replace("'''\nSCRIPT\n'''", body))
    machine.output("pipeline", *words)
    assert (pipeline.seen("TRAIN")["LABELS"], len(pipeline.cards("TRAIN"))) == ("a", 2)


CARDS = {
    "v100": Device("a", model="Tesla V100-SXM2-16GB"),
    "t4": Device("a", model="Tesla T4"),
    "a10": Device("a", model="NVIDIA A10"),
    "a100-40": Device("a", model="NVIDIA A100-SXM4-40GB"),
    "a100-80": Device("a", model="NVIDIA A100 80GB PCIe"),
    "slice": Device("a", model="NVIDIA A100-SXM4-40GB MIG 3g.20gb"),
    "h100": Device("a", model="NVIDIA H100 80GB HBM3"),
    "h200": Device("a", model="NVIDIA H200"),
    "mi210": Device("a", model="Instinct MI210", vendor=AMD),
}
NVIDIAS = " ".join(list(CARDS)[:-1])


@pytest.mark.parametrize(
    ("kind", "cards"),
    [
        ("nvidia-tesla-v100", "v100"),
        ("V100", "v100"),
        ("nvidia-tesla-t4-vws", "t4"),
        ("nvidia-a10", "a10"),
        ("nvidia-tesla-a100", "a100-40 a100-80 slice"),
        ("nvidia-a100-80gb", "a100-80"),
        ("nvidia_h100", "h100"),
        ("nvidia-h100-mega-80gb", "h100"),
        ("nvidia-h200-141gb", "h200"),
        ("nvidia.com/mig-3g.20gb", "slice"),
        ("nvidia.com/gpu", NVIDIAS),
        ("nvidia.com/gpu.shared", NVIDIAS),
        ("amd.com/gpu", "mi210"),
        ("gpu", " ".join(CARDS)),
        ("aws.amazon.com/neuron", ""),
    ],
)
def test_types_as_pipelines_write_them(kind, cards):
    model = model_of(kind)
    assert [name for name, card in CARDS.items() if is_model(card, model)] == cards.split()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("run x -c site --flag", "run x -c site --flag -c OURS"),
        ("-log run -c site run x -resume", "-log run -c site run x -resume -c OURS"),
        ("-C a,b -q run x", "-C a,b -q -C OURS run x"),
        ("-syslog run x", "-syslog run x -c OURS"),
        ("-syslog host:514 -Dk=v run x", "-syslog host:514 -Dk=v run x -c OURS"),
        ("main.nf --n 2", "main.nf --n 2 -c OURS"),
        ("-q module run a/b", "-q -c OURS module run a/b"),
        ("pull run", None),
        ("lint main.nf", None),
        ("-version", None),
        ("-log", None),
        ("", None),
    ],
)
def test_where_the_config_goes(given, expected):
    words = ["nextflow", *given.split()]
    assert start.runs_tasks(words) == bool(expected)
    if expected:
        assert start.with_config(words, "OURS")[1:] == expected.split()
