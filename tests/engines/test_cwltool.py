"""Real cwltool on real runtimes."""

import json
import shlex
import shutil
import signal
from functools import partial

import pytest
from rig import driver
from rig.driver import uuid
from rig.engines import EXAMPLES, build_image, check_example, installed, release, waiters
from rig.machine import GPUWRAP
from rig.packing import Crowding
from rig.processes import PATIENCE, eventually
from rig.runtimes import script
from rig.slurm import SLURM_GPU_JOB

FLOW = EXAMPLES / "cwl/flow.cwl"
REPORT = 'printf %s "$GPUWRAP_GRANTED"'


@pytest.fixture(autouse=True)
def cwltool(bare_machine):
    bare_machine.environment["TMPDIR"] = str(bare_machine.folder)
    return installed("cwltool")


@pytest.fixture
def on(request, machine, new_folder):
    """cwltool's options for a runtime, by its name."""

    def options(name):
        if name == "host":
            return []
        runtime = request.getfixturevalue(name)
        if name == "docker":
            return ["--disable-pull", f"--default-container={runtime.image}"]
        if name == "podman":
            machine.environment |= cdi_without_nodes(new_folder())
            return ["--podman", "--disable-pull", f"--default-container={runtime.image}"]
        # cwltool knows both by one name.
        (machine.folder / "bin").mkdir()
        (machine.folder / "bin/singularity").symlink_to(shutil.which(name))
        machine.environment["PATH"] = f"{machine.folder}/bin:{machine.environment['PATH']}"
        machine.environment[f"{name.upper()}_USERNS"] = "1"
        sandbox = request.getfixturevalue("sandbox")
        return ["--singularity", "--disable-pull", f"--default-container={sandbox}"]

    return options


@pytest.fixture(scope="session")
def sandbox(new_folder, root_folder):
    image = build_image(root_folder, new_folder() / "image", "--sandbox")
    script(image / ".singularity.d/runscript", 'exec "$@"')
    return image


def cdi_without_nodes(folder):
    """In the user namespace that cwltool asks for, runc would look for them in the host's /dev."""
    devices = [{"name": uuid(n), "containerEdits": {"env": [f"CARD{n}=1"]}} for n in range(4)]
    spec = {"cdiVersion": "0.6.0", "kind": "nvidia.com/gpu", "devices": devices}
    (folder / "nvidia.json").write_text(json.dumps(spec))
    (folder / "more.conf").write_text(f'[engine]\ncdi_spec_dirs = ["{folder}"]')
    return {"CONTAINERS_CONF_OVERRIDE": str(folder / "more.conf")}


def cuda(version="11.0", capability="3.0", **more):
    fields = {"cudaVersionMin": version, "cudaComputeCapability": capability, **more}
    return {"cwltool:CUDARequirement": {name: x for name, x in fields.items() if x is not None}}


def step(requirements=None, command=REPORT, *arguments):
    printed = {"glob": "said", "loadContents": True, "outputEval": "$(self[0].contents)"}
    tool = {
        "class": "CommandLineTool",
        "requirements": requirements or {},
        "inputs": {"three": {"type": "int", "default": 3}},
        "baseCommand": ["sh", "-c", command],
        "arguments": arguments,
        "stdout": "said",
        "outputs": {"said": {"type": "string", "outputBinding": printed}},
    }
    return {"run": tool, "in": {}, "out": ["said"]}


def flow(machine, **steps):
    """Write a workflow whose outputs are what its steps print, and return the words that run it."""
    workflow = {
        "cwlVersion": "v1.2",
        "class": "Workflow",
        "$namespaces": {"cwltool": "http://commonwl.org/cwltool#"},
        "inputs": {},
        "steps": steps,
        "outputs": {f"{x}_": {"type": "string", "outputSource": f"{x}/said"} for x in steps},
    }
    (machine.folder / "flow.cwl").write_text(json.dumps(workflow))
    return ["--enable-ext", "flow.cwl"]


def said(output):
    return {name[:-1]: text for name, text in json.loads(output).items()}


def cards(*indices):
    return ",".join(map(uuid, indices))


