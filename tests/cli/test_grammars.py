"""Properties of the grammars. `pytest --hypothesis-profile=long` makes a fuzzing run of them."""

import json
import re
import subprocess
from collections import Counter
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rig.rewriting import CARDS, command, job, rewritten
from rig.spellings import spelled

from gpuwrap import flags
from gpuwrap.cli.commands import SUBCOMMANDS, Call
from gpuwrap.errors import Refusal
from gpuwrap.gpus import pool, visibility
from gpuwrap.gpus.device import NO_DRIVER, NVIDIA, Device
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.gpus.vendors.amd.kfd import AMD
from gpuwrap.runtimes import Action, gpu_flags, shell
from gpuwrap.runtimes.apptainer.grammars import RUN as APPTAINER_RUN
from gpuwrap.runtimes.docker.launch import RUN as DOCKER_RUN
from gpuwrap.runtimes.podman.grammars import RUN as PODMAN_RUN
from gpuwrap.settings import config, options, request, units
from gpuwrap.settings.request import WHOLE
from gpuwrap.settings.sources import Sources, from_container
from gpuwrap.settings.values import PoolChoice

# Any bytes but NUL can be in an argument or a variable.
ANYTHING = st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=6) | st.just("\udcff")
SPACE = st.sampled_from(["", " ", "\t", "\r\n"])


def one_of(words):
    return st.sampled_from(words.split())


def made_of(words, most=6):
    """Text from a grammar's own pieces, which gets much further into it than noise does."""
    pieces = st.sampled_from([*words.split(), *" \n\t²٣İ", "9" * 4400])
    return st.lists(st.one_of(pieces, pieces, pieces, ANYTHING), max_size=most).map("".join)


def typed(text):
    """As people type it: in any case, and with space around it."""
    return st.tuples(SPACE, st.sampled_from([text, text.upper(), text.title()]), SPACE).map("".join)


def mostly(valid, noise):
    """Valid input four times in five. Noise alone is nearly always refused, which proves little."""
    return st.sampled_from([valid, valid, valid, valid, noise]).flatmap(lambda chosen: chosen)


def outcomes(check, *strategies):
    """Run a property that returns a word for how its example went. Return each word's percentage.

    A property that allows a refusal must also assert how many of its examples were accepted.
    """
    seen = []

    @settings(max_examples=2 * settings().max_examples)
    @given(st.tuples(*strategies))
    def run(example):
        seen.append(check(*example))

    run()
    return Counter({word: 100 * count / len(seen) for word, count in Counter(seen).items()})


# The command line

LAUNCHES = {
    "docker run": DOCKER_RUN,
    "podman run": PODMAN_RUN,
    "apptainer exec": APPTAINER_RUN,
}
WORD = ANYTHING | one_of("-- - = --gpus -e -it run img --help")
GPU_TEXT = made_of(
    'all 0 1 -1 0-2 , = " device= count= driver= amd capabilities= options= gpu GPU-a void'
    " nvidia.com/gpu= amd.com/gpu= /dev/ nvidia0 kfd dri/renderD128 : nvidia A="
    " NVIDIA_VISIBLE_DEVICES= CUDA_VISIBLE_DEVICES= AMD_VISIBLE_DEVICES= GPUWRAP_GPUS="
)
GPU_OPTION = st.one_of(
    st.tuples(st.just("gpus"), one_of('all 1 2 device=0 device=GPU-a "device=0,2"')),
    st.tuples(st.just("device"), one_of("nvidia.com/gpu=all nvidia.com/gpu=1 /dev/nvidia0")),
    st.tuples(
        st.just("env"),
        one_of("NVIDIA_VISIBLE_DEVICES=all NVIDIA_VISIBLE_DEVICES=0,2 CUDA_VISIBLE_DEVICES=1"),
    ),
)
GPU_OPTIONS = st.lists(
    mostly(GPU_OPTION, st.tuples(one_of("gpus device env"), GPU_TEXT)), min_size=1, max_size=3
)


