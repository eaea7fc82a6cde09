"""A runtime's own settings, which can add cards that a command line does not ask for."""

import json
import os
import re
import shutil
import subprocess

import pytest
from rig.driver import uuid
from rig.machine import SHOW
from rig.runtimes import script


def behind_a_shim(machine, words, **more):
    machine.output("--no-wait", "shim", "shims")
    return machine.command([f"shims/{words[0]}", *words[1:]], **more)


def configure(machine, text):
    (machine.folder / "more.conf").write_text(text)
    machine.environment["CONTAINERS_CONF_OVERRIDE"] = machine.folder / "more.conf"


def test_podmans_remote_mode_is_found_in_its_file(machine, podman):
    configure(machine, "[engine]\nremote = true")
    machine.environment["XDG_RUNTIME_DIR"] = machine.folder
    assert "`remote = true`" in machine.refusal(*podman.launch(), "true")
    assert "remote mode" in machine.run("doctor", "podman").stdout
    assert machine.is_clean()


@pytest.mark.parametrize("device", [f"nvidia.com/gpu={uuid(1)}", "/dev/nvidia0:/dev/nvidia0:rw"])
def test_a_card_in_podmans_file_is_refused(machine, podman, device):
    configure(machine, f'[containers]\ndevices = ["/dev/null:/dev/other", "{device}"]')
    launch = [*podman.launch("--rm"), "echo", "ran"]
    for words in launch, ["-n0", *launch], ["podman", "create", podman.image, "true"]:
        assert f"containers.conf adds '{device}'" in machine.refusal(*words)
    shimmed = behind_a_shim(machine, launch)
    assert (shimmed.returncode, shimmed.stdout) == (125, "") and "devices = []" in shimmed.stderr


def test_other_devices_there_are_no_obstacle(machine, podman):
    configure(machine, '[containers]\ndevices = ["/dev/null:/dev/other"]')
    launch = [*podman.launch("--rm"), "ls", "/dev/other"]
    assert machine.output(*launch) == behind_a_shim(machine, launch).stdout.strip() == "/dev/other"


@pytest.mark.parametrize(
    ("text", "mask"), [("privileged = true", "2"), ('volumes = ["/dev:/dev"]', uuid(2))]
)
def test_where_that_file_defeats_hiding_a_variable_masks(machine, podman, text, mask):
    configure(machine, f"[containers]\n{text}")
    result = machine.run("--pool=2", "podman", "create", "--name=job", podman.image, "true")
    assert "can expose every GPU" in result.stderr
    assert f"CUDA_VISIBLE_DEVICES={mask}" in podman.inspect("job")["Config"]["Env"]


@pytest.mark.parametrize("setting", ["runtime", "hook"])
def test_podmans_own_default_runtime_or_hook_counts_as_asking(one_card, podman, setting):
    hook = script(one_card.folder / "hooks/hook", "cat >/dev/null")
    described = {"version": "1.0.0", "hook": {"path": str(hook)}, "when": {"always": True}}
    text = json.dumps(described | {"stages": ["prestart"]})
    hook.with_name("oci-nvidia-hook.json").write_text(text)
    runc = shutil.which("runc", path=f"{os.environ['PATH']}:/usr/sbin")
    settings = {
        "runtime": f'runtime = "nvidia"\n[engine.runtimes]\nnvidia = ["{runc}"]',
        "hook": f'hooks_dir = ["{hook.parent}"]',
    }
    configure(one_card, f"[engine]\n{settings[setting]}")
    launch = [*podman.launch("--rm"), *SHOW]
    assert behind_a_shim(one_card, launch).stdout == f"{uuid(0)}\n"
    assert one_card.output("exec", *launch) == uuid(0)
    one_card.hold()
    assert behind_a_shim(one_card, launch).returncode == 75


@pytest.fixture(scope="class")
def nvidia_by_default(docker_daemon):
    path = docker_daemon.socket.with_name("daemon.json")
    before = path.read_text()
    for text in json.dumps(json.loads(before) | {"default-runtime": "nvidia"}), before:
        docker_daemon.stop()
        path.write_text(text)
        docker_daemon.start()
        if text != before:
            yield


