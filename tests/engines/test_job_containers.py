"""Containers that a job under `gpuwrap exec` starts get that job's cards."""

import json
import os
import shlex
import sys

import pytest
from rig import CHECKOUT
from rig.driver import touched, uuid
from rig.machine import GPUWRAP, HOLD, SHOW
from rig.processes import eventually
from rig.runtimes import script
from rig.slurm import SLURM_GPU_JOB

SERVE = ["sh", "-c", "trap exit TERM; sleep 600 & wait"]
FIRST_FOLDER = "exec", "/bin/sh", "-c", 'echo "${PATH%%:*}"'


def line(runtime, flags, *program):
    """A launch in a script, whose shell expands `flags`."""
    *head, image = runtime.launch()
    return f"{shlex.join(head)} {flags} {shlex.join([image, *(program or SHOW)])}"


def for_all(runtime):
    return "--gpus all" if runtime.name in ("docker", "podman") else "--nv"


def job(text):
    return "exec", "sh", "-ec", text


def cards(*numbers):
    return ",".join(map(uuid, numbers))


def test_all_is_the_whole_grant(machine, runtime):
    result = machine.run("--pool=1,3", "-n2", *job(line(runtime, for_all(runtime))))
    assert (result.stdout.strip(), result.stderr) == (cards(1, 3), "")
    eventually(machine.is_clean)


def test_other_cards_are_hidden(machine, podman):
    text = line(podman, "--device nvidia.com/gpu=all", "sh", "-c", "ls /dev/nvidia*")
    assert len(machine.output("-n2", *job(text)).split()) == 2


@pytest.mark.parametrize(
    ("flags", "expected", "is_noted"),
    [
        ('--gpus "device=$CUDA_VISIBLE_DEVICES"', (1, 2), False),
        ("--gpus all -e CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES", (1, 2), False),
        ("--gpus all -e CUDA_VISIBLE_DEVICES", (1, 2), False),
        ("--runtime=nvidia -e NVIDIA_VISIBLE_DEVICES", (1, 2), False),
        ("--gpus all -e CUDA_VISIBLE_DEVICES=2", (2,), False),
        ("--gpus 2 -e CUDA_VISIBLE_DEVICES=1", (2,), False),
        ("--gpus 2 -e CUDA_VISIBLE_DEVICES=2", (2,), False),
        ("--gpus device=1,2 -e CUDA_VISIBLE_DEVICES=0", (1,), False),
        ("--gpus device=1", (1,), False),
        ("--gpus device=0", (2,), True),  # So it can run beside the last.
        ("--gpus device=7", (1,), True),
        ("--gpus device=0,1,2,3", (2, 1), True),
        ("--gpus 1", (1,), False),
        ("--gpus 4", (1, 2), True),
        ("--gpus all -e GPUWRAP_GPUS=0", (), False),
    ],
)
def test_what_a_line_gets_of_the_grant(machine, docker, flags, expected, is_noted):
    text = line(docker, flags, "sh", "-c", "echo $GPUWRAP_GRANTED $CUDA_VISIBLE_DEVICES")
    result = machine.run(*job(text), env={"GPUWRAP_GPUS": "2", "GPUWRAP_POOL": "1,2"})
    inside = ",".join(map(str, range(len(expected))))
    assert result.stdout.split() == f"{cards(*expected)} {inside}".split(), result.stderr
    assert result.stderr.count("\n") == is_noted, result.stderr


@pytest.mark.parametrize(("listed", "expected"), [("3", [3]), ("0", [3]), ("", [])])
def test_the_scripts_own_list_reaches_apptainer(machine, apptainer, listed, expected):
    text = f"export CUDA_VISIBLE_DEVICES={listed}; {line(apptainer, '--nv')}"
    assert machine.output("--pool=1,3", "-n2", *job(text)) == cards(*expected)


@pytest.mark.parametrize("form", ["exec {}", "({} &) | cat"], ids=["in its place", "orphaned"])
def test_a_launch_without_the_jobs_variables_still_gets_its_cards(machine, docker, form):
    bare = f"env -i PATH=$PATH DOCKER_HOST=$DOCKER_HOST {line(docker, '--gpus all')}"
    assert machine.output("--pool=2,3", "-n2", *job(form.format(bare))) == cards(2, 3)


def test_apptainers_own_choice_under_exec_is_a_wish(machine, apptainer):
    launch = apptainer.launch("--nv", "--env", "CUDA_VISIBLE_DEVICES=2")
    seen = "sh", "-c", "echo $GPUWRAP_GRANTED $CUDA_VISIBLE_DEVICES"
    assert machine.output("exec", *launch, *seen) == f"{uuid(2)} 2"
    assert machine.output("--pool=1", "exec", *launch, *seen) == f"{uuid(1)} 1"


def test_a_job_with_no_card_gives_none(machine, docker):
    text = line(docker, "--gpus all", "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES")
    assert machine.output("-n0", *job(text)) == "void"


