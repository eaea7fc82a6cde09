"""The state folder as an administrator sets it up: with systemd-tmpfiles, and for one group."""

import json
import shutil

import pytest
from rig import CHECKOUT, require
from rig.driver import uuid
from rig.processes import eventually, is_root, kill

from gpuwrap.ledger.folder import DEFAULT_PATH

SNIPPET = (CHECKOUT / "tmpfiles.d/gpuwrap.conf").read_text()
FOR_A_GROUP = SNIPPET.replace("\nd ", "\n##d ").replace("\n#d ", "\nd ")
ALICE, BOB, OUTSIDER, GROUP = 61001, 61002, 61003, 61500


@pytest.fixture
def tmpfiles(machine):
    """Run systemd-tmpfiles on a root of the machine's own, where /var/tmp ages at once."""
    require(is_root() and shutil.which("systemd-tmpfiles"), "systemd-tmpfiles needs root")
    root = machine.folder / "root"
    rules = root / "etc/tmpfiles.d"
    rules.mkdir(parents=True)
    (root / "etc/group").write_text(f"gpu:x:{GROUP}:\n")
    (rules / "tmp.conf").write_text("d /var/tmp 1777 root root 0\n")
    machine.state = root / DEFAULT_PATH.lstrip("/")
    machine.environment["GPUWRAP_STATE_DIR"] = str(machine.state)

    def run(action, snippet):
        (rules / "gpuwrap.conf").write_text(snippet)
        result = machine.command(["systemd-tmpfiles", f"--root={root}", action])
        assert (result.returncode, result.stderr) == (0, "")

    return run


@pytest.fixture
def member(tmpfiles, user):
    tmpfiles("--create", FOR_A_GROUP)
    return lambda uid: user(uid, umask=0o077) | {"extra_groups": [GROUP]}


def state_findings(machine, **more):
    no_runtimes = {"PATH": machine.folder}
    findings = json.loads(machine.run("doctor", "--json", env=no_runtimes, **more).stdout)[
        "findings"
    ]
    return [(each["level"], each["text"]) for each in findings if each["check"] == "state"]


def test_the_snippet_makes_a_folder_for_all(one_card, tmpfiles, user):
    tmpfiles("--create", SNIPPET)
    assert one_card.state.stat().st_mode & 0o7777 == 0o777
    holder = one_card.hold(**user(ALICE, 0o077))
    waiter = one_card.queue(**user(BOB))
    tmpfiles("--create", SNIPPET)  # As when a package is upgraded.
    holder.finish()
    assert waiter.line() == uuid(0)


def fill_with_records(machine):
    machine.output("exec", "true")
    eventually(lambda: machine.is_clean() and not machine.keepers())
    shutil.copy(machine.state / "history.jsonl", machine.state / "history.1.jsonl")
    machine.output("drain", "0")
    machine.output("--pool=1", "reserve", "--for=1h")
    return {path for path in machine.state.iterdir() if path.is_file() and path.suffix != ".cards"}


def survivors_of_cleaning(machine, tmpfiles):
    (bystander := machine.state / "old").touch()
    eventually(lambda: tmpfiles("--clean", "") or not bystander.exists())
    return {path for path in machine.state.iterdir() if path.is_file()}


def test_the_records_of_an_idle_node_outlast_cleaning(machine, tmpfiles):
    records = fill_with_records(machine)
    assert survivors_of_cleaning(machine, tmpfiles) == records and len(records) == 6


def test_an_older_gpuwraps_records_outlast_cleaning_once_their_owner_has_called(
    machine, tmpfiles, user
):
    records = fill_with_records(machine)
    for record in records - {machine.state / "standings.json"}:  # No older gpuwrap writes that.
        record.chmod(record.stat().st_mode & 0o777)
    assert "may delete" in str(state_findings(machine, **user(BOB)))
    machine.output("status")
    assert "may delete" not in str(state_findings(machine, **user(BOB)))
    assert survivors_of_cleaning(machine, tmpfiles) == records


def test_a_running_job_is_safe_from_cleaning_without_the_snippet(one_card, tmpfiles):
    one_card.hold()
    one_card.keeper()
    (bystander := one_card.state.parent / "old").touch()
    eventually(lambda: tmpfiles("--clean", "") or not bystander.exists())
    assert not one_card.is_free()


