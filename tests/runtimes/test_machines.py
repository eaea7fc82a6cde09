"""Machines on which `--gpus device=UUID` and CDI names by UUID are not the way to a card."""

import json
import shutil
import sys
from contextlib import closing

import pytest
from rig import toolkit
from rig.driver import card, node, slice_uuid, sliced, uuid
from rig.hosts import BY_INDEX, NODES, Host
from rig.machine import GPUWRAP, set_constants
from rig.namespace import Namespace
from rig.runtimes import script
from rig.toolkit import CONFIG, HOOK, RUNTIME

SHOW = ["sh", "-c", 'echo $(ls /dev/nvidia? /dev/dxg 2>/dev/null); echo "$CUDA_VISIBLE_DEVICES"']
EVERY = " ".join(sorted(NODES))
CDI_MODE = '[nvidia-container-runtime]\nmode = "cdi"\n'
CARDS = [card(index) for index in range(4)]
CSV_FOLDER = "/etc/nvidia-container-runtime/host-files-for-container.d"
INDICES_ONLY = "--device-name-strategy=index"


def view(machine, *words):
    """A container's nodes and its list of cards, and what gpuwrap has said."""
    result = machine.run(*words, *SHOW)
    assert result.returncode == 0, result.stderr
    return *result.stdout.splitlines(), result.stderr


def doctor(machine, *words):
    found = json.loads(machine.run("doctor", "--json", *words).stdout)
    texts = [each["text"] for each in found["findings"] if each["check"] == words[-1]]
    return found["ok"], "\n".join(texts)


def works_bare(machine, host, *options):
    return machine.command([*host.launch("--rm", *options), "true"]).returncode == 0


class DockerHost:
    @pytest.fixture(scope="class")
    @classmethod
    def daemon(cls, new_folder, root_folder, library, unshare):
        def set_up(host):
            cls.set_up(host, library())

        with closing(Host(new_folder, root_folder, set_up, **cls.described)) as made:
            yield made

    @pytest.fixture
    def host(self, machine, daemon):
        machine.environment |= daemon.environment
        daemon.namespace.admit(machine)
        return daemon

    @staticmethod
    def set_up(host, library):
        pass


class TestNixOS(DockerHost):
    """No hook and no runtime of NVIDIA's. CDI has indices only."""

    described = {}  # noqa: RUF012

    @staticmethod
    def set_up(host, library):
        host.toolkit.install_driver(library, CARDS)
        host.toolkit.generate(INDICES_ONLY)

    @pytest.mark.parametrize("options", [[], ["--gpus=1"], ["--device=nvidia.com/gpu=3"]], ids=str)
    def test_the_card_is_attached_by_its_index(self, machine, host, options):
        assert view(machine, "--pool=3", *host.launch("--rm", *options)) == (node(3), "0", "")

    def test_a_job_that_sees_its_card_as_number_0_gets_that_card(self, machine, host):
        machine.cards([card(3)])
        assert view(machine, *host.launch("--rm")) == (node(3), "0", "")

    def test_doctor_agrees(self, machine, host):
        assert not works_bare(machine, host, "--gpus=all")
        passed, said = doctor(machine, "docker")
        assert passed and "CDI names every GPU" in said


