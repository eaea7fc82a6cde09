"""Cards that a line names without demanding them, and lines that have no use for a card."""

import shlex

import pytest
from rig.driver import card, node, p100, uuid
from rig.machine import HOLD, SHOW
from rig.rewriting import job
from rig.slurm import SLURM_GPU_JOB

CUDA = "CUDA_VISIBLE_DEVICES"
SEEN = ["sh", "-c", f'echo "[$GPUWRAP_GRANTED] [${CUDA}] [$NVIDIA_VISIBLE_DEVICES]"']


def cards(*indices):
    return ",".join(map(uuid, indices))


def gpu_launch(runtime, *options):
    flag = ["--rm", "-i", "--gpus=all"] if runtime.name in ("docker", "podman") else ["--nv"]
    return runtime.launch(*flag, *options)


def outcome(result):
    """The cards that the job names, and gpuwrap's lines."""
    assert result.returncode == 0, result.stderr
    said = [line for line in result.stderr.splitlines() if line.startswith("gpuwrap: ")]
    return result.stdout.strip(), said


def foreseen(machine, line, **environment):
    """The same for a dry run, with the cards by index."""
    words, said = outcome(machine.run("--dry-run", *shlex.split(line), env=environment))
    granted = next(word for word in shlex.split(words) if word.startswith("GPUWRAP_GRANTED="))
    return [i for each in granted.split(",") for i in range(8) if each.endswith(uuid(i))], said


def shimmed(machine, words, *options, **more):
    machine.output("--no-wait", *options, "shim", "shims")
    return machine.command([f"shims/{words[0]}", *words[1:]], **more)


@pytest.mark.parametrize("route", [f"--env={CUDA}=2,3", "--env-file=job.env"])
def test_the_containers_list_gets_those_cards(machine, runtime, route):
    (machine.folder / "job.env").write_text(f"A=1\n{CUDA}=2,3\n")
    if runtime.name == "singularity":  # Before 3.10 it splits at the comma.
        route = route.replace(f"{CUDA}=2,3", f'"{CUDA}=2,3"')
    assert outcome(machine.run(*gpu_launch(runtime, route), *SHOW)) == (cards(2, 3), [])


@pytest.mark.parametrize("prefix", ["APPTAINERENV_", "SINGULARITYENV_"])
def test_so_does_a_prefixed_variable(machine, hpc_runtime, prefix):
    result = machine.run(*gpu_launch(hpc_runtime), *SHOW, env={prefix + CUDA: "2,3"})
    assert outcome(result) == (cards(2, 3), [])


def test_a_hard_coded_card_started_twice_gets_two_cards(machine, runtime):
    launch = gpu_launch(runtime, "--env", f"{CUDA}=0")
    assert machine.start(*launch, *HOLD).line() == uuid(0)
    granted, said = outcome(machine.run("--no-wait", *launch, *SHOW))
    assert granted in map(uuid, (1, 2, 3))
    assert len(said) == 1 and f"though it has {CUDA}='0'" in said[0]


def test_a_wish_waits_for_as_many_as_it_names(machine, docker):
    holder = machine.hold("-n3")
    waiter = machine.start(*gpu_launch(docker, "-e", f"{CUDA}=0,1"), *HOLD).queued()
    holder.end()
    assert waiter.line() == cards(0, 1)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"docker run --gpus all -e '{CUDA}= 3, 1,'", [3, 1]),
        (f"docker run --gpus all -e {CUDA}=2,2,02", [2]),
        (f"docker run --gpus all -e {CUDA}=3,-1,2", [3]),
        (f"""docker run --gpus all -e '{CUDA}="2,3"'""", [2, 3]),
        (f"docker run --gpus all -e {CUDA}={uuid(3)[:12]},{uuid(1)}", [3, 1]),
        (f"docker run --gpus all -e {CUDA}=0,1 -e {CUDA}=3", [3]),
        (f"docker run --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=all -e {CUDA}=3", [3]),
        (f"podman run --device nvidia.com/gpu=all --env-merge {CUDA}=1,2", [1, 2]),
        (f"docker run -e {CUDA}=3", [3]),
        # Device nodes
        (f"docker run --device {node(2)} --device {node(3)} --device /dev/nvidiactl", [2, 3]),
        (f"docker run --device {node(1)}:/dev/nvidia0:rwm", [1]),
        (f"docker run --device {node(2)} --device {node(3)} -e {CUDA}=1", [3]),
        (f"docker run --gpus all --device {node(2)} --device {node(3)} -e {CUDA}=1", [1]),
        (f"docker run --gpus device=1 --device {node(0)} --device {node(1)}", [1]),
        # Beside a count
        ("""-n 2 docker run --gpus '"device=2,3"'""", [2, 3]),
        ("docker run -e GPUWRAP_GPUS=1 --device nvidia.com/gpu=3", [3]),
        ("-n 0.5 docker run -e NVIDIA_VISIBLE_DEVICES=2", [2]),
        (f"-n all docker run --gpus all -e {CUDA}=3", [3, 0, 1, 2]),
        (f"docker run --gpus 2 -e {CUDA}=2,3", [2, 3]),
        # A list that counts within the cards of a GPU flag
        (f"""docker run --gpus '"device=2,3"' -e {CUDA}=0,1""", [2, 3]),
        (f"""docker run --gpus '"device=2,3"' -e {CUDA}=2,3""", [2, 3]),
        (f"""-n 2 docker run --gpus '"device=2,3"' -e {CUDA}=0,1""", [2, 3]),
        (f"--pool 2,3 docker run --gpus 2 -e {CUDA}=0,1", [2, 3]),
        # CDI names in the toolkit's variable
        ("docker run --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=1", [1]),
        ("docker run -e NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=3,nvidia.com/gpu=1", [3, 1]),
        ("docker run -e NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=2,3", [2, 3]),
        ("--pool 2 docker run -e NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=all", [2]),
    ],
)
def test_a_line_that_gets_what_it_names_is_told_nothing(machine, line, expected):
    assert foreseen(machine, f"{line} img") == (expected, [])


