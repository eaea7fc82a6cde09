"""A restart policy that gpuwrap changes when a container stops is put back at its next start."""

import pytest
from rig.processes import eventually

LINGER = "sleep", "600"


def policy(runtime, name="job"):
    found = runtime.inspect(name)["HostConfig"]["RestartPolicy"]
    return found["Name"], found["MaximumRetryCount"]


def stop(machine, runtime, name="job"):
    runtime("stop", "-t", "0", name)
    eventually(machine.is_clean)


@pytest.mark.parametrize(
    ("oci_runtime", "option", "original", "meanwhile"),
    [
        ("docker", "on-failure:3", ("on-failure", 3), "no"),
        ("docker", "always", ("always", 0), "unless-stopped"),
        ("podman", "always", ("always", 0), "unless-stopped"),
    ],
    indirect=["oci_runtime"],
)
@pytest.mark.parametrize("verb", ["start", "restart"])
def test_it_is_put_back_each_time(one_card, oci_runtime, option, original, meanwhile, verb):
    one_card.output(*oci_runtime.launch("-d", "--name=job", f"--restart={option}"), *LINGER)
    for _ in range(2):
        stop(one_card, oci_runtime)
        assert policy(oci_runtime) == (meanwhile, 0)
        one_card.output(oci_runtime.name, verb, "job")
        assert policy(oci_runtime) == original
        assert not one_card.is_free()


def test_it_is_not_put_back_while_the_start_waits(one_card, docker):
    one_card.output(*docker.launch("-d", "--name=job", "--restart=on-failure"), *LINGER)
    stop(one_card, docker)
    holder = one_card.hold()
    waiter = one_card.start("docker", "start", "job").queued()
    assert policy(docker) == ("no", 0)
    holder.finish()
    assert waiter.line() == "job" and policy(docker) == ("on-failure", 0)


@pytest.mark.parametrize(("made", "chosen"), [("always", "no"), ("on-failure", "unless-stopped")])
def test_a_policy_that_its_user_has_chosen_since_stays(one_card, docker, made, chosen):
    one_card.output(*docker.launch("-d", "--name=job", f"--restart={made}"), *LINGER)
    stop(one_card, docker)
    docker("update", f"--restart={chosen}", "job")
    one_card.output("docker", "start", "job")
    assert policy(docker) == (chosen, 0)


def test_a_committed_image_passes_on_no_policy(one_card, docker):
    one_card.output(*docker.launch("-d", "--name=job", "--restart=on-failure"), *LINGER)
    stop(one_card, docker)
    image = docker("commit", "job")
    one_card.output("docker", "create", "--network=none", "--name=copy", image, *LINGER)
    one_card.output("docker", "start", "copy")
    assert policy(docker, "copy") == ("no", 0)


def test_compose_puts_it_back(one_card, compose):
    (one_card.folder / "compose.yaml").write_text(
        f"""
        services:
          job:
            image: {compose.image}
            container_name: job
            network_mode: none
            command: sleep 600
            restart: on-failure:3
            gpus: all
        """
    )
    up = "docker", "compose", "-p", "lab", "up", "-d", "--pull=never"
    one_card.output(*up)
    stop(one_card, compose)
    assert policy(compose) == ("no", 0)
    one_card.output(*up)
    assert policy(compose) == ("on-failure", 3)
