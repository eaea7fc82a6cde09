"""AMD's cards, alone and beside NVIDIA's, on the real runtimes."""

import os
import shlex
import shutil
import sys

import pytest
from rig import amd, driver, runtimes
from rig.amd import KFD_GROUP, RENDER_GROUP, card, refusers, render_node, selected, uuid
from rig.driver import GIB, MIB
from rig.machine import GPUWRAP, SHOW
from rig.slurm import SLURM_GPU_JOB

ROCR, HIP, CUDA = (f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA"))
EVERY = list(map(uuid, range(4)))
VIEW = "echo $(ls -d /dev/kfd /dev/dri/* 2>/dev/null); id -G; env"


@pytest.fixture(scope="module")
def namespace(new_folder, unshare):
    made = amd.Namespace(new_folder())
    yield made
    made.close()


@pytest.fixture(scope="module")
def docker_daemon(new_folder, root_folder, namespace):
    folder = new_folder()
    namespace.place_dockerd(folder)
    daemon = runtimes.Docker(folder, root_folder)
    yield daemon
    daemon.stop()


@pytest.fixture
def machine(driverless, namespace):
    namespace.cards(4)
    driverless.program = [*namespace.enter, "env", "-C", driverless.folder, GPUWRAP]
    return driverless


def granted(machine, *options, **environment):
    result = machine.run(*options, "exec", *SHOW, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip().split(",")


def view(machine, *words):
    """A container's GPU nodes, groups and variables."""
    result = machine.run(*words, "sh", "-c", VIEW)
    assert result.returncode == 0, result.stderr
    nodes, groups, *lines = result.stdout.splitlines()
    variables = dict(line.split("=", 1) for line in lines if "=" in line)
    return set(nodes.split()), set(map(int, groups.split())), variables


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, [0, 1, 2, 3]),
        ({ROCR: "3,1"}, [3, 1]),
        ({ROCR: f"{uuid(2).upper()}, {uuid(1)[:9]}"}, [2, 1]),
        ({HIP: "2", CUDA: "1"}, [2]),
        ({HIP: "", CUDA: "1"}, [1]),
        ({ROCR: "1,2,3", HIP: "2,0"}, [3, 1]),
        ({ROCR: "2,3", CUDA: "1"}, [3]),
        ({ROCR: "2,3", CUDA: "2,3", "GPU_DEVICE_ORDINAL": "2,3", **SLURM_GPU_JOB}, [2, 3]),
        ({ROCR: "0", "GPUWRAP_POOL": f"amd:3,2,{render_node(1)}"}, [3, 2, 1]),
    ],
    ids=str,
)
def test_stacked_variables_are_read_as_rocm_does_and_applied_once(machine, environment, expected):
    seen = machine.variables("-n", "all", "exec", env=environment)
    assert seen["GPUWRAP_GRANTED"].split(",") == list(map(uuid, expected))
    assert selected(list(map(uuid, range(4))), seen) == list(map(uuid, expected))
    assert selected(EVERY, seen, "OpenCL") == list(map(uuid, expected))
    assert (ROCR in seen) != (HIP in seen) and CUDA not in seen


def test_a_nested_call_in_a_slurm_job_reads_hips_list(machine):
    job = {ROCR: "2,3", HIP: "2,3", CUDA: "2,3", **SLURM_GPU_JOB}
    assert granted(machine, "-n2", "exec", GPUWRAP, "-n2", **job) == [uuid(2), uuid(3)]


@pytest.mark.parametrize(
    ("environment", "cause"),
    [({ROCR: ""}, f"{ROCR}=''"), ({ROCR: "2", HIP: "1"}, "'1' is out of range: there is 1 GPU")],
)
def test_an_empty_pool_is_refused_with_its_cause(machine, environment, cause):
    assert cause in machine.refusal("exec", "true", env=environment)


def test_a_nested_call_stays_on_the_outer_cards(machine):
    assert granted(machine, "--pool=2,3", "-n2", "exec", GPUWRAP, "--pool=3") == [uuid(3)]
    assert granted(machine, "--pool=2,3", "-n2", "exec", GPUWRAP, "-n2") == [uuid(2), uuid(3)]


def test_a_card_keeps_its_identity_where_a_cgroup_renumbers_it(machine, namespace):
    machine.hold("--pool=2")
    namespace.cards([card(0, withheld=True), card(1, withheld=True), card(2), card(3)])
    assert not machine.is_free("--pool=0")
    seen = machine.variables("exec")
    assert (seen["GPUWRAP_GRANTED"], seen[ROCR]) == (uuid(3), "1")


