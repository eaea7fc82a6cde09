"""An instance holds its cards until it stops, and what enters it takes no more."""

import json
import secrets
import shutil
from contextlib import closing

import pytest
from rig import require
from rig.driver import card, touched, uuid
from rig.machine import HOLD, SHOW
from rig.processes import eventually, kill
from rig.runtimes import script

SEEN = ["sh", "-c", 'echo "$GPUWRAP_GRANTED $CUDA_VISIBLE_DEVICES $GPUWRAP_SHARE"']


@pytest.fixture(scope="session")
def image(new_folder, root_folder):
    """The test image, with the scripts that a build would add for instances."""
    root = shutil.copytree(root_folder, new_folder() / "root", symlinks=True)
    (root / ".singularity.d").mkdir()
    for name in "actions/start", "startscript", "runscript":
        script(root / ".singularity.d" / name, 'exec "$@"')
    return root


class Service:
    """One instance. Its name is unique, since old versions keep all of a user's in one place."""

    def __init__(self, machine, runtime, image):
        self.name = f"gpuwrap-test-{secrets.token_hex(4)}"
        self._machine, self._program, self._image = machine, runtime.name, image

    def start(self, *options, verb="start"):
        words = "instance", verb, "--userns", *options, self._image, self.name
        return [self._program, "--silent", *words]

    def enter(self, *options):
        return [self._program, "--silent", "exec", *options, f"instance://{self.name}"]

    def stop(self):
        return [self._program, "instance", "stop", "--force", self.name]

    def pid(self):
        listing = self._machine.command([self._program, "instance", "list", "--json", self.name])
        return next((each["pid"] for each in json.loads(listing.stdout)["instances"]), None)

    def close(self):
        self._machine.command(self.stop())


@pytest.fixture
def new_service(machine, image):
    machine.environment["APPTAINER_CONFIGDIR"] = str(machine.folder / "apptainer")
    return lambda runtime: closing(Service(machine, runtime, image))


@pytest.fixture
def service(new_service, hpc_runtime):
    with new_service(hpc_runtime) as made:
        yield made


@pytest.fixture
def on_apptainer(new_service, apptainer):
    with new_service(apptainer) as made:
        yield made


def followed(machine):
    """Wait until the keeper has recorded the instance's first process."""

    def recorded():
        return [each["container"]["process"] for each in machine.leases().values()]

    return eventually(lambda: len(found := recorded()) == 1 and found[0])["pid"]


def forget_its_process(machine):
    """As if the keeper had been killed before it saw the instance."""
    machine.edit_lease(lambda lease: lease["container"].update(process=None))


def test_it_holds_its_card_until_it_stops(one_card, service):
    assert one_card.output(*service.start("--nv")) == ""
    assert not one_card.is_free()
    assert followed(one_card) == service.pid()
    assert service.name in one_card.output("status", "--json")
    waiter = one_card.queue()
    one_card.command(service.stop())
    assert waiter.line() == uuid(0)
    waiter.finish()
    eventually(lambda: one_card.is_clean() and not one_card.keepers())


@pytest.mark.parametrize("verb", ["start", "run"])
def test_it_waits_and_its_script_sees_the_grant(machine, on_apptainer, verb):
    holder = machine.hold("--pool=2")
    words = on_apptainer.start("--no-eval", "-B", f"{machine.folder}:/shared", verb=verb)
    report = script(machine.folder / "report", f"{SEEN[2]} >/shared/draft; mv /shared/draft $1")
    starter = machine.start("--pool=2", *words, f"/shared/{report.name}", "/shared/seen").queued()
    assert on_apptainer.pid() is None
    holder.finish()
    assert starter.wait() == 0
    eventually((machine.folder / "seen").exists)
    assert (machine.folder / "seen").read_text().split() == [uuid(2), "2"]
    assert not machine.is_free("--pool=2")  # Though its script has ended.
    machine.output(*on_apptainer.stop())
    assert machine.is_free("--pool=2")


def test_what_enters_sees_its_cards_and_takes_no_more(machine, service):
    machine.output("--pool=1,3", "-n2", *service.start())
    machine.hold("--pool=0,2", "-n2")
    wanted = [f"{uuid(1)},{uuid(3)}", "1,3"]
    leaky = {"CUDA_VISIBLE_DEVICES": "0", "SINGULARITYENV_CUDA_VISIBLE_DEVICES": "0"}
    for options in [], ["--nv", "--cleanenv", "--env", "CUDA_VISIBLE_DEVICES=0"]:
        seen = machine.output("--no-wait", *service.enter(*options), *SEEN, env=leaky)
        assert seen.split() == wanted
    inside = machine.start(*service.enter(), *HOLD)
    inside.line()
    assert len(machine.leases()) == 2
    assert inside.finish() == 0 and not machine.is_free()


def test_what_enters_has_its_share_or_none_and_is_told_of_a_request_unmet(machine, on_apptainer):
    machine.output("--pool=2", "-n0.25", *on_apptainer.start())
    result = machine.run(*on_apptainer.enter(), *SEEN)
    assert (result.stdout.split(), result.stderr) == ([uuid(2), "2", "0.25"], "")
    assert machine.output("-n0", *on_apptainer.enter(), *SEEN) == ""
    result = machine.run("-n2", *on_apptainer.enter(), *SHOW)
    assert result.stdout.strip() == uuid(2) and "has 1 GPU, and what enters it" in result.stderr


def test_a_request_divides_its_lease(machine, on_apptainer):
    machine.output("--pool=1,3", "-n2", *on_apptainer.start())
    first = machine.start("-n1", *on_apptainer.enter(), *HOLD)
    assert first.line() == uuid(1)
    assert machine.output("-n1", *on_apptainer.enter(), *SEEN) == f"{uuid(3)} 3"
    assert machine.run("--no-wait", "-n2", *on_apptainer.enter(), "true").returncode == 75