@pytest.mark.parametrize(
    ("line", "expected", "words"),
    [
        (f"--pool 0,1 docker run --gpus all -e {CUDA}=2,3", [0, 1], f"has {CUDA}='2,3'"),
        (f"--pool 1,2 docker run --gpus all -e {CUDA}=0,1,2,3", [1, 2], "gets GPU 1,2, though"),
        (f"docker run --gpus all -e {CUDA}=0,1,2,3,4,5,6,7", [0, 1, 2, 3], "gets GPU 0,1,2,3,"),
        (f"-n 1 docker run --gpus all -e {CUDA}=2,3", [2], "gets GPU 2, though"),
        ("--pool 1 -n 1 docker run --gpus device=3", [1], "has --gpus 'device=3'"),
        (f"--pool 1 docker run --device {node(3)}", [1], f"has --device {node(3)}"),
        (f"docker run --gpus all -e {CUDA}=first", [0], f"has {CUDA}='first'"),
        (f"""docker run --gpus '"device=2,3"' -e {CUDA}=1""", [2, 3], f"{CUDA}='1' gives way"),
        (f"docker run --gpus 2 -e {CUDA}=1", [0, 1], f"{CUDA}='1' gives way"),
        (f"docker run --gpus all -e {CUDA}=-1", [0], "for no GPU, use gpuwrap -n 0"),
        (f"docker run --gpus all -e {CUDA}=all", [0], "--gpus all gets 1 of"),
        ("docker run --runtime nvidia", [0], "--runtime nvidia gets 1 of"),
        ("apptainer run --nvccli", [0], "--nvccli gets 1 of"),
        ("apptainer run --rocm", [0], "--rocm gets 1 of"),
    ],
)
def test_any_other_is_told_in_one_line(machine, line, expected, words):
    granted, said = foreseen(machine, f"{line} img")
    assert granted == expected and len(said) == 1 and words in said[0], said


def test_a_cdi_name_in_the_toolkits_variable_is_a_demand(machine):
    line = "--pool=0 docker run --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=1 img"
    assert "outside the pool" in machine.refusal(*line.split())


@pytest.mark.parametrize(("flag", "env"), [(["--nv"], {}), ([], {"SINGULARITY_NV": "1"})])
def test_one_card_of_a_slurm_jobs_four_is_not_silent(machine, singularity, flag, env):
    slurm = {**SLURM_GPU_JOB, CUDA: "0,1,2,3", **env}
    _, said = outcome(machine.run(*singularity.launch(*flag), "true", env=slurm))
    assert len(said) == 1 and "1 of the pool's 4 GPUs" in said[0] and "-n all" in said[0]
    assert (flag or ["SINGULARITY_NV"])[0] in said[0]


@pytest.mark.parametrize(
    ("runtime_name", "text", "expected"),
    [
        ("docker", f"\ufeff{CUDA}=2,3\r\nA=1\r\n", [2, 3]),
        ("docker", f"{CUDA}=0\n  {CUDA}='3'\n# {CUDA}=1\nMY_{CUDA}=2", [3]),
        ("docker", "NVIDIA_VISIBLE_DEVICES=1,3", [1, 3]),
        ("docker", f"NVIDIA_VISIBLE_DEVICES=1,3\n{CUDA}=1", [3]),
        ("apptainer", f'export {CUDA}="1,2"  # the fast ones', [1, 2]),
        ("apptainer", f"{CUDA}=${{MINE}}", [3]),
    ],
)
def test_env_files_as_people_write_them(machine, runtime_name, text, expected):
    (machine.folder / "job.env").write_bytes(text.encode())
    line = f"{runtime_name} run --env-file job.env img"
    assert foreseen(machine, line, MINE="3") == (expected, [])


