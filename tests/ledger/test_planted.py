"""Whatever another user leaves in the state folder, no command does harm, hangs or crashes."""

import json
import os
import shutil
from hashlib import sha256

import pytest
from rig.driver import uuid
from rig.planting import CHANGES, LAUNCH, REPORTS, STOP, fields_of, listen
from rig.processes import eventually

from gpuwrap.ledger import records


def sparse(path):
    with open(path, "wb") as file:
        file.truncate(1 << 40)


def full_folder(path):
    path.mkdir()
    (path / "kept").touch()


PLANTS = {
    "link to a file": lambda path, outside: path.symlink_to(outside / "file"),
    "link to a folder": lambda path, outside: path.symlink_to(outside / "folder"),
    "link to a FIFO": lambda path, outside: path.symlink_to(outside / "fifo"),
    "link to nothing": lambda path, outside: path.symlink_to(outside / "absent"),
    "link to itself": lambda path, _: path.symlink_to(path.name),
    "hard link to a file": lambda path, outside: path.hardlink_to(outside / "file"),
    "hard link to a FIFO": lambda path, outside: path.hardlink_to(outside / "fifo"),
    "FIFO": lambda path, _: os.mkfifo(path),
    "socket": lambda path, _: listen(path).close(),
    "folder": lambda path, _: full_folder(path),
    "terabyte": lambda path, _: sparse(path),
    "noise": lambda path, _: path.write_bytes(bytes(range(256)) * 99),
    "nesting": lambda path, _: path.write_text('{"a":[' * 99_999),
}


def digest(text):
    return sha256(text.encode()).hexdigest()[:16]


NAME_FIFO = f"name-{digest(f'{os.geteuid()} job')}"


@pytest.mark.parametrize("plant", PLANTS.values(), ids=PLANTS)
def test_what_can_hold_no_card_stops_nothing(untrusted_folder, plant):
    state = untrusted_folder.machine.state
    paths = [
        untrusted_folder.path(kind)
        for kind in ("wait", "bell", "keeper", "draft", "stray", NAME_FIFO)
    ]
    paths += [state / "history.jsonl", state / "history.1.jsonl", state / "standings.json"]
    # Beside a sound record, a FIFO is opened and written to.
    paths.append(
        untrusted_folder.record("lease", untrusted_folder.live(untrusted_folder.lease)).with_suffix(
            ".keeper"
        )
    )
    paths.append(
        untrusted_folder.record("wait", untrusted_folder.live(untrusted_folder.waiter)).with_suffix(
            ".bell"
        )
    )
    paths[-1].unlink()
    (state / "standings.json").unlink(missing_ok=True)
    for path in paths:
        plant(path, untrusted_folder.outside)

    results = untrusted_folder.survives(STOP, *REPORTS, *CHANGES)
    assert (results[LAUNCH].stdout, results[STOP].stdout) == ("ran\n", "docker stop job\n")
    assert len(list(state.glob("*/kept"))) == (len(paths) if plant is PLANTS["folder"] else 0)


@pytest.mark.parametrize("plant", PLANTS.values(), ids=PLANTS)
def test_what_may_hold_a_card_stops_launches_and_is_named(untrusted_folder, plant):
    lease, drain = (
        untrusted_folder.path("lease"),
        untrusted_folder.machine.state / f"{digest(ascii(uuid(0)))}.drain",
    )
    plant(lease, untrusted_folder.outside)
    plant(drain, untrusted_folder.outside)
    results = untrusted_folder.survives(*REPORTS, LAUNCH, STOP)
    assert results[LAUNCH].returncode == 125 and results[STOP].returncode == 0
    assert all(path.name in results["status", "--json"].stdout for path in (lease, drain))

    untrusted_folder.survives(("release", lease.stem), ("drain", "0"), ("resume", "0"))
    if plant is PLANTS["folder"]:  # Only someone who knows what is in it may delete that.
        shutil.rmtree(drain)
    assert untrusted_folder.survives(LAUNCH)[LAUNCH].stdout == "ran\n"