@pytest.mark.parametrize("name", ["docker", "podman", "singularity", "apptainer", "host"])
def test_the_example(machine, on, name):
    words = ["cwltool", "--parallel", "--enable-ext", *on(name), FLOW]
    check_example(machine.output("--pool=1,3", "pipeline", *words))
    assert machine.is_free("-n", "all") and not list(machine.folder.glob(".gpuwrap-*"))


def test_the_example_needs_no_gpu(driverless):
    check_example(driverless.output("--pool=0,1", "pipeline", "cwltool", "--parallel", FLOW), "01")


@pytest.mark.parametrize("name", ["docker", "podman", "singularity"])
def test_every_field_is_honoured(machine, on, name):
    machine.cards([driver.k80(0), driver.p100(1), driver.card(2), driver.card(3)], cuda=12100)
    script_count = {"InlineJavascriptRequirement": {}}
    script_count |= cuda(cudaDeviceCountMin="${ return inputs.three + 1; }")
    older = cuda(capability=None, cudaComputeCapabilityMin="6.0", deviceCountMax=8)
    older["cwltool:CUDARequirement"]["deviceCountMin"] = 1
    words = flow(
        machine,
        minimum=step(cuda(capability="7.0", cudaDeviceCountMin=2)),
        exact=step(cuda(capability=["6.0"], cudaDeviceCountMin=1, cudaDeviceCountMax=4)),
        version=step(cuda(version="12.9", capability=["3.7", "9.0"])),
        reference=step(cuda(capability="6.0", cudaDeviceCountMax="$(inputs.three)")),
        script=step(script_count),
        older=step(older),
        zero=step(cuda(cudaDeviceCountMin=0)),
        cpu=step(),
    )
    seen = said(machine.output("pipeline", "cwltool", *on(name), *words))
    assert {name: sorted(text.split(",")) for name, text in seen.items()} == {
        name: sorted(cards(*indices).split(","))
        for name, indices in {
            "minimum": (2, 3),
            "exact": (1,),
            "version": (0,),
            "reference": (1, 2, 3),
            "script": (0, 1, 2, 3),
            "older": (1, 2, 3),
            "zero": (),
            "cpu": (),
        }.items()
    }


def hinted(name, **fields):
    described = step()
    described["run"]["hints"] = [{"class": name, **fields}]
    return described


def test_hints_that_cwltool_ignores_are_requests_too(machine):
    arvados = "http://arvados.org/cwl#"
    words = flow(
        machine,
        other=hinted(f"{arvados}CUDARequirement", cudaDeviceCountMin=2),
        undeclared=hinted("site:CUDARequirement"),
        rocm=hinted(f"{arvados}ROCmRequirement", rocmDeviceCountMin=3),
    )
    seen = said(machine.output("--ignore-type", "pipeline", "cwltool", *words))
    counts = {name: text.count("GPU-") for name, text in seen.items()}
    assert counts == {"other": 2, "undeclared": 1, "rocm": 3}

    words = flow(machine, odd=hinted("http://example.org/cwl#GPUs", wanted=1))
    result = machine.run("pipeline", "cwltool", *words)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "how many GPUs the hint http://example.org/cwl#GPUs asks for" in result.stderr


def test_a_range_takes_what_is_free_unless_the_command_must_know(machine):
    some = cuda(cudaDeviceCountMin=1, cudaDeviceCountMax=8)
    holder = machine.hold("--pool=0")
    words = flow(machine, free=step(some))
    assert said(machine.output("--pool=0,1", "pipeline", "cwltool", *words)) == {"free": uuid(1)}

    words = flow(
        machine, told=step(some, 'printf "$0 of $GPUWRAP_COUNT"', "$(runtime.cudaDeviceCount)")
    )
    run = machine.start("--pool=0,1", "pipeline", "cwltool", *words).queued()
    holder.finish()
    assert said(run.stdout.read()) == {"told": "2 of 2"}


