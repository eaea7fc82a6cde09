"""Apptainer and Singularity give a container all of /dev, and gpuwrap closes the other cards."""

import json
import os
import re
import shutil
import subprocess

import pytest
from rig.driver import card, node, slice_uuid, sliced, uuid
from rig.runtimes import CARDS, script

# As the driver's library opens them.
OPENED = 'for n in /dev/nvidia?; do [ -c "$n" ] && (: <>"$n") 2>/dev/null && echo "$n"; done'
VIEW = ["sh", "-c", f'{OPENED}; echo "$CUDA_VISIBLE_DEVICES"']
EVERY = sorted(map(node, range(CARDS)))


@pytest.fixture(autouse=True)
def inside(machine, with_nodes):
    with_nodes.admit(machine)
    machine.cards(CARDS, closed="skipped")


def view(machine, *words, **options):
    """The cards that a container can open, and its list of them."""
    result = machine.run(*words, *VIEW, **options)
    assert result.returncode == 0, result.stderr
    *nodes, listed = result.stdout.splitlines()
    return nodes, listed


def configure(machine, runtime, settings):
    """Have the runtime read a copy of its config file, with these settings."""
    built = subprocess.check_output([runtime.name, "buildcfg"], text=True)
    with open(re.search("_CONF_FILE=(.+)", built)[1]) as file:
        text = file.read()
    for key, value in settings.items():
        text, found = re.subn(f"(?m)^{key} = .*", f"{key} = {value}", text)
        assert found == 1
    (machine.folder / "site.conf").write_text(text)
    wrap(machine, runtime.name, f'set -- --config={machine.folder}/site.conf "$@"')


def wrap(machine, name, line):
    """Put a site's script in front of a program."""
    script(machine.folder / "bin" / name, f'{line}\nexec {shutil.which(name)} "$@"')
    machine.environment["PATH"] = f"{machine.folder}/bin:{os.environ['PATH']}"


@pytest.fixture
def toolkit(machine):
    tool = script(machine.folder / "bin/nvidia-container-cli", "")
    machine.environment["PATH"] = f"{tool.parent}:{os.environ['PATH']}"


@pytest.mark.parametrize("options", [[], ["--nv"], ["--contain"], ["--containall"]], ids=" ".join)
def test_only_the_granted_cards_can_be_opened(machine, hpc_runtime, toolkit, options):
    launch = hpc_runtime.launch(*options)
    nodes, listed = view(machine, "--pool=1,3", "-n2", *launch)
    assert (nodes, listed) == (sorted([node(1), node(3)]), "0,1")


def test_it_works_for_an_ordinary_user(machine, hpc_runtime, user):
    assert view(machine, "--pool=2", *hpc_runtime.launch(), **user(65534)) == ([node(2)], "0")


@pytest.mark.parametrize(("pool", "listed"), [("0", "0"), ("0,1", "0,1"), ("all", "0,1,2,3")])
def test_indices_stay_where_renumbering_would_not_change_them(machine, apptainer, pool, listed):
    nodes = sorted(node(int(index)) for index in listed.split(","))
    assert view(machine, f"--pool={pool}", "-n", "all", *apptainer.launch()) == (nodes, listed)


@pytest.mark.parametrize("options", [["--nv"], ["--nv", "--contain"]], ids=" ".join)
@pytest.mark.parametrize("always", ["yes", "no"])
def test_a_job_with_no_card_can_open_none(machine, hpc_runtime, options, always):
    configure(machine, hpc_runtime, {"always use nv": always})
    assert view(machine, "-n0", *hpc_runtime.launch(*options)) == ([], "")


def test_a_site_whose_containers_have_a_minimal_dev(machine, hpc_runtime):
    configure(machine, hpc_runtime, {"mount dev": "minimal"})
    assert view(machine, "--pool=3", *hpc_runtime.launch()) == ([node(3)], "0")
    assert view(machine, "-n0", *hpc_runtime.launch()) == ([], "")


@pytest.mark.parametrize("origin", ["option", "site"])
def test_nodes_that_nvidias_tool_leaves_out_are_not_bound_over(machine, apptainer, toolkit, origin):
    if origin == "site":
        configure(machine, apptainer, {"use nvidia-container-cli": "yes"})
    launch = apptainer.launch("--contain", *["--nvccli"] * (origin == "option"))
    assert view(machine, "--pool=3", *launch) == ([], uuid(3))  # The stand-in attaches nothing.


@pytest.mark.parametrize("bind", ["/dev", node(0)])
def test_where_the_command_binds_nodes_itself_the_list_has_uuids(machine, hpc_runtime, bind):
    assert view(machine, "--pool=3", *hpc_runtime.launch("-B", bind))[1] == uuid(3)


