"""Real Snakemake on real Apptainer and Singularity."""

import shutil

import pytest
from rig import driver
from rig.driver import uuid
from rig.engines import EXAMPLES, check_example, installed
from rig.nextflow import add_bash
from rig.processes import eventually, kill
from rig.runtimes import script

SNAKEMAKE = ["pipeline", "snakemake", "--cores=8", "--scheduler=greedy"]
CONTAINED = ["--sdm=apptainer", "--apptainer-args=--userns --nv"]
EXAMPLE = f"--snakefile={EXAMPLES}/snakemake/Snakefile"

REPORT = 'echo "${{GPUWRAP_GRANTED:-}}/$CUDA_VISIBLE_DEVICES" > {rule}; mv {rule} {rule}.seen'
HOLD = f"{REPORT}; until [ -e release ]; do sleep 0.1; done"


@pytest.fixture(scope="session")
def image(new_folder, root_folder, apptainer):
    installed("snakemake")
    return add_bash(root_folder, new_folder())


def rules(machine, **described):
    """Write a Snakefile. Each rule is given as the lines of its directives."""
    text = f"rule all:\n    input: {[f'{name}.done' for name in described]}\n"
    for name, lines in described.items():
        text += "\n    ".join([f"rule {name}:", f"output: touch('{name}.done')", *lines]) + "\n"
    (machine.folder / "Snakefile").write_text(text)


def seen(machine, rule):
    """A job's grant and its CUDA_VISIBLE_DEVICES, once it has started."""
    path = machine.folder / f"{rule}.seen"
    eventually(path.exists)
    return tuple(path.read_text().strip().split("/"))


def test_the_example(machine, image, hpc_runtime):
    # Snakemake takes `apptainer` if there is one.
    script(machine.folder / "bin" / hpc_runtime.name, f'exec {shutil.which(hpc_runtime.name)} "$@"')
    (machine.folder / "bin/snakemake").symlink_to(installed("snakemake"))
    path = {"PATH": f"{machine.folder}/bin:/usr/bin:/bin"}
    words = [*SNAKEMAKE, EXAMPLE, *CONTAINED, f"--config=image={image}"]
    check_example(machine.output("--pool=1,3", *words, env=path))
    assert machine.is_free("-n", "all")


def test_the_example_needs_no_gpu(driverless, image):
    result = driverless.run("--pool=a,b", *SNAKEMAKE, EXAMPLE)
    assert result.returncode == 0 and "WARNING" not in result.stderr, result.stderr
    check_example(result.stdout, "ab")


def test_rules_get_their_own_cards_at_once_and_others_none(machine, image):
    machine.cards([driver.p100(0), driver.card(1), driver.card(2), driver.k80(3)])
    contained, hold = f"container: '{image}'", f"shell: {HOLD!r}"
    rules(
        machine,
        pair=["resources: gpu=2, gpu_model='a100,h100'", contained, hold],
        on_host=["resources: gpu=lambda wildcards: 1, gpu_model='p100'", hold],
        python=["resources: gpu_model='k80'", f"run: shell({HOLD!r})"],
        cpu=[contained, hold],
        cpu_on_host=[hold],
    )
    run = machine.start(*SNAKEMAKE, *CONTAINED, "--quiet=all")
    assert seen(machine, "pair") == (f"{uuid(1)},{uuid(2)}", "1,2")
    assert seen(machine, "on_host") == (uuid(0), "0")
    assert seen(machine, "python") == (uuid(3), "3")
    assert seen(machine, "cpu") == seen(machine, "cpu_on_host") == ("", "")
    tasks = {lease["caller"]["task"] for lease in machine.leases().values()}
    assert tasks == {"pair", "on_host", "python"}
    (machine.folder / "release").touch()
    assert run.finish() == 0 and machine.is_free("-n", "all")


def test_a_model_that_the_pool_lacks_is_refused_unless_ignored(machine, image):
    resources = "resources: gpu=1, gpu_model='v100'"
    rules(machine, train=[resources, f"container: '{image}'", f"shell: {REPORT!r}"])
    result = machine.run(*SNAKEMAKE, *CONTAINED)
    assert result.returncode == 1 and "v100" in result.stderr and "--ignore-type" in result.stderr
    machine.output("--ignore-type", *SNAKEMAKE, *CONTAINED)
    assert seen(machine, "train") == (uuid(0), "0")


def test_a_job_that_waits_when_snakemake_is_killed_never_runs(one_card, image):
    holder = one_card.hold()
    rules(one_card, train=["resources: gpu=1", f"container: '{image}'", f"shell: {REPORT!r}"])
    run = one_card.start(*SNAKEMAKE, *CONTAINED).queued()
    kill(run.pid)
    run.says("will not run")
    holder.finish()
    assert one_card.is_free() and not (one_card.folder / "train.seen").exists()


def test_a_snakemake_that_does_not_load_the_executor_is_reported(machine):
    old = script(machine.folder / "old/snakemake", "echo 7.32.4")
    result = machine.run("pipeline", old)
    assert "WARNING" in result.stderr and "needs Snakemake" in result.stderr
