"""Models, capabilities, ranges, shares and --optional, through the command line."""

import pytest
from rig import driver
from rig.driver import GIB, card, k80, p100, uuid
from rig.machine import GPUWRAP, SHOW

EXCLUSIVE, PROHIBITED = 3, 2
TOLD = ["sh", "-c", 'echo "$GPUWRAP_COUNT ${GPUWRAP_SHARE-whole}"']


def granted(machine, *options):
    indices = {uuid(index): index for index in range(8)}
    return [indices[each] for each in machine.output(*options, "exec", *SHOW).split(",")]


@pytest.fixture
def mixed(machine):
    machine.cards([k80(0), p100(1), k80(2), p100(3), p100(4)], cuda=11040)
    return machine


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--model P100", [1]),
        ("--model v100,k80 -n all", [0, 2]),
        ("-n lscratch:50,gpu:p100:2", [1, 3]),
        ("-n 2", [0, 2]),
        ("-n 3", [1, 3, 4]),
        ("-n 4", [0, 1, 2, 3]),
        ("--compute-capability 5.0", [1]),
        ("--compute-capability 3.7,8.0 -n 1-4", [0, 2]),
        ("--cuda-version 11.4", [0]),
        ("--memory 13G", [1]),
    ],
)
def test_on_a_node_of_two_models(mixed, options, expected):
    assert granted(mixed, *options.split()) == expected


def test_a_job_waits_for_its_model_and_holds_up_no_other(mixed):
    holder = mixed.hold("-n", "k80:2")
    waiter = mixed.queue("--model=k80")
    assert granted(mixed, "--no-wait") == [1]
    holder.finish()
    assert waiter.line() == uuid(0)


def test_versions_compare_as_integers(machine):
    machine.cards([card(0, capability="8.6"), card(1, capability="10.0")], cuda=12020)
    assert granted(machine, "--compute-capability=9.0") == [1]
    assert "supports CUDA 12.2" in machine.refusal("--cuda-version=12.10", "exec", "true")
    machine.cards(1, cuda=12100)
    assert granted(machine, "--cuda-version=12.2") == [0]


def test_a_range_takes_what_is_free_and_waits_only_for_its_least(machine):
    holder = machine.hold("-n1-3")
    assert granted(machine, "-n1-9") == [3]
    waiter = machine.queue("-n2-9")
    holder.finish()
    assert waiter.line() == ",".join(map(uuid, range(4)))


def test_an_impossible_request_is_explained_card_by_card(machine):
    cards = [k80(0), p100(1), card(2, memory=16 * GIB), card(3, mode=PROHIBITED)]
    machine.cards([*cards, card(4, name="NVIDIA H100")])
    options = "--model=k80,p100,a100", "--compute-capability=6.0,8.0", "--memory=20G"
    result = machine.run("-q", *options, "exec", "true", env={"CUDA_VISIBLE_DEVICES": "0,2,3,4"})
    assert result.returncode == 125
    assert result.stderr.splitlines() == [
        "gpuwrap: no GPU in the pool can ever meet"
        " --model k80,p100,a100 --compute-capability 6.0,8.0 --memory 20 GiB",
        "  0  Tesla K80              compute capability 3.7",
        "  2  NVIDIA A100-SXM4-40GB  16 GiB of memory",
        "  3  NVIDIA A100-SXM4-40GB  its compute mode is prohibited",
        "  4  NVIDIA H100            another model",
        "The pool is CUDA_VISIBLE_DEVICES='0,2,3,4'. Widen it, or name other GPUs with --pool.",
        "To run without a GPU where there is none for it, add --optional.",
    ]


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ("-n k80:3", "-n k80:3 asks for 3 GPUs of which the pool has 2"),
        ("-n 6-8", "-n 6-8 asks for 6 GPUs of a pool of 5"),
        ("--compute-capability 5.0,", "can ever meet --compute-capability 5.0,\n"),
    ],
)
def test_it_fails_at_once_even_on_a_busy_node(mixed, options, fault):
    mixed.hold("-n", "all")
    assert fault in mixed.refusal(*options.split(), "exec", "true")


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ("-n 250m", "1 0.25"),
        ("-n 1.5", "2 whole"),
        ("--memory 10G -n 2", "2 0.25"),
        ("--memory 10G -n 0.5", "1 0.5"),
        ("--memory 30G -n 0.5", "1 0.75"),
        ("--memory 40G", "1 whole"),
    ],
)
def test_what_a_share_is_told(machine, options, told):
    assert machine.output(*options.split(), "exec", *TOLD) == told


def test_ten_tenths_fill_a_card_exactly(one_card):
    holders = [one_card.hold("--no-wait", "-n0.1") for _ in range(10)]
    assert not one_card.is_free("-n1m")
    holders[0].finish()
    assert one_card.is_free("-n0.1") and not one_card.is_free("-n101m")