@st.composite
def any_options(draw, grammar):
    names = st.sampled_from(sorted(grammar.takes_value)) | st.sampled_from(
        [*grammar.short.values()]
    )
    return [(n, draw(WORD) if grammar.takes_value[n] else None) for n in draw(st.lists(names))]


def meaning(found):
    return [(each.name, each.value) for each in found]


@pytest.mark.parametrize("grammar", [*LAUNCHES.values(), options.GRAMMAR], ids=[*LAUNCHES, "own"])
@given(data=st.data())
def test_every_spelling_reads_alike_and_any_option_can_be_removed(grammar, data):
    meant = data.draw(any_options(grammar))
    words, payload = data.draw(spelled(grammar, meant)), ["img", *data.draw(st.lists(WORD))]
    found, rest = grammar.scan([*words, *payload], "it")
    assert meaning(found) == [(name, "true" if value is None else value) for name, value in meant]
    assert (flags.spell(found, without=[]), rest) == (words, payload)

    dropped = [each for each in found if each.words and data.draw(st.booleans())]
    left, _ = grammar.scan(flags.spell(found, without=dropped), "it")
    assert meaning(left) == meaning(each for each in found if each not in dropped)


@st.composite
def launch_lines(draw, launch, payload):
    """A launch with GPU options, of which a few are malformed or contradict each other."""
    return [*launch.split(), *draw(spelled(LAUNCHES[launch], draw(GPU_OPTIONS))), *draw(payload)]


def test_any_words_are_read_or_refused():
    def check(words):
        try:
            read = command(words)
            assert [*read.head, *read.rest] == words
            if read.action is not Action.LAUNCH:
                return "passed through"
            launch = read.runtime.launch(read)
            invocation = launch.rewrite(GrantedCards(CARDS), ())
        except Refusal:
            return "refused"
        assert invocation.words[len(invocation.words) - len(launch.payload) :] == launch.payload
        return "rewritten"

    payload = st.lists(WORD | GPU_TEXT, max_size=4).map(lambda words: ["img", *words])
    launches = st.one_of(launch_lines(launch, payload) for launch in LAUNCHES)
    word = one_of("run exec container instance start pod -D -l") | WORD | GPU_TEXT
    noise = st.tuples(one_of("docker podman apptainer singularity"), st.lists(word, max_size=7))
    seen = outcomes(check, mostly(launches, noise.map(lambda pair: [pair[0], *pair[1]])))
    assert seen["rewritten"] >= 50 and seen["passed through"] and seen["refused"], seen


@pytest.mark.parametrize("launch", LAUNCHES)
def test_whatever_was_asked_a_rewritten_launch_asks_only_for_its_grant(launch):
    def check(words, cards):
        try:
            once = rewritten(words, cards).words
        except Refusal:
            return "refused"
        again = job(once)
        named = set(again.spec.request.named) if again.spec.request else set()
        granted = {card.uuid for card in CARDS[:cards]}
        # These only turn the vendor on, and a variable then names the cards.
        assert again.spec.for_all in ("", "--nv", "--nvccli") and again.payload == ["img"]
        nodes = set(re.findall("/dev/nvidia[0-9]+$", "\n".join(once), re.MULTILINE))
        granted_nodes = {card.node for card in CARDS[:cards]}
        if launch == "podman run" and nodes:  # With no CDI specification, nodes attach the cards.
            assert nodes == granted_nodes and named <= granted
        else:
            assert named == granted or (not named and launch == "apptainer exec")
        assert again.variables.get("GPUWRAP_COUNT", str(cards)) == str(cards)
        return "rewritten"

    seen = outcomes(check, launch_lines(launch, st.just(["img"])), st.integers(0, 2))
    assert seen["rewritten"] >= 50, seen


@given(st.lists(st.text('ab,"= ', min_size=1).filter(lambda text: text == text.strip())))
def test_the_settings_of_gpus_survive(texts):
    keys = "capabilities", "driver", "options"
    fields = [f"{key}={text}" for key, text in zip(keys, texts, strict=False)]
    words = rewritten(
        ["docker", "run", "--gpus", gpu_flags.csv_record(["2", *fields]), "img"]
    ).words
    assert list(map("=".join, gpu_flags.from_gpus(words[3]).settings)) == fields