def test_a_share_is_counted_once(one_card, docker):
    text = line(docker, "-i --gpus 1", "sh", "-c", "echo $GPUWRAP_SHARE; read line")
    assert one_card.start("-n0.5", *job(text + "; true")).line() == "0.5"
    assert one_card.is_free("-n0.5") and not one_card.is_free("-n0.6")


def test_detached_containers_share_the_card_and_hold_it_until_the_last_ends(one_card, oci_runtime):
    servers = [line(oci_runtime, f"-d --name={name} --gpus all", *SERVE) for name in ("one", "two")]
    rest = [line(oci_runtime, "--gpus all"), shlex.join([GPUWRAP, "--no-wait", "exec", *SHOW])]
    assert one_card.output(*job("\n".join([*servers, *rest]))).split()[2:] == [uuid(0)] * 2
    eventually(lambda: len(one_card.leases()) == 2)
    assert json.loads(one_card.output("status", "--json"))["devices"][0]["held"] == 1
    oci_runtime("stop", "one")
    eventually(lambda: len(one_card.leases()) == 1)
    assert not one_card.is_free()
    waiter = one_card.queue()
    oci_runtime("stop", "two")
    assert waiter.line() == uuid(0)


def test_the_card_stays_held_when_every_keeper_is_killed(one_card, docker):
    one_card.output(*job(line(docker, "-d --gpus all", *SERVE)))
    eventually(lambda: len(one_card.leases()) == 1)
    one_card.close()
    assert not one_card.is_free()


def test_two_at_once_on_one_card(one_card, runtime):
    flags = for_all(runtime)
    waits = line(runtime, flags, "sh", "-c", "echo $GPUWRAP_GRANTED; exec sleep 600")
    started = one_card.start(*job(f"{waits} & {waits} & wait"))
    assert [started.line(), started.line()] == [uuid(0)] * 2


def test_counts_spread_over_the_grant(machine, docker):
    text = f"{line(docker, '-d --gpus 1', *SERVE)} >/dev/null; {line(docker, '--gpus 1')}"
    assert machine.output("-n2", *job(text)) == uuid(1)


def test_a_named_card_does_not_wake_every_other(machine, docker):
    machine.cards(4, cost=0)
    machine.output("exec", "true")
    touched(machine.folder / "driver")
    assert machine.output("--pool=2", *job(line(docker, "--gpus device=0"))) == uuid(2)
    assert set(touched(machine.folder / "driver")) - {0, 1} == {2}


def test_create_and_start(machine, docker):
    server = line(docker, "-d --gpus all", *SERVE)
    made = line(docker, "--name=kept --gpus all").replace(" run ", " create ")
    text = f"export CUDA_VISIBLE_DEVICES=0; {server}; {made}; docker start -a kept"
    assert machine.output("--pool=2", *job(text)).split()[-1] == uuid(2)


def test_a_program_that_strips_the_environment(machine, docker):
    words = [*docker.launch("--gpus=all"), *SHOW]
    program = (
        "import os, subprocess; kept = 'PATH', 'HOME', 'DOCKER_HOST';"
        f" subprocess.run({words}, env={{name: os.environ[name] for name in kept}})"
    )
    assert machine.output("--pool=1,3", "-n2", "exec", sys.executable, "-c", program) == cards(1, 3)


def test_a_container_with_no_gpu_flag_is_untouched(machine, oci_runtime):
    text = line(oci_runtime, "--hostname=x -e CUDA_VISIBLE_DEVICES=2", "sh", "-c", "env | sort")
    named = {"GPUWRAP_TASK": "fold 1", "GPUWRAP_GPUS": "1"}
    assert machine.output(*job(text), env=named) == machine.command(job(text)[1:]).stdout.strip()


def test_the_jobs_options_reach_its_containers(machine, docker):
    text = line(docker, "--gpus device=0", "sh", "-c", "echo $TOKEN; ls /dev/nvidia* | wc -l")
    options = "--pool=2", "-q", "--cdi", "--pass-env=TOKEN"
    result = machine.run(*options, *job(text), env={"TOKEN": "t"})
    assert (result.stdout.split(), result.stderr) == (["t", "1"], "")


@pytest.mark.parametrize("prefix", [[GPUWRAP], []], ids=["an inner call", "a pipeline's shim"])
def test_other_calls_still_divide_the_grant(machine, docker, prefix):
    server = shlex.join([*prefix, *docker.launch("-d", "--gpus=all"), *SERVE])
    client = shlex.join([*prefix, *docker.launch("--gpus=all"), *SHOW])
    text = f"{server} >&2; {client}"
    outer = [] if prefix else ["pipeline", GPUWRAP]
    assert machine.output(*outer, "-n2", *job(text)) == uuid(1)


