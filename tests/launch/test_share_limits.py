"""A share's job gets the memory limits that frameworks read, unless its user has given some."""

import shlex
import shutil
import sys

import pytest
from rig.machine import GPUWRAP
from rig.runtimes import script

JAX, NEW_JAX = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
CUPY, GROWTH = "CUPY_GPU_MEMORY_LIMIT", "TF_FORCE_GPU_ALLOW_GROWTH"
JULIA = "JULIA_CUDA_HARD_MEMORY_LIMIT"
TORCH, OLD_TORCH = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
HALF = {JAX: "0.45", NEW_JAX: "", CUPY: "45%", GROWTH: "true"}
QUARTER = {**HALF, JAX: "0.225", CUPY: "22.5%"}
TORCH_HALF, TORCH_QUARTER = "per_process_memory_fraction:0.45", "per_process_memory_fraction:0.225"
SETTINGS = "expandable_segments:True,roundup_power2_divisions:[256:1,>:4]"


def limits(machine, *words, **options):
    seen = machine.variables(*words, **options)
    return {name: seen[name] for name in HALF if name in seen}


def launch(runtime, *options):
    """Like Docker's, Apptainer's containers then get only the variables that are passed in."""
    clean = ["--cleanenv"] if runtime.name in ("apptainer", "singularity") else ["--rm"]
    return runtime.launch(*clean, *options)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("-n0.5", HALF),
        ("--memory=10G", QUARTER),
        ("-n1m", {**HALF, JAX: "0.0009", CUPY: "0.09%"}),
        ("-n1", {}),
        ("-n0", {}),
    ],
)
def test_the_limits_leave_a_tenth_of_the_share_spare(machine, asked, expected):
    assert limits(machine, asked, "exec") == expected


@pytest.mark.parametrize("options", [[], ["--env", "A=1"]], ids=" ".join)
def test_a_container_gets_them_and_nothing_else(machine, runtime, options):
    share = machine.variables("-n0.25", *launch(runtime, *options))
    whole = machine.variables(*launch(runtime, *options))
    added = {name: share[name] for name in share.keys() - whole.keys()}
    expected = {**QUARTER, JULIA: "22.5%", TORCH: TORCH_QUARTER}
    assert added.pop("GPUWRAP_LIMITS").split(",") == [f"{k}={v}" for k, v in expected.items()]
    assert added == {**expected, "GPUWRAP_SHARE": "0.25"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({JAX: "0.3"}, {JAX: "0.3", CUPY: "45%", GROWTH: "true"}),
        ({NEW_JAX: "0.3"}, {NEW_JAX: "0.3", CUPY: "45%", GROWTH: "true"}),
        ({JAX: ""}, {JAX: "", CUPY: "45%", GROWTH: "true"}),
        ({CUPY: "1024", GROWTH: "false"}, {**HALF, CUPY: "1024", GROWTH: "false"}),
        ({f"APPTAINERENV_{NEW_JAX}": "0.3"}, {CUPY: "45%", GROWTH: "true"}),
    ],
    ids=str,
)
def test_a_users_own_limit_is_left_alone(machine, given, expected):
    assert limits(machine, "-n0.5", "exec", env=given) == expected


@pytest.mark.parametrize("route", ["option", "file", "environment"])
def test_a_users_own_limit_reaches_a_container_by_any_route(machine, runtime, route):
    given = {NEW_JAX: "0.3", CUPY: "1024"}
    pairs = [f"{name}={value}" for name, value in given.items()]
    (machine.folder / "job.env").write_text("\n".join(pairs))
    options = {"option": [f"--env={pair}" for pair in pairs], "file": ["--env-file=job.env"]}
    words = launch(runtime, *options.get(route, []))
    seen = limits(machine, "-n0.5", *words, env=given if route == "environment" else {})
    assert seen == {**given, GROWTH: "true"}


def test_a_name_with_no_value_sets_no_limit(machine, oci_runtime):
    (machine.folder / "job.env").write_text(f"{CUPY}\n")
    assert limits(machine, "-n0.5", *launch(oci_runtime, "-e", JAX, "--env-file=job.env")) == HALF


def test_an_images_limit_for_a_whole_card_gives_way(machine, oci_runtime):
    """JAX would raise an error if both of its names had a value."""
    oci_runtime(*oci_runtime.launch("--name=base")[1:], "true")
    oci_runtime("commit", f"--change=ENV {NEW_JAX}=0.95", "base", "localhost/greedy")
    words = [*launch(oci_runtime)[:-1], "localhost/greedy"]
    assert limits(machine, *words) == {NEW_JAX: "0.95"}
    assert limits(machine, "-n0.5", *words) == HALF