@st.composite
def words_after(draw, own):
    """A subcommand's options and operands, or now and then any words."""
    given_options = [(entry.name, "1" if entry.value else None) for entry in own.options]
    chosen = draw(st.lists(st.sampled_from([("gpus", "2"), ("quiet", None), *given_options])))
    words = draw(spelled(options.OwnGrammar(*options.TABLE, *own.options), chosen))
    most = 3 if "..." in own.operands else len(own.operands.split())
    least = 1 if most and not own.operands.startswith("[") else 0
    words += draw(st.lists(one_of("0 9f2c train"), min_size=least, max_size=most))
    return own, draw(mostly(st.just(words), st.lists(WORD | one_of("-n --json --for -qv -w"))))


def test_any_words_after_a_subcommand_are_read_or_refused():
    def check(line):
        own, words = line
        try:
            call = Call(own, [], words, {})
            call.check_operands()
        except Refusal:
            return "refused"
        assert "..." in own.operands or len(call.operands) <= len(own.operands.split())
        assert set(call.operands) <= set(words)
        return "with operands" if call.operands else "with none"

    seen = outcomes(check, st.sampled_from(list(SUBCOMMANDS.values())).flatmap(words_after))
    assert seen["with operands"] >= 25 and seen["with none"] >= 10 and seen["refused"], seen