def test_a_card_whose_node_is_yet_to_be_made_keeps_the_list_to_uuids(machine, apptainer):
    folders = " ".join(f"/proc/driver/nvidia/gpus/{bus}" for bus in range(CARDS + 1))
    line = f'mount -t tmpfs none /proc/driver && mkdir -p {folders} && exec "$@"'
    machine.prefix += ["unshare", "--mount", "sh", "-c", line, "sh"]
    assert view(machine, "--pool=3", *apptainer.launch())[1] == uuid(3)


@pytest.mark.parametrize("options", [[], ["--contain"]], ids=" ".join)
def test_only_a_lone_slice_is_0(machine, apptainer, toolkit, options):
    machine.cards([sliced(2, {4: "3g.20gb"})], closed="skipped")
    assert view(machine, *apptainer.launch(*options)) == ([node(2)], "0")
    machine.cards([sliced(2, {1: "1g.5gb", 4: "3g.20gb"})], closed="skipped")
    assert view(machine, "--model=3g.20gb", *apptainer.launch(*options))[1] == slice_uuid(2, 4)


def test_a_container_without_dev_gets_nothing_there(machine, apptainer):
    assert machine.output(*apptainer.launch("--no-mount", "tmp,dev"), "ls", "/dev") == ""


def test_the_commands_own_config_file_counts(machine, hpc_runtime):
    configure(machine, hpc_runtime, {"mount dev": "minimal"})
    launch = (
        shutil.which(hpc_runtime.name),
        "-c",
        machine.folder / "site.conf",
        *hpc_runtime.launch()[1:],
    )
    assert view(machine, "-n0", *launch) == ([], "")


def test_a_site_that_forbids_binds_is_named_and_the_list_is_still_right(machine, hpc_runtime):
    configure(machine, hpc_runtime, {"user bind control": "no"})
    result = machine.run("--pool=3", *hpc_runtime.launch(), *VIEW)
    assert result.stdout.split() == [*EVERY, "3"]
    assert "`user bind control = no`, so only a variable masks" in result.stderr


def test_a_config_that_cannot_be_found_is_named_and_the_list_is_still_right(machine, apptainer):
    wrap(machine, "apptainer", 'case "$*" in *--debug*) exit 1;; esac')
    result = machine.run("--pool=3", *apptainer.launch(), *VIEW)
    assert result.stdout.split() == [*EVERY, uuid(3)]
    assert "no config file that can be read, so only a variable masks" in result.stderr


def test_no_node_is_hidden_from_a_card_that_does_not_tell_its_own(machine, apptainer):
    machine.cards([card(0), card(1, minor=None)])
    assert view(machine, "--pool=1", *apptainer.launch()) == (EVERY, "1")


def test_nodes_that_the_caller_cannot_open_change_nothing(machine, with_nodes, apptainer, user):
    machine.cards(CARDS)
    closed = [with_nodes.root / node(index).lstrip("/") for index in range(3)]
    try:
        for path in closed:
            path.chmod(0o600)
        assert view(machine, "--pool=3", *apptainer.launch(), **user(65534)) == ([node(3)], "3")
    finally:
        for path in closed:
            path.chmod(0o666)


@pytest.mark.parametrize(("count", "seen"), [(1, ([node(3)], "0")), (0, (EVERY, uuid(3)))])
def test_what_enters_an_instance_can_open_its_card(machine, apptainer, count, seen):
    image = shutil.copytree(apptainer.image, machine.folder / "image", symlinks=True)
    (image / ".singularity.d").mkdir()
    script(image / ".singularity.d/actions/start", "")
    start = ["apptainer", "--silent", "instance", "start", "--userns", image, "server"]
    machine.output("--pool=3", "-n", count, *start)
    try:
        enter = "apptainer", "--silent", "exec", "--userns", "instance://server"
        assert view(machine, "--pool=3", *enter) == seen
    finally:
        machine.output("apptainer", "instance", "stop", "--force", "server")


def test_behind_exec_the_cards_are_only_masked_by_index(machine, apptainer):
    assert view(machine, "--pool=3", "exec", *apptainer.launch("--nv")) == (EVERY, "3")


def count_containers(machine):
    """Returns a function that tells how many containers have been asked for since its last call."""
    log = machine.folder / "containers"
    wrap(machine, "apptainer", f'case "$*" in *exec\\ --userns*) echo >>{log};; esac')

    def count():
        lines = log.read_text().count("\n")
        log.write_text("")
        return lines

    return count


def said_by_doctor(machine, *words):
    report = json.loads(machine.run("doctor", "--json", "apptainer", *words).stdout)
    (found,) = (each for each in report["findings"] if each["text"].startswith("hiding GPUs"))
    return f"{found['level']}: {found['text']}"