@pytest.mark.parametrize("plant", PLANTS.values(), ids=PLANTS)
def test_a_strange_lock_either_locks_or_is_named(untrusted_folder, plant):
    (lock := untrusted_folder.machine.state / "lock").unlink()
    plant(lock, untrusted_folder.outside)
    launch = untrusted_folder.survives(LAUNCH, ("status",), ("doctor",), ("drain", "0"))[LAUNCH]
    assert launch.stdout == "ran\n" or "its lock: " in launch.stderr


def test_odd_names_are_left_alone_and_never_shown(untrusted_folder):
    key, state = "0123456789abcdef", untrusted_folder.machine.state
    stems = "", "-rf", " ", "\x1b]0;x\a", "\udcff", "x" * 240, key.upper(), f"{key}\n", f"{key}\x1b"
    names = [f"{stem}.{kind}" for stem in stems for kind in ("lease", "wait", "drain", NAME_FIFO)]
    names = [name for name in names if len(name) < 255]
    names += [f"{key}.lease\n", "history.-1.jsonl", "history.².jsonl", f"history.{'9' * 99}.jsonl"]
    for name in names:
        (state / name).write_text(json.dumps(untrusted_folder.live(untrusted_folder.lease)))

    releases = ("release", key), ("--dry-run", "release", f"{key}\x1b")
    results = untrusted_folder.survives(*REPORTS, *CHANGES, *releases)
    assert results[CHANGES[1]].returncode == 0
    assert all("not the id of one lease" in results[each].stderr for each in releases)
    assert set(names) <= set(os.listdir(state))


TEXTS = "", "\0", "\x1b[2J\x9b\u202e\r\n", "\ud800\udcff", "[/]{0}%s\\", "/../x", "界" * 3000
NUMBERS = 0, 1, 2, -1, True, 0.5, 1e-320, 2**31, 2**47 - 1, 2**63 - 1, 10**400, float("nan")


def variations(value, key=""):
    """Copies of a JSON value, each with one thing changed."""
    yield from (None, [], {}, "text", 2**40)
    if isinstance(value, dict):
        for name, inner in value.items():
            others = {each: value[each] for each in value if each != name}
            yield others
            yield from (others | {text: inner} for text in TEXTS)
            # A place stays within the test's folder, since a daemon is looked for there.
            changed = [inner + t for t in TEXTS] if name == "place" else variations(inner, name)
            yield from (value | {name: each} for each in changed)
    elif isinstance(value, list):
        yield from (value * 2, value[:1] * len(value), value[::-1], [*TEXTS])
        yield from ([each, *value[1:]] for each in (variations(value[0]) if value else ()))
    elif isinstance(value, str):
        yield from TEXTS
    elif key != "pid":  # No record names a process that is not the test's.
        yield from NUMBERS


def readable(decode, *samples):
    """The distinct variations that `decode` accepts. It must refuse the others as damaged."""
    found = {}
    for fields in (each for sample in samples for each in variations(sample)):
        try:
            found[repr(decode(json.dumps(fields).encode()))] = fields
        except ValueError as error:
            assert str(error).isprintable()
    return list(found.values())


def test_every_field_of_a_lease(untrusted_folder):
    absent = untrusted_folder.machine.folder / "absent"
    samples = (
        untrusted_folder.live(untrusted_folder.lease),
        *(untrusted_folder.abandoned(r, absent) for r in ("docker", "podman")),
    )
    leases = readable(lambda data: records.decode_lease(data, "", 0), *samples)
    for fields in leases:
        untrusted_folder.record("lease", fields)
    results = untrusted_folder.survives(*REPORTS, *CHANGES, *REPORTS[3:5])
    assert len(json.loads(results["status", "--json"].stdout)["leases"]) > 100


@pytest.mark.parametrize("held", [False, True])
def test_every_field_of_a_waiter(untrusted_folder, held):
    if held:
        untrusted_folder.record("lease", untrusted_folder.live(untrusted_folder.lease))
    waiters = readable(
        lambda data: records.decode_waiter(data, "", 0),
        untrusted_folder.live(untrusted_folder.waiter),
    )
    for fields in waiters:
        untrusted_folder.record("wait", fields)
    results = untrusted_folder.survives(*REPORTS, *CHANGES)
    assert len(json.loads(results["status", "--json"].stdout)["queue"]) > 50