class TestSnap(DockerHost):
    """NVIDIA's runtime in CDI mode, with indices only and its settings in the snap's folder."""

    described = {  # noqa: RUF012
        "programs": [HOOK, RUNTIME],
        "data": "/var/snap/docker/common/var-lib-docker",
        "files": {
            f"/var/snap/docker/current/etc/{CONFIG}": CDI_MODE
            + '[nvidia-container-runtime.modes.cdi]\nspec-dirs = ["/var/snap/docker/9/etc/cdi"]'
        },
    }

    @staticmethod
    def set_up(host, library):
        host.toolkit.install_driver(library, CARDS)
        host.toolkit.generate(INDICES_ONLY, path="/var/snap/docker/9/etc/cdi/nvidia.yaml")
        # Only these programs are told of the folder: users cannot read the daemon's variables.
        for name in HOOK, RUNTIME:
            line = f'XDG_CONFIG_HOME=/var/snap/docker/current/etc exec /usr/bin/{name} "$@"'
            script(host.folder / "bin" / name, line)

    @pytest.mark.parametrize(
        "options", [[], ["--gpus=1"], ["--runtime=nvidia", "--gpus=1"]], ids=str
    )
    def test_the_runtime_is_given_the_cards_index(self, machine, host, options):
        assert view(machine, "--pool=3", *host.launch("--rm", *options)) == (node(3), "0", "")

    def test_doctor_agrees(self, machine, host):
        assert not works_bare(machine, host, "--gpus=all")
        passed, said = doctor(machine, "docker")
        assert passed and "NVIDIA's runtime" in said and "CDI names every GPU" in said


class TestJetson(DockerHost):
    """The hook refuses, the runtime takes only `0` and `all`, and the UUID has no prefix."""

    described = {  # noqa: RUF012
        "programs": [HOOK, RUNTIME],
        "files": {
            "/etc/nv_tegra_release": "# R36 (release), REVISION: 4.3\n",
            f"{CSV_FOLDER}/devices.csv": "dev, /dev/nvidia0\n",
        },
    }

    @pytest.fixture(autouse=True)
    def orin(self, machine):
        facts = {"uuid": uuid(0).removeprefix("GPU-"), "minor": None, "bus": None, "memory": None}
        machine.cards([card(0, name="Orin (nvgpu)", **facts)])

    @pytest.mark.parametrize(
        "options", [[], ["--gpus=all"], ["--runtime", "nvidia", "-v", "/dev/shm:/s"]], ids=str
    )
    def test_a_launch_gets_the_card(self, machine, host, options):
        assert view(machine, *host.launch("--rm", *options)) == ("/dev/nvidia0", "0", "")

    def test_a_privileged_container_is_not_given_the_odd_uuid(self, machine, host):
        line = machine.output("--dry-run", *host.launch("--privileged"))
        assert " CUDA_VISIBLE_DEVICES=0 " in line

    def test_an_older_one_has_no_nvml_and_is_given_a_pool(self, machine, host):
        del machine.environment["LD_LIBRARY_PATH"]
        (host.namespace.root / "dev/nvidiactl").unlink()
        try:
            assert view(machine, "--pool=0", *host.launch("--rm")) == ("/dev/nvidia0", "0", "")
        finally:
            host.namespace.add_device("/dev/nvidiactl")

    def test_doctor_agrees(self, machine, host):
        passed, said = doctor(machine, "docker")
        assert passed and "NVIDIA's runtime" in said


class TestDefaultRuntimeInCdiMode(DockerHost):
    described = {  # noqa: RUF012
        "programs": [HOOK, RUNTIME],
        "default-runtime": "nvidia",
        "files": {f"/etc/{CONFIG}": CDI_MODE},
    }

    @staticmethod
    def set_up(host, library):
        host.toolkit.install_driver(library, CARDS)
        host.toolkit.generate(INDICES_ONLY, path="/run/cdi/nvidia.json")

    @pytest.mark.parametrize("options", [["--gpus=2"], ["-e", "NVIDIA_VISIBLE_DEVICES=1,3"]])
    def test_a_line_that_works_bare_gets_just_its_cards(self, machine, host, options):
        assert works_bare(machine, host, *options)
        seen = view(machine, "--pool=1,3", *host.launch("--rm", *options))
        assert seen == (f"{node(3)} {node(1)}", "0,1", "")