def test_the_strongest_route_decides(machine):
    for index in 1, 2:
        (machine.folder / f"{index}.env").write_text(f"{CUDA}={index}")
    files, prefixed = "--env-file 1.env --env-file 2.env", {f"APPTAINERENV_{CUDA}": "0,1"}
    for launch in "docker run", "apptainer run":
        assert foreseen(machine, f"{launch} {files} img", **prefixed) == ([2], [])
        assert foreseen(machine, f"{launch} --env {CUDA}=3 {files} img", **prefixed) == ([3], [])


@pytest.mark.parametrize(
    "line",
    [
        f"docker run --gpus all -e {CUDA}",
        f"docker run --gpus all -e '{CUDA}=1, 2, 3'",
        "docker run --gpus all --env-file bare.env",
        "podman run --gpus all --env-host",
        "apptainer run --nv",
        "apptainer run --nv --env-file shell.env",
    ],
)
def test_the_callers_own_list_only_passes_the_pool_along(machine, line):
    (machine.folder / "bare.env").write_text(f"{CUDA}\n")
    (machine.folder / "shell.env").write_text(f"{CUDA}=${CUDA}\n")
    granted, said = foreseen(machine, f"{line} img", **{CUDA: "1,2,3"})
    assert len(granted) == len(said) == 1 and "gets 1 of the pool's 3" in said[0]


def test_so_does_a_copy_that_an_engine_takes_past_an_emptied_environment(machine, hpc_runtime):
    machine.environment[CUDA] = "1,2,3"
    machine.output("shim", "shims")
    line = f'env - PATH="$PWD/shims:$PATH" SINGULARITYENV_{CUDA}="${CUDA}" "$@"; exit'
    result = machine.command(["sh", "-c", line, "sh", *gpu_launch(hpc_runtime), *SHOW])
    assert outcome(result)[0] in map(uuid, (1, 2, 3))


def test_so_does_a_copy_from_before_a_pipeline_spelled_the_pool_anew(machine, apptainer, docker):
    """`pipeline` turns the list into UUIDs, and an engine may narrow it for each task."""
    machine.environment |= {CUDA: "1,2,3", f"APPTAINERENV_{CUDA}": "1,2,3"}
    for launch in (
        gpu_launch(apptainer),
        gpu_launch(docker, "-e", f"{CUDA}=1,2,3"),
        gpu_launch(docker, "-e", f"{CUDA}={cards(1, 2, 3)}"),
    ):
        task = f"{CUDA}={uuid(1)} {shlex.join([*launch, *SHOW])}"
        assert machine.output("pipeline", "sh", "-c", task) in map(uuid, (1, 2, 3))
    task = shlex.join([*gpu_launch(docker, "-e", f"{CUDA}=2,3"), *SHOW])
    assert machine.output("pipeline", "sh", "-c", task) == cards(2, 3)


@pytest.mark.parametrize(
    ("options", "expected", "lines"),
    [
        ("--gpus all --env-file job.env", [3], 0),
        (f"--gpus all -e {CUDA}=0,1", [1, 3], 0),
        (f"--gpus all -e {CUDA}=0", [3], 1),
    ],
)
def test_a_wish_in_a_jobs_script_is_for_part_of_its_grant(
    machine, docker, options, expected, lines
):
    (machine.folder / "job.env").write_text(f"{CUDA}=3")
    script = shlex.join([*docker.launch("--rm", *options.split()), *SHOW])
    granted, said = outcome(machine.run("--pool=1,3", "-n2", "exec", "sh", "-c", script))
    assert (granted, len(said)) == (cards(*expected), lines)


def test_a_default_gives_a_wish_its_share_but_not_its_count(machine):
    config = machine.folder / ".config/gpuwrap/config.toml"
    config.parent.mkdir(parents=True)
    line = f"docker run --gpus all -e {CUDA}=2,3 img"
    for default, expected in ("3", [2, 3]), ("1-4", [2, 3]), ("0", []), ("0.25", [2, 3]):
        config.write_text(f'gpus = "{default}"')
        assert foreseen(machine, line) == (expected, [])
    assert "GPUWRAP_SHARE=0.25" in machine.output("--dry-run", *line.split())


