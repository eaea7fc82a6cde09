"""Read a request for GPUs that was written for a cluster: a scheduler's options, or resources.

A copy of this file also runs in Snakemake's Python, so it imports nothing from gpuwrap.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

# Names for a number of GPUs: Snakemake's resources, and those of PBS, SGE, LSF and HTCondor.
COUNT_NAME = re.compile(
    r"(?i)((n|nr|num|nv|nvidia|amd|h|request|slurm|use)_?)?gpus?"
    r"(_(count|num|cards?|devices|slots?|per_(node|task)|physical|shared|excl_[pt])|/\w+)?"
)
_MODEL_NAME = re.compile(r"(?i)gpu_?(model|type)|gmodel")
_MEMORY_NAME = re.compile(r"(?i)(gpu_?(mem(ory)?|v?ram)|mem_gpu|vram)(_[mg]i?b)?")
# These say how or where a job uses GPUs if it has any, and ask for none.
_NO_REQUEST = re.compile(
    r"(?i).*[-_]per[-_]gpu|(--)?gpu[-_](bind|freq|manufacturer|partition|queue|account|qos)"
)
_GRES_OPTION = re.compile(r"--gres|--tres-per-\w+")
_GPUS_OPTION = re.compile(r"--gpus(-per-(node|task|socket|slot))?")
_SLURM_TASKS = "-n", "--ntasks", "--ntasks-per-node"
_YES, _NO = ("true", "yes", "on"), ("", "0", "false", "no", "off", "none")
# Words that clouds and clusters put in a GPU's type, but the driver's name for the card lacks.
# Google's nvidia-tesla-a100 is an "NVIDIA A100", and nvidia-h200-141gb an "NVIDIA H200".
_NOT_IN_NAMES = {"com", "gpu", "gpu.shared", "mig", "tesla", "vws", "mega", "141gb"}


class Asked(NamedTuple):
    amount: str = ""
    """As -n takes it. Empty if nothing was said about GPUs, and 0 if none is wanted."""
    model: str = ""
    """As --model takes it."""

    @property
    def wants_gpu(self) -> bool:
        return self.amount not in ("", "0")


class Unreadable(ValueError):
    """These words name a GPU, but do not say how many in any known way."""


def from_options(text: str) -> Asked:
    """What the options of sbatch, qsub, bsub and their like ask for on one node."""
    words = re.sub(r"\s*=\s*", "=", re.sub(r"""['";\\]""", " ", text)).split()
    options = list(_options(words))
    tasks = max((int(v) for name, v in options if name in _SLURM_TASKS and v.isdigit()), default=1)
    found = Asked()
    resources: dict[str, str] = {}
    for name, value in options:
        asked = _from_option(name, value)
        if name.endswith("-per-task") and asked.amount.isdigit():
            asked = asked._replace(amount=str(int(asked.amount) * tasks))
        if asked.amount:
            found = asked  # As for the scheduler, the last one counts.
        resources |= _resources_in(name, value)
    if found.wants_gpu:
        return found._replace(model=found.model or _model_among(resources))
    of_names = _from_named(resources)
    return of_names if of_names.amount else found


def from_resources(resources: Mapping[str, object]) -> Asked:
    """What a Snakemake job's resources ask for. A text among them may be a scheduler's options."""
    texts = {name: str(value).strip(" '\"") for name, value in resources.items()}
    options = {}
    for name, text in texts.items():
        if re.search(r"(^|\s)-+[A-Za-z]", text):
            options[name] = text
        elif name.lower().endswith("gres"):
            options[name] = f"--gres={text}"
        elif re.search(r"(^|\s)(gres|gpus[\w-]*)=", text):  # As a profile's `slurm` resource has.
            options[name] = " ".join(f"--{word}" for word in text.split())
    named = {name: text for name, text in texts.items() if name not in options}
    if _count_among(named).wants_gpu:
        return _from_named(named)
    # A count of 0 may be only the profile's default, and the scheduler would follow the options.
    asked = from_options(" ".join(options.values()))
    if asked.wants_gpu:
        return asked._replace(model=asked.model or _model_among(named))
    of_names = _from_named(named)
    return of_names if of_names.amount else asked


def model_of(kind: str) -> str:
    """The words of a card's name in `nvidia-tesla-v100`, `nvidia.com/mig-1g.5gb` and the like."""
    words = re.split(r"[-_/\s]+|\.(?=com/)", kind.lower())
    return " ".join(word for word in words if word and word not in _NOT_IN_NAMES)


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each option and its value. A word that belongs to no option has an empty name."""
    option = ""
    for word, following in pairwise([*words, "-"]):
        if not word.startswith("-"):
            yield option, word
            option = option if option == "-R" else ""  # LSF's has several words.
        elif re.match(r"-[Gln].", word):  # As in -G2 and -lngpus=1.
            option = ""
            yield word[:2], word[2:].lstrip("=")
        elif "=" in word:
            option = ""
            name, _, value = word.partition("=")
            yield name, value
        elif following.startswith("-"):
            yield word, ""
        else:
            option = word


def _from_option(name: str, value: str) -> Asked:
    """Read an option that is made for GPUs, as Slurm's and LSF's are."""
    origin = f"{name} {value}".strip()
    if _GRES_OPTION.fullmatch(name):
        return _from_gres(value)
    # -G is also LSF's option for a user group.
    if _GPUS_OPTION.fullmatch(name) or (name == "-G" and re.search(r"(^|:)[0-9]+$", value)):
        return _amount(value or "?", origin)
    if name == "-gpu":
        count = re.search(r"\bnum=([^:/]*)", value)
        return _amount(count[1] if count else "1", origin)
    return Asked()


def _resources_in(name: str, value: str) -> dict[str, str]:
    """The entries of a list such as `select=1:ngpus=2`, `h_rt=60,gpu` or `rusage[ngpus=1]`.

    An unknown option that has "gpu" in its name is returned too, as an unknown resource.
    """
    if _GRES_OPTION.fullmatch(name):  # Such as gpumem:20g. `_from_gres` reads the GPUs themselves.
        entries = (entry.partition(":") for entry in value.split(","))
        return {key: text or "1" for key, _, text in entries if re.match(r"gpu\w|\w+gpu", key)}
    if name in ("-l", "-R", "-gpu", "--resource") or (not name and "=" in value):
        entries = (entry.lstrip("/").partition("=") for entry in re.split(r"[:,\[\]()&|+]", value))
        return {key: text if equals else "1" for key, equals, text in entries if "!" not in key}
    if name == "-pe":  # The slots of SGE's parallel environment may be cores or GPUs.
        return {f"{name} {value}": "1"}
    return {} if _GPUS_OPTION.fullmatch(name) else {name: "1"}


def _from_named(resources: Mapping[str, str]) -> Asked:
    """Read resources by their names. A model or an amount of memory alone asks for one card."""
    asked, model = _count_among(resources), _model_among(resources)
    if asked.wants_gpu:
        return asked._replace(model=model or asked.model)
    given = {name: text for name, text in resources.items() if text.lower() not in _NO}
    is_implied = any(_MODEL_NAME.fullmatch(name) or _MEMORY_NAME.fullmatch(name) for name in given)
    if is_implied and not asked.amount:
        return Asked("1", model)
    known = COUNT_NAME, _MODEL_NAME, _MEMORY_NAME, _NO_REQUEST
    for name, text in given.items():
        if "gpu" in name.lower() and not any(pattern.fullmatch(name) for pattern in known):
            raise Unreadable(f"{name}={text}" if name.isidentifier() else name)
    return asked


def _count_among(resources: Mapping[str, str]) -> Asked:
    """The first count above 0, starting with `gpu`."""
    found = Asked()
    for name in sorted(filter(COUNT_NAME.fullmatch, resources), key=lambda name: name != "gpu"):
        found = _amount(resources[name], f"{name}={resources[name]}")
        if found.wants_gpu:
            break
    return found


def _model_among(resources: Mapping[str, str]) -> str:
    names = filter(_MODEL_NAME.fullmatch, resources)
    return next((resources[name] for name in names if resources[name].lower() not in _NO), "")


def _from_gres(text: str) -> Asked:
    """Read Slurm's list of resources: `gpu`, `lscratch:50,gpu:a100:2` or `gres/gpu=2`."""
    found = []
    for entry in text.lower().split(","):
        name, _, rest = re.sub("^gres[:/]", "", entry).replace("=", ":").partition(":")
        if name == "gpu":
            found.append(_amount(rest or "1", entry))
        elif name in ("mps", "shard"):  # How much of a card that is depends on the cluster.
            found.append(Asked("0" if rest == "0" else "1"))
    if len(found) > 1:
        raise Unreadable(text)
    return found[0] if found else Asked()


def _amount(text: str, origin: str) -> Asked:
    """Read `2`, `0.5`, `true`, `a100:2`, or a model alone, such as `nvidia-tesla-t4`."""
    word = text.lower()
    if word in _YES or word in _NO:
        return Asked("1" if word in _YES else "0")
    model, _, count = word.rpartition(":")
    if re.fullmatch(r"0+(\.0*)?", count):
        return Asked("0")
    if re.fullmatch(r"[0-9]*\.?[0-9]+m?|[0-9]+-[0-9]+|all", count):
        return Asked(count, model_of(model.replace(":", " ")))
    # A card's name has a digit. Any other word is more likely a count that has gone wrong.
    if re.fullmatch(r"(gpu:)?(?=.*[a-z])(?=.*[0-9])[\w.-]+", word):
        return Asked("1", model_of(count))
    raise Unreadable(origin)
