"""Real Snakemake on real Apptainer and Singularity."""

import os
import re
import shutil
import signal
import textwrap

import pytest
from rig import driver
from rig.driver import uuid
from rig.engines import EXAMPLES, check_example, installed, release, waiters
from rig.nextflow import add_bash
from rig.packing import Crowding
from rig.processes import PATIENCE, eventually, kill
from rig.runtimes import script

SNAKEMAKE = ["pipeline", "snakemake", "--cores=8", "--scheduler=greedy"]
CONTAINED = ["--sdm=apptainer", "--apptainer-args=--userns --nv"]
EXAMPLE = f"--snakefile={EXAMPLES}/snakemake/Snakefile"
EVERY_JOB = "so every job that would see one takes one"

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
    check_example(driverless.output("--pool=0,1", *SNAKEMAKE, EXAMPLE), "01")


def test_a_rules_runtime_is_its_time(one_card, image):
    holder, hold = one_card.hold(), f"shell: {REPORT!r}"
    rules(
        one_card,
        contained=["resources: gpu=1, runtime='2h'", f"container: '{image}'", hold],
        on_host=["resources: gpu=1, runtime=5", hold],
        unknown=["resources: gpu=1", hold],
    )
    run = one_card.start(*SNAKEMAKE, *CONTAINED, "--quiet=all")
    eventually(lambda: waiters(one_card) == 3)
    times = {each["task"]: each["time_seconds"] for each in one_card.status()["queue"]}
    assert times == {"contained": 7200, "on_host": 300, "unknown": None}
    assert holder.finish() == run.wait(PATIENCE) == 0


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


def test_other_spellings_of_a_request(machine, image):
    profile = machine.folder / "profile"
    profile.mkdir()
    (profile / "config.yaml").write_text(
        """
        default-resources: {gpu: 0, slurm_partition: gpu}
        set-resources: {from_profile: {slurm_extra: "'--gpus-per-node=3'"}}
        """
    )
    described = {
        "plural": "gpus=1",
        "gres": "gres='gpu:a100:2'",
        "extra": "slurm_extra=lambda wildcards: '--qos=long -G 2'",
        "from_profile": "mem_mb=1",
        "share": "gpu=0.25",
        "scratch": "gres='lscratch:50'",
        "odd": "gres='gpu:many'",
    }
    command = "echo ${{GPUWRAP_SHARE:-}} > {rule}.share; " + REPORT
    contained, report = f"container: '{image}'", f"shell: {command!r}"
    rules(machine, **{n: [f"resources: {x}", contained, report] for n, x in described.items()})
    options = "--profile=profile", "--keep-going", "--resources=gpu=4"
    result = machine.run(*SNAKEMAKE, *CONTAINED, *options)
    counts = {path.stem: path.read_text().count("GPU-") for path in machine.folder.glob("*.seen")}
    expected = {"plural": 1, "gres": 2, "extra": 2, "from_profile": 3, "share": 1, "scratch": 0}
    assert counts == expected, result.stderr
    assert (machine.folder / "share.share").read_text() == "0.25\n"
    assert "how many GPUs 'gpu:many' in rule odd asks for" in result.stderr
    assert result.returncode == 1 and 'File "' not in result.stderr


def test_where_no_rule_is_marked_a_job_that_would_see_a_gpu_takes_one(machine, image):
    contained, report = f"container: '{image}'", f"shell: {REPORT!r}"
    rules(
        machine,
        contained=["resources: runtime=5", contained, report],
        on_host=[report],
        zero=["resources: gpu=0", contained, report],
    )
    result = machine.run("--pool=2", *SNAKEMAKE, *CONTAINED)
    assert result.returncode == 0 and result.stderr.count(EVERY_JOB) == 1, result.stderr
    assert seen(machine, "contained") == seen(machine, "on_host") == (uuid(2), "2")
    assert seen(machine, "zero") == ("", "")


def test_a_command_that_starts_apptainer_with_a_gpu_flag_marks_its_rule(machine, image):
    own = f"apptainer exec --userns --nv {image} sh -c '{REPORT}'"
    rules(machine, own=[f"shell: {own!r}"], cpu=[f"container: '{image}'", f"shell: {REPORT!r}"])
    result = machine.run("--pool=2", *SNAKEMAKE, *CONTAINED)
    assert result.returncode == 0 and "To give one to cpu too" in result.stderr, result.stderr
    assert (seen(machine, "own"), seen(machine, "cpu")) == ((uuid(2), "2"), ("", ""))


@pytest.mark.parametrize(
    ("options", "other", "variables"),
    [
        (["--apptainer-args=--userns"], "shell: 'true'", {}),
        (["--set-resources", "other:gres='gpu:1'"], "shell: 'true'", {}),
        ([], "shell: 'cd .; gpuwrap-exec train'", {}),
        ([], "shell: 'true'", {"CUDA_VISIBLE_DEVICES": ""}),
    ],
    ids=["no flag", "marked by an option", "marked by its command", "empty pool"],
)
def test_when_an_unmarked_job_takes_no_card(one_card, image, options, other, variables):
    one_card.hold()
    plain = ["resources: runtime=5", f"container: '{image}'", f"shell: {REPORT!r}"]
    rules(one_card, plain=plain, other=[other])
    words = ["--no-wait", *SNAKEMAKE, "plain.done", *CONTAINED, *options]
    result = one_card.run(*words, env=variables)
    assert result.returncode == 0 and EVERY_JOB not in result.stderr, result.stderr
    assert seen(one_card, "plain") == ("", "")