def test_a_groups_members_share_cards_and_a_history(one_card, member):
    assert one_card.state.stat().st_mode & 0o7777 == 0o2770
    holder = one_card.hold(**member(ALICE))
    keeper, waiter = one_card.keeper(), one_card.queue(**member(BOB))
    kill(keeper, holder.pid)
    assert waiter.line() == uuid(0)
    waiter.finish()
    past = json.loads(one_card.output("history", "--json", **member(ALICE)))
    assert [lease["uid"] for lease in past["leases"]] == [ALICE, BOB]


@pytest.mark.parametrize("line", ["exec true", "reserve --for=1h", "drain 0", "status", "history"])
def test_an_outsider_is_refused(one_card, member, user, line):
    one_card.output("exec", "true", **member(ALICE))
    assert "Permission denied" in one_card.refusal(*line.split(), **user(OUTSIDER))
    assert one_card.is_free(**member(BOB))


def test_doctor_names_the_group(machine, member, user):
    machine.output("exec", "true", **member(ALICE))
    machine.environment["PATH"] = str(machine.folder)  # It has no runtime to ask.
    ours = f"{machine.state} is for the group {GROUP}"
    assert ("ok", ours) in state_findings(machine, **member(BOB))
    theirs = state_findings(machine, **user(OUTSIDER))
    assert theirs == [("error", f"{ours}, which you are not in")]


NO_CHOICE = {"GPUWRAP_STATE_DIR": None}
OWN_INIT = ["--pid", "--fork", "--mount-proc"]


def give_own_var_tmp(machine, source, *namespaces):
    (folder := machine.folder / source).mkdir(parents=True)
    mount = f'mount --bind {folder} /var/tmp && exec "$@"'
    machine.prefix = ["unshare", "--mount", *namespaces, "sh", "-c", mount, "sh"]
    return folder


@pytest.mark.parametrize(
    ("source", "namespaces", "variables"),
    [
        ("any", [], {}),
        ("systemd-private-1-web.service-x/tmp", OWN_INIT, {}),
        ("7/.7", OWN_INIT, {"SLURM_JOB_ID": "7"}),
        ("dir_7/var/tmp", OWN_INIT, {"_CONDOR_SCRATCH_DIR": "/execute/dir_7"}),
    ],
    ids=["unlike init's", "systemd", "Slurm", "HTCondor"],
)
def test_a_private_var_tmp_is_refused(machine, unshare, user, source, namespaces, variables):
    (folder := give_own_var_tmp(machine, source, *namespaces)).chmod(0o1777)
    launch = "--pool=0", "exec", "true"
    for words in launch, ("status",), ("drain", "0"):
        message = machine.refusal(*words, env=NO_CHOICE | variables, **user(BOB))
        assert "is private to this service or job" in message and "state_dir" in message
    assert not list(folder.iterdir())
    machine.output(*launch, env={"GPUWRAP_STATE_DIR": DEFAULT_PATH, **variables}, **user(BOB))


def test_the_configured_folder_serves_a_job_with_a_private_var_tmp(machine, system_config):
    system_config(f'state_dir = "{machine.state}"')
    with_config = machine.prefix
    give_own_var_tmp(machine, "systemd-private-1/tmp")
    machine.prefix += with_config
    machine.hold("--pool=0", env=NO_CHOICE)
    assert machine.leases()


def test_a_machine_of_its_own_keeps_its_own_var_tmp(machine, unshare):
    folder = give_own_var_tmp(machine, "volume", *OWN_INIT)
    machine.output("exec", "true", env=NO_CHOICE)
    assert (folder / "gpuwrap/lock").exists()


def test_a_container_that_shares_the_hosts_processes_keeps_its_own_var_tmp(machine, unshare):
    folder = give_own_var_tmp(machine, "volume")
    (root := machine.folder / "image").mkdir()
    enter = f"""set -e; mount -t tmpfs none {root}
        for top in /*; do
            if [ -L "$top" ]; then cp -P "$top" {root}
            elif [ -d "$top" ]; then mkdir "{root}$top"; mount --rbind "$top" "{root}$top"; fi
        done
        exec chroot {root} "$@"
    """
    machine.prefix += ["sh", "-c", enter, "sh"]
    machine.output("exec", "true", env=NO_CHOICE)
    assert (folder / "gpuwrap/lock").exists()
