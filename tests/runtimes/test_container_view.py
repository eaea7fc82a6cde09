"""What a real container sees, however its command names or leaks GPUs."""

import os
import shutil

import pytest
from rig.driver import card, uuid
from rig.machine import GPUWRAP, HOLD
from rig.runtimes import script

NODES = ["sh", "-c", "echo /dev/nvidia*"]
NODES_AND_LISTS = [
    "sh",
    "-c",
    'echo /dev/nvidia* "$CUDA_VISIBLE_DEVICES" "$NVIDIA_VISIBLE_DEVICES"',
]
LEAKS = [
    [],
    ["--gpus", "all"],
    ["--gpus=all", "--gpus", "all"],
    ["--device", "nvidia.com/gpu=all"],
    ["-e", "CUDA_VISIBLE_DEVICES"],
    ["-e", "NVIDIA_VISIBLE_DEVICES"],
    ["-eCUDA_VISIBLE_DEVICES=0,1,2,3", "--env=NVIDIA_VISIBLE_DEVICES=all"],
    ["-ie", "NVIDIA_VISIBLE_DEVICES=all", "-ie=CUDA_VISIBLE_DEVICES=2"],
    ["--env-file", "leak.env"],
]


@pytest.fixture
def leaky(machine):
    """A caller whose pool is card 3, and who has other cards lying around."""
    (machine.folder / "leak.env").write_text(
        "NVIDIA_VISIBLE_DEVICES=all\nCUDA_VISIBLE_DEVICES=0,1\n"
    )
    machine.environment |= {"CUDA_VISIBLE_DEVICES": "3", "NVIDIA_VISIBLE_DEVICES": "all"}
    return machine


@pytest.mark.parametrize("options", [o for o in LEAKS if "--device" not in o], ids=" ".join)
def test_docker_attaches_only_the_grant(leaky, docker, options):
    seen = leaky.variables(*docker.launch("--name=job", *options))
    assert (seen["NVIDIA_VISIBLE_DEVICES"], seen["CUDA_VISIBLE_DEVICES"]) == (uuid(3), "0")
    assert (seen["GPUWRAP_GRANTED"], seen["GPUWRAP_COUNT"]) == (uuid(3), "1")
    found = docker.inspect("job")
    assert [each["DeviceIDs"] for each in found["HostConfig"]["DeviceRequests"]] == [[uuid(3)]]
    assert found["Config"]["Labels"] == {
        "gpuwrap.lease": seen["GPUWRAP_LEASE"],
        "gpuwrap.gpus": uuid(3),
    }


@pytest.mark.parametrize("options", LEAKS, ids=" ".join)
def test_docker_with_cdi_attaches_only_the_grant(leaky, docker, options):
    seen = leaky.output("--cdi", *docker.launch("--rm", *options), *NODES_AND_LISTS)
    assert seen == f"/dev/nvidia{card(3)['minor']} 0 void"


@pytest.mark.parametrize("options", [*LEAKS, ["--env-host"], ["-e", "CUDA*"]], ids=" ".join)
def test_podman_attaches_only_the_grant(leaky, podman, options):
    seen = leaky.output(*podman.launch("--rm", *options), *NODES_AND_LISTS)
    assert seen == f"/dev/nvidia{card(3)['minor']} 0 void"


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--nv"],
        ["--nv=false"],
        ["--cleanenv"],
        ["--containall"],
        ["-ec"],
        ["--env", "CUDA_VISIBLE_DEVICES=0"],
        ["--env", "A=1,CUDA_VISIBLE_DEVICES=0"],
        ["--cleanenv", "--env-file", "leak.env"],
    ],
    ids=" ".join,
)
def test_apptainer_masks_all_but_the_grant(leaky, hpc_runtime, options):
    stale = {f"{name}ENV_CUDA_VISIBLE_DEVICES": "0" for name in ("APPTAINER", "SINGULARITY")}
    seen = leaky.variables("-n2", "--pool=1,3", *hpc_runtime.launch(*options), env=stale)
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["CUDA_DEVICE_ORDER"]) == ("1,3", "PCI_BUS_ID")
    assert seen["GPUWRAP_GRANTED"] == seen["NVIDIA_VISIBLE_DEVICES"] == f"{uuid(1)},{uuid(3)}"


def test_an_env_file_named_by_a_variable_cannot_widen_the_grant(leaky, apptainer):
    seen = leaky.variables(*apptainer.launch(), env={"APPTAINER_ENV_FILE": "leak.env"})
    assert seen["CUDA_VISIBLE_DEVICES"] == "3"


