"""The words that a runtime is given."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig.rewriting import CARDS, command, job, rewritten

from gpuwrap.errors import Refusal
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.runtimes.docker.launch import RUN

TOLD = (
    "-e GPUWRAP_GRANTED=GPU-b,GPU-d -e GPUWRAP_COUNT=2 -e GPUWRAP_LEASE=L --label gpuwrap.lease=L"
    " --label gpuwrap.gpus=GPU-b,GPU-d"
)
LISTED = f"-e CUDA_VISIBLE_DEVICES=0,1 -e NVIDIA_VISIBLE_DEVICES=GPU-b,GPU-d {TOLD}"
DOCKER = f"""--gpus '"device=GPU-b,GPU-d"' {LISTED}"""
CDI = (
    "--device nvidia.com/gpu=GPU-b --device nvidia.com/gpu=GPU-d"
    f" -e CUDA_VISIBLE_DEVICES=0,1 -e NVIDIA_VISIBLE_DEVICES=void {TOLD}"
)

# In each line, «old» is a GPU option that must go and @ is where ours must stand.
LINES = {
    "a value that looks like a flag": ("docker run --name --gpus -e --rm @ img", DOCKER),
    "a value that looks like the end": ("docker run -w -- «--gpus all» @ img", DOCKER),
    "the end of options": ("docker run «--gpus=1» @ -- img --gpus all", DOCKER),
    "global options": ("docker -D -l run --config=run -Hunix:///s run @ img", DOCKER),
    "the long form": ("/opt/bin/docker container run -d=false --rm=true @ img", DOCKER),
    "-h is a host name": ("docker run -h img «--gpus all» @ img", DOCKER),
    "clusters": ("docker run -ite A=1 -dp80:80 -e=B=2 -itv/a:/b @ img", DOCKER),
    "a newer flag with its value": ("docker run --brand-new=img -Z=1 @ img", DOCKER),
    "variables": ("docker run «-e CUDA_VISIBLE_DEVICES» «--env=GPUWRAP_LEASE=x» @ img", DOCKER),
    "other devices": ("docker run --device /dev/fuse --device=a.com/nic=0 @ img", DOCKER),
    "CDI on Docker": ("docker run «--device nvidia.com/gpu=all» «--gpus all» @ img", CDI),
    "NVIDIA's runtime": ("docker run --runtime nvidia «--gpus all» @ img", LISTED),
    "Podman's globals": ("podman --root run container --syslog run --log-level x @ img", CDI),
    "Podman's switches": ("podman run --env-host --replace --rootfs @ /img", CDI),
    "Apptainer's -c and -s": ("apptainer -c x -s shell -c -s sh -eB/a «--nv» @ img --nv", "--nv"),
    "--gpus on Apptainer": ("apptainer run «--gpus 2» @ img", "--nv"),
    "CDI on Apptainer": ("apptainer test «--device nvidia.com/gpu=0» --nvccli @ img", "--nv"),
    "Nextflow on Docker": (
        "docker run -i --cpu-shares 2048 --memory 6144m -e NXF_TASK_WORKDIR -e NXF_DEBUG=0"
        " -v /data:/data -w /data/work/ab -u 1001:1001 «--gpus all» --name nxf-abc @ lab/align:1"
        """ /bin/bash -c 'eval export A="1"\nexport PATH="$PATH:/bin"; bash .command.run'""",
        DOCKER,
    ),
    "Nextflow on Podman": (
        "podman run -i -e NXF_TASK_WORKDIR -v /data:/data «--device nvidia.com/gpu=all»"
        " --security-opt=label=disable --cpu-shares 2048 --name nxf-abc @ img bash -ue .command.sh",
        CDI,
    ),
    "Nextflow on Singularity": (
        "singularity exec --no-home --pid -B /data «--nv» @ a.img /bin/bash -c 'cd \"/w\"; sh x'",
        "--nv",
    ),
    "Nextflow on Apptainer": (
        "apptainer -q exec --no-home --pid -B /data «--nv» --writable-tmpfs @ a.img bash",
        "--nv",
    ),
    "cwltool on Docker": (
        """docker run -i '--mount=type=bind,"source=/in/a,b","target=/s/a,b",readonly'"""
        " --workdir=/Ab --read-only=true --net=none --log-driver=none --user=1:1 --rm «--gpus=2»"
        " --cidfile=/tmp/1.cid --env=TMPDIR=/tmp @ lab/md gmx mdrun -nb gpu",
        DOCKER,
    ),
    "cwltool on Podman": ("podman run -i --userns=keep-id --rm «--gpus=2» @ lab/md gmx", CDI),
    "cwltool on Singularity": (
        "singularity --quiet run --contain --ipc --cleanenv --no-eval --userns --home /t:/Ab"
        " --mount=type=bind,source=/t,target=/tmp --pwd /Ab --net --network none «--nv» @ a.sif py",
        "--nv",
    ),
    "Snakemake": (
        "apptainer exec --home /run «--nv» -B /db --bind /c @ a.simg bash -c 'set -e;  f >l 2>&1'",
        "--nv",
    ),
    "Toil and miniwdl": (
        "singularity exec «--nv» --pwd /w --containall --no-mount hostfs --fakeroot"
        " --bind /j/c:/c:ro @ a.sif /bin/sh -c 'bash ../command >> ../stdout.txt'",
        "--nv",
    ),
    "miniwdl on Podman": ("podman run --rm --workdir /w --cpus 8 -v /a:/b:ro @ img sh", CDI),
    "Parabricks": ("docker run --rm «--gpus all» --workdir /w @ pb pbrun --num-gpus 2", DOCKER),
    "Ollama": ("docker run -d «--gpus=all» -v s:/root/.ollama -p 1:2 --name llm @ ollama", DOCKER),
    "NGC": (
        """docker run «--gpus '"device=1,3"'» --ipc=host --ulimit memlock=-1 -it --rm @ pt run""",
        DOCKER,
    ),
}


@pytest.mark.parametrize("name", LINES)
def test_only_the_gpu_options_change(name):
    line, ours = LINES[name]
    before = line.replace("«", "").replace("»", "").replace(" @", "")
    pieces = line.replace("»", "«").split("«")
    assert rewritten(before).words == shlex.split("".join(pieces[::2]).replace("@", ours))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("-ite CUDA_VISIBLE_DEVICES=3", f"-it {DOCKER}"),
        ("-deNVIDIA_VISIBLE_DEVICES=all", f"-d {DOCKER}"),
        (
            """--gpus 'driver=nvidia,"capabilities=compute,utility",all'""",
            """--gpus '"device=GPU-b,GPU-d",driver=nvidia,"capabilities=compute,utility"' """
            + LISTED,
        ),
        (
            "--device /dev/nvidia0 --device=/dev/nvidia7:/dev/nvidia7:rwm --device /dev/nvidiactl",
            """--device /dev/nvidiactl --gpus '"device=GPU-b,GPU-d"'"""
            f" --device /dev/nvidia5 --device /dev/nvidia0 {LISTED}",
        ),
    ],
)
def test_what_shares_a_word_with_a_gpu_option_is_kept(before, after):
    assert rewritten(f"docker run {before} img").words == shlex.split(f"docker run {after} img")


def test_nvidias_runtime_gets_capabilities_as_a_variable():
    words = rewritten("docker run --runtime=nvidia --gpus all,capabilities=video img").words
    assert "NVIDIA_DRIVER_CAPABILITIES=video" in words and "--gpus" not in words


def test_with_no_card_the_gpu_options_go():
    words = rewritten("docker run --runtime=nvidia --gpus all --rm img", cards=0).words
    assert " ".join(words) == (
        "docker run --rm -e CUDA_VISIBLE_DEVICES= -e NVIDIA_VISIBLE_DEVICES=void"
        " -e GPUWRAP_GRANTED= -e GPUWRAP_COUNT=0 img"
    )
    words, variables, _ = rewritten("apptainer exec --nv --nvccli img x", 0, SINGULARITY_NV="1")
    assert (words, variables["SINGULARITY_NV"]) == (["apptainer", "exec", "img", "x"], "")


def test_exec_corrects_a_prefixed_variable_that_it_inherits():
    variables = rewritten("exec job", SINGULARITYENV_CUDA_VISIBLE_DEVICES="0").variables
    assert variables["SINGULARITYENV_CUDA_VISIBLE_DEVICES"] == "1,3"
    assert "APPTAINERENV_CUDA_VISIBLE_DEVICES" not in variables


@pytest.mark.parametrize(
    ("option", "exposes"),
    [
        ("--privileged", True),
        ("--privileged --privileged=false", False),
        ("-v /dev:/dev", True),
        ("-v /dev/nvidia2:/dev/nvidia2", True),
        ("-v /dev/shm:/dev/shm", False),
        ("-v /devel:/dev", False),
        ("--mount type=bind,src=/dev/,dst=/dev", True),
        ("--mount type=bind,source=/dev/shm,target=/s", False),
        ("--device /dev", True),
        ("--device-cgroup-rule 'c 195:* rwm'", True),
        ("--device-cgroup-rule 'c 81:* rwm'", False),
        ("-v /dev/null:/var/run/nvidia-container-devices/all", True),
        ("--annotation cdi.k8s.io/x=nvidia.com/gpu=all", True),
    ],
)
def test_where_hiding_is_defeated_a_variable_masks(option, exposes):
    line = f"docker run {option} img"
    assert any(job(line).warnings(GrantedCards(()))) == exposes
    mask = "1,3" if option == "--privileged" else "GPU-b,GPU-d"
    assert f"CUDA_VISIBLE_DEVICES={mask if exposes else '0,1'}" in rewritten(line).words


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("docker run", None),
        ("docker run --gpus all", None),
        ("docker run --gpus ' ALL '", None),
        ("docker run --gpus count=all", None),
        ("docker run --gpus=-1", None),
        ("docker run --gpus device=all", None),
        ("docker run --gpus 2", 2),
        ("podman run --gpus 2", 2),
        ("apptainer run --gpus 2", 2),
        ("docker run --gpus count=3,capabilities=utility", 3),
        ("docker run --gpus capabilities=utility", 1),
        ("docker run --gpus 1 --gpus 2", 2),
        ("docker run --gpus device=GPU-a", ("GPU-a",)),
        ("""docker run --gpus '"device=0,2"'""", ("0", "2")),
        ("docker run --gpus device=1,0", ("1", "0")),
        ("""docker run --gpus 'device="0, 1"'""", ("0", "1")),
        ("docker run --gpus device=0 --gpus device=2", ("0", "2")),
        ("docker run --gpus driver=cdi,device=nvidia.com/gpu=1", ("1",)),
        ("podman run --gpus 0,2", ("0", "2")),
        ("podman run --gpus GPU-a", ("GPU-a",)),
        ("podman run --device nvidia.com/gpu=1 --device=nvidia.com/gpu=2", ("1", "2")),
        ("apptainer run --device nvidia.com/gpu=1,nvidia.com/gpu=2", ("1", "2")),
        ("docker run --gpus all -e NVIDIA_VISIBLE_DEVICES=2,3", ("2", "3")),
        ("docker run --gpus 1 -e NVIDIA_VISIBLE_DEVICES=2,3", 1),
        ("docker run -e NVIDIA_VISIBLE_DEVICES", None),
        ("docker run -e NVIDIA_VISIBLE_DEVICES=void", None),
        ("apptainer run --env NVIDIA_VISIBLE_DEVICES=2,3", ("2", "3")),
    ],
)
def test_what_the_commands_own_flags_ask_for(line, expected):
    request = job(f"{line} img --gpus 7", NVIDIA_VISIBLE_DEVICES="0,1").spec.request
    assert (request and (request.named or request.size)) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("docker run --gpus 0 img", "not the first GPU"),
        ("podman run --gpus=0 img", "not the first GPU"),
        ("docker run --gpus 0,1 img", "malformed"),
        ("docker run --gpus '' img", "malformed"),
        ("docker run --gpus two img", "malformed"),
        ("docker run --gpus device= img", "malformed"),
        ("docker run --gpus count=1,device=0 img", "malformed"),
        ("docker run --gpus colour=red img", "malformed"),
        ("docker run --gpus 2 --device nvidia.com/gpu=0 img", "gives a count, but"),
        ("docker run --brand-new img", "cannot tell whether '--brand-new'"),
        ("docker run -itZ img", "cannot tell whether '-Z'"),
        ("docker --brand-new run img", "cannot tell whether '--brand-new'"),
        ("singularity --nv exec img x", "cannot tell whether '--nv'"),
        ("docker -- x run img", "cannot tell the subcommand"),
        ("docker run --rm", "needs an image"),
        ("docker run --name", "needs a value"),
        ("apptainer run --device a.com/b=c,nvidia.com/gpu=0 img", "mixes GPUs"),
    ],
)
def test_what_cannot_be_understood_is_refused(line, message):
    with pytest.raises(Refusal, match=message):
        rewritten(line)


@pytest.mark.parametrize(
    ("line", "action"),
    [
        ("docker", "pass"),
        ("docker --version", "pass"),
        ("docker --context run ps", "pass"),
        ("docker exec run sh", "enter"),
        ("docker buildx create", "pass"),
        ("docker container ls", "pass"),
        ("docker create --help", "pass"),
        ("docker compose -f up ps", "pass"),
        ("apptainer instance list", "pass"),
        ("apptainer pull run", "pass"),
        ("podman container create img", "launch"),
        ("docker compose -f ps --dry-run up", "compose"),
        ("podman compose run job", "unsupported"),
        ("singularity instance start img name", "launch"),
        ("apptainer instance run img name", "launch"),
        ("podman kube play pod.yaml", "unsupported"),
        ("podman play kube pod.yaml", "unsupported"),
        ("podman container runlabel run img", "unsupported"),
        ("podman pod ps", "pass"),
        ("docker restart job", "start"),
        ("docker compose -p up down", "compose-stop"),
        ("docker-compose kill", "compose-stop"),
        ("podman compose down", "pass"),
    ],
)
def test_the_subcommand_is_found_by_grammar(line, action):
    assert command(line).action.value == action


WORDS = st.text(max_size=8) | st.sampled_from(["--", "-", "--gpus", "-e", "run", "--rm", "-it"])
SENSITIVE = {"annotation", "device", "device-cgroup-rule", "env", "gpus", "help", "privileged"}
SENSITIVE.add("restart")  # It brings a label.


@st.composite
def harmless_option(draw):
    grammar = RUN
    name = draw(st.sampled_from(sorted(set(grammar.takes_value) - SENSITIVE)))
    letters = [letter for letter, long in grammar.short.items() if long == name]
    flag = draw(st.sampled_from([f"--{name}", *(f"-it{letter}" for letter in letters)]))
    if not grammar.takes_value[name]:
        return [draw(st.sampled_from([flag, f"{flag}=false"]))]
    value = draw(WORDS)
    return draw(st.sampled_from([[flag, value], [f"{flag}={value}"]]))


@given(st.lists(harmless_option()), st.lists(harmless_option()), st.lists(WORDS))
def test_every_other_word_survives(before, after, program):
    first, second = ([word for option in side for word in option] for side in (before, after))
    words = rewritten(["docker", "run", *first, "--gpus", "all", *second, "img", *program]).words
    assert words == ["docker", "run", *first, *second, *shlex.split(DOCKER), "img", *program]


@given(
    st.sampled_from(["docker run", "podman run", "apptainer exec"]),
    st.sampled_from(["--gpus", "--device", "--env", "--env-file"]),
    st.text("al01=,\"' \n\0é") | st.text().map("device={}".format),
)
def test_any_value_is_rewritten_or_refused(launch, flag, value):
    try:
        words = rewritten([*launch.split(), flag, value, "img", "job"]).words
    except Refusal as refusal:
        assert flag in refusal.lines[0]
    else:
        assert words[-2:] == ["img", "job"]


@pytest.mark.parametrize(
    ("line", "environment", "asks"),
    [
        ("docker run --gpus all img", {}, True),
        ("podman run --device nvidia.com/gpu=0 img", {}, True),
        ("docker run --runtime=nvidia img", {}, True),
        ("docker run --runtime=amd img", {}, True),
        ("docker run -e AMD_VISIBLE_DEVICES=all img", {}, True),
        ("docker run -e NVIDIA_VISIBLE_DEVICES img", {"NVIDIA_VISIBLE_DEVICES": "1"}, True),
        ("docker run --device /dev/kfd img", {}, True),
        ("docker run --device /dev/nvidia0 img", {}, True),
        ("apptainer exec --nv --rocm img true", {}, True),
        ("singularity exec img true", {"SINGULARITY_NV": "1"}, True),
        ("docker run -e NVIDIA_VISIBLE_DEVICES=void img", {}, False),
        ("docker run -e NVIDIA_VISIBLE_DEVICES img", {}, False),
        ("docker run --device /dev/dri img --gpus all", {}, False),
        ("docker -H ssh://node run img", {}, False),
        ("podman --remote run img", {}, False),
        ("apptainer exec --nv=false img true", {"APPTAINER_NV": "1"}, False),
    ],
)
def test_a_job_knows_whether_its_command_asks_for_a_gpu(line, environment, asks):
    assert job(line, **environment).spec.has_gpu_flag is asks


@pytest.mark.parametrize(
    "line",
    [
        "docker run -n 2 img",
        "docker run --pool=0,1 img",
        "podman run --rm --no-wait img",
        "apptainer exec --pool 0 img true",
        "apptainer exec -n 2 img true",
    ],
)
def test_a_misplaced_option_of_gpuwraps_is_called_that(line):
    with pytest.raises(Refusal) as caught:
        job(line)
    assert "is gpuwrap's option" in caught.value.lines[0]


def test_docker_attaches_by_cdi_where_that_is_preferred():
    launch = job("docker run --gpus all img")
    words = launch.rewrite(GrantedCards(CARDS[:1]), cdi=True).words
    assert words[2:4] == ["--device", "nvidia.com/gpu=GPU-b"] and "--gpus" not in words