@pytest.mark.parametrize("old_kernel", [False, True])
def test_partitions_and_cards_without_a_serial_are_told_apart(machine, namespace, old_kernel):
    shared = {"unique_id": 7, "bus": 5, "gfx": 90402, "old_kernel": old_kernel}
    whole = [card(0, unique_id=0), card(1, unique_id=0)]
    parts = [card(2, name="MI300X", **shared), card(3, partition=1, **shared)]
    namespace.cards(whole + parts)
    every = granted(machine, "-n", "all")
    assert len(set(every)) == 4
    assert granted(machine, "-n", "mi300x:2") == every[2:]
    namespace.cards([whole[1], parts[1]])
    assert granted(machine, "-n", "all") == [every[1], every[3]]


def test_models_memory_and_cuda_requirements(machine, namespace):
    namespace.cards([card(0, name="Radeon RX 7900 XTX", gfx=110000, memory=24 * GIB), card(1)])
    for wanted in "--model=mi210", "--model=gfx90a", "--memory=32G":
        assert granted(machine, wanted) == [uuid(1)]
    assert granted(machine, "--model=gfx1100") == [uuid(0)]
    assert machine.refusal("--cuda-version=12", "exec", "true").count("not a CUDA GPU") == 2


def test_xgmi_comes_first_then_the_socket_and_headless_cards(machine, namespace):
    namespace.cards([card(0), card(1, socket=1, hive=1), card(2), card(3, hive=1)])
    assert granted(machine, "-n2") == [uuid(1), uuid(3)]
    assert granted(machine, "-n2", "--pool=0,1,2") == [uuid(0), uuid(2)]
    namespace.cards([card(0, display=True), card(1)])
    assert granted(machine) == [uuid(1)]


def test_a_stranger_occupies_only_the_card_that_it_uses(machine, namespace):
    me = os.getpid()
    namespace.cards([card(0, processes=[(me, GIB)]), card(1, processes=[(me, 2 * MIB)])])
    assert granted(machine) == [uuid(1)]
    assert f"PID {me})" in machine.refusal("--no-wait", "-n2", "exec", "true", status=75)


def test_activity_is_read_where_the_card_tells_it(machine, namespace):
    namespace.cards([card(0, used=GIB, utilisation=40), card(1, utilisation=None)])
    script = "from gpuwrap.gpus import probe; print(probe.discover(activity=True).activity)"
    shown = machine.command([*namespace.enter, sys.executable, "-c", script]).stdout
    assert shown.strip() == str({uuid(0): (GIB, 40), uuid(1): (0, None)})


def test_a_driver_whose_topology_is_unreadable_is_an_error(machine, namespace):
    (namespace.root / "sys/class/kfd/kfd").rename(namespace.root / "sys/class/kfd/gone")
    assert "cannot be read" in machine.refusal("--optional", "--pool=0", "exec", "true")


def test_a_container_gets_kfd_and_just_its_render_nodes(machine, oci_runtime):
    flags = "--rm", "--user=1234", "--device=/dev/kfd", "--device=/dev/dri", "-e", f"{HIP}=0"
    nodes, groups, seen = view(machine, "--pool=2,3", "-n2", *oci_runtime.launch(*flags))
    assert nodes == {"/dev/kfd", render_node(2), render_node(3)}
    assert groups >= {KFD_GROUP, RENDER_GROUP}
    assert selected([uuid(2), uuid(3)], seen) == seen["GPUWRAP_GRANTED"].split(",")
    assert (seen[HIP], seen["NVIDIA_VISIBLE_DEVICES"]) == ("0,1", "void")
    assert CUDA not in seen and not refusers(seen)  # The image sets CUDA's list.


def test_the_callers_lists_do_not_follow_into_a_container(machine, oci_runtime):
    machine.environment |= {ROCR: "2,3", CUDA: "2,3"}
    (machine.folder / "job.env").write_text(f"{ROCR}\n")
    leaks = ["--env-host"] * (oci_runtime.name == "podman") + ["-e", CUDA, "--env-file=job.env"]
    _, _, seen = view(machine, "-n2", *oci_runtime.launch("--rm", *leaks))
    assert selected(EVERY[2:], seen) == EVERY[2:] and not refusers(seen)


