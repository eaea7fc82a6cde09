"""`gpuwrap doctor`. Where it says that a launch would fail, a launch is tried too."""

import json
import os
import re
import shutil
import sys
from itertools import groupby

import pytest
from rich.cells import cell_len
from rig.driver import card, k80, p100
from rig.machine import GPUWRAP
from rig.processes import kill
from rig.runtimes import script

from gpuwrap.system.mounts import place


@pytest.fixture
def node(machine):
    """With no runtime on PATH, so that none of this machine's own is asked anything."""
    (machine.folder / "bin").mkdir()
    for name in "sh", "true", "mount":
        (machine.folder / "bin" / name).symlink_to(shutil.which(name))
    machine.environment["PATH"] = str(machine.folder / "bin")
    return machine


def read(result):
    found = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (0 if found["ok"] else 1, "")
    assert all(each["remedy"] for each in found["findings"] if each["level"] != "ok")
    return found


def examine(machine, *words, **more):
    return read(machine.run("doctor", "--json", *words, **more))


def said(found, check, level):
    chosen = [
        each for each in found["findings"] if (each["check"], each["level"]) == (check, level)
    ]
    return "\n".join(f"{each['text']} {each['remedy']}" for each in chosen)


def assert_fails(machine, check, words, *options, **more):
    found = examine(machine, *options, **more)
    assert not found["ok"] and words in said(found, check, "error")
    assert machine.run("--no-wait", *options, "exec", "true", **more).returncode != 0


def test_a_healthy_node_passes_and_is_left_untouched(node):
    found = examine(node)
    assert found["ok"] and "4 x NVIDIA A100-SXM4-40GB" in said(found, "driver", "ok")
    assert "only `gpuwrap exec`" in said(found, "runtimes", "warning")
    assert not node.state.exists()
    shown = node.output("doctor")
    assert "No errors" in shown and max(map(cell_len, shown.splitlines())) <= 80


def test_each_setting_has_its_origin(node):
    own = node.folder / ".config/gpuwrap/config.toml"
    own.parent.mkdir(parents=True)
    own.write_text('timeout = "10m"\nmodel = "k80"')
    found = examine(node, "-n2", env={"GPUWRAP_MODEL": "a100"})
    settings = {each["name"]: (each["value"], each["origin"]) for each in found["settings"]}
    assert settings["gpus"] == ("2", "-n")
    assert settings["model"] == ("a100", "GPUWRAP_MODEL")
    assert settings["timeout"] == ("10m", f"timeout in {own}")
    assert settings["memory"] == (None, "default")
    assert settings["busy_above"] == ("128 MiB", "default")
    own.write_text("timeuot = 1")
    assert_fails(node, "settings", "Did you mean timeout?")


def test_the_screen_leads_with_what_is_wrong_and_ends_with_the_verdict(node):
    result = node.run("doctor", "--model=h100", env={"COLUMNS": 200})
    findings, settings, verdict = result.stdout.strip().split("\n\n")
    blocks = re.split(r"\n(?=\S)", findings)
    levels = [block.split()[0] for block in blocks]
    assert [level for level, _ in groupby(levels)] == ["error", "warning", "ok"]
    assert ["-> " in block for block in blocks] == [level != "ok" for level in levels]
    assert "--model h100" in blocks[0] and settings.startswith("SETTING")
    assert (result.returncode, verdict) == (1, "A launch would fail: 1 error.")


def test_the_screen_has_only_the_settings_that_are_set_unless_verbose(node):
    def keys(*options):
        table = node.output("doctor", *options, env={"COLUMNS": 200}).split("\n\n")[1]
        return [row.split()[0] for row in table.splitlines()[1:]]

    assert keys("-n2") == ["gpus", "state_dir"]
    assert keys("-v") == [each["name"] for each in examine(node)["settings"]]


def test_a_broken_driver(node):
    node.cards(4, error=18)
    assert_fails(node, "driver", "present but unusable")


