"""The steps of docs/installing.md, on a server of the tests' own."""

import json
import re
import shlex
import shutil
from contextlib import closing

import pytest
from rig import guide, nextflow, require
from rig.driver import uuid
from rig.machine import SHOW
from rig.processes import eventually
from rig.server import LOGIN_PATH, OFFLINE, TOOLS, UID, USER, Server

pytestmark = pytest.mark.slow

INCLUDE = "includeConfig '/usr/local/bin/gpuwrap.config'\n"
FILES = [
    "bin/gpuwrap",
    "share/bash-completion/completions/gpuwrap",
    "share/fish/vendor_completions.d/gpuwrap.fish",
    "share/man/man1/gpuwrap.1",
    "share/zsh/site-functions/_gpuwrap",
]


@pytest.fixture
def server(machine, new_folder, unshare):
    with closing(Server(new_folder())) as made:
        machine.environment["PATH"] = LOGIN_PATH
        machine.folder.chmod(0o1777)
        yield made
        machine.close()


def output(machine, words, **more):
    result = machine.command(words, **more)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def written(path):
    return eventually(lambda: path.exists() and path.read_text().strip())


def install(server, *options):
    """The words that run install.sh under an administrator's strict umask."""
    return server.as_root(
        "sh", "-c", 'umask 077; "$@"', "sh", server.clone / "install.sh", *options
    )


def follow(machine, server, step):
    """Run a step of the guide as root, under a strict umask.

    The real sudo would drop the variables that name pip's wheels and the stand-in driver.
    """
    script = f'sudo() {{ "$@"; }}; umask 077; cd {server.clone}\n{step}'
    words = server.as_root(*guide.in_bash(script))
    return output(machine, words, env=OFFLINE | {"GPUWRAP_STATE_DIR": None})


def check_installed(machine, server):
    def as_user(*words):
        return output(machine, server.as_user(*words))

    assert as_user("gpuwrap", "--pool=2", "exec", *SHOW) == uuid(2)
    (package,) = server.path("/usr/local/lib/gpuwrap").glob("lib/python3.1?/site-packages/gpuwrap")
    assert len(list(package.rglob("*.pyc"))) == len(list(package.rglob("*.py"))) > 100
    assert "SYNOPSIS" in as_user("man", "gpuwrap")
    bash = ". /usr/share/bash-completion/bash_completion; __load_completion gpuwrap"
    assert "gpuwrap" in as_user("bash", "-c", f"{bash} && complete -p gpuwrap")
    zsh = "autoload -U compinit; compinit -D; echo $_comps[gpuwrap]"
    assert as_user("zsh", "-c", zsh) == "_gpuwrap"
    assert "status" in as_user("fish", "-c", "complete -C 'gpuwrap stat'")


def findings(machine, words, check, **more):
    """The check's findings as text, by level."""
    found = json.loads(machine.command([*words, "gpuwrap", "doctor", "--json"], **more).stdout)
    texts = dict.fromkeys(["ok", "warning", "error"], "")
    for each in found["findings"]:
        if each["check"] == check:
            texts[each["level"]] += f"{each['text']} -> {each['remedy']}\n"
    return texts


def test_install_upgrade_and_uninstall_on_debian(machine, server):
    output(machine, install(server), env=OFFLINE)
    check_installed(machine, server)

    running = machine.spawn(server.as_user("gpuwrap", "exec", "sh", "-c", "echo on; cat"))
    assert running.line() == "on"
    version = server.clone / "gpuwrap/__init__.py"
    version.write_text(re.sub('__version__ = ".*"', '__version__ = "99.0"', version.read_text()))
    assert "gpuwrap 99.0" in output(machine, install(server), env=OFFLINE)
    assert len(machine.status()["leases"]) == 1 and running.finish() == 0
    eventually(machine.is_clean)

    server.path("/usr/local/bin/other").write_text("#!/bin/sh\n")
    output(machine, server.as_root("gpuwrap", "shim", "/usr/local/bin"))
    output(machine, install(server, "--uninstall"))
    left = output(machine, server.as_root("find", "/usr/local", "!", "-type", "d")).split()
    assert sorted(left) == ["/usr/local/bin/gpuwrap.config", "/usr/local/bin/other"]
    assert not server.path("/etc/fish/completions/gpuwrap.fish").is_symlink()
    assert "includeConfig" not in server.path("/usr/local/bin/gpuwrap.config").read_text()


def test_install_where_python_is_too_old(machine, server):
    micromamba = shutil.which("micromamba")
    require(micromamba, "micromamba is absent")
    conda = shutil.copy(micromamba, machine.folder)
    server.set_up(f"rm /usr/bin/python3* && ln -s {TOOLS}/old/bin/python3 /usr/bin/python3")
    refused = machine.command(install(server), env=OFFLINE)
    assert refused.returncode == 1 and "/usr/bin/python3: it is 3.9" in refused.stderr
    assert "--conda" in refused.stderr and not server.path("/usr/local/lib/gpuwrap").exists()
    output(machine, install(server, "--conda", conda), env=OFFLINE)
    check_installed(machine, server)