def test_thirds_by_memory_fill_a_card_exactly(machine):
    machine.cards([k80(0)])
    for _ in range(3):
        machine.hold("--no-wait", "--memory=4G")
    assert not machine.is_free("--memory=1M")


def test_a_share_goes_to_the_tightest_card_that_fits(machine):
    machine.hold("--pool=1", "-n0.5")
    machine.hold("--pool=2", "-n0.7")
    assert [granted(machine, "-n", share) for share in ("0.3", "0.4", "0.6")] == [[2], [1], [0]]
    assert granted(machine, "-n1-4") == [0, 3]


def test_shares_do_not_starve_a_whole_card(one_card):
    holder = one_card.hold("-n0.1", "--time=1h")
    whole = one_card.queue()
    late = one_card.queue("-n0.1")
    holder.finish()
    assert whole.line() == uuid(0) and one_card.still_waits(late)


def test_a_card_in_exclusive_mode_is_given_whole_and_last(machine):
    machine.cards([card(0, mode=EXCLUSIVE), card(1)])
    assert machine.hold("-n0.6").granted == uuid(1)
    assert machine.output("-n0.6", "exec", *TOLD) == "1 whole"
    machine.hold("-n0.6")
    assert not machine.is_free("--pool=0", "-n1m")


def test_a_share_is_divided_among_nested_calls(one_card):
    nested = "-n0.5", "exec", GPUWRAP
    assert one_card.output(*nested, "exec", *TOLD) == "1 0.5"
    assert one_card.output(*nested, "--memory=10G", "exec", *TOLD) == "1 0.25"
    assert "the enclosing lease has 0.5 of it" in one_card.refusal(*nested, "-n1", "exec", "true")

    lease = one_card.start("-n0.5", "exec", "sh", "-c", "echo $GPUWRAP_LEASE; read line").line()
    inside = {"env": {"GPUWRAP_LEASE": lease}}
    one_card.hold("-n0.3", **inside)
    assert one_card.is_free("-n0.2", **inside) and not one_card.is_free("-n0.3", **inside)
    assert one_card.is_free("-n0.5")


def test_optional_runs_without_the_gpu_flags_where_it_never_could(machine, runtime):
    show = 'echo "$GPUWRAP_COUNT [$CUDA_VISIBLE_DEVICES] $NVIDIA_VISIBLE_DEVICES"'
    launch = "--optional", "--model=h100", *runtime.gpu_launch(machine.folder), "sh", "-c", show
    result = machine.run(*launch)
    assert (result.returncode, result.stdout) == (0, "0 [] void\n")
    assert result.stderr.startswith("gpuwrap: running without a GPU, because no GPU in the pool")
    assert {"--gpus", "--nv", "--device"}.isdisjoint(machine.output("--dry-run", *launch).split())
    assert machine.is_clean()


def test_optional_needs_no_driver(driverless):
    assert driverless.output("--optional", "exec", *TOLD) == "0 whole"


def test_optional_excuses_neither_a_wait_nor_a_fault(one_card):
    one_card.hold("--optional")
    assert not one_card.is_free("--optional")
    assert "out of range" in one_card.refusal("--optional", "--pool=9", "exec", "true")
    one_card.cards([card(0, error=15), card(1)])
    assert "GPU is lost" in one_card.refusal("--optional", "exec", "true")
    one_card.cards(4, error=18)
    assert "version mismatch" in one_card.refusal("--optional", "exec", "true")


@pytest.mark.parametrize("option", ["--memory=1G", "--compute-capability=9.0", "--cuda-version=13"])
def test_a_fact_that_is_not_reported_passes_with_a_note(machine, option):
    machine.cards([card(0, memory=None, capability=None)], cuda=None)
    result = machine.run(option, "exec", *TOLD)
    assert (result.returncode, result.stdout) == (0, "1 whole\n")
    fact = option[2:].partition("=")[0].replace("-", " ")
    outcome = ", so this job gets all of it" if fact == "memory" else ""
    assert result.stderr.lower() == f"gpuwrap: gpu 0 does not report its {fact}{outcome}\n"


def test_the_oldest_driver_still_serves_shares(machine, new_folder):
    machine.cards(1, library=driver.build(new_folder(), "-DOLD_DRIVER"))
    assert machine.hold("-n0.5").granted == machine.output("-n0.5", "exec", *SHOW)


def test_the_advice_for_a_count_of_none_works(machine, docker):
    advice = machine.refusal("-n0", *docker.launch("--gpus", "0"), "true")
    assert "leave this flag out and give gpuwrap -n 0" in advice
    assert machine.output("-n0", *docker.launch(), *TOLD) == "0 whole"