def test_an_apptainer_images_own_variable_cannot_widen_the_grant(leaky, apptainer):
    image = shutil.copytree(apptainer.image, leaky.folder / "image", symlinks=True)
    (image / ".singularity.d/env").mkdir(parents=True)
    script(image / ".singularity.d/env/90-environment.sh", "export CUDA_VISIBLE_DEVICES=7")
    script(image / ".singularity.d/env/99-base.sh", "")  # As in every built image.
    launch = [*apptainer.launch()[:-1], image]
    assert "CUDA_VISIBLE_DEVICES=7" in leaky.command([*launch, "env"]).stdout
    assert leaky.variables(*launch)["CUDA_VISIBLE_DEVICES"] == "3"


def test_apptainer_has_nothing_to_say_about_our_variables(leaky, apptainer):
    words = ["apptainer", "exec", "--userns", "--nv", "--env", "A=1", apptainer.image, "true"]
    assert leaky.run("-n1", *words).stderr == leaky.command(words).stderr


def test_apptainer_run_and_shell_get_the_grant(leaky, apptainer):
    for verb in "run", "shell":
        launch = apptainer.launch(verb=verb)
        assert leaky.output(*launch, input="echo $CUDA_VISIBLE_DEVICES\n") == "3"


def test_nvccli_is_given_only_the_grant(leaky, apptainer):
    log = leaky.folder / "nvccli.log"
    tool = script(leaky.folder / "bin/nvidia-container-cli", f'echo "$@" > {log}')
    path = {"PATH": f"{tool.parent}:{os.environ['PATH']}"}
    seen = leaky.variables(*apptainer.launch("--nvccli", "--contain"), env=path)
    assert f"--device={uuid(3)} " in log.read_text()
    assert seen["CUDA_VISIBLE_DEVICES"] == uuid(3)  # The tool renumbers what it attaches.


def test_two_cards_are_numbered_from_zero(machine, docker, podman):
    seen = machine.variables("--pool=1,3", *docker.launch("--rm", "--gpus", "2"))
    assert seen["NVIDIA_VISIBLE_DEVICES"] == f"{uuid(1)},{uuid(3)}"
    assert seen["CUDA_VISIBLE_DEVICES"] == "0,1"
    nodes = machine.output("--pool=0,1", *podman.launch("--rm", "--gpus", "2"), *NODES)
    assert nodes == "/dev/nvidia2 /dev/nvidia3"


@pytest.mark.parametrize("origin", ["option", "variable", "config"])
def test_cdi_has_docker_name_the_granted_cards(leaky, docker, origin):
    if origin == "config":
        (leaky.folder / ".config/gpuwrap").mkdir(parents=True)
        (leaky.folder / ".config/gpuwrap/config.toml").write_text("cdi = true\n")
    leaky.environment |= {"GPUWRAP_CDI": "1"} if origin == "variable" else {}
    options = ["--cdi"] * (origin == "option")
    nodes = leaky.output(*options, *docker.launch("--rm", "--gpus=all"), *NODES)
    assert nodes == f"/dev/nvidia{card(3)['minor']}"


def test_a_cdi_name_in_the_command_keeps_docker_on_cdi(machine, docker):
    named = [f"--device=nvidia.com/gpu={uuid(index)}" for index in (0, 3)]
    assert machine.output(*docker.launch("--rm", *named), *NODES) == "/dev/nvidia1 /dev/nvidia2"
    every = docker.launch("--rm", "--device=nvidia.com/gpu=all")
    assert machine.output("--pool=1", *every, *NODES) == "/dev/nvidia3"


def test_a_card_that_cdi_does_not_know_runs_nothing_and_is_not_held(machine, oci_runtime):
    machine.cards([card(9)])
    result = machine.run("--cdi", *oci_runtime.launch("--rm"), "echo", "ran")
    assert result.stdout == "" and "unresolvable CDI devices" in result.stderr
    assert machine.is_free()


def test_docker_keeps_the_capabilities(machine, docker):
    seen = machine.variables(*docker.launch("--rm", "--gpus", 'all,"capabilities=compute,video"'))
    assert set(seen["NVIDIA_DRIVER_CAPABILITIES"].split(",")) == {"compute", "video"}


def test_the_nvidia_runtime_gets_the_variable_alone(leaky, docker):
    seen = leaky.variables(*docker.launch("--name=job", "--runtime=nvidia"))
    assert seen["NVIDIA_VISIBLE_DEVICES"] == uuid(3)
    host = docker.inspect("job")["HostConfig"]
    assert (host["Runtime"], host["DeviceRequests"]) == ("nvidia", None)