def test_what_a_card_must_be_comes_before_a_wish(machine):
    machine.cards([card(0), card(1), p100(2), p100(3)])
    line = f"docker run --gpus all -e {CUDA}=2,3 img"
    for option in "--model a100", "--memory 20G":
        granted, said = foreseen(machine, f"{option} {line}")
        assert granted == [0, 1] and len(said) == 1
    assert "can ever meet" in machine.refusal("--model=h100", *line.split())


def test_a_wish_is_not_cut_down_to_a_quota(machine, system_config):
    system_config("[policy]\nmax_gpus_per_user = 2")
    assert "asks for 3 GPUs" in machine.refusal("docker", "run", "-e", f"{CUDA}=0,1,2", "img")


def test_another_kind_of_device_in_the_toolkits_list_is_not_dropped(machine):
    listed = "NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=all,nvidia.com/pva=all"
    assert "lists 'nvidia.com/pva=all'" in machine.refusal("docker", "run", "-e", listed, "img")


def test_an_endless_list_is_refused(machine):
    listed = ",".join(map(str, range(2000)))
    assert "1024 entries" in machine.refusal("docker", "run", "-e", f"{CUDA}={listed}", "img")


def test_behind_a_shim_a_wish_alone_asks_for_nothing(machine, runtime):
    result = shimmed(machine, [*runtime.launch("--env", f"{CUDA}=2"), *SEEN])
    assert outcome(result)[0].startswith("[] [2]") and not machine.state.exists()


@pytest.mark.parametrize("value", ["", "-1", "none"])
def test_behind_a_shim_an_empty_list_takes_no_card_and_gets_none(machine, runtime, value):
    machine.hold("-nall")
    result = shimmed(machine, [*gpu_launch(runtime, "--env", f"{CUDA}={value}"), *SEEN])
    assert outcome(result) == ("[] [] [void]", [])


def test_only_nvidias_tool_gives_apptainer_capabilities():
    for flag, expected in ("--nv", False), ("--nvccli", True):
        launch = job(f"apptainer run {flag} -- img a", NVIDIA_DRIVER_CAPABILITIES="utility")
        assert launch.spec.only_driver is expected
    assert launch.masked().words[2:] == ["--nvccli", f"--env={CUDA}=", "--", "img", "a"]


def test_an_inherited_empty_list_takes_none_either(machine, apptainer, podman):
    machine.hold("-nall")
    for launch, status in (
        (gpu_launch(apptainer), 0),
        (gpu_launch(apptainer, "--cleanenv"), 75),
        (gpu_launch(podman, "--env-host"), 0),
        (gpu_launch(podman, "-e", "CUDA_*"), 0),
        (gpu_launch(podman), 75),
    ):
        result = shimmed(machine, [*launch, "/bin/true"], "--pool=all", env={CUDA: ""})
        assert result.returncode == status, (launch, result.stderr)


@pytest.mark.parametrize(
    ("options", "attached"),
    [
        ("--gpus all,capabilities=utility", "all"),
        (f"""--gpus '"device=1,2","capabilities=gpu,utility"' -e {CUDA}=0""", "1,2"),
        ("--gpus all -e NVIDIA_DRIVER_CAPABILITIES=utility", "all"),
        ("--runtime=nvidia --env-file utility.env", "all"),
        ("--runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=none", "none"),
        ("--gpus device=none", "none"),
    ],
)
def test_behind_a_shim_a_monitor_keeps_its_flags_and_cannot_compute(
    machine, docker, options, attached
):
    (machine.folder / "utility.env").write_text("NVIDIA_DRIVER_CAPABILITIES=utility")
    machine.hold("-nall")
    result = shimmed(machine, [*docker.launch("--rm", *shlex.split(options)), *SEEN])
    assert outcome(result) == (f"[] [] [{attached}]", [])


@pytest.mark.parametrize(
    "options",
    [
        """--gpus 'all,"capabilities=compute,utility"'""",
        "--gpus all,capabilities=utility -e NVIDIA_DRIVER_CAPABILITIES=all",
        "--gpus device=0,capabilities=utility --gpus device=1",
        "--gpus all --env-file utility.env --env-file /dev/stdin",
        "--gpus all -e NVIDIA_VISIBLE_DEVICES=void",  # Docker replaces it.
        f"--gpus all -e {CUDA}",
        "--gpus all -e ROCR_VISIBLE_DEVICES=",
        f"--gpus all -e {CUDA}= -e GPUWRAP_GPUS=1",
        "--gpus all,capabilities=utility -e GPUWRAP_GPUS=1",
    ],
)
def test_a_line_that_may_compute_still_waits(machine, docker, options):
    (machine.folder / "utility.env").write_text("NVIDIA_DRIVER_CAPABILITIES=utility")
    machine.hold("-nall")
    result = shimmed(machine, [*docker.launch("--rm", *shlex.split(options)), "true"])
    assert result.returncode == 75, result.stderr