def test_steps_that_can_never_run_say_why(machine):
    words = flow(
        machine,
        version=step(cuda(version="12.10")),
        capability=step(cuda(capability="9.0")),
        count=step(cuda(cudaDeviceCountMin=3)),
    )
    result = machine.run("--pool=1,3", "pipeline", "cwltool", "--on-error=continue", *words)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    for cause in "12.10", "compute capability 8.0", "asks for 3 GPUs":
        assert cause in result.stderr


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({"cudaDeviceCountMin": 3, "cudaDeviceCountMax": 2}, "above cudaDeviceCountMax"),
        ({"cudaDeviceCountMin": "x$(inputs.three)"}, "'x3'; give a whole number"),
    ],
    ids=["backwards", "no number"],
)
def test_a_bad_count_is_named(machine, counts, cause):
    result = machine.run("pipeline", "cwltool", *flow(machine, bad=step(cuda(**counts))))
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["docker", "host"])
def test_parallel_steps_never_share_a_card_and_hold_up_no_other(machine, on, name):
    hold = f"{REPORT} >new; mv new started; until [ -e release ]; do sleep 0.1; done"
    steps = {f"gpu{n}": step(cuda(cudaDeviceCountMin=1), hold) for n in range(4)}
    cpu = step(None, f'{hold}; printf "[$CUDA_VISIBLE_DEVICES]"')
    words = ["--parallel", "--parallel-max=5", *on(name), *flow(machine, **steps, cpu=cpu)]
    run = machine.start("--pool=1,3", "pipeline", "cwltool", "--quiet", *words)

    def running(count):
        folders = {path.parent for path in machine.folder.glob("*/started")} - done
        return len(folders) >= count and {each: (each / "started").read_text() for each in folders}

    done = set()
    for expected in ["", uuid(1), uuid(3)], [uuid(1), uuid(3)]:
        wave = eventually(partial(running, len(expected)))
        assert sorted(wave.values()) == sorted(expected)
        tasks = {lease["caller"]["task"] for lease in machine.leases().values()}
        assert len(tasks) == 2 and tasks < set(steps)
        done |= set(wave)
        for folder in wave:
            (folder / "release").touch()
    assert run.finish() == 0
    assert said(run.stdout.read())["cpu"] == ("[]" if name == "host" else "[7]")


@pytest.mark.parametrize(
    ("number", "name", "mode"),
    [
        (signal.SIGINT, "docker", ["--parallel"]),
        (signal.SIGINT, "host", []),
        (signal.SIGTERM, "docker", []),
        (signal.SIGTERM, "host", ["--parallel"]),
        (signal.SIGKILL, "docker", ["--parallel"]),
    ],
    ids=lambda value: getattr(value, "name", "".join(value) if isinstance(value, list) else value),
)
def test_a_step_that_waits_when_cwltool_is_ended_never_runs(one_card, on, number, name, mode):
    holder = one_card.hold()
    # The step would keep running, because cwltool deletes the folder of a step that has ended.
    words = [*mode, *on(name), *flow(one_card, late=step(cuda(), "touch ran; exec sleep 60"))]
    run = one_card.start("pipeline", "cwltool", *words).queued()
    run.send_signal(number)
    run.says("will not run")
    holder.finish()
    # Its end is not awaited: after a signal, cwltool --parallel can hang on a lock of its own.
    eventually(lambda: not waiters(one_card))
    assert one_card.is_free() and not list(one_card.folder.glob("*/ran"))


def test_a_time_limit_counts_from_the_grant(one_card, on):
    holder = one_card.hold()
    limited = cuda() | {"ToolTimeLimit": {"timelimit": 5}}
    work = "trap 'kill $!; exit 9' TERM; sleep 100 & echo at work >&2; wait"
    words = [*on("docker"), *flow(one_card, slow=step(limited, work))]
    run = one_card.start("pipeline", "cwltool", *words).queued()
    one_card.run("--timeout=6", "exec", "true")  # This outlasts the limit.
    assert [each["time_seconds"] for each in one_card.status()["queue"]] == [5]
    holder.finish()
    run.says("at work\n")
    run.says("time limit of 5 seconds")
    assert run.wait(PATIENCE) == 1


def test_a_runtime_that_has_no_shim_is_refused(machine):
    udocker = script(machine.folder / "bin/udocker", f"touch {machine.folder}/ran")
    options = "--parallel", f"--user-space-docker-cmd={udocker}", "--default-container=any"
    result = machine.run("pipeline", "cwltool", *options, *flow(machine, only=step(cuda())))
    assert result.returncode == 1 and "for which there is no shim" in result.stderr
    assert "Traceback" not in result.stderr and not (machine.folder / "ran").exists()


