"""Nextflow's tasks on real runtimes. All but the last test use the rig's launcher for Nextflow."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from rig import driver, nextflow
from rig.driver import uuid
from rig.nextflow import HOLD, REPORT
from rig.processes import PATIENCE, eventually, state
from rig.runtimes import script

EXAMPLE = Path(__file__).parent.parent / "examples/nextflow"
ALL = set(map(uuid, range(4)))


@pytest.fixture(scope="session")
def root(new_folder, root_folder):
    return nextflow.add_bash(root_folder, new_folder())


@pytest.fixture
def pipeline(machine):
    tools = nextflow.install(machine.folder / "bin")
    machine.environment["PATH"] = f"{tools}:{machine.environment['PATH']}"
    return nextflow.Pipeline(machine)


def waiters(machine):
    return list(machine.state.glob("*.wait"))


def test_gpu_tasks_get_their_own_cards_and_others_none(machine, pipeline, runtime, root):
    machine.cards([*map(driver.card, range(3)), driver.card(3, name="Tesla V100-SXM2-16GB")])
    pipeline.config = nextflow.site_config(runtime, root) + "env.CUDA_VISIBLE_DEVICES = '0,1,2,3'"
    pipeline.process("PAIR", "accelerator 2, type: 'nvidia-tesla-a100'", script=HOLD)
    pipeline.process("TYPED", "accelerator 1, type: 'nvidia-tesla-v100'", script=HOLD)
    pipeline.process(
        "OWN",
        "accelerator 1, type: 'a100'",
        "containerOptions '--env OWN=$BEFORE'",
        "beforeScript 'BEFORE=kept'",
        script=f"export GROUP=$(id -g); {HOLD}",
    )
    pipeline.process("CPU", script=f"export NODES=$(ls /dev | grep nvidia); {HOLD}")
    run = pipeline.start()

    pair, typed, own, cpu = map(pipeline.cards, ["PAIR", "TYPED", "OWN", "CPU"])
    assert (len(pair), typed, len(own), cpu) == (2, {uuid(3)}, 1, set())
    assert pair | typed | own == ALL
    hides = runtime.name in ("docker", "podman")
    assert pipeline.seen("TYPED")["CUDA_VISIBLE_DEVICES"] == ("0" if hides else "3")
    idle = pipeline.seen("CPU")
    assert (idle["CUDA_VISIBLE_DEVICES"], idle["NVIDIA_VISIBLE_DEVICES"]) == ("", "void")
    assert idle["NODES"] == ""
    assert pipeline.seen("OWN")["OWN"] == "kept"
    assert pipeline.seen("OWN")["GROUP"] == "4321" or not hides

    leases = "".join(map(str, machine.leases().values()))
    assert len(machine.leases()) == 3
    assert "PAIR (1)" in leases and str(pipeline.work("PAIR")) in leases
    for name in "PAIR", "TYPED", "OWN", "CPU":
        pipeline.release(name)
    assert (run.finish(), run.stderr.read()) == (0, b"")
    assert machine.is_free("-n", "all")


@pytest.mark.parametrize("name", ["docker", "apptainer"])
def test_scratch_tracing_schedulers_and_odd_paths(request, machine, pipeline, name, root):
    pipeline.folder = machine.folder / ("it's a (run)" + ", too" * (name == "docker"))
    pipeline.folder.mkdir()
    pipeline.config = nextflow.site_config(request.getfixturevalue(name), root)
    pipeline.config += "trace.enabled = true"
    say = "echo $GPUWRAP_COUNT"
    pipeline.process("SCRATCH", "accelerator 2", f"scratch '{machine.folder}'", script=say)
    pipeline.process("GRID", "accelerator 3", "executor 'grid'", script=say)
    pipeline.process("HOST", "accelerator 1", "executor 'grid'", "container ''", script=say)
    assert pipeline.run() == ""
    said = [(pipeline.work(each) / ".command.out").read_text() for each in pipeline.names]
    assert said == ["2\n", "3\n", "1\n"]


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
    pipeline.process("HOST", "container ''")
    assert pipeline.run(env={"BASH_ENV": site}) == ""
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
    assert pipeline.seen("OLD")["CUDA_VISIBLE_DEVICES"] in "123"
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
    assert [len(pipeline.cards(name)) for name in pipeline.names] == [2, 2, 1]


def test_the_prefix_works_inside_a_script(machine, pipeline, docker, root):
    inner = f"{machine.program[0]} -n 2 exec sh -c '{REPORT}'"
    pipeline.process("OWN", script=inner)
    pipeline.process("NESTED", "accelerator 3", script=f"echo $GPUWRAP_GRANTED > outer; {inner}")
    launch = " ".join(docker.launch("--rm", "--gpus=2"))
    pipeline.process("DIRECT", script=f"{launch} env > seen")
    pipeline.run()
    assert [len(pipeline.cards(name)) for name in pipeline.names] == [2, 2, 2]
    outer = (pipeline.work("NESTED") / "outer").read_text().strip().split(",")
    assert pipeline.cards("NESTED") < set(outer)


def test_nextflows_own_choice_of_card_is_ignored(machine, pipeline, docker, root):
    machine.hold("--pool", "0")
    pipeline.config = nextflow.site_config(docker, root)
    pipeline.config += "executor.throttle = true\ndocker.envWhitelist = 'CUDA_VISIBLE_DEVICES'"
    flag = "containerOptions '--gpus device=$CUDA_VISIBLE_DEVICES'"
    pipeline.process("TRAIN", "accelerator 1", flag, "beforeScript 'printenv > before'")
    pipeline.run("--pool", "0,2", "--no-wait")
    assert f"CUDA_VISIBLE_DEVICES={uuid(0)}\n" in (pipeline.work("TRAIN") / "before").read_text()
    assert pipeline.cards("TRAIN") == {uuid(2)}


@pytest.mark.parametrize("name", ["docker", "podman", "apptainer", "singularity", "host"])
def test_a_task_cancelled_while_it_waits_never_runs(request, one_card, pipeline, name, root):
    if name != "host":
        pipeline.config = nextflow.site_config(request.getfixturevalue(name), root)
    holder = one_card.hold()
    pipeline.process("TRAIN", "accelerator 1")
    run = pipeline.start()
    eventually(lambda: waiters(one_card))
    run.terminate()
    run.wait(PATIENCE)
    eventually(lambda: not pipeline.processes("TRAIN"))
    holder.finish()
    assert one_card.is_free() and not pipeline.has_run("TRAIN")


@pytest.mark.parametrize("moment", ["while it waits", "before it reaches the shim"])
def test_a_task_whose_shell_is_killed_never_runs(one_card, pipeline, docker, root, moment):
    holder = one_card.hold()
    pipeline.config = nextflow.site_config(docker, root)
    directives = ["accelerator 1", "beforeScript 'echo $$ > shell'"]
    if moment != "while it waits":
        stall = "$(kill -9 $$; while [ -e /proc/$$ ]; do sleep 0.05; done)"
        directives.append(f"containerOptions '{stall}'")
        holder.finish()
    # The run goes on, and its shims with it.
    pipeline.process("OTHER", "container ''", script=HOLD)
    pipeline.process("TRAIN", *directives)
    pipeline.start()
    if moment == "while it waits":
        eventually(lambda: waiters(one_card))
        os.kill(int((pipeline.work("TRAIN") / "shell").read_text()), signal.SIGKILL)
    errors = pipeline.work("TRAIN") / ".command.err"
    eventually(lambda: errors.exists() and not pipeline.processes("TRAIN"))
    assert "will not run" in errors.read_text()
    assert not pipeline.has_run("TRAIN") and not docker.containers()


def test_a_cancelled_task_keeps_its_card_until_it_has_wound_up(one_card, pipeline):
    wind_up = "touch winding; until [ -e release ]; do sleep 0.1 || true; done; exit"
    pipeline.process("TRAIN", "accelerator 1", script=f"trap '{wind_up}' TERM; {HOLD}")
    run = pipeline.start()
    pipeline.seen("TRAIN")
    run.terminate()
    eventually((pipeline.work("TRAIN") / "winding").exists)
    assert not one_card.is_free()
    pipeline.release("TRAIN")
    eventually(one_card.is_free)


def test_a_long_wait_shows_on_the_terminal(one_card, pipeline):
    holder = one_card.hold()
    pipeline.process("TRAIN", "accelerator 1")
    run = pipeline.start()
    run.says("TRAIN (1)")
    holder.finish()
    assert run.finish() == 0 and pipeline.cards("TRAIN") == {uuid(0)}


def test_a_task_that_runs_out_of_time_can_be_retried(one_card, pipeline, apptainer, root):
    one_card.hold()
    pipeline.config = nextflow.site_config(apptainer, root)
    pipeline.process("TRAIN", "accelerator 1")
    pipeline.run("--timeout", "0.1", "--timeout-status", "175", status=1)
    assert (pipeline.work("TRAIN") / ".exitcode").read_text() == "175"


def test_a_type_that_the_pool_lacks_is_refused_unless_ignored(pipeline):
    pipeline.process("TRAIN", "accelerator 1, type: 'nvidia-tesla-k80'")
    said = pipeline.run(status=1)
    assert "k80" in said and "--ignore-type" in said and not pipeline.has_run("TRAIN")
    pipeline.run("--ignore-type")
    assert len(pipeline.cards("TRAIN")) == 1


def test_sudo_is_reported_while_the_run_goes_on(machine, pipeline, docker, root):
    script(machine.folder / "bin/sudo", f'PATH={os.environ["PATH"]} exec "$@"')
    pipeline.config = nextflow.site_config(docker, root) + "docker.sudo = true"
    pipeline.process("TRAIN", "accelerator 1", script=HOLD, tasks=2)
    pipeline.process("CPU")
    run = pipeline.start("--quiet")
    said = run.says("docker.sudo")
    assert re.search(r"WARNING: TRAIN \(\d\) was started without a lease", said)
    for index in 1, 2:
        pipeline.seen("TRAIN", index)
        pipeline.release("TRAIN", index)
    assert run.finish() == 0
    rest = run.stderr.read().decode()
    assert "2 of 2 GPU tasks had no lease" in rest and "TRAIN" not in rest


def test_other_escapes_are_reported(pipeline):
    pipeline.process("LOST", "accelerator 1", "clusterOptions '--export=NONE'")
    pipeline.process("PICKY", "accelerator 1", script="CUDA_VISIBLE_DEVICES=0 true")
    pipeline.process("POLITE", "accelerator 1", script="echo CUDA_VISIBLE_DEVICES=$GPUWRAP_COUNT")
    pipeline.process("UNSTARTED", "accelerator 1", "beforeScript 'exit 0'")
    said = "".join(re.findall("WARNING.*\n", pipeline.run(status=1)))
    assert "LOST (1) was started without a lease" in said
    assert "PICKY (1) picks its own GPUs with CUDA_VISIBLE_DEVICES=0" in said
    assert "1 of 4 GPU tasks" in said and said.count("WARNING") == 3


def test_a_nextflow_too_old_for_the_config_is_reported(pipeline, docker, root):
    pipeline.config = nextflow.site_config(docker, root) + "executor.predatesLabels = true"
    pipeline.process("ANY", tasks=2)
    assert pipeline.run().count("needs Nextflow 22.10") == 1
    assert len(pipeline.cards("ANY")) == 1


def test_a_run_with_no_gpu_task_says_so(pipeline):
    pipeline.process("CPU")
    assert "no task of this run asked for a GPU" in pipeline.run()


def test_a_run_in_the_background_keeps_its_shims(machine, pipeline):
    gate = "beforeScript 'until [ -e ../../go ]; do sleep 0.1; done'"
    pipeline.process("TRAIN", "accelerator 1", gate)
    words = pipeline.write()
    before = set(os.listdir(machine.folder))
    assert machine.start("pipeline", *words, "-bg").finish() == 0
    pid = int((machine.folder / ".nextflow.pid").read_text())
    assert state(pid) != "Z"
    (machine.folder / "go").touch()
    assert len(pipeline.cards("TRAIN")) == 1
    left = {".nextflow.pid", "go", "state", "work"}
    eventually(lambda: state(pid) == "Z" and set(os.listdir(machine.folder)) == before | left)


def test_lasting_shims_with_the_shipped_config(machine, pipeline, runtime, root):
    shims = machine.folder / "shims"
    machine.output("shim", shims)
    pipeline.config = nextflow.site_config(runtime, root)
    pipeline.process("TRAIN", "accelerator 2")
    pipeline.process("SHARE", "containerOptions '--env GPUWRAP_GPUS=0.5'")
    pipeline.process("CPU")
    words = [*pipeline.write(), "-c", shims / "gpuwrap.config"]
    result = machine.command(words, env={"PATH": f"{shims}:{machine.environment['PATH']}"})
    assert result.returncode == 0, result.stderr
    assert [len(pipeline.cards(name)) for name in pipeline.names] == [2, 1, 0]
    assert pipeline.seen("SHARE")["GPUWRAP_SHARE"] == "0.5"


def test_run_options_carry_a_request_without_the_config(machine, pipeline, docker, root):
    shims = machine.folder / "shims"
    machine.output("shim", shims)
    pipeline.config = nextflow.site_config(docker, root).replace("--gpus all", "-e GPUWRAP_GPUS=2")
    pipeline.process("ANY")
    machine.command(pipeline.write(), env={"PATH": f"{shims}:{machine.environment['PATH']}"})
    assert len(pipeline.cards("ANY")) == 2


def example(machine, runtime, root, *more, **options):
    """Run the example on two cards, check what its tasks say, and return all its output."""
    words = ["--pool", "1,3", "pipeline", "nextflow", "run", EXAMPLE]
    if runtime:
        (machine.folder / "site.config").write_text(nextflow.site_config(runtime, root))
        words += ["-profile", runtime.name, "-c", "site.config"]
    said = machine.output(*words, *more, **options)
    tasks = re.findall(r"(\w+) \w: GPUs \[(.*)\]", said)
    counts = sorted((name, cards.count("GPU-")) for name, cards in tasks)
    assert counts == [("align", 2), *[("prepare", 0)] * 2, *[("train", 1)] * 3]
    assert set(re.findall(r"GPU-[\w-]+", said)) == {uuid(1), uuid(3)}
    return said


@pytest.mark.parametrize("name", ["docker", None])
def test_the_example(request, machine, pipeline, name, root):
    example(machine, name and request.getfixturevalue(name), root)


@pytest.mark.nextflow
@pytest.mark.skipif(not shutil.which("nextflow"), reason="Nextflow is absent")
@pytest.mark.parametrize("name", ["docker", "podman", "apptainer", "singularity", None])
def test_the_example_on_nextflow_itself(request, machine, name, root):
    runtime = name and request.getfixturevalue(name)
    env = {key: value for key, value in os.environ.items() if key.startswith(("NXF_", "JAVA_"))}
    env.setdefault("NXF_HOME", Path.home() / ".nextflow")
    example(machine, runtime, root, "-ansi-log", "false", env=env)
    # The second run has other shims, and a config at another path.
    resumed = example(machine, runtime, root, "-ansi-log", "false", "-resume", env=env)
    assert len(re.findall("(?i)cached process", resumed)) == 6