def test_a_call_that_outlives_the_lease_waits_for_the_same_card(machine, docker):
    left = machine.variables("--pool=2", "exec")
    holder = machine.hold("--pool=2")
    late = machine.spawn([*docker.launch("-i", "--gpus=all"), *HOLD], env=left).queued()
    holder.finish()
    assert late.line() == uuid(2)


def test_a_job_that_the_script_submits_keeps_its_schedulers_cards(machine, apptainer):
    left = machine.variables("--pool=2", "exec") | SLURM_GPU_JOB | {"CUDA_VISIBLE_DEVICES": "0,1"}
    words = [*apptainer.launch("--nv"), "sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
    assert machine.command(words, env=left).stdout == "0,1\n"


def test_inside_a_schedulers_job(machine, docker):
    slurm = SLURM_GPU_JOB | {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert machine.output(*job(line(docker, "--gpus all")), env=slurm) == uuid(2)


@pytest.fixture
def installed(machine):
    path = script(machine.folder / "bin/docker", "echo real")
    machine.environment["PATH"] = str(path.parent)
    return path


def test_without_a_runtime_or_in_a_dry_run_nothing_is_written(machine, installed):
    machine.output("--dry-run", *FIRST_FOLDER)
    installed.unlink()
    assert machine.output(*FIRST_FOLDER) == str(installed.parent)
    assert not (machine.folder / ".cache").exists()


def test_jobs_share_one_folder_and_add_it_once(machine, installed):
    libraries = machine.environment["LD_LIBRARY_PATH"]
    others = {"LD_LIBRARY_PATH": f"{libraries}:/job/7"}
    folder = machine.output(*FIRST_FOLDER)
    assert machine.output("--pool=1,2", "-n2", *FIRST_FOLDER, env=others) == folder
    nested = machine.output("exec", GPUWRAP, "exec", "/bin/sh", "-c", "echo $PATH; docker ps")
    assert nested.split() == [f"{folder}:{installed.parent}", "real"]
    assert os.listdir(folder) == ["docker"] and len(os.listdir(os.path.dirname(folder))) == 1


def test_the_callers_umask_is_the_jobs_and_not_the_shims(machine, installed):
    umask, shim = machine.output(
        "exec", "/bin/sh", "-c", "umask; command -v docker", umask=0
    ).split()
    assert umask == "0000" and shim.startswith(f"{machine.folder}/.cache/")


def test_a_damaged_shim_is_written_again(machine, installed):
    script(machine.folder / machine.output(*FIRST_FOLDER) / "docker", "echo damaged")
    assert machine.output("exec", "/bin/sh", "-c", "docker ps") == "real"


@pytest.fixture
def own_tmp(machine, installed, unshare):
    """A folder that is /tmp for the machine's calls, with the test's own folders still in it."""
    tmp, mounts = machine.folder / "tmp", ""
    for kept in machine.folder.parent, CHECKOUT:
        if kept.is_relative_to("/tmp"):
            (inside := tmp / kept.relative_to("/tmp")).mkdir(parents=True)
            mounts += f"mount --bind {kept} {inside}; "
    tmp.chmod(0o1777)
    text = f'(PATH=/usr/bin; {mounts} mount --rbind {tmp} /tmp) && exec "$@"'
    machine.prefix = ["/usr/bin/unshare", "--mount", "/bin/sh", "-c", text, "sh"]
    return tmp


@pytest.mark.parametrize("fault", ["unset", "absent", "another's", "open to all", "a:colon"])
def test_a_home_that_cannot_serve_is_left_alone(machine, own_tmp, fault):
    home = machine.folder / fault
    if fault != "absent":
        home.mkdir()
        home.chmod(0o777 if fault == "open to all" else 0o755)
        os.chown(home, 4321 if fault == "another's" else 0, 0)
    folders = {machine.output(*FIRST_FOLDER, env={"HOME": None if fault == "unset" else home})}
    folders.add(machine.output(*FIRST_FOLDER, env={"HOME": "/proc/sys"}))  # Read-only.
    assert [os.path.dirname(folder) for folder in folders] == ["/tmp/gpuwrap-0"]
    assert not list(machine.folder.glob("*/.cache"))


@pytest.mark.parametrize("planted", ["folder", "link"])
def test_another_users_folder_is_never_put_on_path(machine, own_tmp, planted):
    taken = own_tmp / "gpuwrap-0"
    taken.mkdir() if planted == "folder" else taken.symlink_to(machine.folder / "bin")
    os.lchown(taken, 4321, 4321)
    said = machine.refusal(*FIRST_FOLDER, env={"HOME": None})
    assert "/tmp/gpuwrap-0" in said and "XDG_CACHE_HOME" in said
    cache = {"HOME": None, "XDG_CACHE_HOME": machine.folder / "cache"}
    assert machine.output(*FIRST_FOLDER, env=cache).startswith(f"{machine.folder}/cache/")
