"""Behaviour on a terminal, under a real shell with job control."""

import pytest
from rig.machine import GPUWRAP
from rig.processes import eventually, state
from rig.terminal import Terminal


@pytest.fixture
def terminal(one_card):
    terminal = Terminal(one_card)
    yield terminal
    terminal.hang_up()


# The sums keep the terminal's echo of a command from passing for its output.
READY = "echo ready$((1+1))"
TRAP = ["sh", "-c", f'trap "echo caught$((1+1)); exit 7" INT; {READY}; while :; do sleep 0.1; done']


def interactive(runtime):
    return (
        runtime.launch("--rm", "-it") if runtime.name in ("docker", "podman") else runtime.launch()
    )


def test_ctrl_c_reaches_the_container(one_card, runtime, terminal):
    terminal.gpuwrap(*interactive(runtime), *TRAP)
    terminal.expect("ready2")
    terminal.type("\x03")
    terminal.expect("caught2")
    assert terminal.status() == 7
    assert one_card.is_free()


def test_the_container_follows_the_window_size(runtime, terminal):
    sizes = "while :; do stty size; sleep 0.1; done"
    terminal.gpuwrap(*interactive(runtime), "sh", "-c", f'trap "exit 0" INT; {sizes}')
    terminal.expect("31 101")
    terminal.resize(44, 132)
    terminal.expect("44 132")
    terminal.type("\x03")
    assert terminal.status() == 0


def test_ctrl_c_ends_a_wait(one_card, terminal):
    one_card.hold()
    terminal.gpuwrap("exec", "true")
    terminal.expect("waiting for")
    terminal.type("\x03")
    assert terminal.status() == 130


def test_ctrl_z_suspends_a_job_that_keeps_its_card(one_card, terminal):
    terminal.gpuwrap("exec", "sh", "-c", f"{READY}; read line; exit 5")
    terminal.expect("ready2")
    job = terminal.foreground
    terminal.type("\x1a")
    terminal.expect("prompt> ")
    assert state(job) == "T" != state(one_card.keeper())
    assert not one_card.is_free()
    terminal.type("fg\n")
    eventually(lambda: terminal.foreground == job)
    terminal.type("\n")
    assert terminal.status() == 5


def test_a_hang_up_frees_a_job_on_the_host(one_card, terminal):
    terminal.gpuwrap("exec", "sh", "-c", f"{READY}; sleep 600")
    terminal.expect("ready2")
    terminal.hang_up()
    eventually(one_card.is_clean)


@pytest.mark.parametrize("leave", ["detach keys", "hang up"])
def test_a_container_that_outlives_its_terminal_keeps_its_card(
    one_card, oci_runtime, terminal, leave
):
    launch = oci_runtime.launch("-it", "--name=job", "--detach-keys=ctrl-x")
    terminal.gpuwrap(*launch, "sh", "-c", f'trap "" HUP; {READY}; exec sleep 600')
    terminal.expect("ready2")
    if leave == "hang up":
        terminal.hang_up()
    else:
        terminal.type("\x18")
        terminal.expect("prompt> ")
    assert not one_card.is_free()
    oci_runtime("stop", "-t", "0", "job")
    eventually(one_card.is_clean)


def test_a_waiter_keeps_one_live_line_and_clears_it(one_card, terminal):
    holder, ahead = one_card.hold(), one_card.queue()
    terminal.resize(31, 70)
    terminal.type("export TERM=xterm\n")
    terminal.gpuwrap("exec", "printf", "%s%s", "r", "an")
    terminal.expect("gpuwrap: waiting for 1 GPU (place 2, 0s): held by ")
    ahead.kill()
    shown = terminal.expect("(place 1, 1s)")
    assert "\n" not in shown and max(map(len, shown.split("\r\x1b[K"))) < 70
    holder.finish()
    assert terminal.expect("ran").endswith("\r\x1b[Kran")


def test_a_waiter_in_the_background_writes_a_plain_line(one_card, terminal):
    one_card.hold()
    terminal.type(f"TERM=xterm {GPUWRAP} exec true &\n")
    terminal.expect("gpuwrap: waiting for 1 GPU: held by")
    assert "\x1b" not in terminal.expect("\n")