def test_every_field_of_a_drain(untrusted_folder):
    sample = fields_of(records.Drain(uuid(0), "fan", 1, 0))
    for fields in readable(lambda data: records.decode_drain(data, 0), sample):
        path = untrusted_folder.machine.state / f"{digest(ascii(fields['card']))}.drain"
        path.write_text(json.dumps(fields))
        if fields["card"] == uuid(0):  # The next takes its place.
            untrusted_folder.survives(("status",))
    untrusted_folder.survives(*REPORTS, *CHANGES)


def test_every_field_of_the_history(untrusted_folder):
    sample = untrusted_folder.line | {
        "task": "t",
        "folder": "/f",
        "container": "c",
        "within": ["outer"],
    }
    with open(untrusted_folder.machine.state / "history.jsonl", "w") as file:
        for at, fields in enumerate(variations(sample)):
            same = isinstance(fields, dict) and fields.get("id") == sample["id"]
            print(json.dumps(fields | {"id": f"{at:016x}"} if same else fields), file=file)
    forms = "--last=9999", "--since=1h", "--csv", "--json"
    results = untrusted_folder.survives(*(("history", form) for form in forms))
    assert len(json.loads(results["history", "--json"].stdout)["leases"]) > 50


@pytest.mark.parametrize("runtime", ["docker", "podman", "program"])
def test_another_users_record_chooses_no_program_and_no_socket(untrusted_folder, user, runtime):
    for place in untrusted_folder.program, untrusted_folder.outside / "socket":
        fields = untrusted_folder.abandoned(
            str(untrusted_folder.program) if runtime == "program" else runtime, place
        )
        os.chown(untrusted_folder.record("lease", fields), 4001, 4001)
    assert untrusted_folder.survives(*REPORTS, *CHANGES)[LAUNCH].stdout == "ran\n"


def test_another_users_fifo_does_not_answer_for_my_container(untrusted_folder, user):
    os.mkfifo(fifo := untrusted_folder.path(NAME_FIFO))
    os.chown(fifo, 4001, 4001)
    untrusted_folder.keep_open(fifo)
    assert untrusted_folder.survives(STOP)[STOP].stdout == "docker stop job\n"


def test_a_users_own_files_stop_no_command_and_are_kept(one_card):
    one_card.output("exec", "true")
    eventually(one_card.is_clean)
    kinds = "ended", "lease", "wait", "cancel", "keeper", "bell", "job", "drain", "draft", "cards"
    stems = "notes", "sixteen-letters!", "0123456789abcdef0"
    strays = [one_card.state / f"{stem}.{kind}" for stem in stems for kind in kinds]
    for path in strays:
        path.write_text("precious")
    (job,) = json.loads(one_card.output("history", "--json"))["leases"]
    one_card.output("wait", job["id"])
    for command in "wait", "release", "cancel", "history":
        for stem in stems:
            assert "is not the id of one" in one_card.refusal(command, stem[:16])
    one_card.cards(2)  # The card cache is replaced.
    assert one_card.is_free() and not one_card.status()["leases"]
    assert all(path.read_text() == "precious" for path in strays)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("lease", lambda fields: fields["cards"].update({uuid(0): 0})),
        ("lease", lambda fields: fields["cards"].update({uuid(0): 10**15 + 1})),
        ("lease", lambda fields: fields["caller"]["process"].update(pid=0)),
        ("lease", lambda fields: fields.pop("until")),
        ("waiter", lambda fields: fields["need"].update(priority=3)),
        ("waiter", lambda fields: fields["need"]["candidates"][0].update(share=0)),
    ],
)
def test_a_value_outside_the_range_of_its_type_is_damage(untrusted_folder, kind, change):
    decode = getattr(records, f"decode_{kind}")
    fields = fields_of(getattr(untrusted_folder, kind))
    decode(json.dumps(fields).encode(), "", 0)
    change(fields)
    with pytest.raises(ValueError, match="missing, out of range"):
        decode(json.dumps(fields).encode(), "", 0)