class TestContainerOptimizedOS(DockerHost):
    """Google's has a hook that refuses and no runtime, so lines list the nodes themselves."""

    described = {"programs": [HOOK], "files": {f"/etc/{CONFIG}": CDI_MODE}}  # noqa: RUF012

    def test_the_nodes_alone_attach_the_card(self, machine, host):
        options = "--device=/dev/nvidia0:/dev/nvidia0", "--device=/dev/nvidiactl"
        assert works_bare(machine, host, *options)
        seen = view(machine, "-n1", "--pool=3", *host.launch("--rm", *options))
        assert seen[:2] == (node(3), "0")

    def test_doctor_agrees_that_other_lines_fail(self, machine, host):
        assert toolkit.HOOK_REFUSAL in machine.run(*host.launch("--rm"), "true").stderr
        assert machine.is_free("-n4") and not doctor(machine, "docker")[0]


class TestWSL(DockerHost):
    """One node, /dev/dxg, has every card. Docker Desktop's engine runs there too.

    The toolkit would need Windows' own library, so its hook and runtime attach nothing here.
    """

    described = {"runtimes": {"nvidia": {"path": "runc"}}}  # noqa: RUF012

    @staticmethod
    def set_up(host, library):
        for path in host.namespace.root.glob("dev/nvidia*"):
            path.unlink()
        host.namespace.add_device("/dev/dxg")
        script(host.folder / "bin" / HOOK, "cat >/dev/null")
        toolkit.write_spec(host.namespace.root / "etc/cdi/nvidia.yaml", {"all": ["/dev/dxg"]})

    @pytest.fixture(autouse=True)
    def two_cards(self, machine):
        machine.cards([card(0, minor=None), card(1, minor=None)])

    @pytest.mark.parametrize(
        "option", ["--gpus=1", "--runtime=nvidia", "--device=nvidia.com/gpu=all"]
    )
    def test_docker_masks(self, machine, host, option):
        seen = machine.variables("--pool=1", *host.launch("--rm", option))
        assert (seen["CUDA_VISIBLE_DEVICES"], seen["CUDA_DEVICE_ORDER"]) == ("1", "PCI_BUS_ID")

    def test_podman_masks(self, machine, host, podman):
        launch = "podman", "--cdi-spec-dir=/etc/cdi", *podman.launch("--rm")[1:]
        assert view(machine, "--pool=1", *launch) == ("/dev/dxg", "1", "")

    def test_apptainer_masks_also_with_nvidias_tool(self, machine, host, apptainer):
        tool = script(machine.folder / "bin/nvidia-container-cli", "")
        machine.environment["PATH"] += f":{tool.parent}"
        assert view(machine, "--pool=1", *apptainer.launch("--nvccli", "--contain"))[1] == "1"

    def test_the_python_api_masks(self, machine, host):
        program = "import gpuwrap\nwith gpuwrap.lease(pool='1') as held:\n"
        program += " print(held.container_environment['CUDA_VISIBLE_DEVICES'])"
        python = GPUWRAP.replace("bin/gpuwrap", "bin/python")
        assert machine.command([*machine.prefix, python, "-c", program]).stdout == "1\n"

    def test_a_specification_that_only_the_engine_can_read(self, machine, host):
        """Docker Desktop keeps it in a distribution of its own."""
        hide = 'mount -t tmpfs none /etc/cdi && exec "$@"'
        machine.prefix += ["unshare", "--mount", "sh", "-c", hide, "sh"]
        assert view(machine, "--cdi", "--pool=1", *host.launch("--rm")) == ("/dev/dxg", "1", "")

    def test_doctor_says_so(self, machine, host):
        passed, said = doctor(machine, "--cdi", "docker")
        assert passed and "cannot hide" in said