@pytest.mark.usefixtures("nvidia_by_default")
class TestADefaultRuntimeThatAddsCards:
    def test_an_image_that_says_all_gets_one_card_and_waits_for_it(self, one_card, docker):
        launch = [*docker.launch("--rm"), "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES"]
        result = behind_a_shim(one_card, launch)
        assert result.stdout == f"{uuid(0)}\n" and "GPUWRAP_GPUS=0" in result.stderr
        one_card.hold()
        assert behind_a_shim(one_card, launch).returncode == 75
        unreadable = behind_a_shim(one_card, docker.launch("--brand-new"))
        assert unreadable.returncode == 125 and "cannot tell whether" in unreadable.stderr

    @pytest.mark.parametrize(
        ("options", "status"),
        [
            ("--runtime=runc", 0),
            ("-e NVIDIA_VISIBLE_DEVICES=void", 0),
            ("--env GPUWRAP_GPUS=0", 0),
            ("--env-file=all --env-file=void", 0),
            ("--env-file=void --env-file=all", 75),
            ("--env-file=/dev/stdin", 75),
        ],
    )
    def test_the_line_overrules_the_image(self, one_card, docker, options, status):
        for value in "all", "void":
            (one_card.folder / value).write_text(f"NVIDIA_VISIBLE_DEVICES={value}\n")
        one_card.hold()
        launch = [*docker.launch("--rm", *options.split()), "true"]
        assert behind_a_shim(one_card, launch).returncode == status

    @pytest.mark.parametrize(("variable", "status"), [("A=1", 0), ("CUDA_VERSION=7.5", 75)])
    def test_an_absent_image_is_pulled_to_be_judged(
        self, one_card, docker, root_folder, variable, status
    ):
        real, image = shutil.which("docker"), f"localhost/pulled{status}"
        pull = f"tar -C {root_folder} -c . | {real} import -c 'ENV {variable}' - {image}"
        text = f'[ "$1" = pull ] && {{ {pull}; exit; }}\nexec {real} "$@"'
        site = script(one_card.folder / "site/docker", text).parent
        one_card.environment["PATH"] = f"{site}:{os.environ['PATH']}"
        one_card.hold()
        result = behind_a_shim(one_card, [*docker.launch("--rm")[:-1], image, "true"])
        assert result.returncode == status and "pulling" in result.stderr

    def test_with_no_card_in_the_pool_it_runs_without(self, machine, docker):
        launch = [*docker.launch("--rm"), "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES"]
        assert behind_a_shim(machine, launch, env={"CUDA_VISIBLE_DEVICES": ""}).stdout == "void\n"


def test_a_launch_is_refused_if_a_live_daemon_does_not_say_its_default(machine, docker):
    text = f'[ "$1" = info ] && echo denied >&2 && exit 1\nexec {shutil.which("docker")} "$@"'
    site = script(machine.folder / "site/docker", text).parent
    machine.environment["PATH"] = f"{site}:{os.environ['PATH']}"
    result = behind_a_shim(machine, [*docker.launch("--rm"), "echo", "ran"])
    assert (result.returncode, result.stdout) == (125, "") and "fails: denied" in result.stderr


def test_always_use_nv(one_card, hpc_runtime, unshare):
    facts = subprocess.check_output([hpc_runtime.name, "buildcfg"], text=True)
    (path,) = re.findall("_CONF_FILE=(.+)", facts)
    with open(path) as file:
        text = file.read().replace("always use nv = no", "always use nv = yes")
    (one_card.folder / "nv.conf").write_text(text)
    one_card.output("--no-wait", "shim", "shims")

    def granted(*options, mounted=True):
        mount = f'mount --bind nv.conf {path} && exec "$@"'
        inside = ["unshare", "--mount", "sh", "-c", mount, "sh"] * mounted
        words = [f"shims/{hpc_runtime.name}", *hpc_runtime.launch(*options)[1:], *SHOW]
        result = one_card.command([*inside, *words])
        return result.returncode, result.stdout.strip()

    assert granted() == (0, uuid(0))
    one_card.hold()
    assert granted() == (75, "")
    assert granted("--no-nv") == granted(mounted=False) == (0, "")
