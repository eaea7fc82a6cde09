"""Shares and packing under real Nextflow."""

import pytest
from rig import nextflow
from rig.nextflow import REPORT
from rig.packing import Crowding

MAY_BE_PACKING = "packing may be the cause"


def share(pipeline, name):
    return pipeline.seen(name).get("GPUWRAP_SHARE")


def test_gpu_memory_is_a_share_with_or_without_a_container(machine, pipeline, docker, root):
    pipeline.config = nextflow.site_config(docker, root)
    pipeline.process("UNIT", "ext gpu_memory: 10.GB")
    pipeline.process("TEXT", "ext gpu_memory: '4 GB'", "container null")
    pipeline.process("PAIR", "ext gpu_memory: 2560.MB", "accelerator 2")
    pipeline.process("OFF", "ext gpu_memory: 10.GB", "accelerator 0")
    pipeline.process("CPU")
    pipeline.run("--memory=auto")
    assert pipeline.counts() == {"UNIT": 1, "TEXT": 1, "PAIR": 2, "OFF": 0, "CPU": 0}
    assert [share(pipeline, name) for name in ("UNIT", "TEXT", "PAIR")] == ["0.25", "0.1", "0.0625"]


def test_the_recipe_for_a_retry_with_more_memory(pipeline):
    recipe = "ext.gpu_memory = { 16.GB * task.attempt }; errorStrategy = 'retry'; maxRetries = 1"
    pipeline.config = f"process {{ withName: 'FOLD' {{ {recipe} }} }}"
    pipeline.process("FOLD", script=f'{REPORT}; [ "$GPUWRAP_SHARE" != 0.4 ]')
    pipeline.process("CPU")
    pipeline.process("NO_UNIT", "ext gpu_memory: 16", "errorStrategy 'ignore'")
    said = pipeline.run()
    assert len(pipeline.attempts("FOLD")) == 2 and share(pipeline, "FOLD") == "0.8"
    assert not pipeline.cards("CPU")
    assert "'16' is not a size" in said and not pipeline.has_run("NO_UNIT")


@pytest.mark.parametrize("version", [nextflow.OLDEST, nextflow.NEWEST])
def test_a_packed_task_that_fails_gets_a_whole_card_with_no_edit(one_card, version):
    pipeline, tasks = nextflow.Pipeline(one_card, version), Crowding(one_card)
    pipeline.process("TRAIN", "accelerator 1", script=f"{tasks.program} 1", tasks=3)
    said = pipeline.run("--memory=auto")
    assert len(tasks.attempts()) == 2 and MAY_BE_PACKING in said


def test_the_spare_attempt_leaves_the_pipelines_own_retry_and_resume(one_card, pipeline):
    tasks = Crowding(one_card, failures=2)
    own = "accelerator 1", "errorStrategy 'retry'", "maxRetries 1", "tag 'same'"
    pipeline.process("TRAIN", *own, script=f"{tasks.program} 1", tasks=3)
    pipeline.run("--memory=auto")
    assert len(tasks.attempts()) == 3
    resumed = one_card.output("--memory=auto", "pipeline", *pipeline.write(), "-resume")
    assert resumed.count("Cached process") == 3