class TestSpecifications:
    @pytest.fixture(scope="class")
    @classmethod
    def namespace(cls, new_folder, unshare):
        with closing(Namespace(new_folder())) as made:
            made.add_nvidia_nodes()
            made.add_mig_nodes(minor=card(1)["minor"])
            yield made

    @pytest.fixture
    def launch(self, machine, namespace, podman):
        namespace.admit(machine)
        self.spec = machine.folder / "cdi/nvidia.yaml"
        settings = f'[engine]\ncdi_spec_dirs = ["{machine.folder}/low", "{self.spec.parent}"]'
        (machine.folder / "more.conf").write_text(settings)
        machine.environment["CONTAINERS_CONF_OVERRIDE"] = machine.folder / "more.conf"
        return podman.launch("--rm")

    @pytest.mark.parametrize("prefix", ["", "gpu"])
    def test_indices_from_before_the_cards_changed_places(self, machine, launch, prefix):
        toolkit.write_spec(self.spec, {f"{prefix}{i}": [node(3 - i)] for i in range(4)})
        assert view(machine, "--pool=3", *launch) == (node(3), "0", "")
        assert doctor(machine, "podman")[0]

    def test_only_all(self, machine, launch):
        toolkit.write_spec(self.spec, {"all": NODES})
        nodes, listed, said = view(machine, "--pool=3", *launch)
        assert (nodes, listed) == (EVERY, uuid(3)) and "only a variable masks" in said
        assert view(machine, "-n4", *launch) == (EVERY, "0,1,2,3", "")
        passed, said = doctor(machine, "podman")
        assert passed and "only `all`" in said

    def test_a_uuid_whose_node_is_now_another_cards(self, machine, launch):
        toolkit.write_spec(self.spec, {uuid(0): [node(1)], uuid(1): [node(0)], uuid(2): [node(3)]})
        assert view(machine, "--pool=0", *launch) == (node(0), "0", "")
        assert "out of date" in machine.refusal("--pool=2", *launch, "true")
        assert machine.is_free("-n4") and not doctor(machine, "podman")[0]

    def test_the_later_folder_wins(self, machine, launch):
        toolkit.write_spec(machine.folder / "low/nvidia.json", {"0": [node(3)], "3": [node(0)]})
        toolkit.write_spec(self.spec, BY_INDEX)
        assert view(machine, "--pool=3", *launch) == (node(3), "0", "")

    @pytest.mark.parametrize(
        "text", ["", ": [", "devices: 5", "devices: [1, {name: [], containerEdits: x}]", "\0"]
    )
    def test_a_damaged_file_is_skipped(self, machine, launch, text):
        toolkit.write_spec(self.spec, BY_INDEX)
        self.spec.with_name("z.yaml").write_text(f"kind: nvidia.com/gpu\n{text}")
        assert view(machine, "--pool=3", *launch)[:2] == (node(3), "0")

    def test_a_slice_is_known_by_its_capability_nodes(self, machine, launch):
        machine.cards([sliced(1, {0: "1g.5gb", 1: "1g.5gb"})])  # In this job they are 0:0 and 0:1.
        caps = [[f"/dev/nvidia-caps/nvidia-cap{n}" for n in ns] for ns in ((12, 13), (21, 22))]
        entries = {"1:0": [node(1), *caps[1]], "1:1": [node(1), *caps[0]], "0:0": [node(0)]}
        toolkit.write_spec(self.spec, entries)
        show = "sh", "-c", 'echo /dev/nvidia-caps/* "$CUDA_VISIBLE_DEVICES"'
        seen = machine.output(f"--pool={slice_uuid(1, 0)}", *launch, *show)
        assert seen.split() == [*caps[0], "0"]

    def test_podman_without_any_takes_the_lines_nodes(self, machine, launch):
        launch[-1:-1] = "--device=/dev/nvidia0", "--device=/dev/nvidiactl"
        assert view(machine, "-n1", "--pool=3", *launch)[:2] == (node(3), "0")

    def test_podman_without_any_uses_nvidias_older_hook(self, machine, launch):
        hook = script(machine.folder / "hooks/hook", f"cat > {machine.folder}/called")
        described = {"version": "1.0.0", "hook": {"path": str(hook)}, "when": {"always": True}}
        described["stages"] = ["prestart"]
        hook.with_name("oci-nvidia-hook.json").write_text(json.dumps(described))
        with open(machine.folder / "more.conf", "a") as file:
            file.write(f'\nhooks_dir = ["{hook.parent}"]')
        seen = machine.variables("--pool=3", *launch)
        assert (seen["NVIDIA_VISIBLE_DEVICES"], seen["CUDA_VISIBLE_DEVICES"]) == (uuid(3), "0")
        assert (machine.folder / "called").exists() and doctor(machine, "podman")[0]