@pytest.mark.parametrize("line", [f"{NEW_JAX}=0.95", f'{NEW_JAX}="${{{NEW_JAX}:-"0.95"}}"'])
@pytest.mark.parametrize("options", [[], ["--cleanenv", "--env", "A=1"]], ids=" ".join)
def test_an_apptainer_images_limit_gives_way(machine, hpc_runtime, line, options):
    image = shutil.copytree(hpc_runtime.image, machine.folder / "image", symlinks=True)
    (image / ".singularity.d/env").mkdir(parents=True)
    script(image / ".singularity.d/env/10-docker2singularity.sh", f"export {line}")
    script(image / ".singularity.d/env/99-base.sh", "")  # As in every built image.
    words = [*hpc_runtime.launch(*options)[:-1], image]
    assert limits(machine, *words) == {NEW_JAX: "0.95"}
    assert {NEW_JAX: ""} | limits(machine, "-n0.5", *words) == HALF


def test_a_nested_share_gets_limits_of_its_own(machine, runtime):
    outer = "-n0.5", "exec", GPUWRAP
    assert limits(machine, *outer, "-n0.25", "exec") == QUARTER
    assert limits(machine, *outer, "-n0.25", *runtime.launch()) == QUARTER


def test_a_whole_card_inherits_only_the_users_limits(machine, runtime):
    """As when a batch job is submitted with the environment of a job that has since ended."""
    inherited = machine.variables("-n0.5", "exec", env={GROWTH: "true"})
    for words in ["exec"], runtime.launch():
        assert limits(machine, *words, env=inherited) == {GROWTH: "true"}
        assert "GPUWRAP_LIMITS" not in machine.variables(*words, env=inherited)


def test_a_limit_that_the_outer_job_has_changed_is_the_users(machine):
    words = "-n0.5", "exec", "env", f"{JAX}=0.1", GPUWRAP, "-n0.25", "exec"
    assert limits(machine, *words) == {JAX: "0.1", CUPY: "22.5%", GROWTH: "true"}


def test_the_api_gives_the_limits_too(machine):
    program = f"""if True:
        import gpuwrap
        with gpuwrap.lease(0.5) as grant:
            for variables in grant.environment, grant.container_environment:
                print(variables["{JAX}"], variables.get("{CUPY}"))
    """
    result = machine.command([sys.executable, "-c", program], env={CUPY: "1024"})
    assert result.stdout == "0.45 None\n0.45 45%\n", result.stderr


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {TORCH: TORCH_HALF, JULIA: "45%"}),
        ({TORCH: "", JULIA: "2GiB"}, {TORCH: TORCH_HALF, JULIA: "2GiB"}),
        ({TORCH: f"{SETTINGS}, "}, {TORCH: f"{SETTINGS},{TORCH_HALF}"}),
        ({TORCH: "per_process_memory_fraction:0.1"}, {TORCH: "per_process_memory_fraction:0.1"}),
        ({TORCH: "$(false)"}, {TORCH: "$(false)"}),
        # Releases before 2.10 raise an error if the older name has the limit.
        ({OLD_TORCH: SETTINGS}, {OLD_TORCH: SETTINGS, TORCH: TORCH_HALF}),
    ],
    ids=str,
)
def test_pytorch_and_julia(machine, given, expected):
    seen = machine.variables("-n0.5", "exec", env=given)
    assert {name: seen.get(name) for name in expected} == expected
    assert seen.get(OLD_TORCH) == given.get(OLD_TORCH)


def test_pytorchs_other_settings_reach_a_container_by_any_route(machine, runtime):
    is_hpc = runtime.name in ("apptainer", "singularity")  # A shell reads their env files.
    value = shlex.quote(SETTINGS) if is_hpc else SETTINGS
    (machine.folder / "job.env").write_text(f"{TORCH}={value}\n")
    weaker = {TORCH: "max_split_size_mb:64", OLD_TORCH: "backend:native", JULIA: "1G"}
    routes = [
        ([], {**weaker, TORCH: SETTINGS}),
        ([f"--env={TORCH}={SETTINGS}"], weaker),
        (["--env-file=job.env"], weaker),
    ]
    if is_hpc:
        routes.append(([], {**weaker, f"{runtime.name.upper()}ENV_{TORCH}": SETTINGS}))
    for options, env in routes:
        seen = machine.variables("-n0.5", *launch(runtime, *options), env=env)
        found = seen[TORCH], seen[OLD_TORCH], seen[JULIA]
        assert found == (f"{SETTINGS},{TORCH_HALF}", "backend:native", "1G"), options


def test_an_images_settings_for_pytorch_stay_but_not_its_limit(machine, oci_runtime):
    oci_runtime(*oci_runtime.launch("--name=torch")[1:], "true")
    change = f"--change=ENV {TORCH}=per_process_memory_fraction:0.9,expandable_segments:True"
    oci_runtime("commit", change, "torch", "localhost/torch")
    seen = machine.variables("-n0.5", *launch(oci_runtime)[:-1], "localhost/torch")
    assert seen[TORCH] == f"expandable_segments:True,{TORCH_HALF}"


def test_a_nested_call_replaces_only_the_outer_limit_for_pytorch(machine, runtime):
    inherited = machine.variables("-n0.5", "exec", env={TORCH: SETTINGS})
    for words in ["exec"], launch(runtime):
        assert machine.variables(*words, env=inherited)[TORCH] == SETTINGS
        seen = machine.variables("-n0.25", *words, env=inherited)
        assert seen[TORCH] == f"{SETTINGS},{TORCH_QUARTER}"
