"""Which cards the tasks of real Nextflow get, on real runtimes."""

import os
import re
import shlex
import shutil

import pytest
from rig import driver, nextflow
from rig.driver import uuid
from rig.engines import TABLE_HEADING
from rig.nextflow import EXAMPLE, HOLD, REPORT
from rig.runtimes import script

ALL = set(map(uuid, range(4)))
EVERY_TASK = "so every task takes one"


def test_the_readmes_line(machine, docker, root):
    readme = (EXAMPLE.parent.parent / "README.md").read_text()
    (line,) = re.findall(r"(?m)^gpuwrap (pipeline nextflow .*)", readme)
    (machine.folder / "examples").symlink_to(EXAMPLE.parent)
    nextflow.install(machine)
    nextflow.prepare_example(machine, docker, root)
    said = machine.output(*shlex.split(line, comments=True), env={"CUDA_VISIBLE_DEVICES": "1,3"})
    nextflow.check_example(said, [uuid(1), uuid(3)])
    assert said.count("To give one to PREPARE too") == 1
    assert EVERY_TASK not in said and machine.is_free("-n", "all")


@pytest.mark.parametrize("name", ["podman", "apptainer", None])
def test_the_example(request, machine, name, root):
    nextflow.install(machine)
    nextflow.prepare_example(machine, name and request.getfixturevalue(name), root)
    words = ["nextflow", "run", EXAMPLE, "-profile", f"{name},gpu" if name else "gpu"]
    nextflow.check_example(machine.output("--pool=0,1", "pipeline", *words), [uuid(0), uuid(1)])


def test_two_runs_at_once_share_the_node(machine, docker, root):
    nextflow.install(machine)
    nextflow.prepare_example(machine, docker, root)
    line = f"{machine.program[0]} --pool=0,1 pipeline nextflow run {EXAMPLE} -profile docker,gpu"
    both = f"for run in a b; do (mkdir $run; cd $run; {line} -c ../nextflow.config >../$run.out) &"
    assert machine.spawn(["sh", "-c", f"{both} done; wait"]).wait(150) == 0
    said = [(machine.folder / f"{run}.out").read_text() for run in "ab"]
    for each in said:
        nextflow.check_example(each, [uuid(0), uuid(1)])
    nextflow.check_turns("".join(said))


def test_resume_reuses_every_task_with_and_without_gpuwrap(machine, pipeline, docker, root):
    pipeline.config = nextflow.site_config(docker, root)
    pipeline.process("CPU", "beforeScript 'true'")
    with_gpuwrap = [*machine.program, "pipeline"]
    # Each run adds a task, and must find all those of the runs before it.
    for count, prefix in enumerate([[], with_gpuwrap, [], with_gpuwrap], 1):
        pipeline.process("TRAIN", "accelerator 1", tasks=count)
        said = machine.command([*prefix, *pipeline.write(), "-resume"]).stdout
        expected = (count, 1) if count > 1 else (0, 2)
        assert (said.count("Cached process"), said.count("Submitted process")) == expected, said


def test_gpu_tasks_get_their_own_cards_and_others_none(machine, pipeline, runtime, root):
    machine.cards([*map(driver.card, range(3)), driver.card(3, name="Tesla V100-SXM2-16GB")])
    pipeline.config = nextflow.site_config(runtime, root) + "env.CUDA_VISIBLE_DEVICES = '0,1,2,3'"
    pipeline.process("PAIR", "accelerator 2, type: 'nvidia-tesla-a100'", script=HOLD)
    list_nodes = f"export NODES=$(ls /dev | grep nvidia); {HOLD}"
    pipeline.process("TYPED", "accelerator 1, type: 'nvidia-tesla-v100'", script=list_nodes)
    pipeline.process(
        "OWN",
        "accelerator 1, type: 'a100'",
        "containerOptions '--env OWN=$BEFORE'",
        "beforeScript 'BEFORE=kept'",
        script=f"export GROUP=$(id -g); {HOLD}",
    )
    pipeline.process("CPU", script=list_nodes)
    run = pipeline.start()

    pair, typed, own, cpu = map(pipeline.cards, ["PAIR", "TYPED", "OWN", "CPU"])
    assert (len(pair), typed, len(own), cpu) == (2, {uuid(3)}, 1, set())
    assert pair | typed | own == ALL
    hides = runtime.name in ("docker", "podman")
    assert pipeline.seen("TYPED")["CUDA_VISIBLE_DEVICES"] == ("0" if hides else "3")
    idle = pipeline.seen("CPU")
    assert (idle["CUDA_VISIBLE_DEVICES"], idle["NVIDIA_VISIBLE_DEVICES"]) == ("", "void")
    if runtime.name == "podman":  # The only runtime that has device nodes for the stand-in cards.
        node = f"nvidia{driver.card(3)['minor']}"
        assert (pipeline.seen("TYPED")["NODES"], idle["NODES"]) == (node, "")
    assert pipeline.seen("OWN")["OWN"] == "kept"
    assert pipeline.seen("OWN")["GROUP"] == str(4321 if hides else os.getgid())

    leases = "".join(map(str, machine.leases().values()))
    assert len(machine.leases()) == 3
    assert "PAIR (1)" in leases and str(pipeline.work("PAIR")) in leases
    for name in "PAIR", "TYPED", "OWN", "CPU":
        pipeline.release(name)
    assert run.finish() == 0
    said = run.stderr.read()
    assert said.startswith(TABLE_HEADING) and said.count(b"gpuwrap: ") == 1
    assert machine.is_free("-n", "all")