def test_entering_from_where_its_card_is_not_shown_is_refused(machine, on_apptainer):
    machine.output("--pool=2", *on_apptainer.start())
    machine.cards([card(0)])
    assert "does not show here" in machine.refusal(*on_apptainer.enter(), "true")


def test_entering_one_that_holds_nothing_is_a_launch(one_card, on_apptainer):
    assert one_card.command(on_apptainer.start()).returncode == 0
    inside = one_card.start(*on_apptainer.enter(), *HOLD)
    assert inside.line() == uuid(0) and not one_card.is_free()
    inside.finish()
    assert one_card.is_free()


@pytest.mark.parametrize("recorded", [True, False])
def test_every_gpuwrap_process_killed(one_card, service, user, recorded):
    one_card.output(*service.start())
    followed(one_card)
    kill(one_card.keeper())
    if not recorded:
        forget_its_process(one_card)
    assert not one_card.is_free() and not one_card.is_free(**user(4001))
    assert one_card.output("--no-wait", *service.enter(), *SHOW) == uuid(0)
    waiter = one_card.queue(**user(4001))
    one_card.command(service.stop())
    assert waiter.line() == uuid(0)


def test_one_that_dies_unstopped_frees_its_card(one_card, service):
    one_card.output(*service.start())
    kill(followed(one_card))
    assert one_card.is_free()


def test_a_failed_start_frees_the_card_and_keeps_its_status(one_card, service):
    assert one_card.run(*service.start("-B", "/no/such/folder")).returncode == 255
    assert one_card.is_free()


def test_a_start_under_a_taken_name_holds_nothing(machine, service):
    machine.output("--pool=0", *service.start())
    assert machine.run("--pool=1", *service.start()).returncode == 255
    assert machine.is_free("--pool=1") and not machine.is_free("--pool=0")
    assert machine.output(*service.enter(), *SHOW) == uuid(0)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_later_namesake_does_not_inherit_the_lease(machine, on_apptainer, recorded):
    machine.output("--pool=0", *on_apptainer.start())
    followed(machine)
    kill(machine.keeper())
    if not recorded:
        forget_its_process(machine)
    machine.command(on_apptainer.stop())
    machine.output("--pool=1", *on_apptainer.start())
    assert machine.output(*on_apptainer.enter(), *SHOW) == uuid(1)
    assert machine.is_free("--pool=0")


def test_the_two_products_keep_their_names_apart(machine, new_service, apptainer, singularity):
    version = machine.command(["singularity", "--version"]).stdout
    require("apptainer" not in version, "singularity is Apptainer's other name here")
    with new_service(apptainer) as first, new_service(singularity) as second:
        second.name = first.name
        machine.output("--pool=0", *first.start())
        machine.output("--pool=1", *second.start())
        assert [machine.output(*e.enter(), *SHOW) for e in (first, second)] == [uuid(0), uuid(1)]
        machine.command(first.stop())
        assert machine.is_free("--pool=0") and not machine.is_free("--pool=1")


def test_a_runtime_that_cannot_list_its_instances_frees_nothing(one_card, on_apptainer):
    failing = f'[ "$2" = list ] && exit 255\nexec {shutil.which("apptainer")} "$@"'
    client = script(one_card.folder / "bin/apptainer", failing)
    one_card.output(client, *on_apptainer.start()[1:])
    assert not one_card.is_free()
    assert "cannot find the instance" in one_card.refusal(client, *on_apptainer.enter()[1:], "true")
    one_card.command(on_apptainer.stop())
    eventually(one_card.is_clean)


def test_an_old_instance_is_gone_after_a_reboot(one_card, on_apptainer):
    def reboot(lease):
        lease["caller"]["boot"]["id"] = "an earlier boot"
        for process in lease["caller"]["process"], lease["container"]["process"]:
            process["view"] = "an earlier boot"

    one_card.output(*on_apptainer.start())
    followed(one_card)
    kill(one_card.keeper())
    one_card.edit_lease(reboot)
    assert one_card.is_free()


def test_behind_a_shim(machine, service):
    shims = machine.folder / "shims"
    machine.output("--pool=2", "shim", shims)
    shimmed = {"PATH": f"{shims}:{machine.environment['PATH']}"}
    assert machine.command(service.start("--nv"), env=shimmed).returncode == 0
    assert followed(machine) == service.pid()
    assert machine.command([*service.enter(), *SHOW], env=shimmed).stdout == f"{uuid(2)}\n"
    assert machine.command(service.stop(), env=shimmed).returncode == 0
    assert machine.command(service.start(), env=shimmed).returncode == 0
    assert machine.command([*service.enter(), *SHOW], env=shimmed).stdout == "\n"
    assert machine.is_free("--pool=2")


def test_a_dry_run_starts_nothing_and_shows_an_instances_cards(machine, on_apptainer):
    assert " --nv " in machine.output("--dry-run", *on_apptainer.start())
    assert on_apptainer.pid() is None and machine.is_clean()
    machine.output("--pool=3", *on_apptainer.start())
    assert f"GPUWRAP_GRANTED={uuid(3)}" in machine.output(
        "--dry-run", *on_apptainer.enter(), "true"
    )


def test_entering_asks_the_driver_only_about_the_instances_card(machine, on_apptainer):
    machine.cards(4, cost=0)
    machine.output("--pool=2", *on_apptainer.start())
    touched(machine.folder / "driver")
    assert machine.output(*on_apptainer.enter(), *SHOW) == uuid(2)
    assert touched(machine.folder / "driver") == [2]