def test_a_privileged_container_is_masked_with_a_warning(leaky, oci_runtime):
    result = leaky.run(*oci_runtime.launch("--name=job", "--privileged"), "true")
    assert "--privileged can expose every GPU" in result.stderr
    # Read from its settings, since not every machine lets such a container start.
    assert {"CUDA_VISIBLE_DEVICES=3", "CUDA_DEVICE_ORDER=PCI_BUS_ID"} <= set(
        oci_runtime.inspect("job")["Config"]["Env"]
    )


def test_no_gpu_means_none_and_no_wait(leaky, runtime):
    leaky.hold()
    seen = leaky.variables("-n", "0", *runtime.gpu_launch(leaky.folder))
    assert (seen["NVIDIA_VISIBLE_DEVICES"], seen["CUDA_VISIBLE_DEVICES"]) == ("void", "")
    assert (seen["GPUWRAP_COUNT"], seen["GPUWRAP_GRANTED"]) == ("0", "")
    assert "GPUWRAP_LEASE" not in seen


def test_a_request_can_travel_as_a_container_variable(machine, runtime):
    seen = machine.variables("-n", "1", *runtime.launch("--env", "GPUWRAP_GPUS=2"))
    assert seen["GPUWRAP_COUNT"] == "2"


def test_a_named_card_is_waited_for(machine, oci_runtime):
    holder = machine.hold("--pool=2")
    job = machine.start(*oci_runtime.launch("--rm", "-i", "--gpus", "device=2"), *HOLD).queued()
    holder.finish()
    assert job.line() == uuid(2)


@pytest.mark.parametrize("kind", ["link", "script"])
def test_podman_installed_as_docker(machine, podman, kind):
    docker = machine.folder / "docker"
    if kind == "link":
        docker.symlink_to(shutil.which("podman"))
    else:
        script(docker, f'exec {shutil.which("podman")} "$@"')
    words = [docker, "run", "--rm", "--gpus", "1", podman.image, *NODES]
    assert machine.output("--pool=0", *words) == "/dev/nvidia2"


def test_whitelisted_values_arrive_unchanged(machine, runtime):
    secret = r"""a,b=c $(touch x) `id` \$HOME \\ \"q" 'q' é"""
    caller = {"NCCL_DEBUG": "INFO", "NCCL_ROOT": "/opt/nccl", "TOKEN": secret, "OTHER": "1"}
    clean = ["--cleanenv"] if runtime.name in ("apptainer", "singularity") else []
    seen = machine.variables("--pass-env", "TOK*", *runtime.launch(*clean), env=caller)
    assert {name: seen.get(name) for name in caller} == caller | {"NCCL_ROOT": None, "OTHER": None}


def test_a_passed_value_is_in_neither_ps_nor_the_ledger(machine, docker):
    job = machine.start("--pass-env=TOKEN", *docker.launch("-i"), *HOLD, env={"TOKEN": "hunter2"})
    job.line()
    with open(f"/proc/{job.pid}/cmdline") as file:
        words = file.read().split("\0")
    assert "TOKEN" in words and "hunter2" not in str(words)
    (lease,) = machine.leases().values()
    assert "hunter2" not in str(lease) and docker.image not in str(lease)


def test_the_commands_own_values_beat_the_whitelist(machine, runtime):
    (machine.folder / "job.env").write_text("NCCL_A=file\n")
    launch = runtime.launch("--env-file", "job.env", "--env", "NCCL_B=option")
    seen = machine.variables(*launch, env={"NCCL_A": "caller", "NCCL_B": "caller"})
    assert (seen["NCCL_A"], seen["NCCL_B"]) == ("file", "option")


def test_an_env_file_that_is_a_pipe_reaches_the_runtime_unread(machine, docker):
    line = f"{GPUWRAP} docker run --rm --net=none --env-file <(echo NCCL_A=pipe) {docker.image} env"
    result = machine.command(["bash", "-c", line], env={"NCCL_A": "caller"})
    assert "NCCL_A=pipe\n" in result.stdout


def test_words_after_the_image_are_the_programs(machine, runtime):
    words = ["--gpus", "all", "-e", "GPUWRAP_GPUS=9", "--nv", "--", "", "a b\nc", "$HOME", "--help"]
    seen = machine.output(*runtime.launch(), "printf", "[%s]", *words)
    assert seen == "".join(f"[{word}]" for word in words)


def test_a_dry_run_can_be_pasted_into_a_shell(machine, runtime):
    show = 'echo "$GPUWRAP_GRANTED" "$0"'
    line = machine.output("--dry-run", "-n2", *runtime.launch(), "sh", "-c", show, "it's\n$x")
    assert not machine.state.exists()
    assert machine.command(["sh", "-c", line]).stdout == f"{uuid(0)},{uuid(1)} it's\n$x\n"