def test_a_model_that_the_pool_lacks_is_refused_unless_ignored(machine, image):
    resources = "resources: gpu=1, gpu_model='v100'"
    rules(machine, train=[resources, f"container: '{image}'", f"shell: {REPORT!r}"])
    result = machine.run(*SNAKEMAKE, *CONTAINED)
    assert result.returncode == 1
    assert "can ever meet" in result.stderr and "--ignore-type" in result.stderr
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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_a_signal_to_snakemake_alone_cancels_the_jobs_that_wait(machine, image, number):
    holder = machine.hold("--pool=0")
    rules(
        machine,
        running=[f"shell: {HOLD!r}"],
        contained=["resources: gpu=1", f"container: '{image}'", f"shell: {REPORT!r}"],
        on_host=["resources: gpu=1", f"shell: {REPORT!r}"],
    )
    run = machine.start("--pool=0", *SNAKEMAKE, *CONTAINED)
    eventually(lambda: waiters(machine) == 2)
    seen(machine, "running")
    run.send_signal(number)
    eventually(lambda: waiters(machine) == 0)
    holder.finish()
    (machine.folder / "release").touch()
    assert run.wait(PATIENCE) == 1
    assert [path.stem for path in machine.folder.glob("*.seen")] == ["running"]


def joined(machine, kind, writer, reader):
    """Write a Snakefile whose two rules run at once, and that reports what each of them had."""
    feed, take = {
        "pipe": ("echo food > {output}", "cp {input} {output}"),
        "service": (
            "touch {output}; exec sleep 60",
            "until [ -e writer.seen ]; do sleep 0.1; done",
        ),
    }[kind]
    lines = [
        "rule reader:",
        *("    " + line for line in ["input: 'between'", "output: touch('done')", *reader]),
        f"    shell: {f'{REPORT}; {take}'!r}",
        "rule writer:",
        *("    " + line for line in [f"output: {kind}('between')", *writer]),
        f"    shell: {f'{REPORT}; {feed}'!r}",
    ]
    (machine.folder / "Snakefile").write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize("kind", ["pipe", "service"])
def test_a_rule_on_the_host_that_is_joined_to_another_gets_its_card(machine, image, kind):
    machine.hold("--pool=0")
    joined(machine, kind, ["resources: gpu=1"], [])
    machine.output("--pool=0,2", *SNAKEMAKE)
    assert seen(machine, "writer") == (uuid(2), "2") and (machine.folder / "done").exists()
    eventually(lambda: machine.is_free("--pool=2"))
    assert "Nothing to be done" in machine.run(*SNAKEMAKE).stderr


def test_joined_rules_take_their_cards_together(machine, image):
    """One that started alone would keep its card for as long as the other waited."""
    holder = machine.hold("--pool=0")
    lines = ["resources: gpu=1", f"container: '{image}'"]
    joined(machine, "pipe", lines, lines)
    run = machine.start("--pool=0,2", *SNAKEMAKE, *CONTAINED)
    eventually(lambda: waiters(machine))
    assert len(machine.leases()) == 1
    holder.finish()
    assert run.wait(PATIENCE) == 0
    assert {seen(machine, "writer")[0], seen(machine, "reader")[0]} == {uuid(0), uuid(2)}


def test_joined_rules_that_are_not_marked_use_the_same_card(machine, image):
    lines = [f"container: '{image}'"]
    joined(machine, "pipe", lines, lines)
    machine.output("--pool=2", *SNAKEMAKE, *CONTAINED)
    assert seen(machine, "writer") == seen(machine, "reader") == (uuid(2), "2")


@pytest.mark.parametrize(
    ("writer", "cause"),
    [
        (["resources: gpu=1"], "Give each a container"),
        (["resources: gpu_model='a100'", "container: 'IMAGE'"], "different models"),
        (["resources: gpu=2", "container: 'IMAGE'"], "asks for 3 GPUs"),
    ],
    ids=["on the host", "models", "more than the pool"],
)
def test_joined_rules_that_cannot_have_their_own_cards_are_refused(machine, image, writer, cause):
    writer = [line.replace("IMAGE", str(image)) for line in writer]
    joined(machine, "pipe", writer, ["resources: gpu=1", f"container: '{image}'"])
    result = machine.run("--pool=0,2", *SNAKEMAKE, *CONTAINED)
    assert result.returncode == 1 and cause in result.stderr, result.stderr
    assert 'File "' not in result.stderr and not list(machine.folder.glob("*.seen"))