def test_a_refused_install_changes_nothing(machine, server):
    def refusal(words):
        result = machine.command(words, env=OFFLINE)
        assert result.returncode == 1
        assert not any(server.path(f"/usr/local/{name}").is_symlink() for name in FILES)
        return result.stderr

    assert "with sudo" in refusal(server.as_user(server.clone / "install.sh"))
    assert "unknown option --global" in refusal(install(server, "--global"))
    assert "needs a value" in refusal(install(server, "--prefix="))
    assert "absolute path" in refusal(install(server, "--prefix", "here"))
    assert "is not installed in" in refusal(install(server, "--uninstall"))
    assert "it does not run" in refusal(install(server, "--python=/nowhere"))
    server.set_up("mkdir -m 700 /run/private /run/private/python")
    server.mount("--bind", TOOLS / "new", "/run/private/python")
    said = refusal(install(server, "--python", "/run/private/python/bin/python"))
    assert "other users cannot enter /run/private" in said
    server.set_up("mkdir /usr/local/lib/gpuwrap && touch /usr/local/lib/gpuwrap/data")
    assert "no Python environment" in refusal(install(server, "--uninstall"))
    server.set_up("rm -r /usr/local/lib/gpuwrap && touch /usr/local/bin/gpuwrap")
    assert "another installation" in refusal(install(server))


@pytest.fixture
def default(machine, docker, server):
    """The server after the guide's first step, with the test's Docker as its own."""
    client = shutil.copy(shutil.which("docker"), machine.folder)
    server.set_up(
        f"ln -sf {client} /usr/bin/docker && ln -s {docker.socket} /run/docker.sock"
        " && rm -f /usr/bin/podman /usr/bin/apptainer /usr/bin/singularity"
    )
    group = docker.socket.stat().st_gid
    shutil.chown(docker.socket, group=UID)
    server.path("/etc/gpuwrap.toml").write_text(f'state_dir = "{machine.state}"\n')
    follow(machine, server, guide.steps("Rolling out")[0])
    del machine.environment["DOCKER_HOST"]
    yield server
    shutil.chown(docker.socket, group=group)


def test_shims_serve_zsh_sudo_and_cron_and_outlast_gpuwrap(machine, docker, default):
    launch = [*docker.launch("--rm", "--gpus", "all"), *SHOW]
    machine.hold()
    assert output(machine, default.as_user("zsh", "-c", shlex.join(launch))) == uuid(1)
    eventually(lambda: len(machine.leases()) == 1)
    assert output(machine, default.as_user("sudo", *launch)) == uuid(1)
    eventually(lambda: machine.output("history", "--csv").count(f",{UID},") == 2)

    _, set_limit, report = guide.steps("Rolling out")
    assert "this shell finds the shims" in follow(machine, default, set_limit)
    assert (
        "max_gpus_per_user"
        in machine.command(default.as_user("gpuwrap", "-n4", "exec", "true")).stderr
    )
    assert USER in follow(machine, default, report)

    in_a_job = default.as_user("gpuwrap", "-n2", "exec", "sh", "-c", shlex.join(launch))
    assert output(machine, in_a_job) == f"{uuid(1)},{uuid(2)}"
    eventually(lambda: len(machine.leases()) == 1)

    def set_crontab(text):
        output(machine, default.as_root("crontab", "-"), input=text)

    job = f"@reboot {shlex.join(launch)} >{machine.folder}/from-cron 2>/dev/null\n"
    set_crontab(job)
    said = findings(machine, default.as_root(), "shims")
    assert "your crontab runs /usr/bin/docker" in said["warning"]
    assert "sudo finds the shims" in said["ok"] and "this shell finds the shims" in said["ok"]
    set_crontab(f"@reboot command -v docker >{machine.folder}/bare\nPATH={LOGIN_PATH}\n{job}")
    said = findings(machine, default.as_root(), "shims")
    assert (said["warning"], said["error"]) == ("", "")
    machine.spawn(default.as_root("env", "-i", "/usr/sbin/cron", "-f"))
    assert written(machine.folder / "bare") == "/usr/bin/docker"
    assert written(machine.folder / "from-cron") == uuid(1)

    default.path("/etc/sudoers.d/rhel").write_text("Defaults    secure_path = /sbin:/usr/bin\n")
    default.set_up("chmod 700 /usr/local/lib/gpuwrap && cp /bin/true /usr/bin/podman")
    said = findings(machine, default.as_root(), "shims", env={"PATH": "/usr/bin:/usr/local/bin"})
    for words in "sudo runs /usr/bin/docker", "this shell runs /usr/bin/", "podman has no shim":
        assert words in said["warning"]
    assert "chmod a+x /usr/local/lib/gpuwrap" in said["error"]

    default.set_up("rm -r /usr/local/lib/gpuwrap")
    assert "CONTAINER ID" in output(machine, default.as_user("docker", "ps"))
    refused = machine.command(default.as_user(*launch))
    assert (refused.returncode, refused.stdout) == (125, "") and "no longer at" in refused.stderr
    doctor = machine.command(default.as_root(*machine.program, "doctor"), env={"COLUMNS": 200})
    assert doctor.returncode == 1 and "refuse every launch" in doctor.stdout


def test_one_line_serves_a_bare_nextflow_run(machine, default):
    pipeline = nextflow.Pipeline(machine)
    pipeline.process("TRAIN", "accelerator 2")
    pipeline.process("PREPARE")
    config = machine.environment["NXF_HOME"] / "config"
    assert INCLUDE in findings(machine, default.as_root(), "shims")["warning"]
    config.parent.mkdir(exist_ok=True)
    config.write_text(INCLUDE.replace("local", "other"))
    assert "does not exist" in findings(machine, default.as_root(), "shims")["warning"]
    config.write_text(INCLUDE)
    assert "serves a bare" in findings(machine, default.as_root(), "shims")["ok"]
    output(machine, default.as_root("env", "-C", machine.folder, *pipeline.write()))
    assert pipeline.counts() == {"TRAIN": 2, "PREPARE": 0}