def test_a_step_on_the_host_stays_inside_the_job_and_the_lease(machine):
    """cwltool gives such a step none of the variables that tell of either."""
    words = ["--no-wait", "pipeline", "cwltool", *flow(machine, only=step(cuda()))]
    job = {**SLURM_GPU_JOB, "CUDA_VISIBLE_DEVICES": "3"}
    assert said(machine.output(*words, env=job)) == {"only": uuid(3)}
    assert said(machine.output("--pool=2", "exec", GPUWRAP, *words)) == {"only": uuid(2)}


@pytest.fixture
def wrapper(machine, cwltool):
    """Write a site's script that starts cwltool, and so keeps the hooks out."""

    def write(before="", options=""):
        site = machine.folder / "site"
        report = "<log><cuda_version>12.2</cuda_version><attached_gpus>4</attached_gpus></log>"
        script(site / "nvidia-smi", f"echo '{report}'")
        machine.environment["PATH"] = f"{site}:{machine.environment['PATH']}"
        return script(site / "cwltool", f'{before}\nexec {cwltool} {options} "$@"')

    return write


@pytest.mark.parametrize("name", ["docker", "podman"])
def test_behind_a_sites_wrapper_the_shims_serve_and_the_loss_is_told(machine, on, wrapper, name):
    wrapper("echo Welcome")
    result = machine.run("--pool=1,3", "pipeline", "cwltool", *on(name), FLOW)
    check_example(result.stdout)
    assert "cudaComputeCapability is ignored" in result.stderr


@pytest.mark.parametrize(
    ("cidfile", "named", "granted"),
    [
        ("20270102060827-060283.cid", "0", [1]),
        ("run-20270102060827-060283.cid", "0,1", [1, 2]),
        ("20270102060827-060283.cid", "0,2", None),
        ("mine.cid", "0", None),
    ],
)
def test_behind_a_lasting_shim_only_cwltools_own_list_is_a_count(
    machine, docker, cidfile, named, granted
):
    machine.output("--pool=1,2", "shim", "shims")
    _, *words = docker.launch("--rm", f"--cidfile={cidfile}", "--gpus", f'"device={named}"')
    result = machine.command([machine.folder / "shims/docker", *words, "sh", "-c", REPORT])
    if granted:
        assert result.stdout == cards(*granted) and not result.stderr
    else:
        assert result.returncode == 125 and "outside the pool" in result.stderr


def test_under_exec_cwltools_steps_spread_over_the_jobs_cards(machine, docker):
    def launch(number):
        options = "-d", f"--cidfile=20270102060827-06028{number}.cid", "--gpus", '"device=0"'
        return shlex.join(map(str, [*docker.launch(*options), "sleep", "600"]))

    machine.output("--pool=1,2", "-n2", "exec", "sh", "-c", f"{launch(1)} && {launch(2)}")
    held = [list(each["cards"]) for each in machine.leases().values() if each["container"]]
    assert sorted(held) == sorted([[uuid(1)], [uuid(2)]])


def test_behind_a_wrapper_what_needs_no_hooks_runs(machine, on, wrapper, cwltool):
    options = on("singularity")
    wrapper()
    words = flow(machine, one=step(cuda(cudaDeviceCountMin=1)))
    assert said(machine.output("--pool=3", "pipeline", "cwltool", *options, *words)) == {
        "one": uuid(3)
    }
    assert said(machine.output("pipeline", "cwltool", *flow(machine, cpu=step()))) == {"cpu": ""}
    assert machine.output("pipeline", "cwltool", "--version").startswith(cwltool)


IMAGE = {"DockerRequirement": {"dockerPull": "NO/SUCH/IMAGE"}}