def test_a_wrapper_cannot_put_the_runtime_before_its_shim(machine, image):
    """As `module load apptainer` does."""
    runtimes = os.path.dirname(installed("apptainer"))
    site = machine.folder / "site/snakemake"
    script(site, f'PATH={runtimes}:$PATH exec {installed("snakemake")} "$@"')
    rules(machine, train=["resources: gpu=1", f"container: '{image}'", f"shell: {REPORT!r}"])
    words = ["--pool=2", "pipeline", site, *SNAKEMAKE[2:], *CONTAINED]

    result = machine.run(*words, env={"PATH": "/usr/bin:/bin"})
    assert result.returncode == 1 and "there is no shim for apptainer" in result.stderr
    assert 'File "' not in result.stderr and not list(machine.folder.glob("*.seen"))
    machine.output(*words)
    assert seen(machine, "train") == (uuid(2), "2")


def test_a_cluster_job_that_was_given_no_card_takes_one(machine, image):
    machine.hold("--pool=0")
    rules(machine, train=["resources: gpu=1", f"shell: {REPORT!r}"])
    submit = script(machine.folder / "bin/submit", 'sh "$1" >&2 &\necho 1')
    cluster = ["--executor=cluster-generic", f"--cluster-generic-submit-cmd={submit}", "--jobs=1"]
    run = machine.start("--pool=0,2", *SNAKEMAKE, *cluster)
    assert seen(machine, "train") == (uuid(2), "2")
    run.end()


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("unset PYTHONPATH", "does not load gpuwrap's plugin"),
        ("CHANGE='del local.Executor.job_args_and_prepare'", "Executor.job_args_and_prepare"),
        ("CHANGE='local.run_wrapper = lambda job: 0'", "run_wrapper(singularity_args)"),
        ("CHANGE='del local.common_settings'", "common_settings"),
    ],
    ids=["cleared path", "method", "argument", "import"],
)
def test_a_snakemake_with_other_internals_runs_nothing(machine, image, start, cause):
    python = os.path.join(os.path.dirname(os.path.realpath(installed("snakemake"))), "python")
    main = "from snakemake.executors import local; $CHANGE\nfrom snakemake.cli import main; main()"
    changed = script(machine.folder / "bin/snakemake", f'{start}\nexec {python} -c "{main}" "$@"')
    rules(machine, train=["resources: gpu=1", f"shell: {REPORT!r}"])
    message = machine.refusal("pipeline", changed, "--cores=1")
    assert cause in message and "8.0 to 9.27" in message
    assert not list(machine.folder.glob("*.seen")) and not list(machine.folder.glob(".gpuwrap-*"))


def test_gpu_memory_is_a_share_and_can_grow_with_each_attempt(machine, image):
    report = 'echo "${{GPUWRAP_COUNT:-0}}/${{GPUWRAP_SHARE:-}}" > {rule}.seen'
    shell, contained = f"shell: {report!r}", f"container: '{image}'"
    rules(
        machine,
        text=["resources: gpu_memory='10G'", contained, shell],
        pair=["resources: gpu=2, gpu_memory_mb=4096", shell],
        fold=[
            "retries: 1",
            'resources: gpu_memory=lambda wildcards, attempt: f"{16 * attempt}G"',
            contained,
            "shell: " + repr(f"{report}; [ $GPUWRAP_SHARE != 0.4 ]"),
        ],
        cpu=[shell],
    )
    machine.output(*SNAKEMAKE, *CONTAINED)
    found = [seen(machine, rule) for rule in ("text", "pair", "fold", "cpu")]
    assert found == [("1", "0.25"), ("2", "0.1"), ("1", "0.8"), ("0", "")]


def test_a_retry_on_the_host_is_not_run_in_the_share_that_failed(machine):
    rules(
        machine,
        fold=[
            "retries: 1",
            'resources: gpu_memory=lambda wildcards, attempt: f"{16 * attempt}G"',
            "shell: 'echo $GPUWRAP_SHARE | tee -a shares > {rule}.seen; [ $GPUWRAP_SHARE != 0.4 ]'",
        ],
    )
    machine.output(*SNAKEMAKE)
    assert (machine.folder / "shares").read_text().split() == ["0.4", "0.8"]


@pytest.mark.parametrize(("age", "retries"), [("newest", 1), ("oldest", 0)])
def test_a_packed_job_that_fails_gets_a_spare_attempt_on_a_whole_card(
    one_card, image, age, retries
):
    tasks = Crowding(one_card, failures=1 + retries)
    text = f"""
        rule all:
            input: expand("{{sample}}.done", sample=["a", "b", "c"])
        rule train:
            output: touch("{{sample}}.done")
            retries: {retries}
            resources: gpu=1, number=lambda wildcards, attempt: attempt
            container: "{image}"
            shell: "{tasks.program} {{resources.number}}"
    """
    (one_card.folder / "Snakefile").write_text(textwrap.dedent(text))
    contained = CONTAINED if retries else []
    words = ["pipeline", release("snakemake", age), *SNAKEMAKE[2:], *contained]
    result = one_card.run("--memory=auto", *words)
    assert result.returncode == 0, result.stderr
    assert tasks.attempts() == ["1", "1", "2"][: 2 + retries]
    assert re.search(r"train \([abc]\) failed while it shared a GPU", result.stderr)