class TestPods:
    @pytest.fixture
    def pod(self, machine, with_nodes, podman):
        with_nodes.admit(machine)

        def create(*options):
            infra = f"--infra-image={podman.image}", "--infra-command=sleep 600", "--share=ipc"
            words = "podman", "pod", "create", "--name=group", "--network=none", *infra, *options
            assert machine.command([*with_nodes.enter, *words]).returncode == 0

        yield create
        podman("pod", "rm", "--all", "--force", "--time=0")

    @pytest.mark.parametrize("joining", ["--pod=group", "--pod-id-file=id"])
    def test_a_pods_cards_are_masked(self, machine, podman, pod, joining):
        pod(f"--device={node(0)}", f"--pod-id-file={machine.folder}/id")
        nodes, listed, said = view(machine, "--pool=3", *podman.launch("--rm", joining))
        assert (nodes, listed) == (f"{node(3)} {node(0)}", uuid(3)) and "pod" in said

    @pytest.mark.parametrize("option", [f"--device=nvidia.com/gpu={uuid(0)}", "-v=/dev:/host"])
    def test_so_are_those_that_it_may_have(self, machine, podman, pod, option):
        pod(option)
        assert view(machine, "--pool=3", *podman.launch("--rm", "--pod=group"))[1] == uuid(3)

    def test_a_pod_with_other_devices_changes_nothing(self, machine, podman, pod):
        pod("--device=/dev/zero:/dev/other")
        assert view(machine, "--pool=3", *podman.launch("--rm", "--pod=group")) == (
            node(3),
            "0",
            "",
        )

    def test_a_pod_that_podman_does_not_show_is_masked(self, machine, podman):
        line = machine.output("--dry-run", "--pool=3", *podman.launch("--pod=later"))
        assert f"CUDA_VISIBLE_DEVICES={uuid(3)}" in line

    def test_a_new_pod_has_only_the_grant(self, machine, podman, pod):
        podman("create", "--name=base", podman.image, "sleep", "600")
        podman("commit", "--quiet", "base", "localhost/infra")
        (machine.folder / "more.conf").write_text('[engine]\ninfra_image = "localhost/infra"')
        machine.environment["CONTAINERS_CONF_OVERRIDE"] = machine.folder / "more.conf"
        launch = podman.launch("--pod=new:group", f"--device={node(0)}", f"--device={node(1)}")
        assert view(machine, "-n1", "--pool=3", *launch)[:2] == (node(3), "0")


