"""Requests for GPUs as people write them for a cluster."""

import pytest

from gpuwrap.engines.cluster_options import Unreadable, from_options, from_resources


@pytest.mark.parametrize(
    ("options", "count", "model"),
    [
        ("--gres=gpu:1", "1", ""),
        ("'--gres gpu:4'", "4", ""),
        ("--gres=gpu", "1", ""),
        ("--gres=gpu:a40", "1", "a40"),
        ("--gres=gpu:tesla:2", "2", ""),
        ("-p gpu --gres=lscratch:50,gpu:A100:2 --qos=long", "2", "a100"),
        ("--gres=gpu:1,gpumem:20g", "1", ""),
        ("--gres=gpu:1g.10gb:1", "1", "1g.10gb"),
        ("--gres=gpu:nvidia_geforce_rtx_2080_ti:1", "1", "nvidia geforce rtx 2080 ti"),
        ("--gres=shard:4", "1", ""),
        ("--gres=mps:50", "1", ""),
        ("--gpus=2", "2", ""),
        ("--gpus 2 --account lab", "2", ""),
        ("--gpus=1 --gres=gpumem:20g", "1", ""),
        ("--gpus=a40:1 --exclude gpu-1.example.org", "1", "a40"),
        ("-G 2", "2", ""),
        ("-G2", "2", ""),
        ("-G v100:2", "2", "v100"),
        ("--nodes=2 --gpus-per-node 4", "4", ""),
        ("--gpus-per-task=1", "1", ""),
        ("--ntasks=3 --gpus-per-task=1 --gpu-bind=closest", "3", ""),
        ("--tres-per-task=cpu=4,gres/gpu=2", "2", ""),
        ("-l select=1:ncpus=4:mem=24gb:ngpus=2:gpu_type=RTX6000", "2", "RTX6000"),
        ("-lngpus=2", "2", ""),
        ("-l nodes=1:ppn=4:gpus=2:exclusive_process", "2", ""),
        ("-q gpu.q -l h_rt=1:00:00,gpu=2", "2", ""),
        ("-l gpu", "1", ""),
        ("-l gpu=true", "1", ""),
        ("-l gpu_card=2 -l gpu_mem=10G", "2", ""),
        ("-l gpus=1 -l gpu_c=7.0", "1", ""),
        ('-gpu "num=2:j_exclusive=yes:gmodel=TeslaV100"', "2", "TeslaV100"),
        ("-R 'select[mem>=9] span[ptile=1]' -gpu num=2/host:mode=shared", "2", ""),
        ("-q long -gpu -", "1", ""),
        ('-R "select[ngpus>0] rusage[mem=9,ngpus_excl_p=2]"', "2", ""),
        ("request_GPUs = 2; requirements = true", "2", ""),
        ("--resource gpus/nvidia=2", "2", ""),
        ("--gres=gpu:0", "0", ""),
        ("--gpus=0", "0", ""),
        ("-l select=1:ngpus=0", "0", ""),
        ("", "", ""),
        ("--gres=none", "", ""),
        ("-R 'select[!gpu && hname!=gpu01]'", "", ""),
        ("--gres=lscratch:50", "", ""),
        ("--partition=gpu --account lab-gpu -C gpu --qos gpus", "", ""),
        ("--mem-per-gpu=8G --gpu-bind closest", "", ""),
        ("--comment 'needs no gpu' -w gpu01", "", ""),
        ("-q gpu -G team7 -l nodes=gpu01:ppn=2,hostname=gpu02", "", ""),
    ],
)
def test_a_schedulers_options(options, count, model):
    assert from_options(options) == (count, model)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--gres=gpu:null", "gpu:null"),
        ("--gres=gpu:$COUNT", "gpu:$count"),
        ("--gres=gpu:a100:1,gpu:v100:1", "gpu:a100:1,gpu:v100:1"),
        ("--gres=vgpu:2", "vgpu=2"),
        ("--gpus --time=5", "--gpus"),
        ("--gpus=-1", "--gpus -1"),
        ("--gpu-count=2", "--gpu-count"),
        ("-l ngpus=two", "ngpus=two"),
        ("-l site_gpu_units=1", "site_gpu_units=1"),
        ("-R select[ngpus>0]", "ngpus>0"),
        ("-pe gpu-a100 2", "-pe gpu-a100"),
        ("-gpu num=many", "-gpu num=many"),
    ],
)
def test_options_that_name_a_gpu_in_no_known_way(options, named):
    with pytest.raises(Unreadable) as raised:
        from_options(options)
    assert str(raised.value) == named


@pytest.mark.parametrize(
    ("resources", "count", "model"),
    [
        *(({name: 2}, "2", "") for name in ("gpu", "gpus", "GPU", "ngpus", "n_gpu", "num_gpus")),
        *(({name: 2}, "2", "") for name in ("nvidia_gpu", "request_gpus", "gpus_per_node")),
        ({"gpus": 4, "gpu": 2, "gres": "gpu:3"}, "2", ""),
        ({"gpu": True}, "1", ""),
        ({"gpu": "0.5"}, "0.5", ""),
        ({"gpu": "a100:2"}, "2", "a100"),
        ({"gpu": "--gres=gpu:2"}, "2", ""),
        ({"gpu": 1, "gpu_jobs": 1, "slurm_extra": "--gpu-tier=3"}, "1", ""),
        ({"nvidia_gpu": "nvidia-tesla-t4"}, "1", "nvidia t4"),
        ({"gpu_model": "a100,h100"}, "1", "a100,h100"),
        ({"gpus": 2, "gpu_type": "a100"}, "2", "a100"),
        ({"gpu_mem_mb": 8000}, "1", ""),
        ({"gres": "gpu:a100:2"}, "2", "a100"),
        ({"gres": "'gpu:2'", "gpu": 0}, "2", ""),
        ({"gres": "lscratch:9", "gpus": 2, "gpu": 0}, "2", ""),
        ({"slurm_extra": "'--gres=gpu:2'", "gpu_model": "a100"}, "2", "a100"),
        ({"lsf_extra": "-gpu num=2"}, "2", ""),
        ({"slurm": "qos=long gres=gpu:2"}, "2", ""),
        ({"gpu": 0, "gpu_model": "a100"}, "0", ""),
        ({"gres": "gpu:0"}, "0", ""),
        ({"gres": "", "gpu_model": "", "gpu_jobs": 0}, "", ""),
        ({"slurm_partition": "gpu", "cpus_per_gpu": 4, "gpu_manufacturer": "nvidia"}, "", ""),
        ({"tmpdir": "/scratch/gpu-1", "mem_mb": 100, "slurm_extra": "--qos=gpu"}, "", ""),
    ],
)
def test_a_rules_resources(resources, count, model):
    assert from_resources(resources) == (count, model)


@pytest.mark.parametrize(
    "resources",
    [
        {"gpu_jobs": 1},
        {"gpus": "some"},
        {"gpu": "<TBD>"},
        {"gpu": 0, "gres": "gpu:{params.n}"},
        {"slurm_extra": "--gpus=None2:x"},
    ],
)
def test_resources_that_name_a_gpu_in_no_known_way(resources):
    with pytest.raises(Unreadable):
        from_resources(resources)