@pytest.mark.parametrize(
    ("site", "options", "requirements", "cause"),
    [
        ({}, [], cuda(), "step 'gpu' has no container"),
        ({}, ["--no-cont"], cuda() | IMAGE, "no shim"),
        ({"options": "--no-container"}, [], cuda() | IMAGE, "no shim"),
        ({"before": "PATH=/usr/bin:$PATH"}, [], cuda() | IMAGE, "no shim"),
        ({}, ["--singularity"], cuda(cudaDeviceCountMin=2) | IMAGE, "asks for 2"),
        ({"options": "--singularity"}, [], cuda(cudaDeviceCountMax=3) | IMAGE, "asks for 3"),
        ({}, ["--overrides=more.json"], {}, "in 'more.json'"),
        ({"before": "echo no licence >&2; exit 1"}, [], {}, "no licence"),
    ],
    ids=[
        *("host", "no container", "site's no container", "site's PATH"),
        *("count", "site's Singularity", "overrides", "unreadable"),
    ],
)
def test_behind_a_wrapper_a_step_that_the_shims_cannot_serve_stops_the_run_first(
    machine, docker, wrapper, site, options, requirements, cause
):
    wrapper(**site)
    overrides = {"cwltool:overrides": {"flow.cwl": {"requirements": cuda()}}}
    (machine.folder / "more.json").write_text(json.dumps(overrides))
    first = step(None, f"touch {machine.folder}/ran")
    words = flow(machine, first=first, gpu=step(requirements))
    message = machine.refusal("pipeline", "cwltool", *options, *words)
    assert cause in message and "3.1.20220224 to 3.3" in message
    assert not (machine.folder / "ran").exists()


def test_behind_a_wrapper_a_step_inherits_its_workflows_requirement(machine, docker, wrapper):
    wrapper()
    words = flow(machine, inner=step())
    path = machine.folder / "flow.cwl"
    path.write_text(json.dumps({**json.loads(path.read_text()), "hints": cuda()}))
    assert "step 'inner' has no container" in machine.refusal("pipeline", "cwltool", *words)


def test_behind_a_wrapper_a_hint_that_cwltool_ignores_is_refused(machine, wrapper):
    wrapper()
    words = flow(machine, gpu=hinted("http://arvados.org/cwl#CUDARequirement"))
    assert "step 'gpu' would get no GPU" in machine.refusal("pipeline", "cwltool", *words)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("del cwltool.job.JobBase._execute", "lacks JobBase._execute"),
        ("del cwltool.workflow.default_make_tool", "cannot import name 'default_make_tool'"),
    ],
    ids=["method", "import"],
)
def test_a_cwltool_with_other_internals_is_refused_before_it_runs(machine, docker, change, cause):
    """Python runs sitecustomize at its start, which here imitates a later release's change."""
    (machine.folder / "later").mkdir()
    (machine.folder / "later/sitecustomize.py").write_text(
        f"import sys\nif 'cwltool' in sys.argv[0]:\n    import cwltool.main\n    {change}"
    )
    words = flow(machine, gpu=step(cuda()))
    later = {"PYTHONPATH": machine.folder / "later"}
    assert cause in machine.refusal("pipeline", "cwltool", *words, env=later)


@pytest.mark.parametrize(
    ("age", "options"), [("newest", []), ("newest", ["--cachedir=cache"]), ("oldest", [])], ids=str
)
def test_a_packed_job_that_fails_runs_again_in_an_empty_folder(one_card, age, options):
    tasks = Crowding(one_card)
    small = {"ResourceRequirement": {"coresMin": 0.1}}
    train = step(
        cuda() | small, f"mkdir own && {tasks.program} 1 >&2 && printf $0", "$(inputs.three)"
    )
    train |= {"in": {"three": {"default": [1, 2, 3]}}, "scatter": "three"}
    words = flow(one_card, train=train)
    workflow = json.loads((one_card.folder / "flow.cwl").read_text())
    workflow["requirements"] = {"ScatterFeatureRequirement": {}}
    workflow["outputs"]["train_"]["type"] = "string[]"
    (one_card.folder / "flow.cwl").write_text(json.dumps(workflow))
    cwltool = [release("cwltool", age), "--parallel", *options]
    result = one_card.run("--memory=auto", "pipeline", *cwltool, *words)
    assert result.returncode == 0, result.stderr
    assert said(result.stdout) == {"train": ["1", "2", "3"]} and len(tasks.attempts()) == 2
    assert "packing may be the cause" in result.stderr