@pytest.mark.parametrize("name", ["docker", "apptainer"])
def test_scratch_tracing_and_odd_paths(request, machine, pipeline, name, root):
    pipeline.folder = machine.folder / ("it's a (run)" + ", too" * (name == "docker"))
    pipeline.folder.mkdir()
    pipeline.config = nextflow.site_config(request.getfixturevalue(name), root)
    pipeline.config += "trace.enabled = true"
    say = "echo $GPUWRAP_COUNT"
    pipeline.process("SCRATCH", "accelerator 2", f"scratch '{machine.folder}'", script=say)
    pipeline.process("HOST", "accelerator 1", "container null", script=say)
    pipeline.run()
    said = [(pipeline.work(each) / ".command.out").read_text() for each in pipeline.names]
    assert said == ["2\n", "1\n"]


def test_a_module_cannot_put_the_runtime_ahead_of_the_shim(machine, pipeline, hpc_runtime, root):
    module = machine.folder / "module"
    script(module / hpc_runtime.name, f'exec {shutil.which(hpc_runtime.name)} "$@"')
    # Until the module is loaded, there is no such runtime.
    machine.environment["PATH"] = f"{machine.folder}/bin:/usr/bin:/bin"
    # As with Lmod, `module` itself comes from the site's BASH_ENV.
    site = machine.folder / "site.bash"
    site.write_text(f"module() {{ PATH={module}:$PATH; }}")
    pipeline.config = nextflow.site_config(hpc_runtime, root)
    pipeline.process("TRAIN", "accelerator 2", "beforeScript 'module load singularity'")
    pipeline.process("HOST", "container null")
    pipeline.run(env={"BASH_ENV": site})
    assert len(pipeline.cards("TRAIN")) == 2
    assert pipeline.seen("HOST")["BASH_ENV"] == str(site)


def test_tasks_with_conda_or_no_container_are_served(machine, pipeline):
    pipeline.config = "env.CUDA_VISIBLE_DEVICES = '0'"
    activate = "beforeScript 'export PYTHONHOME=/conda PYTHONPATH=/conda/lib'"
    pipeline.process("CONDA", "accelerator 2", activate, script=HOLD)
    pipeline.process("OLD", "label 'process_gpu'", script=HOLD)
    pipeline.process("CPU")
    run = pipeline.start("--pool", "1,2,3")
    assert pipeline.cards("CONDA") | pipeline.cards("OLD") == ALL - {uuid(0)}
    assert pipeline.cards("OLD") == {uuid(int(pipeline.seen("OLD")["CUDA_VISIBLE_DEVICES"]))}
    assert pipeline.seen("CONDA")["PYTHONHOME"] == "/conda"
    assert pipeline.seen("CPU")["CUDA_VISIBLE_DEVICES"] == ""
    pipeline.release("CONDA")
    pipeline.release("OLD")
    assert run.finish() == 0


def test_older_marks_get_the_default_request(pipeline, podman, root):
    pipeline.config = nextflow.site_config(podman, root)
    pipeline.process("LABEL", "label 'process_gpu'")
    pipeline.process("EXT", "ext use_gpu: true")
    pipeline.process("EXACT", "accelerator 1")
    pipeline.run("-n", "2")
    assert pipeline.counts() == {"LABEL": 2, "EXT": 2, "EXACT": 1}


def test_the_prefix_works_inside_a_script(machine, pipeline, docker, root):
    inner = f"{machine.program[0]} -n 2 exec sh -c '{REPORT}'"
    pipeline.process("OWN", script=inner)
    pipeline.process("NESTED", "accelerator 3", script=f"echo $GPUWRAP_GRANTED > outer; {inner}")
    launch = " ".join(docker.launch("--rm", "--gpus=2"))
    pipeline.process("DIRECT", script=f"{launch} env > seen")
    pipeline.run()
    assert pipeline.counts() == {"OWN": 2, "NESTED": 2, "DIRECT": 2}
    outer = (pipeline.work("NESTED") / "outer").read_text().strip().split(",")
    assert pipeline.cards("NESTED") < set(outer)


def test_nextflows_own_choice_of_card_is_ignored(machine, pipeline, docker, root):
    """From 26.05, Nextflow sets this variable for each task. Here beforeScript does so."""
    machine.hold("--pool", "0")
    pipeline.config = nextflow.site_config(docker, root)
    pipeline.config += "docker.envWhitelist = 'CUDA_VISIBLE_DEVICES'"
    flag = "containerOptions '--gpus device=$CUDA_VISIBLE_DEVICES'"
    choice = f"beforeScript 'export CUDA_VISIBLE_DEVICES={uuid(0)}'"
    pipeline.process("TRAIN", "accelerator 1", flag, choice)
    pipeline.run("--pool", "0,2", "--no-wait")
    assert pipeline.cards("TRAIN") == {uuid(2)}