def test_a_pool_that_cannot_serve(node):
    assert_fails(node, "pool", "no usable GPU", env={"CUDA_VISIBLE_DEVICES": ""})
    assert_fails(node, "pool", "--model h100", "--model=h100")
    for options in ["--optional"], ["-n0"]:
        assert examine(node, *options, env={"CUDA_VISIBLE_DEVICES": ""})["ok"]


def test_what_only_narrows_the_pool_is_a_warning(node):
    node.cards([card(0), card(1), card(2, error=15)])
    node.output("drain", "1", "--reason=\x1b[2Jhot")
    environment = {"CUDA_VISIBLE_DEVICES": "0,1,9"}
    found = examine(node, env=environment)
    assert found["ok"] and "GPU 2 is skipped" in said(found, "driver", "warning")
    assert "first invalid entry" in said(found, "pool", "warning")
    assert r"GPU 1 is drained: \x1b[2Jhot" in node.output("doctor", env=environment)


def test_mixed_cards_need_the_bus_order(node):
    assert not said(examine(node), "order", "warning")
    node.cards([k80(0), p100(1)])
    assert "PCI_BUS_ID" in said(examine(node), "order", "warning")
    assert said(examine(node, env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}), "order", "ok")


def test_a_state_folder_that_is_closed_to_others(node, user):
    node.output("exec", "true")
    node.state.chmod(0o1755)
    warnings = said(examine(node), "state", "warning")
    assert "only root can write" in warnings and "sticky" in warnings
    assert_fails(node, "state", "Permission denied", **user(61001))
    elsewhere = {"GPUWRAP_STATE_DIR": node.state / "below"}
    assert_fails(node, "state", "cannot make it", env=elsewhere, **user(61001))
    node.state.chmod(0o777)
    (node.state / "lock").chmod(0o600)
    assert "chmod 666" in said(examine(node), "state", "warning")


def test_root_learns_what_ordinary_users_cannot_use(node, user, system_config):
    def trouble():
        found = examine(node)
        works = node.run("exec", "true", **user(61001)).returncode == 0
        assert found["ok"] == works
        return said(found, "users", "error")

    for name in "unshare", "setpriv":
        (node.folder / "bin" / name).symlink_to(shutil.which(name))
    del node.environment["GPUWRAP_STATE_DIR"]
    parent = node.folder / "srv"
    parent.mkdir()
    system_config(f'state_dir = "{parent}/state"')
    assert f"install -d -m 777 {parent}/state" in trouble()
    node.output("exec", "true")
    assert trouble() == ""
    for path, closed, remedy in [
        (node.folder / "etc/gpuwrap.toml", 0o640, "chmod a+r /etc/gpuwrap.toml"),
        (parent, 0o750, f"chmod a+x {parent}"),
        (parent / "state", 0o775, f"chmod a+rwx {parent}/state"),
        (parent / "state/lock", 0o600, f"chmod a+rw {parent}/state/lock"),
    ]:
        mode = path.stat().st_mode
        path.chmod(closed)
        assert remedy in trouble()
        path.chmod(mode)
    os.chown(parent / "state", 0, 61001)
    (parent / "state").chmod(0o2770)
    assert trouble() == ""


def test_a_damaged_lease(node):
    node.hold()
    kill(node.keeper())
    next(iter(node.leases())).write_text("{")
    assert_fails(node, "state", "is damaged")


def test_a_private_mount(node, unshare):
    node.state.mkdir()
    line = f"mount -t tmpfs none {node.state} && exec {GPUWRAP} doctor --json"
    found = read(node.command([shutil.which("unshare"), "--mount", "sh", "-c", line]))
    assert "private to this job" in said(found, "state", "warning")
    assert "private" not in said(examine(node), "state", "warning")


def test_the_mount_that_holds_a_path():
    mounts = (
        "30 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        "31 30 0:50 /lab /mnt/our\\040lab rw - nfs4 server:/export rw\n"
        "32 30 8:1 /var/tmp/systemd-private-1/tmp /var/tmp rw - ext4 /dev/sda1 rw\n"
    )
    assert place("/mnt/our lab/state", mounts) == ("0:50", "/lab/state", "nfs4")
    assert place("/mnt/our lab2", mounts) == ("8:1", "/mnt/our lab2", "ext4")
    assert place("/var/tmp/gpuwrap", mounts).path == "/var/tmp/systemd-private-1/tmp/gpuwrap"