@pytest.mark.parametrize("name", [ROCR, HIP, CUDA, "GPU_DEVICE_ORDINAL"])
def test_a_list_in_an_env_file_selects_no_other_card(machine, runtime, name):
    (machine.folder / "job.env").write_text(f"{name}=1\n")
    _, _, seen = view(machine, "--pool=2,3", "-n2", *runtime.launch("--env-file=job.env"))
    cards = EVERY[2:] if runtime.name in ("docker", "podman") else EVERY
    assert selected(cards, seen) == selected(cards, seen, "OpenCL") == EVERY[2:]


def test_a_podman_that_cannot_remove_a_variable_overrides_it(machine, podman):
    older = f'{shutil.which("podman")} "$@" | grep -v unsetenv'
    runtimes.script(machine.folder / "bin/podman", older)
    line = machine.output("--dry-run", "--pool=2", "bin/podman", *podman.launch()[1:])
    assert "--unsetenv" not in line and f" {CUDA}=0 " in line


def test_a_privileged_container_gets_indices_only_if_they_are_the_hosts(machine, namespace, docker):
    launch = "--dry-run", "--model=mi300x", *docker.launch("--privileged")
    for withheld, expected in (False, f" {ROCR}=1 "), (True, f" {ROCR}={uuid(1)} "):
        namespace.cards([card(0, withheld=withheld), card(1, name="MI300X")])
        assert expected in machine.output(*launch)


def test_a_card_without_a_uuid_is_refused_a_pod_that_may_have_others(machine, namespace, podman):
    namespace.cards([card(0, unique_id=0)])
    assert "has no UUID" in machine.refusal(*podman.launch("--pod=unknown"), "true")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--device", "/dev/kfd", "--device", render_node(2)], [2]),
        (["--gpus", "device=3"], [3]),
        # AMD's toolkit counts by PCI address, which runs the other way here.
        (["--device", "amd.com/gpu=0"], [3]),
        (["--runtime=amd", "-e", "AMD_VISIBLE_DEVICES=1-2"], [2, 1]),
        (["-e", f"AMD_VISIBLE_DEVICES={card(1)['unique_id']:#x}"], [1]),
    ],
    ids=str,
)
def test_the_commands_own_flags_name_cards(machine, docker, flags, expected):
    nodes, _, seen = view(machine, *docker.launch("--rm", *flags))
    assert nodes == {"/dev/kfd", *map(render_node, expected)}
    assert seen["GPUWRAP_GRANTED"].split(",") == list(map(uuid, expected))
    assert seen["AMD_VISIBLE_DEVICES"] == "void"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (f"--device /dev/dri -e {HIP}=2,3", [2, 3]),
        (f"--device /dev/dri -e {CUDA}=3", [3]),
        (f"--device /dev/dri -e {ROCR}=1,2,3 -e {HIP}=2,0", [3, 1]),
        (f"--device /dev/dri -e {ROCR}=1,0 -e {HIP}=1,0 -e {CUDA}=1,0", [1, 0]),
        (f"--device /dev/dri -e {ROCR}={uuid(2)} -e {CUDA}=", [2]),
        (f"--device {render_node(2)} --device /dev/dri/card3 -e {HIP}=0", [2]),
    ],
)
def test_a_line_that_wishes_gets_those_cards_or_else_others(machine, docker, flags, expected):
    launch = [*docker.launch("--rm", "--device=/dev/kfd", *flags.split()), *SHOW]
    result = machine.run("--dry-run", *launch)
    assert f"GPUWRAP_GRANTED={','.join(map(uuid, expected))} " in result.stdout
    assert not result.stderr
    machine.hold(f"--pool={expected[0]}")
    result = machine.run("--no-wait", *launch)
    cards = result.stdout.strip().split(",")
    assert len(cards) == len(expected) and uuid(expected[0]) not in cards
    assert result.stderr.count("gpuwrap: ") == 1 and "though it has" in result.stderr


@pytest.mark.parametrize(
    ("variables", "status"),
    [([f"{ROCR}="], 0), ([f"{HIP}=-1"], 0), ([f"{ROCR}=1", f"{CUDA}="], 75)],
    ids=str,
)
def test_behind_a_shim_an_empty_list_takes_no_card(machine, namespace, docker, variables, status):
    machine.hold("-nall")
    machine.output("--no-wait", "shim", "shims")
    flags = "--rm", "--device=/dev/kfd", "--device=/dev/dri", *(f"-e{v}" for v in variables)
    words = [
        machine.folder / "shims/docker",
        *docker.launch(*flags)[1:],
        "test",
        "!",
        "-e",
        "/dev/kfd",
    ]
    assert machine.command([*namespace.enter, *words]).returncode == status