@pytest.mark.parametrize("name", ["docker", "apptainer", None])
def test_where_nothing_marks_the_gpu_tasks_each_takes_a_card(request, pipeline, name, root):
    if name:
        pipeline.config = nextflow.site_config(request.getfixturevalue(name), root)
    pipeline.process(
        "FOLD", "label 'process_medium'", script=f"{REPORT}; : train --gpus 1", tasks=2
    )
    pipeline.process("PLAIN", "label 'no_gpu'", "containerOptions '--env A=1'")
    talk = 'echo "under gpuwrap or not, with docker run --gpus"'
    pipeline.process("TALKS", script=f"{REPORT}; {talk}")
    pipeline.process("ZERO", "accelerator 0")
    assert pipeline.run().count(EVERY_TASK) == 1
    assert pipeline.counts() == {"FOLD": 1, "PLAIN": 1, "TALKS": 1, "ZERO": 0}


def test_an_unmarked_task_that_would_see_no_gpu_takes_none(machine, pipeline, docker, root):
    machine.hold("-n", "all")
    pipeline.config = nextflow.site_config(docker, root).replace("--gpus all", "")
    pipeline.process("CPU")
    assert EVERY_TASK not in pipeline.run("--no-wait")
    assert "GPUWRAP_LEASE" not in pipeline.seen("CPU")


def test_only_an_empty_pool_lets_a_labelled_task_go_without(pipeline):
    pipeline.process("MAYBE", "label 'process_gpu'")
    assert "can ever meet" in pipeline.run("--model=k80", status=1)
    assert not pipeline.has_run("MAYBE")
    pipeline.run(env={"CUDA_VISIBLE_DEVICES": ""})
    assert pipeline.cards("MAYBE") == set()


def test_a_type_that_the_pool_lacks_is_refused_unless_ignored(pipeline):
    pipeline.process("TRAIN", "accelerator 1, type: 'nvidia-tesla-k80'")
    said = pipeline.run(status=1)
    assert "can ever meet" in said and "--ignore-type" in said and not pipeline.has_run("TRAIN")
    pipeline.run("--ignore-type")
    assert len(pipeline.cards("TRAIN")) == 1


def test_a_host_script_that_names_its_cards_holds_those(pipeline):
    pipeline.config = "process.errorStrategy = 'ignore'"
    choose = "export CUDA_VISIBLE_DEVICES"
    pipeline.process("PICKY", "accelerator 1", script=f"{choose}=2; {REPORT}")
    pipeline.process("UNMARKED", script=f'{choose}="1,2"; {REPORT}')
    pipeline.process("OUTSIDE", "accelerator 1", script=f"{choose}=3; {REPORT}")
    pipeline.process("POLITE", script=f"{choose}=$CUDA_VISIBLE_DEVICES # {choose}=0\n{REPORT}")
    said = pipeline.run("--pool=0,1,2")
    assert pipeline.cards("PICKY") == {uuid(2)} and pipeline.cards("POLITE") == set()
    assert pipeline.cards("UNMARKED") == {uuid(1), uuid(2)}
    assert "OUTSIDE (1): the script's CUDA_VISIBLE_DEVICES=3 names GPU 3" in said
    assert not pipeline.has_run("OUTSIDE")


def test_with_sudo_gpu_tasks_are_refused_and_others_run(machine, pipeline, docker, root):
    script(machine.folder / "bin/sudo", f'PATH={os.environ["PATH"]} exec "$@"')
    pipeline.config = nextflow.site_config(docker, root)
    pipeline.config += "docker.sudo = true\nprocess.errorStrategy = 'ignore'"
    pipeline.process("TRAIN", "accelerator 1")
    pipeline.process("LABEL", "label 'process_gpu'")
    pipeline.process("CPU")
    said = pipeline.run()
    assert said.count("with docker.sudo this task would use a GPU without a lease") == 2
    assert [name for name in pipeline.names if pipeline.has_run(name)] == ["CPU"]


@pytest.mark.parametrize("name", ["charliecloud", "sarus", "shifter"])
def test_a_runtime_that_has_no_shim_runs_no_gpu_task(machine, pipeline, name):
    for program in "ch-run", "ch-convert", "sarus", "shifter", "shifterimg":
        script(machine.folder / "bin" / program, f'case "$*" in *.command.sh*) {REPORT};; esac')
    pipeline.config = f"""
        {name}.enabled = true
        process.container = '{machine.folder}'
        process.errorStrategy = 'ignore'
    """
    pipeline.process("TRAIN", "accelerator 1")
    pipeline.process("CPU")
    said = pipeline.run()
    assert f"TRAIN (1): under {name} this task would use a GPU" in said
    assert not pipeline.has_run("TRAIN") and "CPU (1): under" not in said
    # This release writes a line for Shifter that Bash cannot run.
    assert pipeline.has_run("CPU") == (name != "shifter")