def test_docker(machine, docker):
    found = examine(machine, "docker")
    assert found["ok"] and "nvidia-container-runtime-hook" in said(found, "docker", "ok")
    found = examine(machine, "--cdi", "docker")
    assert found["ok"] == (machine.run("--cdi", *docker.launch("--rm"), "true").returncode == 0)


@pytest.mark.parametrize(
    ("text", "works"),
    [
        ('{"auths": {"r": {"auth": "bm8gY29sb24="}}}', True),
        ('{"auths": 5, "proxies": 5}', True),
        ("[1]", True),
        ("[" * 100_000, True),
        (r'{"currentContext": "\ud800"}', False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_odd_docker_config(machine, docker, text, works):
    (machine.folder / ".docker").mkdir()
    (machine.folder / ".docker/config.json").write_text(text)
    # Without DOCKER_HOST, the config's context would choose the daemon.
    found = examine(machine, "docker", env={} if works else {"DOCKER_HOST": None})
    assert found["ok"] == works and "could not be made" not in json.dumps(found)


def test_a_check_that_breaks_is_one_more_finding(node):
    fault = "from gpuwrap.doctor import cards; cards.driver = None"
    node.program = [sys.executable, "-c", f"{fault}; import gpuwrap.cli; gpuwrap.cli.main()"]
    found = examine(node)
    assert "could not be made: TypeError" in said(found, "driver", "error")
    assert said(found, "state", "ok")


@pytest.mark.parametrize(("host", "words"), [("unix://{}/no", "no Docker"), ("ssh://x", "remote")])
def test_one_working_runtime_is_enough_unless_another_is_named(node, host, words):
    (node.folder / "bin/docker").symlink_to(shutil.which("false"))
    node.environment["DOCKER_HOST"] = host.format(node.folder)
    assert words in said(examine(node), "docker", "error")
    script(node.folder / "bin/apptainer", "echo apptainer version 1.4")
    assert words in said(examine(node), "docker", "warning")
    assert node.output("doctor").endswith("A launch with docker would fail.")
    assert not examine(node, "docker")["ok"]
    assert "not found" in said(examine(node, "podman"), "podman", "error")


def test_podman_as_docker_and_a_card_without_a_cdi_name(machine, podman):
    script(machine.folder / "bin/docker", 'exec podman "$@"')
    machine.environment["PATH"] = f"{machine.folder}/bin:{os.environ['PATH']}"
    found = examine(machine, "docker")
    assert found["ok"] and "is Podman 5" in said(found, "docker", "ok")
    machine.cards(5)
    assert "no name for GPU 4" in said(examine(machine, "podman"), "podman", "error")
    assert machine.run("--pool=4", *podman.launch("--rm"), "true").returncode != 0


def test_apptainer_and_singularity(machine, hpc_runtime):
    found = examine(machine, hpc_runtime.name)
    assert found["ok"] and " version " in said(found, hpc_runtime.name, "ok")


@pytest.mark.parametrize(
    ("main", "drop_in", "warns"),
    [
        ("#KillUserProcesses=no", "", False),
        ("#KillUserProcesses=yes", "", True),
        ("KillUserProcesses=no", " KillUserProcesses = True\r\n", True),
        ("KillUserProcesses=yes", "KillExcludeUsers=ada root", False),
    ],
)
def test_a_system_that_kills_processes_at_logout(machine, system_config, main, drop_in, warns):
    system_config("")
    (folder := machine.folder / "etc/systemd/logind.conf.d").mkdir(parents=True)
    folder.with_suffix("").write_text(f"[Login]\n{main}\n")
    (folder / "site.conf").write_text(f"[Login]\n{drop_in}")
    assert ("enable-linger" in machine.run("doctor", "--json").stdout) == warns