class TestMps:
    """Its daemon numbers the cards in its own way, whichever of them the container has."""

    @pytest.mark.parametrize(
        "options",
        [
            "-v {}/nvidia-mps:/tmp/nvidia-mps",
            "--mount type=bind,src={},dst=/tmp",
            "-v {}:/pipes -e CUDA_MPS_PIPE_DIRECTORY=/pipes",
        ],
    )
    def test_a_container_that_can_reach_it_gets_uuids(self, machine, oci_runtime, options):
        (machine.folder / "nvidia-mps").mkdir()
        (machine.folder / "nvidia-mps/control").touch()
        launch = oci_runtime.launch("--rm", *options.format(machine.folder).split())
        assert machine.variables("--pool=3", *launch)["CUDA_VISIBLE_DEVICES"] == uuid(3)

    def test_the_toolkit_mounts_the_default_pipes_by_itself(self, machine, oci_runtime):
        (machine.folder / "control").touch()
        set_constants(machine, "gpuwrap.gpus.mps", _DEFAULT_PIPES=str(machine.folder))
        seen = machine.variables("--pool=3", *oci_runtime.launch("--rm"))
        assert seen["CUDA_VISIBLE_DEVICES"] == uuid(3)

    def test_one_that_cannot_does_not(self, machine, docker):
        machine.environment["CUDA_MPS_PIPE_DIRECTORY"] = machine.folder / "pipes"
        seen = machine.variables("--pool=3", *docker.launch("--rm", "-v", "/usr:/host"))
        assert seen["CUDA_VISIBLE_DEVICES"] == "0"

    @pytest.mark.parametrize("name", ["", "APPTAINERENV_"])
    def test_apptainer_gets_uuids(self, machine, with_nodes, apptainer, name):
        with_nodes.admit(machine)
        machine.environment[f"{name}CUDA_MPS_PIPE_DIRECTORY"] = machine.folder
        assert view(machine, "--pool=3", *apptainer.launch())[1] == uuid(3)


class TestSELinux:
    @pytest.fixture
    def policy(self, machine, unshare):
        """Give the machine SELinux's files. Returns a function that sets them."""
        folder = machine.folder / "fs"
        (folder / "selinux/booleans").mkdir(parents=True)
        (folder / "cgroup").mkdir()
        line = 'mount --rbind /sys/fs/cgroup "$0/cgroup" && mount --rbind "$0" /sys/fs && exec "$@"'
        machine.prefix = ["unshare", "--mount", "sh", "-c", line, folder]

        def set_up(enforce, devices):
            (folder / "selinux/enforce").write_text(enforce)
            (folder / "selinux/booleans/container_use_devices").write_text(f"{devices} {devices}")

        return set_up

    @pytest.mark.parametrize("settings", ["10", "11", "00"])
    def test_doctor_warns_where_it_denies_devices(self, machine, podman, policy, settings):
        policy(*settings)
        said = machine.output("doctor", "--json", "podman")
        remedies = "label=disable", "setsebool -P container_use_devices 1"
        assert [each in said for each in remedies] == [settings == "10"] * 2

    def test_doctors_own_launch_turns_labelling_off(self, machine, podman, policy):
        policy("1", "0")
        log = machine.folder / "calls"
        script(
            machine.folder / "bin/podman", f'echo "$*" >>{log}; exec {shutil.which("podman")} "$@"'
        )
        machine.environment["PATH"] = f"{machine.folder}/bin:{machine.environment['PATH']}"
        machine.run("--pool=0", "doctor", "podman", "--launch", "--image", podman.image)
        assert "--security-opt=label=disable" in log.read_text()


class TestSocketActivation:
    """The socket's peer is systemd, which has not the daemon's PATH."""

    RELAY = """if True:
        import socket, sys, threading
        def copy(source, sink):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        open("/proc/self/comm", "w").write("systemd")
        listener = socket.create_server(sys.argv[1], family=socket.AF_UNIX)
        print(flush=True)
        while True:
            ends = listener.accept()[0], socket.socket(socket.AF_UNIX)
            ends[1].connect(sys.argv[2])
            for pair in ends, ends[::-1]:
                threading.Thread(target=copy, args=pair).start()
    """

    def test_the_daemon_is_found_by_its_pid_file(self, machine, docker):
        address = machine.folder / "docker.sock"
        machine.spawn([sys.executable, "-c", self.RELAY, address, docker.socket]).line()
        machine.environment["DOCKER_HOST"] = f"unix://{address}"
        hook = str(docker.socket.with_name("bin") / HOOK)
        assert hook not in doctor(machine, "docker")[1]
        shutil.copy(docker.socket.with_name("pid"), machine.folder / "docker.pid")
        assert hook in doctor(machine, "docker")[1]