@pytest.mark.parametrize(
    ("driver", "cause"),
    [({"closed": "fails"}, "NVML then fails"), ({}, "NVML then lists 4 GPUs")],
    ids=["fails", "lists"],
)
def test_a_driver_that_counts_covered_cards_gets_a_mask(machine, hpc_runtime, driver, cause):
    machine.cards(CARDS, **driver)
    for _ in "tried", "remembered":
        result = machine.run("--pool=3", *hpc_runtime.launch("--nv"), *VIEW)
        assert result.stdout.split() == [*EVERY, "3"]
        assert f"hiding GPUs has not worked here: {cause}" in result.stderr


def test_the_trial_takes_no_option_of_the_launch_and_leaves_no_files(machine, apptainer):
    (machine.folder / "tmp").mkdir()
    variables = {"TMPDIR": machine.folder / "tmp", "APPTAINER_BIND": f"{machine.folder}:/usr"}
    assert view(machine, "--pool=3", *apptainer.launch(), env=variables) == ([node(3)], "0")
    assert not list((machine.folder / "tmp").iterdir())


def test_where_no_trial_can_be_made_the_cards_are_masked(machine, apptainer):
    wrap(machine, "apptainer", 'case "$*" in *gpuwrap-trial*) echo no folders >&2; exit 1;; esac')
    result = machine.run("--pool=3", *apptainer.launch(), *VIEW)
    assert result.stdout.split() == [*EVERY, "3"]
    assert "no folders" in result.stderr and "only a variable masks" in result.stderr


def test_the_trial_is_made_once_for_each_driver_and_doctor_shows_it(machine, apptainer):
    containers = count_containers(machine)
    launch = "--pool=3", *apptainer.launch()
    assert said_by_doctor(machine).startswith("ok: hiding GPUs is yet to be tried")
    assert view(machine, *launch) == ([node(3)], "0")
    containers()
    assert (view(machine, *launch), containers()) == (([node(3)], "0"), 1)
    assert said_by_doctor(machine).startswith("ok: hiding GPUs works")

    machine.cards(CARDS, closed="fails", driver="550.54.14")
    assert view(machine, *launch) == (EVERY, "3")
    containers()
    assert (view(machine, *launch), containers()) == ((EVERY, "3"), 1)
    assert said_by_doctor(machine).startswith("warning: hiding GPUs has not worked on driver 550")


@pytest.mark.parametrize("cause", ["doctor", "age"])
def test_a_failed_trial_is_made_again(machine, apptainer, cause):
    machine.cards(CARDS, closed="fails")
    assert view(machine, "--pool=3", *apptainer.launch()) == (EVERY, "3")
    machine.cards(CARDS, closed="skipped")
    (record,) = machine.state.glob("*.trial")
    if cause == "doctor":
        assert "works" in said_by_doctor(machine, "--launch", "--image", apptainer.image)
    else:
        os.utime(record, (0, 0))
    assert view(machine, "--pool=3", *apptainer.launch()) == ([node(3)], "0")


def test_a_result_that_another_user_could_have_written_is_not_believed(machine, apptainer):
    assert view(machine, "--pool=3", *apptainer.launch()) == ([node(3)], "0")
    machine.cards(CARDS, closed="fails")
    (record,) = machine.state.glob("*.trial")
    os.chown(record, 4321, 4321)
    assert view(machine, "--pool=3", *apptainer.launch()) == (EVERY, "3")


@pytest.mark.parametrize("options", [[], ["--contain"]], ids=" ".join)
def test_mask_covers_nothing_and_tries_nothing(machine, hpc_runtime, options):
    result = machine.run("--mask", "--pool=3", *hpc_runtime.launch(*options), *VIEW)
    assert (result.stdout.split(), result.stderr) == ([*EVERY, "3"], "")
    assert not list(machine.state.glob("*.trial"))


def test_mask_has_nvidias_tool_attach_every_card(machine, apptainer, toolkit):
    seen = machine.variables("--mask", "--pool=3", *apptainer.launch("--contain", "--nvccli"))
    assert set(seen["NVIDIA_VISIBLE_DEVICES"].split(",")) == set(map(uuid, range(CARDS)))
    assert seen["CUDA_VISIBLE_DEVICES"] == uuid(3)


def test_the_video_capability_masks_on_a_new_driver(machine, apptainer):
    machine.cards(CARDS, closed="skipped", driver="570.86.10")
    launch = apptainer.launch("--env", "NVIDIA_DRIVER_CAPABILITIES=compute,video")
    assert view(machine, "--pool=3", *launch) == (EVERY, "3")


def test_a_failed_card_is_not_covered_for_a_monitor(machine, apptainer):
    machine.cards([card(0), card(1, memory="!15"), card(2), card(3)], closed="fails")
    assert machine.output("-n", "monitor", *apptainer.launch(), *VIEW).split() == EVERY