def test_a_monitor_behind_a_shim_has_amds_cards_masked_too(machine, namespace, docker):
    machine.output("shim", "shims")
    launch = docker.launch("--rm", "--gpus=all,capabilities=utility")
    shown = machine.command([*namespace.enter, machine.folder / "shims/docker", *launch[1:], "env"])
    assert {f"{ROCR}=", f"{CUDA}="} <= set(shown.stdout.splitlines())


@pytest.mark.parametrize("count", [0, 1])
def test_amds_runtime_is_left_no_list_to_add_cards_from(machine, oci_runtime, count):
    """It may be the default runtime, and an env file or an image may say `all`."""
    (machine.folder / "job.env").write_text("AMD_VISIBLE_DEVICES=all\n")
    _, _, seen = view(machine, "-n", count, *oci_runtime.launch("--rm", "--env-file=job.env"))
    assert seen["AMD_VISIBLE_DEVICES"] == "void"


def test_a_container_with_no_grant_gets_no_node(machine, oci_runtime):
    launch = oci_runtime.launch("--rm", "--device=/dev/kfd", "--device=/dev/dri")
    nodes, _, seen = view(machine, "--optional", "--model=mi300x", *launch)
    assert (nodes, seen["GPUWRAP_COUNT"], seen[ROCR]) == (set(), "0", "")


def test_where_every_node_is_exposed_the_host_selects(machine, namespace, docker):
    namespace.cards([card(0, withheld=True), card(1), card(2, unique_id=0)])
    _, _, seen = view(machine, "-n2", *docker.launch("--rm", "-v", "/dev/dri:/dev/dri"))
    assert seen[ROCR] == f"{uuid(1)},2" and not {HIP, CUDA} & seen.keys()


@pytest.mark.parametrize(
    ("flags", "layer"), [(["--nv"], ROCR), (["--containall", "--env", f"{HIP}=3"], HIP)], ids=str
)
def test_apptainer_gets_one_layer(machine, hpc_runtime, flags, layer):
    machine.environment |= {CUDA: "2,3", f"SINGULARITYENV_{CUDA}": "0", "GPUWRAP_POOL": "3"}
    nodes, _, seen = view(machine, "-n1", *hpc_runtime.launch(*flags))
    assert "/dev/kfd" in nodes and {ROCR, HIP, CUDA} & seen.keys() == {layer}
    for program in "HIP", "OpenCL", "OpenMP":
        assert selected(EVERY, seen, program) == [uuid(3)]


def test_apptainer_keeps_to_rocrs_list_where_the_caller_does(machine, hpc_runtime):
    machine.environment |= {ROCR: "2,3", CUDA: "2,3", "GPU_DEVICE_ORDINAL": "2,3"}
    machine.hold()
    _, _, seen = view(machine, *hpc_runtime.launch())
    assert seen[ROCR] == "3" and not {HIP, CUDA, "GPU_DEVICE_ORDINAL"} & seen.keys()
    machine.environment[HIP] = "2,3"  # As Ray's users write it.
    _, _, seen = view(machine, *hpc_runtime.launch())
    assert selected(EVERY, seen) == [uuid(3)] and not refusers(seen)
    line = machine.output("--dry-run", *hpc_runtime.launch(), "env")
    pasted = machine.command(["sh", "-c", line]).stdout
    assert f"{HIP}=3\n" in pasted and ROCR not in pasted


@pytest.mark.parametrize(
    ("before", "flag", "expected"),
    [("", "--cleanenv", [2, 3]), (f"{HIP}=1", "--rocm", [3]), (f"{ROCR}=2", "--rocm", [2])],
)
def test_a_jobs_containers_keep_to_its_cards(machine, apptainer, before, flag, expected):
    text = f"{before} {shlex.join(map(str, apptainer.launch(flag)))} env"
    seen = machine.variables("--pool=2,3", "-n2", "exec", "sh", "-c", text)
    assert selected(EVERY, seen) == list(map(uuid, expected))


def test_an_image_that_is_not_here_yet_gets_one_layer_too(machine, apptainer):
    line = machine.output("--dry-run", "--pool=2", "apptainer", "run", "docker://rocm/pytorch")
    assert f" {ROCR}=2 " in f" {line}" and HIP not in line and CUDA not in line