@settings(max_examples=settings().max_examples // 10)
@given(st.lists(ANYTHING | made_of("' \" \\ $ ` ! * ~ # ; { } , = \x1b"), min_size=1))
def test_a_shell_reads_a_dry_run_back(words):
    line = " ".join(map(shell._quote, words))
    assert line.replace("\n", "").replace("\t", "").isprintable()
    shown = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"])
    assert shown.decode(errors="surrogateescape").split("\0")[:-1] == words


# Lists of cards


def node_of(vendor, size):
    devices = tuple(Device(f"GPU-{at}abc-def", at, vendor=vendor) for at in range(size))
    return NO_DRIVER._replace(devices=devices, vendors=(vendor,))


NODE = node_of(NVIDIA, 4)
SLICES = tuple(Device(f"MIG-{at}f", 4, slot=at, parent="GPU-4abc") for at in range(2))
NODES = st.sampled_from(
    [
        NODE,
        NODE._replace(devices=(*NODE.devices, *SLICES, Device("", 5, fault="lost"))),
        NODE._replace(devices=SLICES),
        node_of(AMD, 3),
        NODE.joined(node_of(AMD, 2)),
        NO_DRIVER,
    ]
)
LIST = made_of("0 1 2 4 -1 + , , , : / GPU- MIG- 0abc 1 f cuda amd: all none void")


@st.composite
def entry_for(draw, card):
    prefix = card.uuid[: draw(st.integers(len("GPU-0"), len(card.uuid)))]
    return draw(st.sampled_from([prefix, str(card.number), f"0{card.number}"]).flatmap(typed))


@given(st.data(), st.lists(st.sampled_from(NODE.devices)), one_of("-1 4 GPU- GPU-9 x 1.0"), LIST)
def test_a_list_selects_its_cards_up_to_the_first_invalid_entry(data, cards, invalid, after):
    names = [data.draw(entry_for(card)) for card in cards]
    expected = tuple(dict.fromkeys(cards))
    assert visibility.select(visibility.entries(",".join(names)), NODE) == (expected, "")
    found = visibility.select(visibility.entries(",".join([*names, invalid, after])), NODE)
    assert found.devices == expected and invalid in found.cut


def lists_on(node):
    """Lists of a node's cards, by label and by UUID. With no driver, any names will do."""
    names = [name for card in node.devices for name in (card.label, card.uuid) if name]
    valid = st.lists(st.sampled_from(names or ["0", "1", "a"]), min_size=1, max_size=4)
    return mostly(valid.map(",".join), LIST)


def test_a_pool_can_be_named_again_by_its_labels():
    def check(node, data):
        try:
            cards = pool.resolve(node, {}, PoolChoice(data.draw(lists_on(node)), "--pool")).usable
        except Refusal:
            return "refused"
        assert len(set(cards)) == len(cards)
        assert not node.vendors or set(cards) <= set(node.devices)
        assert visibility.select([card.label for card in cards], node) == (cards, "")
        return {0: "no card", 1: "one card"}.get(len(cards), "several cards")

    seen = outcomes(check, NODES, st.data())
    assert seen["one card"] + seen["several cards"] >= 50 and seen["several cards"] >= 15, seen


def test_no_other_variable_widens_the_vendors_own():
    def check(node, others, scheduled, data):
        vendor = data.draw(st.sampled_from(node.vendors or [NVIDIA]))
        own = {NVIDIA: "CUDA", AMD: "ROCR"}[vendor]
        lists = {name: data.draw(lists_on(node.of(vendor))) for name in [*others, own]}
        environment = {f"{name}_VISIBLE_DEVICES": text for name, text in lists.items()}
        found = pool.resolve(node, environment | {"SLURM_JOB_ID": "7" if scheduled else ""}, None)
        allowed = visibility.select(visibility.entries(lists[own]), node.of(vendor)).devices
        cards = {card for card in found.usable if card.vendor == vendor}
        assert cards <= set(allowed)
        return "cards" if cards else "no card"

    others = st.lists(one_of("CUDA NVIDIA ROCR HIP"), max_size=3)
    seen = outcomes(check, NODES, others, st.booleans(), st.data())
    assert seen["cards"] >= 50, seen


# Requests

VALUE = made_of("0 1 5 9 . , : = - + ( ) / m g gb h min gpu gres all p100 true off *")
SMALL = st.integers(1, 64)
THOUSANDTHS = st.integers(1, 999)
AMOUNTS = {
    "count": SMALL.map(str) | st.integers(1000, 9999).map("{}m".format) | one_of("all none 0 1.5"),
    "range": st.tuples(SMALL, SMALL).map(lambda ends: f"{min(ends)}-{max(ends)}"),
    "share": THOUSANDTHS.map("{}m".format) | THOUSANDTHS.map("0.{:03}".format),
}


def requests(amounts):
    return st.tuples(st.sampled_from(["", "p100:", "gpu:a100:"]), amounts).map("".join)


def amount(text):
    return request.parse_count(text, "-n")._replace(origin="")


@given(st.integers(1, 999), st.data())
def test_a_share_is_exact_in_every_spelling(thousandths, data):
    decimal = str(Decimal(thousandths) / 1000)
    spellings = [decimal, decimal[1:], f"{decimal}00", f"{thousandths}m", f"{thousandths} m"]
    found = amount(data.draw(st.sampled_from(spellings).flatmap(typed)))
    assert (found.size, found.share) == (1, WHOLE * thousandths // 1000)
    assert request.show_share(found.share) == decimal


@given(st.integers(1, 10**8), one_of("p100 a100_3g.40gb 2080 rtx-6000"), st.data())
def test_slurms_spellings_of_a_count_agree(count, model, data):
    forms = "{m}:{n} gpu:{m}:{n} gres/gpu:{m}={n} gpu:{m}:{n}(IDX:0,2) tmp:9,gpu:{m}:{n}"
    form = data.draw(one_of(forms + " gres/gpu={n},gres/gpu:{m}={n}"))
    found = amount(data.draw(typed(form.format(m=model, n=count))))
    assert found == amount(str(count))._replace(model=model) and found.size == count


@pytest.mark.parametrize("kind", AMOUNTS)
def test_any_accepted_request_can_be_placed(kind):
    def check(text):
        try:
            found = amount(text)
        except Refusal:
            return "refused"
        assert found.share is None or 0 < found.share <= WHOLE
        assert found.share in (None, WHOLE) or found.size == 1
        assert not found.most or 0 < found.size <= found.most
        if found.most:
            return "range"
        return "count" if found.share in (None, WHOLE) else "share"

    seen = outcomes(check, mostly(requests(AMOUNTS[kind]).flatmap(typed), VALUE))
    assert seen[kind] >= 50 and seen["refused"], seen


@given(st.lists(st.tuples(st.integers(0, 9999), one_of("s m h d")), min_size=1), SPACE)
def test_the_parts_of_a_duration_add_up(parts, space):
    seconds = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    text = space.join(f"{number}{space}{unit}" for number, unit in parts)
    assert units.parse_duration(text, "") == sum(number * seconds[unit] for number, unit in parts)


@given(st.integers(1, 10**6), st.sampled_from("mgt"), st.sampled_from(["", "b", "ib"]), st.data())
def test_every_unit_of_size_is_binary(number, unit, suffix, data):
    text = data.draw(typed(f"{number}{data.draw(SPACE)}{unit}{suffix}"))
    assert units.parse_size(text, "") == number << {"m": 20, "g": 30, "t": 40}[unit]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    (folder / "gpuwrap").mkdir()
    return folder


def chosen(words=(), variables=None, carried=None, folder="/nowhere"):
    """What these settings come to, whatever their origin, or None if they are refused."""
    environment = {"XDG_CONFIG_HOME": str(folder), **(variables or {})}
    try:
        sources = Sources(environment, options.GRAMMAR.scan([*words], "gpuwrap")[0])
        found = sources.settings(container=from_container(carried or {}))
    except Refusal as refusal:
        assert len(refusal.lines[0]) < 400
        return None
    asked, cards = (found.request or found.fallback)._replace(origin=""), found.pool
    return found._replace(environment={}, request=asked, fallback=None, pool=cards and cards.text)


VALID_VALUES = {
    "": one_of("1 0 true false yes no on off"),
    "SPEC": requests(st.one_of(*AMOUNTS.values())),
    "SIZE": one_of("20G 512m 1.5GiB"),
    "NAME": one_of("a100 v100,p100 3g.40gb"),
    "X.Y": one_of("8.0 12.2 7"),
    "LIST": one_of("0 1,3 all GPU-0abc"),
    "DURATION": one_of("90 10m 1h30m 1:30:00"),
    "N": one_of("1 175"),
    "LEVEL": one_of("low normal high"),
    "TEXT": one_of("train rate=0.1"),
    "PATTERN": one_of("WANDB_* HF_TOKEN,A_*"),
    "JOB": one_of("prepare 0123abcd prepare,train"),
}
"""By the word that stands for an option's value in the help."""


@st.composite
def option_and_value(draw):
    entry = draw(st.sampled_from([entry for entry in options.TABLE if entry.variable]))
    # An empty variable or key is one that is not set.
    return entry, draw(mostly(VALID_VALUES[entry.value], VALUE.filter(str.strip)))


def test_a_value_means_the_same_wherever_it_is_given(home):
    def check(setting):
        entry, text = setting
        expected = chosen([f"--{entry.name}={text}"])
        assert chosen(variables={entry.variable: text}) == expected
        assert chosen(carried={entry.variable: text}) == expected
        if "\udcff" not in text:
            value = json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
            (home / "gpuwrap/config.toml").write_text(f"{entry.key} = {value}", encoding="utf-8")
            assert chosen(folder=home) == expected
        return "refused" if expected is None else "accepted"

    seen = outcomes(check, option_and_value())
    assert seen["accepted"] >= 50 and seen["refused"], seen


def test_any_config_file_is_read_or_refused_by_name(home):
    def check(text):
        (path := home / "any.toml").write_text(text, errors="surrogateescape")
        try:
            values = config.read(str(path))
        except Refusal as refusal:
            assert str(path) in refusal.lines[0]
            return "refused"
        assert all(isinstance(value, str) for value in values.values())
        return "read" if values else "empty"

    keys = one_of("gpus timeout pass-env policy.drainers")
    values = one_of('2 0.25 1e999 0x1f true "10m" [] [1,2] ["a",8.0] {a=1}')
    valid = st.dictionaries(keys, values, min_size=1).map(
        lambda pairs: "".join(f"{key} = {value}\n" for key, value in pairs.items())
    )
    pieces = "gpus timeout policy = . [ ] { } , \" ' # 1 0x 1e999 nan true 1979-05-27 \\u"
    seen = outcomes(check, mostly(valid, made_of(pieces, 10)))
    assert seen["read"] >= 50 and seen["refused"], seen