@pytest.mark.parametrize("name", [ROCR, HIP])
def test_a_list_in_an_apptainer_image_selects_no_other_card(machine, apptainer, name):
    image = shutil.copytree(apptainer.image, machine.folder / "image", symlinks=True)
    (image / ".singularity.d/env").mkdir(parents=True)
    runtimes.script(image / ".singularity.d/env/90-environment.sh", f"export {name}=1,2")
    runtimes.script(image / ".singularity.d/env/99-base.sh", "")
    _, _, seen = view(machine, "--pool=0", *apptainer.launch()[:-1], image)
    assert selected(EVERY, seen) == [uuid(0)]


@pytest.mark.parametrize(
    ("flags", "needed"), [([], False), (["--nv"], False), (["--rocm"], True), (["-c"], True)]
)
def test_rocm_is_given_only_where_it_is_needed_or_asked_for(machine, hpc_runtime, flags, needed):
    words = machine.output("--dry-run", *hpc_runtime.launch(*flags), "true").split()
    assert words.count("--rocm") == needed and "--nv" not in words
    assert "/dev/kfd" in view(machine, *hpc_runtime.launch(*flags))[0]


class TestBothVendors:
    @pytest.fixture(autouse=True)
    def two_nvidia_cards(self, machine):
        machine.cards(2)

    def test_a_grant_is_of_one_vendor_and_hides_the_other(self, machine):
        seen = machine.variables("-n", "all", "exec")
        assert (seen[CUDA], seen[ROCR]) == ("0,1", "")
        seen = machine.variables("-n3", "exec")
        assert (seen[CUDA], seen.get(ROCR), seen[HIP]) == ("", None, "0,1,2")
        assert "would mix" in machine.refusal("-n5", "exec", "true")
        assert "would mix" in machine.refusal("-n2", "--pool=0,amd:0", "exec", "true")

    def test_cudas_empty_list_does_not_hide_amds_card(self, machine, apptainer):
        for environment in {}, {ROCR: "2"}:
            seen = machine.variables("--pool=amd:2", *apptainer.launch(), env=environment)
            assert seen[CUDA] == "" and selected(EVERY, seen) == [uuid(2)]

    def test_a_model_or_the_commands_flags_choose_the_vendor(self, machine, apptainer):
        assert granted(machine, "--model=amd") == [uuid(0)]
        for flag, expected in ("--rocm", uuid(0)), ("--nv", driver.uuid(0)):
            assert machine.output(*apptainer.launch(flag), *SHOW) == expected

    def test_one_vendors_list_excludes_the_others_cards(self, machine):
        assert granted(machine, "-n", "all", **{ROCR: "1"}) == [uuid(1)]
        assert "a pool of 1" in machine.refusal("-n2", "exec", "true", env={CUDA: "1"})

    @pytest.mark.parametrize(("text", "expected"), [(driver.uuid(1),) * 2, ("3", uuid(3))])
    def test_slurms_one_list_is_for_the_vendor_that_it_fits(self, machine, text, expected):
        assert granted(machine, **{CUDA: text, ROCR: text}) == [expected]


def test_a_processors_own_gpu_comes_last_whatever_memory_it_reports(machine, namespace):
    namespace.cards([card(0, gfx=100306, name="", unique_id=0), card(1, memory=16 * GIB)])
    assert machine.hold().granted == uuid(1)
    assert granted(machine) == granted(machine, "--pool=0") == ["GPU-0000:c0:00"]


def test_nvidias_display_card_does_not_come_before_amds_real_ones(machine):
    machine.cards([driver.card(0, name="NVIDIA T400", memory=2 * GIB)])
    assert granted(machine) == [uuid(0)]
    assert granted(machine, "--model=t400") == [driver.uuid(0)]


@pytest.mark.parametrize(
    "flags",
    [
        "--gpus=all --device=/dev/dri",
        f"--gpus=all --device={render_node(0)}",
        "--gpus=device=0 --device=/dev/dri",
        "--runtime=nvidia --device=/dev/dri",
        "-eNVIDIA_VISIBLE_DEVICES=all --device=/dev/dri",
        f"--device={driver.node(0)} --device=/dev/dri",
    ],
)
def test_a_line_for_both_vendors_does_not_get_a_processors_own_gpu(
    machine, namespace, docker, flags
):
    def given(*flags):
        line = machine.output("--dry-run", *docker.launch("--device=/dev/kfd", *flags))
        return line.partition("GPUWRAP_GRANTED=")[2].split()[0]

    machine.cards(1)
    namespace.cards([card(0, gfx=100306)])
    assert given(*flags.split()) == driver.uuid(0)
    assert given("--device=/dev/dri") == uuid(0)
